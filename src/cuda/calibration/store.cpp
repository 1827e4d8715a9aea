#include "cuda/calibration/store.h"

#include <fmt/format.h>

#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "base/system.h"
#include "base/warn.h"
#include "cuda/backend.h"
#include "cuda/card.h"
#include "cuda/jit/kernel_cache.h"

namespace steppe::cuda {
namespace {

/// To be raised whenever the kernels or the terms of their cost model change.
constexpr int kCalibrationVersion = 2;
constexpr std::uintmax_t kMostCalibrationBytes = 1 << 20;

using Weights = decltype(Calibration::weights);
/// By `card_key`.
using WeightsOfCards = std::map<std::string, Weights>;

/// A partition of a GPU has the name of the whole, and fewer multiprocessors.
std::string card_key(const GpuInfo& gpu) {
  return fmt::format("{}, sm_{}, {} multiprocessors", printable(gpu.name), gpu.compute_capability, gpu.multiprocessors);
}

std::string checksum_of(const WeightsOfCards& cards) { return hash_of(nlohmann::json(cards).dump()); }

/// Fails with the reason, as the end of a sentence about the file.
WeightsOfCards read_cards(const std::filesystem::path& file) {
  std::error_code problem;
  const std::uintmax_t bytes = std::filesystem::file_size(file, problem);  // Fails for all but a regular file.
  std::ifstream stream;
  if (!problem) stream.open(file, std::ios::binary);
  if (!stream.is_open()) fail(ErrorKind::kNoSuchFile, "cannot be read");
  try {
    const auto json = bytes <= kMostCalibrationBytes ? nlohmann::json::parse(stream) : nlohmann::json();
    if (json.at("version") != kCalibrationVersion) fail(ErrorKind::kNoSuchFile, "is for another version of Steppe");
    auto cards = json.at("cards").get<WeightsOfCards>();
    if (json.at("checksum") == checksum_of(cards)) return cards;
  } catch (const nlohmann::json::exception&) {  // NOLINT(bugprone-empty-catch): it is damaged, as below.
  }
  fail(ErrorKind::kNoSuchFile, "is damaged");
}

void warn_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> given;
  const std::lock_guard lock(mutex);
  if (given.insert(message).second) warn(message);
}

}  // namespace

std::filesystem::path calibration_file(const std::filesystem::path& cache_dir) {
  const std::filesystem::path folder = cache_folder(cache_dir);
  return folder.empty() ? folder : folder / "calibration.json";
}

void store_calibration(const std::filesystem::path& file, const GpuInfo& gpu, const Calibration& calibration) {
  WeightsOfCards cards;
  try {
    cards = read_cards(file);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): there is nothing to keep.
  }
  for (const auto& [tile, weights] : calibration.weights) cards[card_key(gpu)][tile] = weights;
  const nlohmann::json json{{"version", kCalibrationVersion}, {"cards", cards}, {"checksum", checksum_of(cards)}};
  replace_file(file, json.dump(1) + '\n');
}

void use_calibration(Target& target, int device, const std::filesystem::path& cache_dir) {
  const std::filesystem::path file = calibration_file(cache_dir);
  if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return;
  try {
    const std::string card = card_key(system_info().gpus.at(device));
    const WeightsOfCards cards = read_cards(file);
    if (!cards.contains(card)) fail(ErrorKind::kNoSuchFile, "is for another card than cuda:{} ({})", device, card);
    detach_card(target).calibration = std::make_shared<Calibration>(Calibration{cards.at(card)});
  } catch (const Error& error) {
    warn_once(fmt::format("the calibration {} {}, and is ignored. Run steppe calibrate, or delete the file.",
                          quote(file.string()), error.what()));
  }
}

}  // namespace steppe::cuda

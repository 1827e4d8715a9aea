#include "cuda/jit/kernel_cache.h"

#include <fmt/format.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <limits>
#include <sstream>
#include <string_view>
#include <unordered_set>

#include "base/fail.h"
#include "base/parallel.h"
#include "base/switches.h"
#include "base/system.h"
#include "base/terminal.h"
#include "base/text.h"
#include "cuda/chips.h"
#include "cuda/jit/batch.h"
#include "cuda/jit/cache_limit.h"
#include "steppe/interrupt.h"

namespace steppe::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kHashLength = kCacheKeyLength;
constexpr std::uintmax_t kMaxEntryBytes = 256 << 20;

constexpr Header kHeaders[] = {
#include "kernel_sources.inc"
};

/// It covers the key too, so that a sound entry under the wrong name does not pass.
std::string checksum(const std::string& key, std::string_view cubin) { return hash_of(key + hash_of(cubin)); }

void add_included_headers(std::string_view text, std::vector<Header>& headers) {
  constexpr std::string_view kDirective = "#include \"";
  for (std::size_t at = text.find(kDirective); at != std::string_view::npos; at = text.find(kDirective, at)) {
    at += kDirective.size();
    const std::string_view name = text.substr(at, text.find('"', at) - at);
    const auto has_name = [&](const Header& header) { return header.name == name; };
    const Header* header = std::find_if(std::begin(kHeaders), std::end(kHeaders), has_name);
    if (header == std::end(kHeaders) || std::any_of(headers.begin(), headers.end(), has_name)) continue;
    headers.push_back(*header);
    add_included_headers(header->text, headers);
  }
}

std::vector<Header> headers_of(std::string_view text) {
  std::vector<Header> headers;
  add_included_headers(text, headers);
  return headers;
}

/// Longer batches would save little more.
int most_batch_ms() {
  return static_cast<int>(
      std::clamp<std::int64_t>(switches::kCompileBatch.number(2000), 0, std::numeric_limits<int>::max()));
}

fs::path default_folder() {
  if (std::string named = switches::kCacheDir.text(); !named.empty()) return named;
  const fs::path user = user_cache_folder();
  return user.empty() ? user : user / "steppe" / "kernels";
}

/// 0 for none.
std::uintmax_t limit_of_folder(const fs::path& given) {
  constexpr std::int64_t kUsualMebibytes = 1024;
  constexpr std::int64_t kMostMebibytes = std::int64_t{1} << 40;
  if (!given.empty() || !switches::kCacheDir.text().empty()) return 0;
  const std::int64_t mebibytes = switches::kCacheLimit.number(kUsualMebibytes);
  if (mebibytes < 0)
    fail(ErrorKind::kInvalidArgument, "${} is {}, but must be 0 for no limit, or more", switches::kCacheLimit.name,
         mebibytes);
  return static_cast<std::uintmax_t>(std::min(mebibytes, kMostMebibytes)) << 20;
}

std::vector<std::string> options_for(int compute_capability, const Nvrtc& nvrtc) {
  // Only the "a" target has wgmma. Diagnostic 177 is for unused variables, which generated code has.
  std::vector<std::string> options{
      fmt::format("-arch=sm_{}{}", compute_capability, has_wgmma(compute_capability) ? "a" : ""), "-std=c++17",
      "-default-device", "-diag-suppress=177"};
  // From 12.9 NVRTC would start the driver, to keep a second copy of each cubin in the driver's cache.
  if (nvrtc.version >= 12090) options.emplace_back("-no-cache");
  std::istringstream more(switches::kNvrtcFlags.text());
  for (std::string option; more >> option;) options.push_back(option);
  return options;
}

}  // namespace

std::string hash_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

fs::path cache_folder(const fs::path& given) { return given.empty() ? default_folder() : given; }

KernelCache::KernelCache(int compute_capability, fs::path folder)
    : nvrtc_(nvrtc_for(compute_capability)),
      limit_bytes_(limit_of_folder(folder)),
      folder_(folder.empty() ? default_folder() : std::move(folder)),
      options_(options_for(compute_capability, nvrtc_)) {
  // NVRTC does not give its patch level; the size of its file tells builds apart.
  std::error_code ignored;
  toolchain_ = fmt::format("NVRTC {} ({} bytes) {}", nvrtc_.version, fs::file_size(nvrtc_.path, ignored),
                           fmt::join(options_, " "));
}

std::string KernelCache::key_of(const KernelSource& source) const {
  std::string parts = toolchain_ + hash_of(source.text);
  for (const Header& header : headers_of(source.text)) parts += hash_of(header.text);
  return hash_of(parts);
}

std::vector<Binary> KernelCache::fetch(const std::vector<const KernelSource*>& sources) {
  std::vector<Binary> binaries(sources.size());
  std::vector<const KernelSource*> missing;
  std::vector<Binary*> places;
  std::unordered_set<std::string> keys;
  Cubins cubins;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    InterruptCheck::poll();
    const std::string key = key_of(*sources[i]);
    keys.insert(key);
    if (std::optional<Binary> found = find(*sources[i], key, cubins)) {
      binaries[i] = std::move(*found);
    } else {
      missing.push_back(sources[i]);
      places.push_back(&binaries[i]);
    }
  }
  if (missing.empty()) return binaries;

  const std::vector<std::vector<std::size_t>> batches = divide_into_batches(missing, core_count(), most_batch_ms());
  ProgressLine progress("Compiling " + counted(std::ssize(missing), "kernel"));
  std::atomic<std::size_t> done = 0;
  for_each_in_parallel(batches.size(), [&](std::size_t i) {
    std::vector<const KernelSource*> members;
    for (const std::size_t member : batches[i]) members.push_back(missing[member]);
    std::vector<Binary> made = compile_batch(members);
    for (std::size_t j = 0; j < made.size(); ++j) *places[batches[i][j]] = std::move(made[j]);
    progress.advance_to(static_cast<double>(done += made.size()) / static_cast<double>(missing.size()));
  });
  compiled_ += std::ssize(missing);
  for (const Binary& binary : binaries) keys.insert(binary.key);
  if (limit_bytes_ > 0 && !folder_.empty()) prune_cache(folder_, limit_bytes_, keys);
  return binaries;
}

void KernelCache::fill(const std::vector<const KernelSource*>& sources) {
  if (folder_.empty())
    fail(ErrorKind::kInvalidArgument, "name a folder for the kernel cache, since there is no {}",
         kIsWindows ? "%LOCALAPPDATA%" : "$HOME");
  std::error_code problem;
  fs::create_directories(folder_, problem);
  if (problem)
    fail(ErrorKind::kNoSuchFile, "cannot make the folder {}: {}", quote(folder_.string()), problem.message());
  must_write_ = true;
  fetch(sources);
}

std::optional<Binary> KernelCache::find(const KernelSource& source, const std::string& key, Cubins& cubins) const {
  if (std::optional<std::string> alone = read(key, ".cubin"))
    return Binary{key, std::make_shared<const std::string>(std::move(*alone)), source.entry};
  const std::optional<std::string> link = read(key, ".link");
  if (!link || link->size() <= kHashLength) return std::nullopt;
  const auto [batch, is_new] = cubins.try_emplace(link->substr(0, kHashLength));
  if (std::optional<std::string> cubin = is_new ? read(batch->first, ".cubin") : std::nullopt)
    batch->second = std::make_shared<const std::string>(std::move(*cubin));
  if (!batch->second) return std::nullopt;
  return Binary{batch->first, batch->second, link->substr(kHashLength + 1, link->size() - kHashLength - 2)};
}

std::optional<std::string> KernelCache::read(const std::string& key, const char* extension) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = folder_ / (key + extension);
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);  // Fails for all but a regular file.
  if (error || size <= kHashLength || size > kMaxEntryBytes) return std::nullopt;
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size)))
    return std::nullopt;
  const std::string stored = bytes.substr(size - kHashLength);
  bytes.resize(size - kHashLength);
  if (stored != checksum(key, bytes)) return std::nullopt;
  if (limit_bytes_ > 0) note_cache_use(path);
  return bytes;
}

Binary KernelCache::compile(const KernelSource& source) const {
  const std::string key = key_of(source);
  Compilation result = compile_and_store(source.text, key);
  const bool has_source = try_to_write(key + ".cu", source.text);
  if (result.cubin.empty()) {
    fail(ErrorKind::kInternal, "internal error: NVRTC rejected the kernel {}{}. Please report this.\n{}", source.entry,
         has_source ? ", whose source is " + quote((folder_ / (key + ".cu")).string()) : "", result.log);
  }
  return {key, std::make_shared<const std::string>(std::move(result.cubin)), source.entry};
}

std::vector<Binary> KernelCache::compile_batch(std::span<const KernelSource* const> members) const {
  if (members.size() == 1) return {compile(*members.front())};
  const BatchSource batch = join_sources(members);
  const std::string batch_key = key_of({.text = batch.text});
  const auto cubin = std::make_shared<const std::string>(compile_and_store(batch.text, batch_key).cubin);
  std::vector<Binary> binaries;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (cubin->empty()) {
      binaries.push_back(compile(*members[i]));  // The error then names the kernel at fault.
      continue;
    }
    const std::string key = key_of(*members[i]);
    const std::string link = fmt::format("{} {}\n", batch_key, batch.entries[i]);
    try_to_write(key + ".cu", members[i]->text);
    try_to_write(key + ".link", link + checksum(key, link));
    binaries.push_back({batch_key, cubin, batch.entries[i]});
  }
  return binaries;
}

Compilation KernelCache::compile_and_store(const std::string& text, const std::string& key) const {
  Compilation result = run_nvrtc(nvrtc_, text, headers_of(text), options_);
  if (!result.log.empty()) try_to_write(key + ".log", result.log);
  if (!result.cubin.empty()) try_to_write(key + ".cubin", result.cubin + checksum(key, result.cubin));
  return result;
}

bool KernelCache::try_to_write(const std::string& name, const std::string& bytes) const {
  if (folder_.empty()) return false;
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  try {
    replace_file(folder_ / name, bytes);
    return true;
  } catch (const Error&) {
    if (must_write_) throw;
    return false;
  }
}

std::vector<const KernelSource*> distinct_sources(const std::vector<std::unique_ptr<Routine>>& routines) {
  std::vector<const KernelSource*> sources;
  std::unordered_set<std::string_view> seen;
  for (const auto& routine : routines) {
    for (const KernelSource& source : routine->sources) {
      if (seen.insert(source.text).second) sources.push_back(&source);
    }
  }
  return sources;
}

}  // namespace steppe::cuda

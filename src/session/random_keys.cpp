#include "session/random_keys.h"

#include <random>

#include "steppe/random.h"

namespace steppe {
namespace {

std::atomic<std::int64_t> chosen_seed;
std::atomic<bool> has_chosen_seed;
thread_local int shared_seeds = 0;

std::int64_t fresh_seed() {
  std::random_device source;
  return std::uniform_int_distribution<std::int64_t>()(source);
}

}  // namespace

void set_random_seed(std::int64_t seed) {
  chosen_seed = seed;
  has_chosen_seed = true;
}

RandomKeys::RandomKeys() : seed_(has_chosen_seed || shared_seeds > 0 ? chosen_seed.load() : fresh_seed()) {}

SharedRandomSeed::SharedRandomSeed() { ++shared_seeds; }
SharedRandomSeed::~SharedRandomSeed() { --shared_seeds; }

Tensor RandomKeys::next() {
  Tensor key(DType::kInt64, {2});
  key.data_as<std::int64_t>()[0] = seed_;
  key.data_as<std::int64_t>()[1] = runs_++;
  return key;
}

}  // namespace steppe

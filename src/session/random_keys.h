#pragma once

#include <atomic>
#include <cstdint>

#include "steppe/tensor.h"

namespace steppe {

/// One session's values for the input of `onnx/random_key.h`.
class RandomKeys {
 public:
  RandomKeys();
  /// Another for each call, from any thread.
  Tensor next();

 private:
  std::int64_t seed_;
  std::atomic<std::int64_t> runs_ = 0;
};

/// While it lives, the sessions that this thread makes share one seed, so that their results can be compared.
class SharedRandomSeed {
 public:
  SharedRandomSeed();
  SharedRandomSeed(const SharedRandomSeed&) = delete;
  SharedRandomSeed& operator=(const SharedRandomSeed&) = delete;
  ~SharedRandomSeed();
};

}  // namespace steppe

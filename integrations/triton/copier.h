#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "steppe/tensor.h"

namespace steppe::triton {

/// Bytes in host or GPU memory that something else owns.
struct Buffer {
  std::byte* data;
  std::size_t bytes;
  Device device;
};

struct Copy {
  Buffer from;
  Buffer to;
};

/// Makes a batch's copies with one wait. `steppe::copy` would wait for each, on a stream that all instances share.
class Copier {
 public:
  Copier();
  ~Copier();

  /// No copy is under way once this has returned or thrown.
  void copy(const std::vector<Copy>& copies);

 private:
  class Stream;
  std::map<int, std::unique_ptr<Stream>> streams_;  ///< By GPU.
};

}  // namespace steppe::triton

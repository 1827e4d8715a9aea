#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace steppe::profiling {

/// The bytes of a file, a piece at a time.
class ByteSource {
 public:
  virtual ~ByteSource() = default;
  /// Fills `into` unless the data ends first, and returns the count.
  virtual std::size_t read(char* into, std::size_t size) = 0;
};

/// Opens a plain, gzip or xz file, or a pipe. Compressed data that is cut off simply ends early.
std::unique_ptr<ByteSource> open_decompressed(const std::filesystem::path& path);

/// Writes `bytes` whole or not at all, compressed if `path` ends in .gz or .xz.
void write_compressed(const std::filesystem::path& path, std::string_view bytes);

}  // namespace steppe::profiling

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/codegen/routine.h"
#include "cuda/jit/nvrtc_library.h"

namespace steppe::cuda {

/// Turns sources into cubins for one chip, and keeps them in a folder. For a session, trouble with it only costs time.
///
/// An entry is `KEY.cubin`, which ends in a checksum and appears by atomic rename. For people, `KEY.cu` holds its
/// source and `KEY.log` any warnings.
class KernelCache {
 public:
  /// An empty `folder` means `$STEPPE_CACHE_DIR`, or else the default one, which alone has a size limit.
  KernelCache(int compute_capability, std::filesystem::path folder);

  /// A hash of all that shapes the cubin: the text, the headers that it includes, the options and the compiler.
  std::string key_of(const KernelSource& source) const;
  /// A cubin for each of `sources`, which should be distinct. Those that the folder lacks are compiled on all cores.
  std::vector<std::string> fetch(const std::vector<const KernelSource*>& sources);
  /// Leaves all of `sources` in the folder, or fails.
  void fill(const std::vector<const KernelSource*>& sources);
  const std::filesystem::path& folder() const { return folder_; }
  /// How many sources have gone through NVRTC.
  std::int64_t compiled() const { return compiled_; }

 private:
  std::optional<std::string> read(const std::string& key) const;
  std::string compile(const KernelSource& source, const std::string& key) const;
  /// Returns whether the file was written.
  bool try_to_write(const std::string& name, const std::string& bytes) const;

  const Nvrtc& nvrtc_;
  /// 0 for none.
  std::uintmax_t limit_bytes_;
  std::filesystem::path folder_;
  std::vector<std::string> options_;
  std::string toolchain_;
  std::int64_t compiled_ = 0;
  bool must_write_ = false;
};

/// In hexadecimal digits.
std::string hash_of(std::string_view bytes);
/// The folder of a cache that is given this one. Empty if there is none.
std::filesystem::path cache_folder(const std::filesystem::path& given);

/// The sources of `routines`, each text once.
std::vector<const KernelSource*> distinct_sources(const std::vector<std::unique_ptr<Routine>>& routines);

}  // namespace steppe::cuda

#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cuda/codegen/routine.h"
#include "cuda/jit/compiler.h"
#include "cuda/jit/nvrtc_library.h"

namespace steppe::cuda {

/// A compiled kernel. Those of one batch share a cubin.
struct Binary {
  /// The name of the cubin in the cache.
  std::string key;
  std::shared_ptr<const std::string> cubin;
  std::string entry;
};

/// Turns sources into cubins for one chip, and keeps them in a folder. For a session, trouble with it only costs time.
///
/// An entry is `KEY.cubin`, which ends in a checksum and appears by atomic rename. For people, `KEY.cu` holds its
/// source and `KEY.log` any warnings. A kernel that was compiled in a batch has `KEY.link` in place of its cubin, which
/// names the batch's key and the kernel's entry in that.
class KernelCache {
 public:
  /// An empty `folder` means `$STEPPE_CACHE_DIR`, or else the default one, which alone has a size limit.
  KernelCache(int compute_capability, std::filesystem::path folder);

  /// A hash of all that shapes the cubin: the text, the headers that it includes, the options and the compiler.
  std::string key_of(const KernelSource& source) const;
  /// One for each of `sources`, which should be distinct. Those that the folder lacks are compiled on all cores.
  std::vector<Binary> fetch(const std::vector<const KernelSource*>& sources);
  /// Leaves all of `sources` in the folder, or fails.
  void fill(const std::vector<const KernelSource*>& sources);
  const std::filesystem::path& folder() const { return folder_; }
  /// How many sources have gone through NVRTC.
  std::int64_t compiled() const { return compiled_; }

 private:
  /// The cubins that one `fetch` has looked for, by key. Null for those that the folder lacks.
  using Cubins = std::unordered_map<std::string, std::shared_ptr<const std::string>>;

  std::optional<Binary> find(const KernelSource& source, const std::string& key, Cubins& cubins) const;
  /// What precedes the file's checksum, if that is right.
  std::optional<std::string> read(const std::string& key, const char* extension) const;
  Binary compile(const KernelSource& source) const;
  std::vector<Binary> compile_batch(std::span<const KernelSource* const> members) const;
  Compilation compile_and_store(const std::string& text, const std::string& key) const;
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

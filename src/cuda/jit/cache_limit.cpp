#include "cuda/jit/cache_limit.h"

#include <algorithm>
#include <map>
#include <vector>

namespace steppe::cuda {
namespace {

struct CacheEntry {
  std::filesystem::file_time_type last_use = std::filesystem::file_time_type::min();
  std::uintmax_t bytes = 0;
  std::vector<std::filesystem::path> files;
};

/// Empty unless the cache would write a file of this name.
std::string key_of_file(const std::filesystem::path& path) {
  const std::filesystem::path extension = path.extension();
  if (extension != ".cubin" && extension != ".link" && extension != ".cu" && extension != ".log") return {};
  const std::u8string stem = path.stem().u8string();
  const bool is_key = stem.size() == kCacheKeyLength && stem.find_first_not_of(u8"0123456789abcdef") == stem.npos;
  return is_key ? std::string(stem.begin(), stem.end()) : std::string();
}

std::map<std::string, CacheEntry> list_entries(const std::filesystem::path& folder) {
  std::map<std::string, CacheEntry> entries;
  std::error_code ended;
  for (std::filesystem::directory_iterator file(folder, ended), end; !ended && file != end; file.increment(ended)) {
    const std::string key = key_of_file(file->path());
    if (key.empty()) continue;
    std::error_code gone;
    const std::uintmax_t bytes = file->file_size(gone);  // Fails for all but a regular file.
    if (gone) continue;
    CacheEntry& entry = entries[key];
    entry.last_use = std::max(entry.last_use, file->last_write_time(gone));
    entry.bytes += bytes;
    entry.files.push_back(file->path());
  }
  return entries;
}

}  // namespace

// File systems seldom keep the time of the last read, so that of the last write stands for it.
void note_cache_use(const std::filesystem::path& file) {
  std::error_code ignored;
  std::filesystem::last_write_time(file, std::filesystem::file_time_type::clock::now(), ignored);
}

void prune_cache(const std::filesystem::path& folder, std::uintmax_t limit_bytes,
                 const std::unordered_set<std::string>& in_use) {
  std::uintmax_t bytes = 0;
  std::vector<CacheEntry> idle;
  for (auto& [key, entry] : list_entries(folder)) {
    bytes += entry.bytes;
    if (!in_use.contains(key)) idle.push_back(std::move(entry));
  }
  if (bytes <= limit_bytes) return;
  std::ranges::stable_sort(idle, {}, &CacheEntry::last_use);
  for (auto entry = idle.begin(); entry != idle.end() && bytes > limit_bytes - limit_bytes / 10; ++entry) {
    std::error_code ignored;
    for (const std::filesystem::path& file : entry->files) std::filesystem::remove(file, ignored);
    bytes -= entry->bytes;
  }
}

}  // namespace steppe::cuda

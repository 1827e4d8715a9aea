#include "base/system.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <random>
#include <system_error>

#include "base/fail.h"
#include "base/signals.h"

namespace steppe {
namespace {

[[noreturn]] void fail_on_file(const char* verb, const std::filesystem::path& path, int code) {
  fail(ErrorKind::kNoSuchFile, "cannot {} {}: {}", verb, quote(path.string()), std::generic_category().message(code));
}

std::int64_t modification_time(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

/// Returns 0 or the error's code.
int read_all(int descriptor, std::string& into) {
  constexpr std::size_t kMostBytes = std::size_t{1} << 31;
  std::array<char, 1 << 16> chunk{};
  while (true) {
    const ssize_t count = ::read(descriptor, chunk.data(), chunk.size());
    if (count == 0) return 0;
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0 && into.size() + count > kMostBytes) return EFBIG;
    if (count > 0) into.append(chunk.data(), count);
  }
}

int write_all(int descriptor, std::string_view bytes) {
  // A signal cannot remove the file while a write to it is under way.
  constexpr std::size_t kMostAtOnce = 4 << 20;
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor, bytes.data(), std::min(bytes.size(), kMostAtOnce));
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) bytes.remove_prefix(count);
  }
  return 0;
}

/// Closes the descriptor too.
int write_and_close(int descriptor, const std::vector<std::string_view>& pieces) {
  int code = 0;
  for (std::size_t i = 0; i < pieces.size() && code == 0; ++i) code = write_all(descriptor, pieces[i]);
  return ::close(descriptor) != 0 && code == 0 ? errno : code;
}

/// Only root can give a file away. If the group cannot be kept either, its rights do not pass to another group.
void inherit_permissions(int descriptor, const struct stat& earlier) {
  const bool keeps_group = ::fchown(descriptor, earlier.st_uid, earlier.st_gid) == 0 ||
                           ::fchown(descriptor, static_cast<uid_t>(-1), earlier.st_gid) == 0;
  ::fchmod(descriptor, earlier.st_mode & (S_IRWXU | (keeps_group ? S_IRWXG : 0) | S_IRWXO));
}

/// `earlier` is the file whose permissions the new one takes, or null.
int write_and_rename(const std::filesystem::path& path, const std::vector<std::string_view>& pieces,
                     const struct stat* earlier) {
  std::random_device random;
  const std::filesystem::path partial = path.parent_path() / fmt::format(".steppe-{:08x}{:08x}", random(), random());
  int descriptor = -1;
  const PartialFile removed_on_signal(partial, [&] {
    descriptor = ::open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, earlier != nullptr ? 0600 : 0666);
    if (descriptor < 0) fail_on_file("write", path, errno);
  });
  if (earlier != nullptr) inherit_permissions(descriptor, *earlier);
  int code = write_and_close(descriptor, pieces);
  if (code == 0 && ::rename(partial.c_str(), path.c_str()) != 0) code = errno;
  if (code != 0) ::unlink(partial.c_str());
  return code;
}

int write_in_place(const std::filesystem::path& path, const std::vector<std::string_view>& pieces) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_TRUNC | O_NOCTTY | O_CLOEXEC);
  return descriptor < 0 ? errno : write_and_close(descriptor, pieces);
}

/// Where a chain of links ends, which need not exist.
std::filesystem::path link_target(std::filesystem::path path) {
  constexpr int kMostLinks = 40;  // As in Linux.
  std::error_code problem;
  for (int links = 0; links < kMostLinks; ++links) {
    const std::filesystem::path next = std::filesystem::read_symlink(path, problem);
    if (problem) break;
    path = path.parent_path() / next;
  }
  return path;
}

std::size_t in_whole_steps(std::size_t bytes) {
  constexpr std::size_t kStep = 64 << 10;
  return (bytes / kStep + 1) * kStep;
}

[[noreturn]] void fail_for_memory(std::size_t bytes) {
  fail(ErrorKind::kOutOfMemory, "out of host memory: the run needs {} MiB for intermediate tensors", bytes >> 20);
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_on_file("read", path, errno);
  struct stat status {};
  int code = ::fstat(descriptor, &status) == 0 ? 0 : errno;
  if (code == 0 && S_ISREG(status.st_mode) && status.st_size > 0) {
    void* data = ::mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    mapped_ = data != MAP_FAILED;
    code = mapped_ ? 0 : errno;
    if (mapped_) bytes_ = {static_cast<const char*>(data), static_cast<std::size_t>(status.st_size)};
    modified_ = modification_time(status);
    inode_ = status.st_ino;
    std::error_code ignored;
    path_ = std::filesystem::canonical(path, ignored);
  } else if (code == 0) {
    code = S_ISCHR(status.st_mode) ? ENODEV : read_all(descriptor, piped_);
    bytes_ = piped_;
  }
  ::close(descriptor);
  if (code != 0) fail_on_file("read", path, code);
}

MappedFile::~MappedFile() {
  if (mapped_) ::munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::require_unchanged() const {
  struct stat status {};
  // A file that was removed, or replaced by renaming, lives on unchanged behind the mapping.
  if (!mapped_ || ::stat(path_.c_str(), &status) != 0 || status.st_ino != inode_) return;
  if (modification_time(status) != modified_ || static_cast<std::size_t>(status.st_size) != bytes_.size()) {
    fail(ErrorKind::kNoSuchFile, "{} was rewritten after it was opened; load it again", quote(path_.string()));
  }
}

void MappedFile::release_pages() const {
  if (mapped_) ::madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

void write_file_atomically(const std::filesystem::path& path, std::string_view bytes) {
  write_pieces_atomically(path, {bytes});
}

void write_pieces_atomically(const std::filesystem::path& path, const std::vector<std::string_view>& pieces) {
  struct stat earlier {};
  const bool exists = ::stat(path.c_str(), &earlier) == 0;
  if (!exists && errno != ENOENT) fail_on_file("write", path, errno);
  // /dev/stdout may lead to a regular file that has no name any more.
  const bool in_place = exists && (!S_ISREG(earlier.st_mode) || earlier.st_nlink == 0);
  const int code = in_place ? write_in_place(path, pieces)
                            : write_and_rename(link_target(path), pieces, exists ? &earlier : nullptr);
  if (code != 0) fail_on_file("write", path, code);
}

void replace_file(const std::filesystem::path& path, std::string_view bytes) {
  if (const int code = write_and_rename(path, {bytes}, nullptr); code != 0) fail_on_file("write", path, code);
}

std::size_t host_memory_bytes() {
  struct sysinfo machine {};
  return ::sysinfo(&machine) == 0 ? (machine.totalram + machine.totalswap) * machine.mem_unit : SIZE_MAX;
}

GrowingMemory::GrowingMemory(std::size_t bytes) {
  constexpr std::size_t kHeadroom = 4;
  // A system that overcommits would grant any size, and kill the process as it fills that.
  const std::size_t most = host_memory_bytes();
  if (bytes >= most) fail_for_memory(bytes);
  const std::size_t least = in_whole_steps(bytes);
  for (const std::size_t capacity : {in_whole_steps(std::min(least * kHeadroom, most)), least}) {
    void* start = ::mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) continue;
    ::madvise(start, capacity, MADV_HUGEPAGE);
    start_ = static_cast<std::byte*>(start);
    capacity_ = capacity;
    return;
  }
  fail_for_memory(bytes);
}

GrowingMemory::~GrowingMemory() { ::munmap(start_, capacity_); }

std::byte* GrowingMemory::grow_to(std::size_t bytes) {
  if (bytes <= size_) return start_;
  expect(bytes <= capacity_, "memory grows within its reservation");
  const std::size_t size = std::min(in_whole_steps(bytes), capacity_);
  if (::mprotect(start_, size, PROT_READ | PROT_WRITE) != 0) fail_for_memory(bytes);
  size_ = size;
  return start_;
}

std::optional<Library> Library::open(const std::string& name, std::string& problem) {
  void* handle = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (handle != nullptr) return Library(handle);
  problem = ::dlerror();
  return std::nullopt;
}

void* Library::find(const char* symbol) const { return ::dlsym(handle_, symbol); }

std::filesystem::path file_holding(const void* address) {
  Dl_info info{};
  if (::dladdr(address, &info) == 0 || info.dli_fname == nullptr) return {};
  std::error_code ignored;
  const std::filesystem::path path = std::filesystem::canonical(info.dli_fname, ignored);
  return path.empty() ? std::filesystem::canonical("/proc/self/exe", ignored) : path;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::filesystem::path user_cache_folder() {
  if (std::string folder = environment("XDG_CACHE_HOME"); !folder.empty()) return folder;
  const std::filesystem::path home = environment("HOME");
  return home.empty() ? home : home / ".cache";
}

int core_count() {
  cpu_set_t allowed;
  return ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::max(1, CPU_COUNT(&allowed)) : 1;
}

int current_core() { return ::sched_getcpu(); }

void keep_off_core(const std::vector<std::thread::native_handle_type>& threads, int core) {
  cpu_set_t allowed;
  if (core < 0 || ::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  CPU_CLR(core, &allowed);
  if (CPU_COUNT(&allowed) == 0) return;
  for (const pthread_t thread : threads) ::pthread_setaffinity_np(thread, sizeof allowed, &allowed);
}

int process_id() { return ::getpid(); }

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "";
}

std::string system_name() {
  utsname names{};
  return ::uname(&names) == 0 ? fmt::format("{} {} {}", &names.sysname[0], &names.release[0], &names.machine[0]) : "";
}

}  // namespace steppe

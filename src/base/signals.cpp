#include "base/signals.h"

#include <pthread.h>

#include <csignal>
#include <mutex>
#include <set>
#include <utility>

namespace steppe {
namespace {

class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    // A fault belongs to the thread that caused it, and a profiler samples every thread.
    for (const int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGPROF}) sigdelset(&blocked, own);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

struct PartialFiles {
  std::mutex mutex;
  std::set<std::filesystem::path> paths;
};

/// Null unless signals remove them. Never destroyed, since a signal may come while the process exits.
PartialFiles* partial_files = nullptr;

void end_process_on(const sigset_t& signals) {
  int received = 0;
  sigwait(&signals, &received);
  const std::lock_guard lock(partial_files->mutex);
  std::error_code ignored;
  for (const std::filesystem::path& path : partial_files->paths) std::filesystem::remove(path, ignored);
  // A shell stops its script only if the program died of the signal.
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  std::raise(received);
}

}  // namespace

std::thread start_background_thread(std::function<void()> work) {
  const BlockedSignals inherited;
  return std::thread(std::move(work));
}

void remove_partial_files_on_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int ending : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    sigaction(ending, nullptr, &action);
    if (action.sa_handler == SIG_DFL) sigaddset(&signals, ending);  // Not one that is ignored, as under nohup.
  }
  partial_files = new PartialFiles;
  start_background_thread([signals] { end_process_on(signals); }).detach();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

PartialFile::PartialFile(std::filesystem::path path, const std::function<void()>& create) : path_(std::move(path)) {
  std::unique_lock<std::mutex> lock;
  if (partial_files != nullptr) lock = std::unique_lock(partial_files->mutex);
  create();
  if (partial_files != nullptr) partial_files->paths.insert(path_);
}

PartialFile::~PartialFile() {
  if (partial_files == nullptr) return;
  const std::lock_guard lock(partial_files->mutex);
  partial_files->paths.erase(path_);
}

}  // namespace steppe

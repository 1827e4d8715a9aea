// What signals do to Steppe's threads and files.
#pragma once

#include <filesystem>
#include <functional>
#include <thread>

#include "steppe/output_files.h"

namespace steppe {

/// Starts a thread that may outlive the call that needed it. It takes none of the signals that are sent to the process,
/// which belong to the host program's threads.
std::thread start_background_thread(std::function<void()> work);

/// A new file that `remove_partial_files_on_signals` covers for as long as this lives.
class PartialFile {
 public:
  /// Calls `create`, which makes the file.
  PartialFile(std::filesystem::path path, const std::function<void()>& create);
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile();

 private:
  std::filesystem::path path_;
};

}  // namespace steppe

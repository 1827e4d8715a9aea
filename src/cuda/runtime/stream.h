#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "cuda/driver/memory.h"
#include "cuda/runtime/launch_thread.h"

namespace steppe::cuda {

/// A CUDA stream and its copies. Pageable host memory passes through a ring of pinned staging buffers, so that the host
/// fills or empties one while the GPU moves another. One thread uses it at a time, with the GPU's context current.
///
/// It is a blocking stream: its work follows what the caller has queued on the default stream, where PyTorch works.
/// For an enqueued run, the caller's stream stands in for it.
class Stream {
 public:
  /// Below this, copying through a staging buffer costs less than finding or getting pinned memory.
  static constexpr std::size_t kSmallCopyBytes = 64 << 10;

  explicit Stream(const Gpu& gpu);

  /// What is queued on it follows every launch so far.
  CUstream handle() const {
    if (launch_thread_) launch_thread_->flush();
    return handle_;
  }
  /// Until `give_back`, work goes to the caller's stream. Earlier work must be on that stream, or have ended.
  void borrow(CUstream stream) { handle_ = stream; }
  void give_back() { handle_ = own_.get(); }

  CUresult launch(KernelCall& call);
  /// Until `end_launches` or `abandon`, if that thread is free. Launch errors then go to `on_error`, later.
  void use_launch_thread(LaunchThread::ErrorHandler on_error);
  void end_launches();

  // Both ends of a copy must stay valid until `wait` or `abandon`.
  void upload(const void* from, void* to, std::size_t bytes);
  void download(const void* from, void* to, std::size_t bytes);
  /// Between addresses that the GPU can reach.
  void copy(const void* from, void* to, std::size_t bytes);
  /// Sets every bit, which makes a NaN of each float type.
  void poison(void* address, std::size_t bytes);

  /// Whether the GPU would copy to or from this host memory itself.
  static bool copies_in_place(const void* host, std::size_t bytes);

  /// Whether other runs are likely to be on the GPU. A wait that polls then leaves them the driver's locks.
  void set_shared(bool is_shared) { is_shared_ = is_shared; }
  /// Waits for all the work so far. If an interrupt ends a wait, the downloads that have not arrived are dropped.
  void wait();
  /// After a failure: waits, and drops the downloads that have not arrived.
  void abandon() noexcept;
  /// The same with no wait. The stream must not be used again before the event that this returns.
  Owned<CUevent> abandon_running();

 private:
  /// The host's half of a download.
  struct HostCopy {
    const std::byte* from;
    std::byte* to;
    std::size_t bytes;
  };
  struct StagingBuffer {
    Memory memory;
    Owned<CUevent> copied;
    std::size_t used = 0;
    std::vector<HostCopy> host_copies;

    /// Makes the host copies, after which the buffer can be reused.
    void flush();
  };

  /// Pinned room for up to `bytes`, which is cut to what was found.
  std::byte* stage(std::size_t& bytes);
  template <class Handle>
  void wait_for(Handle handle, CUresult (*query)(Handle), CUresult (*synchronize)(Handle), const char* what);
  void forget_copies();
  void flush_batched_launches();

  const Gpu& gpu_;
  Owned<CUstream> own_;
  CUstream handle_;
  bool is_shared_ = false;
  LaunchThread::Lease launch_thread_;
  std::array<StagingBuffer, 3> staging_;
  std::size_t current_ = 0;
  std::size_t launches_since_wait_ = 0;
};

/// With the flags of cuStreamCreate.
Owned<CUstream> create_stream(const Gpu& gpu, unsigned flags);
/// An event after the work that is queued on `stream`.
Owned<CUevent> record_event(const Gpu& gpu, CUstream stream);
/// Waits as a `Stream` does, so that an interrupt can end the wait.
void wait_for_event(CUevent event);

}  // namespace steppe::cuda

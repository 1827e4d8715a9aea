#pragma once

#include <list>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/runtime/caller_stream.h"
#include "cuda/runtime/execution_context.h"

namespace steppe::cuda {

/// The execution contexts of one plan: as many as it has had blocking runs and busy streams at once. Safe to use from
/// several threads, which make the GPU's context current.
class ContextPool {
  struct Entry {
    Entry(const LoadedPlan& loaded, Frame frame, Budget& budget)
        : context(loaded, std::move(frame), std::make_shared<Arenas>(*loaded.gpu, budget)) {}

    ExecutionContext context;
    SessionStats stats;  ///< As of its last run, so that they can be read during the next.
  };

 public:
  /// The sole use of a context, which goes back to the pool when this ends.
  class Lease {
   public:
    /// Takes the context that was used last, whose memory and graphs are the likeliest to serve, or else a new one.
    explicit Lease(ContextPool& pool) : pool_(pool), entry_(pool.acquire()) {}
    /// For a run on the caller's stream. It takes the context whose runs are queued there, if there is one.
    Lease(ContextPool& pool, const CallerStream& stream) : pool_(pool), entry_(pool.acquire_for(stream.id)) {
      entry_.context.stream.borrow(stream.handle);
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { pool_.release(entry_); }

    ExecutionContext& context() const { return entry_.context; }

   private:
    ContextPool& pool_;
    Entry& entry_;
  };

  ContextPool(const LoadedPlan& loaded, Budget& budget) : loaded_(loaded), budget_(budget), initial_(loaded.plan) {}

  /// New contexts start from this frame, which has the addresses of the weights. No run may be in flight.
  void start_from(Frame frame) { initial_ = std::move(frame); }
  const Frame& initial_frame() const { return initial_; }
  /// No other thread may be using the pool.
  void wait_for_queued_runs();
  /// Destroys the contexts that no run is using, and so frees their memory.
  void release_idle();
  /// Adds its contexts' counts to `stats`.
  void count(SessionStats& stats) const;

 private:
  Entry& acquire();
  Entry& acquire_for(std::uint64_t stream);
  /// Takes the first of `queued_` that `suits`, or returns null. The caller holds the lock.
  template <class Test>
  Entry* take_queued(const Test& suits);
  void release(Entry& entry);

  const LoadedPlan& loaded_;
  Budget& budget_;
  Frame initial_;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  std::vector<Entry*> idle_;
  /// Those that nobody leases, but whose runs on a caller's stream may not have ended.
  std::vector<Entry*> queued_;
  SessionStats past_;  ///< Of the contexts that were destroyed.
};

}  // namespace steppe::cuda

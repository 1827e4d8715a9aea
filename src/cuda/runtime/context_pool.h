#pragma once

#include <list>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/runtime/execution_context.h"

namespace steppe::cuda {

/// The execution contexts of one plan: as many as it has had runs in flight at once. Safe to use from several threads,
/// which make the GPU's context current.
class ContextPool {
  struct Entry {
    Entry(const LoadedPlan& loaded, Frame frame, Budget& budget) : context(loaded, std::move(frame), budget) {}

    ExecutionContext context;
    SessionStats stats;  ///< As of its last run, so that they can be read during the next.
  };

 public:
  /// The sole use of a context, which goes back to the pool when this ends.
  class Lease {
   public:
    /// Takes the context that was used last, whose memory and graphs are the likeliest to serve, or else a new one.
    explicit Lease(ContextPool& pool) : pool_(pool), entry_(pool.acquire()) {}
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
  /// Destroys the contexts that no run is using, and so frees their memory.
  void release_idle();
  /// Adds its contexts' counts to `stats`.
  void count(SessionStats& stats) const;

 private:
  Entry& acquire();
  void release(Entry& entry);

  const LoadedPlan& loaded_;
  Budget& budget_;
  Frame initial_;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  std::vector<Entry*> idle_;
  SessionStats past_;  ///< Of the contexts that were destroyed.
};

}  // namespace steppe::cuda

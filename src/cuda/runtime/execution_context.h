#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cuda/runtime/concurrency.h"
#include "cuda/runtime/graph_cache.h"
#include "cuda/runtime/growing_graph.h"
#include "cuda/runtime/loaded_plan.h"
#include "cuda/runtime/pending_work.h"
#include "cuda/runtime/piece_cache.h"
#include "cuda/runtime/queued_run.h"
#include "cuda/runtime/stream.h"
#include "cuda/runtime/tensor_pools.h"
#include "cuda/runtime/trace.h"
#include "steppe/session.h"

namespace steppe::cuda {

/// The GPU memory of a run. A graph that the caller captured keeps it after its execution context is gone.
struct Arenas {
  Arenas(const Gpu& gpu, Budget& budget) : intermediates(gpu, budget), io_buffers(gpu, budget) {}

  Arena intermediates;
  Arena io_buffers;
};

/// What one run at a time borrows and the next one reuses: a stream, memory, and the CUDA graphs that were recorded on
/// that memory. Callers make the GPU's context current. It stays usable after a failure.
struct ExecutionContext {
  /// `initial` has the addresses of the weights, unless this context is to run the setup steps.
  ExecutionContext(const LoadedPlan& loaded, Frame initial, std::shared_ptr<Arenas> arenas);
  ExecutionContext(const ExecutionContext&) = delete;
  ExecutionContext& operator=(const ExecutionContext&) = delete;
  ~ExecutionContext();

  /// The address of `offset` in `arena` or `io_buffers`, which grows to reach `end`.
  std::byte* address_in(Arena& memory, std::size_t offset, std::size_t end);

  /// For `Control::failure`.
  std::uint32_t* failure_word() const { return reinterpret_cast<std::uint32_t*>(reports.get()); }
  /// For `Control::counts`. After a wait it holds the counts that kernels have found, by symbol.
  std::int64_t* counts() const { return reinterpret_cast<std::int64_t*>(reports.get()) + 1; }
  std::size_t report_bytes() const { return (loaded.plan.graph->symbol_count + 1) * sizeof(std::int64_t); }
  /// Before a run's first kernel.
  void clear_failure();
  /// After a run's last kernel, if the next may be queued before this one ends: has the stream copy `reports` and then
  /// clear the failure word.
  FailureReport queue_report();
  /// Waits for the stream, and throws the failure that a kernel has reported since `clear_failure`, if there is one.
  void synchronize();
  /// Synchronizes, and returns `counts()`.
  const std::int64_t* fetch_counts();

  /// Its share of the session's counts.
  SessionStats stats() const;

  const LoadedPlan& loaded;
  TensorPools& pools;
  PendingWork& pending;
  ConcurrencyTracker concurrency;
  /// Kept between runs, so that a shape that recurs evaluates nothing again.
  Frame frame;
  Stream stream;
  std::shared_ptr<Arenas> arenas;
  Arena& arena;
  /// Holds the GPU's copies of those inputs and outputs that kernels cannot use where they are.
  Arena& io_buffers;
  /// Made by the first run that is traced or profiled.
  std::optional<Trace> trace;
  /// Mapped host memory that kernels write: the failure word, and then the counts.
  std::shared_ptr<std::byte> reports;
  /// For `queue_report`: room for a copy of them on the GPU, and then a word of zeros.
  Memory relay;
  /// The stream's work will leave the failure word clear, and the host must not touch it meanwhile.
  bool stream_clears_failure = false;
  RunQueue queue;
  /// For the arguments of one indirect kernel. The stream orders each upload after the kernel before.
  Memory indirect_arguments;
  /// The symbols of the inputs that a run depends on, and which therefore tell graphs apart.
  std::vector<InputSymbol> key_symbols;
  GraphCache graphs;
  GrowingGraph growing_graph;
  PieceCache pieces;
  std::int64_t direct_runs = 0;
  std::int64_t graph_runs = 0;
  std::int64_t count_readbacks = 0;  ///< How often the host has waited for counts.
};

}  // namespace steppe::cuda

#include "cuda/runtime/execution_context.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

namespace steppe::cuda {
namespace {

std::vector<int> callers_buffers(const LoadedPlan& loaded) {
  std::vector<int> buffers = loaded.output_order;
  buffers.insert(buffers.end(), loaded.plan.input_buffers.begin(), loaded.plan.input_buffers.end());
  return buffers;
}

// The builder gives symbols to a small input's elements whenever it tries to compute a value on the host. If it fails,
// as for a loop's condition, nothing reads them.
std::vector<InputSymbol> deciding_symbols(const Plan& plan) {
  const std::vector<bool> is_read = plan.shapes.symbols_read(plan.graph->symbol_count);
  std::vector<InputSymbol> symbols = plan.graph->input_symbols;
  std::erase_if(symbols, [&](const InputSymbol& symbol) { return symbol.is_element && !is_read[symbol.symbol]; });
  return symbols;
}

Memory room_for_indirect_arguments(const LoadedPlan& loaded) {
  std::size_t bytes = 0;
  for (const LoadedPlan::LoadedKernel& kernel : loaded.kernels) {
    if (kernel.routine->is_indirect) bytes = std::max(bytes, kernel.routine->argument_bytes);
  }
  if (bytes == 0) return nullptr;
  return device_memory(*loaded.gpu, bytes, "a kernel's arguments");
}

}  // namespace

ExecutionContext::ExecutionContext(const LoadedPlan& loaded, Frame initial, std::shared_ptr<Arenas> arenas)
    : loaded(loaded),
      pools(per_gpu<TensorPools>(*loaded.gpu)),
      pending(PendingWork::on(loaded.gpu->index)),
      concurrency(*loaded.gpu),
      frame(std::move(initial)),
      stream(*loaded.gpu),
      arenas(std::move(arenas)),
      arena(this->arenas->intermediates),
      io_buffers(this->arenas->io_buffers),
      reports(pinned_memory(*loaded.gpu, report_bytes())),
      indirect_arguments(room_for_indirect_arguments(loaded)),
      key_symbols(deciding_symbols(loaded.plan)),
      graphs(*loaded.gpu, loaded.modules, loaded.launches_per_run, callers_buffers(loaded)),
      pieces(*loaded.gpu, loaded.modules) {
  frame.values.fetch_counts_with([this] { return fetch_counts(); });
}

// The kernels of an enqueued or interrupted run may still be using its memory.
ExecutionContext::~ExecutionContext() {
  const UsingGpu scope(*loaded.gpu);
  queue.drain();
  stream.abandon();
}

std::byte* ExecutionContext::address_in(Arena& memory, std::size_t offset, std::size_t end) {
  if (const std::size_t size = memory.size(); end > size) {
    memory.grow_to(end);
    if (loaded.settings.poisons_memory) stream.poison(memory.start() + size, memory.size() - size);
  }
  return memory.start() + offset;
}

void ExecutionContext::clear_failure() {
  if (!std::exchange(stream_clears_failure, false))
    std::atomic_ref(*failure_word()).store(0, std::memory_order_release);
}

// The copy goes by way of the GPU, because the driver makes the host wait for one between two host addresses.
FailureReport ExecutionContext::queue_report() {
  if (!loaded.can_fail) return {};
  const std::size_t bytes = report_bytes();
  constexpr std::size_t kWordBytes = sizeof(std::uint32_t);
  if (!relay) {
    Memory made = device_memory(*loaded.gpu, bytes + kWordBytes, "a run's report");
    check(driver().cuMemsetD8Async(device_pointer(made.get() + bytes), 0, kWordBytes, stream.handle()), "fill memory");
    relay = std::move(made);
  }
  FailureReport report{loaded.shared_from_this(), frame.values.symbols(), pools.take_report(bytes)};
  stream.copy(reports.get(), relay.get(), bytes);
  stream.copy(relay.get(), report.words.get(), bytes);
  stream.copy(relay.get() + bytes, failure_word(), kWordBytes);
  stream_clears_failure = true;
  return report;
}

void ExecutionContext::synchronize() {
  stream.wait();
  const std::uint32_t code = std::atomic_ref(*failure_word()).load(std::memory_order_acquire);
  if (code != 0) loaded.raise_failure(code, frame);
}

const std::int64_t* ExecutionContext::fetch_counts() {
  ++count_readbacks;
  synchronize();
  return counts();
}

SessionStats ExecutionContext::stats() const {
  SessionStats stats;
  stats.direct_runs = direct_runs;
  stats.graph_runs = graph_runs;
  stats.graphs_held = static_cast<std::int64_t>(graphs.size() + pieces.size());
  stats.arena_bytes = static_cast<std::int64_t>(arena.size() + io_buffers.size());
  return stats;
}

}  // namespace steppe::cuda

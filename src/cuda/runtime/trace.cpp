#include "cuda/runtime/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <limits>

#include "cuda/card.h"

namespace steppe::cuda {
namespace {

constexpr std::uint64_t kNever = std::numeric_limits<std::uint64_t>::max();
constexpr int kClockReadings = 3;

constexpr const char* kClockSource = R"(#include "prelude.cuh"

namespace steppe {

struct Arguments {
  unsigned long long* reading;
};

extern "C" __global__ __launch_bounds__(32) void read_clock(const __grid_constant__ Arguments args) {
  *args.reading = nanoseconds();
}

}  // namespace steppe
)";

/// From `from` to `to`, in microseconds; "-" if a kernel left either unstamped.
std::string interval(std::uint64_t from, std::uint64_t to) {
  if (from == kNever || from == 0 || to == kNever || to == 0) return "-";
  return fmt::format("{:.2f}", static_cast<double>(static_cast<std::int64_t>(to - from)) / 1000);
}

}  // namespace

Trace::Trace(const LoadedPlan& loaded, Stream& stream)
    : loaded_(loaded), stream_(stream), on_device_(*loaded.gpu, unlimited_) {
  // A graph's recording may follow a run's launches.
  grow_to(2 * loaded.launches_per_run + 1);
}

void Trace::grow_to(std::size_t slots) {
  const std::size_t old = blank_.size();
  on_device_.grow_to(slots * sizeof(Stamps));
  blank_.resize(slots, {kNever, 0});
  stream_.upload(&blank_[old], slot_at(old), (slots - old) * sizeof(Stamps));
  stream_.wait();
}

std::uint64_t* Trace::slot_at(std::size_t slot) const {
  return reinterpret_cast<std::uint64_t*>(on_device_.start() + slot * sizeof(Stamps));
}

std::size_t Trace::slot_of(const KernelCall& call) const { return (call.control.stamps - slot_at(0)) / 2; }

void Trace::clear() {
  stream_.upload(blank_.data(), slot_at(0), blank_.size() * sizeof(Stamps));
  stream_.wait();
  is_clear_ = true;
}

void Trace::begin_run() {
  if (!is_clear_) clear();
  is_clear_ = false;
  entries_.clear();
}

std::uint64_t* Trace::stamps_for(const step::Launch& step, const Frame& frame) {
  const std::size_t slot = entries_.size();
  if (slot == blank_.size()) grow_to(2 * slot);
  RunLog* log = RunLog::current();
  entries_.push_back({slot, step.kernel, step.phase, log != nullptr ? log->note_symbols(frame.values.symbols()) : 0});
  return slot_at(slot);
}

void Trace::note_replay(const std::vector<KernelCall>& calls, int symbols) {
  for (const KernelCall& call : calls) {
    entries_.push_back({slot_of(call), call.kernel, static_cast<int>(call.control.phase), symbols});
  }
}

void Trace::fetch() {
  stamps_.resize(blank_.size());
  stream_.download(slot_at(0), stamps_.data(), stamps_.size() * sizeof(Stamps));
  stream_.wait();
  clear();
}

// The clocks drift apart by tens of microseconds in a second, so they are compared after each run.
std::int64_t Trace::host_minus_gpu() {
  if (clock_.empty()) {
    const KernelSource source{"read_clock", kClockSource};
    KernelCache cache(card_of(loaded_.plan.target).compute_capability, loaded_.settings.cache_dir);
    clock_ = load_modules(loaded_.gpu->index, {&source}, cache);
    reading_ = pinned_memory(*loaded_.gpu, sizeof(std::int64_t));
  }
  auto* reading = reinterpret_cast<std::int64_t*>(reading_.get());
  void* argument = static_cast<void*>(&reading);
  const CUlaunchConfig config{1, 1, 1, 1, 1, 1, 0, stream_.handle(), nullptr, 0};
  std::int64_t narrowest = std::numeric_limits<std::int64_t>::max();
  std::int64_t offset = 0;
  for (int attempt = 0; attempt < kClockReadings; ++attempt) {
    check(driver().cuLaunchKernelEx(&config, clock_.front()->function, &argument, nullptr), "read its clock");
    const std::int64_t before = RunLog::now();
    stream_.wait();
    const std::int64_t width = RunLog::now() - before;
    if (width >= narrowest) continue;
    narrowest = width;
    offset = before + width / 2 - *reading;
  }
  return offset;
}

void Trace::fill(RunLog& log) {
  std::int64_t offset = host_minus_gpu();
  fetch();
  std::int64_t first = std::numeric_limits<std::int64_t>::max();
  std::int64_t last = 0;
  int last_phase = 0;
  for (const Entry& entry : entries_) {
    // A launch may have had nothing to do, or have been in the branch that was not taken.
    if (stamps_[entry.slot].start == kNever) continue;
    const auto start = static_cast<std::int64_t>(stamps_[entry.slot].start);
    const std::int64_t end = std::max(start, static_cast<std::int64_t>(stamps_[entry.slot].end));
    if (!log.launches.empty() && log.launches.back().kernel == entry.kernel && entry.phase > last_phase) {
      log.launches.back().end = end;
    } else {
      log.launches.push_back({entry.kernel, entry.symbols, start, end});
    }
    last_phase = entry.phase;
    first = std::min(first, start);
    last = std::max(last, end);
  }
  if (log.launches.empty()) return;
  // No kernel starts before it is launched, or ends after the run.
  offset = std::min(offset, log.marks.back().time - last);
  offset = std::max(offset, std::ranges::find(log.marks, Activity::kLaunching, &RunLog::Mark::activity)->time - first);
  for (RunLog::Launch& launch : log.launches) {
    launch.start += offset;
    launch.end += offset;
  }
}

void Trace::keep(const std::vector<std::int64_t>& key, std::string text) {
  if (!kept_.empty() && (key != kept_key_ || text.empty()))
    std::ofstream(loaded_.settings.trace_file, std::ios::app) << kept_;
  kept_key_ = key;
  kept_ = std::move(text);
}

std::string Trace::table(const std::vector<KernelCall>& calls, Frame& frame) {
  fetch();
  std::uint64_t origin = kNever;
  for (const KernelCall& call : calls) origin = std::min(origin, stamps_[slot_of(call)].start);

  std::string text =
      "index\tkind\tdetail\tvariant\tgrid\tblock\tcluster\tshared\tshape\tstart\tend\ttook\tadded\tnode\tnote\n";
  std::uint64_t latest = origin;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const Launch& launch = calls[i].launch;
    const LoadedPlan::LoadedKernel& kernel = loaded_.kernels[calls[i].kernel];
    const std::vector<int>& sources = loaded_.plan.kernels[calls[i].kernel].sources;
    const std::uint64_t start = stamps_[slot_of(calls[i])].start;
    const std::uint64_t end = stamps_[slot_of(calls[i])].end;
    // "added" is how much later the run ends for this kernel, the gap before it included: the column sums to the run.
    text += fmt::format("{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t[{}]\t{}\t{}\t{}\t{}\t{}\t{}\n", i, kernel.routine->kind,
                        kernel.routine->detail, launch.variant, fmt::join(launch.grid, "x"),
                        fmt::join(launch.block, "x"), launch.cluster, launch.shared_bytes,
                        fmt::join(frame.values.all(kernel.root_shape), ","), interval(origin, start),
                        interval(origin, end), interval(start, end), interval(latest, std::max(latest, end)),
                        sources.empty() ? "" : describe(loaded_.plan.graph->sources[sources.front()]), launch.note);
    latest = std::max(latest, end);
  }
  return text;
}

}  // namespace steppe::cuda

#include "measure/recorder.h"

#include <algorithm>
#include <memory>

#include "base/dtype.h"
#include "measure/timeline.h"
#include "profile/summary/operators.h"

namespace steppe {
namespace {

struct SpanName {
  SpanKind kind;
  const char* label;
};

SpanName span_name(Charge::Cause cause) {
  using enum Charge::Cause;
  // clang-format off
  switch (cause) {
    case kKernel: return {SpanKind::kKernel, nullptr};
    case kPreparing: return {SpanKind::kHost, "checking inputs"};
    case kLaunching: return {SpanKind::kHost, "launching kernels"};
    case kFinishing: return {SpanKind::kHost, "returning outputs"};
    case kInputCopy: return {SpanKind::kCopy, "input copies"};
    case kOutputCopy: return {SpanKind::kCopy, "output copies"};
    case kReadback: return {SpanKind::kWait, "readbacks"};
    case kStart: return {SpanKind::kWait, "the GPU starting"};
    case kGap: return {SpanKind::kWait, "gaps between kernels"};
    case kEnd: return {SpanKind::kWait, "the GPU signalling its end"};
  }
  // clang-format on
  return {};
}

/// Those of its anchor or reduction come first, since they cost the most.
std::vector<ProfileNode> nodes_of(const Plan& plan, const Kernel& kernel) {
  std::vector<int> sources = kernel.sources;
  const std::vector<int>& own = kernel.head->sources;
  std::ranges::stable_sort(sources, {}, [&](int source) { return std::ranges::find(own, source) - own.begin(); });
  std::vector<ProfileNode> nodes;
  nodes.reserve(sources.size());
  for (const int source : sources)
    nodes.push_back({plan.graph->sources[source].name, plan.graph->sources[source].op_type});
  // An anchor also stands for what was folded into its weights, such as a BatchNormalization.
  if (kernel.kind == Kernel::Kind::kAnchor) {
    profiling::put_matrix_operators_first({nodes.data(), std::min(own.size(), nodes.size())});
  }
  return nodes;
}

}  // namespace

std::int64_t call_with_log(RunLog& log, const std::function<void()>& call) {
  constexpr std::size_t kUsualMarks = 1024;
  log.marks.reserve(kUsualMarks);
  log.marks = {{Activity::kPreparing, RunLog::now()}};
  const auto detach = [](RunLog*) { RunLog::current() = nullptr; };
  RunLog::current() = &log;
  std::unique_ptr<RunLog, decltype(detach)> attached(&log, detach);
  call();
  const std::int64_t end = RunLog::now();
  attached.reset();
  if (log.collect) log.collect();
  return end;
}

int Recorder::label(const std::string& text) {
  const auto [entry, is_new] = labels_.emplace(text, static_cast<int>(profile_.labels.size()));
  if (is_new) profile_.labels.push_back(text);
  return entry->second;
}

int Recorder::kernel_index(const RunLog& log, int kernel) {
  const std::pair key(log.plan, kernel);
  if (const auto known = kernels_.find(key); known != kernels_.end()) return known->second;
  RunLog::KernelName name = log.name_of(kernel);
  std::vector<ProfileNode> nodes = nodes_of(*log.plan, log.plan->kernels[kernel]);
  std::vector<std::string> description{std::to_string(kernel), name.kind, name.detail};
  for (const ProfileNode& node : nodes) description.push_back(node.name);
  const auto [entry, is_new] = described_.emplace(std::move(description), static_cast<int>(profile_.kernels.size()));
  if (is_new) {
    profile_.kernels.push_back({nodes.empty() ? "a copy" : "", std::move(name.kind), std::move(name.detail),
                                log.plan->target.is_gpu(), std::move(nodes)});
  }
  return kernels_[key] = entry->second;
}

double Recorder::limit_us(const Plan& plan, const Kernel& kernel, const Work& work) const {
  const bool is_product = kernel.kind == Kernel::Kind::kAnchor;
  const std::optional<ByteProduct> bytes = is_product ? byte_product_of(*kernel.head) : std::nullopt;
  const double flops =
      bytes ? peaks_.flops(*bytes)
            : peaks_.flops(is_product ? kernel.head.dtype() : DType::kFloat32,
                           is_product ? plan.target.precision_of(kernel.head->sources) : Precision::kFp32);
  return flops > 0 && peaks_.memory_bytes > 0 ? 1e6 * std::max(work.flops / flops, work.bytes / peaks_.memory_bytes)
                                              : 0;
}

void Recorder::add_run(RunLog& log, std::int64_t end, std::string shapes) {
  const std::int64_t start = log.marks.front().time;
  if (profile_.runs.empty()) origin_ = start;
  const auto microseconds = [](std::int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e3; };
  ProfileRun run{microseconds(start - origin_), microseconds(end - start), false, std::move(shapes)};

  std::ranges::stable_sort(log.launches, {}, &RunLog::Launch::start);
  std::vector<Evaluator> values;
  values.reserve(log.symbols.size());
  for (const std::vector<std::int64_t>& symbols : log.symbols) {
    values.emplace_back([&symbols](const ExprNode& symbol, Evaluator&) { return symbols.at(symbol.id); });
  }
  for (const RunLog::Launch& launch : log.launches) {
    const Kernel& kernel = log.plan->kernels[launch.kernel];
    const Work work = work_of(*log.plan, kernel, values[launch.symbols]);
    const DType stored = kernel.stores.empty() ? kernel.root.dtype() : log.plan->buffers[kernel.stores[0].buffer].dtype;
    run.launches.push_back({kernel_index(log, launch.kernel),
                            label(describe(stored, values[launch.symbols].of(kernel.root.shape()))),
                            microseconds(launch.start - start), microseconds(launch.end - start), work.flops,
                            work.bytes, limit_us(*log.plan, kernel, work)});
  }
  for (const Charge& charge : charge_time(log, end)) {
    const SpanName name = span_name(charge.cause);
    run.spans.push_back({name.kind, charge.kernel < 0 ? -1 : kernel_index(log, charge.kernel),
                         name.label == nullptr ? -1 : label(name.label), microseconds(charge.start - start),
                         microseconds(charge.end - start)});
  }
  profile_.runs.push_back(std::move(run));
}

}  // namespace steppe

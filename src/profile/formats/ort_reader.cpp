// ONNX Runtime's trace: a flat array of timed events, which this file gathers into runs.

#include <algorithm>
#include <deque>

#include <optional>
#include <set>
#include <unordered_map>

#include "profile/formats/readers.h"
#include "profile/summary/operators.h"
#include "profile/summary/shapes.h"
#include "profile/summary/summary.h"

namespace steppe::profiling {
namespace {

constexpr std::string_view kNodeSuffix = "_kernel_time";
/// Bounds the memory of a long trace whose shapes never repeat.
constexpr std::size_t kMostShapes = 200'000;

struct Event {
  std::string category;
  std::string name;
  std::string op_type;
  std::string provider;
  std::string node_index;
  std::string inputs;
  std::string outputs;
  double start = 0;
  double duration = 0;
  double thread = 0;

  double bytes = 0;
};

struct Interval {
  double start = 0;
  double end = 0;
  int thread = 0;
};

struct NodeEvent {
  double start = 0;
  double end = 0;
  float bytes = 0;
  int kernel = 0;
  int shapes = -1;
  int thread = 0;
};

/// [{"float":[1,3]},{"int64":[]}] becomes "float[1,3] int64[]".
void read_shapes(JsonReader& json, std::string& text) {
  if (json.peek() != '[') return json.skip();
  json.array([&] {
    json.object([&](std::string_view type) {
      if (!text.empty()) text += ' ';
      text += type;
      text += '[';
      json.array([&] {
        if (text.back() != '[') text += ',';
        text += json.digits();
      });
      text += ']';
    });
  });
}

void read_argument(JsonReader& json, std::string_view key, Event& event) {
  if (key == "op_name") {
    event.op_type = json.name();
  } else if (key == "provider") {
    event.provider = json.string();
  } else if (key == "input_type_shape") {
    read_shapes(json, event.inputs);
  } else if (key == "output_type_shape") {
    read_shapes(json, event.outputs);
  } else if (key == "node_index") {
    event.node_index = json.digits();
  } else if (key == "activation_size" || key == "parameter_size" || key == "output_size") {
    event.bytes += json.number();
  } else {
    json.skip();
  }
}

/// Reusing one `event` spares its strings' allocations.
void read_event(JsonReader& json, Event& event) {
  for (std::string* text : {&event.category, &event.name, &event.op_type, &event.provider, &event.node_index,
                            &event.inputs, &event.outputs})
    text->clear();
  event.start = event.duration = event.thread = event.bytes = 0;
  json.object([&](std::string_view key) {
    if (key == "cat") {
      event.category = json.string();
    } else if (key == "name") {
      event.name = json.name();
    } else if (key == "ts") {
      event.start = json.number();
    } else if (key == "dur") {
      event.duration = std::max(0.0, json.number());
    } else if (key == "tid" && json.peek() != '"') {
      event.thread = json.number();
    } else if (key == "args" && json.peek() == '{') {
      json.object([&](std::string_view argument) { read_argument(json, argument, event); });
    } else {
      json.skip();
    }
  });
}

bool is_gpu_provider(std::string_view provider) {
  const std::string_view maker = provider.substr(0, provider.find("ExecutionProvider"));
  return is_one_of(maker, "CUDA Tensorrt NvTensorRTRTX ROCM MIGraphX Dml WebGpu");
}

/// The first run pays for allocation and tuning, and the next few can still be far slower than the rest.
void mark_warm_up(std::vector<ProfileRun>& runs) {
  constexpr double kStillWarming = 1.5;
  if (runs.size() < 2) return;
  runs[0].warm_up = true;
  std::vector<double> later;
  for (std::size_t i = 1; i < runs.size(); ++i) {
    if (runs[i].shapes == runs[0].shapes) later.push_back(runs[i].wall_us);
  }
  const double usual = median(later);
  for (std::size_t i = 1; i <= later.size() / 4; ++i) {
    if (runs[i].shapes != runs[0].shapes || runs[i].wall_us < kStillWarming * usual) break;
    runs[i].warm_up = true;
  }
}

class TraceBuilder {
 public:
  TraceBuilder() { profile_.engine = Engine::kOnnxRuntime; }

  void add(Event& event) {
    const int thread = threads_.try_emplace(event.thread, threads_.size()).first->second;
    const Interval interval{event.start, event.start + event.duration, thread};
    if (event.name == "model_run") calls_.push_back(interval);
    if (event.name.ends_with("Executor::Execute")) executions_.push_back(interval);
    if (event.category != "Node" || !event.name.ends_with(kNodeSuffix)) return;
    event.name.resize(event.name.size() - kNodeSuffix.size());
    nodes_.push_back(
        {interval.start, interval.end, static_cast<float>(event.bytes), kernel_for(event), shapes_for(event), thread});
  }

  Profile finish(bool cut_off) {
    if (cut_off) profile_.notes.emplace_back(kCutOffNote);
    const auto by_start = [](const auto& a, const auto& b) { return a.start < b.start; };
    std::stable_sort(calls_.begin(), calls_.end(), by_start);
    std::stable_sort(executions_.begin(), executions_.end(), by_start);
    // An If is recorded after the nodes inside it, and may start in the same microsecond as the first of them.
    std::stable_sort(nodes_.begin(), nodes_.end(), [&](const NodeEvent& a, const NodeEvent& b) {
      return a.start != b.start ? a.start < b.start : holders_[a.kernel] > holders_[b.kernel];
    });
    if (calls_.empty() && !nodes_.empty()) {
      calls_.push_back({nodes_[0].start, std::ranges::max(nodes_, {}, &NodeEvent::end).end, nodes_[0].thread});
      executions_.clear();
      profile_.notes.emplace_back("No run is complete, so the figures cover only the start of the first.");
    }
    if (gather_launches() > 0) {
      profile_.notes.emplace_back(
          "An unfinished run is left out. ONNX Runtime stops recording at a million events, even in mid-run.");
    }
    const bool on_gpu = std::ranges::any_of(profile_.kernels, &ProfileKernel::on_gpu);
    profile_.environment["device"] = on_gpu ? "gpu" : "cpu";
    before_ = add_label(on_gpu ? "input copies" : "checking the inputs");
    after_ = add_label(on_gpu ? "output copies and the last wait for the GPU" : "handing over the outputs");
    for (std::size_t i = 0; i < calls_.size(); ++i) charge(profile_.runs[i], execution_of(calls_[i]), on_gpu);
    name_input_shapes();
    mark_warm_up(profile_.runs);
    return std::move(profile_);
  }

 private:
  int add_label(std::string text) {
    profile_.labels.push_back(std::move(text));
    return static_cast<int>(profile_.labels.size()) - 1;
  }

  int kernel_for(const Event& event) {
    key_.clear();
    for (const std::string* part : {&event.node_index, &event.op_type, &event.provider, &event.name})
      (key_ += *part) += ' ';
    const auto [entry, is_new] = kernels_.try_emplace(key_, profile_.kernels.size());
    if (is_new) {
      profile_.kernels.push_back(
          {"", event.op_type, event.provider, is_gpu_provider(event.provider), {{event.name, event.op_type}}});
      holders_.push_back(holds_nodes(event.op_type));
    }
    return entry->second;
  }

  int shapes_for(const Event& event) {
    if (event.inputs.empty() && event.outputs.empty()) return -1;
    const std::string& text = key_.assign(event.inputs).append(" -> ").append(event.outputs);
    if (const auto found = shapes_.find(text); found != shapes_.end()) return found->second;
    return shapes_.size() < kMostShapes ? shapes_[text] = add_label(text) : -1;
  }

  double flops_of(const NodeEvent& node) {
    if (node.shapes < 0) return 0;
    const auto [entry, is_new] = flops_.try_emplace(std::int64_t{node.kernel} << 32 | node.shapes, 0);
    if (is_new)
      entry->second = count_flops(profile_.kernels[node.kernel].kind, parse_shapes(profile_.labels[node.shapes]));
    return entry->second;
  }

  /// Gives each node to the call that its thread was in, and counts those in none. The parallel executor's workers
  /// make no calls of their own, so theirs go to the latest call.
  std::size_t gather_launches() {
    std::vector<bool> multiplies;
    for (const ProfileKernel& kernel : profile_.kernels) multiplies.push_back(is_matrix_operator(kernel.kind));
    for (const Interval& call : calls_) profile_.runs.push_back({call.start, call.end - call.start});
    std::vector<int> latest_call(threads_.size(), -1);
    std::size_t begun = 0;
    std::size_t strays = 0;
    for (; !nodes_.empty(); nodes_.pop_front()) {
      const NodeEvent& node = nodes_.front();
      for (; begun < calls_.size() && calls_[begun].start <= node.start; ++begun) {
        int& latest = latest_call[calls_[begun].thread];
        if (latest >= 0) profile_.runs[latest].launches.shrink_to_fit();
        latest = begun;
      }
      const int call = latest_call[node.thread] >= 0 ? latest_call[node.thread] : static_cast<int>(begun) - 1;
      if (call < 0 || node.start > calls_[call].end) {
        ++strays;
        continue;
      }
      const double origin = calls_[call].start;
      profile_.runs[call].launches.push_back({node.kernel, node.shapes, node.start - origin, node.end - origin,
                                              multiplies[node.kernel] ? flops_of(node) : 0, node.bytes});
    }
    return strays;
  }

  /// The main graph's execution, from the call's start. Those of subgraphs begin later.
  std::optional<Interval> execution_of(const Interval& call) const {
    auto next = std::ranges::lower_bound(executions_, call.start, {}, &Interval::start);
    for (; next != executions_.end() && next->start <= call.end; ++next) {
      if (next->thread == call.thread) return Interval{next->start - call.start, next->end - call.start};
    }
    return {};
  }

  /// Makes the spans. What lies between the nodes is left uncovered.
  void charge(ProfileRun& run, std::optional<Interval> execution, bool on_gpu) {
    if (!execution && run.launches.empty()) return;
    if (!execution)
      execution = {run.launches[0].start_us, std::ranges::max(run.launches, {}, &ProfileLaunch::end_us).end_us};
    run.spans.reserve(run.launches.size() + 2);
    double now = 0;
    const auto charge_until = [&](double end, SpanKind kind, int kernel, int label) {
      end = std::min(end, run.wall_us);
      if (end > now) run.spans.push_back({kind, kernel, label, now, end});
      now = std::max(now, end);
    };
    std::vector<const ProfileLaunch*> open;
    const auto advance_to = [&](double time) {
      for (; !open.empty(); open.pop_back()) {
        charge_until(std::min(open.back()->end_us, time), SpanKind::kKernel, open.back()->kernel, -1);
        if (open.back()->end_us > time) break;
      }
      now = std::max(now, time);
    };
    const double first = run.launches.empty() ? execution->start : std::min(execution->start, run.launches[0].start_us);
    charge_until(first, on_gpu ? SpanKind::kCopy : SpanKind::kHost, -1, before_);
    for (const ProfileLaunch& launch : run.launches) {
      advance_to(launch.start_us);
      ProfileKernel& kernel = profile_.kernels[launch.kernel];
      if (!open.empty() && open.back()->kernel != launch.kernel) kernel.parent = open.back()->kernel;
      if (holders_[launch.kernel]) {
        open.push_back(&launch);
      } else {
        charge_until(launch.end_us, is_device_copy(kernel.kind) ? SpanKind::kCopy : SpanKind::kKernel, launch.kernel,
                     -1);
      }
    }
    advance_to(execution->end);
    charge_until(run.wall_us, on_gpu ? SpanKind::kWait : SpanKind::kHost, -1, after_);
  }

  /// The trace does not list the model's inputs. The first node's stand for them, unless only those of the first
  /// convolution or matrix product change.
  void name_input_shapes() {
    const auto first_input = [&](const ProfileRun& run, bool of_matrix) -> std::string {
      for (const ProfileLaunch& launch : run.launches) {
        if (launch.shapes < 0 || (of_matrix && !is_matrix_operator(profile_.kernels[launch.kernel].kind))) continue;
        const LaunchShapes shapes = parse_shapes(profile_.labels[launch.shapes]);
        if (!shapes.inputs.empty()) return format_extents(shapes.inputs[0]);
      }
      return "";
    };
    for (const bool of_matrix : {false, true, false}) {
      std::set<std::string> seen;
      for (ProfileRun& run : profile_.runs) seen.insert(run.shapes = first_input(run, of_matrix));
      if (seen.size() > 1) return;
    }
  }

  Profile profile_;
  std::deque<NodeEvent> nodes_;
  std::vector<Interval> calls_;
  std::vector<Interval> executions_;
  std::vector<bool> holders_;
  std::unordered_map<double, int> threads_;
  std::unordered_map<std::string, int> kernels_;
  std::unordered_map<std::string, int> shapes_;
  std::unordered_map<std::int64_t, double> flops_;
  std::string key_;
  int before_ = -1;
  int after_ = -1;
};

}  // namespace

Profile read_ort(JsonReader& json) {
  TraceBuilder builder;
  try {
    Event event;
    json.array([&] {
      read_event(json, event);
      builder.add(event);
    });
  } catch (const CutOff&) {
    return builder.finish(true);
  }
  return builder.finish(false);
}

}  // namespace steppe::profiling

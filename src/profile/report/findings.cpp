#include "profile/report/findings.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "profile/report/extract_command.h"
#include "profile/summary/operators.h"
#include "profile/summary/shapes.h"
#include "profile/summary/words.h"

namespace steppe::profiling {
namespace {

/// The share of a run from which a cost is worth a finding.
constexpr double kNotable = 0.05;

class Reader {
 public:
  explicit Reader(const Summary& summary)
      : summary_(summary),
        profile_(*summary.profile),
        unit_(unit_of(profile_.engine)),
        ours_(profile_.engine == Engine::kSteppe),
        on_gpu_(std::ranges::any_of(profile_.kernels, &ProfileKernel::on_gpu)) {}

  std::vector<Finding> read() {
    find_stalls();
    find_fallbacks();
    find_slow_algorithms();
    find_waits();
    find_transposes();
    find_layout_changes();
    find_both_branches();
    find_selects();
    find_overheads();
    find_distance_from_limit();
    find_idle_tensor_cores();
    find_profiler_cost();
    find_costliest_operator();
    find_costliest_node();
    std::ranges::stable_sort(findings_, std::greater(), &Finding::cost_us);
    return std::move(findings_);
  }

 private:
  const ProfileKernel& kernel(int k) const { return profile_.kernels[k]; }
  const KernelCost& cost(int k) const { return summary_.kernels[k]; }
  bool is_notable(double us) const { return us > 0 && us >= kNotable * summary_.wall_us; }
  std::string of_run(double us) const {
    return fmt::format("{} of {} ({})", format_time(us), format_time(summary_.wall_us),
                       format_share(us, summary_.wall_us));
  }

  /// The kernels that ran and pass `test`, the costliest first.
  template <class Test>
  std::vector<int> select(const Test& test) const {
    std::vector<int> chosen;
    std::ranges::copy_if(summary_.order, std::back_inserter(chosen), test);
    std::ranges::stable_sort(chosen, std::greater(), [&](int k) { return cost(k).us; });
    return chosen;
  }

  std::string list_kernels(const std::vector<int>& kernels) const {
    std::vector<std::string> words;
    for (const int k : kernels)
      words.push_back(fmt::format("{} ({})", describe_kernel(kernel(k)), format_time(cost(k).us)));
    return join_words(words);
  }

  std::string list_operators(const std::vector<int>& kernels) const {
    std::vector<std::string> words;
    for (const OperatorCost& entry : cost_by_operator(summary_, kernels)) words.push_back(printable(entry.op_type));
    return join_words(words);
  }

  void explain(const std::vector<int>& kernels) { explained_.insert(kernels.begin(), kernels.end()); }

  void find_stalls() {
    const std::vector<Stall>& stalls = summary_.stalls;
    if (stalls.empty()) return;
    std::vector<double> extra(profile_.kernels.size());
    Samples walls;
    double total = 0;
    for (const Stall& stall : stalls) {
      const std::vector<double> times = kernel_times(profile_, profile_.runs[stall.run]);
      for (std::size_t k = 0; k < times.size(); ++k) extra[k] += times[k] - cost(k).us;
      walls.push_back(profile_.runs[stall.run].wall_us);
      total += stall.extra_us;
    }
    std::map<std::string, double> by_operator;
    for (std::size_t k = 0; k < extra.size(); ++k) by_operator[operator_of(kernel(k))] += extra[k];
    const auto worst = std::ranges::max_element(by_operator, {}, [](const auto& entry) { return entry.second; });
    const bool in_kernels = worst != by_operator.end() && worst->second > 0.3 * total;

    Finding finding{"shape_stall", total / static_cast<double>(stalls.size())};
    finding.title = fmt::format("A stall {} when the input shape changes",
                                in_kernels ? "in " + printable(worst->first) : fmt::format("outside the {}s", unit_));
    finding.text =
        fmt::format("{} after a change of shape took about {}, against {} otherwise.",
                    counted(std::ssize(stalls), "run"), format_time(median(walls)), format_time(summary_.wall_us));
    if (std::ranges::any_of(stalls, &Stall::seen_before)) finding.text += " It happens even for a shape seen before.";
    if (in_kernels) {
      finding.kernels =
          select([&](int k) { return operator_of(kernel(k)) == worst->first && extra[k] > 0.001 * total; });
      std::ranges::stable_sort(finding.kernels, std::greater(), [&](int k) { return extra[k]; });
      std::vector<std::string> words;
      for (const int k : finding.kernels) {
        words.push_back(
            fmt::format("{} ({})", describe_kernel(kernel(k)), format_change(extra[k] / std::ssize(stalls))));
      }
      if (!words.empty()) finding.text += " The extra time is in " + join_words(words) + ".";
    }
    finding.advice = "Pad the inputs to one shape, or run inputs of equal shape one after another.";
    if (!ours_ && on_gpu_ && in_kernels && family_of(worst->first).starts_with("Conv")) {
      finding.advice =
          "cuDNN plans each convolution again for the new shape. Pad the inputs to one shape, keep a session "
          "for each of a few shapes, or run the model in Steppe, which plans nothing per shape.";
    }
    findings_.push_back(std::move(finding));
  }

  void find_fallbacks() {
    // ONNX Runtime keeps arithmetic on shapes on the CPU by design, and that costs little.
    constexpr double kShapeBytes = 1024;
    constexpr double kShapeUs = 100;
    if (profile_.engine != Engine::kOnnxRuntime || !on_gpu_) return;
    const std::vector<int> fallen = select([&](int k) {
      if (kernel(k).on_gpu || holds_nodes(kernel(k).kind) || is_layout_change(kernel(k).kind)) return false;
      return cost(k).bytes > kShapeBytes * cost(k).calls || cost(k).us > kShapeUs * cost(k).calls;
    });
    const std::vector<int> copies = select([&](int k) {
      return cost(k).waited_for.empty() && (is_device_copy(kernel(k).kind) || is_layout_change(kernel(k).kind));
    });
    const double copy_us = summary_.total_us(copies);
    Finding finding{"cpu_fallback", summary_.total_us(fallen) + copy_us};
    if (fallen.empty()) {
      if (!is_notable(copy_us)) return;
      finding.kind = "device_copies";
      finding.title = "Copies between the GPU and the CPU take " + of_run(copy_us);
      finding.text = "They are " + list_kernels(copies) + ".";
      finding.advice = "Set the session's log_severity_level to 1 to see which nodes need them.";
    } else {
      finding.title = fmt::format("{} fell back to the CPU: {}", list_operators(fallen), of_run(finding.cost_us));
      finding.text = fmt::format("On the CPU: {}.", list_kernels(fallen));
      if (!copies.empty()) {
        finding.text += fmt::format(" The copies round them ({}) take {}.", counted(std::ssize(copies), "node"),
                                    format_time(copy_us));
      }
      finding.advice = kFallbackAdvice;
    }
    finding.kernels = fallen;
    finding.kernels.insert(finding.kernels.end(), copies.begin(), copies.end());
    explain(finding.kernels);
    findings_.push_back(std::move(finding));
  }

  void find_slow_algorithms() {
    const std::vector<int> slow = select([&](int k) { return has_slow_algorithm(summary_, k); });
    const double us = summary_.total_us(slow);
    if (!is_notable(us)) return;
    std::set<std::string> shapes;
    for (const int run : summary_.runs) shapes.insert(profile_.runs[run].shapes);
    findings_.push_back(
        {"slow_convolution", us,
         fmt::format("A slow algorithm in {} takes {}", counted(std::ssize(slow), "Conv node"), of_run(us)),
         fmt::format(
             "Queueing a convolution takes tens of microseconds, but these take far longer than their "
             "arithmetic explains: {}.{}",
             list_kernels(slow),
             shapes.size() > 1 ? " The shape keeps changing, so cuDNN may be planning them anew each time." : ""),
         kAlgorithmAdvice, slow, true});
    explain(slow);
  }

  void find_waits() {
    const std::vector<int> waiters = select([&](int k) { return !cost(k).waited_for.empty(); });
    const double us = summary_.total_us(waiters);
    explain(waiters);
    if (!is_notable(us)) return;
    // Each wait is shared among the heaviest few of its queue, only to put the suspects in order.
    std::map<int, double> suspicion;
    for (const int waiter : waiters) {
      double share = cost(waiter).us;
      for (const int k : cost(waiter).waited_for) suspicion[k] += share /= 2;
    }
    std::vector<int> suspects = select([&](int k) { return suspicion.contains(k) && suspicion[k] > 0.005 * us; });
    std::ranges::stable_sort(suspects, std::greater(), [&](int k) { return suspicion[k]; });
    std::vector<std::string> types;
    for (const std::string& type : node_types(profile_, suspects)) types.push_back(printable(type));
    types.resize(std::min<std::size_t>(types.size(), 3));
    std::vector<std::string> queue;
    for (const int k : cost(waiters[0]).waited_for) queue.push_back(describe_kernel(kernel(k)));
    findings_.push_back(
        {"gpu_wait", us,
         fmt::format("{} waits for the GPU for {}, and is not the culprit", list_operators(waiters), of_run(us)),
         fmt::format(
             "The time of {} belongs to the work queued since the previous wait, where the heaviest operators "
             "are {}. The longest wait, {} in {}, follows {}. This is inferred from the nodes' order and sizes.",
             counted(std::ssize(waiters), "such node"), join_words(types), format_time(cost(waiters[0]).us),
             quote(name_of(kernel(waiters[0]))), join_words(queue)),
         "Profile again with CUDA_LAUNCH_BLOCKING=1 in the environment, which charges each node its own GPU time.",
         suspects, true});
  }

  void find_transposes() {
    const std::vector<int> transposes = select([&](int k) {
      const auto only_moves = [](const ProfileNode& node) {
        return is_one_of(node.op_type, "Transpose Reshape Squeeze Unsqueeze Identity");
      };
      return operator_of(kernel(k)) == "Transpose" && std::ranges::all_of(kernel(k).nodes, only_moves);
    });
    const double us = summary_.total_us(transposes);
    if (transposes.empty() || us < (ours_ ? kNotable : 0.01) * summary_.wall_us) return;
    const double all_us = summary_.total_us(summary_.order);
    findings_.push_back(
        {"transposes", us,
         fmt::format("{} survived optimisation: {}", counted(std::ssize(transposes), "Transpose"), of_run(us)),
         fmt::format("That is {} of the time in {}s: {}.", format_share(us, all_us), unit_, list_kernels(transposes)),
         is_notable(us) ? "Export with channels-first inputs and outputs (tf2onnx: --inputs-as-nchw and "
                          "--outputs-as-nchw), or keep one layout through the model."
                        : "",
         transposes});
    explain(transposes);
  }

  void find_layout_changes() {
    const std::vector<int> changes =
        select([&](int k) { return is_layout_change(kernel(k).kind) && cost(k).us > 0 && !explained_.contains(k); });
    const double us = summary_.total_us(changes);
    if (!is_notable(us)) return;
    findings_.push_back(
        {"layout_changes", us, "Changes of layout or type that the engine inserted take " + of_run(us),
         "They are " + list_kernels(changes) + ".",
         profile_.engine == Engine::kTensorRt
             ? "Pass inputs and outputs in the engine's own format, with trtexec's --inputIOFormats and "
               "--outputIOFormats."
             : "They surround operators that lack the convolutions' blocked layout. Compare with "
               "graph_optimization_level ORT_ENABLE_EXTENDED, which does without it.",
         changes});
    explain(changes);
  }

  /// No file says which branch a node is in, but exporters and inliners put it in the name.
  void find_both_branches() {
    constexpr std::string_view kMarks[2][4] = {{"then_branch", "true_graph", "/then/", "then_"},
                                               {"else_branch", "false_graph", "/else/", "else_"}};
    std::map<std::string, std::array<std::set<int>, 2>> sides;
    std::map<int, int> calls;
    const ProfileRun& run = profile_.runs[summary_.typical_runs[0]];
    for (const ProfileLaunch& launch : run.launches) ++calls[launch.kernel];
    for (const auto& [k, count] : calls) {
      // Different turns of a Loop may rightly take different sides.
      const int parent = kernel(k).parent;
      if (count > 1 || (parent >= 0 && calls.contains(parent) && calls.at(parent) > 1)) continue;
      const std::string& name = name_of(kernel(k));
      for (int side = 0; side < 2; ++side) {
        for (const std::string_view mark : kMarks[side]) {
          const std::size_t at = name.find(mark);
          if (at == std::string::npos) continue;
          sides[fmt::format("{} {}", parent, name.substr(0, at))][side].insert(k);
          break;
        }
      }
    }
    for (const auto& entry : sides) {
      const std::vector<int> first = select([&](int k) { return entry.second[0].contains(k); });
      const std::vector<int> second = select([&](int k) { return entry.second[1].contains(k); });
      const double us = std::min(summary_.total_us(first), summary_.total_us(second));
      if (!is_notable(us)) continue;
      findings_.push_back(
          {"both_branches", us, "Both sides of an If run, which wastes at least " + of_run(us),
           fmt::format("One run holds {} of the then side, with {}, and {} of the else side, with {}. This is inferred "
                       "from the names.",
                       format_time(summary_.total_us(first)), describe_kernel(kernel(first[0])),
                       format_time(summary_.total_us(second)), describe_kernel(kernel(second[0]))),
           kBranchAdvice, select([&](int k) { return entry.second[0].contains(k) || entry.second[1].contains(k); }),
           true});
    }
  }

  /// A traced `if` becomes a Where on one flag, and TensorRT folds an If with its sides into one layer.
  void find_selects() {
    std::map<Extents, int> products;
    double elapsed = 0;
    for (const int k : summary_.order) {
      elapsed += cost(k).us;
      const auto is_if = [](const ProfileNode& node) { return node.op_type == "If"; };
      if (kernel(k).kind == "ForeignNode" && std::ranges::any_of(kernel(k).nodes, is_if) && is_notable(cost(k).us)) {
        findings_.push_back({"both_branches",
                             cost(k).us,
                             "Both sides of an If may be running in " + of_run(cost(k).us),
                             fmt::format("The If is inside one layer, {}. If its time is the same for either "
                                         "condition, both sides run.",
                                         quote(name_of(kernel(k)))),
                             kBranchAdvice,
                             {k},
                             true});
      }
      if (cost(k).shapes < 0) continue;
      const LaunchShapes shapes = parse_shapes(profile_.labels[cost(k).shapes]);
      if (is_matrix_operator(operator_of(kernel(k))) && !shapes.outputs.empty()) ++products[shapes.outputs[0]];
      if (kernel(k).kind != "Where" || shapes.inputs.size() != 3 || element_count(shapes.inputs[0]) != 1) continue;
      if (shapes.inputs[1] != shapes.inputs[2] || products[shapes.inputs[1]] < 2 || !is_notable(elapsed)) continue;
      findings_.push_back({"both_branches",
                           elapsed,
                           "Both sides of a choice are computed, within " + of_run(elapsed),
                           fmt::format("{} picks one of two whole results by a single flag, and the other is thrown "
                                       "away. This is inferred from the shapes.",
                                       describe_kernel(kernel(k))),
                           kBranchAdvice,
                           {k},
                           true});
      elapsed = 0;
    }
  }

  void find_overheads() {
    std::vector<const Overhead*> parts;
    double us = 0;
    for (const Overhead& overhead : summary_.overheads) {
      us += overhead.us;
      if (overhead.us > 0.005 * summary_.wall_us) parts.push_back(&overhead);
    }
    if (!is_notable(us) || parts.empty()) return;
    std::ranges::stable_sort(parts, std::greater(), &Overhead::us);
    std::vector<std::string> words;
    for (const Overhead* part : parts)
      words.push_back(fmt::format("{}, {}", printable(part->label), format_time(part->us)));
    Finding finding{"outside_nodes", us, fmt::format("{} is outside the {}s", of_run(us), unit_)};
    finding.text = fmt::format("No {} is at fault for it: ", unit_);
    for (std::size_t i = 0; i < words.size(); ++i) finding.text += words[i] + (i + 1 < words.size() ? "; " : ".");
    finding.advice = advise_on(*parts[0]);
    findings_.push_back(std::move(finding));
  }

  const char* advise_on(const Overhead& overhead) const {
    const std::optional<SpanKind> kind = overhead.kind;
    if (!kind) {
      return profile_.engine == Engine::kOnnxRuntime
                 ? "Much of the time between nodes is the profiler's own. Time a run without it to see how much."
                 : "Profile again on a machine that is doing nothing else.";
    }
    if (kind == SpanKind::kHost) return "Run larger batches, which share the cost of a call, and repeat input shapes.";
    if (kind == SpanKind::kWait && ours_)
      return overhead.label == "readbacks"
                 ? "`steppe explain MODEL` lists the values that the host waits for, and why."
                 : "Run larger batches: these waits are the same for each call, whatever its size.";
    return "Keep inputs and outputs on the GPU (IOBinding), or make them smaller. A wait that remains is the GPU at "
           "work.";
  }

  void find_distance_from_limit() {
    constexpr double kFar = 4;
    // About what the smallest kernel takes, however little it has to do.
    constexpr double kLaunchUs = 2;
    constexpr std::size_t kMostNamed = 5;
    const std::vector<int> cliffs = select([&](int k) {
      return cost(k).limit_us > 0 && cost(k).us > kFar * (cost(k).limit_us + kLaunchUs * cost(k).calls) &&
             cost(k).us > 0.02 * summary_.wall_us;
    });
    Finding finding{"far_from_limit"};
    std::vector<std::string> words;
    for (const int k : cliffs) {
      finding.cost_us += cost(k).us - cost(k).limit_us;
      words.push_back(fmt::format("{} ({}, which is {} its limit of {})", describe_kernel(kernel(k)),
                                  format_time(cost(k).us), format_factor(cost(k).us / cost(k).limit_us),
                                  format_time(cost(k).limit_us)));
      if (words.size() > kMostNamed) continue;
      std::string command = extract_command(summary_, k, fmt::format("slow_{}.onnx", words.size()));
      if (!command.empty()) finding.commands.push_back(std::move(command));
    }
    if (!is_notable(finding.cost_us)) return;
    finding.title = fmt::format("Distance from the hardware's limit in {} costs {}", counted(std::ssize(cliffs), unit_),
                                of_run(finding.cost_us));
    finding.text = "The costliest: " + join_words(words, kMostNamed) + ".";
    finding.advice = fmt::format(
        "Small tensors cannot fill the hardware, so try a larger batch. If these are large, report them. {}",
        finding.commands.empty() ? "`steppe extract` cuts nodes out, with random weights."
                                 : "Each command cuts one out, with random weights:");
    finding.kernels = cliffs;
    findings_.push_back(std::move(finding));
  }

  void find_idle_tensor_cores() {
    const auto precision = profile_.environment.find("precision");
    if (!ours_ || !profile_.environment.contains("tf32") || precision == profile_.environment.end() ||
        !is_one_of(precision->second, "tf32 bf16"))
      return;
    const std::vector<int> plain = select([&](int k) { return kernel(k).detail.ends_with("FMA"); });
    const double us = summary_.total_us(plain);
    if (!is_notable(us)) return;
    explain(plain);
    findings_.push_back(
        {"idle_tensor_cores", us, "Products without the tensor cores take " + of_run(us),
         fmt::format("This GPU has no {}, so these run in plain float32: {}.", precision->second, list_kernels(plain)),
         "Run with --precision auto, which uses float16 wherever it does not overflow, and confirm the "
         "results with `steppe check`.",
         plain});
  }

  void find_profiler_cost() {
    constexpr double kNegligibleUs = 20;
    if (!summary_.unprofiled_us) return;
    const double unprofiled = *summary_.unprofiled_us;
    const double us = summary_.wall_us - unprofiled;
    if (us < kNegligibleUs || !is_notable(us)) return;
    findings_.push_back({"profiler_overhead", us, "Profiling itself, or a busy machine, added " + of_run(us),
                         fmt::format("Without the profiler a run took {}.", format_time(unprofiled)),
                         "Trust the shares more than the times, or profile again on a quiet machine."});
  }

  void find_costliest_operator() {
    const std::vector<OperatorCost> costs =
        cost_by_operator(summary_, select([&](int k) { return !explained_.contains(k) && !kernel(k).nodes.empty(); }));
    if (costs.empty() || (!findings_.empty() && costs[0].us < 0.1 * summary_.wall_us)) return;
    const OperatorCost& top = costs[0];
    const auto precision = profile_.environment.find("precision");
    const bool could_halve = ours_ && on_gpu_ && is_matrix_operator(top.op_type) &&
                             precision != profile_.environment.end() && !precision->second.ends_with("16") &&
                             precision->second != "auto";
    findings_.push_back({"costliest_operator", top.us,
                         fmt::format("{} takes {}, in {}", printable(top.op_type), of_run(top.us),
                                     counted(std::ssize(top.kernels), unit_)),
                         "The costliest: " + list_kernels(top.kernels) + ".",
                         could_halve ? "Run with --precision fp16, and confirm the results with `steppe check`." : "",
                         top.kernels});
  }

  /// One node may outweigh each of the many that make another operator the costliest.
  void find_costliest_node() {
    const std::vector<int> ranked =
        select([&](int k) { return cost(k).us > 0 && cost(k).waited_for.empty() && !kernel(k).nodes.empty(); });
    if (ranked.empty()) return;
    const int top = ranked[0];
    const std::string name = quote(name_of(kernel(top)));
    const auto names_it = [&](const Finding& finding) { return finding.text.find(name) != std::string::npos; };
    if (std::ranges::any_of(findings_, names_it)) return;
    // Where the time is in no node, as on a GPU that ONNX Runtime only queues work for, naming one would mislead.
    const auto blames_nodes = [](const Finding& finding) {
      return finding.kind == std::string_view("costliest_operator");
    };
    if (std::ranges::none_of(findings_, blames_nodes)) return;
    Finding finding{"costliest_node", cost(top).us};
    finding.title =
        fmt::format("The costliest {}, {}, takes {}", unit_, describe_kernel(kernel(top)), of_run(cost(top).us));
    finding.text = ranked.size() == 1 ? fmt::format("No other {} takes any time.", unit_)
                                      : "The next: " + list_kernels({ranked.begin() + 1, ranked.end()}) + ".";
    finding.kernels = {top};
    findings_.push_back(std::move(finding));
  }

  static constexpr const char* kBranchAdvice =
      "Export the choice as an If with each side inside its branch (torch.jit.script or torch.cond), and run it in "
      "Steppe, which executes one side. Or split the model in two and choose in your program.";

  const Summary& summary_;
  const Profile& profile_;
  const char* unit_;
  bool ours_;
  bool on_gpu_;
  std::set<int> explained_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> find_findings(const Summary& summary) { return Reader(summary).read(); }

std::vector<OperatorCost> cost_by_operator(const Summary& summary, std::vector<int> kernels) {
  std::ranges::stable_sort(kernels, std::greater(), [&](int k) { return summary.kernels[k].us; });
  std::vector<OperatorCost> costs;
  std::map<std::string, std::size_t> places;
  for (const int k : kernels) {
    const std::string& op_type = operator_of(summary.profile->kernels[k]);
    const auto [place, is_new] = places.try_emplace(op_type, costs.size());
    if (is_new) costs.push_back({op_type});
    costs[place->second].us += summary.kernels[k].us;
    costs[place->second].kernels.push_back(k);
  }
  std::ranges::stable_sort(costs, std::greater(), &OperatorCost::us);
  return costs;
}

bool has_slow_algorithm(const Summary& summary, int kernel) {
  // A healthy convolution holds the host for 20 to 150 µs. Even under CUDA_LAUNCH_BLOCKING, a small GPU beats these
  // rates.
  constexpr double kSlowUs = 500;
  constexpr double kFlopsPerUs = 3e5;
  constexpr double kBytesPerUs = 2e4;
  const ProfileKernel& node = summary.profile->kernels[kernel];
  const KernelCost& cost = summary.kernels[kernel];
  return summary.profile->engine == Engine::kOnnxRuntime && node.on_gpu && family_of(node.kind) == "Conv" &&
         cost.us > kSlowUs * cost.calls + cost.flops / kFlopsPerUs + cost.bytes / kBytesPerUs;
}

}  // namespace steppe::profiling

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "fail.h"
#include "shapes.h"
#include "steppe/device.h"
#include "steppe/terminal.h"
#include "text.h"

namespace steppe::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Json = nlohmann::ordered_json;
using Milliseconds = std::vector<double>;

/// A shape gets its CUDA graph some time after it recurs, and the GPU's clocks take a while to rise.
constexpr int kLeastWarmUpRounds = 3;
constexpr double kWarmUpShare = 0.2;
constexpr int kLeastRounds = 3;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

struct Timings {
  Milliseconds with_copies;
  Milliseconds without_copies;
};

/// One set of inputs.
struct Case {
  std::vector<NamedTensor> inputs;
  NamedShapes shapes;
  double first_sight = 0;
  Timings steady;
};

struct Report {
  double driver_start = 0;
  double load = 0;
  SessionStats at_load;
  SessionStats at_end;
  std::vector<Case> cases;
  Timings steady;  ///< Of all cases together.
};

std::vector<Case> make_cases(const ModelInfo& info, const Arguments& arguments) {
  std::vector<Case> cases;
  for (std::vector<NamedTensor>& inputs : all_cases(info, arguments)) {
    Case& one = cases.emplace_back(Case{std::move(inputs)});
    for (const NamedTensor& input : one.inputs) one.shapes[input.name] = input.tensor.shape();
  }
  return cases;
}

/// Loads the driver and makes the GPU's context, which a process pays for once whatever models it loads.
double start_driver(const std::optional<Device>& asked) {
  if (asked && !asked->is_cuda()) return 0;
  const Clock::time_point start = Clock::now();
  const std::optional<int> gpu = asked ? asked->index : first_usable_gpu();
  if (!gpu) return 0;
  allocate(DType::kUint8, {1}, Device::cuda(*gpu));
  return milliseconds_since(start);
}

/// Times `call(0)` to `call(count - 1)` in turn, round after round. `way` is for the line of progress.
template <class Call>
std::vector<Milliseconds> cycle(const char* way, std::size_t count, const Arguments& arguments, const Call& call) {
  ProgressLine progress(fmt::format("Timing calls {}", way));
  const double budget = arguments.seconds * 1e3;
  Clock::time_point start = Clock::now();
  for (int round = 0; round < kLeastWarmUpRounds || milliseconds_since(start) < kWarmUpShare * budget; ++round) {
    for (std::size_t i = 0; i < count; ++i) call(i);
  }
  const auto share_done = [&](std::int64_t rounds) {
    const double least =
        static_cast<double>(rounds) / static_cast<double>(arguments.runs > 0 ? arguments.runs : kLeastRounds);
    return arguments.runs > 0 || budget == 0 ? least : std::min(least, milliseconds_since(start) / budget);
  };
  std::vector<Milliseconds> times(count);
  start = Clock::now();
  for (std::int64_t round = 0; share_done(round) < 1; ++round) {
    progress.advance_to(share_done(round));
    for (std::size_t i = 0; i < count; ++i) {
      const Clock::time_point before = Clock::now();
      call(i);
      times[i].push_back(milliseconds_since(before));
    }
  }
  return times;
}

std::vector<Milliseconds> time_on_device(const Session& session, const std::vector<Case>& cases,
                                         const Arguments& arguments) {
  std::vector<std::vector<NamedTensor>> inputs;
  for (const Case& one : cases) {
    for (NamedTensor& input : inputs.emplace_back(one.inputs)) input.tensor = copy_to(input.tensor, session.device());
  }
  std::vector<OutputRequest> outputs;
  for (const ValueInfo& output : session.info().outputs) outputs.push_back({output.name, session.device(), {}});
  return cycle("without copies", cases.size(), arguments, [&](std::size_t i) { session.run(inputs[i], outputs); });
}

void time_calls(const Session& session, const Arguments& arguments, Report& report) {
  std::vector<Case>& cases = report.cases;
  for (Case& one : cases) {
    const Clock::time_point start = Clock::now();
    session.run(one.inputs);
    one.first_sight = milliseconds_since(start);
  }
  const auto with_copies =
      cycle("with copies", cases.size(), arguments, [&](std::size_t i) { session.run(cases[i].inputs); });
  // The CPU reads and writes the caller's memory directly, so there the two ways are one.
  const auto without_copies = session.device().is_cuda() ? time_on_device(session, cases, arguments) : with_copies;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    cases[i].steady = {with_copies[i], without_copies[i]};
    std::ranges::copy(with_copies[i], std::back_inserter(report.steady.with_copies));
    std::ranges::copy(without_copies[i], std::back_inserter(report.steady.without_copies));
  }
}

/// The least time that `share` of the calls stay within.
double percentile(Milliseconds times, double share) {
  const auto rank = static_cast<std::ptrdiff_t>(std::ceil(share * static_cast<double>(times.size())));
  const auto place = times.begin() + std::max<std::ptrdiff_t>(rank, 1) - 1;
  std::ranges::nth_element(times, place);
  return *place;
}

Json latency_json(const Milliseconds& times) {
  return {{"median_ms", percentile(times, 0.5)}, {"p90_ms", percentile(times, 0.9)},
          {"p99_ms", percentile(times, 0.99)},   {"min_ms", percentile(times, 0)},
          {"max_ms", percentile(times, 1)},      {"calls", times.size()}};
}

void add_timings(const Timings& timings, Json& object) {
  object["with_copies"] = latency_json(timings.with_copies);
  object["without_copies"] = latency_json(timings.without_copies);
}

void print_json(const Session& session, const Report& report) {
  Json result{{"device", name_of(session.device())},
              {"device_reason", session.device_reason()},
              {"precision", name_of(session.precision())},
              {"driver_start_ms", report.driver_start},
              {"load_ms", report.load},
              {"first_call_ms", report.cases.front().first_sight},
              {"kernels_compiled", report.at_load.kernels_compiled},
              {"kernels_from_cache", report.at_load.kernels_from_cache},
              {"kernels_compiled_after_load", report.at_end.kernels_compiled - report.at_load.kernels_compiled},
              {"weight_bytes", report.at_end.weight_bytes},
              {"arena_bytes", report.at_end.arena_bytes}};
  add_timings(report.steady, result);
  for (const Case& one : report.cases) {
    Json entry{{"shapes", one.shapes}, {"first_sight_ms", one.first_sight}};
    add_timings(one.steady, entry);
    result["cases"].push_back(std::move(entry));
  }
  fmt::print("{}\n", result.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

std::string format_time(double milliseconds) {
  return fmt::format("{:.{}f} ms", milliseconds, milliseconds < 0.1 ? 4 : milliseconds < 10 ? 3 : 1);
}

std::string format_latency(const Milliseconds& times) {
  return fmt::format("median {}, p99 {}", format_time(percentile(times, 0.5)), format_time(percentile(times, 0.99)));
}

void print_text(const Session& session, const Report& report) {
  std::vector<Row> rows{{"Device", describe_device(session)}};
  if (session.precision() == Precision::kTf32 && !has_tf32(system_info().gpus.at(session.device().index)))
    rows.push_back({"", kNoTf32Advice});
  if (report.cases.size() == 1) rows.push_back({"Inputs", format_shapes(report.cases.front().shapes)});
  std::string load = format_time(report.load);
  if (session.device().is_cuda()) {
    rows.push_back({"Driver start", format_time(report.driver_start)});
    load += fmt::format(" ({} compiled, {} from the cache)", counted(report.at_load.kernels_compiled, "kernel"),
                        report.at_load.kernels_from_cache);
  }
  const auto steady = [](const Milliseconds& times) {
    return fmt::format("{} ({})", format_latency(times), counted(times.size(), "call"));
  };
  rows.push_back({"Load", load});
  rows.push_back({"First call", format_time(report.cases.front().first_sight)});
  rows.push_back({"With copies", steady(report.steady.with_copies)});
  rows.push_back({"Without copies",
                  session.device().is_cuda() ? steady(report.steady.without_copies) : "the same: the CPU makes none"});
  rows.push_back({"Memory", fmt::format("{} of weights, {} of arena", format_bytes(report.at_end.weight_bytes),
                                        format_bytes(report.at_end.arena_bytes))});
  print_table(rows);
  if (report.cases.size() == 1) return;

  rows = {{"Shapes", "First sight", "Steady, with copies", "Steady, without copies"}};
  for (const Case& one : report.cases) {
    rows.push_back({format_shapes(one.shapes), format_time(one.first_sight), format_latency(one.steady.with_copies),
                    format_latency(one.steady.without_copies)});
  }
  fmt::print("\n");
  print_table(rows);
}

}  // namespace

void bench_command(const Arguments& arguments) {
  const SessionOptions options = arguments.session_options();
  Report report;
  Clock::time_point start = Clock::now();
  const Model model = arguments.open_model();
  report.load = milliseconds_since(start);
  report.cases = make_cases(model.info(), arguments);
  report.driver_start = start_driver(options.device);

  start = Clock::now();
  const Session session(model, options);
  report.load += milliseconds_since(start);
  report.at_load = session.stats();
  time_calls(session, arguments, report);
  report.at_end = session.stats();
  if (arguments.json) {
    print_json(session, report);
  } else {
    print_text(session, report);
  }
}

}  // namespace steppe::cli

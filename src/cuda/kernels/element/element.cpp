// Element kernels: each thread computes a few neighbouring elements of the root.
#include <fmt/format.h>

#include <algorithm>

#include "cuda/codegen/printer.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/element/branching.h"
#include "cuda/kernels/element/element_problem.cuh"
#include "cuda/kernels/element/strips.h"
#include "cuda/kernels/families.h"
#include "plan/fused_code.h"
#include "plan/index_math.h"

namespace steppe::cuda {
namespace {

constexpr int kBlock = 128;
constexpr int kApart = 4;
/// A block costs 2 ns to start, so a large tensor gets at most this many for each multiprocessor, of twice the size.
constexpr std::int64_t kMaxBlocks = 16;
constexpr std::int64_t kMinSharedTaps = 9;
/// With fewer threads than this on each multiprocessor, their latency counts for more than their total work.
constexpr std::int64_t kBusyThreads = 256;
/// The same for a kernel whose other variant loads each tap for each result.
constexpr std::int64_t kBusyStrips = 32;
/// From this many results on each multiprocessor, reading an input again from L1 repays a change of its size.
constexpr std::int64_t kManyResults = 1 << 15;
/// The registers that may hold weights while the kernel before still runs.
constexpr int kEarlyWords = 24;
constexpr int kEarlyWordsWhenIdle = 112;

/// Overlapping windows: a thread takes these, and loads what they share once.
struct WindowTile {
  int height = 1;
  int width = 4;
  int lanes = 4;
};

/// `pixels` ends in height, width and channels. Large windows share more, and are bound by arithmetic.
WindowTile window_tile(const Shape& pixels, std::int64_t taps, bool moves_bytes) {
  constexpr std::int64_t kLargeTaps = 25;
  WindowTile tile;
  if (taps >= kLargeTaps && pixels.size() >= 4 && pixels.rbegin()[2] != 1) {
    tile = {.height = 2, .width = 8, .lanes = 2};
    const std::int64_t width = pixels.rbegin()[1].constant().value_or(tile.width);
    tile.width = static_cast<int>(divide_up(width, divide_up(width, tile.width)));
  } else if (moves_bytes && taps == kMinSharedTaps) {
    tile = {.width = 2, .lanes = kVectorBytes};
  }
  while (pixels.back().offset() % tile.lanes != 0) tile.lanes /= 2;
  return tile;
}

/// Whether all that it stores is int8 or uint8, and so is all that it loads, weights and scalars aside.
bool moves_only_bytes(const Plan& plan, const Kernel& kernel) {
  const auto is_narrow = [&](Value input) {
    return is_byte(input.dtype()) || input->is_constant || input.size() == 1 ||
           std::ranges::count(kernel.members, input) != 0;
  };
  return stores_only_bytes(plan, kernel) && std::ranges::all_of(kernel.members, [&](Value member) {
           return std::ranges::all_of(member->inputs, is_narrow);
         });
}

bool gathers(const Kernel& kernel) {
  return std::ranges::any_of(kernel.members, [](Value member) { return member->is<prim::Gather>(); });
}

/// About the issue slots that a thread spends on each of its `elements`.
double cost_per_element(const Program& program, int elements) {
  using Code = Instruction::Code;
  int slots = 0;
  for (const Instruction& instruction : program) {
    const Code code = instruction.code;
    slots += code == Code::kLoad || code == Code::kStore ? 4
             : code == Code::kFloorDiv                   ? 3
             : code == Code::kApply                      ? 1
                                                         : 0;
  }
  return static_cast<double>(slots) / elements;
}

class ElementRoutine final : public GeneratedRoutine {
 public:
  ElementRoutine(const Plan& plan, const Kernel& kernel, bool is_shareable = false)
      : GeneratedRoutine(plan), is_shareable_(is_shareable || kernel.is_setup) {
    kind = "element";
    detail = kernel.copies ? "copy" : kernel.scatters() ? "scatter" : "elements";
    is_counted_ = product(kernel.domain()).has(Origin::kCount);
    const Windows windows = windows_of(kernel);
    const std::int64_t taps = windows.taps;
    if (taps > 0) detail = "windows";
    if (!kernel.is_setup && !is_counted_ && (taps > 0 || gathers(kernel)))
      rereading_results_ = want(product(kernel.domain()));
    // Setup kernels run once, so the time to compile them counts for more.
    int lanes = kernel.is_setup ? 1 : stores_only_halves(plan, kernel) && taps < kMinSharedTaps ? 8 : 4;
    const bool moves_bytes = moves_only_bytes(plan, kernel);
    if (moves_bytes && !kernel.is_setup) lanes *= 2;
    // L2 takes atomics a sector at a time, so neighbouring threads should update neighbouring elements.
    if (kernel.scatters() && kernel.root->as<prim::Scatter>()->op) lanes = 1;
    const auto transposition = kernel.is_setup || taps > 0 ? std::nullopt : find_transposition(plan, kernel);
    if (transposition && moves_bytes) lanes /= 2;
    while (!transposition && product(kernel.domain()).known_factor() % lanes != 0) lanes /= 2;
    if (!transposition && lanes > 1 && stores_singly(plan, kernel, lanes)) lanes = 1;

    const Shape pixels = without_trailing_units(kernel.root.shape());
    const bool shares_windows = !kernel.is_setup && !is_counted_ && suits_window_tiles(kernel, windows, pixels);
    const auto strips = shares_windows ? std::nullopt : choose_strips(plan, kernel, windows, transposition, lanes);
    if (strips) detail += " in strips";
    std::vector<Program> programs;
    // A short axis, or a small tensor with large windows, leaves too few strips.
    if (!strips || !strips->shape[strips->axis].is_constant() || taps >= kMinSharedTaps) {
      if (strips || windows.has_loop) lanes = 1;
      threads_.push_back(
          want_bound(flat_threads_ = transposition ? transposition->threads(lanes) : flat_threads(kernel, lanes)));
      programs.push_back(transposition ? tiles_program(plan, kernel, *transposition, lanes)
                                       : flat_program(plan, kernel, lanes, signature));
    }
    if (shares_windows)
      programs.push_back(windows_program(plan, kernel, pixels, window_tile(pixels, taps, moves_bytes)));
    if (strips) {
      threads_.push_back(want(strips->threads()));
      programs.push_back(strips_program(plan, kernel, *strips, signature));
      if (windows.has_loop) busy_threads_ = kBusyStrips;
    }
    const std::string support = is_counted_ ? print_extents(plan, kernel, signature, {flat_threads_}) : "";
    for (std::size_t variant = 0; variant < programs.size(); ++variant) {
      const int early_words = shares_windows && variant == 0 ? kEarlyWordsWhenIdle : kEarlyWords;
      const std::string body = fmt::format(
          "{}  for_each_item<Index>(args.control, {}, [&](Index a0, Begin begin) {{\n{}{}  }});\n",
          is_counted_ ? "  begin_kernel(args.control);\n" : "",
          is_counted_ ? "measure<Extents, 1>(args).values[0], true" : "args.problem.threads, false",
          shares_windows && variant == 1 ? "  const Index a1 = take_remainder(a0, args.problem.inner);\n" : "",
          Printer(plan, kernel, signature, programs[variant]).kernel_body(early_words));
      add_source(
          {"element.cuh", "ElementProblem problem;", support, fmt::to_string(2 * kBlock), body, /*compile_ms=*/15});
    }
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    launch.variant = 0;
    if (threads_.size() > 1) {
      const std::int64_t threads = get(frame, threads_[1]);
      const bool is_wanted = is_forced_ ? forced_tile() % 2 != 0 : threads >= busy_threads_ * card_.multiprocessors;
      launch.variant = is_wanted && threads > 0 ? 1 : 0;
    }
    const ElementProblem problem{most(frame, threads_[launch.variant]), inner_};
    if (problem.threads == 0) return false;
    const std::int64_t cap = kMaxBlocks / (is_counted_ ? 2 : 1) * card_.multiprocessors;
    const unsigned block = problem.threads > cap * kBlock / 2 ? 2 * kBlock : kBlock;
    const std::int64_t parts = divide_up(problem.threads, block);
    launch.grid = {static_cast<unsigned>(divide_up(parts, divide_up(parts, cap))), 1, 1};
    launch.block = {block, 1, 1};
    launch.cluster = 1;
    launch.shared_bytes = 0;
    launch.prefers_l1 = rereading_results_ && get(frame, *rereading_results_) >= kManyResults * card_.multiprocessors;
    write_arguments(frame, control, launch, problem);
    return true;
  }

 private:
  /// Tiles are for small windows that slide along the axis before constant channels.
  static bool suits_window_tiles(const Kernel& kernel, const Windows& windows, const Shape& pixels) {
    const int last = static_cast<int>(pixels.size()) - 1;
    const bool checks_indices =
        std::ranges::any_of(kernel.members, [](Value member) { return member->is<prim::Gather, prim::Scatter>(); });
    return windows.taps >= kMinSharedTaps && !windows.has_loop && last >= 2 && pixels[last - 1] != 1 &&
           pixels[last].is_constant() && !checks_indices && !windows.slides_along(last) &&
           (windows.sliding.empty() || windows.slides_along(last - 1));
  }

  std::optional<Strips> choose_strips(const Plan& plan, const Kernel& kernel, const Windows& windows,
                                      const std::optional<Transposition>& transposition, int lanes) const {
    const Shape& shape = kernel.root.shape();
    const Shape wide = without_trailing_units(shape);
    if (kernel.is_setup || kernel.copies || kernel.scatters() || is_counted_ || wide.size() < 2) return std::nullopt;
    if (find_costly_choice(kernel)) return std::nullopt;
    if (transposition) return strips_across(*transposition, shape, stores_only_halves(plan, kernel));
    const bool has_aligned_rows = wide.back().known_factor() % 4 == 0;
    if (!windows.sliding.empty()) {
      const bool has_vectors = has_aligned_rows && !windows.slides_along(static_cast<int>(wide.size()) - 1);
      return has_vectors && windows.taps < kMinSharedTaps ? std::nullopt : strips_along_windows(windows, shape);
    }
    if (windows.has_loop || windows.taps > kMinSharedTaps || (has_aligned_rows && !gathers(kernel)))
      return std::nullopt;
    const std::vector<Strips> choices = strips_along_channels(shape);
    if (choices.empty()) return std::nullopt;
    // Strips give up vectors, so they must save a good deal of index arithmetic.
    constexpr double kLeastSaving = 4;
    Signature unused;
    const int flat_elements = takes_elements_apart(kernel, lanes) ? kApart : lanes;
    double least = cost_per_element(flat_program(plan, kernel, lanes, unused), flat_elements) - kLeastSaving;
    std::optional<Strips> best;
    for (const Strips& strips : choices) {
      const double cost = cost_per_element(strips_program(plan, kernel, strips, unused), strips.length);
      if (cost > least) continue;
      least = cost;
      best = strips;
    }
    return best;
  }

  /// Whether a thread's neighbouring elements would not be stored as a vector, as in an unaligned slice of a Concat.
  /// Each store of a warp would then touch `lanes` times the sectors that it fills.
  bool stores_singly(const Plan& plan, const Kernel& kernel, int lanes) const {
    const Shape wide = without_trailing_units(kernel.domain());
    if (kernel.scatters() || wide.empty() || wide.back().known_factor() % 2 == 0) return false;
    Signature unused;
    return std::ranges::none_of(flat_program(plan, kernel, lanes, unused), [](const Instruction& step) {
      return step.code == Instruction::Code::kStore && step.width > 1;
    });
  }

  /// Without vectors, a thread still needs several loads in flight: it takes `kApart` elements, a block apart.
  static bool takes_elements_apart(const Kernel& kernel, int lanes) {
    return lanes == 1 && !kernel.is_setup && product(kernel.domain()).range().high > kBlock * kBlock &&
           windows_of(kernel).taps == 0;
  }

  static Dim flat_threads(const Kernel& kernel, int lanes) {
    const Dim size = product(kernel.domain());
    if (takes_elements_apart(kernel, lanes) && find_costly_choice(kernel)) return count_row_threads(kernel.domain());
    return takes_elements_apart(kernel, lanes) ? ceil_div(size, kApart * kBlock) * kBlock : floor_div(size, lanes);
  }

  Program flat_program(const Plan& plan, const Kernel& kernel, int lanes, Signature& signature) const {
    const Dim size = product(kernel.domain());
    ProgramWriter writer(plan, signature, is_shareable_);
    const bool strides = takes_elements_apart(kernel, lanes);
    const int count = strides ? kApart : lanes;
    const Dim threads = flat_threads(kernel, lanes);
    const Expr thread = writer.coordinate(0, threads);
    const bool takes_rows = strides && find_costly_choice(kernel);
    Points points = takes_rows ? row_points(kernel.domain(), thread, writer) : Points();
    for (int i = 0; i < count && !takes_rows; ++i) {
      if (!strides) {
        points.push_back({unflatten(thread * lanes + i, kernel.domain())});
        continue;
      }
      const Register position =
          writer.index(thread + divide_index(thread, kBlock).quotient * (count - 1) * kBlock + i * kBlock);
      const Register guard = writer.condition(less(writer.symbol_for(position, threads * count), size));
      points.push_back({unflatten(writer.symbol_for(position, size), kernel.domain()), guard});
    }
    FusedCode code(plan, kernel, writer);
    loop_over_large_windows(kernel, -1, writer, code);
    branch_round_costly_choice(kernel, writer, code);
    code.store_root(points);
    return writer.finish();
  }

  static Program strips_program(const Plan& plan, const Kernel& kernel, const Strips& strips, Signature& signature) {
    ProgramWriter writer(plan, signature);
    strips.write(kernel, writer);
    return writer.finish();
  }

  Program tiles_program(const Plan& plan, const Kernel& kernel, const Transposition& transposition, int lanes) {
    ProgramWriter writer(plan, signature);
    FusedCode(plan, kernel, writer).store_root(transposition.points(writer, lanes));
    return writer.finish();
  }

  Program windows_program(const Plan& plan, const Kernel& kernel, const Shape& pixels, const WindowTile& tile) {
    const int lanes = tile.lanes;
    Shape outer(pixels.begin(), pixels.end() - 1);
    outer.rbegin()[0] = ceil_div(outer.rbegin()[0], tile.width);
    outer.rbegin()[1] = ceil_div(outer.rbegin()[1], tile.height);
    inner_ = divisor_for(pixels.back().offset() / lanes);
    threads_.push_back(want(product(outer) * inner_.value));

    ProgramWriter writer(plan, signature);
    // As symbols, the coordinates keep their ranges, and the offsets of neighbouring taps differ visibly.
    Index first;
    const Index coordinates = unflatten(writer.coordinate(0, product(outer)), outer);
    for (std::size_t axis = 0; axis < outer.size(); ++axis) {
      first.push_back(outer[axis] == 1 ? 0 : Expr::coordinate(writer.index(coordinates[axis]), outer[axis]));
    }
    const Expr vector = writer.coordinate(1, inner_.value);
    Points points;
    for (int window = 0; window < tile.height * tile.width; ++window) {
      Index index = first;
      Register guard = kAlways;
      const auto move = [&](int from_end, int extent, int step) {
        Expr& coordinate = index.rbegin()[from_end];
        coordinate = coordinate * extent + step;
        if (step > 0) guard = writer.narrow(guard, less(coordinate, pixels.rbegin()[from_end + 1]));
      };
      move(1, tile.height, window / tile.width);
      move(0, tile.width, window % tile.width);
      for (int lane = 0; lane < lanes; ++lane) {
        points.push_back({index, guard});
        points.back().index.push_back(vector * lanes + lane);
        points.back().index.resize(kernel.root.rank());
      }
    }
    FusedCode code(plan, kernel, writer);
    code.speculate_loads(vector);
    code.store_root(points);
    return writer.finish();
  }

  std::vector<Wanted> threads_;
  /// The number of results, if several of them may read one element.
  std::optional<Wanted> rereading_results_;
  Dim flat_threads_;
  std::int64_t busy_threads_ = kBusyThreads;
  bool is_shareable_;
  bool is_counted_ = false;
  Divisor inner_;
};

}  // namespace

std::unique_ptr<GeneratedRoutine> make_shareable_element_routine(const Plan& plan, const Kernel& kernel) {
  return std::make_unique<ElementRoutine>(plan, kernel, /*is_shareable=*/true);
}

const KernelFamily& element_family() {
  static const FamilyOf<ElementRoutine> kFamily;
  return kFamily;
}

}  // namespace steppe::cuda

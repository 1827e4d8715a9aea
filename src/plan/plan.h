#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "ir/target.h"
#include "plan/shape_program.h"

namespace steppe {

/// Every buffer starts at a multiple of this many bytes on a GPU.
constexpr int kBufferAlignment = 16;
/// A padded row has room for a multiple of this many elements.
inline int padded_elements(DType dtype) { return size_of(dtype) == 1 ? 16 : 8; }

struct Buffer {
  enum class Home : std::uint8_t {
    kInput,    ///< The caller's, or a copy of it.
    kOutput,   ///< Becomes the caller's.
    kWeights,  ///< Filled by the setup steps, and kept.
    kArena,    ///< Lives from its first use to its last.
  };
  Home home = Home::kArena;
  DType dtype = DType::kFloat32;
  Dim size;       ///< In elements.
  int index = 0;  ///< Of the input or output.
  Slot bytes = 0;
  /// For what a loop appends to: the buffer whose elements it starts with, and the iterations that will still add to
  /// it.
  int extends = -1;
  Slot remaining = 0;
};

/// Where a tensor's elements lie: at `offset` plus the sum of coordinates times `strides`, in elements of `buffer`.
struct Placement {
  int buffer = 0;
  Expr offset;
  std::vector<Expr> strides;
  /// The last axis is followed by unused room, up to a multiple of `padded_elements`.
  bool padded = false;
  /// A scatter or a loop will overwrite it, so nothing else may read it there.
  bool is_transient = false;
};

/// A few numbers that a kernel writes beside its root: a `prim::Peak` of that, or a scalar that follows from peaks.
struct SideResult {
  Value value;
  Placement place;
};

/// Work that one launch does, or one for each of its phases: it computes `root` and writes it to each of `stores`.
struct Kernel {
  enum class Kind : std::uint8_t {
    kElement,  ///< Maps, views, gathers, scatters and small reductions.
    kRow,      ///< Reductions over one set of axes, and on a GPU the maps that follow them.
    kAnchor,   ///< A conv, matmul or attention, and on a GPU the maps that follow it.
    kSpecial,  ///< A primitive of `Category::kSpecial`, or the choice of a graph's branch.
  };
  Kind kind = Kind::kElement;
  /// The anchor, or the first reduction. On the CPU it is also the root.
  Value head;
  Value root;
  /// The root is not this kernel's own: it is read as any other kernel would read it.
  bool copies = false;
  /// The reductions of a row kernel, in order.
  Values reductions;
  /// The reshapes and transposes on the way from `head` to `root`, in order.
  Values views;
  /// For each input of an anchor, its elements in memory, where the kernel needs them at plain strides. On the CPU both
  /// inputs of a Conv or MatMul have one, and so does the result: dense, row-major and in the node's type.
  std::vector<std::optional<Placement>> operands;
  /// On a GPU, a second result: the root in 8 bits, where other kernels read its floats too.
  Value codes;
  /// The last `stores_of_codes` of them take `codes`.
  std::vector<Placement> stores;
  int stores_of_codes = 0;
  std::vector<SideResult> side_results;
  /// The nodes that it computes.
  Values members;
  /// The ONNX nodes that it covers.
  std::vector<int> sources;
  /// It belongs to the setup steps.
  bool is_setup = false;
  /// The buffer that its phases share, or that gets its `prim::TileSums`, or -1.
  int scratch = -1;
  /// The most launches that it takes.
  int phases = 1;

  std::vector<int> written_buffers() const;
  bool scatters() const { return !copies && root->is<prim::Scatter>(); }
  /// The points of an element kernel: those of its root, or of a scatter's updates.
  const Shape& domain() const { return scatters() ? root->inputs.back().shape() : root.shape(); }
};

namespace step {

struct Launch {
  int kernel = 0;
  /// It shares no written buffer with the launches since the last one without this mark, and may run beside them.
  bool independent = false;
  int phase = 0;
};

/// Copies a constant of the model into `buffer`.
struct Upload {
  Tensor tensor;
  int buffer = 0;
};

/// Waits for the dense `buffer`, whose elements, or those at `places`, become the values of `symbols`.
struct Readback {
  Value node;
  int buffer = 0;
  std::vector<int> symbols;
  std::vector<Slot> places;
};

struct Check {
  Value node;
  Slot condition = 0;
  std::vector<Slot> arguments;
};

struct Guard {
  Value node;
  Slot value = 0;
};

/// The steps up to `otherwise`, an Else, run if the condition holds, and else those from there up to its EndIf.
struct If {
  Value node;
  Slot condition = 0;
  /// The kernel that tells a CUDA graph the condition, or -1.
  int kernel = -1;
  std::size_t otherwise = 0;
};

struct Else {
  std::size_t end = 0;
};

struct EndIf {};

/// Either end of a loop. Hands the memory of `yields` to `states` and gives `symbols` their `values`. The run goes on
/// after `first` if the condition held before that, and else after `last`.
struct Turn {
  Value node;
  Slot condition = 0;
  std::vector<int> symbols;
  std::vector<Slot> values;
  std::vector<int> yields;
  std::vector<int> states;
  std::size_t first = 0;
  std::size_t last = 0;
  /// The counts that the loop's body defines, which each iteration finds afresh.
  std::vector<int> counts;
};

}  // namespace step

struct Step {
  std::variant<step::Launch, step::Upload, step::Readback, step::Check, step::Guard, step::If, step::Else, step::EndIf,
               step::Turn>
      action;
  std::vector<int> allocates;  ///< Buffers that get memory before the action, unless they have some.
  std::vector<int> releases;   ///< Arena buffers that give it back afterwards.
};

struct Plan {
  std::unique_ptr<Graph> graph;
  Target target;
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  /// Where kernels read each stored tensor. What is not here is computed by the kernel that needs it.
  std::unordered_map<Value, Placement> placements;
  /// Run once, at load: they fold constants and pack weights.
  std::vector<Step> setup;
  std::vector<Step> steps;
  /// On a GPU, where kernels keep counts: an int64 for each symbol. -1 if there are none.
  int count_buffer = -1;
  std::vector<int> input_buffers;
  std::vector<int> output_buffers;
  std::vector<std::vector<Slot>> input_shapes;
  std::vector<std::vector<Slot>> output_shapes;
  /// Back ends add their kernels' parameters to it.
  ShapeProgram shapes;
};

/// Fuses a graph that has been through the passes into kernels, orders them and gives them buffers.
Plan make_plan(std::unique_ptr<Graph> graph, const Target& target);

}  // namespace steppe

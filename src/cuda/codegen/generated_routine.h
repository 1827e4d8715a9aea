#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cuda/card.h"
#include "cuda/codegen/routine.h"

namespace steppe::cuda {

/// A value of 0 divides as 1 does.
Divisor divisor_for(std::int64_t value);
/// In 32 bits where those serve, which is several times faster on some processors. A shape's first run makes thousands.
constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) {
  const std::int64_t sum = a + b - 1;
  return (sum | b) >> 32 == 0 ? static_cast<std::uint32_t>(sum) / static_cast<std::uint32_t>(b) : sum / b;
}

/// A routine whose kernels are a hand-written template around generated code. Their parameter is a struct `Arguments`:
/// the `Control`, the members that describe the problem, and then what the signature lists.
class GeneratedRoutine : public Routine {
 public:
  /// Adds what `prepare` needs to the shape program. Unlike the constructor, not safe to call from several threads.
  void bind(ShapeProgram& shapes);

 protected:
  /// A host value that `prepare` can ask for.
  using Wanted = int;

  explicit GeneratedRoutine(const Plan& plan);

  /// If it depends on counts, the host will have to wait for them.
  Wanted want(const Expr& value);
  /// For what only `most` is asked.
  Wanted want_bound(const Expr& value);
  std::int64_t most(Frame& frame, Wanted wanted) const { return frame.values.most(slots_[wanted]); }
  std::int64_t get(Frame& frame, Wanted wanted) const { return frame.values[slots_[wanted]]; }
  /// Where a tensor that the hand-written code reads starts.
  struct Operand {
    int buffer = 0;
    Wanted byte_offset = 0;
  };
  Operand want_operand(const Plan& plan, const Placement& placement);
  std::byte* address_of(Frame& frame, const Operand& operand) const {
    return static_cast<std::byte*>(frame.addresses[operand.buffer]) + get(frame, operand.byte_offset);
  }

  /// The first buffer of the signature so far that is no weight, or -1.
  int first_input() const;

  struct SourceParts {
    std::string_view header;   ///< The file of `kernels/` to include.
    std::string_view members;  ///< Those that describe the problem.
    std::string_view support;  ///< Declarations between `Arguments` and the kernel.
    std::string_view bounds;   ///< For `__launch_bounds__`.
    std::string_view body;
    /// For `KernelSource::compile_ms`: that of the hand-written code.
    int compile_ms = 600;
    /// The kernel's name, if routines of different kinds can have the same code. By default it is the kind.
    std::string_view entry;
  };
  /// Adds a variant, once the signature is complete.
  void add_source(const SourceParts& parts);
  /// The name of the kernel's parameter, once the signature is complete. It has the members that describe the problem.
  const char* parameter_name() const { return overflows_parameter() ? "parameter" : "args"; }

  /// Fills `launch.parameter`; `members` are those that describe the problem.
  template <class... Members>
  void write_arguments(Frame& frame, const Control& control, Launch& launch, const Members&... members) const {
    static_assert((sizeof control + ... + (sizeof members + alignof(Members))) + kStructAlignment <= kMaxHeadBytes);
    // No item takes more than its size and its alignment, and the driver copies the struct's padding too.
    launch.parameter.resize((sizeof control + ... + (sizeof members + alignof(Members))) + signature_room_ +
                            kStructAlignment);
    ArgumentWriter to{launch.parameter.data()};
    to.append(control);
    (to.append(members), ...);
    write_signature(frame, to);
    launch.parameter.resize((to.size + kStructAlignment - 1) / kStructAlignment * kStructAlignment);
    if (!is_indirect) return;
    launch.arguments = std::exchange(launch.parameter, std::vector<std::byte>(kMaxHeadBytes));
    ArgumentWriter head{launch.parameter.data(), sizeof(void*)};
    (head.append(members), ...);
  }

  /// From $STEPPE_TILE, or -1. If that is set at load, it may change from run to run.
  std::int64_t forced_tile() const;

  Card card_;
  /// Every tile is compiled, since any may be asked for.
  bool is_forced_;

 private:
  static constexpr std::size_t kStructAlignment = 64;
  /// For the `Control`, the members that describe the problem, and padding.
  static constexpr std::size_t kMaxHeadBytes = 768;

  /// Lays out the members of a struct, in memory that has room for them.
  struct ArgumentWriter {
    std::byte* start;
    std::size_t size = 0;

    std::byte* place(std::size_t bytes, std::size_t alignment) {
      size = ((size + alignment - 1) & ~(alignment - 1)) + bytes;
      return start + size - bytes;
    }
    template <class Member>
    void append(const Member& member) {
      std::memcpy(place(sizeof(Member), alignof(Member)), static_cast<const void*>(&member), sizeof(Member));
    }
  };

  std::size_t most_argument_bytes() const;
  bool overflows_parameter() const { return most_argument_bytes() > card_.max_parameter_bytes; }
  void write_signature(Frame& frame, ArgumentWriter& to) const;

  bool wide_indices_;
  std::vector<Expr> wanted_;
  std::vector<Slot> slots_;
  /// The buffers whose pointers start inside them: the place in the signature, and the offset in bytes.
  std::vector<std::pair<std::size_t, Slot>> buffer_starts_;
  std::vector<Slot> divisors_;
  std::vector<std::pair<Slot, DType>> parameters_;
  std::size_t signature_room_ = 0;
};

}  // namespace steppe::cuda

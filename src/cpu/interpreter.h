#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/block_program.h"

namespace steppe::cpu {

/// The most elements, or lanes, that one step works on.
constexpr int kBlockLanes = 512;
/// Blocks shorter than this cost more to dispatch than to compute.
constexpr int kShortBlock = 16;

/// What one launch gives a program, in the order of its signature.
struct Bindings {
  std::vector<std::byte*> buffers;
  std::vector<Bits> parameters;
};

/// Runs a program of two coordinates on one thread, a block at a time. Within a block one coordinate counts up and the
/// other is fixed, so most indices are `base + stride * lane` and cost the same for any number of lanes.
class Interpreter {
 public:
  static std::size_t scratch_bytes(const BlockProgram& program);
  /// `scratch` is aligned to 64 bytes.
  Interpreter(const BlockProgram& program, const Bindings& bindings, std::byte* scratch);

  /// Runs a block that starts at `coordinates` and goes along the one at position `along`, and returns its length. That
  /// is at most `most`, and less where a quotient or a guard changes, which keeps both the same in all lanes.
  int run(std::array<std::int64_t, 2> coordinates, int along, std::int64_t most);
  /// The program's result in each lane of the last block.
  const void* result() { return elements(program_.result); }
  /// The least index in `Signature::failures` that any block met, or -1.
  int failure() const { return failure_; }

 private:
  using Step = BlockProgram::Step;

  /// A register's value in each lane: `base + stride * lane`, unless it `varies` in some other way.
  struct Lanes {
    std::int64_t base = 0;    ///< For other types than int64, the element's bytes come first.
    std::int64_t stride = 0;  ///< Only an int64 has one.
    const void* data = nullptr;
    int filled = 0;  ///< The lanes that `data` holds.
    bool varies = false;

    bool is_uniform() const { return !varies && stride == 0; }
    bool is_true() const { return *reinterpret_cast<const std::uint8_t*>(&base) != 0; }
    /// It is affine, and far enough from wrapping to be compared or divided by its ends.
    bool is_monotonic() const;
  };

  void take(Register first, Register end);
  std::byte* slot(int index) const;
  const void* elements(Register value);
  void set_elements(Lanes& out, const void* data) const { out = {0, 0, data, lanes_, true}; }
  bool shorten_to(std::int64_t lanes);
  bool settle_less(std::int64_t base, std::int64_t stride);
  bool apply_to_indices(const Step& step, Lanes& out);
  void trap_wrap(const Step& step) const;
  bool apply_shortcut(const Step& step, Lanes& out);
  void apply(const Step& step, Lanes& out);
  void divide(const Step& step, Lanes& out);
  void load(const Step& step, Lanes& out);
  void store(const Step& step);
  void note_failure(const Step& step);
  bool is_never(Register guard) const;
  const std::uint8_t* mask_of(Register guard);

  const BlockProgram& program_;
  const Bindings& bindings_;
  std::byte* slots_;
  Lanes* registers_;
  std::array<std::int64_t, 2> coordinates_{};
  int along_ = 0;
  int lanes_ = 1;
  bool may_shorten_ = false;
  int failure_ = -1;
  unsigned blocks_ = 0;
};

/// Writes `bits` as `count` elements of `type`.
void fill(void* out, DType type, Bits bits, int count);

}  // namespace steppe::cpu

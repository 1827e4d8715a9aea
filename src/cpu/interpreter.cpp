#include "cpu/interpreter.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/overflow.h"
#include "ir/scalar_math.h"
#include "steppe/interrupt.h"

namespace steppe::cpu {
namespace {

using Code = Instruction::Code;

// The extra bytes keep neighbouring slots from competing for the same cache sets.
constexpr std::size_t kSlotBytes = kBlockLanes * sizeof(std::int64_t) + 192;

/// Calls `visit` with an unsigned integer of `size` bytes. Moving elements needs no more of their type.
template <class Visit>
void with_word(int size, Visit&& visit) {
  switch (size) {
    case 1:
      return visit(std::uint8_t{});
    case 2:
      return visit(std::uint16_t{});
    case 4:
      return visit(std::uint32_t{});
    default:
      return visit(std::uint64_t{});
  }
}

template <class Word>
Word read(const void* from, std::int64_t index) {
  Word word;
  std::memcpy(&word, static_cast<const std::byte*>(from) + index * std::int64_t{sizeof word}, sizeof word);
  return word;
}

template <class Word>
void write(void* to, std::int64_t index, Word word) {
  std::memcpy(static_cast<std::byte*>(to) + index * std::int64_t{sizeof word}, &word, sizeof word);
}

void repeat(void* out, const void* element, int size, int count) {
  with_word(size, [&]<class Word>(Word) {
    // Whole lines become vector stores, which a loop over words does not.
    std::array<Word, 64 / sizeof(Word)> line;
    line.fill(read<Word>(element, 0));
    const int lines = count / static_cast<int>(line.size());
    for (int i = 0; i < lines; ++i) write(out, i, line);
    for (int i = lines * static_cast<int>(line.size()); i < count; ++i) write(out, i, line[0]);
  });
}

std::int64_t quotient(std::int64_t a, std::int64_t b) {
  if (b <= 0) return 0;
  // Many processors divide 32-bit numbers several times faster.
  if (((a | b) >> 32) == 0) return static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b);
  return a / b - (a % b < 0 ? 1 : 0);
}

}  // namespace

void fill(void* out, DType type, Bits bits, int count) {
  std::int64_t element = 0;
  write_element(&element, type, 0, bits);
  repeat(out, &element, static_cast<int>(size_of(type)), count);
}

bool Interpreter::Lanes::is_monotonic() const {
  constexpr std::int64_t kFar = std::int64_t{1} << 60;
  return !varies && base > -kFar && base < kFar && stride > -kFar / kBlockLanes && stride < kFar / kBlockLanes;
}

std::size_t Interpreter::scratch_bytes(const BlockProgram& program) {
  // One more slot holds elements on their way between a register's type and a buffer's.
  return (program.slot_count + 1) * kSlotBytes + (program.steps.size() * sizeof(Lanes) / 64 + 1) * 64;
}

Interpreter::Interpreter(const BlockProgram& program, const Bindings& bindings, std::byte* scratch)
    : program_(program),
      bindings_(bindings),
      slots_(scratch),
      registers_(reinterpret_cast<Lanes*>(slot(program.slot_count + 1))) {
  std::uninitialized_default_construct_n(registers_, program.steps.size());
  take(0, program.invariant_end);
}

int Interpreter::run(std::array<std::int64_t, 2> coordinates, int along, std::int64_t most) {
  if (++blocks_ % 256 == 0) InterruptCheck::poll();
  coordinates_ = coordinates;
  along_ = along;
  lanes_ = static_cast<int>(std::min<std::int64_t>(most, kBlockLanes));
  // Once elements have been loaded and computed, a shorter block would throw that work away.
  may_shorten_ = true;
  take(program_.invariant_end, program_.index_end);
  may_shorten_ = false;
  take(program_.index_end, static_cast<Register>(program_.steps.size()));
  return lanes_;
}

void Interpreter::take(Register first, Register end) {
  for (Register i = first; i < end; ++i) {
    const Step& step = program_.steps[i];
    Lanes& out = registers_[i];
    out = {};
    switch (step.code) {
      case Code::kConstant:
        write_element(&out.base, step.type, 0, step.immediate);
        break;
      case Code::kParameter:
        write_element(&out.base, step.type, 0, bindings_.parameters[step.immediate]);
        break;
      case Code::kArgument:
        out.base = coordinates_[step.immediate];
        out.stride = step.immediate == along_ ? 1 : 0;
        break;
      case Code::kApply:
        if (step.traps) trap_wrap(step);
        if (!(step.on_indices ? apply_to_indices(step, out) : apply_shortcut(step, out))) apply(step, out);
        break;
      case Code::kRoundTo:
        apply(step, out);
        break;
      case Code::kFloorDiv:
        divide(step, out);
        break;
      case Code::kLoad:
        if (!is_never(step.guard)) load(step, out);
        break;
      case Code::kStore:
        if (!is_never(step.guard)) store(step);
        break;
      default:
        if (!is_never(step.guard)) note_failure(step);
    }
  }
}

std::byte* Interpreter::slot(int index) const { return slots_ + index * kSlotBytes; }

const void* Interpreter::elements(Register value) {
  Lanes& lanes = registers_[value];
  if (lanes.filled >= lanes_) return lanes.data;
  const Step& step = program_.steps[value];
  std::byte* out = slot(step.slot);
  const int count = lanes_;
  if (lanes.stride == 0) {
    repeat(out, &lanes.base, step.size, count);
  } else {
    const std::uint64_t stride = lanes.stride;
    std::uint64_t next = lanes.base;
    for (int i = 0; i < count; ++i, next += stride) write(out, i, next);
  }
  lanes.data = out;
  lanes.filled = count;
  return out;
}

bool Interpreter::shorten_to(std::int64_t lanes) {
  if (may_shorten_) lanes_ = static_cast<int>(std::min<std::int64_t>(lanes, lanes_));
  return lanes >= lanes_;
}

/// Tries to make `base + stride * lane < 0` the same in all lanes.
bool Interpreter::settle_less(std::int64_t base, std::int64_t stride) {
  if ((base < 0) == (base + stride * (lanes_ - 1) < 0)) return true;
  return shorten_to(base < 0 ? (stride - base - 1) / stride : base / -stride + 1);
}

bool Interpreter::apply_to_indices(const Step& step, Lanes& out) {
  const Lanes& a = registers_[step.operands[0]];
  const Lanes& b = registers_[step.operands[1]];
  if (a.varies || b.varies) return false;
  if (step.op == MapOp::kAdd) {
    out = {math::add(a.base, b.base), math::add(a.stride, b.stride)};
    return true;
  }
  if (step.op == MapOp::kSub) {
    out = {math::sub(a.base, b.base), math::sub(a.stride, b.stride)};
    return true;
  }
  if (step.op == MapOp::kMul) {
    out = {math::mul(a.base, b.base), math::add(math::mul(a.stride, b.base), math::mul(a.base, b.stride))};
    return a.stride == 0 || b.stride == 0;
  }
  const bool picks = step.op == MapOp::kMin || step.op == MapOp::kMax;
  if (!(picks || compares(step.op)) || !a.is_monotonic() || !b.is_monotonic()) return false;
  const std::int64_t gap = a.base - b.base;
  const std::int64_t slope = a.stride - b.stride;
  if (step.op != MapOp::kLessEqual && !settle_less(gap, slope)) return false;
  if (picks) {
    const Lanes& picked = (gap < 0) == (step.op == MapOp::kMin) ? a : b;
    out = {picked.base, picked.stride};
    return true;
  }
  if (step.op != MapOp::kLess && !settle_less(gap - 1, slope)) return false;
  write(&out.base, 0, step.op == MapOp::kEqual ? gap == 0 : step.op == MapOp::kLess ? gap < 0 : gap <= 0);
  return true;
}

void Interpreter::trap_wrap(const Step& step) const {
  const Lanes& first = registers_[step.operands[0]];
  const Lanes& second = registers_[step.operands[1]];
  const auto in_lane = [](const Lanes& lanes, std::int64_t lane) {
    return lanes.varies ? read<std::int64_t>(lanes.data, lane) : math::add(lanes.base, math::mul(lanes.stride, lane));
  };
  // What steps evenly is at its extremes in the first and the last lane.
  const int stride = first.varies || second.varies ? 1 : std::max(lanes_ - 1, 1);
  for (int lane = 0; lane < lanes_; lane += stride) {
    const std::int64_t a = in_lane(first, lane);
    const std::int64_t b = in_lane(second, lane);
    std::int64_t result = 0;
    const bool wraps = step.op == MapOp::kAdd   ? add_overflows(a, b, &result)
                       : step.op == MapOp::kSub ? subtract_overflows(a, b, &result)
                                                : multiply_overflows(a, b, &result);
    if (!wraps) continue;
    // No exception may leave one of OpenMP's threads.
    (void)std::fputs("steppe: an index wrapped on its way to a division or a comparison\n", stderr);
    std::abort();
  }
}

bool Interpreter::apply_shortcut(const Step& step, Lanes& out) {
  const Lanes& first = registers_[step.operands[0]];
  if (step.op == MapOp::kNeg && first.stride != 0) {
    out = {math::neg(first.base), math::neg(first.stride)};
    return true;
  }
  if (step.op == MapOp::kAnd && step.type == DType::kBool) {
    return is_never(step.operands[0]) || is_never(step.operands[1]);
  }
  if (step.op != MapOp::kSelect || !first.is_uniform()) return false;
  const Register chosen = step.operands[first.is_true() ? 1 : 2];
  const Lanes& picked = registers_[chosen];
  if (!picked.varies) {
    out = {picked.base, picked.stride};
  } else if (picked.data == slot(program_.steps[chosen].slot)) {
    // That slot may be given to another register while this one lives.
    set_elements(out, std::memcpy(slot(step.slot), picked.data, static_cast<std::size_t>(lanes_) * step.size));
  } else {
    out = picked;
  }
  return true;
}

void Interpreter::apply(const Step& step, Lanes& out) {
  std::array<const void*, 3> operands{};
  bool uniform = true;
  for (int i = 0; i < step.operand_count; ++i) uniform = uniform && registers_[step.operands[i]].is_uniform();
  for (int i = 0; i < step.operand_count; ++i) {
    operands[i] = uniform ? &registers_[step.operands[i]].base : elements(step.operands[i]);
  }
  if (uniform) return step.loop(&out.base, operands.data(), 1);
  step.loop(slot(step.slot), operands.data(), lanes_);
  set_elements(out, slot(step.slot));
}

void Interpreter::divide(const Step& step, Lanes& out) {
  const Lanes& a = registers_[step.operands[0]];
  const Lanes& b = registers_[step.operands[1]];
  if (b.is_uniform() && !a.varies) {
    out.base = quotient(a.base, b.base);
    if (a.stride == 0 || b.base <= 0) return;
    if (a.is_monotonic() && b.is_monotonic()) {
      const std::int64_t remainder = a.base - out.base * b.base;
      const std::int64_t last = remainder + a.stride * (lanes_ - 1);
      if (last >= 0 && last < b.base) return;
      if (a.stride % b.base == 0) {
        out.stride = a.stride / b.base;
        return;
      }
      const bool seldom_changes = b.base >= kShortBlock * math::abs(a.stride);
      if (seldom_changes && settle_less(a.stride > 0 ? remainder - b.base : remainder, a.stride)) return;
    }
  }
  const void* dividends = elements(step.operands[0]);
  const void* divisors = elements(step.operands[1]);
  std::byte* quotients = slot(step.slot);
  for (int i = 0; i < lanes_; ++i) {
    write(quotients, i, quotient(read<std::int64_t>(dividends, i), read<std::int64_t>(divisors, i)));
  }
  set_elements(out, quotients);
}

bool Interpreter::is_never(Register guard) const {
  return guard != kAlways && !registers_[guard].varies && !registers_[guard].is_true();
}

/// Null if the guard is the same in all lanes.
const std::uint8_t* Interpreter::mask_of(Register guard) {
  return guard != kAlways && registers_[guard].varies ? static_cast<const std::uint8_t*>(elements(guard)) : nullptr;
}

void Interpreter::load(const Step& step, Lanes& out) {
  const Lanes& offset = registers_[step.operands[0]];
  const std::byte* buffer = bindings_.buffers[step.immediate];
  const std::uint8_t* mask = mask_of(step.guard);
  const bool affine = mask == nullptr && !offset.varies;
  const void* loaded = affine ? buffer + offset.base * step.stored_size : nullptr;
  if (affine && offset.stride == 0) {
    if (step.loop != nullptr) return step.loop(&out.base, &loaded, 1);
    return with_word(step.size, [&]<class Word>(Word) { write(&out.base, 0, read<Word>(loaded, 0)); });
  }
  if (!affine || offset.stride != 1) {
    std::byte* gathered = slot(step.loop != nullptr ? program_.slot_count : step.slot);
    const void* offsets = affine ? nullptr : elements(step.operands[0]);
    with_word(step.stored_size, [=, stride = offset.stride, count = lanes_]<class Word>(Word) {
      if (affine) {
        for (int i = 0; i < count; ++i) write(gathered, i, read<Word>(loaded, i * stride));
        return;
      }
      for (int i = 0; i < count; ++i) {
        const bool wanted = mask == nullptr || mask[i] != 0;
        write(gathered, i, wanted ? read<Word>(buffer, read<std::int64_t>(offsets, i)) : Word{});
      }
    });
    loaded = gathered;
  }
  if (step.loop != nullptr) step.loop(slot(step.slot), &loaded, lanes_);
  set_elements(out, step.loop != nullptr ? slot(step.slot) : loaded);
}

void Interpreter::store(const Step& step) {
  const Lanes& offset = registers_[step.operands[0]];
  std::byte* buffer = bindings_.buffers[step.immediate];
  const std::uint8_t* mask = mask_of(step.guard);
  const void* values = elements(step.operands[1]);
  if (const auto stored = step.accumulated) {
    const void* offsets = elements(step.operands[0]);
    for (int i = 0; i < lanes_; ++i) {
      if (mask != nullptr && mask[i] == 0) continue;
      const auto at = read<std::int64_t>(offsets, i);
      const std::array<Bits, 2> operands{read_element(buffer, *stored, at),
                                         read_element(values, arithmetic_type(*stored), i)};
      write_element(buffer, *stored, at, steppe::apply(step.op, *stored, *stored, operands));
    }
    return;
  }
  if (step.loop != nullptr) {
    step.loop(slot(program_.slot_count), &values, lanes_);
    values = slot(program_.slot_count);
  }
  const bool affine = mask == nullptr && !offset.varies;
  if (affine && offset.stride == 1) {
    std::memmove(buffer + offset.base * step.stored_size, values, static_cast<std::size_t>(lanes_) * step.stored_size);
    return;
  }
  const void* offsets = affine ? nullptr : elements(step.operands[0]);
  with_word(step.stored_size, [=, base = offset.base, stride = offset.stride, count = lanes_]<class Word>(Word) {
    if (affine) {
      for (int i = 0; i < count; ++i) write(buffer, base + i * stride, read<Word>(values, i));
      return;
    }
    for (int i = 0; i < count; ++i) {
      if (mask == nullptr || mask[i] != 0) write(buffer, read<std::int64_t>(offsets, i), read<Word>(values, i));
    }
  });
}

void Interpreter::note_failure(const Step& step) {
  const std::uint8_t* mask = mask_of(step.guard);
  if (mask != nullptr && std::memchr(mask, 1, lanes_) == nullptr) return;
  if (failure_ < 0 || step.immediate < failure_) failure_ = static_cast<int>(step.immediate);
}

}  // namespace steppe::cpu

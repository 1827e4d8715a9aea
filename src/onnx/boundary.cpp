#include "onnx/boundary.h"

#include "onnx/ops/narrow.h"
#include "onnx/ops/sequence.h"
#include "onnx/tensor_proto.h"

namespace steppe::onnx {
namespace {

OnnxValue container_from_caller(Builder& b, const ValueInfo& declared, Value elements, Value shapes) {
  const std::int64_t columns = b.pin(shapes.dim(1), fmt::format("the rank of input {}", quote(declared.name)));
  if (columns == 0 && declared.container != Container::kSequence) {
    OnnxValue nothing;
    nothing.is_empty_optional = true;
    return nothing;
  }
  if (columns < 1 || columns > Sequence::kColumns) {
    fail(ErrorKind::kInvalidArgument, "input {} holds tensors of rank {}, but may hold ranks from 0 to {}",
         quote(declared.name), columns - 1, Sequence::kColumns - 1);
  }
  // The table is as wide as its greatest rank needs, which says nothing if it has no rows.
  if (columns == 1 && declared.container != Container::kOptional &&
      b.pin(equal(shapes.dim(0), 0), fmt::format("whether input {} is empty", quote(declared.name))) != 0) {
    return as_value({elements.dtype(), Sequence::Listed{}});
  }
  const Value table =
      b.pad(b.relabel(shapes, {shapes.dim(0), columns}), {0, 0}, {0, Sequence::kColumns - columns}, b.scalar(1));
  const ItemPattern pattern{.has_items = true, .rank = static_cast<int>(columns - 1)};
  const Sequence sequence{elements.dtype(), Sequence::Packed{elements, table, pattern}};
  if (declared.container != Container::kOptional) return as_value(sequence);
  b.require(equal(shapes.dim(0), 1), "an optional input holds {} tensors, but may hold only one.", {shapes.dim(0)});
  return item_at(b, sequence, 0);
}

[[noreturn]] void fail_as_misdeclared(const ValueInfo& declared, std::string_view wanted, std::string_view found) {
  invalid("the output {} is declared as {}, but its nodes give {}.", quote(declared.name), wanted, found);
}

Values container_for_caller(Builder& b, const ValueInfo& declared, const OnnxValue& value) {
  const DType dtype = declared.dtype.value();
  const bool holds_tensor = declared.container == Container::kOptional;
  if (value.is_empty_optional && declared.container != Container::kSequence) {
    return {b.known(dtype, {0}, {0}), b.known(DType::kInt64, {0, 0}, {0})};
  }
  if (holds_tensor ? !value.is_plain() : !value.sequence) {
    fail_as_misdeclared(declared, holds_tensor ? "an optional tensor" : "a sequence", describe(value));
  }
  const Sequence::Packed packed =
      pack(b, holds_tensor ? Sequence{value.tensor.dtype(), Sequence::Listed{{value.tensor}}} : *value.sequence);
  if (packed.elements.dtype() != dtype) fail_as_misdeclared(declared, name_of(dtype), name_of(packed.elements.dtype()));
  return {packed.elements, packed.shapes};
}

}  // namespace

OnnxValue value_from_caller(Builder& b, const ValueInfo& declared, Value tensor, Value shapes) {
  if (shapes) return container_from_caller(b, declared, tensor, shapes);
  const NarrowType* narrow = narrow_type_of(declared.narrow_type);
  return {narrow == nullptr ? tensor : decode_narrow(b, tensor, *narrow), narrow};
}

Values value_for_caller(Builder& b, const ValueInfo& declared, const OnnxValue& value) {
  if (declared.container != Container::kNone) return container_for_caller(b, declared, value);
  if (!declared.dtype && !value.is_plain()) {
    unsupported("the output {} is {}, so the file must declare its type.", quote(declared.name), describe(value));
  }
  if (!declared.dtype) return {value.tensor};
  const std::int64_t wanted = declared.narrow_type != 0 ? declared.narrow_type : element_type_of(*declared.dtype);
  if (!value.tensor) fail_as_misdeclared(declared, element_type_name(wanted), describe(value));
  const std::int64_t found =
      value.narrow != nullptr ? value.narrow->element_type : element_type_of(value.tensor.dtype());
  if (found != wanted) fail_as_misdeclared(declared, element_type_name(wanted), element_type_name(found));
  return {value.narrow == nullptr ? value.tensor : encode_narrow(b, value.tensor, *value.narrow)};
}

}  // namespace steppe::onnx

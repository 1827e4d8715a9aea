#include "batch.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "steppe/device.h"

namespace steppe::triton {
namespace {

/// Smaller inputs in host memory are joined there, since their values may decide shapes.
constexpr std::size_t kSmallInputBytes = 64 << 10;

const RequestInput& input_of(const Request& request, const std::string& name) {
  const auto found = request.inputs.find(name);
  if (found == request.inputs.end()) fail(ErrorKind::kInvalidArgument, "the request lacks the input {}", quote(name));
  return found->second;
}

/// Triton has checked that a request's inputs agree on it.
std::int64_t rows_of(const Request& request) {
  if (request.inputs.empty() || request.inputs.begin()->second.shape.empty()) {
    fail(ErrorKind::kInvalidArgument, "the model batches, but the request has no input with a batch axis");
  }
  return request.inputs.begin()->second.shape.front();
}

Shape joined_shape(const std::string& name, Batch batch, const Batching& batching) {
  const RequestInput& first = input_of(*batch.front(), name);
  if (!batching.is_on) return batching.scalar_inputs.contains(name) && first.size == 1 ? Shape{} : first.shape;
  const bool is_ragged = batching.ragged_inputs.contains(name);
  Shape shape = is_ragged ? Shape{0} : first.shape;
  shape.at(0) = 0;
  for (const Request* request : batch) {
    const RequestInput& input = input_of(*request, name);
    shape.front() += is_ragged ? input.size : input.shape.at(0);
  }
  return shape;
}

/// The tensor holds the input once `copies` are made.
Tensor join_input(const std::string& name, Batch batch, const Batching& batching, Device device,
                  std::vector<Copy>& copies) {
  const DType dtype = input_of(*batch.front(), name).dtype;
  const Shape shape = joined_shape(name, batch, batching);
  std::vector<Buffer> pieces;
  std::size_t bytes = 0;
  for (const Request* request : batch) {
    for (const Buffer& piece : input_of(*request, name).pieces) {
      pieces.push_back(piece);
      bytes += piece.bytes;
    }
  }

  const auto is_on_host = [](const Buffer& piece) { return !piece.device.is_cuda(); };
  if (pieces.size() == 1) {
    const Buffer& only = pieces.front();
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(only.data) % alignof(std::max_align_t) == 0;
    if (is_aligned && (is_on_host(only) || only.device == device))
      return {dtype, shape, only.data, nullptr, only.device};
  }
  const bool stays_on_host = bytes < kSmallInputBytes && std::ranges::all_of(pieces, is_on_host);
  Tensor joined = allocate(dtype, shape, stays_on_host ? Device::cpu() : device);
  expect(joined.bytes() == bytes, "the requests fill their batch");
  auto* next = joined.data_as<std::byte>();
  for (const Buffer& piece : pieces) {
    copies.push_back({piece, {next, piece.bytes, joined.device()}});
    next += piece.bytes;
  }
  return joined;
}

Tensor make_batch_input(const BatchInput& wanted, Batch batch) {
  Shape counts;
  Shape item_shapes;
  std::int64_t items = 0;
  for (const Request* request : batch) {
    const RequestInput& source = input_of(*request, wanted.source);
    counts.push_back(source.size);
    for (std::int64_t row = 0; row < source.shape.at(0); ++row, ++items)
      item_shapes.insert(item_shapes.end(), source.shape.begin() + 1, source.shape.end());
  }

  Shape values;
  if (wanted.kind == "BATCH_ELEMENT_COUNT") {
    values = counts;
  } else if (wanted.kind.starts_with("BATCH_ACCUMULATED_ELEMENT_COUNT")) {
    if (wanted.kind.ends_with("_WITH_ZERO")) values.push_back(0);
    std::partial_sum(counts.begin(), counts.end(), std::back_inserter(values));
  } else if (wanted.kind == "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE") {
    values.resize(std::ranges::max(counts));
  } else if (wanted.kind.starts_with("BATCH_ITEM_SHAPE")) {
    values = item_shapes;
  } else {
    fail(ErrorKind::kUnsupported, "the backend makes no batch input of the kind {}", wanted.kind);
  }

  const auto size = static_cast<std::int64_t>(values.size());
  Tensor tensor(wanted.dtype, wanted.kind == "BATCH_ITEM_SHAPE" ? Shape{items, size / std::max<std::int64_t>(items, 1)}
                                                                : Shape{size});
  if (wanted.dtype == DType::kInt32) {
    std::ranges::copy(values, tensor.data_as<std::int32_t>());
  } else if (wanted.dtype == DType::kFloat32) {
    std::ranges::copy(values, tensor.data_as<float>());
  } else {
    fail(ErrorKind::kUnsupported, "the batch input {} is {}, but must be int32 or float32", quote(wanted.name),
         name_of(wanted.dtype));
  }
  return tensor;
}

Shape shape_of_part(const NamedTensor& output, const Request& request, const Batching& batching) {
  Shape shape = output.tensor.shape();
  if (!batching.is_on) return shape.empty() ? Shape{1} : shape;
  const auto scattered = batching.batch_outputs.find(output.name);
  if (scattered == batching.batch_outputs.end()) {
    shape.front() = rows_of(request);
    return shape;
  }
  shape = scattered->second.shape;
  const Shape& source = input_of(request, scattered->second.source).shape;
  if (shape.size() != source.size()) {
    fail(ErrorKind::kInvalidArgument, "the batch output {} must have as many dims as its source input {}",
         quote(output.name), quote(scattered->second.source));
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0) shape[axis] = source[axis];
  }
  return shape;
}

}  // namespace

bool can_join(const Request& one, const Request& other, const Batching& batching) {
  const auto agree = [&](const auto& left, const auto& right) {
    if (left.first != right.first || left.second.dtype != right.second.dtype) return false;
    const Shape& a = left.second.shape;
    const Shape& b = right.second.shape;
    if (a.empty() || a.size() != b.size()) return false;
    return batching.ragged_inputs.contains(left.first) || std::equal(a.begin() + 1, a.end(), b.begin() + 1);
  };
  return batching.is_on && std::ranges::equal(one.inputs, other.inputs, agree);
}

std::int64_t rows_in(Batch batch, const Batching& batching) {
  std::int64_t rows = 0;
  for (const Request* request : batch) rows += batching.is_on ? rows_of(*request) : 1;
  return rows;
}

std::vector<NamedTensor> join_inputs(Batch batch, const Batching& batching, Device device, Copier& copier) {
  std::vector<NamedTensor> inputs;
  std::vector<Copy> copies;
  for (const auto& [name, input] : batch.front()->inputs)
    inputs.push_back({name, join_input(name, batch, batching, device, copies)});
  for (const BatchInput& wanted : batching.batch_inputs)
    inputs.push_back({wanted.name, make_batch_input(wanted, batch)});
  copier.copy(copies);
  return inputs;
}

std::vector<OutputRequest> wanted_outputs(Batch batch, const Batching& batching, Device device) {
  std::map<std::string, Device> places;
  for (const std::string& name : batching.states) places[name] = device;
  for (const Request* request : batch) {
    for (const std::string& name : request->outputs) {
      Device& place = places[name];
      if (place != device && request->wants_on_gpu(name, device)) place = device;
    }
  }
  std::vector<OutputRequest> wanted;
  for (const auto& [name, place] : places) wanted.push_back({.name = name, .device = place});
  return wanted;
}

std::vector<Part> split_output(const NamedTensor& output, Batch batch, const Batching& batching) {
  const Tensor& whole = output.tensor;
  const std::int64_t rows = rows_in(batch, batching);
  if (batching.is_on && !batching.batch_outputs.contains(output.name) &&
      (whole.shape().empty() || whole.shape().front() != rows)) {
    fail(ErrorKind::kInvalidArgument,
         "the output {} is {} for a batch of {}, so its first axis is not the batch. Such a model needs "
         "max_batch_size: 0, and dims with every axis",
         quote(output.name), describe(whole.dtype(), whole.shape()), rows);
  }
  std::vector<Part> parts;
  std::size_t offset = 0;
  for (const Request* request : batch) {
    const Shape shape = shape_of_part(output, *request, batching);
    const std::size_t bytes = Tensor(whole.dtype(), shape, nullptr, nullptr).bytes();
    parts.push_back({shape, {whole.data_as<std::byte>() + std::min(offset, whole.bytes()), bytes, whole.device()}});
    offset += bytes;
  }
  if (offset != whole.bytes()) {
    fail(ErrorKind::kInvalidArgument, "the batch output {} is {}, but its source input calls for {} elements",
         quote(output.name), describe(whole.dtype(), whole.shape()), offset / size_of(whole.dtype()));
  }
  return parts;
}

}  // namespace steppe::triton

#include "session/interface.h"

#include <algorithm>
#include <map>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/suggest.h"
#include "ir/builder.h"
#include "onnx/model.h"
#include "steppe/device.h"

namespace steppe {
namespace {

[[noreturn]] void reject(const ValueInfo& declared, const Tensor& tensor, const std::string& reason,
                         std::string_view advice = {}) {
  fail(ErrorKind::kInvalidArgument, "input {} {}: found {}, needed {}{}", quote(declared.name), reason,
       describe(tensor.dtype(), tensor.shape()), describe(declared), advice);
}

void require_type(const ValueInfo& declared, const Tensor& tensor) {
  if (declared.dtype && tensor.dtype() != *declared.dtype) {
    reject(declared, tensor,
           fmt::format("has type {}, but must have type {}", name_of(tensor.dtype()), name_of(*declared.dtype)),
           tensor.dtype() == DType::kFloat64
               ? fmt::format(". NumPy makes float64 by default: convert with .astype(\"{}\")", name_of(*declared.dtype))
               : "");
  }
}

void require_extents_in_range(const ValueInfo& declared, const Tensor& tensor) {
  const std::vector<std::int64_t>& shape = tensor.shape();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > Builder::kMaxExtent) {
      reject(declared, tensor,
             fmt::format("has extent {} on axis {}, but may have at most {}", shape[axis], axis, Builder::kMaxExtent));
    }
  }
}

/// How `shape` contradicts the declared one; empty if it does not.
std::string shape_mismatch(const std::vector<DeclaredDim>& declared, const std::vector<std::int64_t>& shape) {
  if (shape.size() != declared.size()) {
    return fmt::format("has rank {}, but must have rank {}", shape.size(), declared.size());
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t needed = declared[axis].extent.value_or(shape[axis]);
    if (shape[axis] != needed)
      return fmt::format("has extent {} on axis {}, but must have {}", shape[axis], axis, needed);
  }
  return {};
}

/// Notes in `assumptions` what the graph must know of the tensor's shape beyond the declaration.
void admit_shape(const ValueInfo& declared, const Tensor& tensor, bool is_hint, onnx::Assumptions& assumptions) {
  const int rank = static_cast<int>(tensor.shape().size());
  if (!declared.shape) {
    assumptions.ranks[declared.name] = rank;
  } else if (declared.shape->empty() && rank > 0 && tensor.size() == 1) {
    // As in ONNX Runtime, the tensor keeps its axes, which then show in the outputs.
    assumptions.scalar_ranks[declared.name] = rank;
  } else if (const std::string mismatch = shape_mismatch(*declared.shape, tensor.shape()); !mismatch.empty()) {
    if (!is_hint) reject(declared, tensor, mismatch);
    assumptions.ranks[declared.name] = rank;
  }
}

void require_apart(const OutputRequest& request, const OutputRequest& earlier) {
  if (earlier.into && overlap(*request.into, *earlier.into)) {
    fail(ErrorKind::kInvalidArgument, "outputs {} and {} are bound to memory that overlaps", quote(earlier.name),
         quote(request.name));
  }
}

}  // namespace

std::string describe(const ValueInfo& value) {
  std::string text(value.dtype ? name_of(*value.dtype) : "any type");
  if (!value.shape) return text + " of any rank";
  text += '[';
  for (const DeclaredDim& dim : *value.shape) {
    if (&dim != value.shape->data()) text += ',';
    text += dim.extent ? std::to_string(*dim.extent) : dim.name.empty() ? "?" : printable(dim.name);
  }
  return text + ']';
}

Interface::Interface(const Model& model, Device device)
    : info_(model.info()), shapes_are_hints_(model.parsed().input_shapes_are_hints), device_(device) {
  for (std::size_t i = 0; i < info_.inputs.size() + info_.optional_inputs.size(); ++i) {
    input_positions_.emplace(input_at(i).name, i);
  }
  for (const ValueInfo& output : info_.outputs) {
    output_positions_.emplace(output.name, static_cast<int>(all_to_host_.size()));
    all_to_host_.push_back({true, Device::cpu(), std::nullopt, output.name});
  }
}

Feed Interface::arrange(const std::vector<NamedTensor>& inputs) const {
  const std::size_t required = info_.inputs.size();
  std::vector<const Tensor*> given(required);
  std::map<std::string_view, const Tensor*> replacements;
  Feed feed;
  for (const NamedTensor& input : inputs) {
    const std::size_t position = input_position(input.name);
    const Tensor*& place = position < required ? given[position] : replacements[input.name];
    if (place != nullptr) fail(ErrorKind::kInvalidArgument, "input {} is given twice", quote(input.name));
    place = &input.tensor;
    require_type(input_at(position), input.tensor);
    admit_shape(input_at(position), input.tensor, shapes_are_hints_, feed.assumptions);
    require_extents_in_range(input_at(position), input.tensor);
    require_reachable("input", input.name, input.tensor.device());
  }

  if (inputs.size() - replacements.size() < required) {
    std::string missing;
    for (std::size_t i = 0; i < required; ++i) {
      if (given[i] != nullptr) continue;
      missing += fmt::format("{}{} ({})", missing.empty() ? "" : ", ", quote(input_at(i).name), describe(input_at(i)));
    }
    fail(ErrorKind::kInvalidArgument, "the model needs inputs that were not given: {}", missing);
  }
  feed.tensors.reserve(inputs.size());
  for (const Tensor* tensor : given) feed.tensors.push_back(*tensor);
  for (const auto& [name, tensor] : replacements) {
    feed.assumptions.replaced_defaults.emplace(name);
    feed.tensors.push_back(*tensor);
  }
  return feed;
}

Routes Interface::route(const std::vector<OutputRequest>& requests, const Feed& feed) const {
  Routes routes;
  routes.destinations.resize(info_.outputs.size());
  routes.outputs.reserve(requests.size());
  for (const OutputRequest& request : requests) {
    const auto found = output_positions_.find(request.name);
    if (found == output_positions_.end()) {
      fail(ErrorKind::kInvalidArgument, "the model has no output {}; it has {}{}", quote(request.name),
           list_names(info_.outputs), did_you_mean_one_of(request.name, info_.outputs));
    }
    const Device device = request.into ? request.into->device() : request.device;
    require_reachable("output", request.name, device);
    // A recurrent model's state is often bound as both an input and an output.
    int overlaps = 0;
    std::optional<int> over_input;
    if (request.into) {
      for (std::size_t i = 0; i < routes.outputs.size(); ++i) require_apart(request, requests[i]);
      for (int i = 0; i < feed.tensors.size(); ++i) {
        const Tensor& input = feed.tensors[i];
        if (!overlap(*request.into, input)) continue;
        const bool is_same = input.data() == request.into->data() && input.dtype() == request.into->dtype() &&
                             input.shape() == request.into->shape();
        over_input = ++overlaps == 1 && is_same ? std::optional(i) : std::nullopt;
      }
    }
    const bool in_place = overlaps > 0;
    Destination& destination = routes.destinations[found->second];
    const bool allocates = request.allocate && !request.into;
    routes.has_copies = routes.has_copies || in_place || destination.wanted || (allocates && !device.is_cuda());
    if (!destination.wanted) {
      destination = {.wanted = true,
                     .device = device,
                     .into = in_place ? std::nullopt : request.into,
                     .name = request.name,
                     .over_input = over_input,
                     .allocate = allocates && device.is_cuda() ? &request.allocate : nullptr};
    }
    routes.outputs.push_back(found->second);
  }
  return routes;
}

Routes Interface::route_through_gpu(const std::vector<OutputRequest>& requests, const Feed& feed) const {
  Routes routes = route(requests, feed);
  for (Destination& destination : routes.destinations) {
    if (!destination.wanted || destination.device.is_cuda()) continue;
    destination.device = device_;
    destination.into.reset();
    routes.has_copies = true;
  }
  return routes;
}

std::size_t Interface::input_position(const std::string& name) const {
  const auto found = input_positions_.find(name);
  if (found == input_positions_.end()) {
    fail(ErrorKind::kInvalidArgument, "the model has no input {}; it has {}{}", quote(name), list_names(info_.inputs),
         did_you_mean_one_of(name, info_.inputs, info_.optional_inputs));
  }
  return found->second;
}

const ValueInfo& Interface::input_at(std::size_t position) const {
  const std::size_t required = info_.inputs.size();
  return position < required ? info_.inputs[position] : info_.optional_inputs[position - required];
}

void Interface::require_reachable(const char* role, const std::string& name, Device device) const {
  if (device.is_cuda() && device != device_) {
    fail(ErrorKind::kInvalidArgument, "{} {} is on {}, but the session runs on {}", role, quote(name), name_of(device),
         name_of(device_));
  }
}

Tensor transfer_now(const Tensor& result, const OutputRequest& request) {
  if (!request.into) return copy_to(result, request.device);
  copy(result, *request.into);
  return *request.into;
}

std::vector<Tensor> deliver(const std::vector<OutputRequest>& requests, const Routes& routes,
                            std::vector<Tensor> results, const Transfer& transfer) {
  std::vector<Tensor> answers;
  answers.reserve(requests.size());
  if (!routes.has_copies) {
    for (const int output : routes.outputs) answers.push_back(std::move(results[output]));
    return answers;
  }
  // All must fit before any is copied, or a failed call would leave the caller's state half updated.
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const Tensor& result = results[routes.outputs[i]];
    require_fit({true, requests[i].device, requests[i].into, requests[i].name}, result.dtype(), result.shape());
  }
  std::vector<bool> taken(results.size());
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const OutputRequest& request = requests[i];
    const int output = routes.outputs[i];
    const Tensor& result = results[output];
    if (request.into) {
      answers.push_back(request.into->data() == result.data() ? *request.into : transfer(result, request));
    } else if (request.allocate && routes.destinations[output].allocate != &request.allocate) {
      const Destination destination{
          .wanted = true, .device = request.device, .name = request.name, .allocate = &request.allocate};
      answers.push_back(
          transfer(result, {request.name, request.device, allocate_for(destination, result.dtype(), result.shape())}));
    } else {
      const bool is_there = !taken[output] && result.device().is_cuda() == request.device.is_cuda();
      answers.push_back(is_there ? result : transfer(result, request));
    }
    taken[output] = true;
  }
  return answers;
}

}  // namespace steppe

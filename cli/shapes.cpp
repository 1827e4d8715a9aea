#include "shapes.h"

#include <charconv>
#include <random>

#include "fail.h"
#include "steppe/elements.h"

namespace steppe::cli {
namespace {

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.push_back(text);
  return parts;
}

Extents parse_extents(std::string_view text) {
  Extents extents;
  if (text == "scalar") return extents;
  for (const std::string_view part : split(text, 'x')) {
    const char* end = part.data() + part.size();
    const std::from_chars_result read = std::from_chars(part.data(), end, extents.emplace_back());
    if (read.ec != std::errc() || read.ptr != end || extents.back() < 0) {
      fail(ErrorKind::kInvalidArgument, "the shape is {}, but must be extents such as 1x3x224x224, or \"scalar\"",
           quote(text));
    }
  }
  return extents;
}

/// Floats are uniform from 0 to 1. Integers and booleans are 1, which is a valid token and keeps a mask open.
Tensor generate(const ValueInfo& input, const Extents& shape) {
  Tensor tensor(input.dtype.value_or(DType::kFloat32), shape);
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): every run should time the same values.
  std::uniform_real_distribution<double> uniform;
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    const double value = is_float(tensor.dtype()) ? uniform(random) : 1;
    write_element(tensor.data(), tensor.dtype(), i, to_bits(value, tensor.dtype()));
  }
  return tensor;
}

std::map<std::string, std::int64_t> named_extents(const ModelInfo& info, const Inputs& inputs) {
  std::map<std::string, std::int64_t> extents;
  for (const ValueInfo& input : info.inputs) {
    const auto given = inputs.find(input.name);
    if (given == inputs.end() || !input.shape) continue;
    const Extents& shape = given->second.shape();
    for (std::size_t axis = 0; axis < std::min(shape.size(), input.shape->size()); ++axis) {
      const std::string& name = (*input.shape)[axis].name;
      if (!name.empty() && name != "?") extents.emplace(name, shape[axis]);
    }
  }
  return extents;
}

[[noreturn]] void fail_as_open(const ValueInfo& input) {
  fail(ErrorKind::kInvalidArgument, "input {} is {}, so it needs a file or a shape: --shape {}=...", quote(input.name),
       describe(input), printable(input.name));
}

Extents infer_shape(const ValueInfo& input, const std::map<std::string, std::int64_t>& named) {
  if (!input.shape) fail_as_open(input);
  Extents shape;
  for (const DeclaredDim& dim : *input.shape) {
    const auto found = named.find(dim.name);
    if (!dim.extent && found == named.end() && !shape.empty()) fail_as_open(input);
    shape.push_back(dim.extent.value_or(found != named.end() ? found->second : 1));
  }
  return shape;
}

}  // namespace

std::map<std::string, std::vector<Extents>> parse_shapes(const ModelInfo& info, const std::vector<std::string>& texts) {
  std::map<std::string, std::vector<Extents>> shapes;
  for (const std::string& text : texts) {
    const Assignment assignment = split_assignment(info, text);
    if (!assignment.name) reject_unknown_name(info, text);
    std::vector<Extents>& list = shapes[assignment.name ? *assignment.name : only_input(info, "--shape", text)];
    for (const std::string_view part : split(assignment.value, ',')) list.push_back(parse_extents(part));
  }
  return shapes;
}

NamedShapes parse_single_shapes(const ModelInfo& info, const std::vector<std::string>& texts, const char* command) {
  NamedShapes single;
  for (const auto& [name, shapes] : parse_shapes(info, texts)) {
    if (shapes.size() > 1) {
      fail(ErrorKind::kInvalidArgument, "input {} has {} shapes, but {} takes one", quote(name), shapes.size(),
           command);
    }
    single[name] = shapes.front();
  }
  return single;
}

std::vector<NamedTensor> single_case(const ModelInfo& info, const Arguments& arguments, const char* command) {
  if (arguments.input_folders.size() > 1) {
    fail(ErrorKind::kInvalidArgument, "--inputs is given {} times, but {} takes one folder",
         arguments.input_folders.size(), command);
  }
  Inputs inputs = read_inputs(info, arguments.input_files, arguments.input_folders).front();
  generate_inputs(info, parse_single_shapes(info, arguments.shapes, command), inputs);
  return to_list(inputs);
}

std::vector<std::vector<NamedTensor>> all_cases(const ModelInfo& info, const Arguments& arguments) {
  const std::vector<Inputs> files = read_inputs(info, arguments.input_files, arguments.input_folders);
  const auto shapes = parse_shapes(info, arguments.shapes);
  std::size_t count = files.size();
  for (const auto& [name, list] : shapes) {
    if (count > 1 && list.size() > 1 && list.size() != count) {
      fail(ErrorKind::kInvalidArgument, "input {} has {} shapes, but must have 1, or {} as the other inputs do",
           quote(name), list.size(), count);
    }
    count = std::max(count, list.size());
  }
  std::vector<std::vector<NamedTensor>> cases(count);
  for (std::size_t i = 0; i < count; ++i) {
    Inputs inputs = files[i % files.size()];
    NamedShapes chosen;
    for (const auto& [name, list] : shapes) chosen[name] = list[i % list.size()];
    generate_inputs(info, chosen, inputs);
    cases[i] = to_list(inputs);
  }
  return cases;
}

void generate_inputs(const ModelInfo& info, const NamedShapes& shapes, Inputs& inputs) {
  for (const auto& [name, shape] : shapes) {
    if (inputs.contains(name)) fail(ErrorKind::kInvalidArgument, "input {} has both a file and a shape", quote(name));
    inputs[name] = generate(*find_input(info, name), shape);
  }
  const std::map<std::string, std::int64_t> named = named_extents(info, inputs);
  for (const ValueInfo& input : info.inputs) {
    if (!inputs.contains(input.name)) inputs[input.name] = generate(input, infer_shape(input, named));
  }
}

}  // namespace steppe::cli

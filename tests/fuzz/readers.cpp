// A libFuzzer target for the file readers. An input's first byte picks the reader. See run.py.
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "base/system.h"
#include "files/npy.h"
#include "files/npz.h"
#include "onnx/model.h"
#include "onnx/node_order.h"
#include "onnx/reader.h"
#include "onnx/tensor_file.h"
#include "steppe/diff.h"
#include "steppe/profile.h"

namespace steppe {
namespace {

/// Reads both ends, so that the sanitizer sees a tensor that claims more memory than it has.
void touch(const Tensor& tensor) {
  if (tensor.size() == 0) return;
  const volatile char* bytes = tensor.data_as<char>();
  [[maybe_unused]] const char first = bytes[0];
  [[maybe_unused]] const char last = bytes[tensor.bytes() - 1];
}

void walk(const onnx::GraphProto& graph) {
  for (const onnx::TensorProto& initializer : graph.initializers) {
    if (initializer.tensor) touch(*initializer.tensor);
    if (initializer.packed) touch(initializer.packed->bytes);
  }
  for (const onnx::NodeProto* node : onnx::nodes_in_order(graph)) {
    for (const onnx::AttributeProto& attribute : node->attributes) {
      if (const auto* subgraph = std::get_if<onnx::Subgraph>(&attribute.value)) walk(**subgraph);
      const auto* proto = std::get_if<onnx::TensorProto>(&attribute.value);
      if (proto != nullptr && proto->tensor) touch(*proto->tensor);
      if (proto != nullptr && proto->packed) touch(proto->packed->bytes);
    }
  }
}

void read_model(onnx::Storage storage) {
  const auto model = onnx::read_model(std::move(storage), "the data");
  walk(model->graph);
  for (const auto& entry : model->functions) walk(entry.second.body);
}

void read_array(std::string_view bytes) {
  const Tensor tensor = files::parse_npy(bytes);
  const std::string written = files::encode_npy(tensor);
  if (files::encode_npy(files::parse_npy(written)) != written) std::abort();
}

/// Whatever loads must also be reported, compared, and stored in a file that opens again.
void read_profile(std::string_view bytes) {
  write_file_atomically("profile", bytes);
  const Profile profile = load_profile("profile");
  report_text(profile);
  report_json(profile);
  report_html(anonymize(profile));
  trace_json(profile);
  const Profile other = load_profile("other.json");
  for (const Diff& diff : {Diff(profile, profile), Diff(other, profile), Diff(profile, other)}) {
    diff.text();
    diff.json();
  }
  save_profile(profile, "saved.json");
  try {
    load_profile("saved.json");
  } catch (const Error& error) {
    throw std::logic_error(error.what());
  }
}

void read(char reader, std::string_view bytes) {
  if (reader == 'm') read_model(onnx::Storage::of_bytes(std::string(bytes)));
  if (reader == 't') touch(onnx::parse_tensor(bytes).tensor);
  if (reader == 'y') read_array(bytes);
  if (reader == 'p') read_profile(bytes);
  if (reader == 'z') {
    for (const NamedTensor& member : files::parse_npz(bytes)) touch(member.tensor);
  }
  if (reader == 'x') {
    // The working folder holds the seeds' external data.
    write_file_atomically("model.onnx", bytes);
    read_model(onnx::Storage::of_file("model.onnx"));
  }
}

}  // namespace
}  // namespace steppe

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  try {
    steppe::read(input.front(), input.substr(1));
  } catch (const steppe::Error& error) {
    if (error.kind() == steppe::ErrorKind::kInternal) throw;
  }
  return 0;
}

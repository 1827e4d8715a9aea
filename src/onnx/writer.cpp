#include "onnx/writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <protozero/pbf_writer.hpp>

#include "base/fail.h"
#include "onnx/schema.h"
#include "onnx/wire.h"

namespace steppe::onnx {
namespace {

namespace fs = std::filesystem;

/// Protobuf's own libraries read no larger message.
constexpr std::size_t kMaxMessageBytes = (std::size_t{1} << 31) - 1;
/// Three messages to each subgraph, and a few round them.
constexpr int kMaxMessageDepth = 256;

struct Nesting {
  MessageKind outer;
  std::uint32_t tag;
  MessageKind inner;
};

using enum MessageKind;
constexpr std::array kNestings{
    Nesting{kModel, model_field::kGraph, kGraph},
    Nesting{kModel, model_field::kFunction, kFunction},
    Nesting{kFunction, function_field::kNode, kNode},
    Nesting{kFunction, function_field::kDefault, kAttribute},
    Nesting{kGraph, graph_field::kNode, kNode},
    Nesting{kGraph, graph_field::kInitializer, kTensor},
    Nesting{kGraph, graph_field::kSparseInitializer, kSparseTensor},
    Nesting{kNode, node_field::kAttribute, kAttribute},
    Nesting{kAttribute, attribute_field::kTensor, kTensor},
    Nesting{kAttribute, attribute_field::kTensors, kTensor},
    Nesting{kAttribute, attribute_field::kGraph, kGraph},
    Nesting{kAttribute, attribute_field::kGraphs, kGraph},
    Nesting{kAttribute, attribute_field::kSparseTensor, kSparseTensor},
    Nesting{kAttribute, attribute_field::kSparseTensors, kSparseTensor},
    Nesting{kSparseTensor, kFirst, kTensor},
    Nesting{kSparseTensor, kSecond, kTensor},
};

/// Calls `visit` with the tag and all the bytes of each field.
template <class Visit>
void for_each_encoded_field(std::string_view encoded, const Visit& visit) {
  try {
    protozero::pbf_reader reader(encoded.data(), encoded.size());
    for (const char* start = encoded.data(); reader.next(); start = reader.data().data()) {
      const std::uint32_t tag = reader.tag();
      reader.skip();
      visit(tag, std::string_view(start, reader.data().data() - start));
    }
  } catch (const protozero::exception&) {
    fail(ErrorKind::kInvalidModel, "the model is damaged: some of its bytes do not parse as ONNX");
  }
}

Fields opened(std::string_view field) {
  Fields fields(field);
  fields.next();
  return fields;
}

std::string_view last_field(std::string_view encoded, std::uint32_t tag) {
  const std::vector<std::string_view> all = fields_of(encoded, tag);
  return all.empty() ? std::string_view() : all.back();
}

std::string transform_at(int depth, MessageKind kind, std::string_view encoded, const MessageEdit& edit) {
  if (depth > kMaxMessageDepth) fail(ErrorKind::kInvalidModel, "the model's subgraphs nest too deep to be written");
  std::string result;
  for_each_encoded_field(encoded, [&](std::uint32_t tag, std::string_view field) {
    const auto* nesting =
        std::ranges::find_if(kNestings, [&](const Nesting& one) { return one.outer == kind && one.tag == tag; });
    if (nesting == kNestings.end()) {
      result += field;
    } else {
      result += Message().add(tag, transform_at(depth + 1, nesting->inner, opened(field).bytes(), edit)).take();
    }
  });
  return edit(kind, std::move(result));
}

void require_not_source(const Model& source, const fs::path& path) {
  if (!source.storage.reads(path)) return;
  fail(ErrorKind::kInvalidArgument,
       "cannot write {}: it is the model being read, or holds its data. Name another file.", quote(path.string()));
}

bool is_in_folder(const fs::path& file, const fs::path& folder) {
  std::error_code ignored;
  return fs::equivalent(fs::absolute(file, ignored).parent_path(), folder, ignored);
}

/// Gathers the external data of a model's tensors into one new file.
class DataFile {
 public:
  DataFile(Storage storage, fs::path path) : storage_(std::move(storage)), path_(std::move(path)) {}

  /// The TensorProto, pointing into this file if its data is external.
  std::string adopt(std::string tensor) {
    bool is_external = false;
    for_each_encoded_field(tensor, [&](std::uint32_t tag, std::string_view field) {
      if (tag == tensor_field::kDataLocation) is_external = opened(field).integer() == 1;
    });
    if (!is_external) return tensor;
    const std::string_view data = data_of(tensor);
    // ONNX asks for offsets that are multiples of the page size, so that tensors can be mapped.
    pieces_.emplace_back(kPage.data(), (kPage.size() - size_ % kPage.size()) % kPage.size());
    size_ += pieces_.back().size();
    Message moved(tensor, {tensor_field::kExternalData});
    const auto add_entry = [&](std::string_view key, const std::string& value) {
      moved.add(tensor_field::kExternalData, Message().add(kFirst, key).add(kSecond, value).take());
    };
    add_entry("location", path_.filename().string());
    add_entry("offset", std::to_string(size_));
    add_entry("length", std::to_string(data.size()));
    pieces_.push_back(data);
    size_ += data.size();
    return moved.take();
  }

  void save(const Model& source, const fs::path& model_path) const {
    if (pieces_.empty()) return;
    std::error_code ignored;
    if (fs::exists(model_path, ignored) && !fs::is_regular_file(model_path, ignored)) {
      fail(ErrorKind::kNoSuchFile,
           "cannot write {}: it is not a regular file, so its external data cannot lie beside it",
           quote(model_path.string()));
    }
    require_not_source(source, path_);
    write_pieces_atomically(path_, pieces_);
  }

 private:
  static constexpr std::array<char, 4096> kPage{};

  std::string_view data_of(std::string_view tensor) {
    std::map<std::string_view, std::string_view> entries;
    for (const std::string_view entry : fields_of(tensor, tensor_field::kExternalData)) {
      entries[last_field(entry, kFirst)] = last_field(entry, kSecond);
    }
    const auto number = [&](std::string_view key) {
      std::size_t value = 0;
      const std::string_view text = entries[key];
      std::from_chars(text.data(), text.data() + text.size(), value);
      return value;
    };
    const std::string_view file = storage_.external(entries["location"]).bytes;
    std::size_t length = number("length");
    if (length == 0) {
      const TensorProto parsed = read_tensor(tensor, storage_);
      length = parsed.tensor ? parsed.tensor->bytes() : parsed.packed ? parsed.packed->bytes.bytes() : file.size();
    }
    return file.substr(std::min(number("offset"), file.size()), length);
  }

  Storage storage_;
  fs::path path_;
  std::vector<std::string_view> pieces_;
  std::size_t size_ = 0;
};

}  // namespace

Message::Message(std::string_view encoded, std::initializer_list<std::uint32_t> dropped) {
  for_each_encoded_field(encoded, [&](std::uint32_t tag, std::string_view field) {
    if (std::ranges::find(dropped, tag) == dropped.end()) bytes_ += field;
  });
}

Message& Message::add(std::uint32_t tag, std::int64_t value) {
  protozero::pbf_writer(bytes_).add_int64(tag, value);
  return *this;
}

Message& Message::add(std::uint32_t tag, std::string_view bytes) {
  if (bytes_.size() + bytes.size() >= kMaxMessageBytes) {
    fail(ErrorKind::kUnsupported, "the result would pass 2 GiB, which is the most that one ONNX file can hold");
  }
  protozero::pbf_writer(bytes_).add_bytes(tag, bytes.data(), bytes.size());
  return *this;
}

std::vector<std::string_view> fields_of(std::string_view encoded, std::uint32_t tag) {
  std::vector<std::string_view> found;
  for_each_encoded_field(encoded, [&](std::uint32_t own, std::string_view field) {
    if (own == tag) found.push_back(opened(field).bytes());
  });
  return found;
}

std::string encode(const ValueInfo& value, std::string_view earlier) {
  const std::string_view earlier_type = last_field(earlier, kSecond);
  const std::string_view earlier_shape = last_field(last_field(earlier_type, type_field::kTensor), kSecond);
  const std::vector<std::string_view> earlier_dims = fields_of(earlier_shape, kFirst);
  Message tensor;
  tensor.add(kFirst, element_type_of(value.dtype.value()));
  if (value.shape) {
    Message shape;
    for (std::size_t axis = 0; axis < value.shape->size(); ++axis) {
      const DeclaredDim& dim = (*value.shape)[axis];
      Message dimension(earlier_dims.size() == value.shape->size() ? earlier_dims[axis] : "", {kFirst, kSecond});
      if (dim.extent) {
        dimension.add(kFirst, *dim.extent);
      } else if (!dim.name.empty()) {
        dimension.add(kSecond, dim.name);
      }
      shape.add(kFirst, dimension.take());
    }
    tensor.add(kSecond, shape.take());
  }
  const std::string type = Message(earlier_type, {type_field::kTensor}).add(type_field::kTensor, tensor.take()).take();
  return Message(earlier, {kFirst, kSecond}).add(kFirst, value.name).add(kSecond, type).take();
}

std::string encode(const std::string& name, const Tensor& tensor) {
  Message message;
  for (const std::int64_t extent : tensor.shape()) message.add(tensor_field::kDims, extent);
  return message.add(tensor_field::kDataType, element_type_of(tensor.dtype()))
      .add(tensor_field::kName, name)
      .add(tensor_field::kRawData, std::string_view(tensor.data_as<char>(), tensor.bytes()))
      .take();
}

std::string transform(MessageKind kind, std::string_view encoded, const MessageEdit& edit) {
  return transform_at(0, kind, encoded, edit);
}

void save_model(std::string encoded, const Model& source, const fs::path& path) {
  require_not_source(source, path);
  const fs::path& data_folder = source.storage.data_folder();
  if (!data_folder.empty() && !is_in_folder(path, data_folder)) {
    DataFile data(source.storage, fs::path(path) += ".data");
    encoded = transform(kModel, encoded, [&](MessageKind kind, std::string message) {
      return kind == kTensor ? data.adopt(std::move(message)) : std::move(message);
    });
    data.save(source, path);
  }
  write_file_atomically(path, encoded);
}

}  // namespace steppe::onnx

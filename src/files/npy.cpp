#include "files/npy.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>

#include "base/dtype.h"
#include "files/byte_reader.h"

namespace steppe::files {
namespace {

/// NumPy's own limit.
constexpr std::size_t kMostAxes = 64;
constexpr std::size_t kHeaderAlignment = 64;
constexpr std::size_t kShownLength = 40;

constexpr std::array<std::pair<DType, std::string_view>, 13> kTypeCodes{{{DType::kBool, "b1"},
                                                                         {DType::kInt8, "i1"},
                                                                         {DType::kUint8, "u1"},
                                                                         {DType::kInt16, "i2"},
                                                                         {DType::kUint16, "u2"},
                                                                         {DType::kInt32, "i4"},
                                                                         {DType::kUint32, "u4"},
                                                                         {DType::kInt64, "i8"},
                                                                         {DType::kUint64, "u8"},
                                                                         {DType::kFloat16, "f2"},
                                                                         {DType::kBfloat16, "V2"},
                                                                         {DType::kFloat32, "f4"},
                                                                         {DType::kFloat64, "f8"}}};
using TypeCode = decltype(kTypeCodes)::value_type;

struct Header {
  DType dtype = DType::kFloat32;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

/// Parses text such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Header parse() {
    std::vector<std::string_view> missing{"descr", "fortran_order", "shape"};
    require("{");
    while (!accept("}")) {
      const std::string_view key = string();
      if (std::erase(missing, key) == 0) {
        fail(ErrorKind::kInvalidArgument, "its header has an unknown or repeated key {}", shown(key));
      }
      require(":");
      value_of(key);
      if (!accept(",") && !rest_.starts_with('}')) reject("a comma");
    }
    if (!missing.empty()) fail(ErrorKind::kInvalidArgument, "its header lacks the key {}", quote(missing[0]));
    return header_;
  }

 private:
  static std::string shown(std::string_view text) { return quote(text.substr(0, kShownLength)); }

  [[noreturn]] void reject(std::string_view needed) const {
    fail(ErrorKind::kInvalidArgument, "its header is damaged: found {} where {} belongs", shown(rest_), needed);
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void require(std::string_view token) {
    if (!accept(token)) reject(quote(token));
  }

  std::string_view string() {
    skip_spaces();
    const bool opens = rest_.starts_with('\'') || rest_.starts_with('"');
    const std::size_t end = opens ? rest_.find(rest_[0], 1) : std::string_view::npos;
    if (end == std::string_view::npos) reject("a string");
    const std::string_view text = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return text;
  }

  void value_of(std::string_view key) {
    if (key == "descr") {
      element_type();
    } else if (key == "shape") {
      shape();
    } else if (accept("True")) {
      header_.fortran_order = true;
    } else if (!accept("False")) {
      reject("True or False");
    }
  }

  void element_type() {
    if (accept("[")) fail(ErrorKind::kInvalidArgument, "its elements are records, but must be numbers or booleans");
    const std::string_view text = string();
    const bool has_order = text.find_first_of("<>|=") == 0;
    const auto* code = std::ranges::find(kTypeCodes, text.substr(has_order ? 1 : 0), &TypeCode::second);
    if (code == kTypeCodes.end()) {
      fail(ErrorKind::kInvalidArgument,
           "its elements have NumPy's type {}, but must be booleans, integers or floats of at most 64 bits",
           shown(text));
    }
    header_.dtype = code->first;
    header_.big_endian = text.starts_with('>');
  }

  void shape() {
    require("(");
    while (!accept(")")) {
      std::int64_t extent = 0;
      const std::from_chars_result read = std::from_chars(rest_.data(), rest_.data() + rest_.size(), extent);
      if (read.ec != std::errc() || extent < 0) reject("an extent");
      if (header_.shape.size() == kMostAxes) fail(ErrorKind::kInvalidArgument, "it has over {} axes", kMostAxes);
      header_.shape.push_back(extent);
      rest_.remove_prefix(read.ptr - rest_.data());
      accept("L");  // Python 2 marked long integers.
      if (!accept(",") && !rest_.starts_with(')')) reject("a comma");
    }
  }

  std::string_view rest_;
  Header header_;
};

/// Fills `tensor` from elements whose first axis varies fastest.
void copy_from_fortran_order(const char* source, const Tensor& tensor) {
  const std::vector<std::int64_t>& shape = tensor.shape();
  const auto width = static_cast<std::int64_t>(size_of(tensor.dtype()));
  std::vector<std::int64_t> strides(shape.size(), width);
  for (std::size_t axis = 1; axis < shape.size(); ++axis) strides[axis] = strides[axis - 1] * shape[axis - 1];
  std::vector<std::int64_t> position(shape.size(), 0);
  std::int64_t offset = 0;
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    std::memcpy(tensor.data_as<char>() + i * width, source + offset, width);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++position[axis] < shape[axis]) break;
      offset -= strides[axis] * shape[axis];
      position[axis] = 0;
    }
  }
}

/// Gives the elements the one representation that kernels assume.
void normalise(const Tensor& tensor, bool big_endian) {
  const std::size_t width = size_of(tensor.dtype());
  char* const end = tensor.data_as<char>() + tensor.bytes();
  if (tensor.dtype() == DType::kBool) {
    for (char* element = tensor.data_as<char>(); element != end; ++element) *element = *element != 0 ? 1 : 0;
  } else if (big_endian) {
    for (char* element = tensor.data_as<char>(); element != end; element += width) {
      std::reverse(element, element + width);
    }
  }
}

}  // namespace

Tensor parse_npy(std::string_view bytes) {
  if (!bytes.starts_with(kNpyMagic)) {
    fail(ErrorKind::kInvalidArgument, "it starts with {}, but a .npy array starts with {}",
         quote(bytes.substr(0, kNpyMagic.size())), quote(kNpyMagic));
  }
  ByteReader reader(bytes.substr(kNpyMagic.size()), "the header");
  const std::uint64_t major = reader.number(1);
  const std::uint64_t minor = reader.number(1);
  if (major < 1 || major > 3) {
    fail(ErrorKind::kInvalidArgument, "it has .npy version {}.{}, but Steppe reads versions 1 to 3", major, minor);
  }
  const Header header = HeaderParser(reader.take(reader.number(major == 1 ? 2 : 4))).parse();
  const std::string_view elements = reader.rest();

  // A tensor with no memory checks the size, so that a damaged shape allocates nothing.
  const std::size_t needed = Tensor(header.dtype, header.shape, nullptr, nullptr).bytes();
  if (elements.size() != needed) {
    fail(ErrorKind::kInvalidArgument, "it is {}: {} needs {} bytes, but {} follow the header",
         elements.size() < needed ? "cut off" : "damaged", describe(header.dtype, header.shape), needed,
         elements.size());
  }
  Tensor tensor(header.dtype, header.shape);
  if (header.fortran_order) {
    copy_from_fortran_order(elements.data(), tensor);
  } else {
    std::memcpy(tensor.data(), elements.data(), needed);
  }
  normalise(tensor, header.big_endian);
  return tensor;
}

std::string encode_npy(const Tensor& tensor) {
  if (tensor.shape().size() > kMostAxes) {
    fail(ErrorKind::kInvalidArgument, "the tensor has {} axes, but a .npy array has at most {}", tensor.shape().size(),
         kMostAxes);
  }
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                   size_of(tensor.dtype()) == 1 ? '|' : '<',
                                   std::ranges::find(kTypeCodes, tensor.dtype(), &TypeCode::first)->second,
                                   fmt::join(tensor.shape(), ", "), tensor.shape().size() == 1 ? "," : "");
  const std::size_t preamble = kNpyMagic.size() + 4;
  header.append(kHeaderAlignment - 1 - (preamble + header.size()) % kHeaderAlignment, ' ');
  header += '\n';

  std::string bytes(kNpyMagic);
  bytes.reserve(preamble + header.size() + tensor.bytes());
  bytes += {'\1', '\0', static_cast<char>(header.size() & 0xff), static_cast<char>(header.size() >> 8)};
  bytes += header;
  if (tensor.size() > 0) bytes.append(tensor.data_as<const char>(), tensor.bytes());
  return bytes;
}

}  // namespace steppe::files

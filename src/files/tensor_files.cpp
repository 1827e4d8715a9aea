#include "steppe/tensor_files.h"

#include "base/fail.h"
#include "base/system.h"
#include "files/npy.h"
#include "files/npz.h"
#include "onnx/tensor_file.h"

namespace steppe {
namespace {

/// The content decides before the name does, so that pipes and files without an extension work.
std::vector<NamedTensor> parse_any(std::string_view bytes, const std::filesystem::path& extension,
                                   const NameFilter& is_needed) {
  if (bytes.empty()) fail(ErrorKind::kInvalidArgument, "it is empty");
  if (bytes.starts_with(files::kNpyMagic)) return {{"", files::parse_npy(bytes)}};
  if (extension == ".pb") return {onnx::parse_tensor(bytes)};
  if (bytes.starts_with(files::kZipMagic) || extension == ".npz") return files::parse_npz(bytes, is_needed);
  if (extension == ".npy") return {{"", files::parse_npy(bytes)}};
  fail(ErrorKind::kInvalidArgument, "it is not a .npy or .npz file, and its name does not end in .pb");
}

}  // namespace

std::vector<NamedTensor> read_tensors(const std::filesystem::path& path) { return read_tensors(path, {}); }

std::vector<NamedTensor> read_tensors(const std::filesystem::path& path, const NameFilter& is_needed) {
  const MappedFile file(path);
  try {
    return parse_any(file.bytes(), path.extension(), is_needed);
  } catch (const Error& error) {
    const ErrorKind kind = error.kind() == ErrorKind::kInvalidModel ? ErrorKind::kInvalidArgument : error.kind();
    fail(kind, "cannot read {}: {}", quote(path.string()), error.what());
  }
}

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  if (tensor.device().is_cuda()) {
    fail(ErrorKind::kInvalidArgument, "cannot write {}: the tensor is on {}, but must be in host memory",
         quote(path.string()), name_of(tensor.device()));
  }
  write_file_atomically(path, files::encode_npy(tensor));
}

}  // namespace steppe

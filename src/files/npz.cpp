#include "files/npz.h"

#include <zip.h>

#include <memory>
#include <optional>
#include <set>

#include "base/fail.h"
#include "files/npy.h"

namespace steppe::files {
namespace {

/// Deflate cannot do better, so a greater claim is damage, and is refused before anything is allocated for it.
constexpr std::uint64_t kBestDeflateRatio = 1032;

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using Member = std::unique_ptr<zip_file_t, decltype(&zip_fclose)>;

[[noreturn]] void fail_with(zip_error_t* error) {
  switch (zip_error_code_zip(error)) {
    case ZIP_ER_MEMORY:
      fail(ErrorKind::kOutOfMemory, "out of host memory for libzip");
    case ZIP_ER_NOZIP:
      fail(ErrorKind::kInvalidArgument, "it is cut off, or no .npz file: it lacks a zip archive's directory");
    case ZIP_ER_CRC:
      fail(ErrorKind::kInvalidArgument, "it is damaged: its checksum is wrong");
    default:
      fail(ErrorKind::kInvalidArgument, "it is cut off or damaged: libzip says {}", quote(zip_error_strerror(error)));
  }
}

Archive open_archive(std::string_view bytes) {
  zip_error_t error;
  zip_error_init(&error);
  const std::unique_ptr<zip_error_t, decltype(&zip_error_fini)> error_owner(&error, zip_error_fini);
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), /*freep=*/0, &error);
  if (source == nullptr) fail_with(&error);
  Archive archive(zip_open_from_source(source, ZIP_RDONLY, &error), zip_discard);
  if (archive == nullptr) {
    zip_source_free(source);  // An archive that opens owns its source.
    fail_with(&error);
  }
  return archive;
}

void require_readable(const zip_stat_t& entry) {
  if (entry.encryption_method != ZIP_EM_NONE) fail(ErrorKind::kInvalidArgument, "it is encrypted");
  if (entry.comp_method != ZIP_CM_STORE && entry.comp_method != ZIP_CM_DEFLATE) {
    fail(ErrorKind::kInvalidArgument, "it has compression method {}, but must be stored or deflated",
         entry.comp_method);
  }
  if (entry.size / (entry.comp_method == ZIP_CM_DEFLATE ? kBestDeflateRatio : 1) > entry.comp_size) {
    fail(ErrorKind::kInvalidArgument, "it is damaged: {} bytes in the archive cannot hold {}", entry.comp_size,
         entry.size);
  }
}

Tensor read_member(zip_t* archive, const zip_stat_t& entry) {
  require_readable(entry);
  const Member member(zip_fopen_index(archive, entry.index, 0), zip_fclose);
  if (member == nullptr) fail_with(zip_get_error(archive));
  const auto read = [&](void* into, std::uint64_t count) {
    const zip_int64_t got = zip_fread(member.get(), into, count);
    if (got < 0) fail_with(zip_file_get_error(member.get()));
    return static_cast<std::uint64_t>(got);
  };
  Tensor buffer(DType::kUint8, {static_cast<std::int64_t>(entry.size)});
  // libzip compares the checksum only when a read meets the end.
  char beyond = 0;
  if (read(buffer.data(), entry.size) != entry.size || read(&beyond, 1) != 0) {
    fail(ErrorKind::kInvalidArgument, "it is damaged: it does not decompress to its {} bytes", entry.size);
  }
  return buffer;
}

/// Nothing for a sound member that holds no numeric array, unless it is needed.
std::optional<Tensor> parse_member(const Tensor& bytes, bool is_needed) {
  try {
    return parse_npy({bytes.data_as<const char>(), bytes.bytes()});
  } catch (const Error& error) {
    if (is_needed || error.kind() == ErrorKind::kOutOfMemory) throw;
    return std::nullopt;
  }
}

}  // namespace

std::vector<NamedTensor> parse_npz(std::string_view bytes, const NameFilter& is_needed) {
  const Archive archive = open_archive(bytes);
  std::vector<NamedTensor> tensors;
  std::set<std::string> names;
  // Members that shared bytes could expand without bound; together, honest ones are smaller than the archive.
  std::uint64_t unclaimed = bytes.size();
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive.get(), 0); ++i) {
    zip_stat_t entry;
    if (zip_stat_index(archive.get(), i, ZIP_FL_ENC_RAW, &entry) != 0) fail_with(zip_get_error(archive.get()));
    std::string name = entry.name;
    if (name.ends_with(".npy")) name.resize(name.size() - 4);
    try {
      if (!names.insert(name).second) fail(ErrorKind::kInvalidArgument, "it appears twice");
      if (entry.comp_size > unclaimed) {
        fail(ErrorKind::kInvalidArgument, "it is damaged: it overlaps other members, or passes the archive's end");
      }
      unclaimed -= entry.comp_size;
      if (auto tensor = parse_member(read_member(archive.get(), entry), !is_needed || is_needed(name))) {
        tensors.push_back({std::move(name), std::move(*tensor)});
      }
    } catch (const Error& error) {
      fail(error.kind(), "member {}: {}", quote(entry.name), error.what());
    }
  }
  return tensors;
}

}  // namespace steppe::files

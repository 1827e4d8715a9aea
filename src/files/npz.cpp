#include "files/npz.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <optional>
#include <set>

#include "files/byte_reader.h"
#include "files/npy.h"

namespace steppe::files {
namespace {

constexpr std::string_view kMemberSignature = "PK\x03\x04";
constexpr std::string_view kEntrySignature = "PK\x01\x02";
constexpr std::string_view kEndSignature = "PK\x05\x06";
constexpr std::string_view kZip64EndSignature = "PK\x06\x06";
constexpr std::string_view kZip64LocatorSignature = "PK\x06\x07";
constexpr std::size_t kZip64LocatorSize = 20;
constexpr std::uint64_t kZip64FieldsId = 1;
/// A 32-bit field with this value has its real value among the zip64 fields.
constexpr std::uint64_t kInZip64 = 0xffffffff;
constexpr std::uint64_t kStored = 0;
constexpr std::uint64_t kDeflated = 8;
/// Deflate cannot do better, so a greater claim is damage, and is refused before anything is allocated for it.
constexpr std::uint64_t kBestDeflateRatio = 1032;
/// zlib counts bytes in 32 bits.
constexpr std::uint64_t kChunkBytes = 1U << 30;

struct Directory {
  std::uint64_t entries = 0;
  std::uint64_t offset = 0;
};

struct Entry {
  std::string_view name;
  bool encrypted = false;
  std::uint64_t method = 0;
  std::uint64_t checksum = 0;
  std::uint64_t packed_size = 0;
  std::uint64_t size = 0;
  std::uint64_t offset = 0;
};

void require_signature(ByteReader& reader, std::string_view signature) {
  const std::string_view found = reader.take(signature.size());
  if (found != signature) {
    fail(ErrorKind::kInvalidArgument, "it is damaged: found {} where the signature {} belongs", quote(found),
         quote(signature));
  }
}

ByteReader reader_at(std::string_view archive, std::uint64_t offset, const char* what) {
  ByteReader reader(archive, what);
  reader.take(offset);
  return reader;
}

Directory find_directory(std::string_view archive) {
  const std::size_t end = archive.rfind(kEndSignature);
  if (end == std::string_view::npos) {
    fail(ErrorKind::kInvalidArgument, "it is cut off, or no .npz file: it lacks the record that ends a zip archive");
  }
  if (end >= kZip64LocatorSize && archive.substr(end - kZip64LocatorSize).starts_with(kZip64LocatorSignature)) {
    const std::uint64_t offset = reader_at(archive, end - kZip64LocatorSize + 8, "the zip64 locator").number(8);
    ByteReader record = reader_at(archive, offset, "the zip64 end record");
    require_signature(record, kZip64EndSignature);
    record.take(28);  // Its size, versions, disks and the entries on this disk.
    const std::uint64_t entries = record.number(8);
    record.take(8);  // The directory's size.
    return {entries, record.number(8)};
  }
  ByteReader record = reader_at(archive, end + kEndSignature.size(), "the end record");
  record.take(6);  // Disks, and the entries on this disk.
  const std::uint64_t entries = record.number(2);
  record.take(4);  // The directory's size.
  return {entries, record.number(4)};
}

void apply_zip64_fields(std::string_view extra, Entry& entry) {
  ByteReader blocks(extra, "a directory entry");
  while (blocks.rest().size() >= 4) {
    const std::uint64_t id = blocks.number(2);
    ByteReader block(blocks.take(blocks.number(2)), "a zip64 field");
    if (id != kZip64FieldsId) continue;
    for (std::uint64_t* field : {&entry.size, &entry.packed_size, &entry.offset}) {
      if (*field == kInZip64) *field = block.number(8);
    }
  }
}

Entry read_entry(ByteReader& directory) {
  Entry entry;
  require_signature(directory, kEntrySignature);
  directory.take(4);  // Versions.
  entry.encrypted = (directory.number(2) & 1) != 0;
  entry.method = directory.number(2);
  directory.take(4);  // Time and date.
  entry.checksum = directory.number(4);
  entry.packed_size = directory.number(4);
  entry.size = directory.number(4);
  const std::uint64_t name_size = directory.number(2);
  const std::uint64_t extra_size = directory.number(2);
  const std::uint64_t comment_size = directory.number(2);
  directory.take(8);  // Disk and attributes.
  entry.offset = directory.number(4);
  entry.name = directory.take(name_size);
  apply_zip64_fields(directory.take(extra_size), entry);
  directory.take(comment_size);
  return entry;
}

std::string_view packed_bytes(std::string_view archive, const Entry& entry) {
  ByteReader member = reader_at(archive, entry.offset, "the member");
  require_signature(member, kMemberSignature);
  member.take(22);  // What the directory says too, but a streaming writer leaves blank here.
  const std::uint64_t name_size = member.number(2);
  const std::uint64_t extra_size = member.number(2);
  if (member.take(name_size) != entry.name) {
    fail(ErrorKind::kInvalidArgument, "it is damaged: its header and the directory give it different names");
  }
  member.take(extra_size);
  return member.take(entry.packed_size);
}

Tensor inflate_member(std::string_view packed, std::uint64_t size) {
  if (size / kBestDeflateRatio > packed.size()) {
    fail(ErrorKind::kInvalidArgument, "it is damaged: {} compressed bytes cannot hold {}", packed.size(), size);
  }
  Tensor buffer(DType::kUint8, {static_cast<std::int64_t>(size)});
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) fail(ErrorKind::kOutOfMemory, "out of host memory for zlib");
  stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
  stream.next_out = buffer.data_as<Bytef>();
  int status = Z_OK;
  while (status == Z_OK) {
    stream.avail_in = std::min<std::uint64_t>(packed.size() - stream.total_in, kChunkBytes);
    stream.avail_out = std::min<std::uint64_t>(size - stream.total_out, kChunkBytes);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  const bool complete = status == Z_STREAM_END && stream.total_out == size;
  inflateEnd(&stream);
  if (!complete) fail(ErrorKind::kInvalidArgument, "it is damaged: it does not decompress to its {} bytes", size);
  return buffer;
}

/// Nothing for a sound member that holds no numeric array, unless it is needed.
std::optional<Tensor> parse_member(const Entry& entry, std::string_view bytes, bool is_needed) {
  if (entry.encrypted) fail(ErrorKind::kInvalidArgument, "it is encrypted");
  Tensor inflated;
  if (entry.method == kDeflated) {
    inflated = inflate_member(bytes, entry.size);
    bytes = {inflated.data_as<const char>(), inflated.bytes()};
  } else if (entry.method != kStored) {
    fail(ErrorKind::kInvalidArgument, "it has compression method {}, but must be stored or deflated", entry.method);
  }
  if (crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()) != entry.checksum) {
    fail(ErrorKind::kInvalidArgument, "it is damaged: its checksum is wrong");
  }
  try {
    return parse_npy(bytes);
  } catch (const Error& error) {
    if (is_needed || error.kind() == ErrorKind::kOutOfMemory) throw;
    return std::nullopt;
  }
}

}  // namespace

std::vector<NamedTensor> parse_npz(std::string_view bytes, const NameFilter& is_needed) {
  const Directory directory = find_directory(bytes);
  ByteReader entries = reader_at(bytes, directory.offset, "the directory");
  std::vector<NamedTensor> tensors;
  std::set<std::string_view> names;
  // Members that shared bytes could expand without bound; together, honest ones are smaller than the archive.
  std::uint64_t unclaimed = bytes.size();
  for (std::uint64_t i = 0; i < directory.entries; ++i) {
    const Entry entry = read_entry(entries);
    std::string_view name = entry.name;
    if (name.ends_with(".npy")) name.remove_suffix(4);
    try {
      if (!names.insert(name).second) fail(ErrorKind::kInvalidArgument, "it appears twice");
      const std::string_view packed = packed_bytes(bytes, entry);
      if (packed.size() > unclaimed) fail(ErrorKind::kInvalidArgument, "it is damaged: it overlaps other members");
      unclaimed -= packed.size();
      if (auto tensor = parse_member(entry, packed, !is_needed || is_needed(std::string(name)))) {
        tensors.push_back({std::string(name), std::move(*tensor)});
      }
    } catch (const Error& error) {
      fail(error.kind(), "member {}: {}", quote(entry.name), error.what());
    }
  }
  if (entries.rest().starts_with(kEntrySignature)) {
    fail(ErrorKind::kInvalidArgument, "it is damaged: its directory has more than the {} entries that it declares",
         directory.entries);
  }
  return tensors;
}

}  // namespace steppe::files

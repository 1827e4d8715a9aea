// cp.async, TMA and st.async. Each spoils its destination when it starts, and lands as late as it may.
#include <algorithm>
#include <cstring>

#include "access.h"
#include "regions.h"
#include "sync.h"
#include "tensor_map.h"

namespace steppe::host_gpu {
namespace {

using Bytes = std::vector<std::byte>;
using Coordinates = std::array<std::int64_t, 5>;

void deliver(unsigned to, Bytes bytes, unsigned span, unsigned mbarrier) {
  require_capability(90, "TMA or st.async");
  if (to >> 24 != mbarrier >> 24) fault("a copy's destination and its mbarrier are in different blocks");
  // Fails if the barrier is not ready yet.
  expect_at_mbarrier(mbarrier, 0);
  for (unsigned at = 0; at < bytes.size(); at += 16) {
    std::memset(shared_range(swizzle(to + at, span), 16, 16, "an asynchronous store"), kPoison, 16);
  }
  cluster.in_flight.emplace_back([=, bytes = std::move(bytes)] {
    std::byte* window = shared_range(to, 0, 1, "an asynchronous store") - to;
    for (unsigned at = 0; at < bytes.size(); at += 16) std::memcpy(window + swizzle(to + at, span), &bytes[at], 16);
    note_async_store(to, bytes.size());
    complete_at_mbarrier(mbarrier, bytes.size());
  });
}

void round_to_tf32(Bytes& bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += 4) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &bytes[at], 4);
    bits = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffU;
    std::memcpy(&bytes[at], &bits, 4);
  }
}

/// Appends the box's row that starts at `at`, with zeros for what lies outside the tensor.
void read_row(const TensorMap& map, const Coordinates& at, Bytes& bytes) {
  const std::size_t start = bytes.size();
  bytes.resize(start + map.box[0] * map.element_bytes);
  const std::byte* row = map.base;
  for (int axis = 1; axis < map.rank; ++axis) {
    if (at[axis] < 0 || at[axis] > map.last[axis]) return;
    row += at[axis] * map.pitches[axis - 1];
  }
  const std::int64_t first = std::max<std::int64_t>(at[0], 0);
  const std::int64_t end = std::min(at[0] + map.box[0], std::int64_t{map.last[0]} + 1);
  if (first >= end) return;
  const std::size_t count = (end - first) * map.element_bytes;
  check_global(row + first * map.element_bytes, count, /*stores=*/false);
  std::memcpy(&bytes[start + (first - at[0]) * map.element_bytes], row + first * map.element_bytes, count);
}

Bytes read_box(const TensorMap& map, const Coordinates& corner) {
  Bytes bytes;
  Coordinates at = corner;
  for (int axis = 0; axis < map.rank;) {
    read_row(map, at, bytes);
    for (axis = 1; axis < map.rank && (at[axis] += map.steps[axis]) >= corner[axis] + map.box[axis]; ++axis) {
      at[axis] = corner[axis];
    }
  }
  return bytes;
}

Bytes read_pixels(const TensorMap& map, Coordinates at, const int* offsets) {
  const int spatial = map.rank - 2;
  const auto box_last = [&](int i) { return std::int64_t{map.last[i + 1]} + map.upper[i]; };
  for (int i = 0; i < spatial; ++i) {
    if (at[i + 1] < map.lower[i] || at[i + 1] > box_last(i)) {
      fault("an im2col load starts at {} on axis {}, outside {} to {}", at[i + 1], i + 1, map.lower[i], box_last(i));
    }
    if (offsets[i] < 0 || offsets[i] >= 1 << 16 / spatial) fault("the im2col offset {} is out of range", offsets[i]);
  }
  Bytes bytes;
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    Coordinates tap = at;
    for (int i = 0; i < spatial; ++i) tap[i + 1] += offsets[i];
    read_row(map, tap, bytes);
    int i = 0;
    for (; i < spatial && (at[i + 1] += map.steps[i + 1]) > box_last(i); ++i) at[i + 1] = map.lower[i];
    if (i == spatial) ++at[map.rank - 1];
  }
  return bytes;
}

void require_aligned(const void* address, const char* what) {
  if (reinterpret_cast<std::uintptr_t>(address) % 16 != 0) fault("{} from {} is not aligned to 16", what, address);
}

}  // namespace

void start_copy(void* to, const void* from) {
  require_capability(80, "cp.async");
  std::memset(shared_range(to_shared_address(to), 16, 16, "a cp.async"), kPoison, 16);
  require_aligned(from, "a cp.async");
  if (from) check_global(from, 16, /*stores=*/false);
  this_thread().copies.push_back({to, from});
}

void commit_copies() {
  for (PendingCopy& copy : this_thread().copies) ++copy.commits;
}

void finish_copies(int pending) {
  static constexpr std::byte kZeros[16] = {};
  std::erase_if(this_thread().copies, [&](const PendingCopy& copy) {
    if (copy.commits <= pending) return false;
    std::memcpy(copy.to, copy.from ? copy.from : kZeros, 16);
    note_ordinary_store(to_shared_address(copy.to), 16);
    return true;
  });
}

void load_bulk(unsigned to, const void* from, unsigned bytes, unsigned mbarrier) {
  require_aligned(from, "a bulk copy");
  if (bytes % 16 != 0) fault("a bulk copy has {} bytes, which is not a multiple of 16", bytes);
  check_global(from, bytes, /*stores=*/false);
  const auto* first = static_cast<const std::byte*>(from);
  deliver(to, Bytes(first, first + bytes), 16, mbarrier);
}

void load_tensor(unsigned to, const void* opaque, int rank, const int* coordinates, const int* offsets,
                 unsigned mbarrier) {
  TensorMap map;
  std::memcpy(&map, opaque, sizeof(map));
  if (map.magic != TensorMap::kMagic) fault("the tensor map was not made by the driver");
  if (map.rank != rank || map.is_im2col != (offsets != nullptr)) fault("the tensor map is of another rank or mode");
  if (coordinates[0] * map.element_bytes % 16 != 0) fault("a box starts at {}, off a 16-byte step", coordinates[0]);
  shared_range(to, 0, 128, "a tensor load");
  Coordinates corner{};
  std::copy_n(coordinates, rank, corner.begin());
  Bytes bytes = offsets ? read_pixels(map, corner, offsets) : read_box(map, corner);
  if (map.rounds_to_tf32) round_to_tf32(bytes);
  deliver(to, std::move(bytes), map.span, mbarrier);
}

void store_remotely(unsigned to, const float (&values)[4], unsigned mbarrier) {
  const auto* first = reinterpret_cast<const std::byte*>(values);
  deliver(to, Bytes(first, first + sizeof(values)), 16, mbarrier);
}

}  // namespace steppe::host_gpu

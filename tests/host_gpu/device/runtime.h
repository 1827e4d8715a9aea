// What the emulator gives to kernels. It includes nothing, since every kernel's compilation reads it.
#pragma once

#pragma GCC visibility push(default)
namespace steppe::host_gpu {

struct Index3 {
  unsigned x, y, z;
};

/// What a compiled kernel exports.
struct Entry {
  void (*run)(const void* parameter);
  unsigned parameter_bytes;
  unsigned most_threads;
  /// The library's own memory, where its constants lie.
  const char* image_begin;
  const char* image_end;
};

/// Ends the launch with an error.
void set_condition(unsigned long long handle, bool holds);
[[noreturn]] void trap(const char* why);

[[gnu::const]] Index3 thread_index();
[[gnu::const]] Index3 block_index();
[[gnu::const]] Index3 block_extents();
[[gnu::const]] Index3 grid_extents();
[[gnu::const]] unsigned lane_index();
unsigned long long nanoseconds();

// Shared memory. An address holds the block's rank in its cluster in the top byte, as on a GPU.

[[gnu::const]] void* dynamic_shared();
unsigned to_shared_address(const void* pointer);
unsigned shared_address_in(unsigned rank, unsigned address);

/// For accesses that the compiler does not instrument.
void check_atomic(const void* address, unsigned bytes);

// Waiting.

enum class Vote { kCount, kAll, kAny };
/// Waits at barrier `id` for `threads` arrivals, or for the whole block if that is 0. Returns the arrivals' vote.
int sync_barrier(int id, int threads, Vote vote = Vote::kCount, bool predicate = false);
void arrive_at_barrier(int id, int threads);
void arrive_in_cluster();
void wait_for_cluster();
/// Lets other threads and pending copies go first.
void yield();
void wait_for_prerequisite_grids();
void let_dependent_grids_start();

// Warps.

enum class Shuffle { kIndex, kUp, kDown, kXor };
unsigned long long shuffle(unsigned mask, Shuffle mode, unsigned long long value, int operand, int width);
unsigned ballot(unsigned mask, bool predicate);

float widen_half(unsigned short bits);
unsigned short narrow_to_half(float value);
unsigned short narrow_to_bfloat16(float value);

/// cp.async of 16 bytes, or of zeros if `from` is null. Nothing arrives before the thread waits for it.
void start_copy(void* to, const void* from);
void commit_copies();
/// Finishes all groups but the last `pending`.
void finish_copies(int pending);

enum class Operand { kHalf, kBfloat16, kTf32, kInt8, kUint8, kFloat8 };
/// ldmatrix.x4.
void load_fragments(unsigned* fragments, const void* row, bool transposed);
/// mma.sync.m16n8, over 32 bytes of the reduction axis. `type` is A's; integers have a signed B, and sums of int.
void warp_mma(Operand type, void* sums, const unsigned* a, unsigned b0, unsigned b1);

// mbarriers.

void initialize_mbarrier(unsigned address, unsigned arrivals);
void expect_at_mbarrier(unsigned address, unsigned bytes);
void arrive_at_mbarrier(unsigned address);
void wait_at_mbarrier(unsigned address, unsigned parity);

// The tensor memory accelerator. A load spoils its destination at once, and fills it only when no thread can go on.

/// Makes the thread's earlier stores to shared memory visible to TMA and wgmma.
void fence_async_proxy();
void load_bulk(unsigned to, const void* from, unsigned bytes, unsigned mbarrier);
/// `offsets` is null for a tiled map.
void load_tensor(unsigned to, const void* map, int rank, const int* coordinates, const int* offsets, unsigned mbarrier);
/// st.async.
void store_remotely(unsigned to, const float (&values)[4], unsigned mbarrier);

// wgmma. Nothing is read or written before the warpgroup waits for it.

struct GroupMma {
  Operand type;
  int columns;
  void* sums;
  bool accumulates;
  unsigned long long a_descriptor;
  unsigned long long b_descriptor;
  /// If not null, A is in these four registers, and a 16-bit B is N-major.
  const unsigned* a_fragment;
};
void fence_group_mma();
void start_group_mma(const GroupMma& mma);
void commit_group_mmas();
void wait_for_group_mmas(unsigned groups_left);

}  // namespace steppe::host_gpu
#pragma GCC visibility pop

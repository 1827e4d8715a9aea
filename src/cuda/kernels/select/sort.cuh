// Sorts each row and gives the places of its first k. Phase 0 orders runs in shared memory. Each later phase merges
// several runs into one: an element's place there is the number of those before it in each. Only k of a run are kept.
//
// Masks and thresholds leave rows that are mostly the last possible value. Those elements, a run's tail, are in order
// as they stand, so only the others, its head, are sorted and searched.
#pragma once

#include "block_scan.cuh"
#include "rank_sort.cuh"
#include "sort_keys.cuh"

namespace steppe {

/// For a small k and many rows: `kGroup` threads read a row once, and each keeps its first `kCount` in registers.
template <class T, bool kDescending, int kCount, int kGroup, class Arguments, class Extents, class Keys, class Result>
STEPPE_DEVICE void pick_first(const Arguments& args) {
  using Index = typename Arguments::Index;
  using Word = typename Unsigned<T>::Type;
  using Entry = SortEntry<Word>;
  constexpr Entry kLast{~Word{0}, ~Word{0}};
  begin_kernel(args.control);
  const auto [rows, length, k] = measure<Extents, 3>(args).values;
  const Index at_once = blockDim.x / kGroup;
  for (Index first = blockIdx.x * at_once; first < rows; first += gridDim.x * at_once) {
    const Index row = first + threadIdx.x / kGroup;
    Entry best[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) best[i] = kLast;
#pragma unroll 4
    for (Index place = threadIdx.x % kGroup; place < length; place += kGroup) {
      T key[1];
      evaluate<Keys>(args, 0, min(row, rows - 1), place, key);
      Entry entry = entry_of<kDescending>(key[0], place);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Entry held = best[i];
        if (entry < held) best[i] = entry, entry = held;
      }
    }
#pragma unroll 1
    for (int rank = 0; rank < kCount; ++rank) {
      Entry winner = best[0];
#pragma unroll
      for (int distance = 1; distance < kGroup; distance *= 2) {
        const Entry other{__shfl_xor_sync(~0U, winner.place, distance), __shfl_xor_sync(~0U, winner.key, distance)};
        if (other < winner) winner = other;
      }
      if (winner.place != best[0].place) continue;
      long long place[] = {static_cast<long long>(winner.place)};
      if (row < rows) evaluate<Result>(args, 0, row, rank, place);
#pragma unroll
      for (int i = 0; i < kCount; ++i) best[i] = i + 1 < kCount ? best[(i + 1) % kCount] : kLast;
    }
  }
  end_kernel(args.control);
}

/// `Extents` gives the rows, their length and k. A few rows go to `RankSort`, and the flags say what a run may need.
template <class T, bool kDescending, bool kMayRank, bool kMaySieve, bool kMayMerge, class Arguments, class Extents,
          class Keys, class Result>
class Sort {
 public:
  static STEPPE_DEVICE void run(const Arguments& args) {
    begin_kernel(args.control);
    const auto [rows, length, k] = measure<Extents, 3>(args).values;
    const Sort sort{args, rows, length, k};
    const bool sieves = kMaySieve && ranks_survivors(rows, length, k);
    if (kMayRank && (sieves || ranks_all(rows, length))) {
      if constexpr (kMayRank) RankSort<T, kDescending, Arguments, Keys, Result>(args, rows, length, k).run(sieves);
    } else if (length > 0) {
      if constexpr (kMayMerge) args.control.phase == 0 ? sort.order_runs() : sort.merge_runs();
    }
    end_kernel(args.control);
  }

 private:
  using Index = typename Arguments::Index;
  using Word = typename Unsigned<T>::Type;
  using Entry = SortEntry<Word>;
  static constexpr Word kTail = kTailKey<T, kDescending>;

  STEPPE_DEVICE Sort(const Arguments& args, Index rows, Index length, Index k)
      : args_(args), rows_(rows), length_(length), k_(k) {}

  STEPPE_DEVICE Entry* runs(int phase, Index row) const {
    return reinterpret_cast<Entry*>(args_.problem.scratch) +
           (static_cast<long long>(phase % 2) * rows_ + row) * length_;
  }

  /// The length of each run's head, or k if that is less.
  STEPPE_DEVICE int* heads(int phase, Index row) const {
    return reinterpret_cast<int*>(runs(1, rows_)) + (phase % 2 * rows_ + row) * ((length_ - 1) / kSortRun + 1);
  }

  STEPPE_DEVICE void put(int phase, bool is_last, Index row, Index first, Index rank, const Entry& entry) const {
    if (rank >= k_) return;
    long long place[] = {static_cast<long long>(entry.place)};
    if (is_last) evaluate<Result>(args_, 0, row, rank, place);
    if (!is_last) runs(phase, row)[first + rank] = entry;
  }

  /// A bitonic sort of each `size` of the first `count` entries. Below a distance of 64, a warp keeps to its own.
  static STEPPE_DEVICE void order(Entry* entries, int size, int count) {
    for (int span = 2; span <= size; span *= 2) {
      for (int distance = span / 2; distance > 0; distance /= 2) {
        distance >= 32 ? __syncthreads() : __syncwarp();
        if (2 * threadIdx.x >= count) continue;
        const int low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
        const int high = distance == span / 2 ? low ^ (span - 1) : low + distance;
        const Entry a = entries[low];
        const Entry b = entries[high];
        if (b < a) entries[low] = b, entries[high] = a;
      }
    }
    __syncthreads();
  }

  static STEPPE_DEVICE int size_for(Index length) {
    int size = 2;
    while (size < length && size < kSortRun) size *= 2;
    return size;
  }

  /// Stores a run, of which each thread holds two entries, with its tail last. Returns the length of its head.
  static STEPPE_DEVICE int store_head_first(Entry* entries, const Entry (&own)[2]) {
    const bool in_head[] = {own[0].key < kTail, own[1].key < kTail};
    int totals = 0;  // A count for each half of the run, in 16 bits.
    const int before = sum_before<int, kSortRun / 64>(in_head[0] + (in_head[1] << 16), totals);
    const int head = (totals & 0xffff) + (totals >> 16);
    const int earlier[] = {before & 0xffff, (totals & 0xffff) + (before >> 16)};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      entries[in_head[half] ? earlier[half] : head + half * kSortRun / 2 + threadIdx.x - earlier[half]] = own[half];
    return head;
  }

  /// Short rows share a block.
  STEPPE_DEVICE void order_runs() const {
    Entry* entries = reinterpret_cast<Entry*>(shared_memory() + kSortEntriesOffset);
    const int size = size_for(length_);
    const Index runs_in_row = (length_ + kSortRun - 1) / kSortRun;
    const Index all = rows_ * runs_in_row;
    for (Index task = static_cast<Index>(blockIdx.x) * (kSortRun / size); task < all;
         task += gridDim.x * (kSortRun / size)) {
      const auto for_own_slots = [&](auto visit) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int slot = half * kSortRun / 2 + threadIdx.x;
          const Index run = task + slot / size;
          const Index first = run % runs_in_row * kSortRun;
          visit(half, run / runs_in_row, first, slot % size, run < all && slot % size < length_ - first);
        }
      };
      Entry own[2];
      for_own_slots([&](int half, Index row, Index first, int i, bool exists) {
        T key[1] = {};
        if (exists) evaluate<Keys>(args_, 0, row, first + i, key);
        own[half] = exists ? entry_of<kDescending>(key[0], first + i) : Entry{~Word{0}, ~Word{0}};
      });
      int head = kSortRun;
      if (size == kSortRun) {
        head = store_head_first(entries, own);
        if (runs_in_row > 1 && threadIdx.x == 0)
          heads(0, task / runs_in_row)[task % runs_in_row] = min(static_cast<Index>(head), k_);
      } else {
        entries[threadIdx.x] = own[0], entries[kSortRun / 2 + threadIdx.x] = own[1];
      }
      __syncthreads();
      order(entries, min(size, size_for(head)), size_for(head));
      for_own_slots([&](int half, Index row, Index first, int i, bool exists) {
        if (exists) put(0, runs_in_row == 1, row, first, i, entries[half * kSortRun / 2 + threadIdx.x]);
      });
    }
  }

  /// How many entries of the sibling runs' heads, of at most `longest` each, come before `entry`. The searches go side
  /// by side, and end once it is known not to be among the first k.
  STEPPE_DEVICE Index rank_among(const Entry* siblings, Index run, const Index (&sizes)[kSortFanIn], Index longest,
                                 const Entry& entry) const {
    Index ranks[kSortFanIn] = {};
    Index step = 1;
    while (step <= longest / 2) step *= 2;
    Index rank = 0;
    for (; step > 0 && rank < k_; step /= 2) {
#pragma unroll
      for (int i = 0; i < kSortFanIn; ++i) {
        const bool is_inside = step <= sizes[i] - ranks[i];
        const Index advance = is_inside & (siblings[is_inside ? i * run + ranks[i] + step - 1 : 0] < entry) ? step : 0;
        ranks[i] += advance;
        rank += advance;
      }
    }
    return rank;
  }

  STEPPE_DEVICE void merge_runs() const {
    const int phase = args_.control.phase;
    long long wide_run = kSortRun;
    for (int i = 1; i < phase; ++i) wide_run *= kSortFanIn;
    if (wide_run >= length_) return;
    const auto run = static_cast<Index>(wide_run);
    const Index kept = min(run, k_);
    const Index runs_in_row = (length_ - 1) / run + 1;
    const Index in_row = (runs_in_row - 1) * kept + min(kept, length_ - (runs_in_row - 1) * run);
    for (Index item = static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x; item < rows_ * in_row;
         item += gridDim.x * blockDim.x) {
      const Index row = item / in_row;
      const Index merged = item % in_row / kept / kSortFanIn;
      const int own = item % in_row / kept % kSortFanIn;
      const Index in_run = item % in_row % kept;
      const Index first = merged * kSortFanIn * run;
      const Entry* siblings = runs(phase - 1, row) + first;
      const Entry entry = siblings[own * run + in_run];
      Index sizes[kSortFanIn];
      Index longest = 0;
      Index head = 0;
      Index rank_in_tail = own * kept + in_run;
#pragma unroll
      for (int i = 0; i < kSortFanIn; ++i) {
        sizes[i] = merged * kSortFanIn + i < runs_in_row ? heads(phase - 1, row)[merged * kSortFanIn + i] : 0;
        longest = max(longest, sizes[i]);
        head += sizes[i];
        rank_in_tail += i > own ? sizes[i] : 0;
      }
      if (own == 0 && in_run == 0) heads(phase, row)[merged] = min(head, k_);
      const Index rank = entry.key < kTail ? rank_among(siblings, run, sizes, longest, entry) : rank_in_tail;
      put(phase, runs_in_row <= kSortFanIn, row, first, rank, entry);
    }
  }

  const Arguments& args_;
  Index rows_;
  Index length_;
  Index k_;
};

}  // namespace steppe

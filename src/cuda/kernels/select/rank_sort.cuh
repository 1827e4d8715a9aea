// Sorts and top-k of a few rows, by the whole chip. An entry's place in order is the number of those before it, and
// each block counts that for a share of the entries.
//
// A long row first goes through a sieve. Phase 0 deals it into groups and finds the first entry of each. Any bound that
// k of those reach is reached by the row's first k too. Phase 1 finds such a bound, and lists the entries that reach
// it. Phase 2 ranks the list, so the order of the list changes no result.
#pragma once

#include "block_scan.cuh"
#include "sort_keys.cuh"

namespace steppe {

template <class T, bool kDescending, class Arguments, class Keys, class Result>
class RankSort {
 public:
  using Index = typename Arguments::Index;

  STEPPE_DEVICE RankSort(const Arguments& args, Index rows, Index length, Index k)
      : args_(args), rows_(static_cast<int>(rows)), length_(length), k_(k) {}

  STEPPE_DEVICE void run(bool sieves) const {
    const int phase = args_.control.phase;
    if (phase == (sieves ? 2 : 0)) {
      const int parts = max(static_cast<int>(gridDim.x) / max(rows_, 1), 1);
      for (int task = blockIdx.x; task < rows_ * parts; task += gridDim.x)
        rank(task / parts, task % parts, parts, sieves);
    } else if (sieves && phase == 0) {
      constexpr int kTasks = kSieveGroups / kWarpSize;
      for (int task = blockIdx.x; task < rows_ * kTasks; task += gridDim.x)
        find_leaders(task / kTasks, task % kTasks * kWarpSize);
    } else if (sieves && phase == 1) {
      for (Index task = blockIdx.x; task < rows_ * stripes(); task += gridDim.x) sieve(task % rows_, task / rows_);
    }
  }

 private:
  using Word = typename Unsigned<T>::Type;
  using Entry = SortEntry<Word>;
  struct alignas(2 * sizeof(Entry)) Pair {
    Entry entries[2];
  };
  static constexpr int kBits = 8 * sizeof(Word);
  static constexpr int kTile = kSortEntriesBytes / sizeof(Entry);
  static constexpr int kEach = kSieveGroups / kSortThreads;

  /// It comes after every entry.
  static STEPPE_DEVICE Entry last() { return {~Word{0}, ~Word{0}}; }
  static STEPPE_DEVICE Entry* tile() { return reinterpret_cast<Entry*>(shared_memory() + kSortEntriesOffset); }
  static STEPPE_DEVICE int* counters() { return reinterpret_cast<int*>(tile() + kTile); }

  STEPPE_DEVICE Entry* leaders(int row) const {
    return reinterpret_cast<Entry*>(args_.problem.scratch) + static_cast<Int64>(row) * length_;
  }
  STEPPE_DEVICE Entry* survivors(int row) const { return leaders(rows_ + row); }
  STEPPE_DEVICE int* survivor_count(int row) const { return reinterpret_cast<int*>(survivors(rows_)) + row; }
  /// A stripe of the row has one element of each group.
  STEPPE_DEVICE Index stripes() const { return (length_ - 1) / kSieveGroups + 1; }

  STEPPE_DEVICE Entry entry_at(int row, Index place) const {
    T key[1];
    evaluate<Keys>(args_, 0, row, min(place, length_ - 1), key);
    return place < length_ ? entry_of<kDescending>(key[0], place) : last();
  }

  /// A warp takes every sixteenth stripe of 32 groups. Each stripe is rotated, so that no period in the data can crowd
  /// the best entries into a few groups.
  STEPPE_DEVICE void find_leaders(int row, int first_group) const {
    constexpr unsigned kOddMultiplier = 0x9e3779b1;
    const unsigned group = first_group + threadIdx.x % kWarpSize;
    Entry best = last();
#pragma unroll 4
    for (Index stripe = threadIdx.x / kWarpSize; stripe < stripes(); stripe += kSelectWarps) {
      const unsigned mixed = static_cast<unsigned>(stripe) * kOddMultiplier;
      const unsigned rotation = (mixed ^ mixed >> 15) * kOddMultiplier >> 20;
      const Entry entry = entry_at(row, stripe * kSieveGroups + (group + rotation) % kSieveGroups);
      if (entry < best) best = entry;
    }
    __syncthreads();
    tile()[threadIdx.x] = best;
    __syncthreads();
    if (threadIdx.x >= kWarpSize) return;
#pragma unroll 4
    for (int other = threadIdx.x; other < kSortThreads; other += kWarpSize) {
      if (tile()[other] < best) best = tile()[other];
    }
    leaders(row)[group] = best;
    if (group == 0) *survivor_count(row) = 0;
  }

  /// Lowers the bound a bit at a time, until little over k leaders reach it.
  STEPPE_DEVICE Entry find_bound(int row) const {
    Entry own[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) own[i] = leaders(row)[i * kSortThreads + threadIdx.x];
    __syncthreads();
    if (threadIdx.x < kSortCounters) counters()[threadIdx.x] = 0;
    __syncthreads();
    Entry bound = last();
#pragma unroll 1
    for (int bit = 2 * kBits - 1; bit >= 0; --bit) {
      const Word cleared = ~(Word{1} << bit % kBits);
      const Entry trial =
          bit < kBits ? Entry{bound.place & cleared, bound.key} : Entry{bound.place, bound.key & cleared};
      int in_warp = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) in_warp += __popc(__ballot_sync(~0U, !(trial < own[i])));
      if (threadIdx.x % kWarpSize == 0) atomicAdd(counters() + bit, in_warp);
      __syncthreads();
      const int reached = counters()[bit];
      if (reached < k_) continue;
      bound = trial;
      if (reached <= k_ + k_ / 4 + kWarpSize) break;
    }
    return bound;
  }

  STEPPE_DEVICE void sieve(int row, Index stripe) const {
    Entry own[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) own[i] = entry_at(row, stripe * kSieveGroups + i * kSortThreads + threadIdx.x);
    const Entry bound = find_bound(row);
    const auto survives = [&](const Entry& entry) { return entry < last() && !(bound < entry); };
    int count = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) count += survives(own[i]);
    int total = 0;
    int next = sum_before<int, kSelectWarps>(count, total);
    if (threadIdx.x == 0) counters()[0] = atomicAdd(survivor_count(row), total);
    __syncthreads();
    next += counters()[0];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (survives(own[i])) survivors(row)[next++] = own[i];
    }
  }

  /// The threads that share an entry compare it with a slice each of the others.
  STEPPE_DEVICE void rank(int row, int part, int parts, bool sieves) const {
    const int count = sieves ? *survivor_count(row) : static_cast<int>(length_);
    const auto load = [&](int i) { return !sieves ? entry_at(row, i) : i < count ? survivors(row)[i] : last(); };
    const int share = min(max((count + parts - 1) / parts, kLeastRankedShare), kSortCounters);
    const int slices = kSortThreads / share;
    const int slice = threadIdx.x / share;
    const int mine = threadIdx.x - slice * share;
    for (int first = part * share; first < count; first += parts * share) {
      const Entry own = load(first + mine);
      if (slice == 0) counters()[mine] = 0;
      int before = 0;
      for (int start = 0; start < count; start += kTile) {
        Entry staged[kTile / kSortThreads];
#pragma unroll
        for (int i = 0; i < kTile / kSortThreads; ++i) staged[i] = load(start + i * kSortThreads + threadIdx.x);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kTile / kSortThreads; ++i) tile()[i * kSortThreads + threadIdx.x] = staged[i];
        __syncthreads();
        const int pairs = slice < slices ? (min(count - start, kTile) + 1) / 2 : 0;
#pragma unroll 4
        for (int i = slice; i < pairs; i += slices) {
          const Pair pair = reinterpret_cast<const Pair*>(tile())[i];
          before += (pair.entries[0] < own) + (pair.entries[1] < own);
        }
      }
      if (before > 0) atomicAdd(counters() + mine, before);
      __syncthreads();
      long long place[] = {static_cast<long long>(own.place)};
      if (slice == 0 && first + mine < count && counters()[mine] < k_)
        evaluate<Result>(args_, 0, row, counters()[mine], place);
    }
    // The next task may have another share.
    __syncthreads();
  }

  const Arguments& args_;
  int rows_;
  Index length_;
  Index k_;
};

}  // namespace steppe

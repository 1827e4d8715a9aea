// Block sizes, shared memory and scratch memory of sorts, compactions and suppressions. Host and device both compile
// this file.
#pragma once

#include "launch.cuh"

namespace steppe {

/// A block-wide scan keeps a total for each warp, at the start of shared memory.
constexpr int kScanTotals = 32;

// Sorting. Scratch memory holds, twice over, an entry for each element, and then twice a length for each run.

/// A sort orders runs of this length, and then in each phase merges this many into one.
constexpr int kSortRun = 1024;
constexpr int kSortFanIn = 8;
constexpr int kSortThreads = kSortRun / 2;
constexpr int kSortEntriesOffset = kScanTotals * sizeof(int);

/// No two entries of a row are equal, which makes the sort stable.
template <class Word>
struct alignas(2 * sizeof(Word)) SortEntry {
  Word place;
  Word key;
};

constexpr int kSortEntriesBytes = kSortRun * sizeof(SortEntry<Uint64>);
/// Counters follow the entries: one for each bit of an entry, or for each entry that a block ranks at a time.
constexpr int kSortCounters = 8 * sizeof(SortEntry<Uint64>);
constexpr int kSortSharedBytes = kSortEntriesOffset + kSortEntriesBytes + kSortCounters * sizeof(int);

// A few rows would leave most of the chip idle in a sort's phases. It can instead compare all their pairs.

constexpr int kMostRankedRows = 16;
constexpr Int64 kMostRankedPairs = 1 << 25;
/// The fewest entries that a block ranks.
constexpr int kLeastRankedShare = 8;
/// A sieve deals a row's elements into this many groups.
constexpr int kSieveGroups = 4096;

constexpr bool ranks_all(Int64 rows, Int64 length) {
  return rows <= kMostRankedRows && length <= kMostRankedPairs && rows * length * length <= kMostRankedPairs;
}

/// Whether a top-k ranks only what passes a sieve, which is seldom over twice k.
constexpr bool ranks_survivors(Int64 rows, Int64 length, Int64 k) {
  return !ranks_all(rows, length) && length >= kSieveGroups && 2 * k <= kSieveGroups && ranks_all(rows, 2 * k);
}

// Radix selection, in the sort's blocks and scratch memory. Shared memory holds a count for each warp, and then
// either keys on their way to registers or the entries that were selected.

constexpr int kSelectWarps = kSortThreads / kWarpSize;
/// A run has `kSortRun` keys for each warp that shares it. Keeping k of them must shrink it as a sort's phase does.
constexpr int kSelectedPerWarp = kSortRun / kSortFanIn;
constexpr int kMostSelected = kSelectWarps * kSelectedPerWarp;
constexpr int kSelectEntriesOffset = kSelectWarps * sizeof(int);
/// Keys come a batch at a time. The padding spreads a column of the batches over all banks.
constexpr int kSelectBatch = 256;
constexpr int kSelectPitch = kSelectBatch + 2;

constexpr int select_shared_bytes(int word_bytes) {
  return kSelectEntriesOffset + kSelectWarps * kSelectPitch * word_bytes;
}

/// The warps that share a run.
constexpr int select_warps_for(Int64 k) {
  int warps = 1;
  while (warps * kSelectedPerWarp < k) warps *= 2;
  return warps;
}

// Compaction. Scratch memory holds a count for each block.

constexpr int kSelectionBlock = 1024;
constexpr int kCompactedPerThread = 5;
constexpr int kMaxCompactBlocks = 1024;

// Suppression.

/// The most candidates whose overlaps go in a table.
constexpr int kMostTabledBoxes = 8192;
constexpr int kBoxBytes = 4 * sizeof(float);

/// Byte offsets in scratch memory. A row is one class of one image. `Size` is an integer, or on the host an `Expr`.
///
///     | kept boxes [rows, limit] | their places [rows, limit] | counts [rows] | table [rows, words, tabled] |
///
/// A word of the table has a bit for each of 32 candidates.
template <class Size>
struct SuppressScratch {
  Size rows;
  Size limit;

  constexpr Size places() const { return rows * limit * kBoxBytes; }
  constexpr Size counts() const { return places() + rows * limit * 4; }
  constexpr Size table() const { return counts() + rows * 4; }
  constexpr Size end(const Size& words, const Size& tabled) const { return table() + rows * words * tabled * 4; }
};

template <class Box>
struct SuppressShared {
  Int64 totals[kScanTotals];
  Box others[kSelectionBlock];
  /// A bit for each candidate that lives: those of the table, and then the chunk's.
  alignas(16) unsigned alive[(kMostTabledBoxes + kSelectionBlock) / 32];
};

}  // namespace steppe

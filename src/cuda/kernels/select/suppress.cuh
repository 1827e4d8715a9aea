// Non-maximum suppression. In phase 1 a block takes one class of one image, a chunk of candidates at a time, and each
// thread learns which earlier boxes overlap its own. Phase 2 joins the lists, if there are several.
//
// One block takes long over those tests. So with few classes, phase 0 has the whole chip make a table of them for the
// best candidates. The rest are tested against the boxes kept so far, which needs no memory for pairs.
//
// Most of this code runs once, from a cold instruction cache, so its loops are unrolled sparingly.
#pragma once

#include "box_math.h"
#include "compact.cuh"

namespace steppe {

/// `Extents` gives the images, classes, boxes and limit, and the candidates in the table: whole chunks.
template <class Arguments, class Extents, class Order, class Eligible, class Boxes, class Overlap, class Result>
class Suppress {
 public:
  STEPPE_DEVICE explicit Suppress(const Arguments& args) : args_(args) {
    begin_kernel(args.control);
    const auto [images, classes, length, limit, tabled] = measure<Extents, 5>(args).values;
    rows_ = images * classes, classes_ = classes, length_ = length, limit_ = limit, tabled_ = tabled;
    evaluate<Overlap>(args, 0, 0, 0, overlap_);
  }

  STEPPE_DEVICE void run() const {
    if (args_.control.phase == 0) fill_table();
    for (Index row = blockIdx.x; args_.control.phase > 0 && row < rows_; row += gridDim.x) {
      if (args_.control.phase == 1) keep(row);
      if (args_.control.phase == 2 && rows_ > 1) list(row);
    }
    if (rows_ == 0 && threadIdx.x == 0) publish_count(args_, 0);
    end_kernel(args_.control);
  }

 private:
  using Index = typename Arguments::Index;
  using Box = math::Box;
  static constexpr int kChunk = kSelectionBlock;
  static constexpr int kWords = kChunk / 32;

  struct Candidate {
    Box box;
    int place;
    bool stands;
  };

  using Shared = SuppressShared<Box>;
  static_assert(sizeof(Box) == kBoxBytes);

  static STEPPE_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  STEPPE_DEVICE SuppressScratch<Int64> layout() const { return {rows_, limit_}; }
  template <class T>
  STEPPE_DEVICE T* scratch_at(Int64 offset) const {
    return reinterpret_cast<T*>(args_.problem.scratch + offset);
  }
  STEPPE_DEVICE Box* kept_boxes(Index row) const { return scratch_at<Box>(0) + row * limit_; }
  STEPPE_DEVICE int* kept_places(Index row) const { return scratch_at<int>(layout().places()) + row * limit_; }
  STEPPE_DEVICE int* counts() const { return scratch_at<int>(layout().counts()); }
  /// Which of 32 candidates overlap candidate `own`.
  STEPPE_DEVICE unsigned& table(Index row, int word, int own) const {
    return scratch_at<unsigned>(layout().table())[(row * (tabled_ / 32) + word) * tabled_ + own];
  }

  STEPPE_DEVICE Candidate candidate(Index row, Index rank) const {
    long long place[1];
    bool is_eligible[1];
    float corners[4];
    evaluate<Order>(args_, 0, row, min(rank, length_ - 1), place);
    evaluate<Eligible>(args_, 0, row, place[0], is_eligible);
    evaluate<Boxes>(args_, row / classes_, place[0], 0, corners);
    return {{{corners[0], corners[1]}, {corners[2], corners[3]}},
            static_cast<int>(place[0]),
            is_eligible[0] && rank < length_};
  }

  /// Few pairs meet at all, and only those take the whole test.
  STEPPE_DEVICE unsigned overlaps(const Box& box, const Box* others, int count = 32) const {
    unsigned meeting = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const Box other = others[i];
      const bool meets = (box.low[0] < other.high[0]) & (other.low[0] < box.high[0]) & (box.low[1] < other.high[1]) &
                         (other.low[1] < box.high[1]);
      if (meets) meeting |= 1U << i;
    }
    unsigned bits = 0;
    for (; meeting != 0; meeting &= meeting - 1) {
      const int i = __ffs(meeting) - 1;
      if (math::overlap_exceeds(box, others[i], overlap_[0])) bits |= 1U << i;
    }
    return bits;
  }

  /// A warp takes 32 candidates against 32 others. The table is a triangle, whose lines are taken in pairs of one short
  /// and one long.
  STEPPE_DEVICE void fill_table() const {
    const int words = (min(tabled_, length_) + 31) / 32;
    const int in_row = (words + 1) / 2 * (words + 1);
    const int lane = threadIdx.x % 32;
    Box* others = shared().others + (threadIdx.x - lane);
    for (int task = threadIdx.x / 32 * gridDim.x + blockIdx.x; task < rows_ * in_row; task += gridDim.x * kWords) {
      const Index row = divide_natural(task, in_row);
      const int pair = divide_natural(static_cast<int>(task - row * in_row), words + 1);
      const int step = task - row * in_row - pair * (words + 1);
      const int line = step <= pair ? pair : words - 1 - pair;
      const int word = step <= pair ? step : step - pair - 1;
      if (step > pair && line == pair) continue;
      const Candidate mine = candidate(row, 32 * line + lane);
      const Box other = candidate(row, 32 * word + lane).box;
      __syncwarp();
      others[lane] = other;
      __syncwarp();
      if (mine.stands) table(row, word, 32 * line + lane) = overlaps(mine.box, others);
    }
  }

  STEPPE_DEVICE void keep(Index row) const {
    Index count = 0;
    for (Index first = 0; first < length_ && count < limit_; first += kChunk) {
      const Candidate own = candidate(row, first + threadIdx.x);
      const int first_word = min(first, tabled_) / 32;
      unsigned rivals[kWords];
      const bool stands =
          first < tabled_ ? look_up_rivals(row, first, rivals) && own.stands : test_rivals(row, own, count, rivals);
      const bool is_last = __syncthreads_or(!own.stands);
      const bool lives = settle(stands, rivals, shared().alive + first_word);
      int total = 0;
      const Index next = count + sum_before<int>(lives, total);
      if (lives && next < limit_) {
        kept_boxes(row)[next] = own.box;
        rows_ == 1 ? put(0, next, own.place) : void(kept_places(row)[next] = own.place);
      }
      count = min(count + total, limit_);
      if (is_last) break;
    }
    if (threadIdx.x == 0) rows_ == 1 ? publish_count(args_, count) : void(counts()[row] = count);
  }

  /// Finds which of its chunk's candidates overlap this thread's, and returns whether no box of an earlier chunk beats
  /// it. The loads need not wait for the candidate, since what they give is unused if it is not eligible.
  STEPPE_DEVICE bool look_up_rivals(Index row, int first, unsigned (&rivals)[kWords]) const {
    const int own = first + threadIdx.x;
    const int words = own < length_ ? own / 32 + 1 : 0;
    unsigned beaten = 0;
#pragma unroll 16
    for (int word = 0; word < min(first / 32, words); ++word) beaten |= table(row, word, own) & shared().alive[word];
    const unsigned* const line = &table(row, first / 32, own);
#pragma unroll
    for (int word = 0; word < kWords; ++word) rivals[word] = first / 32 + word < words ? line[word * tabled_] : 0;
    return beaten == 0;
  }

  /// The same without the table, and it returns false for a candidate that is not eligible.
  STEPPE_DEVICE bool test_rivals(Index row, const Candidate& own, Index count, unsigned (&rivals)[kWords]) const {
    const bool stands = overlaps_kept(own, kept_boxes(row), count) == 0 && own.stands;
    __syncthreads();
    shared().others[threadIdx.x] = own.box;
    __syncthreads();
#pragma unroll
    for (int word = 0; word < kWords; ++word) rivals[word] = 0;
      // Shifting keeps the words in registers, though the loop is not unrolled.
#pragma unroll 1
    for (int word = stands ? static_cast<int>(threadIdx.x / 32) : -1; word >= 0; --word) {
#pragma unroll
      for (int i = kWords - 1; i > 0; --i) rivals[i] = rivals[i - 1];
      rivals[0] = overlaps(own.box, shared().others + 32 * word);
    }
    return stands;
  }

  STEPPE_DEVICE unsigned overlaps_kept(const Candidate& own, const Box* kept, Index count) const {
    unsigned any = 0;
    for (Index first = 0; first < count; first += kChunk) {
      const int size = min(count - first, static_cast<Index>(kChunk));
      __syncthreads();
      if (threadIdx.x < size) shared().others[threadIdx.x] = kept[first + threadIdx.x];
      __syncthreads();
      for (int i = 0; own.stands && any == 0 && i < size; i += 32)
        any = overlaps(own.box, shared().others + i, min(size - i, 32));
    }
    return any;
  }

  /// A candidate lives unless a living rival comes before it. Each round settles at least one more, and most need few.
  static STEPPE_DEVICE bool settle(bool stands, unsigned (&rivals)[kWords], unsigned* alive) {
    const int warp = threadIdx.x / 32;
#pragma unroll
    for (int word = 0; word < kWords; ++word) rivals[word] &= word == warp ? (1U << threadIdx.x % 32) - 1 : ~0U;
    bool lives = stands;
    for (bool has_changed = true; has_changed;) {
      const unsigned ballot = __ballot_sync(~0U, lives);
      if (threadIdx.x % 32 == 0) alive[warp] = ballot;
      __syncthreads();
      unsigned beaten = 0;
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        if (word % 8 == 0 && (word > warp || !stands)) break;
        beaten |= rivals[word] & alive[word];
      }
      has_changed = __syncthreads_or(lives != (stands && beaten == 0));
      lives = stands && beaten == 0;
    }
    return lives;
  }

  STEPPE_DEVICE void put(Index row, Index position, int place) const {
    long long values[][1] = {{row / classes_}, {row % classes_}, {place}};
#pragma unroll
    for (int column = 0; column < 3; ++column) evaluate<Result>(args_, 0, position, column, values[column]);
  }

  STEPPE_DEVICE void list(Index row) const {
    const Index before = sum_of_first(counts(), row);
    const Index count = counts()[row];
    for (Index i = threadIdx.x; i < count; i += kSelectionBlock) put(row, before + i, kept_places(row)[i]);
    if (threadIdx.x == 0 && row == rows_ - 1) publish_count(args_, before + count);
  }

  const Arguments& args_;
  Index rows_;
  Index classes_;
  Index length_;
  Index limit_;
  Index tabled_;
  float overlap_[1];
};

}  // namespace steppe

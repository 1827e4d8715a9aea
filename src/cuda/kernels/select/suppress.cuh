// Non-maximum suppression. In phase 1 a block takes one class of one image, a chunk of candidates at a time, and each
// thread learns which earlier boxes overlap its own. Phase 2 joins the classes' lists.
//
// One block takes long over those tests. So with few classes, phase 0 has the whole chip make a table of them for the
// best candidates. The rest are tested against the boxes kept so far, which needs no memory for pairs.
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
    for (Index row = blockIdx.x; args_.control.phase > 0 && row < rows_; row += gridDim.x)
      args_.control.phase == 1 ? keep(row) : list(row);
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

  STEPPE_DEVICE unsigned overlaps(const Box& box, const Box* others, int count = 32) const {
    unsigned bits = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i)
      bits |= static_cast<unsigned>(math::overlap_exceeds(box, others[i], overlap_[0])) << i;
    return bits;
  }

  /// A warp takes 32 candidates against 32 others.
  STEPPE_DEVICE void fill_table() const {
    const int words = (min(tabled_, length_) + 31) / 32;
    const int lane = threadIdx.x % 32;
    Box* others = shared().others + (threadIdx.x - lane);
    for (int task = threadIdx.x / 32 * gridDim.x + blockIdx.x; task < rows_ * words * words;
         task += gridDim.x * kWords) {
      const Index row = task / (words * words);
      const int word = task % words;
      const int own = task / words % words * 32 + lane;
      if (word > own / 32) continue;
      const Candidate mine = candidate(row, own);
      __syncwarp();
      others[lane] = candidate(row, 32 * word + lane).box;
      __syncwarp();
      if (mine.stands) table(row, word, own) = overlaps(mine.box, others);
    }
  }

  STEPPE_DEVICE void keep(Index row) const {
    const int warp = threadIdx.x / 32;
    Index count = 0;
    for (Index first = 0; first < length_ && count < limit_; first += kChunk) {
      const Candidate own = candidate(row, first + threadIdx.x);
      const bool is_last = __syncthreads_or(!own.stands);
      const bool is_tabled = first < tabled_;
      const int first_word = min(first, tabled_) / 32;
      unsigned beaten = is_tabled ? 0 : overlaps_kept(own, kept_boxes(row), count);
#pragma unroll 16
      for (int word = 0; is_tabled && own.stands && word < first_word; ++word)
        beaten |= table(row, word, first + threadIdx.x) & shared().alive[word];
      const bool stands = own.stands && beaten == 0;

      __syncthreads();
      shared().others[threadIdx.x] = own.box;
      __syncthreads();
      unsigned rivals[kWords];
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        rivals[word] = !stands || word > warp ? 0
                       : is_tabled            ? table(row, first_word + word, first + threadIdx.x)
                                              : overlaps(own.box, shared().others + 32 * word);
      }
      const bool lives = settle(stands, rivals, shared().alive + first_word);
      int total = 0;
      const Index next = count + sum_before<int>(lives, total);
      if (lives && next < limit_) kept_boxes(row)[next] = own.box, kept_places(row)[next] = own.place;
      count = min(count + total, limit_);
      if (is_last) break;
    }
    if (threadIdx.x == 0) counts()[row] = count;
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
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      rivals[word] &= word == threadIdx.x / 32 ? (1U << threadIdx.x % 32) - 1 : ~0U;
    bool lives = stands;
    for (bool has_changed = true; has_changed;) {
      const unsigned ballot = __ballot_sync(~0U, lives);
      if (threadIdx.x % 32 == 0) alive[threadIdx.x / 32] = ballot;
      __syncthreads();
      unsigned beaten = 0;
#pragma unroll
      for (int word = 0; word < kWords; ++word) beaten |= rivals[word] & alive[word];
      has_changed = __syncthreads_or(lives != (stands && beaten == 0));
      lives = stands && beaten == 0;
    }
    return lives;
  }

  STEPPE_DEVICE void list(Index row) const {
    const Index before = sum_of_first(counts(), row);
    const Index count = counts()[row];
    for (Index i = threadIdx.x; i < 3 * count; i += kSelectionBlock) {
      long long value[] = {i % 3 == 0 ? row / classes_ : i % 3 == 1 ? row % classes_ : kept_places(row)[i / 3]};
      evaluate<Result>(args_, 0, before + i / 3, i % 3, value);
    }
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

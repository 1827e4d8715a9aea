// RoiAlign: a thread takes `kLanes` channels of one bin.
#pragma once

#include "box_math.h"
#include "element.cuh"

namespace steppe {

/// Calls `visit` with each line of pixels that the samples touch, and their total weight on it. An average is linear,
/// so where samples lie close it can read each pixel once rather than four times.
template <class Visit>
STEPPE_DEVICE void for_each_line(const math::BinSamples& samples, Visit visit) {
  int line = -1;
  float weights[2] = {};
  // The step after the last sample, and a gap between samples, pass on what is pending.
  for (int sample = 0; sample < samples.count || line >= 0;) {
    const math::Neighbours next = sample < samples.count ? samples.at(sample) : math::Neighbours{{-2}, {1}};
    if (next.weights[0] + next.weights[1] == 0 || line < 0 || next.places[0] == line) {
      if (next.weights[0] + next.weights[1] != 0) line = next.places[0];
      weights[0] += next.weights[0], weights[1] += next.weights[1];
      ++sample;
      continue;
    }
    visit(line, weights[0]);
    line = weights[1] != 0 ? line + 1 : -1;
    weights[0] = weights[1], weights[1] = 0;
  }
}

/// The weights of a bin's columns, if there are few enough to keep in registers.
struct Footprint {
  static constexpr int kMost = 8;
  int first = 0;
  int count = 0;
  bool fits = true;
  float weights[kMost] = {};

  STEPPE_DEVICE void add(const math::BinSamples& samples) {
    for_each_line(samples, [&](int x, float weight) {
      if (count == 0) first = x;
      count = x - first + 1;
      fits = fits && count <= kMost;
#pragma unroll
      for (int i = 0; i < kMost; ++i) weights[i] += i == x - first ? weight : 0.F;
    });
  }
};

/// One bin of one region, for the thread's channels.
template <int kLanes, int kSamples, bool kTakesMax>
class Bin {
 public:
  STEPPE_DEVICE Bin(const math::BinSamples& down, const math::BinSamples& across) : down_(down), across_(across) {
#pragma unroll
    for (int x = 0; kIsFew && x < kSamples; ++x) pairs_[x] = across.at(x);
    if (kHasFootprint) columns_.add(across);
  }

  /// `totals` start as zeros.
  template <class Features, class Arguments, class Index>
  STEPPE_DEVICE void pool(const Arguments& args, Index image, Index vector, float (&totals)[kLanes]) const {
    const int samples = down_.count * across_.count;
#pragma unroll
    for (int lane = 0; kTakesMax && lane < kLanes; ++lane)
      totals[lane] = samples > 0 ? __uint_as_float(0xff800000) : 0.F;
    const auto add_pixel = [&](int y, int x, float weight) {
      float pixel[kLanes] = {};
      evaluate<Features>(args, image, static_cast<Index>(y) * across_.extent + x, vector, pixel);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        totals[lane] = kTakesMax ? fmaxf(totals[lane], weight * pixel[lane]) : totals[lane] + weight * pixel[lane];
    };
    if (kHasFootprint && columns_.fits) {
      for_each_pixel(add_pixel);
    } else {
      for_each_neighbour(add_pixel);
    }
    const float share = kTakesMax ? 1.F : 1.F / max(samples, 1);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) totals[lane] *= share;
  }

 private:
  static constexpr bool kHasFootprint = !kTakesMax && kSamples == 0;
  /// The columns of a few samples are found beforehand, so that no branch comes between the loads of a line.
  static constexpr bool kIsFew = kSamples == 1 || kSamples == 2;

  template <class Visit>
  STEPPE_DEVICE void for_each_pixel(Visit visit) const {
    for_each_line(down_, [&](int y, float weight) {
#pragma unroll
      for (int i = 0; i < Footprint::kMost; ++i) {
        // A branch for each would keep their loads from overlapping.
        if (i / 4 * 4 >= columns_.count) break;
        visit(y, columns_.first + min(i, columns_.count - 1), weight * columns_.weights[i]);
      }
    });
  }

  template <class Visit>
  STEPPE_DEVICE void for_each_neighbour(Visit visit) const {
#pragma unroll 1
    for (int y = 0; y < down_.count; ++y) {
      const math::Neighbours rows = down_.at(y);
#pragma unroll 2
      for (int x = 0; x < (kIsFew ? kSamples : across_.count); ++x) {
        const math::Neighbours pair = kIsFew ? pairs_[x % 2] : across_.at(x);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          visit(rows.places[i / 2], pair.places[i % 2], rows.weights[i / 2] * pair.weights[i % 2]);
      }
    }
  }

  math::BinSamples down_;
  math::BinSamples across_;
  math::Neighbours pairs_[2] = {};
  Footprint columns_;
};

/// `Extents` gives the regions, the vectors in a pixel, and the height and width of each of `Levels`.
template <int kLanes, int kDown, int kAcross, int kSamples, bool kTakesMax, class Arguments, class Extents, class Boxes,
          class Images, class Result, class... Levels>
STEPPE_DEVICE void align_regions(const Arguments& args) {
  using Index = typename Arguments::Index;
  constexpr int kLevels = sizeof...(Levels);
  begin_kernel(args.control);
  const auto extents = measure<Extents, 2 + 2 * kLevels>(args);
  const Index vectors = extents.values[1];
  for_each_item<Index>(
      args.control, extents.values[0] * kDown * kAcross * vectors, true, [&](Index item, Begin /*begin*/) {
        const Index number = divide_natural(item, vectors);
        const Index vector = item - number * vectors;
        float box[4];
        long long given[1];
        evaluate<Boxes>(args, 0, number / (kDown * kAcross), 0, box);
        evaluate<Images>(args, 0, 0, number / (kDown * kAcross), given);
        const auto picture = static_cast<Index>(given[0]);
        const int level = picture < 0 ? -1 : picture % kLevels;
        int height = extents.values[2];
        int width = extents.values[3];
#pragma unroll
        for (int i = 1; i < kLevels; ++i) {
          if (level == i) height = extents.values[2 + 2 * i], width = extents.values[3 + 2 * i];
        }
        const Bin<kLanes, kSamples, kTakesMax> bin(
            math::BinSamples::of(box[1], box[3], number / kAcross % kDown, kDown, kSamples, height),
            math::BinSamples::of(box[0], box[2], number % kAcross, kAcross, kSamples, width));
        float totals[kLanes] = {};
        int next = 0;
        ((level == next++ ? bin.template pool<Levels>(args, picture / kLevels, vector, totals) : void()), ...);
        evaluate<Result>(args, 0, number, vector, totals);
      });
}

}  // namespace steppe

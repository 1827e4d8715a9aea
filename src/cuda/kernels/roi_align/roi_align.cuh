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

  STEPPE_DEVICE explicit Footprint(const math::BinSamples& samples) {
    for_each_line(samples, [&](int x, float weight) {
      if (count == 0) first = x;
      count = x - first + 1;
      fits = fits && count <= kMost;
#pragma unroll
      for (int i = 0; i < kMost; ++i) weights[i] += i == x - first ? weight : 0.F;
    });
  }
};

/// `Extents` gives the regions, the vectors in a pixel, and the height and width of the features.
template <int kLanes, int kDown, int kAcross, int kSamples, bool kTakesMax, class Arguments, class Extents,
          class Features, class Boxes, class Images, class Result>
STEPPE_DEVICE void align_regions(const Arguments& args) {
  using Index = typename Arguments::Index;
  begin_kernel(args.control);
  const auto extents = measure<Extents, 4>(args);
  const Index vectors = extents.values[1];
  const int width = extents.values[3];
  for_each_item<Index>(
      args.control, extents.values[0] * kDown * kAcross * vectors, true, [&](Index item, Begin /*begin*/) {
        const Index bin = divide_natural(item, vectors);
        const Index vector = item - bin * vectors;
        float box[4];
        long long image[1];
        evaluate<Boxes>(args, 0, bin / (kDown * kAcross), 0, box);
        evaluate<Images>(args, 0, 0, bin / (kDown * kAcross), image);
        const auto down =
            math::BinSamples::of(box[1], box[3], bin / kAcross % kDown, kDown, kSamples, extents.values[2]);
        const auto across = math::BinSamples::of(box[0], box[2], bin % kAcross, kAcross, kSamples, width);
        const int samples = down.count * across.count;
        float totals[kLanes];
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane)
          totals[lane] = kTakesMax && samples > 0 ? __uint_as_float(0xff800000) : 0.F;
        const auto add_pixel = [&](int y, int x, float weight) {
          float pixel[kLanes] = {};
          evaluate<Features>(args, image[0], static_cast<Index>(y) * width + x, vector, pixel);
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane)
            totals[lane] = kTakesMax ? fmaxf(totals[lane], weight * pixel[lane]) : totals[lane] + weight * pixel[lane];
        };
        const Footprint columns(across);
        if (!kTakesMax && kSamples == 0 && columns.fits) {
          for_each_line(down, [&](int y, float weight) {
#pragma unroll
            for (int i = 0; i < Footprint::kMost; ++i) {
              // A branch for each would keep their loads from overlapping.
              if (i / 4 * 4 >= columns.count) break;
              add_pixel(y, columns.first + min(i, columns.count - 1), weight * columns.weights[i]);
            }
          });
        } else {
          for (int y = 0; y < down.count; ++y) {
            const math::Neighbours rows = down.at(y);
#pragma unroll 2
            for (int x = 0; x < across.count; ++x) {
              const math::Neighbours pair = across.at(x);
#pragma unroll
              for (int i = 0; i < 4; ++i)
                add_pixel(rows.places[i / 2], pair.places[i % 2], rows.weights[i / 2] * pair.weights[i % 2]);
            }
          }
        }
        const float share = kTakesMax ? 1.F : 1.F / max(samples, 1);
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) totals[lane] *= share;
        evaluate<Result>(args, 0, bin, vector, totals);
      });
}

}  // namespace steppe

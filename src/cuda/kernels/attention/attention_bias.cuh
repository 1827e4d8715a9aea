// The biases of one thread's scores in a tile. `prim::Attention` says how they are stored.
#pragma once

#include "attention_problem.cuh"
#include "prelude.cuh"

namespace steppe {

/// A key past the last has that one's.
template <class Traits>
STEPPE_DEVICE float bias_at(const typename Traits::Arguments& args, int batch, int query, int key) {
  const unsigned own = min(key, args.problem.keys - 1);
  const int position = own / kBiasGroup * kBiasGroup + own % 8 / 2 * kBiasLanes + own % kBiasGroup / 8 * 2 + own % 2;
  float bias[1];
  evaluate<typename Traits::BiasElements>(args, batch, query, position, bias);
  return bias[0];
}

/// `Layout` is the softmax's. `query` is the thread's first row, and `key` the tile's first key.
template <class Traits, int kRows, int kTileN, class Layout>
class AttentionBias {
  using Arguments = typename Traits::Arguments;
  using Vectors = typename Traits::BiasVectors;

 public:
  STEPPE_DEVICE void prefetch(const Arguments& args, int batch, int query, int key) {
    if constexpr (kLoadsVectors) {
#pragma unroll
      for (int n = 0; n < kRows * kGroups; ++n)
        cells_[n] = Vectors::fetch(args, batch, row(args, query, n / kGroups), vector(args, key, n % kGroups));
    }
  }

  /// Visits the thread's row `i` and column `j`, with its bias.
  template <class Visit>
  STEPPE_DEVICE void for_each(const Arguments& args, int batch, int query, int key, Visit visit) const {
    if constexpr (kLoadsVectors) {
#pragma unroll
      for (int n = 0; n < kRows * kGroups; ++n) {
        const int position = vector(args, key, n % kGroups);
        float biases[kBiasLanes];
        Vectors::finish(args, batch, row(args, query, n / kGroups), position,
                        Vectors::fetch_columns(args, batch, position), cells_[n], biases);
#pragma unroll
        for (int lane = 0; lane < kBiasLanes; ++lane) visit(n / kGroups, n % kGroups * kBiasLanes + lane, biases[lane]);
      }
    } else {
#pragma unroll
      for (int n = 0; n < kRows * kTileN / Layout::kLanesPerRow; ++n) {
        const int own = key + Layout::own_key() + Layout::key_offset(n / kRows);
        visit(n % kRows, n / kRows, bias_at<Traits>(args, batch, row(args, query, n % kRows), own));
      }
    }
  }

 private:
  static constexpr bool kLoadsVectors = Traits::kHasBias && Layout::kLanesPerRow == 4 && kTileN % kBiasGroup == 0;
  static constexpr int kGroups = kTileN / kBiasGroup;

  static STEPPE_DEVICE int row(const Arguments& args, int query, int i) {
    return min(query + Layout::kRowStep * i, args.problem.queries - 1);
  }
  static STEPPE_DEVICE int vector(const Arguments& args, unsigned key, int group) {
    const int last_group = static_cast<unsigned>(args.problem.keys - 1) / kBiasGroup;
    return min(static_cast<int>(key / kBiasGroup) + group, last_group) * 4 + threadIdx.x % 4;
  }

  typename Vectors::Cell cells_[kLoadsVectors ? kRows * kGroups : 1];
};

}  // namespace steppe

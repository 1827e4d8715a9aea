#include "cpu/moments.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/team.h"

namespace steppe::cpu {

void run_moments(const prim::Moments& moments, const float* x, std::int64_t outer, std::int64_t length,
                 std::int64_t channels, float* result, int threads) {
  // A job takes whole groups, and about a cache line of each row.
  constexpr std::int64_t kLine = 16;
  const std::int64_t group = channels / moments.groups;
  const std::int64_t strip = (kLine + group - 1) / group * group;
  const std::int64_t strips = (channels + strip - 1) / strip;
  for_each_on_team(outer * strips, threads, [&](std::int64_t job) {
    const std::int64_t first = job % strips * strip;
    const std::int64_t width = std::min(strip, channels - first);
    const auto group_means = [&](auto term) {
      std::vector<double> sums(width);
      const float* row = x + job / strips * length * channels + first;
      for (std::int64_t i = 0; i < length; ++i, row += channels) {
#pragma omp simd
        for (std::int64_t c = 0; c < width; ++c) sums[c] += term(row[c], c);
      }
      for (auto own = sums.begin(); own != sums.end(); own += group)
        std::fill_n(own, group, std::accumulate(own, own + group, 0.0) / static_cast<double>(length * group));
      return sums;
    };
    const std::vector<double> means = group_means([](double value, std::int64_t) { return value; });
    const std::vector<double> variances =
        group_means([&](double value, std::int64_t c) { return (value - means[c]) * (value - means[c]); });
    float* out = result + job / strips * 2 * channels + first;
    for (std::int64_t c = 0; c < width; ++c) {
      out[c] = static_cast<float>(means[c]);
      out[channels + c] = static_cast<float>(1 / std::sqrt(variances[c] + moments.epsilon));
    }
  });
}

}  // namespace steppe::cpu

#pragma once

#include <cstdint>

#include "steppe/error.h"

namespace steppe {

/// The seed of the random operators in the sessions that are made from now on. Without one, each session takes its
/// own from the system. A node's `seed` attribute comes before either.
STEPPE_API void set_random_seed(std::int64_t seed);

}  // namespace steppe

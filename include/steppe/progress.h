#pragma once

#include "steppe/error.h"

namespace steppe {

/// Whether compiling and profiling keep a line of progress on standard error, when that is a terminal. It is off
/// until asked for, and holds for the whole process.
STEPPE_API void show_progress(bool shown);

}  // namespace steppe

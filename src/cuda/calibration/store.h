// The file of calibrations in a kernel cache's folder. It has an entry for each kind of card.
#pragma once

#include <filesystem>

#include "cuda/calibration/calibration.h"
#include "steppe/device.h"

namespace steppe::cuda {

/// In that cache, or in the default one. Empty if there is none.
std::filesystem::path calibration_file(const std::filesystem::path& cache_dir);

/// Replaces the card's weights for the tiles that `calibration` has, atomically. All else that is sound stays.
void store_calibration(const std::filesystem::path& file, const GpuInfo& gpu, const Calibration& calibration);

}  // namespace steppe::cuda

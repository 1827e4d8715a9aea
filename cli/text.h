// Figures and tables for the terminal.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "steppe/device.h"
#include "steppe/explain.h"
#include "steppe/session.h"
#include "steppe/text.h"

namespace steppe::cli {

using Row = std::vector<std::string>;

constexpr const char* kNoTf32Advice =
    "This GPU has no tf32, so a float32 model leaves its tensor cores idle. Try --precision auto.";

/// Prints rows in aligned columns. The cells are printed as they are: pass a user's text through `printable`.
void print_table(const std::vector<Row>& rows, const char* indent = "");

/// "97.5 MiB".
std::string format_bytes(std::int64_t bytes);
/// "ids=1x128 mask=1x128", as `--shape` takes them.
std::string format_shapes(const std::map<std::string, std::vector<std::int64_t>>& shapes);
/// "cuda:0 (NVIDIA H100) in tf32, because it was asked for".
std::string describe_device(const Session& session);
/// "NVIDIA H100, sm_90, 132 multiprocessors, 79.1 GiB".
std::string describe_gpu(const GpuInfo& gpu);
/// `Conv "stem"`.
std::string describe_node(const ExplainedNode& node);
/// Its version and its file.
std::string describe_nvrtc();

}  // namespace steppe::cli

#pragma once

#include <cstdint>

#include "api.h"
#include "steppe/session.h"

namespace steppe::triton {

struct Options {
  SessionOptions session;
  /// Whether to free the session's idle memory after each batch.
  bool releases_memory = false;
  std::int64_t default_max_batch_size = 4;
};

/// Reads the backend's part of the server's command line, and then the model's configuration, which overrides it.
/// Fails on a wrong value, and logs each parameter that has no effect.
Options read_options(const Json& backend_config, const Json& model_config);

}  // namespace steppe::triton

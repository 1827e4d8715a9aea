#pragma once

#include "api.h"
#include "steppe/session.h"

namespace steppe::ort {

/// The provider's options among a session's. Fails on a wrong one, and if they ask for no device and no GPU is usable.
SessionOptions read_options(const OrtSessionOptions* session_options);

}  // namespace steppe::ort

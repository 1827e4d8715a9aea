// What a profile says of the session and of each call, besides the times.
#pragma once

#include <string>
#include <vector>

#include "steppe/profile.h"
#include "steppe/session.h"

namespace steppe {

/// A profile with the model's path and the environment, and no runs yet.
Profile blank_profile(const Model& model, const Session& session, const SessionOptions& options);

/// For `ProfileRun::shapes`: in the model's order, whichever the caller's is.
std::string describe_input_shapes(const ModelInfo& info, const std::vector<NamedTensor>& inputs);

inline constexpr const char* kNoGraphNote = "The kernels were launched one by one, not as a CUDA graph.";

}  // namespace steppe

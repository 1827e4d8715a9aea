#include "profile/summary/anonymize.h"

#include "profile/summary/operators.h"

namespace steppe {
namespace profiling {
namespace {

/// A function, a custom operator or a subgraph that a provider compiled has a type that its author named.
void replace_operator(std::string& op_type) {
  if (!op_type.empty() && !is_public_operator(op_type)) op_type = "Custom";
}

}  // namespace

void Anonymizer::replace_name(std::string& name) {
  if (!name.empty()) name = "#" + std::to_string(numbers_.try_emplace(name, numbers_.size() + 1).first->second);
}

Profile Anonymizer::anonymize(Profile profile) {
  profile.model.clear();
  profile.file.clear();
  profile.inputs.clear();
  std::erase_if(profile.environment, [](const auto& entry) {
    return !is_one_of(entry.first, "version device gpu tf32 precision driver nvrtc cpu threads system");
  });
  for (ProfileKernel& kernel : profile.kernels) {
    if (profile.engine == Engine::kOnnxRuntime) replace_operator(kernel.kind);
    if (!kernel.nodes.empty()) kernel.name.clear();
    replace_name(kernel.name);
    for (ProfileNode& node : kernel.nodes) {
      replace_name(node.name);
      replace_operator(node.op_type);
    }
  }
  return profile;
}

}  // namespace profiling

Profile anonymize(const Profile& profile) { return profiling::Anonymizer().anonymize(profile); }

}  // namespace steppe

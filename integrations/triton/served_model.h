#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "api.h"
#include "config.h"
#include "options.h"
#include "steppe/session.h"

namespace steppe::triton {

/// One version of a model in Triton's repository.
class ServedModel {
 public:
  /// Opens the ONNX file, and completes the configuration if the server allows that.
  explicit ServedModel(api::Model* handle);

  const Options& options() const { return options_; }
  const Batching& batching() const { return batching_; }

  /// The instances on one device share a session, and so its weights.
  std::shared_ptr<const Session> session_on(Device device);

 private:
  ServedModel(api::Model* handle, Json config);

  const Model model_;
  const Options options_;
  Batching batching_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const Session>> sessions_;
};

}  // namespace steppe::triton

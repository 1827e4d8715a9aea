#include "served_model.h"

#include <filesystem>

#include "base/fail.h"
#include "completion.h"

namespace steppe::triton {
namespace {

using OwnedMessage = std::unique_ptr<api::Message, api::Error* (*)(api::Message*)>;

Json config_of(api::Model* model) {
  api::Message* message = nullptr;
  check(TRITONBACKEND_ModelConfig(model, api::kConfigVersion, &message));
  return to_json(OwnedMessage(message, api::TRITONSERVER_MessageDelete).get());
}

void set_config(api::Model* model, const Json& config) {
  const std::string text = config.dump();
  api::Message* message = nullptr;
  check(TRITONSERVER_MessageNewFromSerializedJson(&message, text.data(), text.size()));
  check(TRITONBACKEND_ModelSetConfig(model, api::kConfigVersion,
                                     OwnedMessage(message, api::TRITONSERVER_MessageDelete).get()));
}

Json backend_config_of(api::Model* model) {
  return to_json(get(api::TRITONBACKEND_BackendConfig, get(api::TRITONBACKEND_ModelBackend, model)));
}

std::filesystem::path file_of(api::Model* model, const Json& config) {
  if (!config.at("cc_model_filenames").empty()) {
    fail(ErrorKind::kUnsupported,
         "the backend takes no cc_model_filenames. Name one ONNX file with default_model_filename");
  }
  int artifact_type = 0;
  const char* folder = nullptr;
  check(TRITONBACKEND_ModelRepository(model, &artifact_type, &folder));
  const std::string name = config.at("default_model_filename");
  const auto path = std::filesystem::path(folder) / std::to_string(get(api::TRITONBACKEND_ModelVersion, model)) /
                    (name.empty() ? "model.onnx" : name);
  // A model with external data may be a folder of that name.
  return std::filesystem::is_directory(path) ? path / "model.onnx" : path;
}

}  // namespace

ServedModel::ServedModel(api::Model* handle) : ServedModel(handle, config_of(handle)) {}

ServedModel::ServedModel(api::Model* handle, Json config)
    : model_(Model::open(file_of(handle, config))), options_(read_options(backend_config_of(handle), config)) {
  if (get(api::TRITONBACKEND_ModelAutoCompleteConfig, handle)) {
    complete_config(config, model_.info(), options_.default_max_batch_size);
    set_config(handle, config);
    config = config_of(handle);
  }
  batching_ = read_batching(config, model_.info());
}

std::shared_ptr<const Session> ServedModel::session_on(Device device) {
  const std::lock_guard lock(mutex_);
  std::weak_ptr<const Session>& known = sessions_[name_of(device)];
  std::shared_ptr<const Session> session = known.lock();
  if (!session) {
    SessionOptions options = options_.session;
    options.device = device;
    known = session = std::make_shared<const Session>(model_, options);
  }
  return session;
}

}  // namespace steppe::triton

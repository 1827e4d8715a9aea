#include "api.h"

#include <algorithm>
#include <array>
#include <memory>

#include "base/fail.h"

namespace steppe::triton {
namespace {

struct TypeNames {
  DType dtype;
  api::DataType type;
  const char* in_config;
};

constexpr std::array<TypeNames, 13> kTypes{{
    {DType::kBool, api::DataType::kBool, "TYPE_BOOL"},
    {DType::kInt8, api::DataType::kInt8, "TYPE_INT8"},
    {DType::kUint8, api::DataType::kUint8, "TYPE_UINT8"},
    {DType::kInt16, api::DataType::kInt16, "TYPE_INT16"},
    {DType::kUint16, api::DataType::kUint16, "TYPE_UINT16"},
    {DType::kInt32, api::DataType::kInt32, "TYPE_INT32"},
    {DType::kUint32, api::DataType::kUint32, "TYPE_UINT32"},
    {DType::kInt64, api::DataType::kInt64, "TYPE_INT64"},
    {DType::kUint64, api::DataType::kUint64, "TYPE_UINT64"},
    {DType::kFloat16, api::DataType::kFp16, "TYPE_FP16"},
    {DType::kBfloat16, api::DataType::kBf16, "TYPE_BF16"},
    {DType::kFloat32, api::DataType::kFp32, "TYPE_FP32"},
    {DType::kFloat64, api::DataType::kFp64, "TYPE_FP64"},
}};

const TypeNames& names_of(DType dtype) {
  const auto* found = std::ranges::find(kTypes, dtype, &TypeNames::dtype);
  expect(found != kTypes.end(), "Triton has every type");
  return *found;
}

api::ErrorCode code_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kNoSuchFile:
      return api::ErrorCode::kNotFound;
    case ErrorKind::kInvalidModel:
    case ErrorKind::kInvalidArgument:
    case ErrorKind::kRunFailed:
      return api::ErrorCode::kInvalidArgument;
    case ErrorKind::kUnsupported:
      return api::ErrorCode::kUnsupported;
    case ErrorKind::kOutOfMemory:
      return api::ErrorCode::kUnavailable;
    default:
      return api::ErrorCode::kInternal;
  }
}

}  // namespace

void check(api::Error* error) {
  if (error == nullptr) return;
  const std::unique_ptr<api::Error, void (*)(api::Error*)> owner(error, api::TRITONSERVER_ErrorDelete);
  const bool blames_caller = TRITONSERVER_ErrorCode(error) == api::ErrorCode::kInvalidArgument;
  throw Error(blames_caller ? ErrorKind::kInvalidArgument : ErrorKind::kInternal, TRITONSERVER_ErrorMessage(error));
}

void log_if_failed(api::Error* error) noexcept {
  if (error == nullptr) return;
  log(api::LogLevel::kWarning, TRITONSERVER_ErrorMessage(error));
  TRITONSERVER_ErrorDelete(error);
}

api::Error* to_triton(const std::exception& error) noexcept {
  const auto* own = dynamic_cast<const Error*>(&error);
  return TRITONSERVER_ErrorNew(code_of(own != nullptr ? own->kind() : ErrorKind::kInternal), error.what());
}

void log(api::LogLevel level, const std::string& message) noexcept {
  if (api::Error* error = TRITONSERVER_LogMessage(level, "steppe", 0, message.c_str())) TRITONSERVER_ErrorDelete(error);
}

Json to_json(api::Message* message) {
  const char* text = nullptr;
  std::size_t bytes = 0;
  check(TRITONSERVER_MessageSerializeToJson(message, &text, &bytes));
  return Json::parse(text, text + bytes);
}

api::DataType to_triton(DType dtype) { return names_of(dtype).type; }

DType to_dtype(api::DataType type) {
  const auto* found = std::ranges::find(kTypes, type, &TypeNames::type);
  if (found == kTypes.end()) fail(ErrorKind::kUnsupported, "Steppe has no tensors of strings");
  return found->dtype;
}

std::string config_name_of(DType dtype) { return names_of(dtype).in_config; }

}  // namespace steppe::triton

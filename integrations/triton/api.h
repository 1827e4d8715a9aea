// The part of Triton's C interface that the backend calls, and the way from its errors and types to Steppe's.
// The wheel that carries the server has no headers. The reference is tritonbackend.h in triton-inference-server/core.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <nlohmann/json.hpp>
#include <string>

#include "steppe/tensor.h"

namespace steppe::triton {

using Json = nlohmann::json;
using Shape = std::vector<std::int64_t>;

namespace api {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::uint32_t kConfigVersion = 1;
constexpr std::uint32_t kFinalResponse = 1;
constexpr std::uint32_t kReleaseAll = 1;

struct Backend;
struct Error;
struct Input;
struct Instance;
struct Message;
struct Model;
struct Output;
struct Request;
struct Response;
struct State;

enum class DataType {
  kInvalid,
  kBool,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFp16,
  kFp32,
  kFp64,
  kBytes,
  kBf16
};
enum class ErrorCode { kUnknown, kInternal, kNotFound, kInvalidArgument, kUnavailable, kUnsupported };
enum class InstanceKind { kAuto, kCpu, kGpu, kModel };
enum class LogLevel { kInfo, kWarning };
enum class MemoryType { kCpu, kPinned, kGpu };

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
Error* TRITONSERVER_ErrorNew(ErrorCode, const char* message);
void TRITONSERVER_ErrorDelete(Error*);
ErrorCode TRITONSERVER_ErrorCode(Error*);
const char* TRITONSERVER_ErrorMessage(Error*);
Error* TRITONSERVER_LogMessage(LogLevel, const char* file, int line, const char* message);
Error* TRITONSERVER_MessageNewFromSerializedJson(Message**, const char* text, std::size_t bytes);
Error* TRITONSERVER_MessageSerializeToJson(Message*, const char** text, std::size_t* bytes);
Error* TRITONSERVER_MessageDelete(Message*);

Error* TRITONBACKEND_ApiVersion(std::uint32_t* major, std::uint32_t* minor);
Error* TRITONBACKEND_BackendConfig(Backend*, Message** borrowed);

Error* TRITONBACKEND_ModelBackend(Model*, Backend**);
Error* TRITONBACKEND_ModelVersion(Model*, std::uint64_t*);
Error* TRITONBACKEND_ModelRepository(Model*, int* artifact_type, const char** folder);
Error* TRITONBACKEND_ModelConfig(Model*, std::uint32_t version, Message** owned);
Error* TRITONBACKEND_ModelAutoCompleteConfig(Model*, bool*);
Error* TRITONBACKEND_ModelSetConfig(Model*, std::uint32_t version, Message*);
Error* TRITONBACKEND_ModelState(Model*, void**);
Error* TRITONBACKEND_ModelSetState(Model*, void*);

Error* TRITONBACKEND_ModelInstanceModel(Instance*, Model**);
Error* TRITONBACKEND_ModelInstanceName(Instance*, const char**);
Error* TRITONBACKEND_ModelInstanceKind(Instance*, InstanceKind*);
Error* TRITONBACKEND_ModelInstanceDeviceId(Instance*, std::int32_t*);
Error* TRITONBACKEND_ModelInstanceState(Instance*, void**);
Error* TRITONBACKEND_ModelInstanceSetState(Instance*, void*);
Error* TRITONBACKEND_ModelInstanceReportStatistics(Instance*, Request*, bool success, std::uint64_t start,
                                                   std::uint64_t run_start, std::uint64_t run_end, std::uint64_t end);
Error* TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance*, std::uint64_t batch_size, std::uint64_t start,
                                                        std::uint64_t run_start, std::uint64_t run_end,
                                                        std::uint64_t end);

Error* TRITONBACKEND_RequestInputCount(Request*, std::uint32_t*);
Error* TRITONBACKEND_RequestInputByIndex(Request*, std::uint32_t index, Input**);
Error* TRITONBACKEND_RequestOutputCount(Request*, std::uint32_t*);
Error* TRITONBACKEND_RequestOutputName(Request*, std::uint32_t index, const char**);
Error* TRITONBACKEND_RequestOutputBufferProperties(Request*, const char* name, std::size_t* bytes, MemoryType*,
                                                   std::int64_t* gpu);
Error* TRITONBACKEND_RequestRelease(Request*, std::uint32_t flags);
Error* TRITONBACKEND_InputProperties(Input*, const char** name, DataType*, const std::int64_t** shape,
                                     std::uint32_t* rank, std::uint64_t* bytes, std::uint32_t* buffer_count);
Error* TRITONBACKEND_InputBuffer(Input*, std::uint32_t index, const void** data, std::uint64_t* bytes, MemoryType*,
                                 std::int64_t* gpu);

Error* TRITONBACKEND_ResponseNew(Response**, Request*);
Error* TRITONBACKEND_ResponseOutput(Response*, Output**, const char* name, DataType, const std::int64_t* shape,
                                    std::uint32_t rank);
Error* TRITONBACKEND_OutputBuffer(Output*, void** data, std::uint64_t bytes, MemoryType*, std::int64_t* gpu);
Error* TRITONBACKEND_ResponseSend(Response*, std::uint32_t flags, Error* borrowed);

Error* TRITONBACKEND_StateNew(State**, Request*, const char* name, DataType, const std::int64_t* shape,
                              std::uint32_t rank);
Error* TRITONBACKEND_StateBuffer(State*, void** data, std::uint64_t bytes, MemoryType*, std::int64_t* gpu);
Error* TRITONBACKEND_StateUpdate(State*);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace api

/// Throws an error of Triton's, and deletes it. Null is success.
void check(api::Error* error);
/// The same where nothing may throw: it logs the error.
void log_if_failed(api::Error* error) noexcept;
/// A new error of Triton's, which the caller owns.
api::Error* to_triton(const std::exception& error) noexcept;

/// Calls a function of Triton's whose last parameter receives the result.
template <class Handle, class Result>
Result get(api::Error* (*function)(Handle*, Result*), Handle* handle) {
  Result result{};
  check(function(handle, &result));
  return result;
}

void log(api::LogLevel level, const std::string& message) noexcept;
Json to_json(api::Message* message);

api::DataType to_triton(DType dtype);
DType to_dtype(api::DataType type);
/// The type as a model's configuration spells it, such as "TYPE_FP32".
std::string config_name_of(DType dtype);

/// Where a buffer lies. Triton reads it as the backend's preference, and overwrites it with the real place.
struct Place {
  explicit Place(Device device)
      : type(device.is_cuda() ? api::MemoryType::kGpu : api::MemoryType::kCpu), gpu(device.index) {}
  Device device() const { return type == api::MemoryType::kGpu ? Device::cuda(static_cast<int>(gpu)) : Device::cpu(); }

  api::MemoryType type;
  std::int64_t gpu;
};

}  // namespace steppe::triton

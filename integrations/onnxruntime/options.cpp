#include "options.h"

#include <map>

#include "../text_options.h"
#include "base/fail.h"
#include "steppe/device.h"

namespace steppe::ort {
namespace {

/// ONNX Runtime files a provider's options among the session's entries, under the provider's name in lower case.
constexpr std::string_view kPrefix = "ep.steppeexecutionprovider.";
constexpr std::string_view kCudaPrefix = "ep.steppecudaexecutionprovider.";

std::map<std::string, std::string> own_entries(const OrtSessionOptions* session_options, std::string_view prefix) {
  const KeyValuePairs all(get(api().GetSessionOptionsConfigEntries, session_options), api().ReleaseKeyValuePairs);
  const char* const* keys = nullptr;
  const char* const* values = nullptr;
  std::size_t count = 0;
  api().GetKeyValuePairs(all.get(), &keys, &values, &count);
  std::map<std::string, std::string> entries;
  for (std::size_t i = 0; i < count; ++i) {
    if (std::string_view(keys[i]).starts_with(prefix)) entries[keys[i] + prefix.size()] = values[i];
  }
  return entries;
}

Device first_gpu() {
  if (const std::optional<int> gpu = first_usable_gpu()) return Device::cuda(*gpu);
  fail(ErrorKind::kDevice, "no GPU is usable: {}. For Steppe's CPU back end, set the provider's option device to cpu",
       system_info().problem);
}

}  // namespace

ProviderOptions read_options(const OrtSessionOptions* session_options, std::optional<int> tensors_gpu) {
  ProviderOptions result{.has_gpu_tensors = tensors_gpu.has_value()};
  SessionOptions& options = result.session;
  for (const auto& [key, value] : own_entries(session_options, tensors_gpu ? kCudaPrefix : kPrefix)) {
    if (set_session_option(options, key, value)) {
      if (key == "device" && !options.device)
        fail(ErrorKind::kInvalidArgument, "the option device must be cpu, cuda or cuda:N");
    } else if (key == "user_compute_stream") {
      if (!tensors_gpu)
        fail(ErrorKind::kInvalidArgument, "the option {} needs {}, whose tensors are on the GPU", key,
             kCudaProviderName);
      // NOLINTNEXTLINE(performance-no-int-to-ptr): options are text.
      result.stream = reinterpret_cast<void*>(whole_number<std::uintptr_t>(key, value));
    } else {
      fail(ErrorKind::kInvalidArgument,
           "{} has no option {}; it takes device, precision, keep_fp32, cache_dir, gpu_mem_limit and {}",
           tensors_gpu ? kCudaProviderName : kProviderName, quote(key),
           tensors_gpu ? "user_compute_stream" : "threads");
    }
  }
  if (!options.device) options.device = tensors_gpu ? Device::cuda(*tensors_gpu) : first_gpu();
  if (tensors_gpu && options.device != Device::cuda(*tensors_gpu)) {
    fail(ErrorKind::kInvalidArgument, "the option device is {}, but the chosen listing of {} keeps tensors on cuda:{}",
         name_of(*options.device), kCudaProviderName, *tensors_gpu);
  }
  return result;
}

}  // namespace steppe::ort

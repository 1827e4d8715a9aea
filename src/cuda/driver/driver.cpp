#include "cuda/driver/driver.h"

#include <atomic>
#include <string>

#include "base/fail.h"
#include "base/switches.h"
#include "base/system.h"
#include "cuda/backend.h"

namespace steppe::cuda {
namespace {

constexpr int kOldestDriver = 12000;
constexpr const char* kDriverFile = kIsWindows ? "nvcuda.dll" : "libcuda.so.1";
constexpr std::string_view kWatchdogAdvice =
    "Windows resets a GPU that is unresponsive for 2 seconds, and the process cannot use it again. Run smaller "
    "batches, or raise TdrDelay in the registry.";
constexpr std::string_view kForkAdvice =
    "A process forked from one that has started CUDA cannot use it. Start workers by spawning, as with "
    "multiprocessing.get_context(\"spawn\"), or fork them before anything loads a model or asks which GPUs there are.";

/// 0 until the driver has started.
std::atomic<int> starting_process = 0;
std::atomic<const Driver*> started_functions = nullptr;

struct OpenedDriver {
  Driver functions;
  std::string problem;
};

std::string reason_for(const Driver& functions, CUresult result) {
  const char* text = nullptr;
  functions.cuGetErrorString(result, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "unknown error", static_cast<int>(result));
}

std::string_view advice_on(CUresult result) {
  if (kIsWindows) return result == CUDA_ERROR_LAUNCH_TIMEOUT ? kWatchdogAdvice : "";
  return result == CUDA_ERROR_NOT_INITIALIZED ? kForkAdvice : "";
}

/// Returns the name of a function that the library lacks, or null.
const char* find_functions(const Library& library, Driver& functions) {
  const char* missing = nullptr;
  const auto find = [&](const char* name, auto& function) {
    if (!library.find(name, function)) missing = name;
  };
#define STEPPE_QUOTE(name) #name
#define STEPPE_FIND(name) find(STEPPE_QUOTE(name), functions.name);
  STEPPE_DRIVER_FUNCTIONS(STEPPE_FIND)
#undef STEPPE_FIND
#undef STEPPE_QUOTE
  find("cuStreamGetCaptureInfo_v2", functions.get_capture_info);
  find("cuStreamUpdateCaptureDependencies", functions.update_capture_dependencies);
  library.find("cuGraphAddDependencies_v2", functions.cuGraphAddDependencies_v2);
  library.find("cuGraphAddNode_v2", functions.cuGraphAddNode_v2);
  library.find("cuGraphConditionalHandleCreate", functions.cuGraphConditionalHandleCreate);
  return missing;
}

/// Returns why the driver is unusable, or "".
std::string open_driver(Driver& functions) {
  const std::string named = switches::kCudaDriver.text();
  std::string problem;
  const std::optional<Library> library = Library::open(named.empty() ? kDriverFile : named, problem);
  if (!library) return fmt::format("no NVIDIA driver was found ({})", printable(problem));

  const char* missing = find_functions(*library, functions);
  int version = 0;
  if (functions.cuDriverGetVersion != nullptr) functions.cuDriverGetVersion(&version);
  if (version != 0 && version < kOldestDriver) {
    return fmt::format("the NVIDIA driver serves CUDA {}, but Steppe needs 12.0 or later", version_text(version));
  }
  return missing != nullptr ? fmt::format("the NVIDIA driver has no function {}", missing) : "";
}

/// Not yet started. Never destroyed: tensors and sessions may be released while the process exits.
const Driver& opened_driver() {
  static const OpenedDriver* const opened = [] {
    auto* result = new OpenedDriver;
    result->problem = open_driver(result->functions);
    return result;
  }();
  if (!opened->problem.empty()) throw Error(ErrorKind::kDevice, opened->problem);
  return opened->functions;
}

/// Returns why it did not start, or "".
std::string start_driver(const Driver& functions) {
  const CUresult result = functions.cuInit(0);
  if (result == CUDA_SUCCESS) {
    starting_process = process_id();
    started_functions = &functions;
    return "";
  }
  if (result == CUDA_ERROR_NOT_INITIALIZED && !kIsWindows)
    return fmt::format("the NVIDIA driver failed to start: {}. {}", reason_for(functions, result), kForkAdvice);
  if (result != CUDA_ERROR_NO_DEVICE) return "the NVIDIA driver failed to start: " + reason_for(functions, result);
  const std::string visible = environment("CUDA_VISIBLE_DEVICES");
  return "the NVIDIA driver sees no GPU" + (visible.empty() ? "" : " with CUDA_VISIBLE_DEVICES=" + printable(visible));
}

}  // namespace

const Driver& driver() {
  const Driver& functions = opened_driver();
  static const std::string* const problem = new std::string(start_driver(functions));
  if (!problem->empty()) throw Error(ErrorKind::kDevice, *problem);
  return functions;
}

const Driver& started_driver() noexcept { return *started_functions; }

bool is_forked() { return starting_process != 0 && starting_process != process_id(); }

void require_not_forked() {
  if (is_forked()) fail(ErrorKind::kDevice, "the GPU is not usable after a fork. {}", kForkAdvice);
}

int driver_version() {
  int version = 0;
  opened_driver().cuDriverGetVersion(&version);
  return version;
}

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

void check(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const std::string_view advice = advice_on(result);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::kOutOfMemory : ErrorKind::kDevice,
       "the GPU failed to {}: {}{}{}", what, reason_for(driver(), result), advice.empty() ? "" : ". ", advice);
}

}  // namespace steppe::cuda

#include "cuda/compiler.h"

#include <nvrtc.h>

#include <cstring>
#include <memory>

#include "base/fail.h"
#include "base/switches.h"
#include "base/system.h"
#include "cuda/driver.h"

namespace steppe::cuda {
namespace {

namespace fs = std::filesystem;

struct Nvrtc {
  decltype(&nvrtcVersion) version = nullptr;
  decltype(&nvrtcGetErrorString) error_string = nullptr;
  decltype(&nvrtcCreateProgram) create = nullptr;
  decltype(&nvrtcCompileProgram) compile = nullptr;
  decltype(&nvrtcGetProgramLogSize) log_size = nullptr;
  decltype(&nvrtcGetProgramLog) log = nullptr;
  decltype(&nvrtcGetCUBINSize) cubin_size = nullptr;
  decltype(&nvrtcGetCUBIN) cubin = nullptr;
  decltype(&nvrtcDestroyProgram) destroy = nullptr;
  NvrtcInfo info;
  std::string problem;
};

/// A driver loads the cubins of its own major version and of older ones.
std::vector<int> usable_majors() {
  try {
    if (driver_version() < 13000) return {12};
  } catch (const Error&) {
    return {13, 12};  // With no driver, kernels are only compiled.
  }
  return {13, 12};
}

void add_site_packages(const fs::path& environment_root, std::vector<fs::path>& folders) {
  std::error_code error;
  for (fs::directory_iterator entry(environment_root / "lib", error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().string().starts_with("python3")) folders.push_back(entry->path() / "site-packages");
  }
}

/// Where pip may have put NVIDIA's packages: round this library, in the checkout that built it, or in the active
/// environment. Never under the working directory, whose files the user may not trust.
std::vector<fs::path> package_folders() {
  constexpr int kMaxLevels = 4;
  std::vector<fs::path> folders;
  fs::path folder = file_holding(reinterpret_cast<const void*>(&nvrtc_info)).parent_path();
  std::error_code ignored;
  // The package's neighbours, wherever `pip install --target` put them.
  if (fs::exists(folder / "__init__.py", ignored)) folders.push_back(folder.parent_path());
  for (int level = 0; level < kMaxLevels && folder.has_relative_path(); ++level, folder = folder.parent_path()) {
    if (folder.filename().string().ends_with("-packages")) folders.push_back(folder);
    if (folder.filename() == "build") add_site_packages(folder.parent_path() / ".venv", folders);
    if (fs::exists(folder / "pyvenv.cfg", ignored)) add_site_packages(folder, folders);
  }
  if (const fs::path active = environment("VIRTUAL_ENV"); !active.empty()) add_site_packages(active, folders);
  return folders;
}

/// What was installed with Steppe comes first, whatever else the machine has or the process has loaded. The kernel
/// cache's key holds the build of NVRTC, so a container must find the same one with a driver as it did without.
std::vector<std::string> candidates() {
  std::vector<fs::path> from_pip;
  for (const fs::path& packages : package_folders()) {
    for (const char* package : {"cu13", "cuda_nvrtc"}) from_pip.push_back(packages / "nvidia" / package / "lib");
  }
  std::vector<fs::path> from_system{""};  // The loader's own search.
  for (const fs::path toolkit : {environment("CUDA_HOME"), std::string("/usr/local/cuda")}) {
    if (!toolkit.empty()) from_system.insert(from_system.end(), {toolkit / "lib64", toolkit / "lib"});
  }
  std::vector<std::string> names;
  for (const std::vector<fs::path>& folders : {from_pip, from_system}) {
    for (const int major : usable_majors()) {
      for (const fs::path& folder : folders) names.push_back(folder / fmt::format("libnvrtc.so.{}", major));
    }
  }
  return names;
}

/// Returns why `name` cannot serve, or "".
std::string try_library(const std::string& name, Nvrtc& nvrtc) {
  std::string problem;
  const std::optional<Library> library = Library::open(name, problem);
  if (!library) return printable(problem);
  const bool complete =
      library->find("nvrtcVersion", nvrtc.version) && library->find("nvrtcGetErrorString", nvrtc.error_string) &&
      library->find("nvrtcCreateProgram", nvrtc.create) && library->find("nvrtcCompileProgram", nvrtc.compile) &&
      library->find("nvrtcGetProgramLogSize", nvrtc.log_size) && library->find("nvrtcGetProgramLog", nvrtc.log) &&
      library->find("nvrtcGetCUBINSize", nvrtc.cubin_size) && library->find("nvrtcGetCUBIN", nvrtc.cubin) &&
      library->find("nvrtcDestroyProgram", nvrtc.destroy);
  int major = 0;
  int minor = 0;
  if (!complete || nvrtc.version(&major, &minor) != NVRTC_SUCCESS || major < 12) {
    return quote(name) + " is not NVRTC 12 or later";
  }
  nvrtc.info = {major * 1000 + minor * 10, file_holding(reinterpret_cast<const void*>(nvrtc.version))};
  // NVRTC opens this by its bare name, which finds it outside the loader's path only if it is loaded already.
  Library::open(nvrtc.info.path.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor), problem);
  return "";
}

std::string open_nvrtc(Nvrtc& nvrtc) {
  if (const std::string named = switches::kNvrtc.text(); !named.empty()) {
    const std::string problem = try_library(named, nvrtc);
    return problem.empty() ? ""
                           : fmt::format("the NVRTC that ${} names is unusable: {}", switches::kNvrtc.name, problem);
  }
  for (const std::string& name : candidates()) {
    if (try_library(name, nvrtc).empty()) return "";
  }
  const int major = usable_majors().front();
  return fmt::format("NVRTC (libnvrtc.so.{}) was not found. Install it with `pip install {}`, or name its file in ${}.",
                     major, major == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc", switches::kNvrtc.name);
}

const Nvrtc& nvrtc() {
  static const Nvrtc* const opened = [] {
    auto* result = new Nvrtc;
    result->problem = open_nvrtc(*result);
    return result;
  }();
  if (!opened->problem.empty()) throw Error(ErrorKind::kDevice, opened->problem);
  return *opened;
}

void require_success(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return;
  fail(result == NVRTC_ERROR_OUT_OF_MEMORY ? ErrorKind::kOutOfMemory : ErrorKind::kDevice, "NVRTC failed: {}",
       nvrtc().error_string(result));
}

template <class Size, class Get>
std::string fetch(nvrtcProgram program, Size size_of_it, Get get) {
  std::size_t size = 0;
  require_success(size_of_it(program, &size));
  std::string bytes(size, '\0');
  require_success(get(program, bytes.data()));
  return bytes;
}

}  // namespace

const NvrtcInfo& nvrtc_info() { return nvrtc().info; }

Compilation run_nvrtc(const std::string& text, const std::vector<Header>& headers,
                      const std::vector<std::string>& options) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());

  nvrtcProgram program = nullptr;
  require_success(
      api.create(&program, text.c_str(), "kernel.cu", static_cast<int>(headers.size()), texts.data(), names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.destroy)> owner(&program, api.destroy);
  const nvrtcResult result = api.compile(program, static_cast<int>(arguments.size()), arguments.data());

  Compilation compilation;
  compilation.log = fetch(program, api.log_size, api.log);
  compilation.log.resize(std::strlen(compilation.log.c_str()));
  if (result == NVRTC_SUCCESS) {
    compilation.cubin = fetch(program, api.cubin_size, api.cubin);
  } else if (result != NVRTC_ERROR_COMPILATION) {
    fail(ErrorKind::kDevice, "NVRTC {} failed with {}: {}", version_text(api.info.version), api.error_string(result),
         compilation.log);
  }
  return compilation;
}

}  // namespace steppe::cuda

// Builds a kernel with the host's compiler. It takes about 50 ms, since nothing includes a standard header.
#include <filesystem>
#include <sstream>

#include "api.h"
#include "base/system.h"
#include "host_system.h"
#include "program.h"

namespace steppe::host_gpu {
namespace {

namespace fs = std::filesystem;
using Files = std::map<std::string, std::string>;

constexpr const char* kFlags =
    "-std=c++20 -O1 -w -pipe -shared -nostdlib -nostdinc -fno-exceptions -fno-rtti -fno-threadsafe-statics "
    "-fno-stack-protector -fno-strict-aliasing -fwrapv -fsigned-char -fno-math-errno -ffp-contract=off";

void append_words(const char* text, std::vector<std::string>& command) {
  std::istringstream words(text);
  for (std::string word; words >> word;) command.push_back(word);
}

std::string read_file(const fs::path& path) { return std::string(MappedFile(path).bytes()); }

std::string hash_of(const std::string& text) { return fmt::format("{:016x}", std::hash<std::string>()(text)); }

/// Writes the program's headers, with those in device/ in place of their namesakes, to a folder named by their hash.
fs::path write_headers(const Program& program) {
  static const Files& replacements = *[] {
    auto* files = new Files;
    for (const auto& file : fs::directory_iterator(STEPPE_DEVICE_HEADERS)) {
      (*files)[file.path().filename().string()] = read_file(file.path());
    }
    return files;
  }();
  Files files = replacements;
  files.insert(program.headers.begin(), program.headers.end());
  std::string all;
  for (const auto& [name, text] : files) all.append(name).append(text);
  fs::path folder = fs::path(STEPPE_HOST_KERNELS) / hash_of(all);
  for (const auto& [name, text] : files) {
    if (fs::exists(folder / name)) continue;
    fs::create_directories((folder / name).parent_path());
    write_file_atomically(folder / name, text);
  }
  return folder;
}

/// The arguments of the source's __launch_bounds__.
std::string launch_bounds(const std::string& source) {
  const std::string mark = "__launch_bounds__(";
  const std::size_t found = source.find(mark);
  if (found == std::string::npos) return "1024";
  std::size_t end = found + mark.size();
  for (int depth = 1; depth > 0; ++end) depth += (source.at(end) == '(') - (source.at(end) == ')');
  return source.substr(found + mark.size(), end - 1 - found - mark.size());
}

std::vector<std::string> command_for(const Program& program) {
  std::vector<std::string> command = {STEPPE_HOST_COMPILER, fmt::format("-D__CUDA_ARCH__={}0", program.capability)};
  append_words(kFlags, command);
  if (program.is_chip_specific) command.push_back(fmt::format("-D__CUDA_ARCH_FEAT_SM{}_ALL", program.capability));
#ifdef __x86_64__
  if (__builtin_cpu_supports("fma")) command.emplace_back("-mfma");
#endif
  command.insert(command.end(), program.definitions.begin(), program.definitions.end());
  return command;
}

void build(std::vector<std::string> command, const std::string& text, const fs::path& library) {
  const fs::path source = fs::path(library).replace_extension(".cpp");
  const std::string mine = fmt::format("{}.{}", library.string(), process_id());
  write_file_atomically(source, text);
  command.insert(command.end(),
                 {"-I", library.parent_path().string(), source.string(), file_holding(kFlags).string(), "-o", mine});
  append_words(kSystemFlags, command);
  const bool built = run_compiler(command, mine + ".log");
  const std::string log = read_file(mine + ".log");
  fs::remove(mine + ".log");
  if (!built) refuse(CUDA_ERROR_INVALID_SOURCE, "{} does not compile:\n{}", source.string(), log);
  // Windows refuses if another process has built the same library and loaded it.
  std::error_code ignored;
  fs::rename(mine, library, ignored);
}

}  // namespace

KernelText find_kernel(const Program& program, const std::string& name) {
  const std::string& all = program.source;
  if (all.find(name) == std::string::npos) refuse(CUDA_ERROR_NOT_FOUND, "no kernel {}", name);
  const std::string opening = fmt::format("\nnamespace steppe::of_{} {{\n", name);
  if (all.find(opening) == std::string::npos) {
    if (all.find("\nnamespace steppe::of_") != std::string::npos) refuse(CUDA_ERROR_NOT_FOUND, "no kernel {}", name);
    return {all, name};
  }
  const std::size_t start = all.find(opening) + opening.size();
  KernelText kernel{all.substr(start, all.find("}  // namespace steppe::of_", start) - start),
                    name.substr(0, name.rfind('_'))};
  kernel.source.replace(kernel.source.rfind(name + "("), name.size(), kernel.name);
  return kernel;
}

const Entry& load_kernel(const Program& program, const KernelText& kernel) {
  const std::string text = fmt::format("#include \"cuda_builtins.h\"\n{}\nSTEPPE_EXPORT_KERNEL({}, {})\n",
                                       kernel.source, kernel.name, launch_bounds(kernel.source));
  const std::vector<std::string> command = command_for(program);
  std::string key = text + kSystemFlags;
  for (const std::string& word : command) key += word;
  const fs::path library = write_headers(program) / (hash_of(key) + ".so");
  if (!fs::exists(library)) build(command, text, library);
  std::string problem;
  const std::optional<Library> loaded = Library::open(library, problem);
  if (!loaded) refuse(CUDA_ERROR_INVALID_IMAGE, "{}", problem);
  return *static_cast<const Entry*>(loaded->find("steppe_host_entry"));
}

}  // namespace steppe::host_gpu

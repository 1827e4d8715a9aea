#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>

#include "commands.h"
#include "fail.h"
#include "inputs.h"
#include "steppe/elements.h"
#include "steppe/tensor_files.h"
#include "text.h"

namespace steppe::cli {
namespace {

constexpr std::int64_t kMostValuesShown = 8;

std::string format_element(Bits bits, DType dtype) {
  if (is_float(dtype)) return fmt::format("{:.6g}", as_double(bits));
  if (dtype == DType::kBool) return bits != 0 ? "true" : "false";
  return dtype == DType::kUint64 ? std::to_string(static_cast<std::uint64_t>(bits)) : std::to_string(bits);
}

/// Holds every element of every type exactly.
long double to_number(Bits bits, DType dtype) {
  if (is_float(dtype)) return as_double(bits);
  return dtype == DType::kUint64 ? static_cast<long double>(static_cast<std::uint64_t>(bits)) : bits;
}

std::string list_elements(const Tensor& tensor) {
  std::vector<std::string> texts(tensor.size());
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    texts[i] = format_element(read_element(tensor.data(), tensor.dtype(), i), tensor.dtype());
  }
  return fmt::format("[{}]", fmt::join(texts, ", "));
}

std::string summarise(const Tensor& tensor) {
  if (tensor.size() <= kMostValuesShown) return list_elements(tensor);
  const DType dtype = tensor.dtype();
  Bits least = 0;
  Bits greatest = 0;
  long double sum = 0;
  std::int64_t numbers = 0;
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    const Bits bits = read_element(tensor.data(), dtype, i);
    const long double value = to_number(bits, dtype);
    if (std::isnan(value)) continue;
    if (numbers == 0 || value < to_number(least, dtype)) least = bits;
    if (numbers == 0 || value > to_number(greatest, dtype)) greatest = bits;
    sum += value;
    ++numbers;
  }
  if (numbers == 0) return "all NaN";
  const std::string text = fmt::format("min {}, max {}, mean {:.6g}", format_element(least, dtype),
                                       format_element(greatest, dtype), static_cast<double>(sum / numbers));
  return numbers == tensor.size() ? text : fmt::format("{}, and {} NaN", text, tensor.size() - numbers);
}

void make_folder(const std::filesystem::path& folder) {
  std::error_code problem;
  std::filesystem::create_directories(folder, problem);
  if (problem) fail(ErrorKind::kNoSuchFile, "cannot make the folder {}: {}", quote(folder.string()), problem.message());
}

}  // namespace

void run_command(const Arguments& arguments) {
  if (arguments.input_folders.size() > 1) {
    fail(ErrorKind::kInvalidArgument, "--inputs is given {} times, but run takes one folder",
         arguments.input_folders.size());
  }
  const SessionOptions options = arguments.session_options();
  const Model model = arguments.open_model();
  const Inputs inputs = read_inputs(model.info(), arguments.input_files, arguments.input_folders).front();
  const Session session(model, options);
  fmt::print(stderr, "Running on {}\n", describe_device(session));
  const std::vector<Tensor> outputs = session.run(to_list(inputs));

  const std::filesystem::path folder = arguments.output_folder;
  if (!folder.empty()) make_folder(folder);
  const std::vector<std::string> stems = file_stems(model.info().outputs);
  std::vector<Row> rows;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    rows.push_back(
        {printable(model.info().outputs[i].name), describe(output.dtype(), output.shape()), summarise(output)});
    if (folder.empty()) continue;
    const std::filesystem::path path = folder / (stems[i] + ".npy");
    write_npy(path, output);
    rows.back().push_back("-> " + printable(path.string()));
  }
  print_table(rows);
}

}  // namespace steppe::cli

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <new>
#include <system_error>

#include "commands.h"
#include "fail.h"
#include "help.h"
#include "main.h"
#include "report.h"
#include "steppe/device.h"
#include "steppe/output_files.h"
#include "steppe/terminal.h"
#include "steppe/text.h"

namespace steppe::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;
constexpr int kTooSlow = 3;

/// Each use of the flag takes one value, so that the model's path may come after it.
void add_list(CLI::App& command, const char* flag, std::vector<std::string>& values, const char* form,
              const char* help) {
  command.add_option(flag, values, help)->option_text(form)->allow_extra_args(false);
}

void add_precision_flags(CLI::App& command, Arguments& arguments) {
  command.add_option("--precision", arguments.precision, "On a GPU: tf32 (the default), fp32, fp16, bf16 or auto")
      ->option_text("PRECISION");
  add_list(command, "--keep-fp32", arguments.keep_fp32, "NODES",
           "Nodes that stay exact float32: names with commas between, in which * stands for any text");
}

void add_input_flags(CLI::App& command, Arguments& arguments) {
  add_list(command, "--input", arguments.input_files, "NAME=FILE", "One input, from a .npy, .npz or .pb file");
  add_list(command, "--inputs", arguments.input_folders, "DIR", "A folder of input_N.pb or NAME.npy files");
}

void add_cache_flag(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--cache", arguments.cache_dir,
                  "The kernel cache; by default $STEPPE_CACHE_DIR or ~/.cache/steppe/kernels")
      ->option_text("DIR");
}

void add_functions_flag(CLI::App& command, Arguments& arguments) {
  add_list(command, "--functions", arguments.function_files, "FILE",
           "An ONNX file whose functions define your own operators");
}

CLI::App& add_model_command(CLI::App& app, const char* name, const char* help, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("MODEL", arguments.model, "An ONNX file")->required()->type_name("");
  command.add_option("--device", arguments.device, "auto (the default), cuda, cuda:N or cpu")->option_text("DEVICE");
  add_precision_flags(command, arguments);
  add_functions_flag(command, arguments);
  return command;
}

void add_session_flags(CLI::App& command, Arguments& arguments) {
  command.add_option("--threads", arguments.threads, "On the CPU; by default one for each core")->option_text("N");
  add_cache_flag(command, arguments);
  add_input_flags(command, arguments);
}

CLI::App& add_writing_command(CLI::App& app, const char* name, const char* help, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("MODEL", arguments.model, "An ONNX file, which is left as it is")->required()->type_name("");
  command.add_option("-o,--output", arguments.output_file, "The ONNX file to write")->required()->option_text("FILE");
  add_list(command, "--shape", arguments.shapes, "NAME=1x3x224x224", "Fix the shape of one of the model's inputs");
  add_functions_flag(command, arguments);
  return command;
}

void declare_model_tools(CLI::App& app, Arguments& arguments) {
  CLI::App& check = add_model_command(app, "check", "Find the first node where a GPU and the CPU part", arguments);
  add_session_flags(check, arguments);
  add_list(check, "--shape", arguments.shapes, "NAME=1x3x224x224", "Generate an input");
  check
      .add_option("--tolerance", arguments.tolerance,
                  "By default 0.001 in fp32, 0.01 in tf32, 0.02 in fp16 or auto, and 0.16 in bf16")
      ->option_text("ERROR");
  check.callback([&] { check_command(arguments); });

  add_writing_command(app, "shapes", "Write a model back with a type and shape on every tensor", arguments)
      .callback([&] { shapes_command(arguments); });

  CLI::App& extract = add_writing_command(app, "extract", "Cut nodes out as a model with random weights", arguments);
  add_list(extract, "--nodes", arguments.nodes, "NODES", "Names with commas between, in which * stands for any text");
  extract.get_option("--nodes")->required();
  extract.callback([&] { extract_command(arguments); });
}

void declare_compile(CLI::App& app, Arguments& arguments) {
  CLI::App& compile =
      *app.add_subcommand("compile", "Fill a kernel cache, so that loading compiles nothing; needs no GPU");
  compile.add_option("MODEL", arguments.model, "An ONNX file")->required()->type_name("");
  add_list(compile, "--target", arguments.targets, "CHIPS",
           "Such as sm_89, or several with commas between; by default this machine's");
  compile.get_option("--target")->delimiter(',');
  add_cache_flag(compile, arguments);
  add_precision_flags(compile, arguments);
  add_list(compile, "--shape", arguments.shapes, "NAME=1x3x224x224",
           "Generate an example of an input; few models need any");
  add_input_flags(compile, arguments);
  add_functions_flag(compile, arguments);
  compile.callback([&] { compile_command(arguments); });
}

void declare_calibrate(CLI::App& app, Arguments& arguments) {
  CLI::App& calibrate =
      *app.add_subcommand("calibrate", "Time and check the matrix kernels, to choose tiles for this GPU");
  calibrate.add_option("--device", arguments.device, "auto (the default), cuda or cuda:N")->option_text("DEVICE");
  calibrate.add_option("--precision", arguments.only_precision, "Only this one; by default all")
      ->option_text("PRECISION");
  calibrate.add_option("--seconds", arguments.calibration_seconds, "The most time, besides compiling; 60 by default")
      ->check(CLI::Range(0.0, 86400.0))
      ->option_text("S");
  add_cache_flag(calibrate, arguments);
  calibrate.callback([&] { calibrate_command(arguments); });
}

void declare_commands(CLI::App& app, Arguments& arguments) {
  CLI::App& run = add_model_command(app, "run", "Run a model once and describe its outputs", arguments);
  add_session_flags(run, arguments);
  run.add_option("--output", arguments.output_folder, "Write each output here as NAME.npy")->option_text("DIR");
  run.callback([&] { run_command(arguments); });

  CLI::App& bench = add_model_command(app, "bench", "Time a model's load and its calls", arguments);
  add_session_flags(bench, arguments);
  add_list(bench, "--shape", arguments.shapes, "NAME=1x3x224x224",
           "Generate an input; with several shapes for it, the calls cycle through them");
  CLI::Option* seconds = bench.add_option("--seconds", arguments.seconds, "How long to time each way; 1 by default")
                             ->check(CLI::Range(0.0, 86400.0))
                             ->option_text("S");
  bench.add_option("--runs", arguments.runs, "Time this many calls of each shape instead")
      ->check(CLI::Range(1, 100'000'000))
      ->option_text("N")
      ->excludes(seconds);
  bench.add_flag("--json", arguments.json, "Print JSON");
  bench.callback([&] { bench_command(arguments); });

  CLI::App& info = *app.add_subcommand("info", "Describe this machine's GPUs, and say whether Steppe can run a model");
  info.add_option("MODEL", arguments.model, "An ONNX file")->type_name("");
  add_functions_flag(info, arguments);
  info.callback([&] { info_command(arguments); });

  CLI::App& explain = add_model_command(app, "explain", "Print a model's kernels and memory; needs no GPU", arguments);
  explain.add_option("--target", arguments.target, "A chip such as sm_90, or cpu")
      ->option_text("CHIP")
      ->excludes("--device");
  add_list(explain, "--shape", arguments.shapes, "NAME=1x3x224x224", "The shape at which to state the memory");
  explain.add_flag("--compile", arguments.compile, "Also compile the kernels, into the kernel cache");
  explain.add_flag("--json", arguments.json, "Print JSON");
  explain.callback([&] { explain_command(arguments); });
}

void add_report_flags(CLI::App& command, ReportArguments& arguments) {
  command.add_flag("--json", arguments.json, "Print JSON");
  command.add_option("--html", arguments.html_file, "Also write one self-contained page")->option_text("FILE");
  command.add_flag("--anonymize", arguments.anonymize,
                   "Leave every name and path out of all that is printed or written");
  command.add_option("--top", arguments.top, "How many rows to print; 15 by default")
      ->check(CLI::NonNegativeNumber)
      ->option_text("N");
}

void declare_profile(CLI::App& app, Arguments& arguments, ReportArguments& outputs) {
  CLI::App& profile = add_model_command(app, "profile", "Run a model, and say where the time goes", arguments);
  add_session_flags(profile, arguments);
  add_list(profile, "--shape", arguments.shapes, "NAME=1x3x224x224",
           "Generate an input; several shapes are taken in turn");
  profile.add_option("--runs", arguments.runs, "Calls to record for each shape; by default from 5 to 50")
      ->check(CLI::Range(1, 100'000))
      ->option_text("N");
  profile.add_flag("--without-copies", arguments.without_copies, "Leave the inputs and outputs on the GPU");
  add_report_flags(profile, outputs);
  profile.add_option("-o,--output", outputs.output_file, "Write the profile, for report and diff")->option_text("FILE");
  profile.add_option("--trace", outputs.trace_file, "Also write a trace that Perfetto opens")->option_text("FILE");
  profile.callback([&] { profile_command(arguments, outputs); });
}

void declare_reports(CLI::App& app, ReportArguments& arguments, int& status) {
  CLI::App& report = *app.add_subcommand("report", "Say where the time went, from a profile of any engine");
  report.add_option("PROFILE", arguments.profile, "Of Steppe, ONNX Runtime or trtexec; plain, .gz or .xz")
      ->required()
      ->type_name("");
  add_report_flags(report, arguments);
  report.add_option("-o,--output", arguments.output_file, "Also write the profile in Steppe's format")
      ->option_text("FILE");
  report.add_option("--trace", arguments.trace_file, "Also write a trace that Perfetto opens")->option_text("FILE");
  report.callback([&] { report_command(arguments); });

  CLI::App& diff = *app.add_subcommand("diff", "Say what got slower or faster between two profiles");
  diff.add_option("BEFORE", arguments.profile, "A profile of Steppe, ONNX Runtime or trtexec")
      ->required()
      ->type_name("");
  diff.add_option("AFTER", arguments.after, "Another, of any of them")->required()->type_name("");
  add_report_flags(diff, arguments);
  diff.add_option("-o,--output", arguments.output_file, "Also write the JSON here")->option_text("FILE");
  diff.add_option("--fail-above", arguments.fail_above, "Exit with status 3 if slower by more than this")
      ->option_text("PERCENT");
  diff.callback([&] { status = diff_command(arguments) ? 0 : kTooSlow; });
}

int report(int status, const std::string& message) {
  try {
    fmt::print(stderr, "{} {}\n", coloured("steppe:", Colour::kRed), message);  // It gives a Windows console UTF-16.
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the status is all that can be reported.
  }
  return status;
}

/// An unknown word comes first, since it is often why a required one is missing.
std::string describe_misuse(CLI::App& app, const CLI::ParseError& error) {
  const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
  const bool has_command = !app.get_subcommands().empty();
  const CLI::App& command = has_command ? *app.get_subcommands()[0] : app;
  const auto flag =
      std::ranges::find_if(unknown, [](const std::string& word) { return word.starts_with('-') && word != "--"; });
  std::string message = printable(error.what());
  std::vector<std::string> known;
  if (!has_command && !unknown.empty() && flag != unknown.begin()) {
    for (const CLI::App* each : app.get_subcommands({})) known.push_back(each->get_name());
    message = fmt::format("there is no subcommand {}{}", quote(unknown[0]), did_you_mean(unknown[0], known));
  } else if (flag != unknown.end()) {
    for (const CLI::Option* option : command.get_options()) {
      for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
    }
    const std::string typed = flag->substr(0, flag->find('='));
    message = std::ranges::count(known, typed) > 0
                  ? fmt::format("{} belongs after the subcommand", typed)
                  : fmt::format("{} has no flag {}{}", command.get_name(), quote(typed), did_you_mean(typed, known));
  }
  return fmt::format("{}\nSee: steppe {}--help", message, has_command ? command.get_name() + " " : "");
}

int dispatch(int count, char** words) {
  Arguments arguments;
  ReportArguments report_arguments;
  int status = 0;
  CLI::App app("Runs ONNX models on NVIDIA GPUs, and on the CPU.", "steppe");
  app.set_version_flag("--version", "steppe " + version());
  app.require_subcommand(0, 1);
  declare_profile(app, arguments, report_arguments);
  declare_reports(app, report_arguments, status);
  declare_commands(app, arguments);
  declare_compile(app, arguments);
  declare_calibrate(app, arguments);
  declare_model_tools(app, arguments);
  app.footer(help_footer(app.get_name()));
  for (CLI::App* command : app.get_subcommands({})) command->footer(help_footer(command->get_name()));
  show_progress(true);
  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    return report(kMisused, describe_misuse(app, error));
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kMisused;
  }
  if (std::fflush(stdout) != 0) return report(kFailed, fmt::format("cannot print: {}", std::strerror(errno)));
  return status;
}

}  // namespace

int run_program(int count, char** words) {
  try {
    steppe::remove_partial_files_on_signals();
    return dispatch(count, words);
  } catch (const steppe::Error& error) {
    return report(kFailed, error.what());
  } catch (const std::bad_alloc&) {
    return report(kFailed, "out of host memory");
  } catch (const std::exception& error) {
    return report(kFailed, steppe::printable(error.what()));
  }
}

}  // namespace steppe::cli

#ifndef _WIN32
int main(int count, char** words) { return steppe::cli::run_program(count, words); }
#endif

// The subcommands. Each prints its result, or throws.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "steppe/session.h"

namespace steppe::cli {

/// The command line as typed. Each subcommand reads the flags that it declares.
struct Arguments {
  std::string model;
  std::vector<std::string> function_files;
  std::vector<std::string> input_files;    ///< NAME=FILE, or FILE.
  std::vector<std::string> input_folders;  ///< One for each case.
  std::vector<std::string> shapes;         ///< NAME=1x3x224x224.
  std::string output_folder;
  std::string device = "auto";
  std::string precision = "tf32";
  std::vector<std::string> keep_fp32;
  std::vector<std::string> nodes;
  std::string output_file;
  std::optional<double> tolerance;
  std::string target;
  std::vector<std::string> targets;
  std::string cache_dir;
  int threads = 0;
  double seconds = 1;
  std::optional<double> calibration_seconds;
  std::string only_precision;
  std::int64_t runs = 0;
  bool json = false;
  bool compile = false;
  bool without_copies = false;

  Model open_model() const {
    Model opened = Model::open(model);
    for (const std::string& file : function_files) opened = opened.with_functions(Model::open(file));
    return opened;
  }

  SessionOptions session_options() const {
    return {parse_device(device), parse_precision(precision), threads, cache_dir, 0, keep_fp32};
  }
};

void run_command(const Arguments& arguments);
void bench_command(const Arguments& arguments);
void compile_command(const Arguments& arguments);
void calibrate_command(const Arguments& arguments);
void check_command(const Arguments& arguments);
void shapes_command(const Arguments& arguments);
void extract_command(const Arguments& arguments);
void info_command(const Arguments& arguments);
void explain_command(const Arguments& arguments);

}  // namespace steppe::cli

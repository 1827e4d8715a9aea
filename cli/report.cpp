#include "report.h"

#include "fail.h"
#include "steppe/diff.h"
#include "steppe/output_files.h"

namespace steppe::cli {
namespace {

void refuse_to_overwrite_inputs(const ReportArguments& arguments) {
  for (const std::string& output : {arguments.output_file, arguments.html_file, arguments.trace_file}) {
    std::error_code missing;
    if (std::filesystem::equivalent(output, arguments.profile, missing) ||
        std::filesystem::equivalent(output, arguments.after, missing)) {
      fail(ErrorKind::kInvalidArgument, "{} is a profile that is being read. Write to another file.", quote(output));
    }
  }
}

}  // namespace

void present_profile(Profile profile, const ReportArguments& arguments) {
  if (arguments.anonymize) profile = anonymize(profile);
  if (!arguments.output_file.empty()) save_profile(profile, arguments.output_file);
  if (!arguments.html_file.empty()) write_file_atomically(arguments.html_file, report_html(profile));
  if (!arguments.trace_file.empty()) write_file_atomically(arguments.trace_file, trace_json(profile));
  fmt::print("{}", arguments.json ? report_json(profile) : report_text(profile, arguments.top));
}

void report_command(const ReportArguments& arguments) {
  refuse_to_overwrite_inputs(arguments);
  present_profile(load_profile(arguments.profile), arguments);
}

bool diff_command(const ReportArguments& arguments) {
  if (arguments.fail_above && !(*arguments.fail_above >= 0)) {
    fail(ErrorKind::kInvalidArgument, "--fail-above takes a percentage of 0 or more, but got {}",
         *arguments.fail_above);
  }
  refuse_to_overwrite_inputs(arguments);
  Profile before = load_profile(arguments.profile);
  const Diff diff(std::move(before), load_profile(arguments.after), {arguments.anonymize});
  if (!arguments.output_file.empty()) write_file_atomically(arguments.output_file, diff.json());
  if (!arguments.html_file.empty()) write_file_atomically(arguments.html_file, diff.html());
  fmt::print("{}", arguments.json ? diff.json() : diff.text(arguments.top));
  if (!arguments.fail_above || diff.change_percent() <= *arguments.fail_above) return true;
  fmt::print(stderr, "steppe: slower by {:.1f}%, which is above {}%\n", diff.change_percent(), *arguments.fail_above);
  return false;
}

}  // namespace steppe::cli

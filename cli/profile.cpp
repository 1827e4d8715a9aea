#include "fail.h"
#include "report.h"
#include "shapes.h"
#include "steppe/measure.h"

namespace steppe::cli {

void profile_command(const Arguments& arguments, const ReportArguments& outputs) {
  for (const std::string& output : {outputs.output_file, outputs.html_file, outputs.trace_file}) {
    std::error_code missing;
    if (!std::filesystem::equivalent(output, arguments.model, missing)) continue;
    fail(ErrorKind::kInvalidArgument, "{} is the model. Write to another file.", quote(output));
  }
  const ProfileOptions options{arguments.session_options(), arguments.runs, arguments.without_copies};
  const Model model = arguments.open_model();
  present_profile(profile(model, all_cases(model.info(), arguments), options), outputs);
}

}  // namespace steppe::cli

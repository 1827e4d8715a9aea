#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "steppe/diff.h"
#include "steppe/output_files.h"

namespace steppe::python {

void bind_reports(nb::module_& module) {
  const nb::call_guard<Unlocked> unlocked;
  using Path = std::filesystem::path;
  nb::class_<Profile>(module, "Profile")
      .def_static("load", load_profile, unlocked)
      .def("save", save_profile, unlocked)
      .def("anonymize", anonymize, unlocked)
      .def("report_text", report_text, unlocked)
      .def("report_json", report_json, unlocked)
      .def(
          "save_html", [](const Profile& self, const Path& path) { write_file_atomically(path, report_html(self)); },
          unlocked)
      .def(
          "save_trace", [](const Profile& self, const Path& path) { write_file_atomically(path, trace_json(self)); },
          unlocked);
  nb::class_<Diff>(module, "Diff")
      .def_static(
          "between",
          [](const Profile& before, const Profile& after, bool anonymous) { return Diff(before, after, {anonymous}); },
          unlocked)
      .def("text", &Diff::text, unlocked)
      .def("json", &Diff::json, unlocked)
      .def(
          "save_html", [](const Diff& self, const Path& path) { write_file_atomically(path, self.html()); }, unlocked);
}

}  // namespace steppe::python

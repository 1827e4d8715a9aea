#include <nanobind/stl/string.h>

#include <cstring>

#include "bindings.h"
#include "steppe/device.h"
#include "steppe/progress.h"
#include "steppe/random.h"
#include "steppe/text.h"

namespace steppe::python {
namespace {

const char* exception_name(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kNoSuchFile:
      return "NoSuchFile";
    case ErrorKind::kInvalidModel:
      return "InvalidGraph";
    case ErrorKind::kUnsupported:
      return "NotImplemented";
    case ErrorKind::kInvalidArgument:
      return "InvalidArgument";
    case ErrorKind::kRunFailed:
      return "RuntimeException";
    case ErrorKind::kDevice:
      return "EPFail";
    case ErrorKind::kOutOfMemory:
      return "OutOfMemory";
    case ErrorKind::kInternal:
      break;
  }
  return "Fail";
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("steppe.errors").attr(exception_name(error.kind()));
    const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "backslashreplace"));
    if (message.is_valid()) PyErr_SetObject(type.ptr(), message.ptr());
  }
}

std::string gpu_problem() {
  const Unlocked unlocked;
  return system_info().problem;
}

}  // namespace

nb::str to_python(const std::string& text) {
  PyObject* result = PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape");
  if (result == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(result);
}

std::string from_python(nb::handle text) {
  if (!nb::isinstance<nb::str>(text)) {
    throw Error(ErrorKind::kInvalidArgument,
                std::string("a name must be a str, but this one has type ") + nb::inst_name(text).c_str());
  }
  PyObject* encoded = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape");
  if (encoded == nullptr) throw nb::python_error();
  const auto bytes = nb::steal<nb::bytes>(encoded);
  return {bytes.c_str(), bytes.size()};
}

}  // namespace steppe::python

NB_MODULE(_native, module) {
  using namespace steppe::python;
  // A session that a daemon thread or a cycle holds at exit is no leak that a user could act on.
  nb::set_leak_warnings(false);
  Py_AtExit(Unlocked::wait_for_threads);
  nb::register_exception_translator(translate_error);
  steppe::show_progress(true);
  module.def("show_progress", steppe::show_progress);
  module.def("version", steppe::version);
  module.def("gpu_problem", [] { return to_python(gpu_problem()); });
  module.def("quote", [](nb::handle text) { return steppe::quote(from_python(text)); });
  module.def("set_random_seed", steppe::set_random_seed);
  bind_reports(module);
  bind_tensor(module);
  bind_dlpack(module);
  bind_session(module);
  bind_model_tools(module);
}

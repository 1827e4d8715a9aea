// The parts of steppe._native. The package's Python files give them ONNX Runtime's names.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "gil.h"
#include "steppe/model.h"

namespace steppe::python {

namespace nb = nanobind;

void bind_reports(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_session(nb::module_& module);
void bind_model_tools(nb::module_& module);

/// Text from a model file need not be UTF-8. As with file names, stray bytes cross as lone surrogates.
nb::str to_python(const std::string& text);
std::string from_python(nb::handle text);

std::vector<std::string> names_from_python(const nb::list& names);
std::map<std::string, std::vector<std::int64_t>> shapes_from_python(const nb::dict& shapes);
std::vector<NamedTensor> feed_from_python(const nb::dict& feed);
/// A name, an element type and a shape for each.
nb::list describe_values(const std::vector<ValueInfo>& values);

}  // namespace steppe::python

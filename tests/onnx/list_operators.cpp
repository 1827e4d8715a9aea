// Prints the table of docs/operators.md.
#include <cstdio>

#include "onnx/registry.h"

int main() { return std::fputs(steppe::onnx::operator_table().c_str(), stdout) < 0 ? 1 : 0; }

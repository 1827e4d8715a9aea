#include <algorithm>
#include <array>
#include <charconv>

#include "base/fail.h"
#include "base/spelling.h"
#include "steppe/device.h"
#include "steppe/session.h"

namespace steppe {
namespace {

constexpr Spelling<Precision> kPrecisionNames[] = {{Precision::kTf32, "tf32"},
                                                   {Precision::kFp32, "fp32"},
                                                   {Precision::kFp16, "fp16"},
                                                   {Precision::kBf16, "bf16"},
                                                   {Precision::kAuto, "auto"}};

}  // namespace

std::string version() { return STEPPE_VERSION; }

std::string_view name_of(Precision precision) { return spell(kPrecisionNames, precision); }

Precision parse_precision(std::string_view text) {
  const std::optional<Precision> found = value_spelled(kPrecisionNames, text);
  if (!found) {
    fail(ErrorKind::kInvalidArgument, "the precision is {}, but must be tf32, fp32, fp16, bf16 or auto", quote(text));
  }
  return *found;
}

std::optional<Device> parse_device(std::string_view text) {
  constexpr std::string_view kNumbered = "cuda:";
  if (text == "auto") return std::nullopt;
  if (text == "cpu") return Device::cpu();
  if (text == "cuda") return Device::cuda();
  if (text.starts_with(kNumbered)) {
    int index = 0;
    const char* end = text.data() + text.size();
    const std::from_chars_result read = std::from_chars(text.data() + kNumbered.size(), end, index);
    if (read.ec == std::errc() && read.ptr == end && index >= 0) return Device::cuda(index);
  }
  fail(ErrorKind::kInvalidArgument, "the device is {}, but must be auto, cpu, cuda or cuda:N", quote(text));
}

}  // namespace steppe

#include "plan/executable.h"

#include "base/dtype.h"
#include "base/fail.h"

namespace steppe {

void require_fit(const Destination& destination, DType dtype, const std::vector<std::int64_t>& shape) {
  const std::optional<Tensor>& into = destination.into;
  if (!into || (into->dtype() == dtype && into->shape() == shape)) return;
  fail(ErrorKind::kInvalidArgument, "output {} is {}, but the memory given for it is {}", quote(destination.name),
       describe(dtype, shape), describe(into->dtype(), into->shape()));
}

Tensor allocate_for(const Destination& destination, DType dtype, const std::vector<std::int64_t>& shape) {
  Tensor memory = (*destination.allocate)(dtype, shape);
  require_fit({.into = memory, .name = destination.name}, dtype, shape);
  if (memory.device() != destination.device) {
    fail(ErrorKind::kInvalidArgument, "output {} was asked for on {}, but the memory given for it is on {}",
         quote(destination.name), name_of(destination.device), name_of(memory.device()));
  }
  return memory;
}

bool overlap(const Tensor& a, const Tensor& b) {
  if (a.device() != b.device() || a.size() == 0 || b.size() == 0) return false;
  const std::less<> before;
  return before(a.data_as<char>(), b.data_as<char>() + b.bytes()) &&
         before(b.data_as<char>(), a.data_as<char>() + a.bytes());
}

OrReplan<EnqueuedRun> Executable::enqueue(const std::vector<Tensor>& /*inputs*/,
                                          const std::vector<Destination>& /*outputs*/,
                                          const Submission& /*submission*/) {
  fail(ErrorKind::kInternal, "internal error: this back end has no streams. Please report this.");
}

}  // namespace steppe

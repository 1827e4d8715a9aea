#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "api.h"
#include "copier.h"

namespace steppe::triton {

struct RequestInput {
  DType dtype;
  Shape shape;
  std::int64_t size;
  /// Its bytes, in order. A body that came over HTTP is in many pieces.
  std::vector<Buffer> pieces;
};

/// Nanoseconds on the steady clock, for Triton's statistics.
struct Times {
  std::uint64_t start = 0;
  std::uint64_t run_start = 0;
  std::uint64_t run_end = 0;
};

std::uint64_t now();

/// One of Triton's requests. `answer` or `refuse` ends it, and its buffers then go back to Triton.
class Request {
 public:
  Request(api::Instance* instance, api::Request* handle) : instance_(instance), handle_(handle) {}

  /// Fills `inputs` and `outputs`. Fails if the request is malformed.
  void read(Device preferred);
  /// Whether the client takes the output in GPU memory, as with CUDA shared memory or in an ensemble.
  bool wants_on_gpu(const std::string& output, Device gpu) const;

  /// These give the memory to fill.
  Buffer add_output(const std::string& name, DType dtype, const Shape& shape, Device preferred);
  Buffer add_state(const std::string& name, DType dtype, const Shape& shape, Device preferred);

  /// Commits the states, and sends the outputs.
  void answer(const Times& times) noexcept;
  void refuse(const std::exception& error) noexcept;

  std::map<std::string, RequestInput> inputs;
  std::set<std::string> outputs;

 private:
  /// Takes `error`, which is null for success.
  void end(api::Error* error, const Times& times) noexcept;

  api::Instance* instance_;
  api::Request* handle_;
  api::Response* response_ = nullptr;
  std::vector<api::State*> states_;
};

}  // namespace steppe::triton

// Joins requests into one run's inputs, and splits that run's outputs among them.
#pragma once

#include <span>
#include <vector>

#include "config.h"
#include "copier.h"
#include "request.h"
#include "steppe/session.h"

namespace steppe::triton {

using Batch = std::span<Request* const>;

/// One request's share of an output.
struct Part {
  Shape shape;
  Buffer buffer;
};

/// Whether two requests have the same inputs, with shapes that differ only where the batching allows it.
bool can_join(const Request& one, const Request& other, const Batching& batching);

std::int64_t rows_in(Batch batch, const Batching& batching);

std::vector<NamedTensor> join_inputs(Batch batch, const Batching& batching, Device device, Copier& copier);

/// The states, and each output that any request asks for.
std::vector<OutputRequest> wanted_outputs(Batch batch, const Batching& batching, Device device);

/// A part for each request. Fails unless the parts make up the whole output.
std::vector<Part> split_output(const NamedTensor& output, Batch batch, const Batching& batching);

}  // namespace steppe::triton

// A model's configuration, which Triton gives as JSON with the fields of config.pbtxt.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "api.h"
#include "steppe/model.h"

namespace steppe::triton {

/// An input that the backend makes from the shapes of a ragged input.
struct BatchInput {
  std::string name;
  std::string kind;  ///< Such as "BATCH_ELEMENT_COUNT".
  std::string source;
  DType dtype;
};

/// An output whose part for each request has that request's extents of an input.
struct BatchOutput {
  std::string source;
  Shape shape;  ///< With the batch axis. The source gives each extent that is -1.
};

/// How requests become a run's inputs, and its outputs become responses.
struct Batching {
  /// Whether the first axis of each tensor counts a request's rows.
  bool is_on = false;
  /// Triton gives these the shape [1], since it has no scalars.
  std::set<std::string> scalar_inputs;
  /// These are flattened before they are joined.
  std::set<std::string> ragged_inputs;
  std::vector<BatchInput> batch_inputs;
  std::map<std::string, BatchOutput> batch_outputs;
  /// The outputs that Triton keeps for a sequence's next request.
  std::vector<std::string> states;
};

/// The inputs that no client sends: a sequence's controls and states, and the batch inputs.
std::set<std::string> implicit_inputs(const Json& config);
std::vector<std::string> state_outputs(const Json& config);

/// The shape that an entry of `input` or `output` gives the model's tensor, without the batch axis.
Shape shape_of_entry(const Json& entry);

/// The model's input, optional input or output of that name. Fails if there is none, or Triton cannot carry it.
const ValueInfo& find_input(const ModelInfo& model, const std::string& name);
const ValueInfo& find_output(const ModelInfo& model, const std::string& name);

/// Fails if the configuration does not fit the model.
Batching read_batching(const Json& config, const ModelInfo& model);

}  // namespace steppe::triton

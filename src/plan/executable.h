#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "plan/replan.h"
#include "steppe/session.h"

namespace steppe {

/// Where a run puts one of the graph's outputs.
struct Destination {
  bool wanted = false;
  Device device;
  std::optional<Tensor> into;
  std::string name;
  /// In place of `into`: the memory of this input is the destination. The run may use it if that is safe.
  std::optional<int> over_input;
  /// For a GPU's run only. The memory that it gives may overlap an input.
  const decltype(OutputRequest::allocate)* allocate = nullptr;
};

/// Fails unless `destination.into`, if there is one, has this type and shape.
void require_fit(const Destination& destination, DType dtype, const std::vector<std::int64_t>& shape);

/// The memory from `destination.allocate`. Fails unless it is what was asked for.
Tensor allocate_for(const Destination& destination, DType dtype, const std::vector<std::int64_t>& shape);
/// Whether they share a byte.
bool overlap(const Tensor& a, const Tensor& b);

class RunHandle::State {
 public:
  virtual ~State() = default;
  virtual bool is_done() = 0;
  virtual void wait() = 0;
};

/// Copies a run's result to `request.into`, or else to new memory on `request.device`, and returns the copy.
using Transfer = std::function<Tensor(const Tensor& result, const OutputRequest& request)>;

/// What a run on the caller's stream needs besides its tensors.
struct Submission {
  void* stream = nullptr;
  /// Makes the caller's outputs of the run's results.
  std::function<std::vector<Tensor>(std::vector<Tensor> results, const Transfer& transfer)> deliver;
  /// The last input is a key that differs in each run.
  bool has_random_key = false;
};

/// A plan made ready by a back end, with its weights in place.
class Executable {
 public:
  virtual ~Executable() = default;

  virtual const Plan& plan() const = 0;
  /// Makes a `Run` and takes it to its end. Safe to call from several threads at once.
  ///
  /// `inputs` follow the graph's, and have been checked against its types
  /// and constant extents; they and the destinations are in host memory or on the executable's own device, and do not
  /// overlap.
  virtual OrReplan<std::vector<Tensor>> run(const std::vector<Tensor>& inputs,
                                            const std::vector<Destination>& outputs) = 0;
  /// As `run`, on the caller's stream and with no wait for the end. Only for a GPU, where all the destinations are.
  virtual OrReplan<EnqueuedRun> enqueue(const std::vector<Tensor>& inputs, const std::vector<Destination>& outputs,
                                        const Submission& submission);
  /// Gives back the memory that it keeps between runs.
  virtual void release_idle_memory() = 0;
  /// Adds its own counts to `stats`.
  virtual void count(SessionStats& stats) const = 0;
};

}  // namespace steppe

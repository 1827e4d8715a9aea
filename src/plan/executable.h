#pragma once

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
};

/// Fails unless `destination.into`, if there is one, has this type and shape.
void require_fit(const Destination& destination, DType dtype, const std::vector<std::int64_t>& shape);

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
  /// Gives back the memory that it keeps between runs.
  virtual void release_idle_memory() = 0;
  /// Adds its own counts to `stats`.
  virtual void count(SessionStats& stats) const = 0;
};

}  // namespace steppe

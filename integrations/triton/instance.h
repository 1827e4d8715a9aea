#pragma once

#include <memory>
#include <span>

#include "batch.h"
#include "served_model.h"

namespace steppe::triton {

/// One of a model's instances. Triton gives it one batch at a time.
class Instance {
 public:
  Instance(api::Instance* handle, ServedModel& model);

  /// Ends every request with its answer or its own error. If it throws, it has ended none.
  void execute(std::span<api::Request*> handles);

 private:
  struct Result;

  void serve(Batch batch) noexcept;
  Result run(Batch batch);
  void respond(Batch batch, const Result& result) noexcept;

  api::Instance* handle_;
  const ServedModel& model_;
  const std::shared_ptr<const Session> session_;
  Copier copier_;
};

}  // namespace steppe::triton

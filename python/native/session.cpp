#include "steppe/session.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "interruptible.h"
#include "steppe/explain.h"
#include "steppe/measure.h"

namespace steppe::python {
namespace {

/// Returns the result of `run`, which `profiler` records if there is one.
template <class Run>
auto maybe_profiled(SessionProfiler* profiler, const std::vector<NamedTensor>& inputs, const Run& run) {
  if (profiler == nullptr) return run();
  decltype(run()) results;
  profiler->record(inputs, [&] { results = run(); });
  return results;
}

void* stream_at(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): Python has no other way to pass it.
}

/// A run's arguments, kept in the form that the session takes, so that a run converts nothing.
class Binding {
 public:
  void bind_input(nb::handle name, const Tensor& tensor) {
    require_idle();
    place(inputs_, {from_python(name), tensor});
  }

  void bind_output(nb::handle name, Device device, std::optional<Tensor> into) {
    clear_results();
    place(requests_, {from_python(name), device, std::move(into)});
  }

  void clear_inputs() {
    require_idle();
    inputs_.clear();
  }

  void clear_outputs() {
    clear_results();
    requests_.clear();
  }

  void run(const Session& session, nb::handle options, SessionProfiler* profiler) {
    results_ = start(options, profiler, [&] { return session.run(inputs_, requests_); });
  }

  RunHandle enqueue(const Session& session, std::uintptr_t stream, nb::handle options, SessionProfiler* profiler) {
    EnqueuedRun queued =
        start(options, profiler, [&] { return session.enqueue(inputs_, requests_, stream_at(stream)); });
    results_ = std::move(queued.outputs);
    return queued.handle;
  }

  std::vector<Tensor> results() const {
    require_idle();
    if (results_.size() == requests_.size()) return results_;
    std::vector<Tensor> buffers;
    for (const OutputRequest& request : requests_) {
      if (!request.into) {
        throw Error(ErrorKind::kInvalidArgument, "the binding has no outputs yet; they come from run_with_iobinding");
      }
      buffers.push_back(*request.into);
    }
    return buffers;
  }

 private:
  template <class Entry>
  static void place(std::vector<Entry>& entries, Entry entry) {
    const auto known = std::ranges::find(entries, entry.name, &Entry::name);
    if (known == entries.end()) {
      entries.push_back(std::move(entry));
    } else {
      *known = std::move(entry);
    }
  }

  template <class Run>
  std::invoke_result_t<Run> start(nb::handle options, SessionProfiler* profiler, const Run& run) {
    // Freed first, the last run's outputs come back from the pool, and a recorded graph meets the same addresses.
    clear_results();
    if (requests_.empty()) {
      throw Error(ErrorKind::kInvalidArgument, "the binding has no outputs; call bind_output for at least one");
    }
    running_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> reset(&running_, [](bool* flag) { *flag = false; });
    const Interruptible unlocked(options);
    return maybe_profiled(profiler, inputs_, run);
  }

  void require_idle() const {
    if (running_) {
      throw Error(ErrorKind::kInvalidArgument, "another thread is running this binding; give each thread its own");
    }
  }

  void clear_results() {
    require_idle();
    results_.clear();
  }

  std::vector<NamedTensor> inputs_;
  std::vector<OutputRequest> requests_;
  std::vector<Tensor> results_;
  bool running_ = false;  ///< Guarded by the GIL.
};

nb::object describe_shape(const ValueInfo& value) {
  if (!value.shape) return nb::none();
  nb::list dims;
  for (const DeclaredDim& dim : *value.shape) {
    if (dim.extent) {
      dims.append(*dim.extent);
    } else if (!dim.name.empty()) {
      dims.append(to_python(dim.name));
    } else {
      dims.append(nb::none());
    }
  }
  return dims;
}

/// For each value that is not a plain tensor, its container and its narrow type.
nb::dict describe_special(std::initializer_list<std::vector<ValueInfo>> lists) {
  nb::dict result;
  for (const std::vector<ValueInfo>& values : lists) {
    for (const ValueInfo& value : values) {
      if (value.container == Container::kNone && value.narrow_type == 0) continue;
      result[to_python(value.name)] = nb::make_tuple(static_cast<int>(value.container), value.narrow_type);
    }
  }
  return result;
}

nb::dict describe_metadata(const Model& model) {
  const ModelInfo& info = model.info();
  nb::dict custom;
  for (const auto& [key, value] : info.metadata) custom[to_python(key)] = to_python(value);
  nb::dict result;
  result["producer_name"] = to_python(info.producer);
  result["graph_name"] = to_python(info.graph_name);
  result["domain"] = to_python(info.domain);
  result["description"] = to_python(info.description);
  result["graph_description"] = to_python(info.graph_description);
  result["version"] = info.model_version;
  result["custom_metadata_map"] = custom;
  return result;
}

nb::dict describe_stats(const Session& session) {
  const SessionStats stats = session.stats();
  nb::dict result;
  result["plans"] = stats.plans;
  result["kernels_compiled"] = stats.kernels_compiled;
  result["kernels_from_cache"] = stats.kernels_from_cache;
  result["direct_runs"] = stats.direct_runs;
  result["graph_runs"] = stats.graph_runs;
  result["graphs_held"] = stats.graphs_held;
  result["weight_bytes"] = stats.weight_bytes;
  result["arena_bytes"] = stats.arena_bytes;
  return result;
}

Model open_model(const nb::bytes& path, const nb::bytes& data_folder) {
  const std::string name(path.c_str(), path.size());
  const std::string folder(data_folder.c_str(), data_folder.size());
  const Interruptible unlocked;
  return Model::open(name, folder);
}

Model parse_model(const nb::bytes& bytes, const nb::bytes& data_folder) {
  std::string copy(bytes.c_str(), bytes.size());
  const std::string folder(data_folder.c_str(), data_folder.size());
  const Interruptible unlocked;
  return Model::from_bytes(std::move(copy), folder);
}

Session load_session(const Model& model, std::optional<Device> device, std::string_view precision, int threads,
                     const nb::bytes& cache_dir, std::size_t gpu_mem_limit, const nb::list& keep_fp32) {
  const SessionOptions options{device,        parse_precision(precision),
                               threads,       std::string(cache_dir.c_str(), cache_dir.size()),
                               gpu_mem_limit, names_from_python(keep_fp32)};
  const Interruptible unlocked;
  return Session(model, options);
}

std::vector<OutputRequest> requests_for(const Session& session, const nb::list& output_names, bool on_device) {
  std::vector<OutputRequest> requests;
  const Device device = on_device ? session.device() : Device::cpu();
  for (const nb::handle name : output_names) requests.push_back({from_python(name), device, std::nullopt});
  return requests;
}

std::vector<Tensor> run_session(const Session& session, const nb::list& output_names, const nb::dict& feed,
                                nb::handle options, bool on_device, SessionProfiler* profiler) {
  const std::vector<NamedTensor> inputs = feed_from_python(feed);
  const std::vector<OutputRequest> requests = requests_for(session, output_names, on_device);
  const Interruptible unlocked(options);
  return maybe_profiled(profiler, inputs,
                        [&] { return requests.empty() ? session.run(inputs) : session.run(inputs, requests); });
}

std::pair<std::vector<Tensor>, RunHandle> enqueue_session(const Session& session, const nb::list& output_names,
                                                          const nb::dict& feed, std::uintptr_t stream,
                                                          nb::handle options, bool on_device,
                                                          SessionProfiler* profiler) {
  const std::vector<NamedTensor> inputs = feed_from_python(feed);
  const std::vector<OutputRequest> requests = requests_for(session, output_names, on_device);
  const Interruptible unlocked(options);
  EnqueuedRun queued =
      maybe_profiled(profiler, inputs, [&] { return session.enqueue(inputs, requests, stream_at(stream)); });
  return {std::move(queued.outputs), std::move(queued.handle)};
}

void wait_for_run(const RunHandle& handle, nb::handle options) {
  const Interruptible unlocked(options);
  handle.wait();
}

void warm_up_session(const Session& session, const nb::dict& shapes, const nb::dict& examples) {
  const auto extents = shapes_from_python(shapes);
  const std::vector<NamedTensor> inputs = feed_from_python(examples);
  const Interruptible unlocked;
  session.warm_up(extents, inputs);
}

void release_session_memory(const Session& session) {
  const Interruptible unlocked;
  session.release_memory();
}

std::string explain_as_json(const Model& model, const std::string& target, std::string_view precision,
                            const nb::dict& shapes, bool compile, const nb::list& keep_fp32) {
  const ExplainOptions options{target, parse_precision(precision), shapes_from_python(shapes), compile,
                               names_from_python(keep_fp32)};
  const Interruptible unlocked;
  return to_json(explain(model, options));
}

}  // namespace

nb::list describe_values(const std::vector<ValueInfo>& values) {
  nb::list result;
  for (const ValueInfo& value : values) {
    const nb::object dtype = value.dtype ? nb::cast(name_of(*value.dtype)) : nb::none();
    result.append(nb::make_tuple(to_python(value.name), dtype, describe_shape(value)));
  }
  return result;
}

std::vector<std::string> names_from_python(const nb::list& names) {
  std::vector<std::string> result;
  for (const nb::handle name : names) result.push_back(from_python(name));
  return result;
}

std::map<std::string, std::vector<std::int64_t>> shapes_from_python(const nb::dict& shapes) {
  std::map<std::string, std::vector<std::int64_t>> result;
  for (const auto entry : shapes) result[from_python(entry.first)] = nb::cast<std::vector<std::int64_t>>(entry.second);
  return result;
}

std::vector<NamedTensor> feed_from_python(const nb::dict& feed) {
  std::vector<NamedTensor> inputs;
  for (const auto entry : feed) inputs.push_back({from_python(entry.first), nb::cast<const Tensor&>(entry.second)});
  return inputs;
}

void bind_session(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def_static("open", open_model)
      .def_static("from_bytes", parse_model)
      .def("with_functions", &Model::with_functions)
      .def("special_inputs",
           [](const Model& model) {
             return describe_special({model.info().inputs, model.info().optional_inputs});
           })
      .def("special_outputs", [](const Model& model) { return describe_special({model.info().outputs}); })
      .def("inputs", [](const Model& model) { return describe_values(model.info().inputs); })
      .def("optional_inputs", [](const Model& model) { return describe_values(model.info().optional_inputs); })
      .def("outputs", [](const Model& model) { return describe_values(model.info().outputs); })
      .def("metadata", describe_metadata)
      .def("explain", explain_as_json);

  nb::class_<Session>(module, "Session")
      .def_static("load", load_session, nb::arg("model"), nb::arg("device").none(), nb::arg("precision"),
                  nb::arg("threads"), nb::arg("cache_dir"), nb::arg("gpu_mem_limit"), nb::arg("keep_fp32"))
      .def_prop_ro("device", &Session::device)
      .def_prop_ro("device_reason", [](const Session& session) { return to_python(session.device_reason()); })
      .def_prop_ro("precision", [](const Session& session) { return name_of(session.precision()); })
      .def("stats", describe_stats)
      .def("warm_up", warm_up_session)
      .def("release_memory", release_session_memory)
      .def("enqueue", enqueue_session, nb::arg("output_names"), nb::arg("feed"), nb::arg("stream"),
           nb::arg("options").none(), nb::arg("on_device"), nb::arg("profiler").none())
      .def("run", run_session, nb::arg("output_names"), nb::arg("feed"), nb::arg("options").none(),
           nb::arg("on_device"), nb::arg("profiler").none());

  nb::class_<RunHandle>(module, "RunHandle")
      .def("is_done", &RunHandle::is_done, nb::call_guard<Unlocked>())
      .def("wait", wait_for_run, nb::arg("options").none());

  nb::class_<Binding>(module, "Binding")
      .def(nb::init<>())
      .def("bind_input", &Binding::bind_input)
      .def("bind_output", &Binding::bind_output, nb::arg("name"), nb::arg("device"), nb::arg("into").none())
      .def("clear_inputs", &Binding::clear_inputs)
      .def("clear_outputs", &Binding::clear_outputs)
      .def("run", &Binding::run, nb::arg("session"), nb::arg("options").none(), nb::arg("profiler").none())
      .def("enqueue", &Binding::enqueue, nb::arg("session"), nb::arg("stream"), nb::arg("options").none(),
           nb::arg("profiler").none())
      .def("results", &Binding::results);
}

}  // namespace steppe::python

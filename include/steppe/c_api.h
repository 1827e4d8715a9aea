// Steppe's C interface, for C99 and later. It is stable: releases add functions, options and constants, and change no
// signature, value or layout that is here. Text is UTF-8 and ends in a null character.
#ifndef STEPPE_C_API_H
#define STEPPE_C_API_H

#include <stddef.h>
#include <stdint.h>

#include "steppe/export.h"

#ifdef __cplusplus
extern "C" {
#endif
// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

/// What a function that can fail returns. `steppe_last_error` says more.
typedef int32_t SteppeStatus;
enum {
  STEPPE_OK = 0,
  STEPPE_NO_SUCH_FILE = 1,      ///< A file is missing or cannot be read.
  STEPPE_INVALID_MODEL = 2,     ///< The file is not ONNX, is cut off, or describes an impossible graph.
  STEPPE_UNSUPPORTED = 3,       ///< Valid ONNX that Steppe does not run.
  STEPPE_INVALID_ARGUMENT = 4,  ///< A wrong input or option. The session stays usable.
  STEPPE_RUN_FAILED = 5,        ///< The data made a node fail, as a bad index does. The session stays usable.
  STEPPE_DEVICE_FAILED = 6,     ///< The GPU, its driver or NVRTC is missing or failed.
  STEPPE_OUT_OF_MEMORY = 7,
  STEPPE_INTERNAL_ERROR = 8  ///< A bug in Steppe.
};

/// Element types, with the numbers of ONNX's TensorProto.DataType.
enum {
  STEPPE_FLOAT32 = 1,
  STEPPE_UINT8 = 2,
  STEPPE_INT8 = 3,
  STEPPE_UINT16 = 4,
  STEPPE_INT16 = 5,
  STEPPE_INT32 = 6,
  STEPPE_INT64 = 7,
  STEPPE_BOOL = 9,
  STEPPE_FLOAT16 = 10,
  STEPPE_FLOAT64 = 11,
  STEPPE_UINT32 = 12,
  STEPPE_UINT64 = 13,
  STEPPE_BFLOAT16 = 16
};

/// Devices. GPU n is `STEPPE_CUDA + n`.
enum { STEPPE_CPU = 0, STEPPE_CUDA = 1 };

/// A type, a rank or an extent that a model's file leaves open.
enum { STEPPE_OPEN = -1 };

/// Describes a dense row-major array, and owns nothing.
typedef struct SteppeTensor {
  const char* name;
  void* data;
  const int64_t* shape;
  int32_t rank;
  int32_t type;
  int32_t device;
} SteppeTensor;

/// The keys are "device", "precision", "threads", "cache_dir", "external_data_dir", "gpu_mem_limit" and "keep_fp32".
typedef struct SteppeOption {
  const char* key;
  const char* value;
} SteppeOption;

/// A model made ready for one device. Several threads may run it at once.
typedef struct SteppeSession SteppeSession;
/// The results of one run. They may outlive their session.
typedef struct SteppeOutputs SteppeOutputs;

/// Such as "0.1.0".
STEPPE_API const char* steppe_version(void);
/// The message of this thread's latest failure, which lasts until its next; "" if it has had none.
STEPPE_API const char* steppe_last_error(void);

/// Loads an ONNX file. On failure, `*session` is null.
STEPPE_API SteppeStatus steppe_session_open(const char* path, const SteppeOption* options, size_t option_count,
                                            SteppeSession** session);
/// The same, from a copy of a file's bytes.
STEPPE_API SteppeStatus steppe_session_from_bytes(const void* bytes, size_t size, const SteppeOption* options,
                                                  size_t option_count, SteppeSession** session);
/// No other call may be using the session. It waits for the runs that were enqueued. Null is allowed.
STEPPE_API void steppe_session_release(SteppeSession* session);

/// Where the session runs.
STEPPE_API int32_t steppe_session_device(const SteppeSession* session);
/// A required input as the file declares it, with no data; null past the last. It lasts as long as the session.
STEPPE_API const SteppeTensor* steppe_session_input(const SteppeSession* session, size_t index);
/// The same, for an output.
STEPPE_API const SteppeTensor* steppe_session_output(const SteppeSession* session, size_t index);
/// A count since the session was made, such as "kernels_compiled".
STEPPE_API SteppeStatus steppe_session_stat(const SteppeSession* session, const char* name, int64_t* value);

/// Runs the model and waits. Inputs are only read, from host memory or the session's GPU.
///
/// With no requests, it gives every output, in host memory. Otherwise each request names an output and its device. One
/// with data, which must have the output's type and shape, is filled; one with none gets new memory.
/// On failure, `*outputs` is null.
STEPPE_API SteppeStatus steppe_session_run(const SteppeSession* session, const SteppeTensor* inputs, size_t input_count,
                                           const SteppeTensor* requests, size_t request_count, SteppeOutputs** outputs);
/// Queues a run on `stream`, a cudaStream_t or CUstream. It waits only where the model reads a value back. If the
/// stream is being captured, the run joins that CUDA graph. On the CPU the run has ended when this returns.
///
/// The arguments are those of `steppe_session_run`, but with no requests every output is on the session's device. The
/// caller keeps the memory that it gave until the run ends. Outputs on the GPU are ready for later work on the stream,
/// and those in host memory after `steppe_outputs_wait`.
STEPPE_API SteppeStatus steppe_session_enqueue(const SteppeSession* session, const SteppeTensor* inputs,
                                               size_t input_count, const SteppeTensor* requests, size_t request_count,
                                               void* stream, SteppeOutputs** outputs);
/// Waits for the run, and returns its error if it had one. For a captured run it does not wait, and returns an error of
/// the replays that have ended since the last call.
STEPPE_API SteppeStatus steppe_outputs_wait(const SteppeOutputs* outputs);
/// Sets `*is_done` to 1 if `steppe_outputs_wait` would return at once, and otherwise to 0.
STEPPE_API SteppeStatus steppe_outputs_query(const SteppeOutputs* outputs, int32_t* is_done);
/// Prepares the plan, memory and CUDA graphs for inputs like these, by running the model. An input with no data stands
/// for zeros of its shape, and its type and device are not read. An input with a fixed shape need not be listed.
STEPPE_API SteppeStatus steppe_session_warm_up(const SteppeSession* session, const SteppeTensor* inputs,
                                               size_t input_count);
/// Frees the memory and CUDA graphs that the session keeps between runs. Weights stay, and runs under way go on.
STEPPE_API SteppeStatus steppe_session_release_memory(const SteppeSession* session);
/// In the order of the requests, or else of the model; null past the last. It lasts as long as `outputs`.
STEPPE_API const SteppeTensor* steppe_outputs_get(const SteppeOutputs* outputs, size_t index);
/// It does not wait for an enqueued run. Null is allowed.
STEPPE_API void steppe_outputs_release(SteppeOutputs* outputs);

/// Copies between two tensors of one type and shape, on any devices, and waits for the copy. Their names are not read.
STEPPE_API SteppeStatus steppe_copy(const SteppeTensor* from, const SteppeTensor* to);

// NOLINTEND(modernize-use-using, readability-identifier-naming)
#ifdef __cplusplus
}
#endif

#endif

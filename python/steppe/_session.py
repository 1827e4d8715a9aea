"""A model made ready for one device."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn, TypeVar

from . import _arrays, _native, _options, _profiling, _providers, errors
from ._binding import IOBinding
from ._compatibility import SessionCompatibility
from ._model import (
    Functions,
    ModelMetadata,
    ModelSource,
    NodeArg,
    NodeNames,
    input_shapes,
    node_args,
    node_names,
    open_model,
    with_functions,
)
from ._options import RunOptions, SessionOptions
from ._special_values import SpecialValues
from ._streams import RunHandle, stream_number
from ._value import OrtValue

_MOST_THREADS = 4096
_Result = TypeVar("_Result")


def _run_with_options(session: _native.Session, run_options: RunOptions | None, run: Callable[[], _Result]) -> _Result:
    if run_options is None:
        return run()
    if run_options.terminate:
        raise errors.RuntimeException("the run did not start, because RunOptions.terminate is set")
    shrinks_arena = _options.shrinks_arena(run_options, str(session.device))
    try:
        return run()
    finally:
        if shrinks_arena:
            session.release_memory()


def _reject_arguments(output_names: object, input_feed: object) -> NoReturn:
    if isinstance(output_names, str):
        raise errors.InvalidArgument(f"output_names is the str {output_names!r}, but must be a list of names")
    raise errors.InvalidArgument(
        f"input_feed has type {type(input_feed).__name__}, but must be a dict from input names to arrays"
    )


def _waits(session: _native.Session, run_options: RunOptions | None) -> bool:
    """For a run on `user_compute_stream`. An arena can be freed only once its run has ended."""
    if run_options is None or not _options.skips_wait(run_options):
        return True
    return _options.shrinks_arena(run_options, str(session.device))


class InferenceSession(SessionCompatibility):
    """Loads a model on one device. Several threads may run it at once.

    With no providers, the device is the first usable GPU or else the CPU. Otherwise the first provider decides.
    With no usable GPU, CUDA is an error unless the CPU comes later in the list, which gives a warning.

    `precision` is "tf32" (the default), "fp32", "fp16", "bf16" or "auto".
    `keep_fp32` names nodes that stay exact float32 whatever the precision. Both may also be given as options of
    the provider. `functions` are ONNX functions that define operators of your own.
    """

    _announces_profiles = False

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: _providers.Providers | None = None,
        provider_options: Sequence[_providers.Options] | None = None,
        *,
        precision: str | None = None,
        keep_fp32: NodeNames | None = None,
        functions: Functions | None = None,
        **onnxruntime_keywords: object,
    ) -> None:
        if sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            raise errors.InvalidArgument(
                f"sess_options has type {type(sess_options).__name__}, but must be a SessionOptions"
            )
        self._sess_options = sess_options or SessionOptions()
        _options.review(self._sess_options, onnxruntime_keywords)
        self._precision = precision
        self._keep_fp32 = node_names(keep_fp32, "keep_fp32")
        model = open_model(path_or_bytes, _options.data_folder(self._sess_options))
        self._model = _options.with_initializers(model, self._sess_options)
        # Optimum and others read it, as ONNX Runtime's sessions have it.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, (str, os.PathLike)) else None
        self._inputs_with_defaults = {name for name, _, _ in self._model.optional_inputs()}
        self._recording: _profiling.Recording | None = None
        self._model = with_functions(self._model, functions)
        self._special = SpecialValues(self._model)
        self._input_types = {name: dtype for name, dtype, _ in self._model.inputs() + self._model.optional_inputs()}
        self._output_names = [name for name, _, _ in self._model.outputs()]
        self._open(providers, provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, _arrays.TensorLike],
        run_options: RunOptions | None = None,
    ) -> list[_arrays.Array]:
        """Returns the named outputs, or all of them for None, as new arrays. Releases the GIL meanwhile.

        A sequence is a list of arrays, and an empty optional is None.
        An input is an array, an `OrtValue`, or any tensor with DLPack, in host memory or on the session's GPU.
        None leaves an input that has a default as it is.
        """
        if self._special and hasattr(input_feed, "items") and not isinstance(output_names, str):
            return self._special.run(
                lambda names, feed: self._run_arrays(names, feed, run_options), output_names, input_feed
            )
        return self._run_arrays(output_names, input_feed, run_options)

    def run_on_device(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, _arrays.TensorLike],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but the outputs stay on the session's device, for `torch.from_dlpack` or another run."""
        if (stream := self._stream) is not None:
            waits = _waits(self._session, run_options)
            tensors, handle = self._enqueue_tensors(output_names, input_feed, stream, run_options, True, waits)
            return [OrtValue._from_run(tensor, handle) for tensor in tensors]
        return [
            OrtValue(tensor)
            for tensor in self._run_tensors(output_names or self._output_names, input_feed, run_options, True)
        ]

    def enqueue(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, _arrays.TensorLike], stream: object
    ) -> tuple[list[OrtValue], RunHandle]:
        """As `run_on_device`, but queues the run on a CUDA stream and returns. The handle waits and raises its error.

        `stream` is PyTorch's or CuPy's, or an address. The outputs are ready for later work on it. If it is being
        captured, the run joins that CUDA graph. The call waits only where the model reads a value back.
        """
        tensors, handle = self._enqueue_tensors(output_names, input_feed, stream_number(stream), None, True, False)
        return [OrtValue._from_run(tensor, handle) for tensor in tensors], handle

    def enqueue_with_iobinding(self, iobinding: IOBinding, stream: object) -> RunHandle:
        """As `enqueue`, on the bound inputs and outputs. Outputs in host memory are filled by the handle's `wait`."""
        session, profiler = self._runner
        return iobinding._enqueue(session, stream_number(stream), None, profiler)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs on the bound inputs and waits for the bound outputs. Releases the GIL meanwhile.

        On `user_compute_stream`, the run option `disable_synchronize_execution_providers` leaves out the wait.
        """
        session, profiler = self._runner
        if self._stream is not None:
            waits = _waits(session, run_options)
            run = partial(iobinding._run_on, self._stream, session, run_options, profiler, waits)
            _run_with_options(session, run_options, run)
        elif run_options is None:
            iobinding._run(session, None, profiler)
        else:
            _run_with_options(session, run_options, partial(iobinding._run, session, run_options, profiler))

    def warm_up(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        examples: Mapping[str, _arrays.TensorLike] | None = None,
    ) -> None:
        """Prepares the plan, memory and CUDA graphs for inputs of these shapes, by running the model on zeros.

        An input with a fixed shape need not be named. `examples` are for inputs that cannot be zeros.
        """
        self._session.warm_up(input_shapes(shapes), self._to_tensors(examples or {}))

    def release_memory(self) -> None:
        """Frees the memory and CUDA graphs that the session keeps between runs. Weights stay."""
        self._session.release_memory()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must feed."""
        return self._special.declared_inputs(node_args(self._model.inputs()))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs with a default in the file, which a run may replace."""
        return self._special.declared_inputs(node_args(self._model.optional_inputs()))

    def get_outputs(self) -> list[NodeArg]:
        return self._special.declared_outputs(node_args(self._model.outputs()))

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._model.metadata())

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The one provider that runs the whole model."""
        return [_providers.CUDA if self._session.device.is_cuda else _providers.CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        device = self._session.device
        if not device.is_cuda:
            return {_providers.CPU: dict(self._given_options)}
        return {_providers.CUDA: {**self._given_options, "device_id": str(device.index), "precision": self.precision}}

    def set_providers(
        self,
        providers: _providers.Providers | None = None,
        provider_options: Sequence[_providers.Options] | None = None,
    ) -> None:
        """Loads the model again for other providers. If that fails, the session stays as it was."""
        self._open(providers, provider_options)

    def end_profiling(self) -> str:
        """Stops recording, writes the profile for `steppe report`, and returns its path, or "" if there is none."""
        recording, self._recording = self._recording, None
        # Later runs still pass through the profiler, so that none overlaps a run that it is recording.
        return "" if recording is None else recording.end()

    def get_profiling_start_time_ns(self) -> int:
        """When recording began, on the clock of `time.time_ns`; 0 if the session is not recording."""
        return 0 if self._recording is None else self._recording.start_ns

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return str(self._session.device)

    @property
    def device_reason(self) -> str:
        """Why the session is on its device, in words."""
        return self._session.device_reason

    @property
    def precision(self) -> str:
        return self._session.precision

    def stats(self) -> dict[str, int]:
        """Counts of plans, compilations, runs and bytes since the session was made."""
        return self._session.stats()

    def _run_arrays(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, _arrays.TensorLike],
        run_options: RunOptions | None,
    ) -> list[_arrays.Array]:
        return [_arrays.to_array(tensor) for tensor in self._run_tensors(output_names, input_feed, run_options, False)]

    def _run_tensors(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, _arrays.TensorLike],
        run_options: RunOptions | None,
        on_device: bool,
    ) -> list[_native.Tensor]:
        if self._stream is not None:
            return self._enqueue_tensors(output_names, input_feed, self._stream, run_options, on_device, True)[0]
        if isinstance(output_names, str) or not hasattr(input_feed, "items"):
            _reject_arguments(output_names, input_feed)
        feed, names = self._to_tensors(input_feed), list(output_names or ())
        session, profiler = self._runner
        if run_options is None:
            return session.run(names, feed, None, on_device, profiler)
        run = partial(session.run, names, feed, run_options, on_device, profiler)
        return _run_with_options(session, run_options, run)

    def _enqueue_tensors(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, _arrays.TensorLike],
        stream: int,
        run_options: RunOptions | None,
        on_device: bool,
        waits: bool,
    ) -> tuple[list[_native.Tensor], RunHandle]:
        if isinstance(output_names, str) or not hasattr(input_feed, "items"):
            _reject_arguments(output_names, input_feed)
        feed, names = self._to_tensors(input_feed, stream), list(output_names or self._output_names)
        session, profiler = self._runner

        def run() -> tuple[list[_native.Tensor], RunHandle]:
            tensors, handle = session.enqueue(names, feed, stream, run_options, on_device, profiler)
            if waits:
                handle.wait(run_options)
            return tensors, RunHandle(handle, stream)

        return _run_with_options(session, run_options, run)

    def _to_tensors(
        self, input_feed: Mapping[str, _arrays.TensorLike], stream: int | None = None
    ) -> dict[str, _native.Tensor]:
        types = self._input_types
        return {
            name: value._ready(stream)
            if isinstance(value, OrtValue)
            else _arrays.to_tensor(value, name, types.get(name), stream)
            for name, value in input_feed.items()
            if value is not None or name not in self._inputs_with_defaults
        }

    def _open(
        self, providers: _providers.Providers | None, provider_options: Sequence[_providers.Options] | None
    ) -> None:
        choice = _providers.choose(providers, provider_options, _options.allows_cpu_fallback(self._sess_options))
        prefix = self._profile_prefix()
        path = None if prefix is None else _profiling.profile_path(prefix)
        threads, kept = self._threads(), [*self._keep_fp32, *choice.keep_fp32]
        session = self._load(choice, threads, kept)
        profiler = recording = None
        if path is not None:
            profiler = _native.Profiler(self._model, session, threads, kept, _profiling.MOST_EVENTS)
            recording = _profiling.Recording(profiler, path, self._announces_profiles)
        # One attribute holds both, since another thread may be starting a run.
        self._runner = (session, profiler)
        self._stream = choice.stream
        self._session, self._recording, self._given_options = session, recording, choice.given
        if choice.device is None and not session.device.is_cuda:
            warnings.warn(f"Steppe runs this model on the CPU: {self.device_reason}", stacklevel=3)

    def _profile_prefix(self) -> str | None:
        return self._sess_options.profile_file_prefix if self._sess_options.enable_profiling else None

    def _threads(self) -> int:
        threads = self._sess_options.intra_op_num_threads
        if not -1 <= threads <= _MOST_THREADS:
            raise errors.InvalidArgument(f"intra_op_num_threads is {threads}, but must be from 0 to {_MOST_THREADS}")
        return max(threads, 0)

    def _load(self, choice: _providers.Choice, threads: int, kept: list[str]) -> _native.Session:
        precisions = [str(given) for given in (self._precision, choice.precision) if given is not None]
        if len(set(precisions)) > 1:
            raise errors.InvalidArgument(
                f"precision is {self._precision!r}, but the provider's options ask for {choice.precision!r}"
            )
        # ONNX Runtime's own SessionOptions serve too, and have no cache_dir.
        cache_dir = os.fsencode(getattr(self._sess_options, "cache_dir", None) or "")
        precision = next(iter(precisions), "tf32")
        return _native.Session.load(
            self._model, choice.device, precision, threads, cache_dir, choice.gpu_mem_limit, kept
        )

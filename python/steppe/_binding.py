"""Inputs and outputs that are set once and serve many runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from . import _arrays, _dlpack, _dtypes, _native, errors
from ._devices import OrtDevice
from ._providers import parse_device
from ._streams import RunHandle
from ._value import OrtValue, OrtValueVector

if TYPE_CHECKING:
    from ._session import InferenceSession

# More than a stream has in flight, so waiting for the oldest of them takes no time.
_MOST_UNCHECKED_RUNS = 64


def _require_known(role: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        names = ", ".join(map(_native.quote, known)) or "none"
        raise errors.InvalidArgument(f"the model has no {role} {_native.quote(name)}; it has {names}")


def _tensor_of(ortvalue: OrtValue) -> _native.Tensor:
    if not isinstance(ortvalue, OrtValue):
        raise errors.InvalidArgument(f"the value has type {type(ortvalue).__name__}, but must be a steppe.OrtValue")
    return ortvalue._tensor if ortvalue._tensor.device.is_cuda else ortvalue._ready()


def _borrow(
    device: _native.Device, element_type: npt.DTypeLike | int | None, shape: Sequence[int] | None, address: int
) -> _native.Tensor:
    if shape is None:
        raise errors.InvalidArgument("buffer_ptr needs element_type and shape beside it")
    if not 0 <= address < 2**64:
        raise errors.InvalidArgument(f"buffer_ptr is {address}, which is no address")
    return _native.Tensor.borrow_pointer(int(address), _dtypes.parse(element_type), [int(n) for n in shape], device)


class IOBinding:
    """The arguments of `InferenceSession.run_with_iobinding`. It serves one thread at a time."""

    def __init__(self, session: InferenceSession) -> None:
        self._input_types = session._input_types
        self._output_names = session._output_names
        self._device = session._session.device
        self._prepared = _native.Binding()
        # Other libraries' GPU tensors, whose streams each run follows.
        self._input_producers: dict[str, object] = {}
        self._output_producers: dict[str, object] = {}
        self._latest: RunHandle | None = None  # That of the last run, if it was enqueued.
        # The runs whose errors only `synchronize_outputs` can raise, and the first error of those that left the list.
        self._unchecked: deque[RunHandle] = deque()
        self._failure: errors.SteppeError | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: npt.ArrayLike) -> None:
        """A contiguous array is not copied: each run reads what it holds then."""
        self._bind_input(name, _arrays.to_tensor(arr_on_cpu, name, self._input_types.get(name)))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, _tensor_of(ortvalue), ortvalue._producer)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: npt.DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds dense row-major memory, which the caller keeps alive while it is bound."""
        self._bind_input(name, _borrow(parse_device(device_type, device_id), element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: npt.DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Each run fills `buffer_ptr` or, without one, makes a new tensor on the device."""
        device = parse_device(device_type, device_id)
        self._bind_output(
            name, device, None if buffer_ptr is None else _borrow(device, element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        tensor = _tensor_of(ortvalue)
        ortvalue._require_writable()
        self._bind_output(name, tensor.device, tensor, ortvalue._producer)

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs, in the order in which they were bound."""
        return [OrtValue._from_run(tensor, self._latest) for tensor in self._prepared.results()]

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[_arrays.Array]:
        self.synchronize_outputs()
        if self._latest is not None:
            self._latest.wait()
        return [_arrays.to_array(tensor.copy_to(_native.Device.cpu())) for tensor in self._prepared.results()]

    def clear_binding_inputs(self) -> None:
        self._prepared.clear_inputs()
        self._input_producers.clear()

    def clear_binding_outputs(self) -> None:
        self._prepared.clear_outputs()
        self._output_producers.clear()

    def synchronize_inputs(self) -> None:
        """Waits for every stream of the session's GPU, as one must for addresses that a side stream is writing."""
        _native.synchronize(self._device)

    def synchronize_outputs(self) -> None:
        """Waits for the runs that `run_with_iobinding` left in flight, and raises the first of their errors."""
        self._check_runs(keep=0)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _run(self, session: _native.Session, run_options: object, profiler: _native.Profiler | None) -> None:
        for producers in (self._input_producers, self._output_producers):
            for producer in producers.values():
                if producer is not None:
                    _dlpack.follow(producer)
        self._latest = None
        self._prepared.run(session, run_options, profiler)

    def _enqueue(
        self, session: _native.Session, stream: int, run_options: object, profiler: _native.Profiler | None
    ) -> RunHandle:
        for producer in (*self._input_producers.values(), *self._output_producers.values()):
            if producer is not None:
                _dlpack.follow(producer, stream)
        self._latest = RunHandle(self._prepared.enqueue(session, stream, run_options, profiler), stream)
        return self._latest

    def _run_on(
        self, stream: int, session: _native.Session, run_options: object, profiler: _native.Profiler | None, waits: bool
    ) -> None:
        handle = self._enqueue(session, stream, run_options, profiler)
        if waits:
            handle._native.wait(run_options)
        else:
            self._unchecked.append(handle)
            self._check_runs(keep=_MOST_UNCHECKED_RUNS)

    def _check_runs(self, keep: int) -> None:
        while len(self._unchecked) > keep:
            try:
                self._unchecked[0].wait()
            except errors.SteppeError as error:
                self._failure = self._failure or error
            self._unchecked.popleft()

    def _bind_input(self, name: str, tensor: _native.Tensor, producer: object = None) -> None:
        _require_known("input", name, self._input_types)
        self._prepared.bind_input(name, tensor)
        self._input_producers[name] = producer

    def _bind_output(
        self, name: str, device: _native.Device, into: _native.Tensor | None, producer: object = None
    ) -> None:
        _require_known("output", name, self._output_names)
        self._prepared.bind_output(name, device, into)
        self._output_producers[name] = producer


class SessionIOBinding(IOBinding):
    """ONNX Runtime's lower-level binding, which takes an `OrtDevice` in place of a device's type and number."""

    def bind_input(self, name: str, source: Any, *memory: Any) -> None:  # type: ignore[override]
        """Binds an array, or an `OrtDevice` with an element type, a shape and an address."""
        if isinstance(source, OrtDevice):
            super().bind_input(name, source._name(), source.device_id(), *memory)
        else:
            self.bind_cpu_input(name, source, *memory)

    def bind_output(self, name: str, device: OrtDevice, *memory: Any) -> None:  # type: ignore[override]
        """`memory` is nothing, or an element type, a shape and an address."""
        if not isinstance(device, OrtDevice):
            raise errors.InvalidArgument(f"the device has type {type(device).__name__}, but must be an OrtDevice")
        super().bind_output(name, device._name(), device.device_id(), *memory)

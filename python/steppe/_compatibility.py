"""The lesser parts of ONNX Runtime's interface, which existing programs call and new ones do not need."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable

from . import _arrays, _native, errors
from ._binding import IOBinding
from ._devices import OrtDevice
from ._options import RunOptions
from ._value import OrtValue, OrtValueVector


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: Steppe keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: Steppe keeps no log."""


def disable_telemetry_events() -> None:
    """Has no effect: Steppe has no telemetry."""


def enable_telemetry_events() -> None:
    """Has no effect: Steppe has no telemetry."""


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made from now on."""
    _native.set_random_seed(seed)


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect: Steppe finds the driver and NVRTC itself."""


class SessionCompatibility:
    """The methods of `InferenceSession` that follow from its others."""

    if TYPE_CHECKING:

        def run(
            self,
            output_names: Sequence[str] | None,
            input_feed: Mapping[str, Any],
            run_options: RunOptions | None = None,
        ) -> list[_arrays.Array]: ...

        def io_binding(self) -> IOBinding: ...

        def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None: ...

        def get_provider_options(self) -> dict[str, dict[str, str]]: ...

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with the outputs as values on the CPU."""
        return [OrtValue.ortvalue_from_numpy(one) for one in self.run(output_names, input_dict_ort_values, run_options)]

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Fills the values in `fetches`. If it is empty, it gains new ones, each on its device of `fetch_devices`."""
        places = ("fetches", fetches) if fetches else ("fetch_devices", fetch_devices)
        for names, (role, given) in ((feed_names, ("feeds", feeds)), (fetch_names, places)):
            if len(given) != len(names):
                raise errors.InvalidArgument(f"{role} has {len(given)} entries, but there are {len(names)} names")
        binding = self.io_binding()
        for name, value in zip(feed_names, feeds):
            binding.bind_ortvalue_input(name, value)
        for index, name in enumerate(fetch_names):
            if fetches:
                binding.bind_ortvalue_output(name, fetches[index])
            else:
                binding.bind_output(name, fetch_devices[index]._name(), fetch_devices[index].device_id())
        self.run_with_iobinding(binding, run_options)
        if not fetches:
            outputs = dict(zip(dict.fromkeys(fetch_names), binding.get_outputs()))
            fetches.extend(outputs[name] for name in fetch_names)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[_arrays.Array], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`; `error` is "" on success."""
        feed = dict(input_feed)

        def run_and_report() -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=run_and_report, name="steppe run_async").start()

    def disable_fallback(self) -> None:
        """Has no effect: a loaded session never changes its device by itself."""

    def enable_fallback(self) -> None:
        """Has no effect: a loaded session never changes its device by itself."""

    # ONNX Runtime has these as private attributes. Subclasses such as insightface's read them.
    @property
    def _sess(self) -> SessionCompatibility:
        return self

    @property
    def _providers(self) -> list[str]:
        return list(self.get_provider_options())

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()

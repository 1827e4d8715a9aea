"""The lesser parts of ONNX Runtime's interface, which existing programs call and new ones do not need."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable

from . import _arrays, _native
from ._options import RunOptions
from ._value import OrtValue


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

        def get_provider_options(self) -> dict[str, dict[str, str]]: ...

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with the outputs as values on the CPU."""
        return [OrtValue.ortvalue_from_numpy(one) for one in self.run(output_names, input_dict_ort_values, run_options)]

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
        """Has no effect: a session never changes its device by itself."""

    def enable_fallback(self) -> None:
        """Has no effect: a session never changes its device by itself."""

    def end_profiling(self) -> str:
        """The empty path, which is how ONNX Runtime says that it wrote no profile."""
        return ""

    # ONNX Runtime has these two as private attributes, and subclasses such as insightface's read them.
    @property
    def _providers(self) -> list[str]:
        return list(self.get_provider_options())

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()

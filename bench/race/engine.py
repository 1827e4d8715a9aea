"""What an engine is asked to run, and timing one that has ONNX Runtime's interface."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import agree, zoo
from bench.harness import PERIOD, Call, steady, wait_until_idle
from bench.record import Entry


@dataclass(frozen=True)
class Job:
    """Some cases of one model in one precision, for one engine."""

    engine: str
    folder: Path
    cases: tuple[str, ...]
    precision: str = "tf32"
    device: str = "cuda"
    copies: bool = False  # Also time NumPy to NumPy.
    series: bool = False  # Time a series of input shapes, as the one case.
    period: float = PERIOD
    ort_settings: tuple[str, ...] = ("nchw", "nhwc")
    for_torch: str = ""  # As in `models.ModelSet`.
    traces: Path | None = None

    def label(self, case: str) -> str:
        return f"{self.folder.name}/{case} {self.precision}"


class Binding:
    """A session with its inputs and outputs on the device. It has run once."""

    def __init__(self, module: Any, session: Any, feed: zoo.Feed, device: str, fixed_outputs: bool = True) -> None:
        self.session, self.device, self.fixed_outputs = session, device, fixed_outputs
        self.binding = session.io_binding()
        self.inputs = {
            name: module.OrtValue.ortvalue_from_numpy(np.array(array, order="C"), device, 0)
            for name, array in feed.items()
        }
        for name, value in self.inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        self.bind_outputs()
        self.run()

    def bind_outputs(self) -> None:
        for output in self.session.get_outputs():
            self.binding.bind_output(output.name, self.device)

    def run(self) -> None:
        if not self.fixed_outputs:  # ONNX Runtime would hold an output to the shape of the run before.
            self.bind_outputs()
        self.session.run_with_iobinding(self.binding)

    def outputs(self) -> zoo.Arrays:
        return self.binding.copy_outputs_to_cpu()

    def timed(self) -> tuple[float, zoo.Arrays]:
        """The milliseconds of a run once its CUDA graph is ready, and its outputs."""
        for _ in range(8):
            self.run()
            time.sleep(0.005)  # The CUDA graph is built in the background.
        return steady(self.run), self.outputs()


class Engine:
    """A subclass loads its sessions when it is made, and adds one or more ways to run each case."""

    def __init__(self, job: Job, module: Any) -> None:
        self.job, self.module = job, module
        self.bindings: dict[str, dict[str, Binding]] = {case: {} for case in job.cases}  # By case, then by setting.
        self.with_copies: dict[str, list[Call]] = {case: [] for case in job.cases}
        self.feeds = {case: zoo.inputs(job.folder / case) for case in job.cases}

    def bind(self, session: Any, case: str, setting: str, fixed_outputs: bool = True) -> Binding:
        binding = Binding(self.module, session, self.feeds[case], self.job.device, fixed_outputs)
        self.bindings[case][setting] = binding
        return binding

    def add_with_copies(self, session: Any, case: str) -> None:
        if self.job.copies:
            self.with_copies[case].append(partial(session.run, None, self.feeds[case]))

    def distance(self, case: str, got: zoo.Arrays) -> float:
        expected = zoo.expected(self.job.folder / case)
        return agree.distance(self.job.folder.name, self.job.precision, got, expected)

    def measure(self, case: str) -> Entry:
        """The fastest setting's milliseconds, and the distance of its last run from the expected outputs."""
        times = {setting: steady(binding.run, self.job.period) for setting, binding in self.bindings[case].items()}
        fastest = min(times, key=times.__getitem__)
        entry: Entry = {"device": times[fastest], "version": self.module.__version__}
        if fastest:
            entry["setting"] = fastest
        if self.with_copies[case]:
            entry["host"] = min(steady(call, self.job.period) for call in self.with_copies[case])
        if (self.job.folder / case / "output_0.pb").exists():
            entry["off"] = self.distance(case, self.bindings[case][fastest].outputs())
        wait_until_idle()
        return entry

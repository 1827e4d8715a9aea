"""One seed's program in each engine. It lives in a worker, and each step is a call, so a crash has a known owner."""

import importlib
import math
import os
import warnings
from functools import partial
from pathlib import Path

import onnx
import torch

from bench import agree, zoo
from bench.harness import Call, open_session, steady
from bench.hunt import more_layers
from bench.hunt.layers import EveryLayer
from bench.hunt.programs import Program
from bench.race.engine import Binding, Job
from bench.race.torch_engine import replayed
from bench.record import Entry

PERIOD = 3  # Milliseconds of calls behind one time.
QUIET = 0.3  # Milliseconds for a trivial call, if no other process is using the GPU.
MOST_TRIES = 20


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """As `agree.relative_error`, but on the tensors' device. Any NaN or infinity is wrong."""
    if got.shape != expected.shape:
        return agree.WRONG
    norm = partial(torch.linalg.vector_norm, dtype=torch.float64)
    error = norm(got.float() - expected).item() / (norm(expected).item() or 1)
    return min(error, agree.WRONG) if math.isfinite(error) else agree.WRONG


def allow_tf32(allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


class Trial:
    """The right answer is PyTorch's in float32, with the weights and input rounded to the program's type."""

    kind: type[Program] = Program

    def __init__(self, seed: int, device: str, folder: Path) -> None:
        warnings.simplefilter("ignore")
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        with open(os.devnull, "w") as nowhere:  # The exporter prints whole graphs.
            os.dup2(nowhere.fileno(), 1)
        allow_tf32(False)
        self.device, self.folder = device, folder
        self.calls: dict[str, list[Call]] = {}
        self.program = program = self.kind(seed, device).eval()
        self.x = program.example.to(program.dtype)
        if program.dtype == torch.float32:
            self.expected = program.example_output
        else:
            self.expected = program.to(program.dtype).float()(self.x.float())

    def describe(self) -> Entry:
        return {"program": self.program.describe(), "version": str(torch.__version__)}

    def write(self, module: torch.nn.Module, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "model.onnx"
        torch.onnx.export(
            module.to(self.program.dtype),
            (self.x,),
            str(path),
            dynamo=False,
            opset_version=20,
            input_names=["x"],
            dynamic_axes={"x": self.program.dynamic_axes()},
        )
        onnx.checker.check_model(path, full_check=True)

    def export(self, with_input: bool, with_output: bool) -> None:
        if not self.expected.isfinite().all():
            raise ValueError("PyTorch's own answer is not finite")
        self.write(self.program, self.folder)
        if with_input:
            zoo.write_tensors(self.folder / "case", "input", {"x": self.x.cpu().numpy()})
        if with_output:
            zoo.write_tensors(self.folder / "case", "output", {"y": self.expected.to(self.x.dtype).cpu().numpy()})
        torch.cuda.empty_cache()  # Other workers, and the engines in this one, need the memory.

    def run_steppe(self, folder: Path) -> list[torch.Tensor]:
        """One run, with no copy to the host. The session ends here, so that a fault at its end counts too."""
        session = open_session(folder, self.device, "tf32")
        return [torch.from_dlpack(output) for output in session.run_on_device(None, {"x": self.x})]

    def check_steppe(self) -> Entry:
        import steppe

        (output,) = self.run_steppe(self.folder)
        return {"off": relative_error(output, self.expected), "version": steppe.__version__}

    def check_layers(self) -> Entry:
        """Each layer's own error, and how far the program's answer is from that of the layers which were checked."""
        allow_tf32(False)
        layers = EveryLayer(self.program).eval()
        self.write(layers, self.folder / "layers")
        results = self.run_steppe(self.folder / "layers")
        errors = map(relative_error, results, layers.expected(self.x, results))
        (whole,) = self.run_steppe(self.folder)
        return {
            "layers": [float(f"{error:.2g}") for error in errors],
            "apart": relative_error(whole, results[-1].float()),
        }

    def load(self, engine: str) -> Entry:
        """Prepares ONNX Runtime or Steppe to be timed, and checks its first run."""
        if engine == "ort":
            from bench.race.ort_engine import Ort

            loaded = Ort(Job("ort", self.folder, ("case",), device=self.device))
            if not (bindings := list(loaded.bindings["case"].values())):
                raise RuntimeError(loaded.last_error)
            module = loaded.module
        else:
            module = importlib.import_module("steppe")
            session = open_session(self.folder, self.device, "tf32")
            bindings = [Binding(module, session, zoo.inputs(self.folder / "case"), self.device)]
        self.calls[engine] = [binding.run for binding in bindings]
        got = torch.tensor(bindings[0].outputs()[0], device=self.device)
        return {"off": relative_error(got, self.expected), "version": module.__version__}

    def time(self, engine: str) -> Entry:
        """The least of two medians for each way to run. On the GPU, PyTorch's eager mode is replayed as a graph."""
        if engine == "torch":
            allow_tf32(True)
            eager = partial(self.program, self.x)
            eager()
            self.calls[engine] = [replayed(eager) if self.device == "cuda" else eager]
        times: list[float] = []
        for _ in range(MOST_TRIES):
            was_quiet = self.is_quiet()
            times += [steady(call, PERIOD) for call in self.calls[engine] * 2]
            if was_quiet and self.is_quiet():
                break
        return {"device": min(times)}

    def is_quiet(self) -> bool:
        """Another worker may be loading an engine. A call then waits milliseconds for that process's time slice."""
        return self.device != "cuda" or steady(self.is_sound, PERIOD) < QUIET

    def is_sound(self) -> bool:
        """Whether the process can still compute. After a fault on the GPU, this raises."""
        return torch.ones(2, device=self.device).sum().item() == 2


class TrialOfMoreLayers(Trial):
    kind = more_layers.Program

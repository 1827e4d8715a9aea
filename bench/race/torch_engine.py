"""PyTorch in a race: the better of eager mode and Inductor with frozen weights, each replayed as a CUDA graph."""

import os
import pkgutil
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from bench.harness import Call, steady
from bench.race.engine import Job
from bench.record import Entry
from bench.worker import describe


def replayed(call: Call) -> Call:
    """Captures `call`, which has run before, in a CUDA graph. The result replays the graph and waits for it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return lambda: (graph.replay(), torch.cuda.synchronize())


def timed(setting: str, call: Call, period: float) -> Entry:
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        for _ in range(2):
            call()
        try:
            return {"device": steady(replayed(call), period), "setting": f"{setting}, CUDA graph"}
        except RuntimeError:  # The model waits for the GPU, which a capture forbids.
            return {"device": steady(lambda: (call(), torch.cuda.synchronize()), period), "setting": setting}


class Torch:
    """It runs one case, so that cases compile side by side."""

    def __init__(self, job: Job) -> None:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        self.period = job.period
        (case,) = job.cases
        model, inputs = pkgutil.resolve_name(job.for_torch)(job.folder / case, job.precision)
        self.calls: dict[str, Call] = {}
        try:
            compiled = torch.compile(model, dynamic=False, options={"freezing": True})
            compiled(*inputs)
            self.calls["Inductor"] = lambda: compiled(*inputs)
        except Exception as error:  # Inductor's exceptions share no narrower base.
            print(f"{job.label(case)} torch: Inductor failed: {describe(error)}", file=sys.stderr)
        self.calls["eager"] = lambda: model(*inputs)
        torch.cuda.empty_cache()

    def measure(self, case: str) -> Entry:
        outcomes = []
        for setting, call in self.calls.items():
            with ThreadPoolExecutor(1) as thread:  # cuDNN tunes again for a new thread, now with the GPU to itself.
                outcomes.append(thread.submit(timed, setting, call, self.period))
        entries = [outcome.result() for outcome in outcomes if not outcome.exception()] or [outcomes[0].result()]
        return min(entries, key=lambda entry: entry["device"]) | {"version": str(torch.__version__)}

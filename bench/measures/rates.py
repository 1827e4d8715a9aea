"""What the suites that time one kernel share.

Steppe's time for a layer is the difference between a model of nine and a single one, which leaves out the call.
PyTorch's is that of a CUDA graph of 32.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest import mock

import steppe
from bench import zoo
from bench.harness import PORTABLE, Call, steady
from bench.race.engine import Binding

LAYERS = 8


def is_portable(suite: str) -> bool:
    return suite.startswith("portable_")


def kernels_of(suite: str) -> AbstractContextManager[object]:
    """A portable suite forces mma.sync."""
    return mock.patch.dict(os.environ, PORTABLE if is_portable(suite) else {})


def steppe_layer(model_of: Callable[[int], bytes], feed: zoo.Feed, device: str = "cuda") -> tuple[float, zoo.Arrays]:
    """A layer's milliseconds, and a single layer's outputs. `model_of` makes a model of so many layers."""
    providers = [f"{device.upper()}ExecutionProvider"]
    one, many = (
        Binding(steppe, steppe.InferenceSession(model_of(layers), providers=providers), feed, device)
        for layers in (1, 1 + LAYERS)
    )
    return (steady(many.run, 20) - steady(one.run, 20)) / LAYERS, one.outputs()


def torch_milliseconds(call: Call) -> float:
    import torch

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(4 * LAYERS):
            call()
    return steady(lambda: (graph.replay(), torch.cuda.synchronize()), 20) / (4 * LAYERS)

"""A pattern, the table of all patterns, and the seeded tensors that they are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from bench import zoo

f16, f32, i32, i64 = (partial(np.array, dtype=dtype) for dtype in (np.float16, np.float32, np.int32, np.int64))

CASE = "test_data_set_0"


@dataclass
class Pattern:
    opset: int
    graph: str  # In ONNX's text syntax, without its name.
    inputs: Sequence[np.ndarray]
    weights: zoo.Feed = field(default_factory=dict)

    def model(self, name: str) -> onnx.ModelProto:
        graph = onnx.parser.parse_graph(f"{name} {self.graph}")
        graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in self.weights.items())
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))

    def write(self, folder: Path) -> None:
        """Writes the model and its one case, with ONNX Runtime's CPU answers."""
        model = self.model(folder.name)
        feed = dict(zip((value.name for value in model.graph.input), self.inputs, strict=True))
        zoo.write_model(folder, model.SerializeToString(), {CASE: feed}, optimize=False)


PATTERNS: dict[str, Callable[[], Pattern]] = {}


def pattern(make: Callable[[], Pattern]) -> Callable[[], Pattern]:
    """Adds a pattern to the table, under its function's name."""
    PATTERNS[make.__name__] = make
    return make


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def uniform(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).random(shape, np.float32)


def kernel(*shape: int, seed: int = 0) -> np.ndarray:
    """Weights that keep the size of activations steady through a Relu."""
    return noise(*shape, seed=seed) * f32(np.sqrt(2 / np.prod(shape[1:])))

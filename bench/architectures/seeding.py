"""Gives any exporter's file seeded weights that keep its activations near 1, and reduces them to recipes.

It works on the ONNX graph, so it needs no knowledge of the framework. The graph runs once, a layer at a time, and each
layer's scale and bias are fitted to what reaches it. The nodes stay as the exporter wrote them.
"""

import lzma
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench import zoo
from bench.workloads import recipes

Targets = dict[str, tuple[float, float]]  # A pattern of node names -> the mean and deviation of that layer's output.

PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
ACTIVATIONS = {"Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish"}
# Deep random networks amplify rounding errors, unlike trained ones. Weak residual branches damp that, and so do
# activations that mostly work in their linear part.
RESIDUAL, ACTIVATED, PLAIN = (0.0, 0.4), (1.0, 1.0), (0.0, 1.0)


def reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def coarse(values: np.ndarray, bits: int) -> np.ndarray:
    """Rounded to `bits` significant bits, which compresses well."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 2**bits), exponent - bits).astype(np.float32)


def root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values), dtype=np.float64)))


def compresses_well(values: np.ndarray) -> bool:
    """As masks and grids do, which are kept. Embeddings do not."""
    sample = values.ravel()[:50000].tobytes()
    return len(zlib.compress(sample, 9)) <= 8000


def looks_learned(values: np.ndarray) -> bool:
    """A vector in no order and with few repeats, unlike the frequencies and anchors that must stay exact."""
    steps = np.diff(values.ravel())
    is_varied = np.unique(values).size > 0.9 * values.size and steps.min() < 0 < steps.max()
    return values.size == max(values.shape) and bool(is_varied)


class Seeder:
    def __init__(self, model: onnx.ModelProto, feed: zoo.Feed, targets: Targets) -> None:
        self.model, self.targets = model, targets
        self.tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self.nodes: list[onnx.NodeProto] = []
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self.tensors[node.output[0]] = node.attribute[0].t
            else:
                self.nodes.append(node)
        self.values = feed | {name: numpy_helper.to_array(tensor) for name, tensor in self.tensors.items()}
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.users = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                self.users[name].append(node)
        self.scales: dict[str, float] = {}
        self.fitted: set[str] = set()

    def tensor_behind(self, name: str) -> str:
        """The stored tensor of which the value is a copy or a transpose; empty if there is none."""
        while name in self.makers and self.makers[name].op_type in ("Identity", "Transpose"):
            name = self.makers[name].input[0]
        return name if name in self.tensors else ""

    def is_large(self, name: str) -> bool:
        return bool(name) and self.values[name].dtype == np.float32 and self.values[name].size >= recipes.LARGE

    def seed(self, name: str, scale: float) -> None:
        self.scales[name] = np.float32(scale).item()
        self.values[name] = recipes.noise(zlib.crc32(name.encode()), self.values[name].shape) * np.float32(scale)

    def run(self, nodes: list[onnx.NodeProto]) -> None:
        made = {name for node in nodes for name in node.output if name}
        feed = {
            name: self.values[name]
            for node in nodes
            for name in reads(node)
            if name in self.values and name not in made
        }
        inside = set(map(id, nodes))
        wanted = [name for name in made if not self.users[name] or not inside >= set(map(id, self.users[name]))]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in feed.items()
        ]
        graph = helper.make_graph(nodes, "part", inputs, list(map(helper.make_empty_tensor_value_info, wanted)))
        part = helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=self.model.ir_version)
        session = zoo.reference_session(part.SerializeToString(), threads=1, optimize=False)
        self.values |= zip(wanted, session.run(wanted, feed), strict=True)

    def target(self, layer: onnx.NodeProto) -> tuple[float, float]:
        for pattern, target in self.targets.items():
            if re.search(pattern, layer.name):
                return target
        node = layer
        while users := [user for user in self.users[node.output[0]] if user.op_type != "Shape"]:
            node = users[0]
            if node.op_type in ACTIVATIONS:
                return ACTIVATED
            if node.op_type == "Add" and not any(map(self.tensor_behind, node.input)):
                return RESIDUAL
            if node.op_type not in ("Add", "Transpose", "Reshape"):
                break
        return PLAIN

    def fit_product(self, node: onnx.NodeProto, weight: str) -> None:
        """The layer has just run with an unscaled weight and, if it has its own, a zero bias."""
        y, (mean, deviation) = self.values[node.output[0]], self.target(node)
        bias = self.own_bias(node)
        axes = (0, *range(2, y.ndim))
        # Taking away the mean of a few pooled samples would leave little but rounding errors.
        centre = y.mean(axes, keepdims=True) if bias and y.size >= 64 * y.shape[1] else np.zeros([1] * y.ndim)
        spread = root_mean_square(y - centre) if root_mean_square(y - centre) > 1e-3 * root_mean_square(y) else 0
        scale = deviation / (spread or root_mean_square(y) or self.values[weight].size ** 0.5)
        if weight in self.scales:
            self.seed(weight, scale)
        else:
            self.values[weight] = self.values[weight] * np.float32(scale)
        y = y * np.float32(scale)
        if bias:
            steps = np.round((mean - centre * scale) * 4 / deviation) * deviation / 4
            self.values[bias] = self.values[bias] + steps.ravel().astype(np.float32)
            y += steps.astype(np.float32)
        self.values[node.output[0]] = y

    def own_bias(self, node: onnx.NodeProto) -> str:
        has_one = len(node.input) > 2 and node.input[2] in self.tensors
        return node.input[2] if has_one and len({user.input[1] for user in self.users[node.input[2]]}) == 1 else ""

    def fit_batch_norm(self, node: onnx.NodeProto) -> None:
        x = self.values[node.input[0]]
        centre = x.mean((0, *range(2, x.ndim)), keepdims=True)
        spread, (mean, deviation) = root_mean_square(x - centre), self.target(node)
        fitted = deviation, mean, np.round(centre.ravel() * 4 / spread) * spread / 4, spread**2
        for name, values in zip(node.input[1:], fitted, strict=True):
            if name in self.tensors and name not in self.fitted:
                self.fitted.add(name)
                self.values[name] = np.full(x.shape[1], values, np.float32)

    def calibrate(self) -> None:
        layers = {id(node): self.tensor_behind(node.input[1]) for node in self.nodes if node.op_type in PRODUCTS}
        tables = {self.tensor_behind(node.input[0]) for node in self.nodes if node.op_type == "Gather"}
        weights = set(layers.values()) - tables - {""}
        for name in self.tensors:
            values = self.values[name]
            if name in weights and self.is_large(name):
                self.seed(name, 1)
            elif self.is_large(name) and values.ndim > 1 and not compresses_well(values):
                self.seed(name, root_mean_square(values) * 3**0.5)
            elif values.dtype == np.float32 and values.size >= 32 and (name in weights or looks_learned(values)):
                self.values[name] = coarse(values, 3)

        pending: list[onnx.NodeProto] = []
        for node in self.nodes:
            if node.op_type == "BatchNormalization":
                if pending:
                    self.run(pending)
                self.fit_batch_norm(node)
                pending = []
            pending.append(node)
            if (weight := layers.get(id(node), "")) in weights - self.fitted:
                self.fitted.add(weight)
                if bias := self.own_bias(node):
                    self.values[bias] = np.zeros_like(self.values[bias])
                self.run(pending)
                self.fit_product(node, weight)
                pending = []

    def write(self) -> None:
        for name, tensor in self.tensors.items():
            if tensor.data_type == onnx.TensorProto.FLOAT:
                tensor.ClearField("float_data")
                tensor.raw_data = np.asarray(self.scales.get(name, self.values[name]), "<f4").tobytes()
                tensor.doc_string = f"recipe {zlib.crc32(name.encode())} 0 0" * (name in self.scales)


def skeleton(model: onnx.ModelProto, feed: zoo.Feed, targets: Targets) -> bytes:
    """The compressed skeleton, as `recipes.load` reads it. `model` is used up."""
    seeder = Seeder(model, feed, targets)
    seeder.calibrate()
    seeder.write()
    # The dynamo exporter's notes are large, and hold the paths of the machine that ran it.
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output, *graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
    for node in graph.node:
        node.ClearField("doc_string")
    return lzma.compress(model.SerializeToString())

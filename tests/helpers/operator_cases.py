"""Tables of operator cases. A table becomes one model with an output for each case, so it costs one load."""

import itertools
import os
import re
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
from onnx import helper

from support import ROOT, assert_close, model_from_nodes, onnxruntime_outputs, open_session, random_array

f16, f32, i32, i64 = (partial(np.array, dtype=dtype) for dtype in (np.float16, np.float32, np.int32, np.int64))
OPERATORS_PAGE = ROOT / "docs" / "operators.md"
# Each kernel that an emulated GPU runs must be compiled for the host first, so it gets a sample of each table.
EMULATED_CASES = int(os.environ.get("STEPPE_EMULATED_CASES", "3"))


def is_emulated(device):
    return device.startswith("cuda") and "STEPPE_HOST_GPU" in os.environ


def on_one_chip(gpu):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("the kernel is the same on every chip")


def sample(items, count):
    """At most `count` of the items, evenly spread."""
    return items if len(items) <= count else [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def documented_operators():
    return re.findall(r"^\| ([\w.]+) \| \d+", OPERATORS_PAGE.read_text(encoding="utf-8"), re.MULTILINE)


def noise(*shape, seed=0):
    return random_array(shape, seed=[seed, *shape])


def ramp(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


@dataclass(eq=False)
class Call:
    """An operator applied to inputs' names, arrays, other calls, or None for an input that is left out.

    `op_type` starts with its domain and a dot, unless that is the default one. The `unnamed` outputs are left out.
    """

    op_type: str
    inputs: tuple
    attributes: dict
    outputs: int = 1
    unnamed: tuple = ()

    def __repr__(self):
        def show(value):
            if not isinstance(value, np.ndarray):
                return repr(value)
            return f"{value.dtype}{list(value.shape)}" if value.size > 8 else str(value.tolist())

        parts = [*map(show, self.inputs), *(f"{name}={value}" for name, value in self.attributes.items())]
        return f"{self.op_type}({', '.join(parts)})"


def op(op_type, *inputs, outputs=1, unnamed=(), **attributes):
    given = {name: value for name, value in attributes.items() if value is not None}
    return Call(op_type, inputs, given, outputs, unnamed)


def sweep(op_type, *inputs, outputs=1, **choices):
    """A call for each combination of the attributes' values."""
    combinations = itertools.product(*choices.values())
    return [op(op_type, *inputs, outputs=outputs, **dict(zip(choices, one, strict=True))) for one in combinations]


def model_of(calls, inputs, opset):
    """The model, and a label for each of its outputs. `inputs` is as `model_from_nodes` takes it."""
    nodes, initializers, results = [], {}, {}

    def name_of(value):
        if isinstance(value, Call):
            return emit(value)[0]
        if isinstance(value, np.ndarray | np.generic):
            initializers[name := f"constant{len(initializers)}"] = value
            return name
        return value or ""

    def emit(call):
        if call not in results:
            names = [name_of(value) for value in call.inputs]
            results[call] = ["" if i in call.unnamed else f"value{len(nodes)}_{i}" for i in range(call.outputs)]
            domain, _, op_type = call.op_type.rpartition(".")
            nodes.append(helper.make_node(op_type, names, results[call], domain=domain, **call.attributes))
        return results[call]

    labels = {name: repr(call) for call in calls for name in emit(call) if name}
    model = model_from_nodes(nodes, inputs, list(labels), initializers, opset)
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in {node.domain for node in nodes} - {""})
    return model, list(labels.values())


@dataclass
class Table:
    """`inputs` maps names to shapes such as "N 3 W", or to pairs of a type and such a shape, or to arrays.

    Each of `sizes` gives the named extents for one run.
    """

    inputs: dict
    calls: list
    sizes: list = field(default_factory=lambda: [{}])
    opset: int = 21
    reference: object = onnxruntime_outputs
    rtol: float | None = None
    atol: float | None = None

    def declared(self, sizes):
        """The inputs' types and shapes, with numbers for the names in `sizes`."""
        declared = {}
        for name, value in self.inputs.items():
            if isinstance(value, np.ndarray):
                declared[name] = (value.dtype, value.shape)
                continue
            dtype, shape = value if isinstance(value, tuple) else (np.float32, value)
            declared[name] = (dtype, [int(dim) if dim.isdigit() else sizes.get(dim, dim) for dim in shape.split()])
        return declared

    def feed(self, sizes):
        feed = {
            name: random_array(shape, dtype, seed)
            for seed, (name, (dtype, shape)) in enumerate(self.declared(sizes).items())
        }
        return feed | {name: value for name, value in self.inputs.items() if isinstance(value, np.ndarray)}

    def check(self, device, emulated_cases=EMULATED_CASES):
        """Runs one model with symbolic extents at every size, and one with static extents at the first."""
        calls = sample(self.calls, emulated_cases) if is_emulated(device) else self.calls
        variants = [({}, self.sizes)]
        if self.sizes[0] and not is_emulated(device):
            variants.append((self.sizes[0], self.sizes[:1]))
        for fixed, runs in variants:
            model, labels = model_of(calls, self.declared(fixed), self.opset)
            session = open_session(model, device)
            for sizes in runs:
                feed = self.feed(sizes)
                names = [f"{label} at {sizes}{', static' if fixed else ''}" for label in labels]
                assert_close(session.run(None, feed), self.reference(model, feed), self.rtol, self.atol, names)

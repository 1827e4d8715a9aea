"""Random chains of operators that move, cut, join and reduce axes, against ONNX Runtime.

The builder keeps every tensor in its own stored order and composes views; no hand-written table covers that.
"""

import os
import random

import numpy as np
import pytest

from operator_cases import Table, f32, i64, is_emulated, noise, op

CHAINS = int(os.environ.get("STEPPE_LAYOUT_CHAINS", "60"))
EMULATED_CHAINS = int(os.environ.get("STEPPE_EMULATED_LAYOUT_CHAINS", "6"))


class Chain:
    """Each step takes a value and its rank, and gives another pair. No step leaves an axis empty."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def axis(self, rank):
        return self.random.randrange(rank)

    def transpose(self, x, rank):
        return op("Transpose", x, perm=self.random.sample(range(rank), rank)), rank

    def merge(self, x, rank):
        if rank < 3:
            return self.unsqueeze(x, rank)
        axis = self.axis(rank - 1)
        shape = op("Concat", op("Shape", x, end=axis), i64([-1]), op("Shape", x, start=axis + 2), axis=0)
        return op("Reshape", x, shape), rank - 1

    def split(self, x, rank):
        axis = self.axis(rank)
        doubled = op("Concat", x, op("Neg", x), axis=axis)
        parts = i64(self.random.choice([[2, -1], [-1, 2]]))
        shape = op("Concat", op("Shape", x, end=axis), parts, op("Shape", x, start=axis + 1), axis=0)
        return op("Reshape", doubled, shape), rank + 1

    def unsqueeze(self, x, rank):
        return op("Unsqueeze", x, i64([self.axis(rank + 1)])), rank + 1

    def expand(self, x, rank):
        axis = self.axis(rank + 1)
        return op("Expand", op("Unsqueeze", x, i64([axis])), i64([2] + [1] * (rank - axis))), rank + 1

    def slice(self, x, rank):
        bounds = self.random.choice([(0, 99, 2), (-1, -99, -1), (-2, 99, 1), (0, 1, 1), (0, 3, 1), (99, -99, -3)])
        start, end, step = (i64([bound]) for bound in bounds)
        return op("Slice", x, start, end, i64([self.axis(rank)]), step), rank

    def pad(self, x, rank):
        pads = i64([self.random.randrange(3), self.random.randrange(2)])
        mode, fill = self.random.choice([("constant", 0), ("constant", 0.5), ("edge", 0)])
        return op("Pad", x, pads, f32(fill), i64([self.axis(rank)]), mode=mode), rank

    def gather(self, x, rank):
        return op("Gather", x, i64([-1, 0, 0]), axis=self.axis(rank)), rank

    def reduce(self, x, rank):
        keep = rank < 3 or self.random.random() < 0.5
        name = self.random.choice(["ReduceMean", "ReduceMax"])
        return op(name, x, i64([self.axis(rank)]), keepdims=int(keep)), rank if keep else rank - 1

    def centre(self, x, rank):
        axes = self.random.sample(range(rank), self.random.choice([1, 2]))
        return op("Sub", op("Tanh", x), op("ReduceMean", x, i64(axes))), rank

    def softmax(self, x, rank):
        return op("Softmax", x, axis=self.axis(rank)), rank

    def gram(self, x, rank):
        return op("Tanh", op("MatMul", x, op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]))), rank

    def slide(self, x, rank):
        if rank not in (3, 4):
            return self.transpose(x, rank)
        window = {"kernel_shape": [2] * (rank - 2), "pads": [1, 1] * (rank - 2), "strides": [1, 2][: rank - 2]}
        if self.random.random() < 0.5:
            return op(self.random.choice(["MaxPool", "AveragePool"]), x, **window), rank
        three = op("Gather", x, i64([0, -1, 0]), axis=1)
        return op("Conv", three, noise(4, 3, *window["kernel_shape"]), **window), rank

    def calls(self):
        growing = [self.split, self.unsqueeze, self.expand]
        others = [self.transpose] * 4 + [self.merge, self.merge, self.slice, self.slice, self.pad, self.gather]
        others += [self.reduce, self.centre, self.softmax, self.gram, self.slide]
        x, rank, values = "x", 4, []
        for _ in range(self.random.randrange(3, 10)):
            x, rank = self.random.choice(others + (growing if rank < 6 else []))(x, rank)
            values.append(x)
        return list(dict.fromkeys([self.random.choice(values), x]))


@pytest.mark.parametrize("group", range(6))
def test_a_random_chain_matches_onnx_runtime(device, group):
    for seed in range(group, EMULATED_CHAINS if is_emulated(device) else CHAINS, 6):
        sizes = [{"N": 2, "H": 3, "W": 5}, {"N": 1, "H": 4, "W": 1}]
        Table({"x": "N 4 H W"}, Chain(seed).calls(), sizes, atol=1e-4).check(device)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
def test_a_large_transpose_is_right_at_the_edges_of_its_tiles(device, dtype):
    calls = [op("Transpose", "x", perm=perm) for perm in ([0, 2, 3, 1], [3, 1, 0, 2], [1, 0, 3, 2])]
    calls.append(op("Add", calls[0], op("Transpose", op("Abs", "x"), perm=[0, 2, 3, 1])))
    sizes = [{"C": 40, "H": 18, "W": 36}, {"C": 17, "H": 1, "W": 33}, {"C": 1, "H": 3, "W": 1}]
    Table({"x": (dtype, "2 C H W")}, calls, sizes).check(device, emulated_cases=1)

"""Seeded random Loops and Ifs over vectors whose lengths depend on data, in ONNX's text syntax.

Each selection keeps what a table of thresholds lets through in that iteration, so the counts rise and fall. Values are
small whole numbers, which every engine sums exactly.
"""

import itertools
import random

import numpy as np

from operator_cases import f32, i64
from support import model_from_text

MOST_TRIPS = 5
MOST_DEPTH = 2
CONSTANTS = {
    "zero": f32(0),
    "seven": f32(7),
    "yes": np.array(True),
    "first": i64([0]),
    "second": i64([1]),
    "back": i64([-1]),
    "far_back": i64([-(2**62)]),
    "few": i64([5]),
    "many": i64([3000]),
    "flat": i64([-1]),
    "both_ends": i64([1, 2]),
    "two": i64(2),
    "row": f32([[1, 2, 3]]),
}


class RandomControlFlow:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.names = (f"v{i}" for i in itertools.count())
        self.lines = []
        outputs = self.loop(["x", "y"], "n", depth=1)
        declared = ", ".join(f"float[] {name}" for name in outputs)
        body = "\n".join(self.lines)
        self.text = f"g (float[N] x, float[M] y, float[T] limits, int64 n) => ({declared}) {{\n{body}\n}}"

    def model(self):
        return model_from_text(self.text, initializers=CONSTANTS)

    def feeds(self, lengths):
        for length in lengths:
            x, y = (f32(self.numbers.integers(0, 7, size)) for size in (length, self.random.choice([0, 1, 6])))
            limits = f32(self.numbers.choice([-1, -1, 2, 4, 5, 9], MOST_TRIPS))
            yield {"x": x, "y": y, "limits": limits, "n": i64(self.random.randint(1, MOST_TRIPS))}

    def node(self, operator, *inputs, outputs=1):
        names = [next(self.names) for _ in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {operator}({', '.join(inputs)})")
        return names[0] if outputs == 1 else names

    def subgraph(self, inputs, build):
        """`build` adds the nodes, and gives each output's type and value."""
        outer, self.lines = self.lines, []
        outputs = [f"{kind} {self.node('Identity', value)}" for kind, value in build()]
        body, self.lines = "\n".join(self.lines), outer
        return f"{next(self.names)} ({', '.join(inputs)}) => ({', '.join(outputs)}) {{\n{body}\n}}"

    def total(self, x):
        return self.node("Mod<fmod=1>", self.node("ReduceSum<keepdims=0>", x), "seven")

    def steps(self, values, limit, depth):
        """`values` and a few more, made from them."""
        values = list(values)
        for _ in range(self.random.randint(1, 4)):
            x = self.random.choice(values[-2:] if self.random.random() < 0.6 else values)
            values.append(self.step(x, values, limit, depth))
        return values

    def step(self, x, values, limit, depth):
        kinds = ["compress"] * 3 + ["non_zero", "concat", "concat", "shift", "sort", "reverse", "pad", "cut", "outer"]
        match self.random.choice(kinds + ["branch", "branch", "loop"] * (depth <= MOST_DEPTH)):
            case "compress":
                return self.node("Compress", x, self.node("Greater", x, limit))
            case "non_zero":
                places = self.node("Squeeze", self.node("NonZero", self.node("Greater", x, limit)), "first")
                return self.node("Gather", x, places)
            case "concat":
                return self.node("Concat<axis=0>", *self.random.sample([x, self.random.choice(values)], 2))
            case "shift":
                return self.node("Mod<fmod=1>", self.node("Add", x, self.total(self.random.choice(values))), "seven")
            case "sort":
                return self.node("TopK", x, self.node("Min", self.node("Shape", x), "many"), outputs=2)[0]
            case "reverse":
                return self.node("Slice", x, "back", "far_back", "first", "back")
            case "pad":
                return self.node("Pad", x, "both_ends")
            case "cut":
                return self.node("Slice", x, "first", self.random.choice(["few", "many"]))
            case "outer":
                column = self.node("Unsqueeze", self.node("Slice", x, "first", "many"), "second")
                return self.node("Mod<fmod=1>", self.node("Reshape", self.node("Mul", column, "row"), "flat"), "seven")
            case "branch":
                return self.branch(x, values, limit, depth + 1)
            case _:
                return self.loop(values, self.random.choice(["two", "n"]), depth + 1)[0]

    def branch(self, x, values, limit, depth):
        tested = self.random.choice(
            [lambda: self.total(x), lambda: self.node("Cast<to=1>", self.node("Size", x)), lambda: "zero"]
        )()
        condition = self.node("Greater", tested, limit)
        sides = [self.subgraph([], lambda: [("float[]", self.steps(values, limit, depth)[-1])]) for _ in range(2)]
        return self.node(f"If<then_branch = {sides[0]}, else_branch = {sides[1]}>", condition)

    def loop(self, values, trips, depth):
        """A carried vector that is replaced or grows, and a sum for each iteration."""
        iteration, going, state = (next(self.names) for _ in range(3))

        def build():
            made = self.steps([state, *values], self.node("Gather", "limits", iteration), depth)
            if self.random.random() < 0.5:
                carried = self.node("Concat<axis=0>", state, self.node("Slice", made[-1], "first", "many"))
            else:
                carried = self.node("Slice", made[-1], "first", "many") if self.random.random() < 0.8 else made[-1]
            return [("bool", going), ("float[]", carried), ("float", self.total(self.random.choice(made[-2:])))]

        body = self.subgraph([f"int64 {iteration}", f"bool {going}", f"float[] {state}"], build)
        return self.node(f"Loop<body = {body}>", trips, "yes", self.random.choice(values), outputs=2)

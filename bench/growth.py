"""How load time and memory grow with a graph's nodes: python -m bench.growth [--target sm_90].

Each figure comes from a fresh process. On the CPU it loads a session. For a chip it plans and generates the kernels
without compiling them, which needs no GPU.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.onnx_cpp2py_export import parser

import steppe

WIDTH = 16
Nodes = Iterator[onnx.NodeProto]


def node(op_type: str, inputs: list[str], output: str, **attributes: int | list[int]) -> onnx.NodeProto:
    return helper.make_node(op_type, inputs, [output], None, None, None, None, **attributes)


def maps(count: int) -> Nodes:
    """One chain that could all fuse."""
    for i in range(count):
        yield node("Add", [f"v{i}", "v0"], f"v{i + 1}") if i % 2 else node("Tanh", [f"v{i}"], f"v{i + 1}")


def layers(count: int) -> Nodes:
    """Residual blocks, each with weights of its own."""
    for i in range(count // 4):
        yield node("MatMul", [f"v{i}", f"weight{i}"], f"a{i}")
        yield node("Relu", [f"a{i}"], f"b{i}")
        yield node("Softmax", [f"b{i}"], f"c{i}")
        yield node("Add", [f"c{i}", f"v{i}"], f"v{i + 1}")


def branches(count: int) -> Nodes:
    """Tensors that are all alive at once, and meet in one node."""
    for i in range(count // 2):
        yield node("MatMul", ["v0", f"weight{i}"], f"a{i}")
        yield node("Relu", [f"a{i}"], f"b{i}")
    yield node("Concat", [f"b{i}" for i in range(count // 2)], "y", axis=1)


def shapes(count: int) -> Nodes:
    """Views whose shapes are computed."""
    for i in range(count // 5):
        yield node("Shape", [f"v{i}"], f"s{i}")
        yield node("Transpose", [f"v{i}"], f"a{i}")
        yield node("Sin", [f"a{i}"], f"b{i}")
        yield node("Flatten", [f"b{i}"], f"c{i}", axis=0)
        yield node("Reshape", [f"c{i}", f"s{i}"], f"v{i + 1}")


FAMILIES: dict[str, Callable[[int], Nodes]] = {family.__name__: family for family in (maps, layers, branches, shapes)}


def open_extents(count: int) -> str:
    """A sum of inputs that each name an extent of their own, any of which may be a broadcast."""
    inputs = ", ".join(f"float[unk{i},8] v{i}" for i in range(count))
    sums = " ".join(f"s{i} = Add({f's{i - 1}' if i > 1 else 'v0'}, v{i})" for i in range(1, count))
    return f"({inputs}) => (float[N,8] s{count - 1}) {{ {sums} }}"


def appends(count: int) -> str:
    """y = cat([y, f(y[:, -1:])]), unrolled."""
    steps = " ".join(
        f"last{i} = Slice(v{i}, back, end, one) mixed{i} = MatMul(last{i}, w) next{i} = Tanh(mixed{i}) "
        f"v{i + 1} = Concat<axis=1>(v{i}, next{i})"
        for i in range(count)
    )
    weight = ",".join(["0.125"] * WIDTH**2)
    return (
        f"(float[B,T,{WIDTH}] v0) => (float[B,U,{WIDTH}] v{count}) <int64[1] back = {{-1}}, int64[1] one = {{1}}, "
        f"int64[1] end = {{{2**63 - 1}}}, float[{WIDTH},{WIDTH}] w = {{{weight}}}> {{ {steps} }}"
    )


def strided_appends(count: int) -> str:
    """The same with y[:, -3::2], whose extents never simplify."""
    return (
        appends(count).replace("end, one)", "end, one, two)").replace("back = {-1}", "back = {-3}, int64[1] two = {2}")
    )


def assignments(count: int) -> str:
    """y[t] = f(y[t - 1]), unrolled."""
    steps = " ".join(
        f"t{i} = Constant<value = int64[1,1] {{{i + 1}}}>() s{i} = Constant<value = int64[1] {{{i}}}>() "
        f"last{i} = Gather(v{i}, s{i}) next{i} = Tanh(last{i}) v{i + 1} = ScatterND(v{i}, t{i}, next{i})"
        for i in range(count)
    )
    return f"(float[T,{WIDTH}] v0) => (float[T,{WIDTH}] v{count}) {{ {steps} }}"


def nested_loops(count: int) -> str:
    """Loops in loops, the innermost of which appends to what they all carry."""
    body = f"r{count} = Concat<axis=0>(v{count}, v0)"
    for i in reversed(range(count)):
        body = (
            f'r{i} = Loop(n, "", v{i}) <body = b{i} (int64 i{i}, bool c{i}, float[] v{i + 1}) '
            f"=> (bool d{i}, float[] r{i + 1}) {{ d{i} = Identity(c{i}) {body} }}>"
        )
    return f"(float[N] v0, int64 n) => (float[M] r0) {{ {body} }}"


# Graphs whose extents or buffers pile up, in ONNX's text syntax, each with a size that exporters reach.
PILES: dict[str, tuple[Callable[[int], str], int]] = {
    family.__name__: (family, size)
    for family, size in (
        (open_extents, 20),
        (appends, 100),
        (strided_appends, 100),
        (assignments, 2000),
        (nested_loops, 16),
    )
}


def make_model(family: str, count: int) -> bytes:
    nodes = list(FAMILIES[family](count))
    generator = np.random.default_rng(0)
    names = [name for one in nodes for name in one.input if name.startswith("weight")]
    weights = [numpy_helper.from_array(generator.random((WIDTH, WIDTH), np.float32), name) for name in names]
    x = helper.make_tensor_value_info("v0", TensorProto.FLOAT, ["N", WIDTH])
    graph = helper.make_graph(nodes, family, [x], [helper.make_empty_tensor_value_info(nodes[-1].output[0])], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def make_pile(family: str, size: int) -> bytes:
    # onnx.parser would read the bytes back, which Python's protobuf refuses for deeply nested graphs.
    succeeded, message, model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g {PILES[family][0](size)}'
    )
    assert succeeded, message
    return model


def measure(model: bytes, target: str) -> tuple[float, float]:
    """Processor seconds, and the growth of the peak of memory in MiB."""
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Forgets the peak so far.
    before, start = peak_mebibytes(), time.process_time()
    if target == "cpu":
        steppe.InferenceSession(model, steppe.SessionOptions(intra_op_num_threads=1), ["CPUExecutionProvider"])
    else:
        steppe.explain(model, target=target)
    return time.process_time() - start, peak_mebibytes() - before


def peak_mebibytes() -> float:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 1024


def measure_afresh(model: bytes, target: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, model, target).result()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--target", default="cpu")
    options.add_argument("--nodes", type=int, nargs="+", default=[3000, 10000, 30000])
    options.add_argument("--families", nargs="+", choices=[*FAMILIES, *PILES], default=[*FAMILIES, *PILES])
    arguments = options.parse_args()
    print("| Graph | Size | Seconds | µs each | MiB | KiB each |\n|---|--:|--:|--:|--:|--:|")
    for family in arguments.families:
        make, sizes = (make_pile, [PILES[family][1] * n for n in (1, 4)]) if family in PILES else (make_model, None)
        for size in sizes or arguments.nodes:
            seconds, memory = measure_afresh(make(family, size), arguments.target)
            figures = f"{seconds:.3f} | {seconds / size * 1e6:.0f} | {memory:.0f} | {memory / size * 1024:.1f}"
            print(f"| {family} | {size} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

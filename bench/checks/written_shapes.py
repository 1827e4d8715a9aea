"""Checks `steppe shapes` on the model folders under MODELS.

Each result must give every tensor a shape and pass ONNX's full checker. On each case, ONNX Runtime must give the same
answers from it as from the original, and the main graph's tensors must have the shapes written, with one extent for
each name.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import steppe
from bench import zoo
from bench.harness import command_line


def with_shapes_as_outputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Appends an output for the shape of each node's result, and returns their declarations in that order."""
    written = {name for node in model.graph.node for name in node.output}
    values = [value for value in (*model.graph.value_info, *model.graph.output) if value.name in written]
    for value in values:
        model.graph.node.append(helper.make_node("Shape", [value.name], [f"shape of {value.name}"]))
        model.graph.output.append(helper.make_tensor_value_info(f"shape of {value.name}", onnx.TensorProto.INT64, None))
    return values


def wrong_shapes(values: list[onnx.ValueInfoProto], shapes: zoo.Arrays) -> list[str]:
    extents: dict[str, int] = {}
    problems = []
    for value, shape in zip(values, shapes, strict=True):
        dims, seen = value.type.tensor_type.shape.dim, shape.tolist()
        pairs = zip(dims, seen, strict=False)
        said = [extents.setdefault(dim.dim_param, extent) if dim.dim_param else dim.dim_value for dim, extent in pairs]
        if len(dims) != len(seen) or said != seen:
            problems.append(f"{value.name} is {seen}, but {[dim.dim_param or dim.dim_value for dim in dims]} is {said}")
    return problems


def problems_of(source: Path, cases: list[Path], output: Path) -> list[str]:
    summary = steppe.write_shapes(source, output)
    problems = [f"{name} has no shape: {reason}" for name, reason in summary["unshaped"].items()]
    onnx.checker.check_model(output, full_check=True)
    model = onnx.load(output)
    count = len(model.graph.output)
    values = with_shapes_as_outputs(model)
    original, shaped = (
        zoo.reference_session(one, zoo.cores(), optimize=False) for one in (source, model.SerializeToString())
    )
    for case in cases:
        feed = zoo.inputs(case)
        results = shaped.run(None, feed)
        if not all(map(np.array_equal, results[:count], original.run(None, feed))):
            problems.append(f"{case.name}: the answers differ")
        problems += [f"{case.name}: {problem}" for problem in wrong_shapes(values, results[count:])]
    return problems


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_intermixed_args(arguments)
    failed = False
    for name in options.names or zoo.models(options.models):
        model, _, only = name.partition("/")
        cases = [options.models / name] if only else zoo.cases(options.models / model)
        with tempfile.TemporaryDirectory() as folder:
            problems = problems_of(options.models / model / "model.onnx", cases, Path(folder) / "shaped.onnx")
        print(f"{name}: {len(problems)} problems", *problems[:5], sep="\n  ", flush=True)
        failed = failed or bool(problems)
    return int(failed)

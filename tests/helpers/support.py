"""Helpers for every test: make a model, run it, and compare the outputs with a reference."""

import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import steppe

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("STEPPE_PROGRAM") or ROOT / "build" / "bin" / "steppe").resolve()
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
OPSET = 21
IR_VERSION = 10
# (rtol, atol) by the size of a float: a few roundings of a short computation.
TOLERANCES = {2: (1e-2, 1e-3), 4: (1e-4, 1e-5), 8: (1e-9, 1e-12)}
needs_links = pytest.mark.posix("symbolic links")


def gpu_problem():
    """Why no GPU is usable; empty when one is."""
    return steppe._native.gpu_problem()


def model_from_text(text, opset=OPSET, initializers=None):
    """A model from ONNX's text syntax, such as `g (float[N] x) => (float[N] y) { y = Relu(x) }`.

    `initializers` maps further names that the graph uses to arrays.
    """
    header = "" if text.lstrip().startswith("<") else f'<ir_version: {IR_VERSION}, opset_import: ["" : {opset}]>\n'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(_tensors(initializers))
    return model


def model_from_nodes(nodes, inputs, outputs, initializers=None, opset=OPSET):
    """A model from nodes of `onnx.helper.make_node`.

    `inputs` maps each name to an array, whose type and shape it declares, or to a pair of a NumPy type and a shape,
    which may hold names. `outputs` is such a mapping too, or a list of names, which declares no types.
    """
    if isinstance(outputs, dict):
        declared = _declare(outputs)
    else:
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", _declare(inputs), declared, _tensors(initializers))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=IR_VERSION)


def open_session(model, device="cpu", precision="fp32"):
    """`model` is a ModelProto, its bytes or a path."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    kind, _, ordinal = device.partition(":")
    options = {"precision": precision} | ({"device_id": int(ordinal)} if ordinal else {})
    return steppe.InferenceSession(source, providers=[(PROVIDERS[kind], options)])


def run(model, feed, device="cpu", precision="fp32"):
    return open_session(model, device, precision).run(None, feed)


def onnxruntime_outputs(model, feed):
    """The outputs of ONNX Runtime's CPU provider, with its graph rewrites off."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, [PROVIDERS["cpu"]]).run(None, feed)


def onnx_reference_outputs(model, feed):
    """The outputs of the onnx package's own evaluator."""
    from onnx.reference import ReferenceEvaluator

    return [np.asarray(output) for output in ReferenceEvaluator(model).run(None, feed)]


def assert_close(got, expected, rtol=None, atol=None, names=None):
    """Compares two lists of arrays: types, shapes and integers exactly, and floats within the type's tolerance."""
    assert len(got) == len(expected)
    for index, (actual, wanted) in enumerate(zip(got, map(np.asarray, expected), strict=True)):
        label = f"output {names[index] if names else index}"
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), label
        if np.array_equal(actual, wanted):
            continue
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, wanted, err_msg=label)
            continue
        usual_rtol, usual_atol = TOLERANCES[wanted.dtype.itemsize]
        np.testing.assert_allclose(
            actual.astype(np.float64),
            wanted.astype(np.float64),
            rtol=usual_rtol if rtol is None else rtol,
            atol=usual_atol if atol is None else atol,
            err_msg=label,
        )


def check(model, feed, device="cpu", precision="fp32", reference=onnxruntime_outputs, rtol=None, atol=None):
    """Runs the model on a feed, or on each of a list of them, against `reference(model, feed)`. Returns the session."""
    session = open_session(model, device, precision)
    names = [output.name for output in model.graph.output]
    for one in feed if isinstance(feed, list) else [feed]:
        assert_close(session.run(None, one), reference(model, one), rtol, atol, names)
    return session


def wait_for_graphs(device):
    """Graphs are built in order, on one thread, so the earlier ones are ready once a new one is."""
    session = open_session(model_from_text("g (float[N] x) => (float[N] y) { y = Neg(x) }"), device)
    deadline = time.monotonic() + 60
    while session.stats()["graph_runs"] == 0:
        assert time.monotonic() < deadline
        session.run(None, {"x": np.ones(1, np.float32)})
        time.sleep(0.001)


def raises(kind, text):
    """As `pytest.raises`, for a message that holds `text` literally."""
    return pytest.raises(kind, match=re.escape(text))


def random_array(shape, dtype=np.float32, seed=0):
    """Seeded values: standard normal floats, integers from 0 to 9, or fair booleans."""
    generator = np.random.default_rng(seed)
    kind = np.dtype(dtype).kind
    values = generator.integers(0, 2 if kind == "b" else 10, shape) if kind in "biu" else generator.normal(size=shape)
    return np.asarray(values).astype(dtype)


def run_program(*arguments, env=None, cwd=None):
    """Runs the `steppe` program, with `env` added to the environment, and returns the finished process."""
    return subprocess.run(
        [PROGRAM, *map(str, arguments)],
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        check=False,
    )


def outputs_of_the_program(model, feed, folder, machine):
    onnx.save(model, folder / "model.onnx")
    (folder / "inputs").mkdir()
    for name, array in feed.items():
        np.save(folder / "inputs" / name, array)
    arguments = ["--inputs", "inputs", "--device", "cuda", "--output", "outputs"]
    result = run_program("run", "model.onnx", *arguments, env=machine, cwd=folder)
    assert result.returncode == 0, result.stderr
    return [np.load(folder / "outputs" / f"{output.name}.npy") for output in model.graph.output]


def _tensors(arrays):
    return [numpy_helper.from_array(np.asarray(array), name) for name, array in (arrays or {}).items()]


def _declare(values):
    declared = []
    for name, value in values.items():
        dtype, shape = value if isinstance(value, tuple) else (value.dtype, value.shape)
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
    return declared


def spilled_bytes(model, chip, precision, template, folder):
    """What the real NVRTC spills in each kernel that instantiates a template of this name."""
    onnx.save(model, folder / "model.onnx")
    options = ["--target", f"sm_{chip}", "--precision", precision, "--cache", folder]
    verbose = {"STEPPE_NVRTC": "", "STEPPE_NVRTC_FLAGS": "--ptxas-options=-v", "STEPPE_COMPILE_BATCH_MS": "0"}
    result = run_program("compile", folder / "model.onnx", *options, env=verbose)
    assert result.returncode == 0, result.stderr
    return {
        kernel[0]: int(re.search(r"(\d+) bytes spill stores", source.with_suffix(".log").read_text())[1])
        for source in folder.glob("*.cu")
        if (kernel := re.search(template + "<.*?>", source.read_text()))
    }

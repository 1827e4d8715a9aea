"""Steppe as a provider inside the installed ONNX Runtime, which may be any release from 1.23."""

import csv
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from steppe import errors, ort_plugin
from support import ROOT, assert_close, model_from_text, onnxruntime_outputs, open_session, raises, random_array

try:
    ort_plugin.library_path()
except errors.NoSuchFile as missing:
    pytest.skip(str(missing), allow_module_level=True)

RELEASE = int(onnxruntime.__version__.split(".")[1])
shares = pytest.mark.skipif(onnxruntime.__version__ == "1.23.0", reason="it cannot share a model with a plugin")
X = random_array((3, 4))
WEIGHTS = {"w": random_array((4, 4), seed=1)}
HEADER = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3, "local" : 1]>\n'
DENSE = "g (float[N,4] x) => (float[N,4] y) { [product] a = MatMul(x, w) y = Tanh(a) }"
# Steppe runs no operator of ai.onnx.ml.
FOREIGN = "ai.onnx.ml.Binarizer <threshold = 0.1>"


def model_of(text):
    return model_from_text(HEADER + text, initializers=WEIGHTS if "w)" in text else None)


def log_in(capfd):
    """On Windows, ONNX Runtime logs in UTF-16."""
    return capfd.readouterr().err.replace("\0", "")


def open_in_ort(model, device="cpu", options=None, **more):
    options = ort_plugin.session_options(options, **{"device": device, "precision": "fp32"} | more)
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, options)


@pytest.fixture
def steps(tmp_path):
    """Checks a model's answers on some feeds, and returns the kinds of node that ran, sorted."""

    def run(text, feeds, device="cpu"):
        model, options = model_of(text), onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = open_in_ort(model, device, options)
        for feed in feeds:
            assert_close(session.run(None, feed), onnxruntime_outputs(model, feed))
        with open(session.end_profiling()) as file:
            nodes = {event["name"]: event["args"] for event in json.load(file) if event["cat"] == "Node"}
        return sorted("Steppe" if one["provider"] == ort_plugin.PROVIDER else one["op_name"] for one in nodes.values())

    return run


def test_a_whole_model_is_one_node_for_every_shape(steps, device):
    assert steps(DENSE, [{"x": X}, {"x": X[:1]}, {"x": X[:0]}], device) == ["Steppe"]


def test_attributes_of_every_kind_cross(steps):
    text = """g (float[N,4] x, int64 n) => (float[N,4] y, float[4,N] t, float[1] c, float[N,1,1,4] r) {
      y = LeakyRelu <alpha = 0.3> (x)
      t = Transpose <perm = [1, 0]> (x)
      one = Constant <value_ints = [1]> ()
      shape = Reshape(n, one)
      c = ConstantOfShape <value = float[1] {2.5}> (shape)
      rows = Unsqueeze(x, one)
      square = Unsqueeze(w, one)
      matrix = Transpose <perm = [1, 0, 2]> (square)
      r = RNN <hidden_size = 4, activations = ["LeakyRelu"], activation_alpha = [0.2], direction = "reverse">
          (rows, matrix, matrix)
      unused = Neg(w)
    }"""
    assert steps(text, [{"x": X, "n": np.array(1)}]) == ["Steppe"]


def test_if_and_loop_are_taken_whole(steps, device):
    text = """g (float[N,4] x, int64 n) => (float[N,4] y) {
      total = ReduceSum <keepdims = 0> (x)
      zero = Constant <value_float = 0.0> ()
      positive = Greater(total, zero)
      a = If(positive) <then_branch = g () => (float[N,4] p) { p = MatMul(x, w) },
                        else_branch = g () => (float[N,4] q) <float[1] own = {3.0}> { q = Mul(x, own) }>
      y = Loop(n, , a) <body = body (int64 i, bool go, float[N,4] s) => (bool more, float[N,4] next) {
        more = Identity(go)
        next = Add(s, s)
      }>
    }"""
    assert steps(text, [{"x": X, "n": np.array(3)}, {"x": -X, "n": np.array(0)}], device) == ["Steppe"]


def test_a_branch_may_be_the_only_reader_of_an_input(steps, capfd):
    text = """g (float[N,4] x, bool c) => (float[N,4] y) {
      y = If(c) <then_branch = a () => (float[N,4] p) { p = Neg(x) },
                 else_branch = b () => (float[N,4] q) { q = Neg(x) }>
    }"""
    ran = steps(text, [{"x": X, "c": np.array(True)}])
    assert ran == (["Steppe"] if RELEASE >= 27 else ["If", "Neg"])
    assert ('only a subgraph reads "x"' in log_in(capfd)) == (RELEASE < 27)


@shares
def test_the_rest_is_left_to_onnx_runtime_with_a_warning(steps, capfd, device):
    text = f"""g (float[N,4] x) => (float[N,4] y, float[N,4] a) {{
      a = MatMul(x, w)  [odd] b = {FOREIGN} (a)  c = Tanh(a)  y = Add(b, c)
    }}"""
    assert steps(text, [{"x": X}], device) == ["Binarizer", "Steppe", "Steppe"]
    assert 'Binarizer "odd": operators of the domain "ai.onnx.ml" are not supported' in log_in(capfd)


@shares
@pytest.mark.parametrize("stale", ["float[1,4]", "float[N,7]", "float[4]", "float"])
def test_a_stale_shape_between_providers_is_only_a_hint(steps, stale):
    text = f"""g (float[] x) => (float[] y) <{stale} b> {{ b = {FOREIGN} (x)  y = Neg(b) }}"""
    assert steps(text, [{"x": X}, {"x": X[:1]}, {"x": X[0]}, {"x": X}]) == ["Binarizer", "Steppe"]


@shares
def test_a_group_that_its_hints_make_impossible_waits_for_the_true_shapes(steps):
    text = f"""g (float[] x) => (float[] y) <float[1,4] a, int64[1] all = {{12}}> {{
      a = Tanh(x)  b = {FOREIGN} (a)  c = Add(a, b)  y = Reshape(c, all)
    }}"""
    assert steps(text, [{"x": X}]) == ["Binarizer", "Steppe", "Steppe"]


def test_a_declared_scalar_may_be_fed_as_a_vector(steps, device):
    text = "g (float[N,4] x, float rate) => (float[N,4] y) { y = Mul(x, rate) }"
    assert steps(text, [{"x": X, "rate": np.array(rate, np.float32)} for rate in (2, [3], X[0])], device) == ["Steppe"]


@shares
def test_strings_and_sequences_are_left(steps):
    text = """g (float[N,4] x) => (float[N,4] y, int64 count) {
      a = Floor(x)  text = Cast <to = 8> (a)  b = Cast <to = 1> (text)  y = Neg(b)
      list = SplitToSequence(y)  count = SequenceLength(list)
    }"""
    ran = steps(text, [{"x": X}])
    assert ran.count("Cast") == 2 and "Steppe" in ran and not {"Floor", "Neg"} & set(ran)


@shares
def test_a_node_whose_attribute_steppe_refuses_is_left(steps, capfd):
    text = """g (float[N,1,4] x) => (float[N,1,?] y) <float[3] scales = {1.0, 1.0, 2.0}> {
      a = Tanh(x)
      y = Resize <mode = "nearest", nearest_mode = ""> (a, , scales)
    }"""
    assert steps(text, [{"x": X[:, None]}]) == ["Resize", "Steppe"]
    assert "nearest_mode" in log_in(capfd)


@shares
def test_the_parts_of_a_loop_that_cannot_be_taken_whole(steps):
    text = f"""g (float[N,4] x, int64 n) => (float[N,4] y) {{
      a = Tanh(x)
      y = Loop(n, , a) <body = body (int64 i, bool go, float[N,4] s) => (bool go, float[N,4] next) {{
        b = MatMul(s, w)  next = {FOREIGN} (b)
      }}>
    }}"""
    inner = "Steppe" if RELEASE >= 25 else "MatMul"
    assert steps(text, [{"x": X, "n": np.array(2)}]) == sorted(["Binarizer", "Loop", "Steppe", inner])


def test_only_the_first_release_cannot_share_a_model(steps, capfd):
    ran = steps(f"g (float[N,4] x) => (float[N,4] y) {{ a = Tanh(x) y = {FOREIGN} (a) }}", [{"x": X}])
    is_first = onnxruntime.__version__ == "1.23.0"
    assert ran == ["Binarizer", "Tanh" if is_first else "Steppe"]
    assert ("Steppe runs none of this model" in log_in(capfd)) == is_first


def test_a_models_own_functions_are_taken(steps):
    text = """g (float[N,4] x) => (float[N,4] y) { a = Tanh(x) y = local.Twice(a) }
    <domain: "local", opset_import: ["" : 21]> Twice (v) => (r) { r = Add(v, v) }"""
    assert steps(text, [{"x": X}]) == ["Steppe"]


def test_external_weights_outlive_their_file_and_serve_threads(tmp_path, device):
    model = model_of(DENSE)
    expected = onnxruntime_outputs(model, {"x": X})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    session = open_in_ort(tmp_path / "model.onnx", device)
    (tmp_path / "weights").write_bytes(bytes(64))
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(lambda _: session.run(None, {"x": X}), range(16)):
            assert_close(outputs, expected)


@pytest.mark.parametrize("device", ["cuda"])
def test_the_precision_is_followed(device):
    model = model_from_text(HEADER + DENSE.replace("4", "16"), initializers={"w": random_array((16, 16), seed=1)})
    feed = {"x": np.full((3, 16), 1e6, np.float32)}
    with raises(Exception, "float16"):
        open_in_ort(model, device, precision="fp16").run(None, feed)
    kept = open_in_ort(model, device, precision="fp16", keep_fp32="product")
    assert_close(kept.run(None, feed), onnxruntime_outputs(model, feed))


def test_a_bad_index_fails_the_run_and_spares_the_session():
    session = open_in_ort(model_of("g (float[N,4] x, int64[1] i) => (float[1,4] y) { [pick] y = Gather(x, i) }"))
    with raises(ort_errors.Fail, 'Gather "pick"'):
        session.run(None, {"x": X, "i": np.array([3])})
    assert_close(session.run(None, {"x": X, "i": np.array([2])}), [X[2:]])
    assert session.get_providers()[0] == ort_plugin.PROVIDER


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, 'the precision is "fp8"'),
        ({"precison": "fp16"}, 'has no option "precison"'),
        ({"device": "auto"}, "must be cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "99"),
        ({"threads": "-1"}, "must be a whole number"),
        ({"keep_fp32": "product,nothing"}, 'keep_fp32 names "nothing"'),
    ],
)
def test_a_wrong_option_fails_the_session(options, message):
    with raises(Exception, message):
        open_in_ort(model_of(DENSE), **options)


def test_no_gpu_is_an_error_and_the_library_serves_without_the_package():
    script = """import sys, onnxruntime as ort
ort.register_execution_provider_library("any name", sys.argv[1])
options = ort.SessionOptions()
options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == "SteppeExecutionProvider"], {})
ort.InferenceSession(sys.stdin.buffer.read(), options)"""
    finished = subprocess.run(
        [sys.executable, "-c", script, ort_plugin.library_path()],
        input=model_of(DENSE).SerializeToString(),
        env=os.environ | {"STEPPE_CUDA_DRIVER": str(ROOT / "no such driver")},
        capture_output=True,
        check=False,
    )
    assert finished.returncode == 1
    assert b"no GPU is usable: no NVIDIA driver was found" in finished.stderr
    assert b"Falling back" not in finished.stdout


@pytest.mark.parametrize("device", ["cuda"])
def test_kernels_are_launched_in_the_order_of_the_file(device, tmp_path, monkeypatch):
    text = """g (float[N,4] x) => (float[N,4] a, float[N,4] b, float[N,4] c) {
      [first] a = Softmax(x)  [second] b = Softmax <axis = 0> (x)  [third] c = LogSoftmax(a)
    }"""
    traces = [tmp_path / "own.tsv", tmp_path / "plugin.tsv"]
    for trace, open_model in zip(traces, (open_session, open_in_ort), strict=True):
        monkeypatch.setenv("STEPPE_TRACE", str(trace))
        open_model(model_of(text), device).run(None, {"x": X})
    own, through = (csv.DictReader(trace.read_text().splitlines()[1:], delimiter="\t") for trace in traces)
    order = [launch["node"] for launch in own]
    assert len(set(order)) > 1
    assert [launch["node"] for launch in through] == order


@shares
@pytest.mark.parametrize("names", ["left,right", "one,two", ""])
def test_keep_fp32_takes_a_list_over_several_groups_and_a_name_with_a_comma(names):
    model = model_of(f"g (float[N,4] x) => (float[N,4] y) {{ a = Neg(x) b = Abs(a) c = {FOREIGN}(b) y = Add(b, c) }}")
    for index, name in ((0, "left"), (1, "one,two"), (3, "right")):
        model.graph.node[index].name = name
    assert_close(open_in_ort(model, keep_fp32=names).run(None, {"x": X}), onnxruntime_outputs(model, {"x": X}))

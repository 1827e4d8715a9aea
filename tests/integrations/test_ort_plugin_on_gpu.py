"""The plugin's provider whose tensors ONNX Runtime keeps on the GPU."""

import numpy as np
import onnxruntime
import pytest

from conftest import EMULATED_CHIPS
from host_program import Driver, on_gpu
from steppe import errors, ort_plugin
from support import assert_close, model_from_text, onnxruntime_outputs, raises, random_array

try:
    ort_plugin.library_path()
except errors.NoSuchFile as missing:
    pytest.skip(str(missing), allow_module_level=True)

pytestmark = pytest.mark.parametrize("device", ["cuda"])
shares = pytest.mark.skipif(onnxruntime.__version__ == "1.23.0", reason="it cannot share a model with a plugin")
X, W = random_array((3, 4)), random_array((4, 4), seed=1)
HEADER = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>\n'
DENSE = model_from_text("g (float[N,4] x) => (float[N,4] y) { a = MatMul(x, w) y = Tanh(a) }", initializers={"w": W})
MIXED = model_from_text(
    HEADER + "g (float[N,4] x) => (float[N,4] y) { a = Neg(x)  b = ai.onnx.ml.Binarizer(a)  y = Add(a, b) }"
)
PICK = model_from_text("g (float[N,4] x, int64[1] i) => (float[1,4] y) { [pick] y = Gather(x, i) }")


def open_in_ort(model, **more):
    options = ort_plugin.session_options(gpu_tensors=True, precision="fp32", **more)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def nvidia_gpu():
    """In older CPU-only packages, the plain name "cuda" has no vendor."""
    return onnxruntime.OrtDevice.make("cuda", 0, 0x10DE)._get_c_device()


def bind(session, x, y):
    binding = session.io_binding()
    binding._iobinding.bind_input("x", nvidia_gpu(), np.float32, x.shape(), x.data_ptr())
    binding._iobinding.bind_output("y", nvidia_gpu(), np.float32, y.shape(), y.data_ptr())
    return binding


def run_options(key, value="1"):
    options = onnxruntime.RunOptions()
    options.add_run_config_entry(key, value)
    return options


def copied_bytes(call):
    """Only the emulator counts them."""
    take = Driver().library.take_copied_bytes if EMULATED_CHIPS else lambda: 0
    take()
    call()
    return take()


def test_bound_tensors_are_not_copied(device):
    session, x, y = open_in_ort(DENSE), on_gpu(X), on_gpu(0 * X)
    binding = bind(session, x, y)
    assert session.get_providers()[0] == ort_plugin.CUDA_PROVIDER
    assert copied_bytes(lambda: session.run_with_iobinding(binding)) == 0
    assert_close([y.numpy()], onnxruntime_outputs(DENSE, {"x": X}))
    binding._iobinding.bind_output("y", nvidia_gpu())
    assert copied_bytes(lambda: session.run_with_iobinding(binding)) == 0
    assert binding.get_outputs()[0].device_name() == "cuda"
    assert_close(binding.copy_outputs_to_cpu(), [y.numpy()])


def test_one_buffer_may_be_input_and_output(device):
    model = model_from_text("g (float[4,4] x) => (float[4,4] y) { y = Transpose(x) }")
    session, state = open_in_ort(model), on_gpu(W)
    session.run_with_iobinding(bind(session, state, state))
    assert_close([state.numpy()], [W.T])


@pytest.mark.parametrize(
    "model",
    [
        DENSE,
        pytest.param(MIXED, marks=shares),
        model_from_text("g (float[N,4] x) => (int64[2,?] y, int64[2] s) { a = Relu(x)  y = NonZero(a)  s = Shape(x) }"),
    ],
    ids=["whole", "shared with the CPU", "a shape that depends on data"],
)
def test_arrays_are_copied_there_and_back(device, model):
    session = open_in_ort(model)
    for x in (X, X[:1], X[:0], X, X):
        assert_close(session.run(None, {"x": x}), onnxruntime_outputs(model, {"x": x}))


def test_a_weight_that_is_an_input_is_sent_only_when_it_is_replaced(device, tmp_path, monkeypatch):
    model = model_from_text("g (float[N,4] x, float[4,4] w) => (float[N,4] y) { t = Tanh(w)  y = MatMul(x, t) }")
    model.graph.initializer.extend(DENSE.graph.initializer)
    monkeypatch.setenv("STEPPE_TRACE", str(tmp_path / "trace"))
    session = open_in_ort(model)
    session.run(None, {"x": X})
    del session
    assert "# 1 launches" in (tmp_path / "trace").read_text()  # The Tanh was folded at load.
    monkeypatch.delenv("STEPPE_TRACE")
    session, x, y = open_in_ort(model), on_gpu(X), on_gpu(0 * X)
    binding = bind(session, x, y)
    for replacement in (2 * W, 3 * W):
        assert copied_bytes(lambda: session.run_with_iobinding(binding)) == 0
        assert_close([y.numpy()], [X @ np.tanh(W)])
        assert_close(session.run(None, {"x": X, "w": replacement}), [X @ np.tanh(replacement)])


@pytest.mark.parametrize("model", [DENSE, pytest.param(MIXED, marks=shares)], ids=["whole", "shared with the CPU"])
def test_runs_go_on_the_callers_stream_with_no_wait(device, model):
    host, x, y = Driver(), on_gpu(0 * X), on_gpu(0 * X)
    session = open_in_ort(model, user_compute_stream=host.cuda_stream)
    binding, arrays = bind(session, x, y), [X * scale for scale in range(-2, 3)]
    sources, sinks = [on_gpu(array) for array in arrays], [on_gpu(0 * X) for _ in arrays]
    for source, sink in zip(sources, sinks, strict=True):
        host.copy(source, x)
        session.run_with_iobinding(binding, run_options("disable_synchronize_execution_providers"))
        assert not EMULATED_CHIPS or host.queued_work() > 0
        host.copy(y, sink)
    host.copy(sources[0], x)
    session.run_with_iobinding(binding)
    expected = [onnxruntime_outputs(model, {"x": array})[0] for array in arrays]
    assert_close([value.numpy() for value in (*sinks, y)], [*expected, expected[0]])


def test_an_error_names_its_node_with_or_without_a_wait(device, capfd):
    host, no_wait = Driver(), run_options("disable_synchronize_execution_providers")
    session, good, bad = open_in_ort(PICK, user_compute_stream=host.cuda_stream), np.array([2]), np.array([3])
    for options in (None, no_wait):
        with raises(Exception, 'Gather "pick"'):
            session.run(None, {"x": X, "i": bad}, options)
    x, y = on_gpu(X), on_gpu(X[:1])
    binding = bind(session, x, y)
    binding.bind_cpu_input("i", bad)
    session.run_with_iobinding(binding, no_wait)
    host.synchronize()
    capfd.readouterr()
    assert_close(session.run(None, {"x": X, "i": good}), [X[2:]])
    assert 'a run that was not waited for has failed: Gather "pick"' in capfd.readouterr().err.replace("\0", "")


@pytest.mark.skipif(not EMULATED_CHIPS, reason="a real GPU may have other users")
@pytest.mark.parametrize("gpu_tensors", [False, True])
def test_arena_shrinkage_frees_steppes_arenas(device, gpu_tensors):
    model = model_from_text("g (float[N,4] x) => (float[N,4] y) { a = Softmax <axis = 0> (x)  y = Softmax(a) }")
    options = ort_plugin.session_options(gpu_tensors=gpu_tensors)
    host, session = Driver(), onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.run(None, {"x": X})
    before = host.used_bytes()
    session.run(None, {"x": X}, run_options("memory.enable_memory_arena_shrinkage", "cpu:0"))
    assert host.used_bytes() < before


def test_a_wrong_option_is_named(device):
    with raises(errors.InvalidArgument, "device is 'cpu', but gpu_tensors needs one of cuda:0"):
        open_in_ort(DENSE, device="cpu")
    with raises(Exception, "user_compute_stream needs SteppeCudaExecutionProvider"):
        onnxruntime.InferenceSession(DENSE.SerializeToString(), ort_plugin.session_options(user_compute_stream=7))
    if len(EMULATED_CHIPS) > 1:
        assert_close(open_in_ort(DENSE, device="cuda:1").run(None, {"x": X}), onnxruntime_outputs(DENSE, {"x": X}))

"""Ctrl-C stops a load, a compilation or a run within a second, and leaves everything usable."""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import pytest
from onnx import helper

import steppe
from conftest import EMULATED_CHIPS, ON_WINDOWS
from steppe import OrtValue, errors
from support import (
    PROGRAM,
    assert_close,
    model_from_nodes,
    model_from_text,
    onnxruntime_outputs,
    open_session,
    raises,
    random_array,
)

emulated = pytest.mark.skipif(not EMULATED_CHIPS, reason="only the emulator's NVRTC sleeps when asked to")
on_gpu = pytest.mark.parametrize("device", ["cuda"])

NEGATE = model_from_text("g (float[N] x) => (float[N] y) { y = Neg(x) }")
# Its sum has N cubed terms, and no tensor is stored.
CUBE = model_from_text(
    """g (float[N] x) => (float[N] y) <int64[1] one = {1}, int64[2] rest = {1, 2}> {
        a = Unsqueeze(x, rest)  b = Unsqueeze(x, one)  p = Mul(a, b)  q = Mul(p, x)  s = Sin(q)
        y = ReduceSum<keepdims=0>(s, rest) }"""
)


@contextlib.contextmanager
def stopped_by_ctrl_c(after=0.3):
    sent = []

    def press():
        sent.append(time.monotonic())
        if ON_WINDOWS:
            signal.raise_signal(signal.SIGINT)
        else:
            os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(after, press)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
        assert time.monotonic() - sent[0] < 1
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


def cpu_session(model, threads):
    options = steppe.SessionOptions()
    options.intra_op_num_threads = threads
    return steppe.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def ones(*shape):
    return np.ones(shape, np.float32)


def far_apart(count):
    corners = 2 * np.arange(count, dtype=np.float32)[None, :, None]
    return corners + np.float32([0, 0, 1, 1])


# Each has one kernel that takes many seconds for the first size. The functions give a size's feed and its output.
LONG_KERNELS = {
    "reduction": (CUBE, 4000, lambda n: {"x": ones(n)}, lambda n: ones(n) * np.float32(n * n * np.sin(1))),
    "product": (
        model_from_text("g (float[B,N,N] x) => (float[] y) { y = MatMul(x, x) }"),
        8000,
        lambda n: {"x": ones(1, n, n)},
        lambda n: n * ones(1, n, n),
    ),
    "convolution": (
        model_from_text(
            "g (float[1,64,H,W] x) => (float[] y) { y = Conv(x, w) }", initializers={"w": ones(64, 64, 25, 25)}
        ),
        500,
        lambda n: {"x": ones(1, 64, n + 24, n + 24)},
        lambda n: 64 * 25 * 25 * ones(1, 64, n, n),
    ),
    "sort": (
        model_from_text("g (float[N] x) => (float[] y) { k = Shape(x)  y, places = TopK(x, k) }"),
        10_000_000,
        lambda n: {"x": np.arange(n, dtype=np.float32)},
        lambda n: np.arange(n, dtype=np.float32)[::-1],
    ),
    "suppression": (
        model_from_text(
            """g (float[1,N,4] x, float[1,1,N] scores) => (int64[] y) <int64[1] most = {1000000}> {
                y = NonMaxSuppression(x, scores, most) }"""
        ),
        200_000,
        lambda n: {"x": far_apart(n), "scores": ones(1, 1, n)},
        lambda n: np.int64([[0, 0, box] for box in range(n)]),
    ),
    "recurrence": (
        model_from_text(
            "g (float[T,1,1] x) => (float[] y) { all, y = GRU<hidden_size=1024>(x, w, r) }",
            initializers={"w": 0 * ones(1, 3072, 1), "r": ones(1, 3072, 1024)},
        ),
        10_000,
        lambda n: {"x": ones(n, 1, 1)},
        lambda n: 0 * ones(1, 1, 1024),
    ),
    "regions": (
        model_from_text(
            """g (float[1,64,8,8] x, float[N,4] boxes, int64[N] images) => (float[] y) {
                y = RoiAlign<sampling_ratio=128>(x, boxes, images) }"""
        ),
        100_000,
        lambda n: {"x": ones(1, 64, 8, 8), "boxes": ones(n, 1) * np.float32([1, 1, 5, 5]), "images": np.zeros(n, int)},
        lambda n: ones(n, 64, 1, 1),
    ),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", LONG_KERNELS)
def test_one_long_kernel_on_the_cpu(name, threads):
    model, size, feed_of, output_of = LONG_KERNELS[name]
    session, feed = cpu_session(model, threads), feed_of(size)
    with stopped_by_ctrl_c(after=0.7):
        session.run(None, feed)
    assert_close(session.run(None, feed_of(3)), [output_of(3)])


@pytest.mark.parametrize(
    ("node", "x", "w", "is_constant"),
    [
        ("MatMul", (2101, 1500), (1500, 1500), True),
        ("MatMul", (3, 1101, 1200), (3, 1200, 1200), True),
        ("MatMul", (2, 1701, 1600), (2, 1600, 1600), False),
        ("Conv<pads=[9,1,4,2], strides=[2,1], dilations=[3,1]>", (3, 64, 201, 220), (64, 64, 7, 7), True),
        ("Conv<pads=[3000,3], group=2>", (1, 256, 2001), (256, 128, 71), True),
    ],
)
def test_a_product_that_is_cut_into_pieces_is_exact(node, x, w, is_constant):
    feed = {name: random_array(shape, np.int8).astype(np.float32) - 4 for name, shape in (("x", x), ("w", w))}
    weights = {"w": feed.pop("w")} if is_constant else {}
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    model = model_from_text(f"g ({inputs}) => (float[] y) {{ y = {node}(x, w) }}", initializers=weights)
    assert_close(cpu_session(model, 1).run(None, feed), onnxruntime_outputs(model, feed), rtol=0, atol=0)


def test_terminate_stops_a_run_that_has_no_loop():
    options = steppe.RunOptions()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with raises(errors.RuntimeException, "RunOptions.terminate"):
        open_session(CUBE).run(None, {"x": ones(4000)}, options)


@pytest.fixture(scope="module")
def slow_to_load():
    nodes = [helper.make_node("Softmax", [f"x{i}"], [f"x{i + 1}"], axis=i % 2) for i in range(40_000)]
    return model_from_nodes(nodes, {"x0": (np.float32, ["N", "M"])}, nodes[-1].output).SerializeToString()


@pytest.mark.parametrize("after", [0.2, 1])
def test_a_long_load(device, slow_to_load, after):
    with stopped_by_ctrl_c(after):
        open_session(slow_to_load, device)
    assert_close(open_session(NEGATE, device).run(None, {"x": ones(2)}), [-ones(2)])


@emulated
@on_gpu
@pytest.mark.parametrize("call", ["session", "compile_kernels", "first run"])
def test_one_long_compilation(device, call, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("STEPPE_NVRTC_FLAGS", "--sleep=3000")
    unranked = open_session(model_from_text("g (float[] x) => (float[] y) { y = Neg(x) }"), device)
    calls = {
        "session": lambda: open_session(NEGATE, device),
        "compile_kernels": lambda: steppe.compile_kernels(CUBE.SerializeToString()),
        "first run": lambda: unranked.run(None, {"x": ones(2)}),
    }
    with stopped_by_ctrl_c():
        calls[call]()
    assert list(tmp_path.iterdir()) == []
    monkeypatch.delenv("STEPPE_NVRTC_FLAGS")
    assert_close(unranked.run(None, {"x": ones(2)}), [-ones(2)])


@pytest.mark.posix("signals")
def test_python_exits_cleanly_after_it_stopped_the_real_nvrtc(tmp_path):
    model = model_from_text(
        "g (float[N,64,H,W] x) => (float[] y) { y = Conv(x, w) }", initializers={"w": ones(256, 64, 3, 3)}
    )
    onnx.save(model, tmp_path / "model.onnx")
    script = """if True:
        import signal, time, steppe
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        due = time.monotonic() + 0.5
        try:
            steppe.compile_kernels("model.onnx", target=["sm_80", "sm_89", "sm_90"], cache_dir="cache")
        except KeyboardInterrupt:
            print(time.monotonic() - due)
    """
    environment = os.environ | {"STEPPE_NVRTC": ""}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert float(result.stdout) < 1
    assert not list(tmp_path.glob("cache/.*"))


@contextlib.contextmanager
def gpu_stalled(seconds):
    with contextlib.ExitStack() as stack:
        # Freeing a session that an earlier test left in a cycle would wait until the stall is over.
        gc.disable()
        stack.callback(gc.enable)
        if EMULATED_CHIPS:
            stall = ctypes.CDLL(os.environ["STEPPE_CUDA_DRIVER"]).stall_for_milliseconds
            stall(int(1000 * seconds))
            stack.callback(stall, 0)
        else:
            # Steppe's streams follow the default one.
            pytest.importorskip("torch").cuda._sleep(int(2e9 * seconds))
        yield


@on_gpu
@pytest.mark.parametrize("size", [5, 3_000_000], ids=["for kernels", "for a copy"])
@pytest.mark.parametrize("graphs", ["", "1"], ids=["graph", "direct"])
def test_a_long_wait_for_the_gpu(device, size, graphs, monkeypatch):
    monkeypatch.setenv("STEPPE_NO_GRAPHS", graphs)
    model = model_from_text("g (float[N] x) => (float[] y) <int64[1] i = {-1}> { y = Gather(x, i) }")
    session, x = open_session(model, device), np.arange(size, dtype=np.float32)
    for _ in range(3):
        session.run(None, {"x": x})
        time.sleep(0.05)
    with gpu_stalled(5):
        for _ in range(2):  # The second run waits for the kernels of the first.
            with stopped_by_ctrl_c():
                session.run(None, {"x": x})
    assert_close(session.run(None, {"x": 2 * x}), [2 * x[-1:]])


@on_gpu
@pytest.mark.parametrize("is_owned", [True, False], ids=["a value", "a bare address"])
def test_kernels_never_outlive_the_memory_that_they_use(device, is_owned):
    session, result = open_session(NEGATE, device), OrtValue.ortvalue_from_numpy(ones(64), device)
    source, binding = OrtValue.ortvalue_from_numpy(ones(64), device), session.io_binding()
    binding.bind_ortvalue_output("y", result)
    if is_owned:
        binding.bind_ortvalue_input("x", source)
    else:
        binding.bind_input("x", device, 0, np.float32, [64], source.data_ptr())
    session.run_with_iobinding(binding)
    source.update_inplace(2 * ones(64))
    options, start = steppe.RunOptions(), time.monotonic()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with gpu_stalled(2):
        with raises(errors.RuntimeException, "RunOptions.terminate"):
            session.run_with_iobinding(binding, options)
        assert (time.monotonic() - start < 1.2) == is_owned
    del source, binding
    reused = OrtValue.ortvalue_from_numpy(7 * ones(64), device)
    assert_close([result.numpy(), reused.numpy()], [-2 * ones(64), 7 * ones(64)])


def stop_program(arguments, folder, is_due, ending=signal.SIGINT, env=None):
    def heed_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command, environment = [PROGRAM, *arguments.split()], os.environ | (env or {})
    with subprocess.Popen(command, cwd=folder, env=environment, preexec_fn=heed_ctrl_c) as program:
        while not is_due():
            assert program.poll() is None
        program.send_signal(ending)
        try:
            assert program.wait(timeout=1) == -ending
        finally:
            program.kill()


@pytest.mark.parametrize(
    "arguments",
    [
        "bench model.onnx --device cpu --shape 4000",
        pytest.param("compile model.onnx --target sm_90 --cache cache", marks=emulated),
    ],
)
@pytest.mark.posix("signals")
def test_the_program_stops(arguments, tmp_path):
    onnx.save(CUBE, tmp_path / "model.onnx")
    stop_program(arguments, tmp_path, lambda: time.sleep(0.5) or True, env={"STEPPE_NVRTC_FLAGS": "--sleep=9000"})
    assert list(tmp_path.glob("cache/*")) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.posix("signals")
def test_the_program_leaves_no_half_written_file(ending, tmp_path):
    model = model_from_text("g (float[1] x) => (float[] y) <int64[1] n = {50000000}> { y = Expand(x, n) }")
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", ones(1))
    outputs = tmp_path / "outputs"
    outputs.mkdir()
    stop_program(
        "run model.onnx --device cpu --input x=x.npy --output outputs", tmp_path, lambda: os.listdir(outputs), ending
    )
    assert os.listdir(outputs) == []

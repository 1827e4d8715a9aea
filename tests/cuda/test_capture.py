"""Nothing that Steppe does disturbs its host program: a stream capture stays valid, and signals stay the host's."""

import contextlib
import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from conftest import EMULATED_CHIPS
from host_program import GLOBAL, RELAXED, THREAD_LOCAL, Driver
from steppe import OrtValue
from support import assert_close, model_from_text, onnxruntime_outputs, open_session, raises, random_array

pytestmark = pytest.mark.parametrize("device", ["cuda"])
emulated = pytest.mark.skipif(not EMULATED_CHIPS, reason="it tests the emulator's capture modes")

# Enough kernels for the launch thread, and for a graph that takes a while to build.
LAYERS = 100
CHAIN = model_from_text(
    "g (float[N,4] x0) => (float[N,4] y) <int64 axis0 = {0}, int64 axis1 = {1}> {"
    + "\n".join(f"s{i} = CumSum(x{i}, axis{i % 2})  x{i + 1} = Sin(s{i})" for i in range(LAYERS))
    + f"\ny = Identity(x{LAYERS}) }}"
)
NEGATE = model_from_text("g (float[N] x) => (float[N] y) { y = Neg(x) }")


class PyTorch:
    def __init__(self):
        if EMULATED_CHIPS:
            pytest.skip("PyTorch needs a real GPU")
        self.torch = pytest.importorskip("torch")
        self.total = self.torch.zeros(4, device="cuda")
        self.total += 1

    @contextlib.contextmanager
    def capture(self):
        graph, before = self.torch.cuda.CUDAGraph(), self.total.tolist()
        with self.torch.cuda.graph(graph):
            self.total += 1
            yield
            self.total += 2
        graph.replay()
        assert self.total.tolist() == [value + 3 for value in before]


@pytest.fixture(params=[Driver, PyTorch])
def host(request):
    gc.collect()
    return request.param()


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def run_until_replayed(session, feed):
    deadline, before = time.monotonic() + 60, session.stats()["graph_runs"]
    while session.stats()["graph_runs"] == before:
        assert time.monotonic() < deadline, "no graph was replayed"
        outputs = session.run(None, feed)
    return outputs


@emulated
@pytest.mark.parametrize(
    ("capture_mode", "thread_mode", "is_own", "spoils"),
    [
        (GLOBAL, GLOBAL, False, True),
        (GLOBAL, THREAD_LOCAL, False, False),
        (GLOBAL, THREAD_LOCAL, True, True),
        (GLOBAL, RELAXED, True, False),
        (THREAD_LOCAL, GLOBAL, False, False),
        (THREAD_LOCAL, GLOBAL, True, True),
        (RELAXED, GLOBAL, True, False),
    ],
)
def test_the_emulator_follows_the_capture_modes(device, capture_mode, thread_mode, is_own, spoils):
    driver = Driver()
    other_stream = driver.make("cuStreamCreate", 1)

    def wait():
        before = driver.exchange_mode(thread_mode)
        assert bool(driver.library.cuStreamSynchronize(other_stream)) == spoils
        driver.exchange_mode(before)

    outcome = raises(RuntimeError, "cuStreamSynchronize spoiled the capture") if spoils else contextlib.nullcontext()
    with outcome, driver.capture(capture_mode):
        wait() if is_own else on_another_thread(wait)
    with raises(RuntimeError, "cuCtxSynchronize spoiled the capture"), driver.capture(RELAXED):
        driver.library.cuCtxSynchronize()


def test_a_capture_begun_just_after_a_run_stays_valid(device, host):
    session = open_session(CHAIN, device)
    for rows in range(1, 6):
        feed = {"x0": random_array((rows, 4))}
        expected = session.run(None, feed)
        session.run(None, feed)  # It leaves a graph to be built.
        with host.capture():
            time.sleep(0.1)
        assert_close(run_until_replayed(session, feed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("thread", [lambda work: work(), on_another_thread], ids=["capturing thread", "another"])
def test_a_whole_session_passes_during_a_capture(device, host, thread):
    feed = {"x0": random_array((3, 4))}
    expected = open_session(CHAIN, device).run(None, feed)

    def load_run_and_drop():
        session = open_session(CHAIN, device)
        (value,) = session.run_on_device(None, {"x0": OrtValue.ortvalue_from_numpy(feed["x0"], device)})
        return [value.numpy(), *run_until_replayed(session, feed)]

    with host.capture():
        outputs = thread(load_run_and_drop)
    assert_close(outputs, expected * 2, rtol=0, atol=0)


def test_finalisers_run_during_a_capture(device, host):
    feed = {"x": random_array((100_000,))}
    session = open_session(NEGATE, device)
    pinned = run_until_replayed(session, feed)
    (value,) = session.run_on_device(None, feed)
    lent_to_a_side_stream = value.__dlpack__(stream=7)
    with host.capture():
        del pinned, value, lent_to_a_side_stream, session
        gc.collect()
    assert_close(open_session(NEGATE, device).run(None, feed), onnxruntime_outputs(NEGATE, feed))


@emulated
def test_memory_from_a_side_stream_is_not_used_again_before_that_stream_has_read_it(device):
    driver, values = Driver(), random_array((64,))
    session = open_session(NEGATE, device)
    copy = OrtValue.ortvalue_from_numpy(np.zeros_like(values), device)
    (value,) = session.run_on_device(None, {"x": values})
    address, capsule = value.data_ptr(), value.__dlpack__(stream=driver.stream.value)
    driver.copy(value, copy)
    del value, capsule
    (later,) = session.run_on_device(None, {"x": 5 * values})
    assert later.data_ptr() == address
    driver.call("cuStreamSynchronize", driver.stream)
    assert_close([copy.numpy()], [-values])


def test_a_run_leaves_the_threads_capture_mode_as_it_was(device):
    driver = Driver()
    before = driver.exchange_mode(THREAD_LOCAL)
    open_session(NEGATE, device).run(None, {"x": random_array((3,))})
    assert driver.exchange_mode(before) == THREAD_LOCAL


@pytest.mark.skipif(not EMULATED_CHIPS, reason="the real driver has threads of its own")
def test_background_threads_take_none_of_the_hosts_signals(device, tmp_path):
    onnx.save(CHAIN, tmp_path / "model.onnx")
    script = """if True:
        import os, signal, numpy, steppe
        session = steppe.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
        while session.stats()["graph_runs"] == 0:
            session.run(None, {"x0": numpy.ones((2, 4), "float32")})
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        print(signal.sigwait([signal.SIGTERM]).name)
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, "SIGTERM\n"), result.stderr

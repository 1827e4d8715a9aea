"""Runs on the caller's stream. The emulator does its work only when something waits, so a missing order shows."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import steppe
from conftest import EMULATED_CHIPS
from host_program import Driver, on_gpu
from steppe import OrtValue, errors
from support import ROOT, assert_close, model_from_text, open_session, raises, random_array, wait_for_graphs

pytestmark = pytest.mark.parametrize("device", ["cuda"])
emulated = pytest.mark.skipif(not EMULATED_CHIPS, reason="it looks into the emulator's streams")

CHAIN = model_from_text(
    "g (float[N,4] x) => (float[N,4] y) <int64 a0 = {0}, int64 a1 = {1}> "
    "{ s = CumSum(x, a0)  t = Sin(s)  u = CumSum(t, a1)  y = Sin(u) }"
)
NEGATE = model_from_text("g (float[N] x) => (float[N] y) { y = Neg(x) }")
PICK = model_from_text("g (float[N] x, int64[M] i) => (float[M] y) { [pick] y = Gather(x, i) }")
POSITIVES = model_from_text(
    "g (float[N] x) => (float[?] y) <float zero = {0}> { above = Greater(x, zero)  y = Compress(x, above) }"
)
RESHAPE = model_from_text("g (float[N] x, int64[2] s) => (float[?,?] y) { n = Neg(x)  y = Reshape(n, s) }")
XS = [random_array((3, 4), seed=seed) for seed in range(40)]
X = random_array((5,))


def assert_same(values, arrays):
    assert_close([value.numpy() for value in values], arrays, rtol=0, atol=0)


def on_stream(model, host):
    options = {"user_compute_stream": str(host.cuda_stream), "has_user_compute_stream": "1"}
    return steppe.InferenceSession(model.SerializeToString(), providers=[("CUDAExecutionProvider", options)])


def without_wait():
    options = steppe.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def test_a_pipeline_with_no_wait_has_the_blocking_bits_and_flat_memory(device):
    host, session = Driver(), open_session(CHAIN, device)
    expected = [session.run(None, {"x": x})[0] for x in XS]
    wait_for_graphs(device)
    # After a run on another stream that nobody waited for, the next ones would use the graphs for a shared GPU.
    open_session(NEGATE, device).enqueue(None, {"x": X}, host)[1].wait()
    sources, sinks, x = [on_gpu(x) for x in XS], [on_gpu(0 * x) for x in XS], on_gpu(XS[0])
    addresses, before = set(), session.stats()
    for source, sink in zip(sources, sinks, strict=True):
        host.copy(source, x)
        (y,), _ = session.enqueue(None, {"x": x}, host)
        host.copy(y, sink)
        addresses.add(y.data_ptr())
    host.synchronize()
    assert_same(sinks, expected)
    assert len(addresses) == 2
    assert session.stats()["arena_bytes"] == before["arena_bytes"]
    assert session.stats()["graph_runs"] == before["graph_runs"] + len(XS)


@emulated
@pytest.mark.parametrize(("model", "feed"), [(CHAIN, {"x": XS[0]}), (PICK, {"x": X, "i": np.array([4, 0])})])
def test_the_call_returns_before_any_work_is_done(device, model, feed):
    host, session = Driver(), open_session(model, device)
    queued = []
    for _ in range(5):
        outputs, handle = session.enqueue(None, feed, host)
        queued.append(host.queued_work())
    assert queued == sorted(set(queued)) and queued[0] > 0 and not handle.is_done()
    handle.wait()
    assert handle.is_done() and host.queued_work() == 0
    assert_same(outputs, session.run(None, feed))


def test_each_handle_raises_its_own_error(device):
    host, session = Driver(), open_session(PICK, device)
    cases = [(5, 4), (3, 3), (5, 0), (4, 7), (5, 1)] * 2
    runs = [session.enqueue(None, {"x": X[:size], "i": np.array([index])}, host) for size, index in cases]
    del session
    for (size, index), (outputs, handle) in reversed(list(zip(cases, runs, strict=True))):
        if index < size:
            handle.wait()
            assert_same(outputs, [X[[index]]])
            continue
        for use in (handle.wait, handle.wait, outputs[0].numpy):
            with raises(errors.SteppeError, f'Gather "pick": an index is out of range: the axis has extent {size}'):
                use()


def test_a_failure_stays_out_of_the_runs_beside_it(device):
    host, session = Driver(), open_session(PICK, device)
    good, bad = ({"x": X, "i": np.array([index])} for index in (1, 9))
    _, failed = session.enqueue(None, bad, host)
    assert_close(session.run(None, good), [X[[1]]])
    with raises(errors.InvalidArgument, "has rank 2"):
        session.enqueue(None, {"x": XS[0], "i": np.array([0])}, host)
    with raises(errors.SteppeError, "pick"):
        session.run(None, bad)
    for stream in (host, Driver(), 0):
        assert_same(session.enqueue(None, good, stream)[0], [X[[1]]])
    with raises(errors.SteppeError, "pick"):
        failed.wait()


def test_streams_in_flight_have_arenas_of_their_own_and_pass_them_on(device):
    hosts, session = [Driver() for _ in range(3)], open_session(CHAIN, device)
    expected = [session.run(None, {"x": x})[0] for x in XS[:12]]
    one_arena = session.stats()["arena_bytes"]
    runs = [session.enqueue(None, {"x": x}, hosts[index % 3]) for index, x in enumerate(XS[:12])]
    assert_same([outputs[0] for outputs, _ in runs], expected)
    assert session.stats()["arena_bytes"] in ([3 * one_arena] if EMULATED_CHIPS else range(3 * one_arena + 1))
    for _ in range(5):
        session.enqueue(None, {"x": XS[0]}, Driver())[1].wait()
    assert session.stats()["arena_bytes"] <= 3 * one_arena
    session.release_memory()
    assert session.stats()["arena_bytes"] == 0


def test_an_output_feeds_a_run_on_any_stream(device):
    first, second, session = Driver(), Driver(), open_session(NEGATE, device)
    value = X
    for stream in (first, first, second):
        (value,), _ = session.enqueue(None, {"x": value}, stream)
    assert_close(session.run(None, {"x": value}), [X])


def test_host_inputs_may_change_at_once_and_host_outputs_arrive_with_the_wait(device):
    host, session = Driver(), open_session(NEGATE, device)
    x, ys, handles = np.zeros(150_000, np.float32), np.zeros((12, 150_000), np.float32), []
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for index, y in enumerate(ys):  # Together they go round the staging ring.
        x[:] = index + 1
        binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(y))
        handles.append(session.enqueue_with_iobinding(binding, host))
    for handle in handles:
        handle.wait()
    assert (ys == -np.arange(1, 13)[:, None]).all()
    binding.bind_output("y")
    session.enqueue_with_iobinding(binding, host)
    assert_same(binding.get_outputs(), [-x])


def test_a_state_may_be_both_input_and_output(device):
    host, state = Driver(), on_gpu(X)
    session = open_session(model_from_text("g (float[N] x) => (float[N] y) { y = Add(x, x) }"), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    [session.enqueue_with_iobinding(binding, host) for _ in range(4)][-1].wait()
    assert_same([state], [16 * X])
    assert_same(session.enqueue(["y", "y"], {"x": X}, host)[0], [2 * X, 2 * X])


def test_a_model_that_reads_back_waits_and_says_so(device):
    host, session = Driver(), open_session(POSITIVES, device)
    source, x = on_gpu(X), on_gpu(-X)
    host.copy(source, x)
    assert_same(session.enqueue(None, {"x": x}, host)[0], [X[X > 0]])
    waits = [steppe.explain(model.SerializeToString())["enqueue_waits"] for model in (POSITIVES, PICK, CHAIN)]
    assert waits == [True, False, False]


def test_a_shape_on_the_gpu_is_read_in_stream_order(device):
    host, session = Driver(), open_session(RESHAPE, device)
    source, shape = on_gpu(np.array([2, 6])), on_gpu(np.array([3, 4]))
    host.copy(source, shape)
    assert_same(session.enqueue(None, {"x": XS[0].ravel(), "s": shape}, host)[0], [-XS[0].reshape(2, 6)])


def test_anything_may_be_dropped_with_runs_in_flight(device):
    host, session, sink = Driver(), open_session(CHAIN, device), on_gpu(XS[2])
    expected = session.run(None, {"x": XS[0]})
    (y,), handle = session.enqueue(None, {"x": on_gpu(XS[0])}, host)
    host.copy(y, sink)
    del y, handle
    others = [on_gpu(XS[1]) for _ in range(4)]  # They would take the input's or the output's memory.
    session.release_memory()
    session.enqueue(None, {"x": XS[1]}, host)
    del session
    gc.collect()
    assert_same([sink, *others], expected + [XS[1]] * 4)


def test_a_handle_outlives_its_stream(device):
    host, session = Driver(), open_session(NEGATE, device)
    outputs, handle = session.enqueue(None, {"x": X}, host)
    host.call("cuStreamDestroy_v2", host.stream)
    handle.wait()
    assert_same(outputs, [-X])
    assert_close(session.run(None, {"x": X}), [-X])


def test_pinned_inputs_are_kept_until_their_run_ends_and_no_longer(device):
    host, session = Driver(), open_session(NEGATE, device)
    (pinned,) = session.run(None, {"x": np.ones(20_000, np.float32)})
    outputs, handle = session.enqueue(None, {"x": pinned}, host)
    reference = weakref.ref(pinned)
    del pinned
    assert reference() is not None
    handle.wait()
    assert reference() is None and (outputs[0].numpy() == 1).all()


def test_the_interpreter_exits_with_runs_in_flight(device, tmp_path):
    onnx.save(PICK, tmp_path / "model.onnx")
    script = f"""if True:
        import sys, threading, numpy, steppe
        sys.path.insert(0, {str(ROOT / "tests/helpers")!r})
        from host_program import Driver, on_gpu
        session = steppe.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
        feed, started = {{"x": numpy.ones(3, "float32"), "i": on_gpu(numpy.array([5]))}}, threading.Event()
        def keep_going(host):
            while True:
                lent = steppe.OrtValue.from_dlpack(on_gpu(feed["x"]).__dlpack__())
                session.enqueue(None, feed | {{"x": lent}}, host)
                started.set()
        threading.Thread(target=keep_going, args=[Driver()], daemon=True).start()
        started.wait()
        host, other = Driver(), steppe.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
        runs = [other.enqueue(None, feed, host) for _ in range(5)]
        with host.capture():
            other.enqueue(None, feed | {{"x": on_gpu(feed["x"])}}, host)
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_threads_share_a_session_a_stream_and_handles(device):
    shared, session = Driver(), open_session(CHAIN, device)
    expected = [session.run(None, {"x": x})[0] for x in XS]

    def start(index):
        return session.enqueue(None, {"x": XS[index]}, shared if index % 2 else Driver())

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(start, range(len(XS))))
        list(pool.map(lambda run: run[1].wait(), runs * 2))
    assert_same([outputs[0] for outputs, _ in runs], expected)


def test_user_compute_stream_orders_every_kind_of_run(device):
    host = Driver()
    session, source, x = on_stream(NEGATE, host), on_gpu(X), on_gpu(0 * X)
    host.copy(source, x)
    assert_close(session.run(None, {"x": x}), [-X])
    assert_same(session.run_on_device(None, {"x": x}, without_wait()), [-X])
    binding, y = session.io_binding(), on_gpu(0 * X)
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    assert_same([y], [-X])
    assert session.get_provider_options()["CUDAExecutionProvider"]["user_compute_stream"] == str(host.cuda_stream)


def test_without_synchronisation_the_binding_raises_later(device):
    host = Driver()
    session = on_stream(PICK, host)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cuda")
    for index in [9] + [2] * 70:
        binding.bind_cpu_input("i", np.array([index]))
        session.run_with_iobinding(binding, without_wait())
    assert not EMULATED_CHIPS or host.queued_work() > 0
    with raises(errors.SteppeError, 'Gather "pick"'):
        binding.synchronize_outputs()
    assert_close(binding.copy_outputs_to_cpu(), [X[[2]]])
    options = without_wait()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    session.run_with_iobinding(binding, options)
    assert session.stats()["arena_bytes"] == 0


def test_an_enqueued_run_is_profiled(device, tmp_path):
    options = steppe.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session, host = steppe.InferenceSession(PICK.SerializeToString(), options, ["CUDAExecutionProvider"]), Driver()
    for _ in range(3):
        assert_same(session.enqueue(None, {"x": X, "i": np.array([1])}, host)[0], [X[[1]]])
    assert "pick" in str(steppe.load_profile(session.end_profiling()).report())


def test_a_wrong_stream_is_named(device):
    session = open_session(NEGATE, device)
    for stream in (None, -1, "7", True):
        with raises(errors.InvalidArgument, f"stream is {stream!r}, but must be a CUDA stream"):
            session.enqueue(None, {"x": X}, stream)
    with raises(errors.InvalidArgument, "user_compute_stream is '0x10'"):
        steppe.InferenceSession(
            NEGATE.SerializeToString(), None, [("CUDAExecutionProvider", {"user_compute_stream": "0x10"})]
        )
    if len(EMULATED_CHIPS) > 1:
        with raises(errors.InvalidArgument, "the stream is not in the primary context of cuda:0"):
            session.enqueue(None, {"x": X}, Driver(gpu=1))
    assert_same(open_session(NEGATE, "cpu").enqueue(None, {"x": X}, Driver())[0], [-X])

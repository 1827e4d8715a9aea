"""Runs that join the caller's CUDA graph, whose capture is in the strictest mode."""

import gc
import time

import numpy as np
import pytest

from conftest import EMULATED_CHIPS
from host_program import Driver, on_gpu
from steppe import OrtValue, errors
from support import assert_close, model_from_text, onnxruntime_outputs, open_session, raises, random_array

pytestmark = pytest.mark.parametrize("device", ["cuda"])

X, OTHER = (np.abs(random_array((3, 4), seed=seed)) * sign for seed, sign in enumerate((1, -1)))
DENSE = "g (float[N,4] x) => (float[N,4] y) { a = MatMul(x, w)  b = Softmax <axis = 0> (a)  y = MatMul(b, w) }"
BRANCH = """g (float[N,4] x) => (float[N,4] y) <float zero = {0}> {
    total = ReduceSum <keepdims = 0> (x)  positive = Greater(total, zero)
    y = If(positive) <then_branch = a () => (float[N,4] p) { p = Softmax(x) },
                      else_branch = b () => (float[N,4] q) { q = Neg(x) }> }"""
LOOP = """g (float[N,4] x) => (float[?,4] y) <int64 trips = {70}> {
    y = Loop(trips, , x) <body = b (int64 i, bool c, float[?,4] s) => (bool d, float[?,4] t) {
        d = Identity(c)  t = Concat <axis = 0> (s, x) }> }"""
PICK = "g (float[N,4] x, int64[1] i) => (float[1,4] y) { [pick] y = Gather(x, i) }"
RESHAPE = "g (float[N,4] x, int64[2] s) => (float[?,?] y) { n = Neg(x)  y = Reshape(n, s) }"
SUM = "g (float[N,4] x, int64[1] axes) => (float[?,?] y) { y = ReduceSum(x, axes) }"


def model_of(text):
    return model_from_text(text, initializers={"w": random_array((4, 4), seed=5)} if "w)" in text else None)


@pytest.mark.parametrize(
    ("text", "fixed"),
    [(DENSE, {}), (BRANCH, {}), (LOOP, {}), (RESHAPE, {"s": np.array([2, 6])}), (SUM, {"axes": np.array([1])})],
    ids=["products", "an If", "a counted loop", "a shape on the host", "a plan that is made meanwhile"],
)
def test_replays_follow_the_graphs_other_work_with_the_blocking_bits(device, text, fixed):
    host, session = Driver(), open_session(model_of(text), device, "tf32")
    source, x = on_gpu(X), on_gpu(0 * X)
    sink = on_gpu(0 * onnxruntime_outputs(model_of(text), {"x": X} | fixed)[0])
    with host.capture() as graph:
        host.copy(source, x)
        (y,), handle = session.enqueue(None, {"x": x} | fixed, host)
        host.copy(y, sink)
    for array in (X, OTHER, X):
        source.update_inplace(array)
        graph.launch()
        expected = session.run(None, {"x": array} | fixed)
        host.synchronize()
        handle.wait()
        assert_close([sink.numpy()], expected, rtol=0, atol=0)
    graph.destroy()


def test_a_state_steps_in_place_and_the_runs_share_an_arena(device):
    host, state, session = Driver(), on_gpu(X), open_session(model_of(DENSE), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    with host.capture() as graph:
        for _ in range(3):
            session.enqueue_with_iobinding(binding, host)
    expected = [X]
    for _ in range(6):
        expected = session.run(None, {"x": expected[0]})
    graph.launch()
    graph.launch()
    host.synchronize()
    assert_close([state.numpy()], expected, rtol=0, atol=0)
    graph.destroy()


def test_arguments_too_large_for_a_parameter_are_captured(device, monkeypatch):
    monkeypatch.setenv("STEPPE_SMALL_PARAMETERS", "1")
    names = [f"y{index}" for index in range(520)]
    text = f"""g (float[3,4] x) => ({", ".join(f"float[3,4] {name}" for name in names)}) {{
        t = Neg(x)  {" ".join(f"{name} = Identity(t)" for name in names)} }}"""
    host, session, x = Driver(), open_session(model_from_text(text), device), on_gpu(X)
    with host.capture() as graph:
        outputs, _ = session.enqueue(None, {"x": x}, host)
    graph.launch()
    host.synchronize()
    assert_close([output.numpy() for output in outputs], [-X] * len(names))
    graph.destroy()


def test_the_graph_keeps_what_it_uses_until_it_is_destroyed(device):
    gc.collect()
    host, x, sink = Driver(), on_gpu(X), on_gpu(0 * X)
    open_session(model_of(DENSE), device).release_memory()
    before, session = host.used_bytes(), open_session(model_of(DENSE), device)
    expected = session.run(None, {"x": X})
    with host.capture() as graph:
        host.copy(session.enqueue(None, {"x": x}, host)[0][0], sink)
        session.release_memory()
        del session
        gc.collect()
    graph.launch()
    graph.destroy()
    host.synchronize()
    assert_close([sink.numpy()], expected, rtol=0, atol=0)
    deadline = time.monotonic() + 30
    while EMULATED_CHIPS and host.used_bytes() > before:  # A real GPU may have other users.
        assert time.monotonic() < deadline, "the graph's memory was not freed"
        time.sleep(0.01)


def test_the_handle_raises_the_error_of_a_replay_once(device):
    host, session, x, index = Driver(), open_session(model_of(PICK), device), on_gpu(X), on_gpu(np.array([7]))
    with host.capture() as graph:
        (y,), handle = session.enqueue(None, {"x": x, "i": index}, host)
        handle.wait()
    del session
    graph.launch()
    host.synchronize()
    with raises(errors.SteppeError, 'Gather "pick": an index is out of range: the axis has extent 3'):
        handle.wait()
    index.update_inplace(np.array([2]))
    graph.launch()
    host.synchronize()
    assert_close([y.numpy()], [X[2:]])
    graph.destroy()


POSITIVES = """g (float[N,4] x) => (float[?] y) <float zero = {0}, int64[1] all = {-1}> {
    f = Reshape(x, all)  above = Greater(f, zero)  y = Compress(f, above) }"""
READBACK = """g (float[N,4] x) => (float[N,4] y) <float zero = {0}> {
    go = Equal(zero, zero)
    [again] y = Loop(, go, x) <body = b (int64 i, bool c, float[N,4] s) => (bool d, float[N,4] t) {
        t = Neg(s)  total = ReduceSum <keepdims = 0> (t)  [more] d = Less(total, zero) }> }"""
RANDOM = "g (float[N,4] x) => (float[N,4] y) { y = RandomUniformLike(x) }"


@pytest.mark.parametrize(
    ("text", "more", "output", "message"),
    [
        (POSITIVES, {}, "cuda", 'the shape of output "y" depends on data'),
        (READBACK, {}, "cuda", 'must read a value back from the GPU for Loop "again"'),
        (RANDOM, {}, "cuda", "every replay would draw the same numbers"),
        (PICK, {"i": ("cpu", [1])}, "cuda", 'input "i" is in host memory'),
        (PICK, {"i": ("cuda", [1])}, "cpu", 'output "y" is in host memory'),
        (PICK, {"i": ("cuda", [1, 2])}, "cuda", 'input "i" has extent 2 on axis 0'),
        (RESHAPE, {"s": ("cuda", [2, 6])}, "cuda", 'the values of input "s" decide shapes'),
        (RESHAPE, {"s": ("cpu", [5, 5])}, "cuda", "the new shape holds 25"),
    ],
    ids=range(8),
)
def test_a_refusal_says_why_and_leaves_the_capture_whole(device, text, more, output, message):
    host, session, x, sink = Driver(), open_session(model_of(text), device), on_gpu(X), on_gpu(0 * X)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    for name, (place, values) in more.items():
        binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(np.array(values), place))
    binding.bind_output("y", output)
    with host.capture() as graph:
        with raises(errors.SteppeError, message):
            session.enqueue_with_iobinding(binding, host)
        host.copy(x, sink)
    graph.launch()
    host.synchronize()
    assert_close([sink.numpy()], [X])
    graph.destroy()


def test_runs_in_flight_and_owed_waits_do_not_spoil_a_capture(device):
    host, other, session, x = Driver(), Driver(), open_session(model_of(DENSE), device), on_gpu(X)
    expected = session.run(None, {"x": X})
    earlier = [session.enqueue(None, {"x": x}, stream) for stream in (host, other)]
    session.run_on_device(None, {"x": x})[0].__dlpack__(
        stream=other.cuda_stream
    )  # Steppe now owes a wait for all streams.
    with host.capture() as graph:
        outputs, _ = session.enqueue(None, {"x": x}, host)
        earlier[1][1].wait()
    graph.launch()
    host.synchronize()
    assert_close([run[0].numpy() for run in (outputs, earlier[0][0], earlier[1][0])], expected * 3, rtol=0, atol=0)
    graph.destroy()


def test_a_spoiled_capture_is_named(device):
    host, session, x = Driver(), open_session(model_of(DENSE), device), on_gpu(X)
    with pytest.raises(RuntimeError), host.capture():
        assert host.library.cuStreamSynchronize(host.stream) != 0
        with raises(errors.InvalidArgument, "an earlier call has invalidated the stream's capture"):
            session.enqueue(None, {"x": x}, host)

"""A long run that is launched kernel by kernel shares the work with a second thread, and nothing else shows it."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from conftest import EMULATED_CHIPS
from steppe import errors
from support import assert_close, model_from_text, onnxruntime_outputs, open_session, raises, random_array

pytestmark = pytest.mark.parametrize("device", ["cuda"])

LAYERS = 200  # More than the thread's queue holds.


def chain_round(middle):
    """Layers that cannot fuse, each of which changes the result, with `middle` taking `a` to `b` halfway."""

    def layers(name, source):
        steps = [f"{name}{i + 1} = CumSum({name}{i}, axis{i % 2})" for i in range(LAYERS // 2)]
        return "\n".join([f"{name}0 = Identity({source})", *steps])

    return model_from_text(
        f"""g (float[N,4] x, int64[M] i) => (float[?,4] y) <int64 axis0 = {{0}}, int64 axis1 = {{1}}> {{
            {layers("p", "x")}
            a = Identity(p{LAYERS // 2})
            {middle}
            {layers("q", "b")}
            y = Identity(q{LAYERS // 2})
        }}"""
    )


GATHER = chain_round("b = Gather(a, i)")
LOOP = chain_round(
    """trips = ReduceMax<keepdims=0>(i)
    b = Loop(trips, "", a) <body = turn (int64 n, bool c, float[N,4] s) => (bool d, float[N,4] t) {
        d = Identity(c)
        t = Add(s, a)
    }>"""
)


def feed(rows, last=1):
    return {"x": np.abs(random_array((rows, 4))), "i": np.array([0, last])}


@pytest.mark.parametrize("model", [GATHER, LOOP], ids=["straight", "with a readback"])
def test_the_bits_are_those_of_one_thread(device, model, monkeypatch):
    monkeypatch.setenv("STEPPE_NO_GRAPHS", "1")
    helped = open_session(model, device)
    monkeypatch.setenv("STEPPE_NO_LAUNCH_THREAD", "1")
    alone = open_session(model, device)
    feeds = [feed(rows) for rows in range(2, 8)]
    expected = [alone.run(None, each)[0].tobytes() for each in feeds]
    assert [helped.run(None, each)[0].tobytes() for each in feeds] == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda each: helped.run(None, each)[0].tobytes(), feeds)) == expected
    assert_close(helped.run(None, feeds[1]), onnxruntime_outputs(model, feeds[1]))


def test_a_fault_halfway_leaves_the_next_run_right(device):
    session = open_session(GATHER, device)
    for rows in range(2, 6):
        with raises(errors.RuntimeException, "Gather"):
            session.run(None, feed(rows, last=rows))
        assert_close(session.run(None, feed(rows)), onnxruntime_outputs(GATHER, feed(rows)))


@pytest.mark.skipif(not EMULATED_CHIPS, reason="only the emulator refuses a launch when asked to")
def test_a_refused_launch_is_named_and_leaves_the_next_run_right(device, monkeypatch):
    monkeypatch.setenv("STEPPE_NO_GRAPHS", "1")
    helped = open_session(GATHER, device)
    monkeypatch.setenv("STEPPE_NO_LAUNCH_THREAD", "1")
    alone = open_session(GATHER, device)
    expected = alone.run(None, feed(3))

    def complaint(session, launches):
        ctypes.CDLL(os.environ["STEPPE_CUDA_DRIVER"]).refuse_launch_after(launches)
        with raises(errors.EPFail, "the GPU failed to run kernel") as caught:
            session.run(None, feed(3))
        return str(caught.value)

    for launches in (0, 60, 150, LAYERS - 1):
        assert complaint(helped, launches) == complaint(alone, launches)
        assert_close(helped.run(None, feed(3)), expected, rtol=0, atol=0)


@pytest.mark.skipif(not EMULATED_CHIPS, reason="only the emulator refuses a launch when asked to")
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no core for a second thread")
def test_a_refusal_that_the_thread_meets_keeps_its_cause(device, monkeypatch):
    monkeypatch.setenv("STEPPE_NO_GRAPHS", "1")
    session = open_session(GATHER, device)
    refuse = ctypes.CDLL(os.environ["STEPPE_CUDA_DRIVER"]).refuse_launch_on_another_thread
    deadline = time.monotonic() + 120
    refuse(True)
    try:
        with raises(errors.EPFail, "a test asked for a refusal on another thread"):
            while time.monotonic() < deadline:  # A run does not wait for the thread to wake.
                session.run(None, feed(3))
    finally:
        refuse(False)
    assert_close(session.run(None, feed(3)), onnxruntime_outputs(GATHER, feed(3)))


def cores_of_threads():
    cores = []
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            cores.append(os.sched_getaffinity(int(thread)))
    return cores


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no core for a second thread")
@pytest.mark.skipif("NVTX_INJECTION64_PATH" in os.environ, reason="under NVIDIA's tools there is no launch thread")
def test_the_thread_keeps_off_the_callers_core(device, monkeypatch):
    monkeypatch.setenv("STEPPE_NO_GRAPHS", "1")
    session = open_session(GATHER, device)
    session.run(None, feed(2))
    allowed = os.sched_getaffinity(0)
    pair = set(sorted(allowed)[:2])

    def is_avoided(core):
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, pair)  # It stays where it is, unless the system moves it.
        session.run(None, feed(2))
        assert os.sched_getaffinity(0) == pair
        return pair - {core} in cores_of_threads()

    try:
        assert any([is_avoided(core) for core in pair] == [True, True] for _ in range(20))
    finally:
        os.sched_setaffinity(0, allowed)

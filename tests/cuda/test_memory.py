"""The arena, the pools that outputs come from, and copies."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import steppe
from steppe import OrtValue, errors
from support import assert_close, check, model_from_text, open_session, raises, random_array

only_on_the_gpu = pytest.mark.parametrize("device", ["cuda"])

MIB = 1 << 20
NEGATE = model_from_text("g (float[N] x) => (float[N] y) { y = Neg(x) }")
EXPAND = model_from_text("g (float[1,1] x, int64[2] shape) => (float[?,?] y) { y = Expand(x, shape) }")


def softmaxes(count):
    """No two of them fuse, since they alternate between the axes."""
    nodes = "\n".join(f"t{i + 1} = Softmax<axis={i % 2}>(t{i})" for i in range(count))
    return model_from_text(f"g (float[N,M] t0) => (float[N,M] t{count}) {{ {nodes} }}")


def expand(session, shape, value=1.0):
    return session.run(None, {"x": np.full((1, 1), value, np.float32), "shape": np.array(shape)})[0]


def driver():
    return ctypes.CDLL(os.environ.get("STEPPE_CUDA_DRIVER") or "libcuda.so.1")


def is_pinned(array):
    memory_type, host, found = 2, 1, ctypes.c_uint()
    status = driver().cuPointerGetAttribute(ctypes.byref(found), memory_type, ctypes.c_uint64(array.ctypes.data))
    return (status, found.value) == (0, host)


def current_context():
    context = ctypes.c_void_p()
    assert driver().cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_the_arena_holds_only_the_tensors_that_are_alive(target):
    def arena_bytes(count):
        model = softmaxes(count).SerializeToString()
        return steppe.explain(model, target=target, shapes={"t0": [512, 512]})["arena_bytes"]

    assert MIB <= arena_bytes(40) == arena_bytes(6) <= 4 * MIB


@only_on_the_gpu
def test_poisoned_memory_does_not_reach_the_outputs(device, monkeypatch):
    monkeypatch.setenv("STEPPE_POISON", "1")
    check(softmaxes(4), [{"t0": random_array(shape)} for shape in [(9, 33), (2, 3), (17, 5), (2, 3), (2, 3)]], device)


@pytest.mark.parametrize(("side", "calls"), [(24, 300), pytest.param(2048, 2000, marks=pytest.mark.large)])
@only_on_the_gpu
def test_random_shapes_need_no_more_than_the_largest(device, side, calls):
    largest = random_array((side, side))
    alone = open_session(softmaxes(4), device)
    alone.run(None, {"t0": largest})
    session = open_session(softmaxes(4), device)
    for height, width in np.random.default_rng(0).integers(1, side + 1, (calls, 2)):
        session.run(None, {"t0": largest[:height, :width]})
    assert session.stats()["arena_bytes"] <= 1.25 * alone.stats()["arena_bytes"]
    assert session.stats()["graphs_held"] <= 32


@only_on_the_gpu
def test_outputs_of_changing_size_reuse_one_piece_of_pinned_memory(device):
    session = open_session(EXPAND, device)
    expand(session, (600, 1000))
    starts = set()
    for count in (590, 480, 555, 600, 530):
        output = expand(session, (count, 1000), count)
        assert is_pinned(output)
        assert (output == count).all()
        starts.add(output.ctypes.data)
        del output
    assert len(starts) == 1


@only_on_the_gpu
def test_outputs_that_are_kept_keep_their_values(device):
    session = open_session(EXPAND, device)
    kept = {}
    for call, count in enumerate(np.random.default_rng(0).integers(1, 150, 30)):
        kept[call] = expand(session, (count, 1000), call)
        kept.pop(call // 2 * 2 - 4, None)
    del session
    assert all((output == call).all() for call, output in kept.items())


@pytest.mark.large
@only_on_the_gpu
def test_a_caller_who_keeps_everything_gets_pageable_memory(device):
    session = open_session(EXPAND, device)
    kept = [expand(session, (25, MIB), call) for call in range(12)]
    assert is_pinned(kept[0])
    assert not is_pinned(kept[-1])
    assert all((output == call).all() for call, output in enumerate(kept))


# Round the sizes at which a copy is staged, shared among threads, split, and goes round the ring of chunks.
@pytest.mark.parametrize("size", [0, 1, 65535, 65536, MIB + 1, 2 * MIB, 2 * MIB + 1, 15 * MIB + 3])
@only_on_the_gpu
def test_copies_of_any_size_arrive_whole(device, size):
    array = np.random.default_rng(size).integers(0, 256, size + 1, np.uint8)[1:]
    np.testing.assert_array_equal(OrtValue.ortvalue_from_numpy(array, device).numpy(), array)


@only_on_the_gpu
def test_a_pinned_output_serves_as_the_next_input(device):
    session = open_session(NEGATE, device)
    x = random_array((40_000,))
    (negated,) = session.run(None, {"x": x})
    assert is_pinned(negated)
    assert_close(session.run(None, {"x": negated}), [x])


@pytest.mark.parametrize("shape", [(1 << 21, 1 << 21), (1 << 31, 1 << 31), ((1 << 32) + 1, 1 << 32)])
def test_a_tensor_too_large_for_memory_is_an_error(device, shape):
    session = open_session(EXPAND, device)
    with raises(errors.OutOfMemory, "memory"):
        expand(session, shape)
    assert_close([expand(session, (2, 3))], [np.ones((2, 3), np.float32)])


@only_on_the_gpu
def test_the_callers_cuda_context_is_left_alone(device):
    def use_steppe():
        session = open_session(NEGATE, device)
        value = OrtValue.ortvalue_from_numpy(random_array((4,)), device)
        session.run(None, {"x": value.numpy()})
        del session, value
        return current_context()

    with ThreadPoolExecutor(1) as fresh_thread:
        assert fresh_thread.submit(use_steppe).result() is None

"""A run with loops or readbacks replays CUDA graphs for the pieces that recur, and they freeze nothing."""

import csv

import numpy as np
import pytest

from operator_cases import f32, i64
from steppe import OrtValue, errors
from support import (
    assert_close,
    model_from_text,
    onnxruntime_outputs,
    open_session,
    raises,
    random_array,
    wait_for_graphs,
)

pytestmark = pytest.mark.parametrize("device", ["cuda"])

MOST_GRAPHS = 128
IDLE_RUNS = 128
# A state-space model. The next state does not need this one's output.
RECURRENCE = model_from_text(
    """g (float[T,6,1] x, float[T,6,1] delta, float[T,4,1] c, int64[T] rows, int64 n)
            => (float[6,4] last, float[?,6,1] y) {
        last, y = Loop(n, yes, start) <body = step (int64 t, bool going, float[6,4] old)
                => (bool again, float[6,4] new, float[6,1] out) {
            again = Identity(going)
            row = Gather(rows, t)
            ["pick"] xt = Gather(x, row)
            dt = Gather(delta, t)
            ct = Gather(c, t)
            kept = Mul(old, rates)
            drive = Mul(dt, xt)
            new = Add(kept, drive)
            out = MatMul(new, ct)
        }>
    }""",
    initializers={"yes": np.array(True), "start": np.zeros((6, 4), np.float32), "rates": random_array((6, 4)) / 4},
)


@pytest.fixture(autouse=True)
def loops_stay_with_the_host(monkeypatch):
    monkeypatch.setenv("STEPPE_SKIP_PASSES", "fuse_loops")


def softmaxes(name, source):
    """Four kernels, since they alternate between the axes."""
    names = [source, f"{name}1", f"{name}2", f"{name}3", name]
    return "\n".join(f"{names[i + 1]} = Softmax<axis={i % 2}>({names[i]})" for i in range(4))


# The host reads back how many rows the second half has.
TWO_HALVES = model_from_text(
    f"""g (float[3,5] x, float[80] parts) => (float[?,5] y) {{
        {softmaxes("a", "x")}
        total = ReduceSum(parts)
        rows = Cast<to=7>(total)
        repeats = Concat<axis=0>(rows, one)
        b = Tile(a, repeats)
        c = Softmax<axis=0>(b)
        d = Softmax<axis=0>(c)
        y = Softmax<axis=1>(d)
    }}""",
    initializers={"one": i64([1])},
)
# The bounds cannot prove that the two counts are equal, so the host waits for them.
EQUAL_COUNTS = model_from_text(
    f"""g (float[N,5] x, bool[N] first, bool[N] second) => (float[?,5] y) {{
        {softmaxes("a", "x")}
        b = Compress<axis=0>(a, first)
        c = Compress<axis=0>(x, second)
        d = Concat<axis=1>(b, c)
        {softmaxes("e", "d")}
        y = MatMul(e, w)
    }}""",
    initializers={"w": random_array((10, 5))},
)
# A kernel computes the condition, which is read back in each iteration.
COUNTDOWN = model_from_text(
    f"""g (float[3,5] x, float start) => (float[3,5] y, float left) {{
        y, left = Loop("", yes, x, start) <body = step (int64 t, bool going, float[3,5] old, float before)
                => (bool again, float[3,5] new, float after) {{
            {softmaxes("a", "old")}
            new = Mul(a, before)
            after = Sub(before, one)
            again = Greater(after, one)
        }}>
    }}""",
    initializers={"yes": np.array(True), "one": f32(1)},
)


def sequence(trips, seed=0):
    feed = {name: random_array((trips, size, 1), seed=seed + size) for name, size in [("x", 6), ("c", 4)]}
    return feed | {"delta": feed["x"][::-1].copy(), "rows": np.arange(trips)[::-1].copy(), "n": i64(trips)}


def halves(rows, seed=0):
    return {"x": random_array((3, 5), seed=seed), "parts": f32(np.arange(80) < rows)}


def selections(count, seed=0):
    mask = np.arange(9) < count
    return {"x": random_array((9, 5), seed=seed), "first": mask, "second": np.roll(mask, seed)}


def countdown(trips, seed=0):
    return {"x": random_array((3, 5), seed=seed), "start": f32(trips + 1)}


def record(session, feed):
    for _ in range(5):
        session.run(None, feed)
    wait_for_graphs("cuda")


@pytest.fixture(autouse=True)
def _poison(monkeypatch):
    monkeypatch.setenv("STEPPE_POISON", "1")


@pytest.mark.parametrize(
    ("model", "make_feed", "sizes", "graphs"),
    [
        (RECURRENCE, sequence, [5, 140, 9], 4),  # 140 iterations are cut in two.
        (TWO_HALVES, halves, [2, 40, 1], 4),
        (EQUAL_COUNTS, selections, [4, 9, 2], 4),
        (COUNTDOWN, countdown, [3, 5, 1], 5),
    ],
    ids=["trip count", "readback", "counts", "condition"],
)
def test_replays_follow_the_data(device, model, make_feed, sizes, graphs):
    session = open_session(model, device)
    first_sights = [session.run(None, make_feed(size)) for size in sizes]
    for size in sizes:
        record(session, make_feed(size))
    before = session.stats()
    assert before["graphs_held"] >= graphs
    for size, first_sight in zip(sizes, first_sights, strict=True):
        for got, expected in zip(session.run(None, make_feed(size)), first_sight, strict=True):
            assert got.tobytes() == expected.tobytes()
        feed = make_feed(size, seed=1)
        assert_close(session.run(None, feed), onnxruntime_outputs(model, feed))
    assert session.stats()["direct_runs"] == before["direct_runs"]
    assert session.stats()["graphs_held"] == before["graphs_held"]
    unseen = make_feed(7, seed=2)
    assert_close(session.run(None, unseen), onnxruntime_outputs(model, unseen))


def test_a_replay_names_the_node_that_fails(device):
    session = open_session(RECURRENCE, device)
    good = sequence(5)
    record(session, good)
    with raises(errors.RuntimeException, 'Gather "pick": an index is out of range: the axis has extent 5'):
        session.run(None, good | {"rows": i64([0, 1, 5, 1, 0])})
    replays = session.stats()["graph_runs"]
    assert_close(session.run(None, good), onnxruntime_outputs(RECURRENCE, good))
    assert session.stats()["graph_runs"] == replays + 1


def test_replays_follow_the_callers_memory(device):
    session = open_session(TWO_HALVES, device)
    feeds = [halves(2, seed) for seed in range(2)]
    sources = [OrtValue.ortvalue_from_numpy(feed["x"], device) for feed in feeds]
    targets = [OrtValue.ortvalue_from_shape_and_type((6, 5), np.float32, device) for _ in range(2)]
    binding = session.io_binding()
    binding.bind_cpu_input("parts", feeds[0]["parts"])
    for _ in range(5):
        direct_runs = session.stats()["direct_runs"]
        for source, feed in zip(sources, feeds, strict=True):
            for target in targets:
                target.update_inplace(np.zeros((6, 5), np.float32))
                binding.bind_ortvalue_input("x", source)
                binding.bind_ortvalue_output("y", target)
                session.run_with_iobinding(binding)
                assert_close([target.numpy()], onnxruntime_outputs(TWO_HALVES, feed))
        wait_for_graphs(device)
    assert session.stats()["direct_runs"] == direct_runs


def test_values_that_seldom_recur_get_no_graphs(device):
    session = open_session(TWO_HALVES, device)
    for rows in [*range(1, 12), *range(1, 12)]:
        session.run(None, halves(rows))
    assert session.stats()["graphs_held"] == 1  # For the kernels before the readback.


def test_a_full_cache_gives_up_only_graphs_that_have_long_been_idle(device):
    session = open_session(COUNTDOWN, device)
    record(session, countdown(MOST_GRAPHS + 5))
    assert session.stats()["graphs_held"] == MOST_GRAPHS

    # With an input at another address, a run shares no graph with those.
    newcomer = countdown(1)
    on_gpu = newcomer | {"x": OrtValue.ortvalue_from_numpy(newcomer["x"], device)}
    replays = session.stats()["graph_runs"]
    for _ in range(IDLE_RUNS - 1):
        session.run(None, on_gpu)
    assert session.stats()["graph_runs"] == replays
    record(session, on_gpu)
    assert_close(session.run(None, on_gpu), onnxruntime_outputs(COUNTDOWN, newcomer))
    assert session.stats()["graph_runs"] > replays
    assert session.stats()["graphs_held"] == MOST_GRAPHS


def test_a_trace_lists_two_kernels_for_each_iteration(device, tmp_path, monkeypatch):
    path = tmp_path / "trace.tsv"
    monkeypatch.setenv("STEPPE_TRACE", str(path))
    session = open_session(RECURRENCE, device)
    monkeypatch.delenv("STEPPE_TRACE")
    record(session, sequence(10))
    session.run(None, sequence(10))
    del session
    heading, *lines = path.read_text().splitlines()
    launches = list(csv.DictReader(lines, delimiter="\t"))
    assert "with graphs for pieces" in heading
    assert len(launches) == 2 * 10 + 3  # The first state is copied in, and the two results out.
    assert all(0 <= float(launch["start"]) <= float(launch["end"]) for launch in launches)

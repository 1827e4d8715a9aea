"""Runs that overlap on a GPU leave each other room in shared memory, and give the bits of a lone run."""

import csv
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import steppe
from operator_cases import is_emulated, model_of, noise, op
from support import model_from_text, open_session

pytestmark = pytest.mark.parametrize("device", ["cuda"])

# Its sums are so long that a lone run takes all the shared memory that it can get.
LONG_SUMS, _ = model_of([op("MatMul", "x", noise(8192, 32))], {"x": (np.float32, ["N", 8192])}, 21)
ENDLESS = model_from_text("""g (float[2] x, int64 trips) => (float[2] y) {
    y = Loop (trips, "", x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
        d = Identity (c)  t = Tanh (s) }> }""")


@pytest.fixture
def shared_bytes(device, tmp_path, monkeypatch):
    """Runs the product in a new session, and gives its shared memory in each series of equal runs."""
    traces = (tmp_path / f"{index}.tsv" for index in itertools.count())

    def run(use=lambda call: call()):
        with monkeypatch.context() as patch:
            patch.setenv("STEPPE_TRACE", str(trace := next(traces)))
            session = open_session(LONG_SUMS, device, "tf32")
        use(lambda session=session: session.run(None, {"x": noise(19, 8192)}))
        del session
        tables = [csv.DictReader(text.splitlines()[1:], delimiter="\t") for text in trace.read_text().split("# ")[1:]]
        products = [launch for table in tables for launch in table if launch["kind"] == "matmul"]
        if "wgmma" not in products[0]["detail"]:
            pytest.skip("only Hopper's kernel makes room")
        return [int(product["shared"]) for product in products]

    return run


@pytest.mark.parametrize(("lull", "goes_back"), [(3, False), (20, True)])
def test_a_run_leaves_room_while_another_session_runs_and_a_little_longer(device, shared_bytes, lull, goes_back):
    alone = shared_bytes()
    neighbour, options = open_session(ENDLESS, device), steppe.RunOptions()

    def outlast(call):
        call()
        options.terminate = True
        assert "RunOptions.terminate" in str(running.exception())
        for _ in range(lull):
            call()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(neighbour.run, None, {"x": noise(2), "trips": 2**62}, options)
        try:
            deadline = time.monotonic() + 60
            while (beside := shared_bytes()) == alone and time.monotonic() < deadline:
                time.sleep(0.01)
            assert beside < alone
            assert shared_bytes(outlast) == (beside + alone if goes_back else beside)
        finally:
            options.terminate = True


def test_the_switch_makes_a_lone_run_leave_room(shared_bytes, monkeypatch):
    alone = shared_bytes()
    monkeypatch.setenv("STEPPE_SHARED_GPU", "1")
    assert shared_bytes() < alone


def bottleneck():
    narrow = op("Relu", op("Conv", "x", noise(96, 264, 1, 1), noise(96)))
    mixed = op("Relu", op("Conv", narrow, noise(96, 96, 3, 3), pads=[1] * 4))
    result = op("Add", op("Conv", mixed, noise(264, 96, 1, 1)), "x")
    return model_of([result], {"x": (np.float32, ["N", 264, "H", "W"])}, 21)[0]


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_leaving_room_changes_no_bit(device, precision, monkeypatch):
    monkeypatch.setenv("STEPPE_TILE", "0")
    sessions = []
    for shared in "01":
        monkeypatch.setenv("STEPPE_SHARED_GPU", shared)
        sessions.append(open_session(bottleneck(), device, precision))
    shapes = [(1, 264, 5, 7)] if is_emulated(device) else [(1, 264, 5, 7), (1, 264, 56, 56), (3, 264, 61, 90)]
    for x in (noise(*shape) for shape in shapes):
        for tile in (-1, 7) if is_emulated(device) else range(-1, 48):
            monkeypatch.setenv("STEPPE_TILE", str(tile))
            alone, beside = (session.run(None, {"x": x})[0].tobytes() for session in sessions)
            assert alone == beside, f"with tile {tile}"

"""Sorts, scatters, RoiAlign, and the operators whose results have a count, with what follows them."""

import itertools

import numpy as np
import pytest

import steppe
from operator_cases import Table, f32, i64, is_emulated, model_of, noise, op, sweep
from steppe import errors
from support import assert_close, check, model_from_text, onnxruntime_outputs, open_session, raises, random_array


@pytest.fixture(autouse=True)
def poisoned_arena(monkeypatch):
    monkeypatch.setenv("STEPPE_POISON", "1")


def boxes(*shape):
    corners = np.abs(noise(*shape, 2)) * 12
    return np.concatenate([corners, corners + np.abs(noise(*shape, 2, seed=1)) * 9], -1)


def suppress(most, overlap, floor=None, **attributes):
    floor = None if floor is None else f32([floor])
    return op("NonMaxSuppression", "boxes", "scores", i64([most]), f32([overlap]), floor, **attributes)


PLACES = i64([[3, -1, 0], [1, 2, 3]])
TABLES = {
    "top k": Table(
        {"x": "N 5 L", "ties": (np.int64, "L N")},
        [
            op("TopK", "x", i64([3]), outputs=2),
            op("TopK", "ties", op("Shape", "ties", end=1), outputs=2, axis=0, largest=0),
            op("Slice", op("TopK", "x", op("Shape", "x", start=2), outputs=2), i64([0]), i64([4]), i64([2])),
            op("TopK", "x", i64([2]), outputs=2, axis=1, largest=0),
            op("TopK", op("Cast", "x", to=11), i64([0]), outputs=2),
        ],
        [{"N": 2, "L": 1100}, {"N": 1, "L": 3}],
    ),
    "scatter": Table(
        {"x": "N 5 4", "u": "2 3 4"},
        [
            op("ScatterElements", "x", np.broadcast_to(PLACES[..., None], (2, 3, 4)), "u", axis=1),
            op("ScatterND", op("Relu", "x"), i64([[[0, 1], [1, 1], [0, -1]], [[1, 0], [1, 2], [0, 0]]]), "u"),
            *sweep("ScatterElements", "x", i64(np.zeros((2, 3, 4))), "u", axis=[1], reduction=["add", "mul", "max"]),
            op(
                "Add",
                "x",
                op("ScatterND", op("ScatterND", "x", i64([[1]]), noise(1, 5, 4)), i64([[0, 2]]), noise(1, 4)),
            ),
        ],
        [{"N": 2}, {"N": 3}],
    ),
    "roi align": Table(
        {"x": "2 C H 17", "rois": np.concatenate([boxes(8) - 3, f32([[0, 1, 70, 9]])])},
        sweep(
            "RoiAlign",
            "x",
            "rois",
            i64([0, 1, 1] * 3),
            output_height=[3],
            output_width=[2],
            spatial_scale=[0.7],
            mode=["avg", "max"],
            sampling_ratio=[0, 2],
            coordinate_transformation_mode=["half_pixel", "output_half_pixel"],
        ),
        [{"C": 11, "H": 14}, {"C": 16, "H": 1}],
    ),
    "suppression": Table(
        {"boxes": boxes(2, 700), "scores": "2 C 700"},
        [
            suppress(2**62, 0.6),
            suppress(5, 0.3, 1.0, center_point_box=1),
            op("Slice", op("Gather", suppress(2**62, 0.9), i64(2), axis=1), i64([0]), i64([300])),
            suppress(0, 0.5),
            suppress(9, 0.5, 99.0),
        ],
        [{"C": 9}, {"C": 1}],
    ),
    "suppression of many": Table(
        {"boxes": boxes(1, 2500), "scores": "1 C 2500"},
        [suppress(130, 0.1), suppress(2**62, 0.7), suppress(50, 0.5, 2.0)],
        [{"C": 1}],
    ),
    "unique": Table(
        {"x": (np.int64, "N 2")},
        [
            *sweep("Unique", "x", outputs=4, sorted=[0, 1], axis=[None, 0]),
            op("Compress", "x", op("Greater", op("Shape", "x"), i64(2)), axis=1),
        ],
        [{"N": 70}, {"N": 1}],
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_operators(name, device):
    TABLES[name].check(device)


@pytest.mark.parametrize(("length", "k"), [(9000, 2100), pytest.param(700_000, 700_000, marks=pytest.mark.large)])
def test_a_long_row_is_sorted_stably(length, k, device):
    model, _ = model_of([op("TopK", "x", i64([k]), outputs=2)], {"x": (np.float32, ["N"])}, 21)
    x = np.round(random_array(length) * 100)
    x[5] = np.nan
    order = np.argsort(-np.nan_to_num(x, nan=np.inf), kind="stable")[:k]
    assert_close(open_session(model, device).run(None, {"x": x}), [x[order], order])


@pytest.mark.parametrize(("rows", "length", "k"), [(6, 20_000, 300), (17, 1100, 40), (17, 100, 100), (1, 6000, 2048)])
def test_top_k_of_ordered_and_periodic_rows(rows, length, k, device):
    model, _ = model_of([op("TopK", "x", "k", outputs=2)], {"x": (np.float32, ["N", "L"]), "k": (np.int64, [1])}, 21)
    places = np.arange(length)
    patterns = [random_array(length), places, -places, places % 4096 < 50, places % 80, np.zeros(length)]
    x = f32([patterns[row % len(patterns)] for row in range(rows)])
    order = np.argsort(-x, axis=1, kind="stable")[:, :k]
    got = open_session(model, device).run(None, {"x": x, "k": i64([k])})
    assert_close(got, [np.take_along_axis(x, order, 1), order])


@pytest.mark.parametrize(
    ("dtype", "largest", "last"),
    [
        (np.float32, 1, -np.inf),
        (np.float16, 1, -np.inf),
        (np.float64, 1, -np.inf),
        (np.float32, 0, np.nan),
        (np.int32, 0, 2**31 - 1),
        (np.int64, 1, -(2**63)),
        (np.uint8, 1, 0),
    ],
)
def test_rows_that_are_mostly_the_last_value_are_sorted_stably(dtype, largest, last, device):
    call = op("TopK", "x", "k", outputs=2, largest=largest)
    model, _ = model_of([call], {"x": (dtype, ["N", "L"]), "k": (np.int64, [1])}, 21)
    session = open_session(model, device)
    # The whole chip ranks the first and sieves the last. The one between has too many pairs, and is merged.
    sizes = [(700, 700), (3400, 3400), (8400, 150)]
    if not is_emulated(device):
        sizes += [(300, 300), (1024, 1024), (1025, 1), (8400, 8400), (70_001, 70_001), (70_001, 1500)]
    shares = np.array([[0], [0.01], [0.6]] if is_emulated(device) else [[0], [0.001], [0.01], [0.2], [0.6], [1]])
    for length, k in sizes:
        x = np.round(np.abs(random_array((len(shares), length))) * 30).astype(dtype)
        x[np.random.default_rng(length).random(x.shape) >= shares] = last
        order = np.argsort(-x.astype(np.float64) if largest else x, kind="stable")[:, :k]
        assert_close(session.run(None, {"x": x, "k": i64([k])}), [np.take_along_axis(x, order, 1), order])


@pytest.mark.parametrize(("axis", "k", "dtype"), [(0, 3, np.float32), (1, 16, np.int64)])
def test_both_top_k_kernels_agree_on_ties(device, axis, k, dtype, monkeypatch):
    model, _ = model_of([op("TopK", "x", i64([k]), outputs=2, axis=axis)], {"x": (dtype, ["N", "L"])}, 21)
    monkeypatch.setenv("STEPPE_TILE", "0")
    session = open_session(model, device)
    for variant, shape in itertools.product("01", [(3, 16), (37, 150)]):
        monkeypatch.setenv("STEPPE_TILE", variant)
        x = np.round(random_array(shape) * 3).astype(dtype)
        order = np.argsort(-x, axis, kind="stable").take(range(k), axis)
        assert_close(session.run(None, {"x": x}), [np.take_along_axis(x, order, axis), order])


FOUND = op("Squeeze", op("NonZero", op("Greater", "keep", f32(0))), i64([0]))
ROWS = op("Gather", "x", FOUND)
FLAT = op("Flatten", ROWS)
AFTER_A_COUNT = {
    "elements": [op("Concat", op("Transpose", FLAT), op("Neg", op("Transpose", FLAT)), axis=1), op("Shape", ROWS)],
    "rows": [op("Softmax", FLAT), op("ReduceSum", FLAT, i64([0])), op("Div", FLAT, op("Cast", op("Size", ROWS), to=1))],
    "matrices": [
        op("Relu", op("Conv", ROWS, noise(8, 16, 3, 3) / 12, pads=[1] * 4)),
        op("MatMul", FLAT, noise(96, 40) / 9),
    ],
    "counts": [
        op("NonZero", op("Greater", ROWS, f32(1))),
        op("ScatterND", "x", op("Unsqueeze", FOUND, i64([1])), op("Neg", ROWS)),
    ],
}
COUNTED_INPUTS = {"x": (np.float32, ["N", 16, 2, 3]), "keep": (np.float32, ["N"])}


def counted_feeds(length):
    """Counts of about half, none, one and the bound, and again."""
    keeps = [noise(length), np.zeros(length), np.eye(length)[-2], np.ones(length)] * 2
    return [{"x": noise(length, 16, 2, 3, seed=seed), "keep": f32(keep)} for seed, keep in enumerate(keeps)]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
@pytest.mark.parametrize("name", AFTER_A_COUNT)
def test_work_follows_a_count(name, precision, tolerance, device):
    if precision == "fp16" and (device == "cpu" or name != "matrices"):
        pytest.skip("the precision changes nothing here")
    model, _ = model_of(AFTER_A_COUNT[name], COUNTED_INPUTS, 21)
    plan = steppe.explain(model.SerializeToString(), target="sm_90", precision=precision)
    assert plan["readbacks"] == [] and plan["one_graph"]
    feeds = counted_feeds(13) + ([] if is_emulated(device) else counted_feeds(700))
    check(model, feeds, device, precision, rtol=tolerance, atol=tolerance)


def test_small_counted_outputs_on_the_gpu_keep_their_own_memory(gpu):
    model = model_from_text("g (float[N] x) => (int64[1,M] y) { y = NonZero(x) }")
    session = open_session(model, gpu)
    feeds = [f32(np.arange(40) % period == 1) for period in (2, 3, 1, 5, 7, 2)]
    results = []
    for x in feeds:
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cuda", int(gpu.partition(":")[2] or 0))
        session.run_with_iobinding(binding)
        results += binding.get_outputs()
    assert_close([y.numpy() for y in results], [np.array(np.nonzero(x)) for x in feeds])


def test_a_count_is_read_back_where_its_bound_does_not_serve(device):
    model, _ = model_of([op("MatMul", op("Transpose", FLAT), FLAT)], COUNTED_INPUTS, 21)
    (readback,) = steppe.explain(model.SerializeToString(), target="sm_90")["readbacks"]
    assert readback["node"]["op_type"] == "MatMul"
    check(model, counted_feeds(13)[::2], device, atol=1e-4)


def test_a_bound_too_large_to_allocate_is_not(device):
    model = model_from_text("""g (float[N] x) => (int64[A,B] y) {
        found = NonZero(x)
        column = Transpose(found)
        y = Sub(column, found) }""")
    x = np.zeros(300_000, np.float32)
    x[::9973] = 1
    check(model, {"x": x}, device)


def test_unequal_counts_fail_the_run(device):
    model = model_from_text("""g (float[N] a, float[N] b) => (int64[1,M] y) {
        i = NonZero(a)
        j = NonZero(b)
        y = Add(i, j) }""")
    session = open_session(model, device)
    with raises(errors.RuntimeException, "extents of 2 and 3 cannot be broadcast"):
        session.run(None, {"a": f32([1, 0, 1]), "b": f32([1, 1, 1])})
    assert_close(session.run(None, {"a": f32([1, 0, 1]), "b": f32([0, 1, 1])}), [i64([[1, 4]])])


@pytest.mark.parametrize(
    ("call", "bad"),
    [(op("ScatterND", "x", op("Unsqueeze", "i", i64([1])), "x"), 2**40), (op("RoiAlign", "x", boxes(2), "i"), 2)],
    ids=["ScatterND", "RoiAlign"],
)
def test_a_bad_index_names_its_node(call, bad, device):
    feed = {"x": noise(2, 3, 4, 5), "i": i64([1, 0])}
    model, _ = model_of([call], feed, 21)
    session = open_session(model, device)
    with pytest.raises(errors.RuntimeException, match=f"{call.op_type} .*out of range"):
        session.run(None, feed | {"i": i64([0, bad])})
    assert_close(session.run(None, feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int32", "int64"])
def test_scatters_into_crowded_cells(dtype, device):
    cells = random_array((6000, 1), np.int64) % 2
    places = op("Expand", cells, op("Shape", "x"))
    data = np.zeros((3, 5), dtype)
    calls = [op("ScatterElements", data, places, "x", reduction=name) for name in ("add", "max")]
    # A half cannot count past 2,048.
    x = (random_array((6000, 5), np.int64) % 3).astype(dtype)
    groups = [x[cells[:, 0] == cell].astype(np.int64) for cell in range(3)]
    expected = [i64([g.sum(0) for g in groups]), i64([g.max(0, initial=0) for g in groups])]
    session = open_session(model_of(calls, {"x": (dtype, [6000, 5])}, 21)[0], device)
    assert_close(session.run(None, {"x": x}), [one.astype(dtype) for one in expected], 0, 0)

"""Loops whose iterations are independent, though their shapes differ, and that become one formula."""

import numpy as np
import pytest

import steppe
from operator_cases import f32, i64, noise
from support import assert_close, check, model_from_text, open_session, raises, run, wait_for_graphs

CONSTANTS = {
    "yes": np.array(True),
    "zero": i64(0),
    "first": i64([0]),
    "second": i64([1]),
    "third": i64([2]),
    "fourth": i64([3]),
    "fifth": i64([4]),
    "ones": i64([1, 1]),
    "zeros": i64([0, 0]),
    "both": i64([0, 1]),
    "patch": i64([1, 1, 3, 4]),
    "margins": i64([0, 1, 1, 0, 1, 1]),
    "half": f32(0.5),
}
# `t` is the iteration, and the body appends `part` [1, H, W] to `all`.
PASTE = """
    box = Gather(boxes, t)  x0 = Gather(box, first)  y0 = Gather(box, second)
    x1 = Gather(box, third)  y1 = Gather(box, fourth)
    corner = Concat<axis=0>(y0, x0)  last = Concat<axis=0>(y1, x1)  beyond = Add(last, ones)
    span = Sub(beyond, corner)  sides = Max(span, ones)  sizes = Concat<axis=0>(ones, sides)
    mask = Gather(padded, t)  picture = Unsqueeze(mask, both)
    resized = Resize<mode="linear">(picture, "", "", sizes)  flat = Squeeze(resized, both)
    low = Max(corner, zeros)  high = Min(beyond, canvas)  from = Sub(low, corner)  to = Sub(high, corner)
    inside = Slice(flat, from, to)  rest = Sub(canvas, high)  pads = Concat<axis=0>(low, rest)
    whole = Pad(inside, pads)  cut = Slice(whole, zeros, canvas)  part = Unsqueeze(cut, first)"""
JOIN = """
    box = Gather(boxes, t)  x0 = Gather(box, first)  before = Mod(x0, width)  after = Sub(width, before)
    left_shape = Concat<axis=0>(height, before)  left = ConstantOfShape<value=float[1] {2}>(left_shape)
    right = Slice(image, first, after, second)  scaled = Mul(right, half)
    whole = Concat<axis=1>(left, scaled)  part = Unsqueeze(whole, first)"""
CROP = """
    box = Gather(boxes, t)  positive = Abs(box)  start = Slice(positive, first, third)
    stop = Slice(positive, third, fifth)  end = Add(stop, start)  more = Add(end, ones)
    ["crop"] region = Slice(image, start, more)  picture = Unsqueeze(region, both)
    out = Resize<mode="linear">(picture, "", "", patch)"""


def model_of(loop, selects=False):
    """With `selects`, the trip count is a count."""
    boxes = "places = NonZero(keep)  rows = Squeeze(places, first)  boxes = Gather(given, rows)"
    return model_from_text(
        f"""g (float[H,W] image, float[N,5,5] masks, int64[N,4] given, float[N] keep) => (float[] y) {{
        {boxes if selects else "boxes = Identity(given)"}
        canvas = Shape(image)  height = Slice(canvas, first, second)  width = Slice(canvas, second, third)
        extents = Shape(boxes)  trips = Gather(extents, zero)  padded = Pad(masks, margins)
        no_rows = Concat<axis=0>(first, canvas)  none = ConstantOfShape(no_rows)
        {loop} }}""",
        initializers=CONSTANTS,
    )


def appending(body):
    return f"""y = Loop(trips, yes, none) <body = step (int64 t, bool go, float[] all) => (bool on, float[] next) {{
        on = Identity(go)  {body}  next = Concat<axis=0>(all, part) }}>"""


def stacking(body):
    return f"""y = Loop(trips, yes) <body = step (int64 t, bool go) => (bool on, float[] out) {{
        on = Identity(go)  {body} }}>"""


def feed_of(boxes, height=13, width=150):
    count = len(boxes)
    keep = f32(np.arange(count) % 3 != 1)
    return {
        "image": noise(height, width),
        "masks": noise(count, 5, 5),
        "given": i64(boxes).reshape(-1, 4),
        "keep": keep,
    }


def plan_of(model):
    return steppe.explain(model.SerializeToString(), target="sm_90", shapes={"given": [9, 4], "masks": [9, 5, 5]})


def is_flat(model):
    """No readback is for a loop's extents or its trip count."""
    return all("loop" not in readback["reason"] for readback in plan_of(model)["readbacks"])


# Inside, over each edge, over all of them, and one pixel.
BOXES = [[2, 1, 9, 7], [-4, -3, 5, 5], [140, 6, 170, 30], [-2, -9, 160, 20], [7, 7, 7, 7], [0, 0, 149, 12]]
REGIONS = [[0, 0, 5, 6], [3, -9, 1, 0], [12, 100, 40, 90], [2, 2, 0, 0]]
CASES = {
    "pasting": (model_of(appending(PASTE)), BOXES),
    "pasting what a count selects": (model_of(appending(PASTE), selects=True), BOXES),
    "joining parts of changing widths": (model_of(appending(JOIN)), BOXES),
    "cropping and resizing into a scan output": (model_of(stacking(CROP)), REGIONS),
    "a row that data choose, and a reshape of it": (
        model_of(
            stacking("""box = Gather(boxes, t)  k = Gather(box, zero)  mask = Gather(masks, k)
                x1 = Gather(box, third)  some = Slice(mask, first, x1, second)  endless = Neg(second)
                list = Reshape(some, endless)  out = Gather(list, fifth)""")
        ),
        [[0, 0, 5, 0], [-1, 0, 1, 0], [2, 0, 3, 0]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_flattened_loop_matches_the_reference(name, device, monkeypatch):
    monkeypatch.setenv("STEPPE_POISON", "1")
    model, boxes = CASES[name]
    assert is_flat(model)
    session = check(model, [feed_of(boxes), feed_of(boxes[:1], 8, 12)], device, atol=1e-5)
    assert_close(session.run(None, feed_of([])), run(model, feed_of([])))


def test_an_iteration_that_fails_a_check_fails_as_in_a_loop(device):
    model, _ = CASES["a row that data choose, and a reshape of it"]
    bad = feed_of([[0, 0, 5, 0], [2, 0, 5, 0]])
    with pytest.raises(steppe.errors.SteppeError) as expected:
        run(model, bad)
    session = open_session(model, device)
    with raises(steppe.errors.SteppeError, str(expected.value).splitlines()[0]):
        session.run(None, bad)
    good = feed_of([[0, 0, 5, 0], [1, 0, 5, 0]])
    assert_close(session.run(None, good), run(model, good))


def test_the_work_before_the_check_is_replayed(device):
    if device == "cpu":
        pytest.skip("the CPU has no graphs")
    model, boxes = CASES["pasting what a count selects"]
    session = check(model, [feed_of(boxes)] * 2, device, atol=1e-5)
    wait_for_graphs(device)
    moved = feed_of(i64(boxes) + 1)
    assert_close(session.run(None, moved), run(model, moved), atol=1e-5)
    assert session.stats()["graph_runs"] > 0


@pytest.mark.parametrize(
    "loop",
    [
        stacking(CROP.replace("out = Resize", "out = ReduceMax(region)  unused = Resize")),
        appending("box = Gather(boxes, t)  n = Gather(box, first)  part = Slice(padded, first, n)"),
    ],
    ids=["a reduction", "parts of changing lengths"],
)
def test_other_loops_stay_loops(loop):
    assert not is_flat(model_of(loop))

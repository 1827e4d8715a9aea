"""Sequences and optionals: inside a graph, through branches and loops, and as inputs and outputs."""

import numpy as np
import pytest

import steppe
from operator_cases import f32, i64, is_emulated, ramp
from steppe import errors
from support import assert_close, model_from_text, onnxruntime_outputs, open_session, raises, run

CONSTANTS = (
    "<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1}, bool go = {1}, int64[1] first = {0}>"
)


def model_of(signature, body):
    return model_from_text(f"g {signature} {CONSTANTS} {{ {body} }}", 18)


def leaves(values):
    """The arrays in nested lists, and their structure."""
    if isinstance(values, list):
        parts = [leaves(value) for value in values]
        return [array for arrays, _ in parts for array in arrays], [structure for _, structure in parts]
    return ([], None) if values is None else ([values], "array")


def assert_same(got, expected):
    assert leaves(got)[1] == leaves(expected)[1]
    assert_close(leaves(got)[0], leaves(expected)[0])


def growing(item, uses):
    """A list with an item for each of `trips` iterations. The item may read `i`, and `end` = [i + 1]."""
    return f"""empty = SequenceEmpty ()
        list = Loop (trips, go, empty) <body = b (int64 i, bool going, seq(float[]) old)
                => (bool again, seq(float[]) new) {{
            again = Identity (going)
            next = Add (i, one)
            end = Unsqueeze (next, first)
            {item}
            new = SequenceInsert (old, item) }}>
        {uses}"""


MATRICES = [{"x": ramp(4, 3), "trips": i64(3)}, {"x": ramp(5, 2), "trips": i64(1)}]
# fmt: off
CASES = {
    "list_resolved_at_load": ("(float[N,C] x, int64 trips) => (float[] y, int64 n, float[] z)", """
        negative = Neg (x)
        pair = SequenceConstruct (x, negative)
        three = SequenceInsert (pair, x, last)
        rest = SequenceErase (three, zero)
        y = ConcatFromSequence <axis=-1, new_axis=1> (rest)
        n = SequenceLength (three)
        z = SequenceAt (three, last)""", MATRICES),
    "position_from_an_input": ("(float[N,C] x, int64 trips) => (float[] y, seq(float[]) more, seq(float[]) fewer)", """
        turned = Transpose (x)
        list = SequenceConstruct (x, turned, x, turned)
        y = SequenceAt (list, trips)
        more = SequenceInsert (list, turned, trips)
        fewer = SequenceErase (list, trips)""", MATRICES),
    "uneven_chunks": (
        "(float[N,C] x, int64 trips) => (float[] y, float[] z, seq(float[]) columns, seq(float[]) rows)", """
        rows = SplitToSequence (x, two)
        columns = SplitToSequence <axis=1, keepdims=0> (x)
        pieces = SplitToSequence <axis=1> (x, two)
        y = SequenceAt (rows, last)
        z = ConcatFromSequence <axis=1> (pieces)""", MATRICES),
    "sizes_from_an_input": ("(float[N,C] x, int64[K] sizes) => (seq(float[]) y)", "y = SplitToSequence (x, sizes)",
        [{"x": ramp(4, 3), "sizes": i64(sizes)} for sizes in ([1, 3], [2, 0, 2], [3, 1])]),
    "equal_items_from_a_loop": ("(float[N,C] x, int64 trips) => (float[] y, float[] z, float[] w)", growing(
        "item = Gather (x, i)", """y = ConcatFromSequence <axis=1, new_axis=1> (list)
        z = ConcatFromSequence <axis=0> (list)
        w = SequenceAt (list, last)"""), MATRICES),
    "growing_items_from_a_loop": ("(float[N,C] x, int64 trips) => (float[] y, float[] w, seq(float[]) list)", growing(
        "head = Slice (x, first, end) item = Transpose (head)", """y = ConcatFromSequence <axis=1> (list)
        w = SequenceAt (list, last)"""), MATRICES),
    "growing_items_from_an_unrolled_loop": ("(float[N,C] x) => (float[] y)", "trips = Add (one, two) " + growing(
        "item = Slice (x, first, end)", "y = ConcatFromSequence <axis=0> (list)"), [{"x": ramp(4, 3)}]),
    "a_loop_that_never_runs": ("(float[N,C] x, int64 trips) => (seq(float[]) list, int64 n)", growing(
        "item = Gather (x, i)", "n = SequenceLength (list)"), [{"x": ramp(4, 3), "trips": i64(n)} for n in (0, 2)]),
    "a_loop_that_reads_its_list": ("(float[N,C] x, int64 trips) => (seq(float[]) list)", """
        start = SequenceConstruct (x)
        list = Loop (trips, go, start) <body = b (int64 i, bool going, seq(float[]) old)
                => (bool again, seq(float[]) new) {
            again = Identity (going)
            before = SequenceAt (old, last)
            item = Concat <axis=0> (before, x)
            new = SequenceInsert (old, item) }>""", MATRICES),
    "a_loop_that_swaps_its_lists": ("(float[N,C] x, int64 trips) => (float[] y)", """
        turned = Transpose (x)
        a = SequenceConstruct (x)
        b = SequenceConstruct (turned)
        p, q = Loop (trips, go, a, b) <body = swap (int64 i, bool going, seq(float[]) c, seq(float[]) d)
                => (bool again, seq(float[]) e, seq(float[]) f) {
            again = Identity (going) e = Identity (d) f = Identity (c) }>
        y = SequenceAt (p, zero)""", [*MATRICES, {"x": ramp(4, 3), "trips": i64(2)}]),
    "a_branch_that_appends_in_a_loop": ("(float[N,C] x, int64 trips) => (float[] y)", """
        empty = SequenceEmpty ()
        list = Loop (trips, go, empty) <body = b (int64 i, bool going, seq(float[]) old)
                => (bool again, seq(float[]) new) {
            again = Identity (going)
            skips = Equal (i, one)
            new = If (skips) <then_branch = t () => (seq(float[]) same) { same = Identity (old) },
                else_branch = e () => (seq(float[]) longer) {
                    row = Gather (x, i) longer = SequenceInsert (old, row) }> }>
        y = ConcatFromSequence <axis=0, new_axis=1> (list)""", MATRICES),
    "branches_with_lists_of_two_lengths": ("(float[N,C] x, int64 trips) => (seq(float[]) a, seq(float[]) b)", """
        is_short = Equal (trips, one)
        a, b = If (is_short) <
            then_branch = t () => (seq(float[]) p, seq(float[]) q) {
                p = SequenceConstruct (x) q = SequenceConstruct (x, x) },
            else_branch = e () => (seq(float[]) r, seq(float[]) s) {
                r = SequenceConstruct (x, x) s = SequenceConstruct (x) }>""",
        MATRICES),
    "sequence_input": ("(seq(float[]) s, float[C] x) => (seq(float[]) y, float[] z)", """
        y = SequenceMap (s, x) <body = b (float[] item, float[] row) => (float[] sum) { sum = Add (item, row) }>
        z = ConcatFromSequence <axis=0> (s)""",
        [{"s": [ramp(2, 3), ramp(0, 3), ramp(1, 3)], "x": ramp(3)}, {"s": [ramp(2)], "x": ramp(2)}]),
    "optional_input": ("(optional(float[N]) given, float[N] x) => (float[N] y)", """
        has = OptionalHasElement (given)
        y = If (has) <then_branch = t () => (float[N] p) { v = OptionalGetElement (given) p = Add (x, v) },
                      else_branch = e () => (float[N] q) { q = Identity (x) }>""",
        [{"given": ramp(3), "x": ramp(3)}, {"given": None, "x": ramp(3)}, {"x": ramp(2)}]),
}
# fmt: on
EMULATED = ("growing_items_from_a_loop", "a_branch_that_appends_in_a_loop", "sequence_input")


@pytest.mark.parametrize("name", CASES)
def test_gives_onnxruntimes_answers(device, name):
    if is_emulated(device) and name not in EMULATED:
        pytest.skip("not in an emulated GPU's sample")
    signature, body, feeds = CASES[name]
    model = model_of(signature, body)
    session = open_session(model, device)
    for feed in feeds:
        assert_same(session.run(None, feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize("name", ["list_resolved_at_load", "equal_items_from_a_loop"])
def test_items_of_one_shape_need_no_readback(name):
    plan = steppe.explain(model_of(*CASES[name][:2]).SerializeToString(), target="sm_90")
    assert not [readback for readback in plan["readbacks"] if "sequence" in str(readback)]


def test_containers_pass_through_and_are_declared_as_the_file_has_them():
    kinds = ["seq(float[])", "optional(int64[])", "optional(seq(float[]))"]
    inputs, outputs = (", ".join(f"{kind} {side}{i}" for i, kind in enumerate(kinds)) for side in "xy")
    session = open_session(
        model_of(f"({inputs}) => ({outputs})", " ".join(f"y{i} = Identity (x{i})" for i in range(3)))
    )
    types = ["seq(tensor(float))", "optional(tensor(int64))", "optional(seq(tensor(float)))"]
    assert [value.type for value in session.get_inputs()] == [value.type for value in session.get_outputs()] == types
    for values in ([[f32(1), ramp(2, 3)], i64([[4]]), []], [[], None, None]):
        feed = {f"x{i}": value for i, value in enumerate(values)}
        assert_same(session.run(None, feed), values)
        assert_same(session.run(["y1", "y0"], feed), values[1::-1])


# fmt: off
MALFORMED = [
    ("y = SequenceAt (x, zero)",
     'SequenceAt "SequenceAt_0" (opset 18): input 0 is float32[2,3], but must be a sequence'),
    ("s = SequenceConstruct (x) y = Relu (s)", 'Relu "Relu_1" (opset 18): input 0 is a sequence, but must be a tensor'),
    ("s = SequenceConstruct (x) y = SequenceAt (s, one)",
     '"SequenceAt_1" (opset 18): position 1 is out of range for a sequence of length 1'),
    ("s = SequenceEmpty () t = SequenceErase (s) y = SequenceAt (t, zero)",
     '"SequenceErase_1" (opset 18): position -1 is out of range'),
    ("s = SequenceEmpty () y = ConcatFromSequence <axis=0> (s)",
     '"ConcatFromSequence_1" (opset 18): the sequence is empty'),
    ("s = SequenceEmpty <dtype=7> () t = SequenceInsert (s, x) y = SequenceAt (t, zero)",
     "the tensor is float32, but the sequence holds int64"),
    ("s = SplitToSequence (x, zero) y = SequenceAt (s, zero)",
     '"SplitToSequence_0" (opset 18): the size of the pieces is 0'),
    ("o = Optional () y = OptionalGetElement (o)", '"OptionalGetElement_1" (opset 18): the optional is empty'),
    ("y = SequenceConstruct (x)", 'the output "y" is declared as float32, but its nodes give a sequence'),
]
# fmt: on


@pytest.mark.parametrize(("body", "message"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_sequence_fails_the_load(body, message):
    with raises(errors.InvalidGraph, message):
        open_session(model_of("(float[2,3] x) => (float[] y)", body))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([ramp(2, 3), ramp(2, 4)], '"ConcatFromSequence_0": the items must agree in their extent on axis 1'),
        ([ramp(2, 3), ramp(3)], "the items must agree in rank"),
        ([], "the sequence is empty"),
        (ramp(2, 3), "but must be a list of arrays"),
        ([i64([1])], "holds int64 on cpu, but must hold float32"),
        ([ramp(*[1] * 9)], "holds tensors of rank 9"),
    ],
)
def test_a_bad_sequence_fails_the_run(given, message):
    with raises(errors.SteppeError, message):
        run(model_of("(seq(float[]) s) => (float[] y)", "y = ConcatFromSequence <axis=0> (s)"), {"s": given})


@pytest.mark.parametrize("operator", ["SequenceAt (s, last)", "ConcatFromSequence <axis=1> (s)"])
@pytest.mark.parametrize("rows", [[[2, 2, 3], [2, 2, 9]], [[2, 2, -3], [2, 2, 9]], [[2, 2**40, 2**40]], [[7, 2, 3]]])
def test_shapes_that_do_not_fit_the_elements_fail_the_run(operator, rows):
    session = open_session(model_of("(seq(float[]) s) => (float[] y)", f"y = {operator}"))
    with raises(errors.SteppeError, operator.split()[0]):
        session.run_on_device(None, {"s": ramp(6), "s#shapes": np.array(rows)})

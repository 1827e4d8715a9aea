"""Corners where engines have gone wrong, with results worked out by hand or by NumPy."""

import numpy as np
import pytest

from operator_cases import f16, f32, i32, i64, noise, ramp
from support import assert_close, model_from_text, open_session

INT64_MIN = -(2**63)
SIGNS = np.resize(f32([1, -1]), (1, 2, 256))


def softmax(x, axes):
    powers = np.exp(x - x.max(axes, keepdims=True))
    return powers / powers.sum(axes, keepdims=True)


def by_formula(formula, *inputs):
    return [(one, formula(*one)) for one in inputs]


# Each has an opset, a graph, and pairs of inputs and outputs, which one session runs in order.
# fmt: off
CASES = {
    "padding_on_one_side_counts_in_the_average": (19, """
        (float[1,1,9] a, float[1,1,2,2] b) => (float[1,1,3] y, float[1,1,2,2] z) {
            y = AveragePool <kernel_shape=[7], strides=[3], pads=[0,3], ceil_mode=1, count_include_pad=1> (a)
            z = AveragePool <kernel_shape=[2,2], pads=[0,0,1,1], count_include_pad=1> (b) }""",
        [([ramp(1, 1, 9, start=1), f32([[[[1, 1], [1, 1]]]])],
          [f32([[[4, 39 / 7, 4]]]), f32([[[[1, 0.5], [0.5, 0.25]]]])])]),
    "ceil_mode_adds_no_window_past_the_input": (22, """
        (float[1,1,H,W] x) => (float[1,1,A,B] y) {
            y = MaxPool <kernel_shape=[1,1], strides=[2,2], ceil_mode=1> (x) }""",
        by_formula(lambda x: [x[..., ::2, ::2]], [ramp(1, 1, 2, 2)], [ramp(1, 1, 3, 4)])),
    "auto_pad_picks_the_side_that_a_transposed_convolution_loses": (17, """
        (float[1,1,2] x) => (float[1,1,4] upper, float[1,1,4] lower) <float[1,1,3] w = {1,10,100}> {
            upper = ConvTranspose <auto_pad="SAME_UPPER", strides=[2]> (x, w)
            lower = ConvTranspose <auto_pad="SAME_LOWER", strides=[2]> (x, w) }""",
        [([f32([[[1, 2]]])], [f32([[[1, 10, 102, 20]]]), f32([[[10, 102, 20, 200]]])])]),
    "nearest_resize_meets_ties_exactly": (19, """
        (float[1,1,1,W] x) => (float[1,1,1,6] y) <int64[4] sizes = {1,1,1,6}> {
            y = Resize <mode="nearest", nearest_mode="round_prefer_ceil"> (x, "", "", sizes) }""",
        [([ramp(1, 1, 1, 20)], [f32([[[[1, 5, 8, 11, 15, 18]]]])])]),
    "reducing_nothing_gives_the_identity": (20, """
        (float[N,M] x) => (float[1,M] sums, float[1,M] columns, float[N,1] rows)
        <int64[1] first = {0}, int64[1] second = {1}> {
            sums = ReduceSum (x, first)
            columns = ReduceMax (x, first)
            rows = ReduceMax (x, second) }""",
        by_formula(lambda x: [x.sum(0, keepdims=True), *(x.max(a, keepdims=True, initial=-np.inf) for a in (0, 1))],
                   [ramp(0, 0)], [ramp(2, 4)], [ramp(0, 4)])),
    "axes_of_extent_zero_or_one": (15, """
        (float[1,2,L] a, float[32,1] b) => (float[1,2,L] y, int64[32,1] z) <float[2] p = {1,4}> {
            y = BatchNormalization <epsilon=0.0> (a, p, p, p, p)
            z = ArgMax <axis=1> (b) }""",
        by_formula(lambda a, b: [a * f32([[1], [2]]) - f32([[0], [4]]), np.zeros(b.shape, np.int64)],
                   [ramp(1, 2, 0), noise(32, 1)], [ramp(1, 2, 1), noise(32, 1)])),
    "the_rank_after_an_if_changes_between_runs": (17, """
        (float[2,N,3] x) => (int64[R] shape, float[A,B] y) <int64[1] one = {1}> {
            n = Shape <start=1, end=2> (x)
            single = Equal (n, one)
            picked = If (single) <
                then_branch = squeeze () => (float[2,3] a) { a = Squeeze (x, one) },
                else_branch = keep () => (float[2,N,3] b) { b = Identity (x) }>
            shape = Shape (picked)
            y = Flatten <axis=2> (picked) }""",
        [([ramp(2, n, 3)], [i64([2, 3]), ramp(6, 1)] if n == 1 else [i64([2, n, 3]), ramp(2 * n, 3)])
         for n in (1, 4, 1)]),
    "the_branch_not_taken_does_not_run": (17, """
        (float[N,2] x, int64 index) => (float[2] y) <int64 zero = {0}> {
            shape = Shape (x)
            n = Gather (shape, zero)
            inside = Less (index, n)
            y = If (inside) <
                then_branch = fetch () => (float[2] a) { a = Gather (x, index) },
                else_branch = fallback () => (float[2] b) { b = Constant <value = float[2] {-1,-1}> () }> }""",
        [([ramp(3, 2), i64(2**40)], [f32([-1, -1])]), ([ramp(3, 2), i64(2)], [f32([4, 5])]),
         ([ramp(0, 2), i64(0)], [f32([-1, -1])])]),
    "an_if_and_a_shape_may_depend_on_a_kernel": (18, """
        (float[N] x) => (float[M] y) <float zero = {0}, int64[1] start = {0}> {
            total = ReduceSum <keepdims=0> (x)
            positive = Greater (total, zero)
            y = If (positive) <
                then_branch = cut () => (float[M] a) { peak = ArgMax (x)  a = Slice (x, start, peak) },
                else_branch = negate () => (float[N] b) { b = Neg (x) }> }""",
        by_formula(lambda x: [x[: x.argmax()] if x.sum() > 0 else -x], [noise(90) + 1], [noise(90) - 1], [ramp(70)])),
    "integer_division_is_exact": (17, """
        (int32[2] a, int64[2] b) => (int32[2] y, int64[2] z) <int32 narrow = {32}, int64 wide = {32}> {
            y = Mod (a, narrow)
            quotient = Div (b, wide)
            product = Mul (quotient, wide)
            z = Sub (b, product) }""",
        [([i32([18542495, 2**31 - 1]), i64([18542495, 2**62 - 1])], [i32([31, 31]), i64([31, 31])])]),
    "integer_division_never_traps": (17, """
        (int64[3] a, int64[3] b) => (int64[3] y, int64[3] z) { y = Div (a, b)  z = Mod (a, b) }""",
        [([i64([5, INT64_MIN, -5]), i64([0, -1, 0])], [i64([0, INT64_MIN, 0]), i64([0, 0, 0])])]),
    "a_double_does_not_hold_every_int64": (18, "(int64[2] x) => (int64[1] y) { y = ReduceMax (x) }",
        [([i64([2**53 + 1, 0])], [i64([2**53 + 1])])]),
    "a_spelled_out_layer_norm_keeps_its_epsilon": (13, """
        (float[1,2,256] x) => (float[1,2,256] y) <float two = {2}, float eps = {1e-12}> {
            mean = ReduceMean <axes=[-1]> (x)
            centred = Sub (x, mean)
            squares = Pow (centred, two)
            variance = ReduceMean <axes=[-1]> (squares)
            padded = Add (variance, eps)
            deviation = Sqrt (padded)
            y = Div (centred, deviation) }""",
        [([SIGNS * f32([[300], [0]])], [SIGNS * f32([[1], [0]])])]),
    "a_layer_norm_of_halves_has_float_statistics": (17, """
        (float16[1,2,256] x, float16[256] scale) => (float16[1,2,256] y) {
            y = LayerNormalization <epsilon=1e-12> (x, scale) }""",
        [([f16(300 * SIGNS), f16([1] * 256)], [f16(SIGNS)])]),
    "a_confident_log_probability_is_not_zero": (18, """
        (float[N,3] x) => (float[N,3] y, float[N,1] spelled) <int64[1] last = {1}, float scale = {1e9}> {
            logs = LogSoftmax (x)
            y = Mul (logs, scale)
            powers = Exp (x)
            total = ReduceSum (powers, last)
            log = Log (total)
            spelled = Mul (log, scale) }""",
        by_formula(lambda x: [f32(1e9 * np.log(softmax(np.float64(x), 1))),
                              f32(1e9 * np.log(np.exp(np.float64(x)).sum(1, keepdims=True)))],
                   [f32([[0, -18, -19], [0, 0, -1], [-30, -40, -50]])])),
    "a_stacked_value_may_take_its_extent_from_the_iteration": (17, """
        (int64 trips, float[N] x) => (float[T,K] y) <int64[1] axis = {0}, int64[1] two = {2}> {
            y = Loop (trips, "") <body = pairs (int64 i, bool going) => (bool again, float[K] pair) {
                again = Identity (going)
                start = Unsqueeze (i, axis)
                end = Add (start, two)
                pair = Slice (x, start, end) }> }""",
        by_formula(lambda trips, x: [np.stack([x[:-1], x[1:]], 1)[:trips]], [i64(4), ramp(5)], [i64(1), ramp(9)])),
    "infinities_and_nan_pass_through": (18, """
        (float[2] a, float[4] b) => (float[1] y, float[1] s, float[4] z, int64[1] place)
        <float low = {0}, float high = {6}> {
            y = ReduceMax (a)
            s = ReduceLogSumExp (a)
            z = Clip (b, low, high)
            place = ArgMin (b) }""",
        [([f32([-np.inf, -np.inf]), f32([-np.inf, np.nan, np.inf, 3])],
          [f32([-np.inf]), f32([-np.inf]), f32([0, np.nan, 6, 3]), i64([1])])]),
    "slice_bounds_arrive_with_the_run": (17, """
        (float[10] x, int64[1] start, int64[1] end, int64[1] step) => (float[N] y) <int64[1] axis = {0}> {
            y = Slice (x, start, end, axis, step) }""",
        [([ramp(10), *i64(bounds)[:, None]], [ramp(10)[slice(*bounds)]])
         for bounds in ([9, 0, -3], [-1, INT64_MIN, -1], [0, 5, -1], [INT64_MIN, 2**63 - 1, 4], [3, 0, INT64_MIN])]),
    "placeholders_of_a_shape_arrive_with_the_run": (17, """
        (float[N,6] x, int64[3] shape) => (float[A,B,C] y) { y = Reshape (x, shape) }""",
        [([ramp(4, 6), i64(given)], [ramp(*meant)])
         for given, meant in [([0, -1, 2], [4, 3, 2]), ([-1, 0, 1], [4, 6, 1]), ([2, 2, 6], [2, 2, 6])]]),
    "softmax_before_opset_13_spans_the_tail": (11, "(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax (x) }",
        by_formula(lambda x: [softmax(x, (1, 2))], [noise(2, 3, 4)])),
    "either_of_two_symbolic_extents_may_be_one": (17, """
        (float[N,3] a, float[M,3] b) => (float[K,3] y) { y = Sub (a, b) }""",
        by_formula(lambda a, b: [a - b], *([ramp(n, 3), noise(m, 3)] for n, m in [(4, 4), (4, 1), (1, 4), (1, 1)]))),
    "the_computed_shape_beats_the_declared_one": (13, "(float[N,3] x) => (float[1,4] y) { y = Concat <axis=1> (x, x) }",
        by_formula(lambda x: [np.hstack([x, x])], [ramp(1, 3)], [ramp(5, 3)])),
    "an_output_may_be_an_input_or_a_constant": (13, """
        (float[N] x) => (float[N] x, float[2] w, float[N] y) <float[2] w = {1,2}> { y = Identity (x) }""",
        by_formula(lambda x: [x, f32([1, 2]), x], [ramp(3)], [ramp(0)])),
    "an_empty_vector_joins_any_rank": (13, """
        (float[N,2] x, float[0] nothing) => (float[N,4] y) { y = Concat <axis=1> (nothing, x, x) }""",
        by_formula(lambda x, _: [np.hstack([x, x])], [ramp(3, 2), ramp(0)])),
    "a_size_through_floats_rounds_at_every_step": (17, """
        (float[N] x) => (int64[1] y) <float target = {800}> {
            shape = Shape (x)
            extent = Cast <to=1> (shape)
            inverse = Reciprocal (extent)
            scale = Mul (inverse, target)
            scaled = Mul (extent, scale)
            y = Cast <to=7> (scaled) }""",
        [([ramp(n)], [i64([f32(n) * (f32(1) / f32(n) * f32(800))])]) for n in range(470, 500)]),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_an_edge_case(device, name):
    opset, graph, runs = CASES[name]
    model = model_from_text(f"g {graph}", opset)
    session = open_session(model, device)
    for inputs, outputs in runs:
        feed = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
        assert_close(session.run(None, feed), outputs)

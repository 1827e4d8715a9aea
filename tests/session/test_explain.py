"""`steppe.explain`, which needs no GPU."""

import pytest

import steppe
from steppe import errors
from support import model_from_text, open_session, raises, random_array, run_program

WEIGHT = random_array((32, 32, 3, 3))
TWO_CONVS = model_from_text(
    """g (float[N,32,H,W] x) => (float[N,32,?,?] y) {
        [first] a = Conv(x, w)
        [clip] b = Relu(a)
        [second] y = Conv(b, w)
    }""",
    initializers={"w": WEIGHT},
).SerializeToString()


def names(kernel):
    return [node["name"] for node in kernel["nodes"]]


@pytest.mark.parametrize("target", ["cpu", "sm_75", "sm_90"])
def test_every_node_is_covered_by_a_kernel(target):
    plan = steppe.explain(TWO_CONVS, target=target)
    assert plan["target"] == target
    convs = [kernel for kernel in plan["kernels"] if kernel["kind"] == "conv"]
    assert ["first" in names(convs[0]), "second" in names(convs[1]), len(convs)] == [True, True, 2]
    assert {name for kernel in plan["kernels"] for name in names(kernel)} == {"first", "clip", "second"}
    assert plan["readbacks"] == plan["guards"] == []
    assert plan["weight_bytes"] >= WEIGHT.nbytes


def test_the_arena_is_stated_at_the_shapes_given():
    def arena(*shape):
        return steppe.explain(TWO_CONVS, target="cpu", shapes={"x": shape})["arena_bytes"]

    session = open_session(TWO_CONVS)
    session.run(None, {"x": random_array((2, 32, 50, 50))})
    assert 2 * 32 * 48 * 48 * 4 <= arena(2, 32, 50, 50) <= session.stats()["arena_bytes"]
    assert arena(8, 32, 50, 50) > 3 * arena(2, 32, 50, 50)
    too_small = steppe.explain(TWO_CONVS, target="cpu", shapes={"x": (1, 32, 3, 3)})
    assert too_small["arena_bytes"] is None
    assert too_small["arena_problem"].startswith('Conv "second"')


def test_tensors_beyond_32_bit_indices_are_planned():
    plan = steppe.explain(TWO_CONVS, target="sm_90", precision="fp32", shapes={"x": (128, 32, 1002, 1002)})
    assert plan["arena_bytes"] >= 128 * 32 * 1000 * 1000 * 4


def test_a_check_on_counts_leaves_the_arena_open():
    model = model_from_text(
        """g (float[N] x, float[N] z) => (int64[?,?] y) {
            i = NonZero(x)
            j = NonZero(z)
            [join] y = Concat<axis = 0>(i, j)
        }"""
    )
    plan = steppe.explain(model.SerializeToString(), target="sm_90", shapes={"x": [8], "z": [8]})
    assert [readback["node"]["name"] for readback in plan["readbacks"]] == ["join"]
    assert (plan["arena_bytes"], plan["arena_problem"]) == (None, "it depends on data")


def test_a_readback_is_listed_with_its_node():
    model = model_from_text(
        """g (float[N] x) => (float[?] y) <float zero = {0}, float one = {1}> {
            limit = ReduceMax<keepdims = 0>(x)
            [count] y = Range(zero, limit, one)
        }"""
    )
    plan = steppe.explain(model.SerializeToString(), target="cpu")
    assert [readback["node"] for readback in plan["readbacks"]] == [{"name": "count", "op_type": "Range"}]
    assert (plan["arena_bytes"], plan["arena_problem"]) == (None, "it depends on data")


def test_a_guard_on_a_shape_is_followed():
    model = model_from_text("g (float[N,M] x) => (float[] y) { [drop] flat = Squeeze(x) [last] y = Exp(flat) }")
    plan = steppe.explain(model.SerializeToString(), target="cpu", shapes={"x": (1, 5)})
    assert {guard["node"]["name"] for guard in plan["guards"]} == {"drop"}
    assert "last" in names(plan["kernels"][-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "hopper"}, "hopper"),
        ({"shapes": {"image": (1,)}}, 'the model has no input "image"; it has "x"'),
        ({"shapes": {"x": (1, 3, 8, 8)}}, "has extent 3 on axis 1, but must have 32"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with raises(errors.InvalidArgument, message):
        steppe.explain(TWO_CONVS, **options)


def test_an_open_rank_needs_a_shape():
    model = model_from_text("g (float[] x) => (float[] y) { y = Exp(x) }").SerializeToString()
    with raises(errors.InvalidArgument, 'depends on the rank of input "x"'):
        steppe.explain(model, target="cpu")
    assert len(steppe.explain(model, target="cpu", shapes={"x": (2, 3)})["kernels"]) == 1


@pytest.mark.parametrize(
    ("node", "precision", "is_marked"),
    [
        ("y = Conv(x, w)", "tf32", False),
        ("y = Conv(x, w)", "fp32", True),
        ("y = Conv<group=32>(x, filters)", "tf32", True),
        ("wide = Cast<to=11>(x) y = MatMul(wide, wide)", "tf32", True),
        ("squares = Mul(x, x) y = ReduceSum(squares)", "fp32", False),
    ],
)
def test_a_product_that_misses_the_tensor_cores_is_marked(node, precision, is_marked, tmp_path):
    model = model_from_text(
        f"g (float[N,32,20,20] x) => (y) {{ {node} }}", initializers={"w": WEIGHT, "filters": WEIGHT[:, :1]}
    )
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    for target, expected in [("sm_89", is_marked), ("cpu", False)]:
        kernels = steppe.explain(path, target=target, precision=precision)["kernels"]
        assert sum(kernel["misses_tensor_cores"] for kernel in kernels) == expected
        text = run_program("explain", path, "--target", target, "--precision", precision).stdout
        assert text.count("no tensor cores") == expected


@pytest.mark.parametrize(
    ("scaled", "text"),
    [
        ("scaled = Mul(length, half)", "mul(cast(N),0.5)"),
        ("long = Greater(length, most) scale = Where(long, half, most) scaled = Mul(length, scale)", ",0.5,224)"),
    ],
)
def test_an_extent_shows_the_floats_that_it_is_computed_from(scaled, text):
    model = model_from_text(
        f"""g (float[N] x) => (float[?] y) <float half = {{0.5}}, float most = {{224}}, int64[1] start = {{0}}> {{
            shape = Shape(x) length = Cast<to=1>(shape) {scaled}
            end = Cast<to=7>(scaled) part = Slice(x, start, end) y = Tanh(part)
        }}"""
    )
    (kernel,) = steppe.explain(model.SerializeToString(), target="cpu")["kernels"]
    assert text in kernel["output"]

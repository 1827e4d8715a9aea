"""How a graph is read: the order of its nodes, functions, scopes, and the errors for what cannot run."""

import numpy as np
import pytest
from onnx import helper

from operator_cases import f32, i64, model_of, noise, op, ramp
from steppe import errors
from support import assert_close, model_from_text, open_session, raises, run

X = {"x": noise(2, 3)}
WITH_FUNCTIONS = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>\n'


def graph(nodes, opset=21):
    return model_from_text(f"g (float[2,3] x) => (float[2,3] y) {{ {nodes} }}", opset)


def function(text, opset=21):
    return f'\n<domain: "local", opset_import: ["" : {opset}, "local" : 1]>\n{text}'


def test_nodes_may_come_in_any_order():
    model = graph("""
        y = If (yes) <then_branch = a () => (float[2,3] p) { p = Add (q, late)  q = Abs (x) },
                      else_branch = b () => (float[2,3] r) { r = Identity (x) }>
        late = Neg (early)
        yes = Constant <value = bool {1}> ()
        early = Exp (x)""")
    assert_close(run(model, X), [abs(X["x"]) - np.exp(X["x"])])


def test_a_node_that_no_output_needs_cannot_fail():
    assert_close(run(graph("unused = MatMul (x, x)  y = Neg (x)"), X), [-X["x"]])


def test_a_long_chain_does_not_exhaust_the_stack():
    nodes = [helper.make_node("Identity", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(50_000))]
    model = graph("v0 = Neg (x)  y = Identity (v50000)")
    model.graph.node.extend(nodes)
    assert_close(run(model, X), [-X["x"]])


def test_functions_take_attributes_defaults_and_their_own_opset():
    model = model_from_text(
        WITH_FUNCTIONS
        + """g (float[2,3] x) => (float[2,3] y, float[2,3] z, float[1,1] total) {
            y = local.Outer <slope = 0.5> (x)
            z = local.Outer (x)
            total = local.Total (x) }"""
        + function("Outer <slope: float = 2.0> (x, high) => (y) { t = local.Leak <a: float = @slope> (x)"
                   "  y = Clip (t, , high) }")
        + function("Leak <a> (x) => (y) { y = LeakyRelu <alpha: float = @a> (x) }")
        + function("Total (x) => (y) { y = ReduceSum <axes = [0, 1]> (x) }", opset=11)
    )  # fmt: skip
    x = X["x"]
    assert_close(run(model, X), [np.where(x < 0, x / 2, x), np.where(x < 0, x * 2, x), x.sum(keepdims=True)])


def test_weights_listed_as_inputs_need_not_be_fed():
    text = "g (float[3,2] w, float[2,3] x, float[2] bias) => (float[2,2] y) { y = Gemm (x, w, bias) }"
    model = model_from_text(text, 8, {"w": ramp(3, 2), "bias": f32([10, 20])})
    model.ir_version = 3
    assert_close(run(model, {"x": ramp(2, 3)}), [f32([[20, 33], [38, 60]])])


def test_every_unsupported_node_is_listed_at_once():
    model = model_from_text(
        WITH_FUNCTIONS
        + """g (float[2,3] x, bool c, string[1] s) => (float[2,3] y) {
            [first] a = Mystery (x)
            [second] b = com.example.Relu (a)
            [third] d = Cast <to = 8> (b)
            [fourth] e = Swish (x)
            f = local.F (x)
            y = If (c) <then_branch = t () => (float[2,3] p) { [nested] p = Mystery (x) },
                        else_branch = e () => (float[2,3] q) { q = Relu (x) }> }"""
        + function("F (x) => (y) { [inlined] y = Enigma (x) }")
    )
    with pytest.raises(errors.NotImplemented) as caught:
        open_session(model)
    assert str(caught.value).splitlines()[:-1] == [
        "Steppe cannot run 6 nodes of this model (opset 21):",
        '  Mystery "first": the operator is not supported',
        '  Relu "second": operators of the domain "com.example" are not supported',
        '  Cast "third": the element type string is not supported',
        '  Swish "fourth": the operator is supported from opset 24, but the model imports opset 21',
        '  Enigma "inlined": the operator is not supported',
        '  Mystery "nested": the operator is not supported',
        '  input "s": it is a tensor of string, but must be a tensor of numbers or bools',
    ]


def test_an_error_names_the_node_the_opset_and_the_inputs():
    text = "g (float[batch,224,224,3] image) => (float[?,?,?,?] y) { [stem] y = Conv (image, w) }"
    with pytest.raises(errors.InvalidGraph) as caught:
        open_session(model_from_text(text, 22, {"w": noise(8, 3, 7, 3)}))
    assert str(caught.value) == (
        'Conv "stem" (opset 22): the input has 224 channels, but the weight needs 3 (group=1). '
        "Channels belong on axis 1.\n  inputs: image float32[batch,224,224,3], w float32[8,3,7,3]"
    )


def test_names_in_errors_stay_text():
    model = graph("y = Add (x, missing)")
    model.graph.node[0].name = "\x1b[2J{}"
    with raises(errors.InvalidGraph, r'Add "\x1b[2J{}" (opset 21): the value "missing" is needed'):
        open_session(model)


@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [
        (graph("y = Relu <slope = 2.0> (x)"), errors.NotImplemented, 'the attribute "slope" is not supported'),
        (graph('y = Gelu <approximate = "x"> (x)'), errors.NotImplemented, 'is "x", but must be one of "none", "tanh"'),
        (graph("y = Relu (x)", 999), errors.NotImplemented, "the model uses opset 999"),
        (graph("y = Softmax <axis = 1.0> (x)"), errors.InvalidGraph, '"axis" is of the wrong kind'),
        (graph("y = Concat (x, x)"), errors.InvalidGraph, 'the attribute "axis" is missing'),
        (graph("y = Add (x)"), errors.InvalidGraph, "input 1 is missing"),
        (graph("y = Relu (x, x)"), errors.InvalidGraph, "takes no input 1"),
        (graph("y, z = Relu (x)"), errors.InvalidGraph, 'it names an output 1 ("z")'),
        (graph("z = Relu (x)"), errors.InvalidGraph, 'the value "y" is needed'),
        (graph("y = Relu (x)  y = Neg (x)"), errors.InvalidGraph, 'both write "y"'),
        (graph("z = Relu (y)  y = Neg (z)"), errors.InvalidGraph, "the graph has a cycle"),
        (
            graph("y = Shape (x)"),
            errors.InvalidGraph,
            'the output "y" is declared as float32, but its nodes give int64',
        ),
        (
            model_from_text(
                WITH_FUNCTIONS
                + "g (float[2] x) => (float[2] y) { y = local.F (x) }"
                + function("F (x) => (y) { y = local.F (x) }")
            ),
            errors.InvalidGraph,
            "functions and subgraphs nest more than",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_graph_is_refused(model, kind, message):
    with raises(kind, message):
        open_session(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (op("Add", "x", i64(1)), "the operands are float32 and int64"),
        (op("Add", "x", noise(4)), "extents of 5 and 4 cannot be broadcast"),
        (op("Softmax", "x", axis=3), "axis 3 is out of range for a tensor of rank 3"),
        (op("Transpose", "x", perm=[0, 1, 1]), "axis 1 is named twice"),
        (op("Reshape", "x", i64([7, -1])), "the input has 30 elements, but the new shape holds 28"),
        (op("Reshape", "x", i64([-1, -1])), "2 entries of -1"),
        (op("Reshape", "x", f32([30])), "the shape must be of an integer type, not float32"),
        (op("Squeeze", "x", i64([1])), "axis 1 has extent 3"),
        (op("Slice", "x", i64([0]), i64([1]), i64([0]), i64([0])), "the step on axis 0 is 0"),
        (op("Split", "x", i64([1, 2]), outputs=2), "the parts add up to 3, but the axis has extent 2"),
        (op("Pad", "x", i64([1, 1])), "pads has 2 entries, but needs 6"),
        (op("Expand", "x", i64([-2, 1, 1])), "must not be negative, but one is -2"),
        (op("MatMul", "x", noise(4, 2)), "the first matrix has 5 columns, but the second has 4 rows"),
        (op("Gemm", "x", "x"), "input 0 has rank 3, but needs rank 2"),
        (op("Conv", "x", noise(2, 3, 6)), "has extent 5 here (5 with padding), but the window needs 6"),
        (op("Conv", "x", noise(2, 3, 2), noise(3)), "the bias has 3 elements, but needs 2"),
        (op("MaxPool", "x", kernel_shape=[2], strides=[0]), "strides has an entry of 0"),
        (op("Resize", "x", None, f32([1, 1, -2])), "the scale of axis 2 must be positive"),
        (op("Einsum", "x", equation="ij->i"), 'the term "ij" does not fit an input of rank 3'),
        (op("Range", i64(0), i64(5), i64(0)), "delta is 0"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_an_impossible_node_fails_the_load(call, message):
    with raises(errors.InvalidGraph, message):
        open_session(model_of([call], {"x": noise(2, 3, 5)}, 21)[0])


@pytest.mark.parametrize(
    ("node", "bad", "message"),
    [
        ("AveragePool <kernel_shape=[4]> (x)", 3, "spatial axis 0 has extent 3 here (3 with padding)"),
        ("Reshape (x, halves)", 5, "the input has 5 elements, but the new shape holds 4"),
        ("Add (x, row)", 2, "extents of 2 and 4 cannot be broadcast"),
        ("Gather <axis=2> (x, last)", 3, "index 3 is out of range for an axis of extent 3"),
        ("Gather <axis=2> (x, pair)", 2, "out of range"),
    ],
)
def test_a_shape_that_a_node_cannot_take_fails_that_run_only(device, node, bad, message):
    constants = {"halves": i64([1, 2, -1]), "row": ramp(4), "last": i64([3]), "pair": i64([0, 3])}
    text = f"g (float[1,1,W] x) => (float[?,?,?] y) {{ [culprit] y = {node} }}"
    session = open_session(model_from_text(text, initializers=constants), device)
    before = session.run(None, {"x": ramp(1, 1, 4)})
    with raises(errors.SteppeError, message) as caught:
        session.run(None, {"x": ramp(1, 1, bad)})
    assert '"culprit"' in str(caught.value)
    assert_close(session.run(None, {"x": ramp(1, 1, 4)}), before)

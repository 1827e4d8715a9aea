"""RNN, GRU, LSTM and Scan with symbolic lengths, and the attributes that ONNX's node cases leave out."""

import numpy as np
import onnx.parser
import pytest

import steppe
from operator_cases import Table, i32, model_of, noise, op
from steppe import errors
from support import assert_close, check, onnxruntime_outputs, open_session, raises, run

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH = 6
SIZES = [{"T": 11, "N": 3}, {"T": 1, "N": 1}, {"T": 2, "N": 4}]
INPUTS = {"x": "T N 5", "lengths": (np.int32, "N"), "one": "1 N 6", "two": "2 N 6"}
LENGTHS = op("Min", "lengths", op("Cast", op("Shape", "x", end=1), to=6))


def layer(name, direction="forward", lengths=None, x="x", state=None, **attributes):
    count, gates = 1 + (direction == "bidirectional"), GATES[name] * WIDTH
    state = state or ["one", "two"][count - 1]
    weights = [noise(count, gates, 5) / 2, noise(count, gates, WIDTH) / 3, noise(count, 2 * gates)]
    more = [op("Neg", state), noise(count, 3 * WIDTH) / 2] if name == "LSTM" else []
    outputs = 3 if more else 2
    return op(
        name, x, *weights, lengths, state, *more, outputs=outputs, hidden_size=WIDTH, direction=direction, **attributes
    )


BODY = onnx.parser.parse_graph("""
    body (float[N] total, float[N] a, float[N] b) => (float[N] next, float[N] product, float[N] before) {
        product = Mul (a, b)
        next = Add (total, product)
        before = Identity (total) }""")

TABLES = {
    "layers": Table(
        INPUTS,
        [
            *(layer(name, way) for name in GATES for way in ("forward", "reverse")),
            *(layer(name, "bidirectional", LENGTHS, clip=1.5) for name in GATES),
            layer("GRU", "bidirectional", linear_before_reset=1),
            layer("LSTM", input_forget=1),
            layer("RNN", "bidirectional", activations=["Relu", "Softsign"]),
            layer("GRU", activations=["HardSigmoid", "Elu"], activation_alpha=[0.3, 0.5], activation_beta=[0.4]),
            layer(
                "LSTM",
                activations=["Sigmoid", "ScaledTanh", "LeakyRelu"],
                activation_alpha=[0.9, 0.2],
                activation_beta=[1.1],
            ),
        ],
        SIZES,
        atol=1e-4,
    ),
    "scan": Table(
        {"start": "N", "a": "T N", "b": "N T"},
        [
            op(
                "Scan",
                *("start", "a", "b"),
                outputs=3,
                body=BODY,
                num_scan_inputs=2,
                scan_input_axes=[0, -1],
                scan_input_directions=[1, 0],
                scan_output_axes=[1, 0],
                scan_output_directions=[0, 1],
            )
        ],
        SIZES,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_operators_match_the_reference(device, name):
    TABLES[name].check(device, emulated_cases=1)


def usual_layer(name, width, direction):
    count, gates = 1 + (direction == "bidirectional"), GATES[name] * width
    weights = [noise(count, gates, 5) / 2, noise(count, gates, width) / width**0.5, noise(count, 2 * gates)]
    states = ["state", op("Neg", "state")] if name == "LSTM" else ["state"]
    attributes = {"hidden_size": width, "direction": direction, "linear_before_reset": 1 if name == "GRU" else None}
    call = op(name, "x", *weights, LENGTHS, *states, outputs=1 + len(states), **attributes)
    table = Table(INPUTS | {"state": f"{count} N {width}"}, [call], [{"T": 7, "N": 5}, {"T": 1, "N": 18}], atol=1e-4)
    return table, model_of([call], table.declared({}), 21)[0]


def kernel_kinds(model, target):
    return [kernel["kind"] for kernel in steppe.explain(model.SerializeToString(), target=target)["kernels"]]


# From one block with its whole weight in shared memory, to a cluster with uneven shares that streams some of it.
@pytest.mark.parametrize(
    ("name", "width", "direction"),
    [
        ("GRU", 6, "reverse"),
        ("LSTM", 70, "bidirectional"),
        *(
            pytest.param(*case, marks=pytest.mark.large)
            for case in [("GRU", 250, "bidirectional"), ("LSTM", 512, "forward")]
        ),
    ],
)
def test_a_usual_layer_is_one_kernel(device, name, width, direction):
    table, model = usual_layer(name, width, direction)
    table.check(device)
    assert kernel_kinds(model, "cpu" if device == "cpu" else "sm_90").count("recurrence") == 1


def check_wide_layer(device, layer, precision, steps, batches):
    table, model = usual_layer(*layer)
    feeds = [table.feed({"T": steps, "N": batch}) for batch in batches]
    session = check(model, feeds, device, precision, atol=1e-4 if precision == "fp32" else 1e-2)
    assert kernel_kinds(model, "sm_90").count("recurrence_step") == 1
    assert session.run(None, table.feed({"T": 0, "N": 2}))[0].size == 0


@pytest.mark.parametrize(
    ("layer", "precision"), [(("GRU", 515, "bidirectional"), "tf32"), (("LSTM", 513, "reverse"), "fp32")]
)
def test_a_wide_layer_is_one_kernel_a_step(device, layer, precision):
    check_wide_layer(device, layer, precision, 2, [3])


# The batches take one, two and four tiles of the step's kernel, and then a matrix kernel.
@pytest.mark.large
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("layer", [("GRU", 1024, "forward"), ("LSTM", 1100, "bidirectional")])
def test_a_wide_layer_takes_any_batch(gpu, layer, precision):
    check_wide_layer(gpu, layer, precision, 20, [1, 16, 17, 50, 65])


@pytest.mark.parametrize("name", GATES)
def test_the_batch_may_come_first(name):
    feed = {"x": noise(9, 3, 5), "two": noise(2, 3, WIDTH)}
    y, *states = onnxruntime_outputs(model_of([layer(name, "bidirectional")], feed, 21)[0], feed)
    feed = {key: value.swapaxes(0, 1) for key, value in feed.items()}
    got = run(model_of([layer(name, "bidirectional", layout=1)], feed, 21)[0], feed)
    assert_close(got, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)], atol=1e-4)


def test_no_steps_keep_the_state_and_too_long_a_length_is_an_error():
    table = Table(INPUTS, [])
    session = open_session(model_of([layer("GRU")], table.declared({}), 21)[0])
    feed = table.feed({"T": 0, "N": 2})
    assert_close(session.run(None, feed), [np.zeros((0, 1, 2, WIDTH), np.float32), feed["one"]])
    session = open_session(model_of([layer("GRU", lengths="lengths")], table.declared({}), 21)[0])
    with raises(errors.SteppeError, 'GRU "'):
        session.run(None, table.feed({"T": 3, "N": 2}) | {"lengths": i32([3, 4])})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (layer("RNN", activations=["Cube"]), 'the activation "cube" is not supported'),
        (layer("GRU", state="two"), "input 5 has extent 2 on axis 0, but needs 1"),
        (op("Scan", "x", body=BODY, num_scan_inputs=2), "num_scan_inputs is 2"),
    ],
    ids=["activation", "state", "scan"],
)
def test_an_impossible_node_fails_the_load(call, message):
    with raises(errors.SteppeError, message):
        open_session(model_of([call], Table(INPUTS, []).declared({}), 21)[0])

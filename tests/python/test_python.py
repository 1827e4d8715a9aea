"""The Python package: ONNX Runtime's names, arrays in and out, and bindings."""

import gc
import threading
import time

import numpy as np
import pytest

import steppe
from steppe import OrtValue, errors
from support import assert_close, gpu_problem, model_from_text, open_session, raises, random_array

NEGATE = model_from_text("g (float[N,?,3] x) => (float[N,?,3] y) { y = Neg(x) }")
STEP = model_from_text(
    "g (float[N,N] state) => (float[N,N] next, float[N,N] neg) { next = Transpose(state) neg = Neg(state) }"
)
X = random_array((2, 4, 3))
STATE = random_array((40, 40))


def test_a_model_loads_from_a_path_or_from_bytes(tmp_path):
    content = NEGATE.SerializeToString()
    path = tmp_path / "mödel.onnx"
    path.write_bytes(content)
    for source in (path, str(path), content, bytearray(content)):
        assert_close(open_session(source).run(None, {"x": X}), [-X])


def test_declarations_read_as_in_onnx_runtime():
    import onnxruntime

    model = model_from_text("g (double[N,?,3] x, int64 n) => (double[N,?,3] y, int64 m) { y = Neg(x) m = Neg(n) }")
    model.producer_name = "tests"
    model.metadata_props.add(key="character", value="一\n二")
    ours = open_session(model)
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for getter in ("get_inputs", "get_outputs"):
        got, expected = ([(arg.name, arg.type, arg.shape) for arg in getattr(one, getter)()] for one in (ours, theirs))
        assert got == expected
    for field in ("producer_name", "graph_name", "custom_metadata_map"):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == theirs.get_providers()


def test_the_available_providers_follow_the_machine():
    gpus = [] if gpu_problem() else ["CUDAExecutionProvider"]
    assert steppe.get_available_providers() == [*gpus, "CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, 'the precision is "fp8", but must be tf32, fp32, fp16, bf16 or auto'),
        ({"providers": ["ROCMExecutionProvider"]}, "Steppe has no provider 'ROCMExecutionProvider'"),
        ({"providers": [("CUDAExecutionProvider", {"precison": "fp16"})]}, "has no option 'precison'"),
        ({"providers": [("CUDAExecutionProvider", {"device_id": -1})]}, "device_id is -1"),
        ({"providers": [("CPUExecutionProvider", {"precision": "fp16"})], "precision": "fp32"}, "ask for 'fp16'"),
        ({"providers": ["CPUExecutionProvider"], "provider_options": [{}, {}]}, "has 2 entries"),
        ({"sess_options": steppe.SessionOptions(intra_op_num_threads=-2)}, "intra_op_num_threads is -2"),
        ({"sess_options": ["CPUExecutionProvider"]}, "must be a SessionOptions"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with raises(errors.InvalidArgument, message):
        steppe.InferenceSession(NEGATE.SerializeToString(), **options)


def test_a_provider_that_steppe_lacks_is_skipped_with_a_warning():
    providers = ["TensorrtExecutionProvider", "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="no provider 'TensorrtExecutionProvider'"):
        assert steppe.InferenceSession(NEGATE.SerializeToString(), providers=providers).device == "cpu"


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "value",
    [
        X[:, ::-2],
        X[:, 1:2][1:],
        np.asfortranarray(X),
        np.broadcast_to(X[0, 0], (5, 2, 3)),
        X.astype(">f4"),
        misaligned(X),
        X[:0],
        X.tolist(),
        np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape),
        np.asfortranarray(X.astype(">f4"))[::-1],
        list(X),
    ],
    ids=[
        "strided",
        "offset",
        "fortran",
        "broadcast",
        "big-endian",
        "misaligned",
        "empty",
        "list",
        "read-only",
        "mixed",
        "rows",
    ],
)
def test_any_array_layout_serves(device, value):
    assert_close(open_session(NEGATE, device).run(None, {"x": value}), [-np.array(value, np.float32)])


@pytest.mark.parametrize("name", ["bool", "int8", "uint16", "int32", "uint64", "float16", "float", "double"])
def test_scalars_of_every_width_cross(device, name):
    value = np.ones((), {"float": "float32"}.get(name, name))
    session = open_session(model_from_text(f"g ({name} x) => ({name} y) {{ y = Identity(x) }}"), device)
    assert_close(session.run(None, {"x": value}), [value])
    assert_close(session.run(None, {"x": value.item()}), [value])
    assert_close(session.run(None, {"x": value[()]}), [value])
    assert_close(session.run(None, {"x": value.astype(value.dtype.newbyteorder(">"))}), [value])


def test_any_nonzero_byte_is_true(device):
    model = model_from_text("g (bool[N] x) => (bool[N] y, int32[N] z) { y = Not(x) z = Cast <to=6> (x) }")
    mask = np.array([0, 1, 2, 255], np.uint8).view(bool)  # Pillow's 1-bit images convert to such arrays.
    assert_close(open_session(model, device).run(None, {"x": mask}), [np.arange(4) == 0, np.int32([0, 1, 1, 1])])


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"x": np.array([[["a"] * 3]])}, 'input "x" is an array of type str32, but must be float32'),
        (None, {"x": X.astype(np.float64)}, "NumPy makes float64 by default"),
        (None, {"x": None}, 'input "x" is a NoneType'),
        (None, {"x": [[1], [2, 3]]}, "is no rectangular array"),
        (None, {0: X}, "a name must be a str"),
        (None, [X], "input_feed has type list"),
        ("y", {"x": X}, "must be a list of names"),
    ],
)
def test_a_value_that_is_no_tensor_is_named(names, feed, message):
    with raises(errors.InvalidArgument, message):
        open_session(NEGATE).run(names, feed)


def test_outputs_are_writable_and_outlive_their_session(device):
    session = open_session(NEGATE, device)
    (y,) = session.run(None, {"x": X})
    del session
    gc.collect()
    y += 1
    assert_close([y], [1 - X])


def test_a_run_releases_the_gil():
    session = steppe.InferenceSession(
        model_from_text("g (float[N,N] x) => (float[N,N] y) { y = MatMul(x, x) }").SerializeToString(),
        steppe.SessionOptions(intra_op_num_threads=1),
        ["CPUExecutionProvider"],
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.ones((1500, 1500), np.float32))
    binding.bind_output("y")
    feed = {"x": np.ones((1500, 1500), np.float32)}
    for call in (lambda: session.run(None, feed), lambda: session.run_with_iobinding(binding)):
        worker = threading.Thread(target=call)
        worker.start()
        # With the GIL held, this thread would wake once or twice in the whole product.
        wakes = 0
        while worker.is_alive():
            time.sleep(0.0002)
            wakes += 1
        assert wakes > 5


def test_a_binding_serves_many_runs(device):
    session = open_session(NEGATE, device)
    binding = session.io_binding()
    value = OrtValue.ortvalue_from_numpy(X.copy(), device, 0)
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", device)
    kept = []
    for scale in range(1, 6):
        value.update_inplace(scale * X)
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [-scale * X])
        kept += binding.get_outputs()
    assert (kept[0].device_name(), kept[0].shape(), kept[0].data_type()) == (device, [2, 4, 3], "tensor(float)")
    assert_close([output.numpy() for output in kept], [-scale * X for scale in range(1, 6)])


def test_a_binding_takes_addresses(device):
    session = open_session(NEGATE, device)
    source = OrtValue.ortvalue_from_numpy(X, device)
    target = OrtValue.ortvalue_from_numpy(np.zeros_like(X), device)
    binding = session.io_binding()
    # One row in, neither address is a multiple of 16.
    binding.bind_input("x", device, 0, np.float32, (1, 7, 3), source.data_ptr() + 12)
    binding.bind_output("y", device, 0, np.float32, (1, 7, 3), target.data_ptr() + 12)
    session.run_with_iobinding(binding)
    assert_close([target.numpy().ravel()], [np.concatenate([np.zeros(3, np.float32), -X.ravel()[3:]])])
    with raises(errors.InvalidArgument, "buffer_ptr is 0"):
        binding.bind_input("x", device, 0, np.float32, (1, 1, 3), 0)


def test_an_output_may_overwrite_an_input(device):
    session = open_session(STEP, device)
    state = OrtValue.ortvalue_from_numpy(STATE.copy(), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("next", state)
    binding.bind_output("neg")
    for before in (STATE, STATE.T, STATE):
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [before.T, -before])
        assert_close([state.numpy()], [before.T])


def test_bound_memory_must_fit_and_be_apart(device):
    session = open_session(STEP, device)
    binding = session.io_binding()
    with raises(errors.InvalidArgument, "the binding has no outputs"):
        session.run_with_iobinding(binding)
    with raises(errors.InvalidArgument, 'the model has no output "nxt"; it has "next", "neg"'):
        binding.bind_output("nxt")

    binding.bind_cpu_input("state", STATE)
    binding.bind_ortvalue_output("next", OrtValue.ortvalue_from_shape_and_type((40, 39), np.float32, device))
    with pytest.raises(errors.InvalidArgument, match=r'"next".*float32\[40,39\]'):
        session.run_with_iobinding(binding)

    room = OrtValue.ortvalue_from_shape_and_type((40, 40), np.float32, device)
    binding.bind_ortvalue_output("next", room)
    binding.bind_ortvalue_output("neg", room)
    with raises(errors.InvalidArgument, 'outputs "next" and "neg" are bound to memory that overlaps'):
        session.run_with_iobinding(binding)

    binding.bind_output("neg", device)
    session.run_with_iobinding(binding)
    assert_close([room.numpy()], [STATE.T])


def test_a_session_on_the_cpu_refuses_gpu_memory():
    session = open_session(NEGATE)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cuda")
    with raises(errors.InvalidArgument, 'output "y" is on cuda:0, but the session runs on cpu'):
        session.run_with_iobinding(binding)


def test_an_update_must_keep_the_type_and_shape(device):
    with raises(errors.InvalidArgument, "cannot copy float32[4,3] into float32[2,4,3]"):
        OrtValue.ortvalue_from_numpy(X.copy(), device).update_inplace(X[0])

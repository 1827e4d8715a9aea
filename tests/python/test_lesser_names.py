"""The rarer parts of ONNX Runtime's Python interface. Where it can, a test runs on ONNX Runtime too."""

import importlib

import numpy as np
import pytest
from onnx import TensorProto, helper

import steppe
from steppe import errors
from support import PROVIDERS, assert_close, model_from_text, open_session, raises, random_array

CPU = [PROVIDERS["cpu"]]
X, W, OTHER = (random_array((2, 3), seed=seed) for seed in range(3))
ADD = model_from_text("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }", initializers={"w": W})


@pytest.fixture(params=["steppe", "onnxruntime"])
def ort(request):
    return importlib.import_module(request.param)


def internals(ort):
    return steppe if ort is steppe else importlib.import_module("onnxruntime.capi._pybind_state")


def test_an_added_initializer_replaces_the_weight(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(OTHER)
    options.add_initializer("w", value)
    options.add_initializer("of_another_model", value)
    assert_close(ort.InferenceSession(ADD.SerializeToString(), options, CPU).run(None, {"x": X}), [X + OTHER])


def test_an_added_initializer_may_be_on_the_device_and_must_fit(device):
    def load(array):
        options = steppe.SessionOptions()
        options.add_initializer("w", steppe.OrtValue.ortvalue_from_numpy(array, device))
        return steppe.InferenceSession(ADD.SerializeToString(), options, [PROVIDERS[device]])

    assert_close(load(OTHER).run(None, {"x": X}), [X + OTHER])
    with raises(errors.InvalidArgument, 'initializer "w" is float32[3], but must be float32[2,3]'):
        load(OTHER[0])
    with raises(errors.InvalidArgument, "is float64[2,3], but must be float32[2,3]"):
        load(OTHER.astype(np.float64))


def test_small_things_that_onnx_runtime_accepts(ort):
    model = model_from_text("g (float[2,3] x, float[2,3] w) => (float[2,3] y) { y = Add(x, w) }", initializers={"w": W})
    model.graph.doc_string = "Adds."
    model.graph.node[0].attribute.append(helper.make_attribute("__note", "of some tool"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = -1
    keyed = {options: "options", ort.RunOptions(): "run"}
    options.logid = "changed"
    session = ort.InferenceSession(model.SerializeToString(), options, CPU)
    assert_close(session.run(None, {"x": X, "w": None}), [X + W])
    assert (session.get_modelmeta().graph_description, session._model_path) == ("Adds.", None)
    assert keyed[options] == "options"
    assert {one.name for one in {*session.get_inputs(), *session.get_outputs()}} == {"x", "y"}


def test_devices_and_memory_read_back(ort):
    device = ort.OrtDevice.make("cuda", 1, vendor_id=ort.OrtDeviceVendorId.NVIDIA)
    assert (device.device_type(), device.device_id(), device.device_vendor_id()) == (1, 1, 4318)
    assert ort.OrtDevice.make("cpu", 0).device_type() == 0
    info = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    assert (info.name, info.device_id, info.mem_type) == ("Cpu", 0, ort.OrtMemType.DEFAULT)
    assert_close([ort.OrtValue.ortvalue_from_numpy(X, "cpu", 0, vendor_id=-1).numpy()], [X])


def test_bits_are_taken_as_an_onnx_type(ort):
    model = model_from_text("g (bfloat16[2] x) => (float[2] y) { y = Cast <to = 1> (x) }")
    bits = np.array([0x3F80, 0xC040], np.uint16)
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)
    (y,) = ort.InferenceSession(model.SerializeToString(), providers=CPU).run_with_ort_values(["y"], {"x": value})
    assert (value.data_type(), y.numpy().tolist()) == ("tensor(bfloat16)", [1, -3])


def test_vectors_and_the_lower_binding_run(ort):
    inner = internals(ort)
    session = ort.InferenceSession(ADD.SerializeToString(), providers=CPU)
    cpu = inner.OrtDevice(inner.OrtDevice.cpu(), inner.OrtDevice.default_memory(), 0)
    feeds, fetches = inner.OrtValueVector(), inner.OrtValueVector()
    value = ort.OrtValue.ortvalue_from_numpy(X)
    feeds.push_back(value._ortvalue)
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [cpu])
    assert_close([one.numpy() for one in fetches], [X + W])
    assert fetches.element_type_at(0) == TensorProto.FLOAT

    binding, y = ort.SessionIOBinding(session._sess), np.zeros_like(X)
    binding.bind_input("x", cpu, np.float32, X.shape, X.ctypes.data)
    binding.bind_output("y", cpu, np.float32, y.shape, y.ctypes.data)
    session._sess.run_with_iobinding(binding, None)
    assert_close([y], [X + W])


def test_a_vector_of_outputs_is_made_on_its_device_and_then_refilled(device):
    session, fetches = open_session(ADD, device), steppe.OrtValueVector()
    addresses = set()
    for x in (X, OTHER):
        feeds = [steppe.OrtValue.ortvalue_from_numpy(x)]
        session.run_with_ortvaluevector(None, ["x"], feeds, ["y"], fetches, [steppe.OrtDevice.make(device, 0)])
        assert_close([one.numpy() for one in fetches], [x + W])
        addresses.add((fetches[0].device_name(), fetches[0].data_ptr()))
    assert [name for name, _ in addresses] == [device]
    (shared,) = fetches.to_dlpacks(steppe.OrtValue.from_dlpack)
    assert shared.data_ptr() == fetches[0].data_ptr()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: steppe.OrtDevice.make("gpu", 0, vendor_id=0x1002), "vendor_id is 4098"),
        (lambda: steppe.OrtDevice(3, 0, 0), "the device has type 3"),
        (lambda: steppe.OrtValue.ortvalue_from_numpy_with_onnx_type(X, TensorProto.BFLOAT16), "as wide as bfloat16"),
        (lambda: steppe.SessionOptions().add_initializer("w", W), "has type ndarray, but must be a steppe.OrtValue"),
        (lambda: open_session(ADD).run_with_ortvaluevector(None, ["x"], [], ["y"], [], []), "feeds has 0 entries"),
        (lambda: open_session(ADD).run(None, {"x": None}), 'input "x"'),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with raises(errors.InvalidArgument, message):
        call()

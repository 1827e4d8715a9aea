"""Tensors cross through DLPack with no copy. test_streams.py has PyTorch and CuPy, which need a real GPU."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

from steppe import OrtValue, errors
from support import assert_close, model_from_text, open_session, raises, random_array

NEGATE = model_from_text("g (float[N,?,3] x) => (float[N,?,3] y) { y = Neg(x) }")
X = random_array((2, 4, 3))

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Header(ctypes.Structure):
    """How a DLTensor starts."""

    _fields_ = (("data", ctypes.c_size_t), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class Foreign:
    """The tensor of a library that has only DLPack, as it was before version 1.0: `view` of `array`, on a device."""

    def __init__(self, array, device="cpu", view=lambda array: array, device_type=None):
        self.memory = OrtValue.ortvalue_from_numpy(array, device)
        self.view = view(array)
        self.shift = self.memory.data_ptr() - array.ctypes.data
        self.device_type = device_type or self.memory.__dlpack_device__()[0]
        self.streams = []

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self.view.__dlpack__()
        header = Header.from_address(capsule_pointer(capsule, b"dltensor"))
        header.data += self.shift
        header.device_type = self.device_type
        return capsule


class LikeTensorFlow(Foreign):
    def __dlpack__(self, *, stream=None, max_version=None):
        if stream is not None:
            raise RuntimeError("it takes no stream")
        return super().__dlpack__()


VIEWS = {
    "dense": lambda x: x,
    "offset": lambda x: x[1:, 1:2],
    "strided": lambda x: x[:, ::2],
    "backwards": lambda x: x[::-1, ::-3],
    "transposed": lambda x: x.transpose(1, 0, 2),
    "repeated": lambda x: np.lib.stride_tricks.as_strided(x, (5, 2, 3), (0, 0, 4)),
    "empty": lambda x: x[:0, ::2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_tensor_of_any_layout_feeds_a_run(device, view):
    assert_close(open_session(NEGATE, device).run(None, {"x": Foreign(X, device, view)}), [-view(X)])


@pytest.mark.parametrize(
    "name", "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()
)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_type_crosses_both_ways_in_place(name, shape):
    array = random_array(shape, name)
    back = np.from_dlpack(OrtValue.from_dlpack(array))
    assert_close([back], [array])
    assert array.size == 0 or back.ctypes.data == array.ctypes.data


def test_bfloat16_crosses(device):
    value = OrtValue.ortvalue_from_shape_and_type((2, 3), 16, device)
    again = OrtValue.from_dlpack(value.__dlpack__())
    assert (again.data_type(), again.data_ptr(), again.device_name()) == ("tensor(bfloat16)", value.data_ptr(), device)


def test_outputs_stay_on_the_device_and_outlive_their_session(device):
    session = open_session(NEGATE, device)
    (once,) = session.run_on_device(None, {"x": X})
    (twice,) = session.run_on_device(["y"], {"x": once})
    assert (twice.device_name(), twice.__dlpack_device__()) == (device, (2 if device == "cuda" else 1, 0))
    address, capsule = twice.data_ptr(), twice.__dlpack__(max_version=(1, 0), stream=7 if device == "cuda" else None)
    del twice
    session.run_on_device(None, {"x": 5 * X})
    del session
    gc.collect()
    taken = OrtValue.from_dlpack(capsule)
    assert taken.data_ptr() == address
    assert_close([np.asarray(taken), once.numpy()], [X, -X])


def test_a_copy_is_made_when_asked_for(device):
    value = OrtValue.ortvalue_from_numpy(X.copy(), device)
    for options in ({"copy": True}, {"copy": True, "dl_device": (1, 0)}):
        copy = OrtValue.from_dlpack(value.__dlpack__(**options))
        assert copy.data_ptr() != value.data_ptr()
        assert copy.device_name() == ("cpu" if "dl_device" in options else device)
        assert_close([copy.numpy()], [X])
    with raises(BufferError, "can be lent only there"):
        value.__dlpack__(dl_device=(2, 5))


def test_bound_tensors_are_shared_and_each_run_follows_their_stream(device):
    source, target = Foreign(X.copy(), device), Foreign(np.zeros_like(X), device)
    session = open_session(NEGATE, device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.from_dlpack(source))
    binding.bind_ortvalue_output("y", OrtValue.from_dlpack(target))
    for scale in (1, 2, 3):
        source.memory.update_inplace(OrtValue.ortvalue_from_numpy(scale * X, device))
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert_close([target.memory.numpy()], [-scale * X])
    assert source.streams == target.streams == ([1] * 4 if device == "cuda" else [None])


def test_a_library_that_takes_no_stream_feeds_runs_and_bindings(device):
    session, source = open_session(NEGATE, device), LikeTensorFlow(X, device)
    assert_close(session.run(None, {"x": source}), [-X])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.from_dlpack(source))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [-X])


def test_a_value_keeps_its_tensor_alive_and_no_longer():
    array = X.copy()
    alive = weakref.ref(array)
    lent = np.from_dlpack(OrtValue.from_dlpack(array))
    del array
    assert alive() is not None
    del lent
    assert alive() is None


def test_a_read_only_tensor_is_never_written():
    array = X.copy()
    array.flags.writeable = False
    value, session = OrtValue.from_dlpack(array), open_session(NEGATE)
    assert_close(session.run(None, {"x": value}), [-X])
    assert not value.numpy().flags.writeable and not np.from_dlpack(value).flags.writeable
    with raises(errors.InvalidArgument, "read-only"):
        value.update_inplace(X)
    with raises(errors.InvalidArgument, "read-only"):
        session.io_binding().bind_ortvalue_output("y", value)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (X[:, ::2], "has shape [2, 2, 3] and strides of [48, 24, 4] bytes, but must be contiguous"),
        (X.astype(np.complex64), "Steppe has no element type complex64"),
        (np.array(["a"]), "of type ndarray, cannot be read through DLPack"),
        (Foreign(X, device_type=10), "its DLPack device type is 10, but must be the CPU or CUDA"),
        (None, "it is no DLPack capsule"),
    ],
    ids=["strided", "complex", "text", "rocm", "none"],
)
def test_a_tensor_that_cannot_be_shared_is_named(value, message):
    with raises(errors.InvalidArgument, message):
        OrtValue.from_dlpack(value)


def test_a_capsule_serves_once():
    capsule = X.__dlpack__()
    assert OrtValue.from_dlpack(capsule).data_ptr() == X.ctypes.data
    with raises(errors.InvalidArgument, "one that has been used"):
        OrtValue.from_dlpack(capsule)


@pytest.mark.parametrize("device", ["cuda"])
def test_a_session_on_the_cpu_refuses_a_gpu_tensor(device):
    with raises(errors.InvalidArgument, 'input "x" is on cuda:0, but the session runs on cpu'):
        open_session(NEGATE).run(None, {"x": Foreign(X, device)})

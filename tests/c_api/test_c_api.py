"""The C interface, called as another language's foreign function interface would, and what the library exports."""

import ctypes
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import onnx
import pytest

import steppe
from conftest import ON_WINDOWS
from host_program import Driver
from support import ROOT, model_from_text, random_array

HEADER = (ROOT / "include/steppe/c_api.h").read_text()
FUNCTIONS = set(re.findall(r"\b(steppe_\w+)\(", HEADER))
CONSTANTS = {name: int(value) for name, value in re.findall(r"STEPPE_(\w+) = (-?\d+)", HEADER)}
# Windows finds the DLL that the package has loaded by its name.
LIBRARY = "steppe.dll" if ON_WINDOWS else re.search(r"/.*/libsteppe\.so", Path("/proc/self/maps").read_text())[0]
MODEL = model_from_text(
    "g (float[N,3] table, int64[] rows) => (float[] picked, float[N,3] negated) "
    "{ [pick] picked = Gather(table, rows)  negated = Neg(table) }"
).SerializeToString()
TABLE, ROWS = random_array((4, 3)), np.array([3, 0])


# These are written out, and not read from the header, since programs that are already built rely on them.
class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_int32),
        ("type", c_int32),
        ("device", c_int32),
    )


class Option(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("value", c_char_p))


OK, NO_SUCH_FILE, INVALID_MODEL, UNSUPPORTED, INVALID_ARGUMENT, RUN_FAILED, DEVICE_FAILED = range(7)
DEVICES = {"cpu": 0, "cuda": 1}

api = ctypes.CDLL(LIBRARY)
api.steppe_version.restype = api.steppe_last_error.restype = c_char_p
for getter in (api.steppe_session_input, api.steppe_session_output, api.steppe_outputs_get):
    getter.argtypes, getter.restype = (c_void_p, c_size_t), POINTER(Tensor)


def counted(kind, items):
    return (kind * len(items))(*items), c_size_t(len(items))


def describe(name, array, **changes):
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = Tensor(name.encode(), array.ctypes.data, counted(c_int64, array.shape)[0], array.ndim, code)
    for field, value in changes.items():
        setattr(tensor, field, value)
    return tensor


def load(model=MODEL, **options):
    session = c_void_p(1)
    pairs = counted(Option, [Option(key.encode(), value.encode()) for key, value in options.items()])
    if isinstance(model, Path):
        return api.steppe_session_open(bytes(model), *pairs, byref(session)), session
    return api.steppe_session_from_bytes(model, c_size_t(len(model)), *pairs, byref(session)), session


def run(session, inputs=None, requests=()):
    inputs = [describe("table", TABLE), describe("rows", ROWS)] if inputs is None else inputs
    outputs = c_void_p(1)
    return api.steppe_session_run(
        session, *counted(Tensor, inputs), *counted(Tensor, requests), byref(outputs)
    ), outputs


def listed(getter, holder):
    found = []
    while pointer := getter(holder, len(found)):
        found.append(pointer.contents)
    return found


def fetch(tensor):
    array = np.empty(tensor.shape[: tensor.rank], onnx.helper.tensor_dtype_to_np_dtype(tensor.type))
    assert api.steppe_copy(byref(tensor), byref(describe("", array))) == OK
    return array


@pytest.fixture
def session():
    status, handle = load(device="cpu")
    assert status == OK, api.steppe_last_error()
    yield handle
    api.steppe_session_release(handle)


def test_a_session_describes_its_model(session):
    def declared(getter):
        return [(each.name, each.type, each.rank, each.shape[: max(each.rank, 0)]) for each in listed(getter, session)]

    assert api.steppe_version().decode() == steppe.__version__
    assert declared(api.steppe_session_input) == [(b"table", 1, 2, [-1, 3]), (b"rows", 7, -1, [])]
    assert declared(api.steppe_session_output) == [(b"picked", 1, -1, []), (b"negated", 1, 2, [-1, 3])]


def test_outputs_outlive_their_session(device, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    options = {"precision": "fp16", "threads": "1", "gpu_mem_limit": str(2**32), "keep_fp32": "pick"}
    _, session = load(tmp_path / "model.onnx", device=device, **options)
    assert api.steppe_session_device(session) == DEVICES[device]
    status, outputs = run(session)
    plans = c_int64()
    assert (status, api.steppe_session_stat(session, b"plans", byref(plans)), plans.value) == (OK, OK, 1)
    api.steppe_session_release(session)
    picked, negated = listed(api.steppe_outputs_get, outputs)
    assert (picked.name, picked.device, negated.name) == (b"picked", 0, b"negated")
    np.testing.assert_array_equal(fetch(picked), TABLE[ROWS])
    np.testing.assert_array_equal(fetch(negated), -TABLE)
    api.steppe_outputs_release(outputs)


def test_a_run_is_enqueued_and_its_error_comes_with_the_wait(device):
    _, session = load(device=device)
    stream = Driver().stream if device == "cuda" else None

    def enqueue(rows, requests=()):
        inputs, outputs = counted(Tensor, [describe("table", TABLE), describe("rows", rows)]), c_void_p(1)
        return api.steppe_session_enqueue(session, *inputs, *counted(Tensor, requests), stream, byref(outputs)), outputs

    filled, is_done = np.zeros((2, 3), np.float32), c_int32()
    (_, on_device), (status, failed) = enqueue(ROWS), enqueue(np.array([9]))
    _, in_host_memory = enqueue(ROWS, [describe("picked", filled)])
    assert status == (OK if device == "cuda" else RUN_FAILED)
    api.steppe_session_release(session)
    assert (api.steppe_outputs_query(on_device, byref(is_done)), is_done.value) == (OK, 1)
    assert [api.steppe_outputs_wait(outputs) for outputs in (on_device, in_host_memory)] == [OK, OK]
    assert not failed or api.steppe_outputs_wait(failed) == RUN_FAILED
    assert b'Gather "pick"' in api.steppe_last_error()
    picked, _ = listed(api.steppe_outputs_get, on_device)
    assert picked.device == DEVICES[device]
    np.testing.assert_array_equal([fetch(picked), filled], [TABLE[ROWS]] * 2)
    for outputs in (on_device, failed, in_host_memory):
        api.steppe_outputs_release(outputs)


def test_a_session_warms_up_and_releases_its_memory(device):
    _, session = load(device=device)

    def stat(name):
        value = c_int64()
        assert api.steppe_session_stat(session, name, byref(value)) == OK
        return value.value

    inputs = (Tensor * 2)(describe("table", TABLE, data=None), describe("rows", ROWS))
    assert api.steppe_session_warm_up(session, inputs, c_size_t(2)) == OK, api.steppe_last_error()
    assert (stat(b"plans"), stat(b"graphs_held")) == (1, device == "cuda")
    assert api.steppe_session_release_memory(session) == OK
    assert (stat(b"arena_bytes"), stat(b"graphs_held")) == (0, 0)
    api.steppe_session_release(session)


def test_an_output_stays_on_the_device_or_fills_the_callers_memory(device):
    _, session = load(device=device)
    _, first = run(session, requests=[Tensor(b"negated", device=DEVICES[device])])
    (negated,) = listed(api.steppe_outputs_get, first)
    assert negated.device == DEVICES[device]

    table = Tensor(b"table", negated.data, negated.shape, negated.rank, negated.type, negated.device)
    filled = np.zeros((2, 3), np.float32)
    status, second = run(session, [table, describe("rows", ROWS)], [describe("picked", filled)])
    assert status == OK, api.steppe_last_error()
    np.testing.assert_array_equal(filled, -TABLE[ROWS])
    api.steppe_outputs_release(first)
    api.steppe_outputs_release(second)
    api.steppe_session_release(session)


@pytest.mark.parametrize(
    ("model", "options", "status", "message"),
    [
        (Path("missing.onnx"), {}, NO_SUCH_FILE, '"missing.onnx"'),
        (MODEL[:-9], {}, INVALID_MODEL, "cut off"),
        (MODEL.replace(b"Neg", b"Nag"), {}, UNSUPPORTED, "Nag"),
        (MODEL, {"precison": "fp16"}, INVALID_ARGUMENT, 'Did you mean "precision"?'),
        (MODEL, {"threads": "two"}, INVALID_ARGUMENT, 'the option threads is "two", but must be a whole number'),
        (MODEL, {"device": "cuda:999"}, DEVICE_FAILED, "cuda:999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_load_says_why(model, options, status, message):
    got, session = load(model, **options)
    assert (got, session.value) == (status, None)
    assert message in api.steppe_last_error().decode()


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"data": None}, INVALID_ARGUMENT, 'input "rows" has a null pointer for its data'),
        ({"shape": None}, INVALID_ARGUMENT, "a null pointer for its shape"),
        ({"data": ROWS.ctypes.data + 1}, INVALID_ARGUMENT, "no multiple of 8"),
        ({"rank": -1}, INVALID_ARGUMENT, "rank -1"),
        ({"type": 8}, INVALID_ARGUMENT, "type 8"),
        ({"type": 6}, INVALID_ARGUMENT, "has type int32, but must have type int64"),
        ({"device": -1}, INVALID_ARGUMENT, "device -1"),
        ({"device": 1}, INVALID_ARGUMENT, "is on cuda:0, but the session runs on cpu"),
        ({"shape": (c_int64 * 1)(-2)}, INVALID_ARGUMENT, "no tensor can be"),
        ({"data": TABLE.ctypes.data}, RUN_FAILED, 'Gather "pick"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_run_says_why_and_the_session_goes_on(changes, status, message, session):
    got, outputs = run(session, [describe("table", TABLE), describe("rows", ROWS, **changes)])
    assert (got, outputs.value) == (status, None)
    assert message in api.steppe_last_error().decode()
    got, outputs = run(session)
    api.steppe_outputs_release(outputs)
    assert got == OK


def test_null_pointers_are_refused(session):
    none, one, place = c_size_t(0), c_size_t(1), byref(c_void_p())
    for function, *arguments in [
        (api.steppe_session_open, None, None, none, place),
        (api.steppe_session_open, b"model.onnx", None, none, None),
        (api.steppe_session_open, b"model.onnx", None, one, place),
        (api.steppe_session_open, b"model.onnx", byref(Option(b"device")), one, place),
        (api.steppe_session_from_bytes, None, one, None, none, place),
        (api.steppe_session_run, None, None, none, None, none, place),
        (api.steppe_session_run, session, None, one, None, none, place),
        (api.steppe_session_run, session, byref(Tensor()), one, None, none, place),
        (api.steppe_session_run, session, None, none, None, none, None),
        (api.steppe_session_stat, session, b"plans", None),
        (api.steppe_session_warm_up, None, None, none),
        (api.steppe_session_warm_up, session, byref(Tensor()), one),
        (api.steppe_session_release_memory, None),
        (api.steppe_copy, None, None),
    ]:
        assert function(*arguments) == INVALID_ARGUMENT
        assert b"null pointer" in api.steppe_last_error()
    assert not api.steppe_session_input(None, 0) and not api.steppe_outputs_get(None, 0)
    api.steppe_session_release(None)
    api.steppe_outputs_release(None)


def test_each_thread_has_its_own_last_error():
    load(Path("mine.onnx"))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(api.steppe_last_error).result() == b""
        other.submit(load, Path("theirs.onnx")).result()
    assert b"mine.onnx" in api.steppe_last_error()


def test_the_types_have_onnxs_numbers():
    for name in "BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FLOAT16 BFLOAT16 FLOAT32 FLOAT64".split():
        assert CONSTANTS[name] == getattr(onnx.TensorProto, {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}.get(name, name))


def test_the_reference_names_every_function():
    assert set(re.findall(r"`(steppe_\w+)\(", (ROOT / "docs/c.md").read_text())) == FUNCTIONS


@pytest.mark.skipif(shutil.which("nm") is None, reason="nm is not installed")
def test_the_library_exports_only_its_own_symbols():
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--demangle", LIBRARY], text=True)
    names = {line.split(maxsplit=2)[2].partition("@")[0] for line in listing.splitlines()}
    ours = re.compile(r"((typeinfo|typeinfo name|vtable) for )?steppe::|STEPPE_(C|CPP)_[\d.]+$")
    assert {name for name in names if not ours.match(name)} == FUNCTIONS
    assert "steppe::Session::device() const" in names


def test_a_declared_scalar_may_be_fed_as_a_vector():
    _, session = load(model_from_text("g (float x) => (float y) { y = Neg(x) }").SerializeToString(), device="cpu")
    x = np.float32([2])
    status, outputs = run(session, [describe("x", x)])
    assert status == OK, api.steppe_last_error()
    assert fetch(listed(api.steppe_outputs_get, outputs)[0]).tolist() == [-2]
    api.steppe_outputs_release(outputs)
    api.steppe_session_release(session)


def test_an_option_names_the_folder_of_external_data(tmp_path):
    weight = random_array(400)
    model = model_from_text("g () => (float[400] y) { y = Neg(w) }", initializers={"w": weight})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    status, session = load((tmp_path / "model.onnx").read_bytes(), device="cpu", external_data_dir=str(tmp_path))
    assert status == OK, api.steppe_last_error()
    _, outputs = run(session, [])
    np.testing.assert_array_equal(fetch(listed(api.steppe_outputs_get, outputs)[0]), -weight)
    api.steppe_outputs_release(outputs)
    api.steppe_session_release(session)

"""What programs written for ONNX Runtime rely on, through `import steppe as ort` and `steppe.as_onnxruntime`."""

import json
import os
import pickle
import queue
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import steppe as ort
from steppe import errors
from support import (
    PROVIDERS,
    assert_close,
    model_from_text,
    needs_links,
    onnxruntime_outputs,
    open_session,
    raises,
    random_array,
)

CPU, CUDA = PROVIDERS["cpu"], PROVIDERS["cuda"]
NEGATE = model_from_text("g (float[N,3] x) => (float[N,3] y) { y = Neg(x) }").SerializeToString()
X = random_array((2, 3))


def test_options_as_rapidocr_and_immich_give_them_read_back(device):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.add_free_dimension_override_by_name("N", 2)
    tuning = {"arena_extend_strategy": "kSameAsRequested", "do_copy_in_default_stream": True, "user_compute_stream": 0}
    name = PROVIDERS[device]
    for arguments in ([[(name, tuning), (CPU, {})]], [[name, CPU], [tuning, {}]]):
        session = ort.InferenceSession(NEGATE, options, *arguments, disabled_optimizers=["ConstantFolding"])
        assert session.get_providers()[0] == name
        read = session.get_provider_options()[name]
        assert (read["arena_extend_strategy"], read["do_copy_in_default_stream"]) == ("kSameAsRequested", "1")
        assert session.get_session_options().execution_mode.name == "ORT_PARALLEL"
        assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
        session.set_providers([name], [read])
        assert_close(session.run(None, {"x": X}), [-X])


class PicklableSession(ort.InferenceSession):
    """As insightface has it."""

    def __init__(self, model_path, **keywords):
        super().__init__(model_path, **keywords)
        self.model_path = model_path

    def __getstate__(self):
        return {"model_path": self.model_path}

    def __setstate__(self, values):
        self.__init__(values["model_path"])


def test_a_subclass_pickles_and_changes_its_providers(device):
    session = PicklableSession(NEGATE, providers=[PROVIDERS[device]], provider_options=None)
    assert session._providers == [PROVIDERS[device]] == list(session._provider_options)
    copy = pickle.loads(pickle.dumps(session))
    copy.set_providers([CPU])
    assert (copy._providers, copy._provider_options) == ([CPU], {CPU: {}})
    assert_close(copy.run(None, {"x": X}), [-X])


def test_half_precision_addresses_bind_by_keyword_as_in_ultralytics(device):
    session = open_session(model_from_text("g (float16[batch,3] x) => (float16[batch,3] y) { y = Neg(x) }"), device)
    (output,) = session.get_outputs()
    assert (output.type, output.shape) == ("tensor(float16)", ["batch", 3])
    x, y = (ort.OrtValue.ortvalue_from_numpy(X.astype(np.float16), device) for _ in range(2))
    assert (x.element_type(), x.tensor_size_in_bytes()) == (10, 12)
    binding = session.io_binding()
    common = {"device_type": device, "device_id": 0, "element_type": np.float16, "shape": (2, 3)}
    binding.bind_output(name="y", buffer_ptr=y.data_ptr(), **common)
    binding.bind_input(name="x", buffer_ptr=x.data_ptr(), **common)
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "1")
    session.run_with_iobinding(binding, options)
    assert_close([y.numpy()], [-X.astype(np.float16)])


def test_outputs_feed_back_through_ifs_of_unlike_ranks_as_in_silero():
    model = model_from_text("""g (float[N,3] state, int64 rate) => (float[N,3] next) {
        high = Constant<value = int64 {16000}>()
        is_high = Equal(rate, high)
        flat = Constant<value = int64[1] {-1}>()
        step = If(is_high) <then_branch = a () => (float[] t) { t = Reshape(state, flat) },
                            else_branch = b () => (float[] e) { e = Neg(state) }>
        shape = Shape(state)
        same = Reshape(step, shape)
        next = Add(same, state)
    }""")
    session = ort.InferenceSession(model.SerializeToString())
    states = [X]
    for rate in (16000, 16000, 16000, 8000):
        states += session.run(None, {"state": states[-1], "rate": np.array(rate, np.int64)})
    assert_close(states, [X, 2 * X, 4 * X, 8 * X, 0 * X])


def test_values_and_callbacks_run(device):
    session = open_session(NEGATE, device)
    (y,) = session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X, device)})
    assert_close([y.numpy()], [-X])

    calls = queue.Queue()
    session.run_async(None, {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    outputs, user_data, problem = calls.get(timeout=60)
    assert_close(outputs, [-X])
    assert (user_data, problem) == ("mine", "")
    session.run_async(None, {"x": X[0]}, lambda *arguments: calls.put(arguments), None)
    assert 'input "x" has rank 1' in calls.get(timeout=60)[2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ort.SessionOptions().add_external_initializers(["w"], [None]), "lacks add_external_initializers"),
        (lambda: ort.SessionOptions().register_custom_ops_library("ops.so"), "lacks register_custom_ops_library"),
        (lambda: ort.RunOptions().add_active_adapter(None), "lacks add_active_adapter"),
        (lambda: ort.InferenceSession(NEGATE, read_config_from_model=1), "lacks read_config_from_model"),
    ],
)
def test_an_option_that_would_change_results_is_refused(call, message):
    with raises(errors.NotImplemented, message):
        call()


@pytest.mark.parametrize("package", ["steppe", "onnxruntime"])
def test_an_entry_that_would_change_results_is_refused(package):
    options = __import__(package).SessionOptions()
    assert ort.InferenceSession(NEGATE, options, [CPU]).device == "cpu"
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    with raises(errors.NotImplemented, "optimization.enable_gelu_approximation='1'"):
        ort.InferenceSession(NEGATE, options, [CPU])


def test_a_mistyped_option_is_named():
    with raises(AttributeError, "SessionOptions has no option 'intra_op_threads'"):
        ort.SessionOptions().intra_op_threads = 1
    with raises(errors.InvalidArgument, "InferenceSession has no argument 'provider'"):
        ort.InferenceSession(NEGATE, provider=[CPU])


def test_a_file_that_will_not_appear_is_announced():
    with pytest.warns(UserWarning, match="writes no file"):
        ort.InferenceSession(NEGATE, ort.SessionOptions(optimized_model_filepath="fast.onnx"), [CPU])


PROGRAM = """
import importlib.metadata, json, multiprocessing, subprocess, sys
import onnxruntime
from neighbour import MODEL
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

def negate():
    providers = [("CPUExecutionProvider", {"use_tf32": 1})]
    session = onnxruntime.InferenceSession(MODEL, providers=providers)
    print(json.dumps([session.device, session.run(None, {"x": [[1, 2, 3]]})[0].tolist()]), flush=True)

if __name__ == "__main__":
    negate()
    if sys.argv[1:] == ["children"]:
        child = multiprocessing.get_context("spawn").Process(target=negate)
        child.start()
        child.join()
        subprocess.run([sys.executable, __file__, "child"])
    elif sys.argv[1:] != ["child"]:
        try:
            onnxruntime.InferenceSession("absent.onnx")
        except NoSuchFile:
            print(json.dumps([sys.argv[1:], onnxruntime.__version__, importlib.metadata.version("onnxruntime-gpu")]))
        sys.exit(7)
"""


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "program.py").write_text(PROGRAM)
    (tmp_path / "app" / "neighbour.py").write_text(f"MODEL = {str(tmp_path / 'negate.onnx')!r}")
    (tmp_path / "negate.onnx").write_bytes(NEGATE)

    def run(*arguments, folder=".", env=None):
        command = [sys.executable, "-m", "steppe.as_onnxruntime", *arguments]
        environment = os.environ | (env or {})
        return subprocess.run(
            command, cwd=tmp_path / folder, env=environment, capture_output=True, text=True, timeout=300, check=False
        )

    return run


@pytest.mark.parametrize(("folder", "program"), [(".", ["app/program.py"]), ("app", ["-m", "program"])])
def test_a_program_keeps_its_arguments_neighbours_and_status(launch, folder, program):
    arguments = ["--device", "mine", "-m", "--", "--help"]
    finished = launch(*program, *arguments, folder=folder)
    assert finished.returncode == 7, finished.stderr
    lines = [json.loads(line) for line in finished.stdout.splitlines()]
    assert lines == [["cpu", [[-1, -2, -3]]], [arguments, "1.23.0", "1.23.0"]]
    assert 'steppe: "negate.onnx" runs on cpu' in finished.stderr


def test_the_users_device_reaches_child_processes(launch, device):
    finished = launch("--device", device, "--precision", "fp32", "--quiet", "app/program.py", "children")
    assert (finished.returncode, finished.stderr) == (0, "")
    expected = [{"cpu": "cpu", "cuda": "cuda:0"}[device], [[-1, -2, -3]]]
    assert [json.loads(line) for line in finished.stdout.splitlines()] == 3 * [expected]


def test_the_cpu_is_never_a_silent_default(launch, tmp_path):
    (tmp_path / "plain.py").write_text("import steppe; steppe.InferenceSession('negate.onnx')")
    finished = launch("plain.py", env={"STEPPE_CUDA_DRIVER": str(tmp_path / "absent.so")})
    assert finished.returncode == 0
    assert "plain.py:1: UserWarning: Steppe runs this model on the CPU" in finished.stderr


FALLBACK = """
import onnxruntime as ort
options = ort.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", {disabled!r})
session = ort.InferenceSession("negate.onnx", options, {providers!r})
print(session.get_provider_options(), session.run(None, {{"x": [[1, 2, 3]]}})[0].tolist())
"""


@pytest.fixture
def launch_without_gpu(launch, tmp_path):
    def run(providers, disabled="0", flags=()):
        (tmp_path / "serve.py").write_text(FALLBACK.format(providers=providers, disabled=disabled))
        return launch(*flags, "serve.py", env={"STEPPE_CUDA_DRIVER": str(tmp_path / "absent.so")})

    return run


def test_cuda_falls_back_to_a_listed_cpu_with_the_reason(launch_without_gpu):
    finished = launch_without_gpu([(CUDA, {"device_id": 1, "precision": "fp16"}), (CPU, {"use_arena": 0})])
    assert finished.stdout == f"{ {CPU: {'use_arena': '0'}} } [[-1.0, -2.0, -3.0]]\n", finished.stderr
    warning = finished.stderr.splitlines()[0]
    assert "UserWarning: Steppe runs this model on the CPU: no GPU is usable: " in warning
    assert "driver" in warning


@pytest.mark.parametrize(
    ("providers", "disabled", "flags"),
    [([CUDA], "0", []), ([CUDA, CPU], "1", []), (None, "1", []), ([CUDA, CPU], "0", ["--device", "cuda"])],
    ids=["CUDA alone", "disabled", "disabled with no providers", "the user asks for a GPU"],
)
def test_a_missing_gpu_is_otherwise_an_error(launch_without_gpu, providers, disabled, flags):
    finished = launch_without_gpu(providers, disabled, flags)
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "steppe.errors.EPFail" in finished.stderr
    assert "driver" in finished.stderr


def test_a_program_that_asked_for_the_cpu_is_never_told_of_a_gpu(launch, tmp_path, device):
    (tmp_path / "ask.py").write_text(
        "import onnxruntime as ort\n"
        f"for providers in {[[CPU], [CUDA, CPU]]!r}:\n"
        "    session = ort.InferenceSession('negate.onnx', providers=providers)\n"
        "    print(session.device[:3], *session.get_providers(), *session.get_provider_options())\n"
    )
    actual = PROVIDERS[device]
    assert launch("--device", device, "ask.py").stdout == f"{device[:3]} {CPU} {CPU}\n{device[:3]} {actual} {actual}\n"


TOOLS = """
import importlib.util, pathlib, subprocess, sys
import numpy as np
import onnxruntime
from onnxruntime import quantization
from onnxruntime.capi import _pybind_state
from onnxruntime.transformers.fusion_options import FusionOptions

quantization.quantize_dynamic("product.onnx", "int8.onnx")
session = onnxruntime.InferenceSession(pathlib.Path("int8.onnx"))
np.save("y.npy", session.run(None, {"x": np.load("x.npy")})[0])
folder = pathlib.Path(importlib.util.find_spec("onnxruntime").submodule_search_locations[0])
assert any(folder.glob("capi/*onnxruntime.[sd]*"))
assert _pybind_state.InferenceSession is onnxruntime.InferenceSession
print(session._model_path, onnxruntime.get_build_info()[:6], flush=True)
del session  # On Windows the child could not rewrite its file.
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""


def test_an_installed_onnx_runtime_supplies_its_tools(launch, tmp_path):
    text = "g (float[N,3] x) => (float[N,4] y) { y = MatMul(x, w) }"
    onnx.save(model_from_text(text, initializers={"w": random_array((3, 4))}), tmp_path / "product.onnx")
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "quantise.py").write_text(TOOLS)
    finished = launch("--device", "cpu", "quantise.py")
    assert finished.stdout == 2 * "int8.onnx Steppe\n", finished.stderr
    assert_close([np.load(tmp_path / "y.npy")], onnxruntime_outputs(onnx.load(tmp_path / "int8.onnx"), {"x": X}))


@needs_links
def test_without_onnx_runtime_a_tool_says_what_to_install(tmp_path):
    (tmp_path / "path").mkdir()
    for package in (np, ort):
        folder = Path(package.__file__).parent
        for part in folder.parent.glob(f"{folder.name}*"):
            (tmp_path / "path" / part.name).symlink_to(part)
    (tmp_path / "tool.py").write_text(
        "import onnxruntime.capi.onnxruntime_inference_collection\nprint('imported')\nimport onnxruntime.quantization"
    )
    command = [sys.executable, "-S", "-m", "steppe.as_onnxruntime", tmp_path / "tool.py"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "path")}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=False)
    assert finished.stdout == "imported\n", finished.stderr
    assert "ModuleNotFoundError: No module named 'onnxruntime.quantization'" in finished.stderr
    assert "pip install onnxruntime" in finished.stderr


WORKERS = """
import multiprocessing, os
import onnxruntime

def load():
    return onnxruntime.InferenceSession(os.environ["MODEL"], providers=["CPUExecutionProvider"])

def work(rows, session=None):
    global kept
    kept = session or load()
    for _ in range(rows):
        kept.run(None, {"x": [[1, 2, 3]] * rows})

def work_with_global():
    work(4, at_import)

at_import = load()
if __name__ == "__main__":
    first_method = "spawn" if os.name == "nt" else "fork"
    for method, target, arguments in [(first_method, work, (3,)), ("spawn", work_with_global, ())]:
        worker = multiprocessing.get_context(method).Process(target=target, args=arguments)
        worker.start()
        worker.join()
    os.chdir("/")
    work(1)
    work(2)
"""


def test_every_session_that_runs_leaves_a_profile(launch, tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    finished = launch("--profile", "out/new", "workers.py", env={"MODEL": str(tmp_path / "negate.onnx")})
    assert finished.returncode == 0, finished.stderr
    files = list((tmp_path / "out/new").iterdir())
    assert all(file.name.startswith("negate_") and f'wrote the profile "{file}"' in finished.stderr for file in files)
    shapes = [[run["shapes"] for run in json.loads(file.read_text())["runs"]] for file in files]
    assert sorted(shapes) == [rows * [f"{rows}x3"] for rows in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "there is no script 'absent.py'"),
        (["-m", "absent.module"], "there is no module 'absent.module'"),
        (["--profile", "negate.onnx", "app/program.py"], "cannot make the folder 'negate.onnx' for --profile"),
        (["--device", "tpu", "app/program.py"], "'tpu' is not cpu, cuda or cuda:N"),
    ],
)
def test_a_wrong_command_is_named(launch, arguments, message):
    finished = launch(*arguments)
    assert finished.returncode == 2
    assert message in finished.stderr

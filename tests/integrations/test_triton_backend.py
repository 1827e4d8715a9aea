"""The backend in a real tritonserver, which `./dev triton` installs.

Triton makes KIND_GPU instances and takes CUDA shared memory only on a real GPU. On the emulator, a KIND_MODEL instance
takes the backend's GPU path.
"""

import itertools
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

from bench import tritonserver, zoo
from conftest import BUILD, EMULATED_CHIPS
from support import ROOT, model_from_text, random_array

triton = pytest.importorskip("tritonclient.http", reason="./dev triton installs it")
utils = pytest.importorskip("tritonclient.utils")
shared_memory = pytest.importorskip("tritonclient.utils.shared_memory")

BACKEND = 'backend: "steppe"\n'
TABLE = random_array((50, 8))
LOOKUP = model_from_text(
    """g (int64[N,L] ids, float[N,1,1] tag) => (float[N,L,8] rows, float[N,1,1] echo) {
        found = Gather(table, ids)  rows = Add(found, tag)  echo = Neg(tag) }""",
    initializers={"table": TABLE},
)
NEGATE = "g (float[N,W] x) => (float[N,W] y) { y = Neg(x) }"
X = random_array((2, 3))
NAMES = (f"model{index}" for index in itertools.count())


def parameters(**values):
    return "".join(f'parameters {{ key: "{key}" value {{ string_value: "{x}" }} }}\n' for key, x in values.items())


def instances(device, count=1):
    if device == "cuda" and EMULATED_CHIPS:
        return f"instance_group {{ count: {count} kind: KIND_MODEL }}\n" + parameters(device="cuda")
    return f"instance_group {{ count: {count} kind: {'KIND_GPU' if device == 'cuda' else 'KIND_CPU'} }}\n"


def batches_of(rows):
    """The scheduler waits until it has that many rows."""
    return f"max_batch_size: {rows} dynamic_batching {{ max_queue_delay_microseconds: 20000000 }}\n"


class Server:
    def __init__(self, process, repository):
        self.process, self.repository, self.url = process, repository, f"{tritonserver.HOST}:{process.port}"

    def load(self, model, config, name=None, file="model.onnx"):
        name = name or next(NAMES)
        path = self.repository / name / "1" / file
        path.parent.mkdir(parents=True)
        onnx.save(model_from_text(model) if isinstance(model, str) else model, path)
        (self.repository / name / "config.pbtxt").write_text(config)
        with triton.InferenceServerClient(self.url) as client:
            client.load_model(name)
        return name

    def infer(self, name, feed, outputs=None, **options):
        """The outputs by name, or the error's message. An input is an array or an InferInput."""
        inputs = [x if isinstance(x, triton.InferInput) else as_input(key, x) for key, x in feed.items()]
        with triton.InferenceServerClient(self.url) as client:
            try:
                result = client.infer(name, inputs, outputs=outputs, **options)
            except utils.InferenceServerException as error:
                return error.message()
        sent = [
            one["name"] for one in result.get_response()["outputs"] if "binary_data_size" in one.get("parameters", {})
        ]
        return {output: result.as_numpy(output) for output in sent}

    def together(self, name, feeds, outputs=None):
        with ThreadPoolExecutor(len(feeds)) as pool:
            return list(pool.map(self.infer, [name] * len(feeds), feeds, outputs or [None] * len(feeds)))

    def config(self, name):
        return self.process.call(f"/v2/models/{name}/config")

    def statistics(self, name):
        return self.process.call(f"/v2/models/{name}/stats")["model_stats"][0]


def as_input(name, array):
    return triton.InferInput(name, list(array.shape), utils.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def assert_answer(answer, **expected):
    assert isinstance(answer, dict) and answer.keys() == expected.keys(), answer
    for name, array in expected.items():
        np.testing.assert_array_equal(answer[name], array, strict=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    with tritonserver.serving(tritonserver.PROGRAM, BUILD / "backends", repository) as process:
        yield Server(process, repository)


def test_the_example_in_the_docs(server):
    page = (ROOT / "docs/serving.md").read_text().partition("## In Triton")[2]
    config, program = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("protobuf", "python"))
    text = """g (float[N,3,224,224] image) => (float[N,1000] probabilities) {
        means = GlobalAveragePool(image)  rows = Flatten(means)  scores = MatMul(rows, w)
        probabilities = Softmax(scores) }"""
    server.load(model_from_text(text, initializers={"w": random_array((3, 1000))}), config, "classifier")
    exec(program.replace("127.0.0.1:8000", server.url), names := {})
    np.testing.assert_allclose(names["probabilities"], np.full((1, 1000), 1e-3), rtol=1e-3)


def lookup_request(client, turn):
    random = np.random.default_rng([client, turn])
    rows = random.integers(1, 4)
    tag = (client * 1000 + turn * 10 + np.arange(rows, dtype=np.float32)).reshape(rows, 1, 1)
    return {"ids": random.integers(0, len(TABLE), (rows, 5 + (client % 8 == 0))), "tag": tag}


def spoil(feed, way):
    """A malformed request, and words of its error."""
    ids = feed["ids"].copy()
    ids[-1, -1] = len(TABLE)
    return [
        (feed | {"ids": ids}, "Gather"),
        (feed | {"ids": -ids - 1}, "Gather"),
        (feed | {"ids": ids.astype(np.int32)}, "INT32"),
        (feed | {"tag": np.tile(feed["tag"], 2)}, "unexpected shape for input 'tag'"),
        ({"ids": feed["ids"]}, "tag"),
    ][way % 5]


def test_32_clients_with_one_bad_request_in_ten(server, device):
    scheduler = "max_batch_size: 32 dynamic_batching { max_queue_delay_microseconds: 20000 }\n"
    name, turns = server.load(LOOKUP, BACKEND + scheduler + instances(device, 2)), 30

    def client(index):
        for turn in range(turns):
            feed = lookup_request(index, turn)
            if (index + turn) % 10 == 0:
                bad, cause = spoil(feed, index + turn // 10)
                message = server.infer(name, bad)
                assert isinstance(message, str) and cause in message, message
            else:
                assert_answer(server.infer(name, feed), rows=TABLE[feed["ids"]] + feed["tag"], echo=-feed["tag"])

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(client, range(32)))
    statistics = server.statistics(name)
    assert statistics["inference_stats"]["success"]["count"] == 32 * turns * 9 // 10
    assert statistics["execution_count"] < statistics["inference_stats"]["success"]["count"] / 1.5


def test_one_batch_with_two_bad_requests_and_different_outputs(server, device):
    name = server.load(LOOKUP, BACKEND + batches_of(8) + instances(device))
    feeds = [{"ids": np.array([[i, 1]]), "tag": np.full((1, 1, 1), i, np.float32)} for i in (0, 1, 99, 3, 4, 5, -99, 7)]
    outputs = [[triton.InferRequestedOutput("echo" if index == 0 else "rows")] for index in range(8)]
    first, *others = server.together(name, feeds, outputs)
    assert_answer(first, echo=-feeds[0]["tag"])
    for feed, answer in zip(feeds[1:], others, strict=True):
        if abs(feed["ids"][0, 0]) == 99:
            assert "Gather" in answer and "index" in answer
        else:
            assert_answer(answer, rows=TABLE[feed["ids"]] + feed["tag"])


@pytest.mark.parametrize("width", [0, 3, 100_001])
def test_a_batch_is_one_run(server, device, width):
    name = server.load(NEGATE, BACKEND + batches_of(6) + instances(device))
    arrays = [random_array((rows, width), seed=rows) for rows in (1, 2, 3)]
    for x, answer in zip(arrays, server.together(name, [{"x": x} for x in arrays]), strict=True):
        assert_answer(answer, y=-x)
    assert [batch["batch_size"] for batch in server.statistics(name)["batch_stats"]] == [6]


@contextmanager
def region(server, memory, array):
    """Registers a copy of the array as "region", and gives a function that reads it."""
    with triton.InferenceServerClient(server.url) as client:
        if memory == "cuda":
            if EMULATED_CHIPS:
                pytest.skip("CUDA shared memory needs a real GPU")
            module = pytest.importorskip("tritonclient.utils.cuda_shared_memory")
            handle = module.create_shared_memory_region("region", array.nbytes, 0)
            client.register_cuda_shared_memory("region", module.get_raw_handle(handle), 0, array.nbytes)
        else:
            module, key = shared_memory, f"/steppe_test_{server.process.port}"
            handle = module.create_shared_memory_region("region", key, array.nbytes)
            client.register_system_shared_memory("region", key, array.nbytes)
        try:
            module.set_shared_memory_region(handle, [array])
            yield lambda: np.array(module.get_contents_as_numpy(handle, array.dtype, array.shape))
        finally:
            getattr(client, f"unregister_{memory}_shared_memory")("region")
            module.destroy_shared_memory_region(handle)


@pytest.mark.parametrize("memory", ["system", "cuda"])
def test_shared_memory_where_one_output_has_no_room(server, device, memory):
    name, x = server.load(NEGATE, BACKEND + batches_of(4) + instances(device)), random_array((4, 5))
    row = x[0].nbytes
    with region(server, memory, x) as read:
        feeds = [{"x": triton.InferInput("x", [1, 5], "FP32")} for _ in x]
        outputs = [[triton.InferRequestedOutput("y")] for _ in x]
        for index, feed in enumerate(feeds):
            feed["x"].set_shared_memory("region", row, index * row)
        for index, room in enumerate([row, row - 4, row]):
            outputs[index][0].set_shared_memory("region", room, index * row)
        answers = server.together(name, feeds, outputs)
        assert "should be at least 20 bytes" in answers[1]
        assert_answer(answers[3], y=-x[3:])
        np.testing.assert_array_equal(read(), [-x[0], x[1], -x[2], x[3]])


@pytest.mark.parametrize(
    ("signature", "config", "max_batch_size", "dims", "shape"),
    [
        ("(float[N,3] x) => (float[N,3] y)", "", 4, [3], (2, 3)),
        ("(float[N,W] x) => (float[N,W] y)", "max_batch_size: 9", 9, [-1], (9, 1)),
        ("(float[N] x) => (float[N] y)", "", 4, [1], (2, 1)),
        ("(float[2,3] x) => (float[2,3] y)", "", 0, [2, 3], (2, 3)),
        ("(float x) => (float y)", "", 0, [1], (1,)),
        ("(float[N,3] x) => (float[M,3] y)", "", 0, [-1, 3], (7, 3)),
        ("(float[N,3] x) => (float[M,3] y)", "dynamic_batching {}", 4, [3], (2, 3)),
        ("(float[N,3] x) => (float[M,3] y)", 'input { name: "x" dims: 3 }', 4, [3], (2, 3)),
        ("(float[N,3] x) => (float[N,3] y)", 'input { name: "x" dims: [-1, 3] }', 0, [-1, 3], (7, 3)),
    ],
)
def test_the_configuration_is_completed(server, signature, config, max_batch_size, dims, shape):
    name = server.load(f"g {signature} {{ y = Neg(x) }}", BACKEND + config + " " + instances("cpu"))
    completed, x = server.config(name), random_array(shape)
    assert (completed["max_batch_size"], "dynamic_batching" in completed) == (max_batch_size, max_batch_size > 0)
    assert [(entry["data_type"], entry["dims"]) for entry in completed["input"] + completed["output"]] == [
        ("TYPE_FP32", dims)
    ] * 2
    assert_answer(server.infer(name, {"x": x}), y=-x)


def test_every_type(server):
    types = {name: name for name in "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16".split()}
    types |= {"float": "float32", "double": "float64"}
    inputs, outputs = (", ".join(f"{kind}[N,3] {side}_{kind}" for kind in types) for side in "xy")
    nodes = "\n".join(f"y_{kind} = Identity(x_{kind})" for kind in types)
    name = server.load(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", BACKEND)
    arrays = {kind: np.arange(6).reshape(2, 3).astype(dtype) for kind, dtype in types.items()}
    answer = server.infer(name, {f"x_{kind}": array for kind, array in arrays.items()})
    assert_answer(answer, **{f"y_{kind}": array for kind, array in arrays.items()})


@pytest.mark.parametrize("file", ["model.onnx", "model.onnx/model.onnx", "other.onnx"])
def test_a_folder_for_the_onnxruntime_backend(server, file):
    config = f"""{BACKEND} platform: "onnxruntime_onnx" max_batch_size: 8 default_model_filename: "{file.split("/")[0]}"
        input {{ name: "x" data_type: TYPE_FP32 dims: 6 reshape {{ shape: [2, 3] }} }}
        output {{ name: "y" data_type: TYPE_FP32 dims: [3, 2] reshape {{ shape: [2, 3] }} }}
        optimization {{ graph {{ level: 1 }} execution_accelerators {{ gpu_execution_accelerator {{
            name: "tensorrt" parameters {{ key: "max_workspace_size_bytes" value: "1073741824" }} }} }} }}
        model_warmup {{ name: "zeros" batch_size: 2
            inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: 6 zero_data: true }} }} }}
        {parameters(intra_op_thread_count=1, execution_mode=0, **{"memory.enable_memory_arena_shrinkage": "cpu:0"})}"""
    name, x = (
        server.load("g (float[N,2,3] x) => (float[N,2,3] y) { y = Neg(x) }", config, file=file),
        random_array((2, 6)),
    )
    assert_answer(server.infer(name, {"x": x}), y=-x.reshape(2, 3, 2))
    assert "dynamic_batching" not in server.config(name)


def test_an_optional_input(server):
    model = model_from_text(
        "g (float[2,3] x, float[3] w) => (float[2,3] y) { y = Add(x, w) }", initializers={"w": X[0]}
    )
    name = server.load(model, BACKEND + 'input { name: "w" optional: true }')
    assert_answer(server.infer(name, {"x": X}), y=X + X[0])
    assert_answer(server.infer(name, {"x": X, "w": X[1]}), y=X + X[1])


def test_a_ragged_batch(server, device):
    kinds = {
        "ELEMENT_COUNT": lambda sizes: sizes,
        "ACCUMULATED_ELEMENT_COUNT": np.cumsum,
        "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda sizes: np.cumsum([0, *sizes]),
        "MAX_ELEMENT_COUNT_AS_SHAPE": lambda sizes: [0] * max(sizes),
        "ITEM_SHAPE": lambda sizes: sizes,
        "ITEM_SHAPE_FLATTEN": lambda sizes: sizes,
    }
    for kind, values in kinds.items():
        text = f"""g (float[T] x, float[{"B,1" if kind == "ITEM_SHAPE" else "B"}] made) => (float[T] y) {{
            total = ReduceSum <keepdims = 0> (made)  size = Size(made)  count = Cast <to = 1> (size)
            y = Sum(x, total, count) }}"""
        config = f"""{BACKEND} {batches_of(2)} {instances(device)}
            input {{ name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }}
            output {{ name: "y" data_type: TYPE_FP32 dims: -1 }}
            batch_input {{ kind: BATCH_{kind} target_name: "made" data_type: TYPE_FP32 source_input: "x" }}
            batch_output {{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }}"""
        arrays = [np.arange(size, dtype=np.float32)[None] for size in (2, 5)]
        short, long = server.together(server.load(text, config), [{"x": x} for x in arrays])
        assert short["y"][0, 0] in [sum(values(order)) + len(values(order)) for order in ([2, 5], [5, 2])]
        assert_answer(long, y=arrays[1] + short["y"][0, 0])


def test_sequences_keep_their_states(server, device):
    text = """g (float[N,1] x, float[N,1] before, float[N,1] goes_on) => (float[N,1] y, float[N,1] after) {
        kept = Mul(before, goes_on)  y = Add(kept, x)  after = Identity(y) }"""
    config = """max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000
        control_input { name: "goes_on" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [1, 0] } }
        state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1
            initial_state { name: "zero" data_type: TYPE_FP32 dims: 1 zero_data: true } } }\n"""
    name = server.load(text, BACKEND + config + instances(device))
    for step, sequence in itertools.product((1, 2, 3), (1, 10, 100)):
        x = np.full((1, 1), sequence, np.float32)
        answer = server.infer(name, {"x": x}, sequence_id=sequence, sequence_start=step == 1, sequence_end=step == 3)
        assert_answer(answer, y=x * step)


def test_an_ensemble(server, device):
    first, second = (server.load(NEGATE, BACKEND + batches_of(4) + instances(one)) for one in (device, "cpu"))
    steps = [(first, "x", "a"), (first, "a", "b"), (second, "b", "y")]
    config = """platform: "ensemble" max_batch_size: 4
        input { name: "x" data_type: TYPE_FP32 dims: 3 } output { name: "y" data_type: TYPE_FP32 dims: 3 }
        ensemble_scheduling {"""
    for model, source, target in steps:
        config += f"""step {{ model_name: "{model}" model_version: 1
            input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{target}" }} }}"""
    answers = server.together(server.load(NEGATE, config + "}"), [{"x": X}, {"x": X * 2}])
    assert_answer(answers[0], y=-X)
    assert_answer(answers[1], y=-X * 2)


def test_an_output_with_no_batch_axis_is_refused(server):
    text = "g (float[N,3] x) => (float[M,3] y) { y = Concat <axis = 0> (x, x) }"
    name = server.load(text, BACKEND + batches_of(4) + instances("cpu"))
    for message in server.together(name, [{"x": X}] * 2):
        assert 'the output "y" is float32[4,3] for a batch of 2' in message


@pytest.mark.parametrize("device", ["cuda"])
def test_an_overflow_fails_in_fp16_and_is_mended_in_auto(server, device):
    text = "g (float[N,32] x) => (float[N,32] y) { big = MatMul(x, w)  kept = Relu(big)  y = MatMul(kept, w) }"
    model, x = model_from_text(text, initializers={"w": np.eye(32, dtype=np.float32) * 1024}), np.ones((1, 32), "f")
    config = BACKEND + batches_of(2) + instances(device)
    for precision in ("fp16", "auto"):
        small, large = server.together(
            server.load(model, config + parameters(precision=precision)), [{"x": x / 1024}, {"x": x * 1024}]
        )
        assert_answer(small, y=x * 1024)
        if precision == "fp16":
            assert "overflowed float16" in large
        else:
            assert_answer(large, y=x * 1024**3)


@pytest.mark.parametrize(
    ("model", "config", "cause"),
    [
        (NEGATE, parameters(precision="fp8"), "fp8"),
        (NEGATE, parameters(threads="many"), 'threads is "many", but must be a whole number'),
        (NEGATE, parameters(keep_fp32="absent"), "absent"),
        (NEGATE, parameters(device="cuda") + instances("cpu"), "instance_group puts an instance on cpu"),
        (NEGATE, 'input { name: "z" }', 'the input "z", but the model\'s are "x"'),
        (NEGATE, 'output { name: "y" data_type: TYPE_INT8 }', "the model needs TYPE_FP32"),
        (NEGATE, 'max_batch_size: 2 input { name: "x" dims: [3, 3] }', "the shape [-1,3,3]"),
        (NEGATE, 'default_model_filename: "absent.onnx"', "absent.onnx"),
        ("g (float[1,3] x) => (float[1,3] y) { y = Neg(x) }", "max_batch_size: 2", 'first extent of "x" is fixed'),
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", "", "tensor of numbers"),
        ("g (float[1] x) => (float[1] y) { y = Unheard(x) }", "", "Unheard"),
    ],
)
def test_a_model_that_cannot_load_says_why(server, model, config, cause):
    with pytest.raises(utils.InferenceServerException, match=re.escape(cause)):
        server.load(model, BACKEND + config)
    assert_answer(server.infer(server.load(NEGATE, BACKEND + instances("cpu")), {"x": X}), y=-X)


def test_a_mistyped_parameter_is_logged(server):
    name = server.load(NEGATE, BACKEND + parameters(precison="fp16"))
    log = server.process.log.read_text().replace('\\"', '"')
    assert f'ignores the parameter "precison" of "{name}". Did you mean "precision"?' in log


def test_the_installed_backend_with_settings_from_the_command_line(tmp_path):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path], check=True, capture_output=True)
    (library,) = tmp_path.rglob("libtriton_steppe.so")
    for folder in ("backends", "models"):
        (tmp_path / folder).mkdir()
    (tmp_path / "backends/steppe").symlink_to(library.parent)
    options = [f"--backend-config=steppe,{setting}" for setting in ("default-max-batch-size=7", "device=cpu")]
    with tritonserver.serving(tritonserver.PROGRAM, tmp_path / "backends", tmp_path / "models", *options) as process:
        server = Server(process, tmp_path / "models")
        name = server.load(NEGATE, BACKEND + "instance_group { kind: KIND_MODEL }")
        assert_answer(server.infer(name, {"x": X}), y=-X)
        assert server.config(name)["max_batch_size"] == 7
        assert " on cpu " in process.log.read_text()


def test_a_server_that_completes_nothing(tmp_path):
    tensor = '{{ name: "{}" data_type: TYPE_FP32 dims: [-1, -1] }}'.format
    config, option = f"{BACKEND} input {tensor('x')} output {tensor('y')}", "--disable-auto-complete-config"
    with tritonserver.serving(tritonserver.PROGRAM, BUILD / "backends", tmp_path, option) as process:
        server = Server(process, tmp_path)
        assert_answer(server.infer(server.load(NEGATE, config), {"x": X}), y=-X)
        with pytest.raises(utils.InferenceServerException, match='lacks the model\'s input "z"'):
            server.load("g (float[N,W] x, float[N,W] z) => (float[N,W] y) { y = Add(x, z) }", config)


def test_the_benchmark_runs_on_a_toy(tmp_path, capsys):
    from bench.measures import triton_server

    zoo.write_tensors(tmp_path / "resnet50/b32", "input", {"x": random_array((32, 4))})
    onnx.save(model_from_text(NEGATE), tmp_path / "resnet50/model.onnx")
    options = ["--models", tmp_path, "--out", tmp_path, "--backends", BUILD / "backends", "--seconds", 0.2]
    options += ["--instances", 2, "--processes", 1]
    triton_server.main("triton_server", [*map(str, options), "--device", "cpu" if EMULATED_CHIPS else "cuda"])
    assert len(re.findall(r"Pictures/s: [1-9].*Wrong answers: 0\n", capsys.readouterr().out)) == 2

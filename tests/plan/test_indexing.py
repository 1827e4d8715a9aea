"""Index arithmetic, whose parts must not overflow however small or large the tensors are."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

from bench.architectures.cases import SKELETONS, feeds
from operator_cases import i64, is_emulated, noise, ramp
from skeletons import GRAPHS, without_weights
from support import PROGRAM, ROOT, check, model_from_text, run_program

QWEN_CACHE = 48
# Real exports without their weights, and the shapes of their inputs on a server.
HEAVY = {
    "diffusion_unet": [(8, 4, 128, 128), (1,), (8, 77, 768)],
    "vae_decoder": [(4, 4, 64, 64)],
    "unet3d": [(4, 1, 128, 128, 128)],
    "qwen_prefill": [(1, 8192), (1, 8208), (1, 8192), *[(1, 2, 16, 64)] * QWEN_CACHE],
}


def reshuffled(times, shape):
    steps = " ".join(f"r{i} = Reshape(x{i}, turned) x{i + 1} = Transpose<perm=[0,2,1]>(r{i})" for i in range(times))
    text = f"g (float[{shape}] x0) => (float[] x{times}) {{ shape = Shape(x0) turned = Gather(shape, order) {steps} }}"
    return model_from_text(text, initializers={"order": i64([0, 2, 1])})


@pytest.mark.parametrize(("times", "height", "width"), [(3, 224, 300), (16, 16, 24), (60, 7, 5)])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_chain_of_reshapes_and_transposes(device, times, height, width, is_static):
    model = reshuffled(times, f"1,{height},{width}" if is_static else "B,H,W")
    check(model, {"x0": ramp(1, height, width)}, device, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "reader", "more"),
    [
        ("B,H,W", "Neg", []),
        ("1,7,5", "Neg", []),
        ("B,H,W", "Softmax", []),
        ("B,H,W", "MatMul", ["x0"]),
        ("B,H,W", "NonZero", []),
    ],
)
def test_the_real_nvrtc_compiles_a_long_chain_quickly(shape, reader, more, tmp_path):
    model = reshuffled(16, shape)
    model.graph.node.append(onnx.helper.make_node(reader, ["x16", *more], ["y"]))
    model.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info("y"))
    onnx.save(model, tmp_path / "model.onnx")
    real_nvrtc = os.environ | {"STEPPE_NVRTC": "", "STEPPE_CACHE_DIR": str(tmp_path / "cache")}
    command = [PROGRAM, "explain", tmp_path / "model.onnx", "--target", "sm_90", "--compile"]
    assert subprocess.run(command, env=real_nvrtc, capture_output=True, timeout=20).returncode == 0


def test_one_element_of_such_a_chain(device):
    model = reshuffled(16, "B,H,W")
    model.graph.initializer.append(onnx.numpy_helper.from_array(i64([[0, -3, 5]]), "place"))
    model.graph.node.append(onnx.helper.make_node("GatherND", ["x16", "place"], ["y"]))
    model.graph.output[0].name = "y"
    check(model, {"x0": ramp(1, 16, 24)}, device, rtol=0, atol=0)


@pytest.mark.parametrize("shape", ["B,H,W,320", "1,56,56,320"])
def test_group_norm_with_the_channels_last(device, shape):
    model = model_from_text(
        f"""g (float[{shape}] x) => (float[] y) {{
        planes = Transpose<perm=[0,3,1,2]>(x)
        shape = Shape(planes)
        rows = Reshape(planes, groups)
        normal = InstanceNormalization(rows, scale, bias)
        back = Reshape(normal, shape)
        last = Transpose<perm=[0,2,3,1]>(back)
        y = Add(x, last) }}""",
        initializers={"groups": i64([0, 32, -1]), "scale": noise(32), "bias": noise(32, seed=1)},
    )
    check(model, {"x": noise(1, 56, 56, 320)}, device, atol=1e-4)


def test_a_chain_of_remainders_on_the_host(device):
    steps = " ".join(f"p{i} = Mul(n{i}, factor) n{i + 1} = Mod(p{i}, modulus)" for i in range(8))
    model = model_from_text(
        f"g (float[N] x) => (int64[1] n8) {{ n0 = Shape(x) {steps} }}",
        initializers={"factor": i64([48272]), "modulus": i64([1 << 20 | 2])},
    )
    check(model, [{"x": np.zeros(n, np.float32)} for n in (1, 977, 100_000)], device)


def overhanging(step, padding=999):
    """Only the first row is real. In the padding, where nothing is read, the row's number times `step` is divided."""
    return model_from_text(
        """g (float[H,W] x) => (float[] y) {
        turned = Transpose(x)
        flat = Reshape(turned, flatten)
        first = Slice(flat, zero, end, zero, step)
        y = Pad(first, pads) }""",
        initializers={
            "flatten": i64([-1]),
            "zero": i64([0]),
            "end": i64([2**62]),
            "step": i64([step]),
            "pads": i64([0, padding]),
        },
    )


def test_the_emulator_traps_a_wrap(gpu):
    if not is_emulated(gpu):
        pytest.skip("a real GPU wraps")
    code = "import sys, numpy, steppe\n"
    code += "session = steppe.InferenceSession(sys.stdin.buffer.read(), providers=['CUDAExecutionProvider'])\n"
    code += "session.run(None, {'x': numpy.zeros((3, 5), numpy.float32)})"
    done = subprocess.run(
        [sys.executable, "-c", code], input=overhanging(2**30).SerializeToString(), capture_output=True
    )
    assert b"an index wrapped on its way to a division" in done.stderr


def test_the_cpu_traps_a_wrap_only_when_asked(tmp_path):
    onnx.save(overhanging(2**48, 2**16), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=ramp(3, 5, start=1))
    arguments = ["run", tmp_path / "model.onnx", "--input", tmp_path / "x.npz", "--device", "cpu"]
    done = run_program(*arguments, env={"STEPPE_TRAP_WRAPS": "1"})
    assert done.returncode == -signal.SIGABRT and "an index wrapped on its way to a division" in done.stderr
    assert run_program(*arguments, "--output", tmp_path, env={"STEPPE_TRAP_WRAPS": "0"}).returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), [1] + [0] * 2**16)


def greatest_index(folder, shapes, chip="sm_90", precision="fp16"):
    """The greatest magnitude that any kernel divides or compares, by index_ranges.cpp."""
    arguments = [folder / "model.onnx", chip, precision, *("x".join(map(str, shape)) for shape in shapes)]
    done = subprocess.run([ROOT / "build" / "tests" / "index_ranges", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return max(int(line.split()[3]) for line in done.stdout.splitlines())


def test_the_bounds_see_an_index_that_would_wrap(tmp_path):
    onnx.save(overhanging(2**30), tmp_path / "model.onnx")
    assert greatest_index(tmp_path, [(3, 5)]) == 999 * 2**30


@pytest.mark.parametrize("name", HEAVY)
def test_a_heavy_models_indices_fit_32_bits(name, tmp_path):
    without_weights(GRAPHS / f"{name}.onnx.xz", tmp_path)
    assert 2**20 < greatest_index(tmp_path, HEAVY[name]) < 2**31


@pytest.mark.parametrize("name", sorted(path.name.split(".")[0] for path in SKELETONS.glob("*.xz")))
def test_an_architectures_indices_fit_32_bits(name, tmp_path):
    """On its largest case, at 32 times the batch where the file leaves that open."""
    model = without_weights(SKELETONS / f"{name}.onnx.xz", tmp_path)
    feed = max(feeds(name, model).values(), key=lambda case: sum(array.size for array in case.values()))
    declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    shapes = [
        (array.shape[0] * 32, *array.shape[1:]) if array.ndim and not declared[key][0].dim_value else array.shape
        for key, array in feed.items()
    ]
    chip, precision = ("sm_90", "fp16") if len(name) % 2 else ("sm_89", "tf32")
    assert 0 < greatest_index(tmp_path, shapes, chip, precision) < 2**31

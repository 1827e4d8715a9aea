"""`steppe compile` fills a cache with no GPU in sight, and a session that is given that cache compiles nothing."""

import json
import os
import re

import numpy as np
import onnx
import pytest

import steppe
from conftest import EMULATED_CHIPS
from steppe import errors
from support import model_from_text, open_session, raises, random_array, run_program

pytestmark = pytest.mark.parametrize("device", ["cuda"])

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "STEPPE_HOST_GPU": ""}
NETWORK = model_from_text(
    """g (float[N,16,H,W] x) => (float[] y) {
        [conv] c = Conv<pads=[1,1,1,1]>(x, w)
        r = Relu(c)
        p = GlobalAveragePool(r)
        f = Flatten(p)
        m = MatMul(f, v)
        y = Softmax(m)
    }""",
    initializers={"w": random_array((16, 16, 3, 3)), "v": random_array((16, 8))},
)
BRANCH = model_from_text("""g (float[N] x) => (float[] y) <float zero = {0}> {
    total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (float[] p) { p = Exp(x) },
        else_branch = b () => (float[] q) { q = Neg(x) }>
}""")
# Models that have several plans, and calls that reach them.
UNUSUAL = {
    "a guard on a shape": (
        "g (float[N,M] x, int64[K] axes) => (float[] y) { [drop] s = Squeeze(x, axes)  y = Softmax<axis=0>(s) }",
        [{"x": random_array((1, 5)), "axes": np.int64([0])}],
    ),
    "a guard on a flag": (
        "g (float[N,M] x) => (float[] y) { [drop] s = Squeeze(x)  y = Softmax<axis=0>(s) }",
        [{"x": random_array((1, 5))}, {"x": random_array((3, 5))}],
    ),
    "a guard on data": (
        """g (float[2,3] x, float[1] k) => (float[] y) {
            a = Cast<to=7>(k)  [sum] y = ReduceSum(x, a) }""",
        [{"x": random_array((2, 3)), "k": np.float32([axis])} for axis in (0, 1)],
    ),
    "a guard on a random model's data": (
        """g (float[2,3] x, int64[1] k) => (float[] y) {
            r = RandomUniformLike(x)  m = ReduceMax<keepdims=0>(r)  f = Floor(m)  i = Cast<to=7>(f)  a = Add(k, i)
            y = ReduceSum(r, a) }""",
        [{"x": random_array((2, 3)), "k": np.int64([1])}],
    ),
    "an open rank": ("g (float[] x) => (float[] y) { y = Softmax<axis=0>(x) }", [{"x": random_array((2, 3))}]),
    "one name for two extents": (
        "g (float[N] x, float[N] z) => (float[] y) { y = Add(x, z) }",
        [{"x": random_array((4,)), "z": random_array((1,))}],
    ),
    "a replaced default": (
        "g (float[N] x, float z) => (float[] y) <float z = {2}> { y = Mul(x, z) }",
        [{"x": random_array((4,)), "z": np.array(3, np.float32)}],
    ),
}


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chip_of(gpu):
    return re.search(rf"^{gpu} .*, (sm_\d+),", run_program("info").stdout, re.MULTILINE)[1]


def fill(model, *flags, gpu="cuda:0"):
    onnx.save(model, "model.onnx")
    result = run_program("compile", "model.onnx", "--target", chip_of(gpu), "--cache", "cache", *flags, env=NO_GPU)
    assert result.returncode == 0, result.stderr
    return result


def compiled_by_a_session(*flags, gpu="cuda:0", env=None):
    """At load and in its calls, in a new process."""
    result = run_program(
        "bench", "model.onnx", "--device", gpu, "--cache", "cache", "--seconds=0", "--json", *flags, env=env
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    return report["kernels_compiled"] + report["kernels_compiled_after_load"]


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.iterdir()]}


def test_a_session_compiles_nothing_and_writes_nothing(gpu, tmp_path):
    flags = ["--precision", "fp16"]
    assert re.search(r"Kernels +[1-9]\d* compiled, 0 there already", fill(NETWORK, *flags, gpu=gpu).stdout)
    again = fill(NETWORK, *flags, gpu=gpu)
    assert re.search(r"Kernels +0 compiled, [1-9]\d* there already", again.stdout)
    assert again.stderr == ""

    cache = tmp_path / "cache"
    before = contents(cache)
    cache.chmod(0o555)
    try:
        assert compiled_by_a_session(*flags, "--shape", "1x16x4x4", gpu=gpu) == 0
    finally:
        cache.chmod(0o755)
    assert contents(cache) == before


@pytest.mark.skipif(not EMULATED_CHIPS, reason="only the emulator can pose as other cards")
@pytest.mark.parametrize("chip", ["sm_89", "sm_90"])
def test_the_cache_serves_cards_that_choose_other_tiles(chip, tmp_path):
    weights = {"v": random_array((128, 256))}
    model = model_from_text("g (float[1024,128] x) => (float[] y) { y = MatMul(x, v) }", initializers=weights)
    onnx.save(model, "model.onnx")

    def kernels(*command, folder, card=""):
        result = run_program(*command, "model.onnx", env={"STEPPE_HOST_GPU": card, "STEPPE_CACHE_DIR": folder})
        assert result.returncode == 0, result.stderr
        return frozenset(os.listdir(tmp_path / folder))

    needs = {kernels("explain", "--compile", folder=f"of{count}", card=f"{chip}:{count}") for count in (8, 58, 144)}
    assert len(needs) > 1
    assert frozenset().union(*needs) <= kernels("compile", "--target", chip, folder="ahead")


def test_the_cache_serves_drivers_with_and_without_conditional_nodes():
    fill(BRANCH)
    for lacks_them in "01":
        assert compiled_by_a_session("--shape", "5", env={"STEPPE_NO_CONDITIONAL_NODES": lacks_them}) == 0


@pytest.mark.parametrize("name", UNUSUAL)
def test_examples_bring_the_plans_of_their_calls(name, tmp_path):
    text, feeds = UNUSUAL[name]
    flags = []
    for number, feed in enumerate(feeds):
        folder = tmp_path / f"case{number}"
        folder.mkdir()
        for key, array in feed.items():
            np.save(folder / key, array)
        flags += ["--inputs", folder]
    result = fill(model_from_text(text), *flags)
    assert ("other values than the examples' may compile" in result.stderr) == ("guard" in name and "flag" not in name)
    assert compiled_by_a_session(*flags) == 0


def test_the_steps_of_an_unrolled_recurrence_share_their_kernels(device):
    def unrolled(steps):
        body = "".join(
            f"i{t} = Constant<value_int={t}>()  x{t} = Gather<axis=1>(x, i{t})  a{t} = Add(h{t}, x{t})"
            f"  h{t + 1} = MatMul(a{t}, w)  "
            for t in range(steps)
        )
        text = f"g (float[N,30,32] x, float[N,32] h0) => (float[N,32] h{steps}) {{ {body} }}"
        return model_from_text(text, initializers={"w": np.roll(np.eye(32, dtype=np.float32), 1, 0)})

    compilations = [steppe.explain(unrolled(steps).SerializeToString())["compilations"] for steps in (15, 30)]
    assert compilations[0] == compilations[1]
    x = np.random.default_rng(0).integers(-9, 9, (2, 30, 32)).astype(np.float32)
    (state,) = open_session(unrolled(30), device).run(None, {"x": x, "h0": x[:, 0].copy()})
    assert np.array_equal(state, sum(np.roll(x[:, max(t, 0)], max(t, 0) - 30, 1) for t in range(-1, 30)))


def test_a_guard_without_an_example_is_named():
    result = fill(model_from_text(UNUSUAL["a guard on a shape"][0]))
    assert 'Squeeze "drop"' in result.stderr
    assert "Its first call will compile" in result.stderr
    np.save("x.npy", random_array((1, 5)))
    np.save("axes.npy", np.int64([0]))
    assert compiled_by_a_session("--input", "x=x.npy", "--input", "axes=axes.npy") > 0


@pytest.mark.parametrize("flag", [False, True])
def test_both_sides_of_a_guard_on_a_flag_need_no_example(flag):
    model = model_from_text("""g (float[2,3] x, bool[1] flag) => (float[] y) {
        y = If(flag) <then_branch = a () => (float[] p) { p = Exp(x) },
                      else_branch = b () => (float[] q) { q = ReduceSum<keepdims=0>(x) }>
    }""")
    assert fill(model).stderr == ""
    np.save("x.npy", random_array((2, 3)))
    np.save("flag.npy", np.array([flag]))
    assert compiled_by_a_session("--input", "x=x.npy", "--input", "flag=flag.npy") == 0


@pytest.mark.parametrize("last", ["Neg", "ReduceSum"], ids=["stored", "only computed"])
def test_an_example_too_large_for_32_bit_indices_brings_wide_kernels(last):
    model = model_from_text(f"g (float[N,1] x) => (float[] y) {{ t = Transpose(x)  a = Add(x, t)  y = {last}(a) }}")
    content = model.SerializeToString()
    steppe.compile_kernels(content, cache_dir="cache", examples={"x": np.zeros((50_000, 1), np.float32)})
    onnx.save(model, "model.onnx")
    assert compiled_by_a_session("--shape", "3x1", env={"STEPPE_WIDE_INDICES": "1"}) == 0


def test_python_fills_a_cache_for_several_chips_and_kept_nodes():
    onnx.save(NETWORK, "model.onnx")
    options = {"cache_dir": "cache", "precision": "fp16", "keep_fp32": "conv"}
    first = steppe.compile_kernels("model.onnx", **options)
    assert first == {
        "cache_dir": "cache",
        "kernels_from_cache": 0,
        "guards": [],
        "kernels_compiled": first["kernels_compiled"],
    }
    both = steppe.compile_kernels("model.onnx", target=[chip_of("cuda:0"), "sm_87"], **options)
    assert both["kernels_from_cache"] == first["kernels_compiled"] > 0
    assert both["kernels_compiled"] > 0
    assert compiled_by_a_session("--precision=fp16", "--keep-fp32=conv", "--shape", "1x16x4x4") == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cache cache", "name a target, such as sm_89, since no GPU is usable here"),
        ("--cache cache --target sm89", 'Did you mean "sm_89"?'),
        ("--cache cache --target cpu", 'the target "cpu" is not one of the chips sm_75'),
        ("--cache cache --target sm_89 --keep-fp32 none", '"none"'),
        ("--cache model.onnx --target sm_89", 'cannot make the folder "model.onnx"'),
    ],
)
def test_a_wrong_argument_is_named(flags, message, tmp_path):
    onnx.save(BRANCH, "model.onnx")
    result = run_program("compile", "model.onnx", *flags.split(), env=NO_GPU)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert not (tmp_path / "cache").exists()


def test_an_entry_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPPE_COMPILE_BATCH_MS", "0")  # A lost batch's kernels may be regrouped under other names.
    fill(BRANCH)
    entry = next((tmp_path / "cache").glob("*.cubin"))
    entry.unlink()
    entry.mkdir()
    with raises(errors.NoSuchFile, f'cannot write "cache{os.sep}{entry.name}"'):
        steppe.compile_kernels("model.onnx", cache_dir="cache")


def test_an_open_rank_needs_an_example():
    with raises(errors.InvalidArgument, 'depend on the rank of input "x"'):
        steppe.compile_kernels(model_from_text(UNUSUAL["an open rank"][0]).SerializeToString(), target="sm_89")

"""The mma.sync kernel's tiles, bands, split-K and cost model, and its registers on the chips that have few."""

import re
import subprocess

import numpy as np
import pytest

import steppe
from operator_cases import is_emulated, model_of, op
from support import ROOT, model_from_text, onnxruntime_outputs, open_session, spilled_bytes


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(np.float32)


def product(k, n):
    text = f"g (float[M,{k}] x, float[M,{n}] r) => (y) {{ p = MatMul(x, w)  q = Add(p, b)  y = Add(q, r) }}"
    return model_from_text(text, initializers={"w": whole(k, n), "b": whole(n)})


def force(model, gpu, precision, monkeypatch):
    monkeypatch.setenv("STEPPE_NO_HOPPER_KERNELS", "1")
    monkeypatch.setenv("STEPPE_TILE", "0")
    return open_session(model, gpu, precision)


# For each emulated chip: the precision, N, and the forced numbers. Those count through five tiles where N is 192 on
# sm_90 and else through four, and then again with K split in two and in three.
SAMPLES = {"cuda:0": ("fp16", 192, [3, 9, 12]), "cuda:1": ("tf32", 132, [3, 10]), "cuda:2": ("fp16", 136, [2, 7])}


@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
def test_every_tile_and_split_gives_the_exact_product(gpu, precision, monkeypatch):
    sampled, n, numbers = SAMPLES[gpu]
    if is_emulated(gpu) and precision != sampled:
        pytest.skip("not in an emulated GPU's sample")
    k, rows = (776, [37]) if is_emulated(gpu) else (4104, [1, 37, 1300, 4500])
    model = product(k, n)
    session = force(model, gpu, precision, monkeypatch)
    for m in rows:
        feed = {"x": whole(m, k, seed=1), "r": whole(m, n, seed=1)}
        (expected,) = onnxruntime_outputs(model, feed)
        for number in numbers if is_emulated(gpu) else range(40):
            monkeypatch.setenv("STEPPE_TILE", str(number))
            assert np.array_equal(session.run(None, feed)[0], expected), f"{m} rows with tile {number}"


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("turns_a", "turns_b"), [(True, False), (False, False), (True, True)])
def test_operands_whose_lines_lie_side_by_side_give_the_exact_product(gpu, turns_a, turns_b, dtype, monkeypatch):
    precision, n, numbers = SAMPLES[gpu]
    if is_emulated(gpu) and (precision == "fp16") != (dtype == np.float16):
        pytest.skip("not in an emulated GPU's sample")
    m, k = (136, 136) if is_emulated(gpu) else (1304, 1032)
    if turns_a and not turns_b:
        k -= 3  # Neither has vectors along K.
    a, b = whole(2, m, k), whole(2, k, n)
    turned = {"x": turns_a, "w": turns_b}
    feed = {"x": a.mT if turns_a else a, "w": b.mT if turns_b else b}
    feed = {name: np.ascontiguousarray(value, dtype) for name, value in feed.items()}
    call = op("MatMul", *(op("Transpose", name, perm=[0, 2, 1]) if turned[name] else name for name in feed))
    model, _ = model_of([call], {name: (dtype, ["B", *value.shape[1:]]) for name, value in feed.items()}, 20)
    assert len(steppe.explain(model.SerializeToString(), target="sm_89")["kernels"]) == 1
    session = force(model, gpu, "tf32", monkeypatch)
    for number in [0, 1, *numbers] if is_emulated(gpu) else range(20):
        monkeypatch.setenv("STEPPE_TILE", str(number))
        assert np.array_equal(session.run(None, feed)[0], a @ b), f"tile {number}"


@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
def test_rows_of_any_length_are_stored_through_shared_memory(gpu, precision, monkeypatch):
    sampled, _, numbers = SAMPLES[gpu]
    if is_emulated(gpu) and precision not in (sampled, "fp32"):
        pytest.skip("not in an emulated GPU's sample")
    k = 520 if is_emulated(gpu) else 1032
    model = model_from_text(f"""g (float[B,M,{k}] x, float[B,N,{k}] w, float[N] b, float[B,M,N] r) => (y) {{
        t = Transpose<perm=[0,2,1]>(w)  p = MatMul(x, t)  q = Add(p, b)  y = Add(q, r) }}""")
    session = force(model, gpu, precision, monkeypatch)
    for m, n in [(70, 99)] if is_emulated(gpu) else [(1, 1), (70, 99), (517, 771)]:
        x, w, b, r = whole(2, m, k), whole(2, n, k, seed=1), whole(n), whole(2, m, n)
        for number in [0, 1, *numbers] if is_emulated(gpu) else range(20):
            monkeypatch.setenv("STEPPE_TILE", str(number))
            (y,) = session.run(None, {"x": x, "w": w, "b": b, "r": r})
            assert np.array_equal(y, x @ w.mT + b + r), f"{m} by {n} with tile {number}"


def test_bands_cover_each_matrix_of_a_stack_whose_depth_is_split(monkeypatch):
    """Ten tiles along M make a whole band and a part of one."""
    model = model_from_text("g (float[2,M,K] x, float[2,K,37] w) => (y) { y = MatMul(x, w) }")
    session = force(model, "cuda", "fp32", monkeypatch)
    for number, m, k in [(0, 300, 5), (0, 256, 3), (3, 33, 515), (0, 4, 0)]:
        monkeypatch.setenv("STEPPE_TILE", str(number))
        x, w = whole(2, m, k), whole(2, k, 37)
        assert np.array_equal(session.run(None, {"x": x, "w": w})[0], x @ w)


@pytest.mark.parametrize(("depth", "least_splits"), [(8192, 2), (40_001, 17)])
def test_a_deep_product_with_few_results_is_split_and_gives_equal_bits(depth, least_splits, monkeypatch, tmp_path):
    monkeypatch.setenv("STEPPE_TRACE", str(tmp_path / "trace"))
    generator = np.random.default_rng(0)
    x, w = generator.standard_normal((3, depth), np.float32), generator.standard_normal((depth, 24), np.float32)
    model = model_from_text(f"g (float[3,{depth}] x) => (y) {{ p = MatMul(x, w)  y = Relu(p) }}", initializers={"w": w})
    session = open_session(model, "cuda", "fp32")
    first, *others = (session.run(None, {"x": x})[0] for _ in range(3))
    del session
    assert int(re.search(r"split-K (\d+)", (tmp_path / "trace").read_text())[1]) >= least_splits
    np.testing.assert_allclose(first, np.maximum(x.astype(np.float64) @ w, 0), atol=1e-3)
    assert all(np.array_equal(first, other) for other in others)


# A padded convolution with a residual, and attention.
DEMANDING = """
g ({type}[N,H,W,256] image, {type}[B,4,70,64] q, {type}[1,1,70,70] mask) => (features, attended) {{
    planes = Transpose<perm=[0,3,1,2]>(image)
    sums = Conv<pads=[1,1,1,1]>(planes, filters, bias)
    totals = Add(sums, planes)
    features = Transpose<perm=[0,2,3,1]>(totals)
    keys = Transpose<perm=[0,1,3,2]>(q)
    scores = MatMul(q, keys)
    masked = {masking}
    weights = Softmax(masked)
    attended = MatMul(weights, q)
}}"""


@pytest.mark.parametrize(
    ("chip", "precision", "masked"), [(75, "fp16", False), (86, "tf32", True), (89, "fp16", True), (120, "fp16", False)]
)
def test_no_kernel_spills_registers(chip, precision, masked, tmp_path):
    name, dtype = ("float16", np.float16) if precision == "fp16" else ("float", np.float32)
    text = DEMANDING.format(type=name, masking="Add(scores, mask)" if masked else "Identity(scores)")
    weights = {"filters": np.ones((256, 256, 3, 3), dtype), "bias": np.ones(256, dtype)}
    spills = spilled_bytes(
        model_from_text(text, initializers=weights), chip, precision, "Sm80(Config|Attention)", tmp_path
    )
    assert any("Attention" in kernel for kernel in spills)
    assert any(", 4, 8, " in kernel for kernel in spills), "no tile gives a warp 64 by 64"
    assert spills == dict.fromkeys(spills, 0)


@pytest.mark.parametrize(("chip", "dtype"), [(90, np.float16), (89, np.float32)])
def test_a_gram_matrix_spills_no_registers(chip, dtype, tmp_path):
    call = op("MatMul", op("Transpose", "x", perm=[0, 2, 1]), "x")
    model, _ = model_of([call], {"x": (dtype, ["B", "L", 768])}, 20)
    assert set(spilled_bytes(model, chip, "tf32", "Sm80Config", tmp_path).values()) == {0}


def test_a_calibration_recovers_the_best_tiles_from_another_cards_weights():
    printed = subprocess.check_output([ROOT / "build/tests/calibration_fit"], text=True)
    before, after, unseen = map(float, printed.split())
    assert before > 0.05
    assert max(after, unseen) < 0.02

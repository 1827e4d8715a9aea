"""The attention kernels on heads of any size, and masks whose hidden blocks they skip. Each tile is forced in turn."""

import csv

import numpy as np
import pytest

import steppe
from conftest import EMULATED_CHIPS
from operator_cases import f32, i64, is_emulated, model_of, op
from support import assert_close, onnxruntime_outputs, open_session, outputs_of_the_program, random_array

LEAST = np.finfo(np.float32).min


def attention(adjust=lambda scores: scores, k="k", v="v", scale=0.125, zeroes_nans=False):
    scores = op("Mul", op("MatMul", "q", op("Transpose", k, perm=[0, 1, 3, 2])), f32(scale))
    weights = op("Softmax", adjust(scores), axis=-1)
    return op("MatMul", op("Where", op("IsNaN", weights), f32(0), weights) if zeroes_nans else weights, v)


def operands(batch, heads, queries, keys, size, value_size=None, key_heads=None):
    key_heads = key_heads or heads
    shapes = [
        (batch, heads, queries, size),
        (batch, key_heads, keys, size),
        (batch, key_heads, keys, value_size or size),
    ]
    return {name: random_array(shape, seed=ord(name)) for name, shape in zip("qkv", shapes, strict=True)}


def model_for(call, feed):
    """The batch and both lengths are open."""
    names = {feed["q"].shape[2]: "Q", feed["k"].shape[2]: "K"}
    inputs = {name: (x.dtype, [names.get(extent, extent) for extent in x.shape]) for name, x in feed.items()}
    return model_of([call], inputs, 21)[0]


def plan_of(model, target="sm_90", precision="fp16"):
    return steppe.explain(model.SerializeToString(), target=target, precision=precision)["kernels"]


def check(call, feeds, gpu, monkeypatch, precision="fp16", expected=None):
    model = model_for(call, feeds[0])
    assert [kernel["kind"] for kernel in plan_of(model, precision=precision)].count("attention") == 1
    tolerance = 2e-5 if precision == "fp32" else 5e-3
    expected = expected or [onnxruntime_outputs(model, feed) for feed in feeds]
    monkeypatch.setenv("STEPPE_TILE", "0")
    session = open_session(model, gpu, precision)
    for tile in range(2 if precision == "fp32" else 3 if gpu == "cuda:0" else 1):
        monkeypatch.setenv("STEPPE_TILE", str(tile))
        for feed, wanted in zip(feeds, expected, strict=True):
            assert_close(session.run(None, feed), wanted, tolerance, tolerance, [f"with tile {tile}"])


@pytest.mark.parametrize(
    ("size", "value_size"),
    [(16, 16), (40, 40), (64, 64), (80, 160), (128, 128), (256, 256), (203, 301), (280, 136), (512, 512)],
)
@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
def test_heads_of_any_size(gpu, size, value_size, precision, monkeypatch):
    sample = {"fp16": ["cuda:0"], "tf32": ["cuda:0", "cuda:1"][value_size <= 128 :], "fp32": ["cuda:1", "cuda:2"]}
    if is_emulated(gpu) and gpu not in sample[precision]:
        pytest.skip("not in an emulated GPU's sample")
    lengths = [(200, 270), (1, 1), (2500, 1300)]
    if is_emulated(gpu):
        lengths = [(70, 140) if precision == "fp32" and size > 128 else (200, 270), (1, 1)]
    feeds = [operands(1, 2, queries, keys, size, value_size) for queries, keys in lengths]
    check(attention(scale=size**-0.5), feeds, gpu, monkeypatch, precision)


@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
def test_no_keys_give_zeros(gpu, precision, monkeypatch):
    feeds = [operands(1, 2, 20, 0, 16)]
    check(attention(), feeds, gpu, monkeypatch, precision, expected=[[np.zeros((1, 2, 20, 16), np.float32)]])


def test_a_persistent_block_takes_several_tiles(gpu, monkeypatch):
    check(attention(), [operands(5, 29, 70, 130, 8)], gpu, monkeypatch)


def repeated(name):
    """Two heads serve six, in a batch of two."""
    shape = op("Concat", i64([2, 6]), op("Shape", name, start=2), axis=0)
    return op("Reshape", op("Expand", op("Unsqueeze", name, i64([2])), i64([1, 1, 3, 1, 1])), shape)


def test_grouped_heads_read_their_keys_in_place(gpu, monkeypatch):
    feed = operands(2, 6, 70, 150, 32, key_heads=2)
    call = attention(k=repeated("k"), v=repeated("v"))
    halves = {name: x.astype(np.float16) for name, x in feed.items()}
    half_call = op(
        "MatMul", op("Softmax", op("MatMul", "q", op("Transpose", repeated("k"), perm=[0, 1, 3, 2]))), repeated("v")
    )
    assert [kernel["kind"] for kernel in plan_of(model_for(half_call, halves))] == ["attention"]
    check(call, [feed], gpu, monkeypatch)


def test_large_grouped_heads_in_tf32(gpu, monkeypatch):
    call = attention(k=repeated("k"), v=repeated("v"))
    check(call, [operands(2, 6, 20, 45, 32, 136, key_heads=2)], gpu, monkeypatch, "tf32")


def visible(pattern, queries=290, keys=530):
    query, key = np.ogrid[keys - queries : keys, :keys]
    seen = {
        "causal": key <= query,
        "window": abs(key - query) < 40,
        "padding": (key < np.reshape([130, keys], (2, 1, 1, 1))),
        "left padding": (key <= query) & (key >= np.reshape([300, 0], (2, 1, 1, 1))),
        "scattered": (key // 64 % 4 == query // 64 % 4) & (key % 7 > 0),
    }[pattern]
    return seen.reshape((1,) * (4 - seen.ndim) + seen.shape)


SPELLINGS = {
    "added": (lambda scores: op("Add", scores, "mask"), lambda seen: np.where(seen, 0, LEAST).astype(np.float32)),
    "infinite": (lambda scores: op("Add", "mask", scores), lambda seen: np.where(seen, 0, -np.inf).astype(np.float32)),
    "chosen": (lambda scores: op("Where", "mask", scores, f32(-1e9)), lambda seen: seen),
    "filled and capped": (lambda scores: op("Where", "mask", f32(LEAST), op("Tanh", scores)), lambda seen: ~seen),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("pattern", ["causal", "window", "padding", "left padding", "scattered"])
def test_a_mask_gives_the_files_answer(gpu, pattern, spelling, monkeypatch):
    """Left padding hides every key from some queries."""
    if is_emulated(gpu) and (gpu == "cuda:2" or (gpu == "cuda:1" and spelling != "added")):
        pytest.skip("not in an emulated GPU's sample")
    adjust, encode = SPELLINGS[spelling]
    feed = operands(2, 1, 290, 530, 16) | {"mask": encode(visible(pattern))}
    check(attention(adjust, zeroes_nans=spelling == "infinite"), [feed], gpu, monkeypatch)


@pytest.mark.parametrize(("size", "value_size"), [(128, 72), (256, 256), (280, 320)])
def test_mma_sync_with_queries_in_shared_memory(gpu, size, value_size, monkeypatch):
    """The masks hide some tiles from half of a block's warps, and the first keys from whole blocks."""
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("not in an emulated GPU's sample")
    monkeypatch.setenv("STEPPE_NO_HOPPER_KERNELS", "1")
    adjust, encode = SPELLINGS["infinite"]
    feed = operands(2, 1, 150, 270, size, value_size)
    seen = [visible("causal", 150, 270), visible("scattered", 150, 270)]
    feed["mask"] = encode(np.concatenate(seen))
    check(attention(adjust, scale=size**-0.5, zeroes_nans=True), [feed], gpu, monkeypatch)


@pytest.mark.skipif(not EMULATED_CHIPS, reason="only the emulator can pose as a card of five multiprocessors")
def test_mma_sync_pairs_long_causal_tiles_with_short_ones(tmp_path):
    """Ten blocks share 17 tiles of queries."""
    adjust, encode = SPELLINGS["added"]
    feed = operands(1, 1, 1030, 1040, 8) | {"mask": encode(visible("causal", 1030, 1040))}
    model = model_for(attention(adjust), feed)
    machine = {"STEPPE_HOST_GPU": "sm_89:5", "STEPPE_TRACE": "trace.tsv"}
    assert_close(outputs_of_the_program(model, feed, tmp_path, machine), onnxruntime_outputs(model, feed), 5e-3, 5e-3)
    launches = csv.DictReader((tmp_path / "trace.tsv").read_text().splitlines()[1:], delimiter="\t")
    assert [launch["grid"] for launch in launches if launch["kind"] == "attention"] == ["10x1x1"]


@pytest.mark.parametrize(("precision", "value_size"), [("fp32", 16), ("tf32", 160)])
@pytest.mark.parametrize("pattern", ["window", "padding", "left padding"])
def test_a_mask_in_float32(gpu, pattern, precision, value_size, monkeypatch):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("not in an emulated GPU's sample")
    adjust, encode = SPELLINGS["infinite"]
    feed = operands(2, 1, 290, 530, 16, value_size) | {"mask": encode(visible(pattern))}
    check(attention(adjust, zeroes_nans=True), [feed], gpu, monkeypatch, precision)


@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (33, 67), (32, 320)])
def test_few_queries_over_many_keys(gpu, size, value_size, precision, monkeypatch):
    """The keys are split across blocks. The mask hides whole splits, a whole row, and all but one key of another."""
    if is_emulated(gpu) and gpu != "cuda:0" and (size, precision) != (64, "tf32"):
        pytest.skip("not in an emulated GPU's sample")
    keys = 4300
    key = np.arange(keys)
    feed = operands(1, 1, 20, keys, size, value_size)
    feed["mask"] = np.where((key // 64 % 9 > 4) | (key > 3900), feed["q"][..., :1] * 0, -np.inf).astype(np.float32)
    feed["mask"][0, 0, 3] = feed["mask"][0, 0, 4, :-1] = -np.inf
    feed["mask"][0, 0, 5, 2000], feed["mask"][0, 0, 6, 4000] = np.nan, np.inf
    call = attention(SPELLINGS["infinite"][0], zeroes_nans=True)
    check(call, [feed], gpu, monkeypatch, precision)


@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
def test_decoding_with_grouped_heads_over_a_long_cache(gpu, precision, monkeypatch):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("not in an emulated GPU's sample")
    feed = operands(2, 6, 1, 1301, 64, key_heads=2)
    check(attention(k=repeated("k"), v=repeated("v")), [feed], gpu, monkeypatch, precision)


@pytest.mark.parametrize("size", [64, 256, 512])
@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_86", "sm_90"])
def test_memory_is_linear_in_the_length(target, precision, size):
    model = model_for(attention(), operands(1, 1, 30, 40, size)).SerializeToString()
    plan = steppe.explain(model, target=target, precision=precision, shapes=dict.fromkeys("qkv", (1, 1, 65536, size)))
    assert plan["unfused_attention"] == []
    assert plan["arena_bytes"] < 3 * 65536 * size * 4


def test_a_tile_may_start_at_any_block(gpu, monkeypatch):
    """One starts at the last of the 32 blocks that a warp looks at together, and one at the last block of all."""
    seen = np.isin(np.arange(4300) // 64, [1, 31, 32, 33, 36, 65, 67])
    feed = operands(1, 1, 70, 4300, 8) | {"mask": SPELLINGS["added"][1](seen)}
    check(attention(SPELLINGS["added"][0]), [feed], gpu, monkeypatch)


def test_a_bias_beside_the_mask_is_applied_in_every_block(gpu, monkeypatch):
    feed = operands(2, 2, 290, 530, 16) | {"mask": SPELLINGS["added"][1](visible("causal"))}
    feed["bias"] = random_array((2, 2, 290, 530))
    call = attention(lambda scores: op("Add", op("Add", scores, op("Neg", "bias")), "mask"))
    check(call, [feed], gpu, monkeypatch)


TABLE = op("Transpose", op("Gather", random_array((9, 2), seed=5) * 3, "buckets"), perm=[0, 3, 1, 2])
BIASED = {
    "joined by a sum": op("Add", TABLE, op("Where", "mask", f32(0), f32(LEAST))),
    "joined by a choice": op("Where", "mask", TABLE, f32(LEAST)),
}


def biased_operands(size=16, value_size=None, queries=70, keys=290):
    buckets = np.random.default_rng(0).integers(9, size=(1, queries, keys))
    mask = visible("left padding", queries, 530)[..., -keys:] & (np.arange(keys) < np.reshape([90, keys], (2, 1, 1, 1)))
    return operands(2, 2, queries, keys, size, value_size) | {"buckets": buckets, "mask": mask}


@pytest.mark.parametrize(
    ("spelling", "precision", "sizes"),
    [
        ("joined by a sum", "fp16", (16, 16)),
        ("joined by a choice", "fp16", (16, 128)),
        ("joined by a choice", "tf32", (16, 160)),
        ("joined by a sum", "fp32", (16, 16)),
    ],
)
def test_a_bias_for_each_head_joined_to_a_mask(gpu, spelling, precision, sizes, monkeypatch):
    """As in T5. Some queries see no key."""
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("not in an emulated GPU's sample")
    call = attention(lambda scores: op("Add", scores, BIASED[spelling]))
    check(call, [biased_operands(*sizes), biased_operands(*sizes, queries=3, keys=77)], gpu, monkeypatch, precision)


@pytest.mark.parametrize("spelling", BIASED)
def test_a_bias_is_stored_once_for_the_whole_batch(spelling):
    feed = biased_operands()
    model = model_for(attention(lambda scores: op("Add", scores, BIASED[spelling])), feed)
    stored = [kernel["output"] for kernel in plan_of(model)]
    assert "float32[1,2,Q,32*((K+31)/32)]" in stored
    assert not [output for output in stored if "[2,2,Q,K]" in output or "[2,Q,K,2]" in output]


def test_a_bias_mixed_from_weights_is_left_out_of_the_masks_blocks():
    """As in BEiT, which resizes its table."""
    table = op("Gather", op("Mul", random_array((99, 2)), f32(2)), np.arange(70 * 290).reshape(1, 70, 290) % 99)
    bias = op("Add", op("Transpose", table, perm=[0, 3, 1, 2]), "mask")
    feed = operands(3, 2, 70, 290, 16) | {"mask": random_array((3, 1, 1, 290))}
    model, _ = model_of([attention(lambda s: op("Add", s, bias))], {k: (x.dtype, x.shape) for k, x in feed.items()}, 21)
    assert [kernel["output"] for kernel in plan_of(model)][-2:] == ["int32[3,1,1,5]", "float32[3,2,70,16]"]


@pytest.mark.parametrize("queries", [3, 20])
def test_a_nan_among_the_values_survives_a_cleared_softmax(gpu, queries):
    feed = operands(2, 1, queries, 80, 16) | {"mask": np.zeros((2, 1, 1, 80), np.float32)}
    feed["mask"][..., 75] = feed["v"][1, 0, 9, 2] = np.nan
    model = model_for(attention(SPELLINGS["added"][0], zeroes_nans=True), feed)
    assert_close(open_session(model, gpu, "tf32").run(None, feed), onnxruntime_outputs(model, feed), 0, 0)


def test_flipped_keys_are_copied_for_hopper_alone():
    flipped = op("Slice", "k", i64([-1]), i64([-(2**62)]), i64([2]), i64([-1]))
    model = model_for(attention(k=flipped), operands(2, 2, 70, 90, 16))
    counts = [len(plan_of(model, target, "tf32")) for target in ("sm_90", "sm_89")]
    assert counts == [2, 1]


def test_hidden_blocks_are_not_read(gpu, monkeypatch):
    feed = operands(2, 2, 290, 530, 16) | {"mask": SPELLINGS["added"][1](visible("padding"))}
    call = attention(SPELLINGS["added"][0])
    expected = onnxruntime_outputs(model_for(call, feed), feed)
    feed["k"][0, :, 256:] = feed["v"][0, :, 256:] = np.nan
    check(call, [feed], gpu, monkeypatch, expected=[expected])
    check(call, [feed], gpu, monkeypatch, "fp32", expected=[expected])


def test_a_mask_that_is_a_formula_is_never_stored():
    def positions(name):
        return op("Range", i64(0), op("Gather", op("Shape", name), i64(2)), i64(1))

    distance = op("Abs", op("Sub", positions("k"), op("Unsqueeze", positions("q"), i64([1]))))
    call = attention(lambda scores: op("Where", op("Less", distance, i64(64)), scores, f32(LEAST)))
    model = model_for(call, operands(1, 2, 300, 400, 16)).SerializeToString()
    shapes = dict.fromkeys("qkv", (1, 2, 16384, 16))
    assert steppe.explain(model, target="sm_90", precision="fp16", shapes=shapes)["arena_bytes"] < 16384**2 // 32


def test_layers_share_a_masks_blocks():
    def layer(x):
        scores = op("Add", op("MatMul", x, op("Transpose", "k", perm=[0, 1, 3, 2])), "mask")
        return op("MatMul", op("Softmax", scores), "v")

    feed = operands(1, 2, 290, 530, 16) | {"mask": np.zeros((1, 1, 290, 530), np.float32)}
    kernels = plan_of(model_for(layer(layer(layer("q"))), feed))
    credited = {"attention": [], "row": []}
    for kernel in kernels:
        credited.get(kernel["kind"], []).append([node["op_type"] for node in kernel["nodes"]])
    assert credited["row"] == [["Add"], ["Add"]]
    assert [(nodes.count("Add"), nodes.count("Softmax")) for nodes in credited["attention"]] == [(1, 1)] * 3


def test_halves_that_a_float32_mask_widens_multiply_as_halves(gpu, monkeypatch):
    scores = op("Cast", op("MatMul", "q", op("Transpose", "k", perm=[0, 1, 3, 2])), to=1)
    call = op("MatMul", op("Softmax", op("Add", scores, "mask")), op("Cast", "v", to=1))
    feed = {name: (x / 2).astype(np.float16) for name, x in operands(1, 2, 290, 530, 16).items()}
    feed["mask"] = SPELLINGS["infinite"][1](visible("causal"))
    assert (
        steppe.explain(model_for(call, feed).SerializeToString(), target="sm_90")["kernels"][-1]["detail"]
        == "float16 wgmma"
    )
    check(call, [feed], gpu, monkeypatch, "tf32")

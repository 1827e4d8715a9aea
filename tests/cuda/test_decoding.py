"""A token at a time: attention over a cache, caches that are updated in place, and graphs for growing lengths."""

import numpy as np
import onnxruntime
import pytest

import steppe
from bench import agree
from bench.decoding import models
from examples import generate
from launches import traced
from support import assert_close, model_from_text, onnxruntime_outputs, open_session, random_array, wait_for_graphs


def grouped_attention(dtype, group, size):
    """As exporters write it, with a mask."""
    name = {np.float16: "float16", np.float32: "float"}[dtype]
    repeated = " ".join(
        f"one_{x} = Unsqueeze({x}, two)  many_{x} = Expand(one_{x}, repeats)  all_{x} = Reshape(many_{x}, heads)"
        for x in "kv"
    )
    return model_from_text(f"""
        g ({name}[1,{2 * group},Q,{size}] q, {name}[1,2,K,{size}] k, {name}[1,2,K,{size}] v,
           {name}[1,1,Q,K] mask) => (y)
        <int64[1] two = {{2}}, int64[5] repeats = {{1,1,{group},1,1}}, int64[4] heads = {{1,{2 * group},-1,{size}}}> {{
            {repeated}
            keys = Transpose<perm=[0,1,3,2]>(all_k)  products = MatMul(q, keys)  scores = Add(products, mask)
            weights = Softmax(scores)  y = MatMul(weights, all_v) }}""")


@pytest.mark.parametrize(("dtype", "group", "size"), [(np.float16, 7, 64), (np.float32, 2, 72)])
def test_a_few_queries_attend_to_a_cache(dtype, group, size, gpu, tmp_path):
    model = grouped_attention(dtype, group, size)
    # One warp; a block's warps; a cluster, where the chip has those; and splits that a second launch combines.
    for queries, keys in ((1, 3), (3, 150), (1, 700), (1, 2400 if dtype == np.float32 else 1300)):
        q = random_array((1, 2 * group, queries, size), dtype) / 4
        k, v = (random_array((1, 2, keys, size), dtype, seed) for seed in (1, 2))
        mask = np.zeros((1, 1, queries, keys), dtype)
        mask[..., : keys // 3] = mask[..., 0, -1] = -np.inf
        scores = q.astype(float) @ k.repeat(group, 1).swapaxes(2, 3) + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        expected = weights / weights.sum(-1, keepdims=True) @ v.repeat(group, 1)
        v[:, :, : keys // 3 // 128 * 128] = np.nan  # Hidden blocks do not count.
        (got,), launches = traced(model, {"q": q, "k": k, "v": v, "mask": mask}, gpu, "tf32", tmp_path)
        if any("FMA" in str(launch) for launch in launches):
            pytest.skip("Turing has no tensor cores for float32")
        assert any("decoding" in str(launch) for launch in launches)
        assert keys < 2400 or sum(launch["kind"] == "attention" for launch in launches) == 2
        assert np.abs(got - expected).max() <= 4e-3 * np.abs(expected).max()


def scatter(mode, reads_past=False):
    return model_from_text(
        f"""g (float[B,P,2,6] past, float[B,N,2,6] fresh, int64[B] starts) => (present, y) {{
            present = TensorScatter<axis=1, mode="{mode}">(past, fresh, starts)
            y = {"Sub(present, past)" if reads_past else "Neg(present)"} }}""",
        24,
    )


@pytest.mark.parametrize(("mode", "reads_past"), [("linear", False), ("circular", False), ("linear", True)])
def test_a_scatter_bound_over_its_input(mode, reads_past, device):
    session = open_session(scatter(mode, reads_past), device)
    expected = random_array((3, 7, 2, 6))
    cache = steppe.OrtValue.ortvalue_from_numpy(expected.copy(), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("past", cache)
    binding.bind_ortvalue_output("present", cache)
    binding.bind_output("y")
    for seed, starts in enumerate(([0, 2, 4], [5, 6, 1], [-1, 9, 2**40])):
        fresh, past = random_array((3, 3, 2, 6), seed=seed), expected.copy()
        for row, offset in np.ndindex(3, 3):
            place = (starts[row] + offset) % 7 if mode == "circular" else starts[row] + offset
            if 0 <= place < 7:
                expected[row, place] = fresh[row, offset]
        binding.bind_cpu_input("fresh", fresh)
        binding.bind_cpu_input("starts", np.array(starts))
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [expected, expected - past if reads_past else -expected], 0, 0)


@pytest.mark.parametrize("device", ["cuda"])
def test_pasts_are_copied_in_one_launch(device, tmp_path):
    model = model_from_text("""g (float[3,P,4] a, float[3,P,4] b, float[3,N,4] x) => (longer_a, longer_b) {
        y = Sin(x)  longer_a = Concat<axis=1>(a, y)  longer_b = Concat<axis=1>(b, y) }""")
    feed = {name: random_array((3, length, 4), seed=ord(name)) for name, length in (("a", 401), ("b", 401), ("x", 2))}
    outputs, launches = traced(model, feed, device, "tf32", tmp_path)
    assert_close(outputs, onnxruntime_outputs(model, feed))
    assert sum(launch["grid"] == "2x2x1" for launch in launches) == 1


@pytest.fixture(scope="module")
def llama():
    return models.llama(models.TOY, in_four_bits=True)


def test_a_layer_takes_six_launches_for_a_token(llama, device, tmp_path):
    feed = {"input_ids": np.array([[7]]), "attention_mask": np.ones((1, 10), np.int64)}
    feed |= {past.name: random_array((1, 2, 9, 32), np.float16) for past in llama.graph.input[2:]}
    if device == "cpu":
        outputs = open_session(llama).run(None, feed)
    else:
        outputs, launches = traced(llama, feed, device, "tf32", tmp_path)
        attentions = [i for i, launch in enumerate(launches) if launch["kind"] == "attention"]
        assert np.diff(attentions).tolist() == [6]
    assert agree.relative_error(outputs, onnxruntime_outputs(llama, feed)) < 5e-3


def test_the_example_generates_onnx_runtimes_tokens(llama, device):
    peer = onnxruntime.InferenceSession(llama.SerializeToString(), providers=["CPUExecutionProvider"])
    expected = list(generate.greedy_tokens(peer, "cpu", [3, 1], 4, onnxruntime))
    assert list(generate.greedy_tokens(open_session(llama, device, "tf32"), device, [3, 1], 4)) == expected


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_growing_length_replays_a_graph(llama, is_in_place, device):
    """The second sequence is shorter, and the caches start with NaN, which must reach no result."""
    session = open_session(llama, device, "tf32")
    names = [past.name for past in llama.graph.input[2:]]
    pasts = {name: np.zeros((2, 2, 0, 32), np.float16) for name in names}
    room = np.full((2, 2, 12 if is_in_place else 0, 32), np.nan, np.float16)
    caches = [steppe.OrtValue.ortvalue_from_numpy(room, device) for _ in names]
    binding = session.io_binding()
    for total in range(2, 10):
        mask = np.ones((2, total), np.int64)
        mask[1, -1] = 0
        feed = {"input_ids": random_array((2, 2 if total == 2 else 1), np.int64, total), "attention_mask": mask}
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for name, output, cache in zip(names, llama.graph.output[1:], caches, strict=True):
            binding.bind_ortvalue_input(name, cache)
            if is_in_place:
                binding.bind_ortvalue_output(output.name, cache)
            else:
                binding.bind_output(output.name, device)
        session.run_with_iobinding(binding)
        logits, *caches = binding.get_outputs()
        expected, *presents = onnxruntime_outputs(llama, feed | pasts)
        pasts = dict(zip(names, presents, strict=True))
        assert agree.relative_error([logits.numpy()[:, :1]], [expected[:, :1]]) < 5e-3
        assert agree.relative_error([caches[-1].numpy()[0, :, :total]], [presents[-1][0]]) < 5e-3
        # In place, nothing past the length is written.
        assert np.isnan(caches[0].numpy()[:, :, total:]).all()
        wait_for_graphs(device)
    assert session.stats()["graph_runs"] == 4

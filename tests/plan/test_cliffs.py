"""Graphs that are right by any plan, and many times slower by the obvious one."""

import numpy as np
import pytest

import steppe
from conv_blocks import conv
from operator_cases import f16, f32, i64, model_of, noise, op
from support import check

PICTURE = {"x": (np.float32, ["N", 64, "H", "W"])}


def kernels_of(call, inputs):
    model, _ = model_of([call], inputs, 20)
    return steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]


def test_samples_are_taken_in_their_pictures_layout():
    samples = op("Transpose", op("GridSample", "x", "grid"), perm=[0, 2, 3, 1])
    kernels = kernels_of(samples, PICTURE | {"grid": (np.float32, ["N", "H", "W", 2])})
    assert [kernel["output"] for kernel in kernels] == ["float32[N,64,H,W]", "float32[N,H,W,64]"]


def test_a_depthwise_convolution_keeps_any_planar_order():
    call = op("Conv", op("Transpose", "x", perm=[0, 1, 3, 2]), noise(64, 1, 3, 3), group=64, pads=[1] * 4)
    assert kernels_of(call, PICTURE)[0]["output"].startswith("float32[N,64,H,W")


def test_a_repeated_row_is_not_cut_into_chunks():
    kernels = kernels_of(op("ReduceMean", op("Concat", "x", "x", axis=3), i64([3])), PICTURE)
    assert [kernel["kind"] for kernel in kernels] == ["row"]


def test_one_signal_is_summed_by_many_blocks_and_a_row_of_a_mask_or_of_scores_by_one(gpu):
    centred = op("Sub", "x", op("ReduceMean", "x", i64([1])))
    signal = {"x": (np.float32, ["N", "samples"])}
    assert [kernel["kind"] for kernel in kernels_of(centred, signal)] == ["row", "row", "element"]
    for length in (1, 4096, 9001):
        check(model_of([centred], signal, 20)[0], {"x": noise(2, length) + 3}, gpu)
    tokens = op("ReduceSum", op("Cast", "mask", to=1), i64([1]))
    assert [kernel["kind"] for kernel in kernels_of(tokens, {"mask": (np.int64, ["N", "tokens"])})] == ["row"]
    scores = op("Softmax", op("MatMul", "a", "b"))
    kernels = kernels_of(scores, {"a": (np.float32, ["M", 64]), "b": (np.float32, [64, "N"])})
    assert [kernel["kind"] for kernel in kernels].count("row") == 1


def test_an_epilogue_reads_the_indices_of_a_resize():
    """Computing them takes two 64-bit divisions for each vector."""
    enlarged = op("Resize", "small", None, None, op("Shape", "x"))
    call = op("Add", op("Conv", "x", noise(64, 64, 1, 1)), enlarged)
    outputs = [kernel["output"] for kernel in kernels_of(call, PICTURE | {"small": (np.float32, ["N", 64, "h", "w"])})]
    assert sum(output.startswith("int64") for output in outputs) == 2


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize(("width", "kinds"), [(136, ["matmul"]), (134, ["element", "matmul"])])
def test_a_gram_matrix_copies_its_operand_only_for_whole_vectors(gpu, precision, width, kinds):
    call = op("MatMul", op("Transpose", "x", perm=[0, 2, 1]), "x")
    inputs = {"x": (np.float32, ["N", "L", width])}
    assert [kernel["kind"] for kernel in kernels_of(call, inputs)] == kinds
    feeds = [{"x": noise(2, length, width) / 8} for length in (37, 8, 0)]
    check(model_of([call], inputs, 20)[0], feeds, gpu, precision, rtol=5e-3, atol=5e-3)


def test_a_transposed_operand_is_read_where_its_own_product_stored_it(gpu):
    """As in linear attention's kᵀ v. Stored transposed, the keys would have rows of an open length."""
    keys, values = (op("Relu", op("MatMul", "x", noise(32, 128, seed=seed) / 8)) for seed in (1, 2))
    call = op("MatMul", op("Transpose", keys, perm=[0, 2, 1]), values)
    inputs = {"x": (np.float32, ["N", "L", 32])}
    outputs = [kernel["output"] for kernel in kernels_of(call, inputs)]
    assert outputs == ["float32[N,L,128]", "float32[N,L,128]", "float32[N,128,128]"]
    check(model_of([call], inputs, 20)[0], {"x": noise(2, 37, 32)}, gpu, "tf32", rtol=1e-2, atol=1e-2)


def over_channels(name, x):
    return op(name, x, i64([1]))


def layer_norm(x):
    centred = op("Sub", x, over_channels("ReduceMean", x))
    variance = over_channels("ReduceMean", op("Mul", centred, centred))
    return op("Div", centred, op("Sqrt", op("Add", variance, f32(1e-6))))


CHANNEL_NORMS = {
    "layer norm": layer_norm,
    "normalize": lambda x: op(
        "Div", x, op("Expand", op("Clip", over_channels("ReduceL2", x), f32(1e-4)), op("Shape", x))
    ),
    "log softmax": lambda x: op("LogSoftmax", x, axis=1),
    "log-sum-exp": lambda x: op("Sub", x, over_channels("ReduceLogSumExp", x)),
    "argmax": lambda x: op("Mul", x, op("Cast", op("ArgMax", x, axis=1), to=1)),
}


@pytest.mark.parametrize("name", CHANNEL_NORMS)
def test_a_norm_of_channels_between_convolutions_is_one_kernel(name, device):
    call = conv(CHANNEL_NORMS[name](conv(op("Transpose", "x", perm=[0, 3, 1, 2]), 24, 24)), 24, 24, (3, 3))
    call = op("Transpose", call, perm=[0, 2, 3, 1])
    inputs = {"x": (np.float32, ["N", "H", "W", 24])}
    assert [kernel["kind"] for kernel in kernels_of(call, inputs)] == ["conv", "row", "conv"]
    check(model_of([call], inputs, 20)[0], {"x": noise(2, 5, 7, 24)}, device, rtol=1e-4, atol=1e-4)


def test_heads_that_are_cut_from_a_wider_tensor_are_summed_down_its_columns(device):
    """As in XCiT, which normalises each channel of its queries over the tokens."""
    heads = op("Reshape", op("Slice", "x", i64([32]), i64([64]), i64([2])), i64([0, 0, 2, 16]))
    call = op("ReduceSumSquare", op("Transpose", heads, perm=[0, 2, 3, 1]), i64([3]))
    inputs = {"x": (np.float32, ["N", "L", 96])}
    assert kernels_of(call, inputs)[0]["output"].endswith(",32]")
    check(model_of([call], inputs, 20)[0], {"x": noise(2, 300, 96)}, device)


def test_heads_that_are_a_batch_of_pictures_are_sampled_in_one_kernel(device):
    """As in deformable attention. In memory, the heads lie between the pixels and the channels."""
    pictures = op("Transpose", op("Reshape", "x", i64([6, 7, 4, 32])), perm=[2, 3, 0, 1])
    call = op("ReduceSum", op("GridSample", pictures, "grid"), i64([3]))
    inputs = {"x": (np.float32, [42, 128]), "grid": (np.float32, [4, "Q", 20, 2])}
    assert [kernel["kind"] for kernel in kernels_of(call, inputs)] == ["element", "row"]
    check(model_of([call], inputs, 20)[0], {"x": noise(42, 128), "grid": noise(4, 19, 20, 2) / 2}, device)


def test_a_sine_stays_out_of_a_large_epilogue():
    call = op("Sin", op("MatMul", "x", noise(64, 64)))
    for rows, kinds in [("M", ["matmul", "element"]), (64, ["matmul"])]:
        assert [kernel["kind"] for kernel in kernels_of(call, {"x": (np.float32, [rows, 64])})] == kinds


def test_logits_of_an_odd_vocabulary_are_stored_in_vectors_and_then_copied(gpu):
    call = op("MatMul", "x", noise(32, 1027))
    inputs = {"x": (np.float32, ["M", 32])}
    assert [kernel["kind"] for kernel in kernels_of(call, inputs)] == ["matmul", "element"]
    assert len(kernels_of(call, {"x": (np.float32, [64, 32])})) == 1
    check(model_of([call], inputs, 20)[0], {"x": noise(70, 32) / 8}, gpu, "tf32", rtol=5e-3, atol=5e-3)


def test_a_head_of_odd_anchors_is_cut_up_after_its_convolution(gpu):
    anchors = op("Reshape", conv(op("Transpose", "x", perm=[0, 3, 1, 2]), 16, 75), i64([0, 3, 25, -1]))
    call = op("Sigmoid", op("Transpose", anchors, perm=[0, 1, 3, 2]))
    inputs = {"x": (np.float32, ["N", "H", "W", 16])}
    assert kernels_of(call, inputs)[0]["output"] == "float32[N,H,W,75]"
    check(model_of([call], inputs, 20)[0], {"x": noise(2, 5, 7, 16)}, gpu, "tf32", rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(("equation", "operands"), [("bqc,bnc->bqn", "float16"), ("bqc,bnc->bq", "tf32")])
def test_an_einsum_multiplies_halves_unless_it_sums_one_first(gpu, equation, operands):
    call = op("Einsum", "x", "y", equation=equation)
    inputs = {"x": (np.float16, ["N", "Q", 64]), "y": (np.float16, ["N", "L", 64])}
    assert kernels_of(call, inputs)[-1]["detail"] == f"{operands} mma.sync"
    feed = {"x": f16(noise(2, 9, 64) / 4), "y": f16(noise(2, 70, 64) / 4)}
    check(
        model_of([call], inputs, 20)[0],
        feed,
        gpu,
        "tf32",
        lambda *_: [f16(np.einsum(equation, *map(f32, feed.values())))],
        5e-3,
        1e-2,
    )


@pytest.mark.parametrize("call", [op("Mish", "x"), op("Tanh", op("Softplus", "x"))], ids=["Mish", "its parts"])
def test_mish_with_one_exponential_keeps_its_accuracy(call, device):
    x = f32([*np.linspace(-80, 30, 441), -1e30, 1e-20, 88, 1e30, np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        factor = np.tanh(np.logaddexp(0, x.astype(np.float64)))
    expected = f32(x * factor if call.op_type == "Mish" else factor)
    check(model_of([call], {"x": x}, 20)[0], {"x": x}, device, "fp32", lambda *_: [expected], 1e-5, 1e-37)


def test_planes_are_shuffled_into_planes():
    (kernel,) = kernels_of(op("DepthToSpace", "x", blocksize=2), PICTURE)
    assert kernel["output"] == "float32[N,16,2*H,2*W]"


def test_a_softmax_follows_the_planes_of_a_depthwise_convolution():
    call = op("Softmax", op("Conv", "x", noise(64, 1, 3, 3), group=64, pads=[1] * 4))
    assert [kernel["kind"] for kernel in kernels_of(call, PICTURE)] == ["element", "row"]


def test_parts_that_take_turns_are_joined_by_one_kernel(gpu):
    parts = [op("Unsqueeze", op(name, "x"), i64([-1])) for name in ("Sin", "Cos", "Softmax")]
    call = op("Concat", *parts, axis=-1)
    assert [kernel["output"] for kernel in kernels_of(call, PICTURE)][1:] == ["float32[N,64,H,W,3]"]
    check(model_of([call], PICTURE, 20)[0], {"x": noise(2, 64, 3, 5)}, gpu)


@pytest.mark.parametrize("starts_with_input", [False, True])
def test_a_dense_block_stores_each_layer_once(gpu, starts_with_input):
    """An input is copied into a Concat only when that is due, so each of those then has a buffer of its own."""

    def dense_block(layers):
        picture = op("Transpose", "x", perm=[0, 3, 1, 2])
        features = [picture if starts_with_input else conv(picture, 16, 16)]
        for count in range(1, layers + 1):
            features.append(op("Relu", conv(op("Concat", *features, axis=1), 16 * count, 16, (3, 3), pads=[1] * 4)))
        return model_of([conv(op("Concat", *features, axis=1), 16 * len(features), 8)], {"x": feed["x"]}, 20)[0]

    feed = {"x": noise(1, 16, 8, 16)}
    check(dense_block(3), feed, gpu, "tf32", rtol=1e-2, atol=1e-2)
    arena = steppe.explain(dense_block(7).SerializeToString(), target="sm_90")["arena_bytes"]
    assert (arena <= 9 * feed["x"].nbytes) != starts_with_input


def test_a_bias_is_quantised_outside_the_epilogue():
    """Unrolled across a tile, its exact divisions take NVRTC twenty seconds."""
    steps = op("Floor", op("Div", noise(64, 1, 1), "scale"))
    call = op("Add", op("Conv", "x", noise(64, 64, 3, 3)), steps)
    outputs = [kernel["output"] for kernel in kernels_of(call, PICTURE | {"scale": (np.float32, [])})]
    assert "float32[1,1,1,64]" in outputs or "float32[64,1,1]" in outputs


def test_a_gram_matrix_of_planes_pads_their_rows(gpu):
    """Their length is open, so the kernel could not load vectors."""
    rows = op("Tanh", "x")
    call = op("MatMul", rows, op("Transpose", rows, perm=[0, 2, 1]))
    inputs = {"x": (np.float32, ["N", 136, "L"])}
    assert kernels_of(call, inputs)[0]["output"] == "float32[N,136,4*((L+3)/4)]"
    check(model_of([call], inputs, 20)[0], {"x": noise(2, 136, 37) / 8}, gpu, "tf32", rtol=5e-3, atol=5e-3)

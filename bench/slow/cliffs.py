"""Patterns that should cost little, and on which some engine falls off a performance cliff."""

from functools import partial

import numpy as np

from bench.slow.pattern import PATTERNS, Pattern, f16, f32, i32, kernel, noise, pattern


def whole(*shape: int, limit: int) -> np.ndarray:
    return f32(np.random.default_rng([0, *shape]).integers(-limit, limit + 1, shape))


def lstm_weights(layer: int, inputs: int, hidden: int) -> dict[str, np.ndarray]:
    shapes = {"w": (2, 4 * hidden, inputs), "r": (2, 4 * hidden, hidden), "b": (2, 8 * hidden)}
    return {f"{name}{layer}": noise(*shape, seed=layer) * 0.05 for name, shape in shapes.items()}


def detections(images: int, classes: int, anchors: int) -> tuple[np.ndarray, np.ndarray]:
    """Boxes in a 640-pixel image, and scores of which about one in 200 exceeds 0.25."""
    rng = np.random.default_rng(0)
    centres, reach = rng.uniform(0, 640, (images, anchors, 2)), rng.uniform(30, 150, (images, anchors, 2))
    scores = 1 / (1 + np.exp(5 - 1.5 * noise(images, classes, anchors)))
    return f32(np.concatenate([centres - reach, centres + reach], -1).round()), scores


def conv_stack(channels: int, groups: int = 1, half: bool = True, depth: int = 30) -> Pattern:
    """At batch 1, half precision must not lose to float, nor fall far behind with unaligned channels or groups."""
    cast, element = (f16, "float16") if half else (f32, "float")
    tensor = f"{element}[1,{channels},14,14]"
    layers = " ".join(
        f"c{i} = Conv <pads=[1,1,1,1], group={groups}> (x{i}, w{i}) x{i + 1} = Relu (c{i})" for i in range(depth)
    )
    weights = {f"w{i}": cast(kernel(channels, channels // groups, 3, 3, seed=i)) for i in range(depth)}
    graph = f"({tensor} x0) => ({tensor} x{depth}) {{ {layers} }}"
    return Pattern(17, graph, [cast(noise(1, channels, 14, 14))], weights)


# fmt: off
def pad_pool_resize(opset: int) -> Pattern:
    """The same graph must take the same time at an old and a new opset."""
    return Pattern(opset, """(float[1,64,128,128] x) => (float[1,64,260,260] y)
        <int64[8] pads = {0,0,1,1,0,0,1,1}, float[4] scales = {1,1,2,2}> {
        a = Conv <pads=[1,1,1,1]> (x, w)
        b = Pad <mode="reflect"> (a, pads)
        c = MaxPool <kernel_shape=[2,2], strides=[2,2]> (b)
        d = Resize <mode="linear"> (c, "", scales)
        y = ConvTranspose <strides=[2,2]> (d, v) }""",
        [noise(1, 64, 128, 128)], {"w": kernel(64, 64, 3, 3), "v": kernel(64, 64, 2, 2)})


@pattern
def depthwise_7x7() -> Pattern:
    """Depthwise kernels compiled on first use stall the first call."""
    return Pattern(17, """(float[1,96,56,56] x) => (float[1,96,56,56] y) {
        y = Conv <group=96, pads=[3,3,3,3]> (x, w) }""",
        [noise(1, 96, 56, 56)], {"w": kernel(96, 1, 7, 7)})


@pattern
def istft_conv_transpose() -> Pattern:
    """An inverse STFT written as ConvTranspose should cost a MatMul and an overlap-add."""
    return Pattern(17, """(float[12,2049,340] x) => (float[12,1,351232] y) {
        y = ConvTranspose <strides=[1024]> (x, w) }""",
        [noise(12, 2049, 340)], {"w": kernel(2049, 1, 4096)})


@pattern
def conv_1d_float16() -> Pattern:
    """A wide 1-D convolution in half precision must reach the tensor cores."""
    return Pattern(17, """(float16[32,896,832] x) => (float16[32,896,832] y) {
        y = Conv <pads=[1,1]> (x, w) }""",
        [f16(noise(32, 896, 832))], {"w": f16(kernel(896, 896, 3))})


@pattern
def resize_nearest_3d() -> Pattern:
    """Nearest upsampling of a volume should cost no more than writing its output."""
    return Pattern(17, """(float[1,32,64,64,64] x) => (float[1,32,128,128,128] y)
        <float[5] scales = {1,1,2,2,2}> {
        y = Resize <mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">
            (x, "", scales) }""",
        [noise(1, 32, 64, 64, 64)])


@pattern
def bidirectional_lstm() -> Pattern:
    """Small recurrent steps are dominated by launches unless steps and directions share them."""
    return Pattern(17, """(float[60,32,293] x) => (float[60,2,32,128] y)
        <int64[3] joined = {0,0,256}> {
        a = LSTM <direction="bidirectional", hidden_size=128> (x, w0, r0, b0)
        b = Transpose <perm=[0,2,1,3]> (a)
        c = Reshape (b, joined)
        y = LSTM <direction="bidirectional", hidden_size=128> (c, w1, r1, b1) }""",
        [noise(60, 32, 293)], lstm_weights(0, 293, 128) | lstm_weights(1, 256, 128))


@pattern
def top_k_channels() -> Pattern:
    """Many short, strided rows: TopK should read its input once rather than sort each row."""
    return Pattern(17, """(float[1,192,272,960] x)
        => (float[1,3,272,960] values, int64[1,3,272,960] indices) <int64[1] k = {3}> {
        values, indices = TopK <axis=1> (x, k) }""",
        [noise(1, 192, 272, 960)])


@pattern
def nms_many_classes() -> Pattern:
    """640 image and class pairs must not mean 640 round trips to the host."""
    return Pattern(17, """(float[8,8400,4] boxes, float[8,80,8400] scores) => (int64[N,3] kept)
        <int64[1] most = {100}, float[1] overlap = {0.45}, float[1] floor = {0.25}> {
        kept = NonMaxSuppression (boxes, scores, most, overlap, floor) }""",
        detections(8, 80, 8400))


def non_zero_gather(shift: int) -> Pattern:
    """A count that never leaves the graph need not reach the host. The shift sets how many are selected."""
    return Pattern(17, """(float[100000] x) => (float total) <float zero = {0}> {
        positive = Greater (x, zero)
        found = NonZero (positive)
        places = Transpose (found)
        values = GatherND (x, places)
        total = ReduceSum <keepdims=0> (values) }""",
        [whole(100000, limit=50) + shift])


@pattern
def qdq_conv() -> Pattern:
    """A quantised convolution must not be slower than a float one; binary scales and 7-bit weights keep it exact."""
    return Pattern(17, """(float[1,64,56,56] x) => (float[1,64,56,56] y)
        <float x_step = {0.03125}, float w_step = {0.0009765625}, float b_step = {0.000030517578125},
         float y_step = {0.0625}, int8 zero = {0}> {
        xq = QuantizeLinear (x, x_step, zero)
        xd = DequantizeLinear (xq, x_step, zero)
        wd = DequantizeLinear (w, w_step, zero)
        bd = DequantizeLinear (b, b_step)
        c = Conv <pads=[1,1,1,1]> (xd, wd, bd)
        yq = QuantizeLinear (c, y_step, zero)
        y = DequantizeLinear (yq, y_step, zero) }""",
        [noise(1, 64, 56, 56)],
        {"w": whole(64, 64, 3, 3, limit=63).astype(np.int8), "b": i32(whole(64, limit=10000))})


@pattern
def transposes_around_elu() -> Pattern:
    """Layout changes left around activations by an exporter should cost nothing."""
    return Pattern(13, """(float[1,84,84,3] x) => (float[1,84,84,64] y) {
        a = Transpose <perm=[0,3,1,2]> (x)
        b = Conv <pads=[1,1,1,1]> (a, w)
        c = Transpose <perm=[0,2,3,1]> (b)
        d = Elu (c)
        e = Transpose <perm=[0,3,1,2]> (d)
        f = Conv <pads=[1,1,1,1]> (e, v)
        g = Transpose <perm=[0,2,3,1]> (f)
        y = Elu (g) }""",
        [noise(1, 84, 84, 3)], {"w": kernel(32, 3, 3, 3), "v": kernel(64, 32, 3, 3)})
# fmt: on


PATTERNS.update(
    pad_pool_resize_opset_13=partial(pad_pool_resize, 13),
    pad_pool_resize_opset_22=partial(pad_pool_resize, 22),
    conv_stack_float=partial(conv_stack, 256, half=False),
    conv_stack_float16=partial(conv_stack, 256),
    conv_stack_float16_250_channels=partial(conv_stack, 250),
    conv_stack_float16_2_groups=partial(conv_stack, 256, groups=2),
    non_zero_gather_none=partial(non_zero_gather, -50),
    non_zero_gather_half=partial(non_zero_gather, 0),
    non_zero_gather_all=partial(non_zero_gather, 51),
)

"""Patterns from public bug reports about slow inference, at the sizes of real models."""

import numpy as np

from bench.slow.pattern import Pattern, f32, i64, kernel, noise, pattern, uniform


def lattice(*extents: int) -> np.ndarray:
    """The sampling grid that leaves a picture or a volume where it is."""
    axes = np.meshgrid(*(np.linspace(-1, 1, extent) for extent in extents), indexing="ij")
    return f32(np.stack(axes[::-1], -1))


def gru_weights(directions: int, inputs: int, hidden: int) -> dict[str, np.ndarray]:
    shapes = {"w": (3 * hidden, inputs), "r": (3 * hidden, hidden), "b": (6 * hidden,)}
    return {name: noise(directions, *shape, seed=ord(name)) * f32(0.5 / hidden**0.5) for name, shape in shapes.items()}


# fmt: off
@pattern
def cum_sum_phase() -> Pattern:
    """A CumSum along ten seconds of audio with few columns, as in a vocoder's sine source."""
    return Pattern(17, """(float[1,T,9] steps) => (float[1,T,9] y) <int64 time = {1}> {
        phase = CumSum (steps, time)
        y = Sin (phase) }""",
        [noise(1, 240000, 9) * f32(0.01)])


@pattern
def scatter_add_cells() -> Pattern:
    """ScatterElements that sums many rows into few crowded cells, as in bird's-eye-view pooling."""
    cells = np.clip(64 + 16 * noise(2, 250000, 1), 0, 127).astype(np.int64)
    return Pattern(18, """(float[N,80] features, int64[N,1] cells) => (float[16384,80] y) <int64[2] size = {16384,80}> {
        shape = Shape (features)
        places = Expand (cells, shape)
        zeros = ConstantOfShape (size)
        y = ScatterElements <axis=0, reduction="add"> (zeros, places, features) }""",
        [noise(250000, 80), cells[0] * 128 + cells[1]])


@pattern
def group_norm_large_picture() -> Pattern:
    """GroupNorm exported as InstanceNormalization of 32 rows of a million values, as at the end of a VAE."""
    return Pattern(17, """(float[1,4,H,W] x) => (float[1,3,H,W] y) <int64[3] groups = {0,32,-1}> {
        a = Conv <pads=[1,1,1,1]> (x, w)
        shape = Shape (a)
        rows = Reshape (a, groups)
        normal = InstanceNormalization (rows, ones, zeros)
        b = Reshape (normal, shape)
        c = Mul (b, scale)
        d = Add (c, bias)
        gate = Sigmoid (d)
        e = Mul (d, gate)
        y = Conv <pads=[1,1,1,1]> (e, v) }""",
        [noise(1, 4, 512, 512)],
        {"w": kernel(128, 4, 3, 3), "v": kernel(3, 128, 3, 3), "ones": f32([1] * 32), "zeros": f32([0] * 32),
         "scale": uniform(128, 1, 1) + 1, "bias": noise(128, 1, 1)})


@pattern
def stft_music() -> Pattern:
    """An STFT of 4,096 points over ten seconds of stereo, as in source separation."""
    return Pattern(17, """(float[2,T,1] x) => (float[2,F,2049,2] y) <int64 hop = {1024}, int64 length = {4096}> {
        y = STFT <onesided=1> (x, hop, window, length) }""",
        [noise(2, 441000, 1)], {"window": f32(np.hanning(4096))})


@pattern
def unet_3d_stage() -> Pattern:
    """One level of a volumetric U-Net: 3-D Conv, InstanceNormalization and ConvTranspose."""
    return Pattern(17, """(float[1,1,64,96,96] x) => (float[1,16,64,96,96] y) {
        a = Conv <pads=[1,1,1,1,1,1]> (x, first)
        b = InstanceNormalization (a, scale, bias)
        skip = LeakyRelu (b)
        c = Conv <pads=[1,1,1,1,1,1], strides=[2,2,2]> (skip, down)
        d = LeakyRelu (c)
        e = ConvTranspose <strides=[2,2,2]> (d, up)
        both = Concat <axis=1> (skip, e)
        y = Conv <pads=[1,1,1,1,1,1]> (both, last) }""",
        [noise(1, 1, 64, 96, 96)],
        {"first": kernel(32, 1, 3, 3, 3), "scale": uniform(32) + 1, "bias": noise(32), "down": kernel(64, 32, 3, 3, 3),
         "up": kernel(64, 32, 2, 2, 2), "last": kernel(16, 64, 3, 3, 3)})


@pattern
def depthwise_31x31() -> Pattern:
    """A depthwise convolution with a very large kernel, between two pointwise ones."""
    return Pattern(17, """(float[4,128,56,56] x) => (float[4,128,56,56] y) {
        a = Conv (x, before)
        b = Conv <group=128, pads=[15,15,15,15]> (a, w)
        c = Relu (b)
        y = Conv (c, after) }""",
        [noise(4, 128, 56, 56)],
        {"before": kernel(128, 128, 1, 1), "w": kernel(128, 1, 31, 31), "after": kernel(128, 128, 1, 1, seed=1)})


@pattern
def depthwise_1d_conformer() -> Pattern:
    """A conformer's convolution module: a 1-D depthwise kernel of 31 between transposes."""
    return Pattern(17, """(float[B,T,512] x) => (float[B,T,512] y) {
        a = MatMul (x, before)
        values, gates = Split <axis=2> (a)
        open = Sigmoid (gates)
        b = Mul (values, open)
        c = Transpose <perm=[0,2,1]> (b)
        d = Conv <group=512, pads=[15,15]> (c, w)
        e = Transpose <perm=[0,2,1]> (d)
        f = Softplus (e)
        y = MatMul (f, after) }""",
        [noise(8, 1500, 512)], {"before": kernel(512, 1024), "w": kernel(512, 1, 31), "after": kernel(512, 512)})


@pattern
def deformable_attention() -> Pattern:
    """Multi-scale deformable attention spelled with GridSample, for 5,376 queries over three levels."""
    sides = (64, 32, 16)
    levels = " ".join(f"""
        flat{i} = Transpose <perm=[1,2,0]> (level{i})
        map{i} = Reshape (flat{i}, shape{i})
        index{i} = Constant <value_int={i}> ()
        grid{i} = Gather <axis=2> (grids, index{i})
        sampled{i} = GridSample (map{i}, grid{i})""" for i in range(3))
    centres = np.concatenate([lattice(side, side).reshape(-1, 1, 1, 2) for side in sides])
    return Pattern(17, f"""(float[5376,8,32] values, float[8,5376,3,4,2] grids, float[8,1,5376,12] logits)
        => (float[5376,8,32] y) <int64[3] counts = {{4096,1024,256}}, int64[1] last = {{3}}> {{
        level0, level1, level2 = Split <axis=0> (values, counts) {levels}
        samples = Concat <axis=3> (sampled0, sampled1, sampled2)
        shares = Softmax (logits)
        terms = Mul (samples, shares)
        sums = ReduceSum <keepdims=0> (terms, last)
        y = Transpose <perm=[2,0,1]> (sums) }}""",
        [noise(5376, 8, 32), centres + noise(8, 5376, 3, 4, 2) * f32(0.1), noise(8, 1, 5376, 12)],
        {f"shape{i}": i64([8, 32, side, side]) for i, side in enumerate(sides)})


@pattern
def selective_scan_loop() -> Pattern:
    """A state-space model's scan as a Loop of 512 tiny steps."""
    return Pattern(17, """(float[T,1536,1] x, float[T,1536,1] delta, float[T,1,16] b, float[T,16,1] c)
        => (float[T,1536,1] y) <int64 zero = {0}, bool go = {1}> {
        shape = Shape (x)
        steps = Gather (shape, zero)
        last, y = Loop (steps, go, start) <body = step (int64 t, bool going, float[1536,16] old)
                => (bool again, float[1536,16] new, float[1536,1] out) {
            again = Identity (going)
            xt = Gather (x, t)
            dt = Gather (delta, t)
            bt = Gather (b, t)
            ct = Gather (c, t)
            exponent = Mul (dt, rates)
            decay = Exp (exponent)
            kept = Mul (old, decay)
            drive = Mul (dt, xt)
            added = Mul (drive, bt)
            new = Add (kept, added)
            out = MatMul (new, ct) }> }""",
        [noise(512, 1536, 1), uniform(512, 1536, 1) * f32(0.1), noise(512, 1, 16), noise(512, 16, 1)],
        {"start": np.zeros((1536, 16), np.float32), "rates": uniform(1536, 16) * -16})


@pattern
def attention_head_256() -> Pattern:
    """One attention head of 256 channels over a long memory, as in video segmentation."""
    return Pattern(17, """(float[1,1,4096,256] q, float[1,1,M,256] k, float[1,1,M,256] v) => (float[1,1,4096,256] y)
        <float scale = {0.0625}> {
        keys = Transpose <perm=[0,1,3,2]> (k)
        products = MatMul (q, keys)
        scores = Mul (products, scale)
        shares = Softmax (scores)
        y = MatMul (shares, v) }""",
        [noise(1, 1, 4096, 256), noise(1, 1, 16400, 256, seed=1), noise(1, 1, 16400, 256, seed=2)])


@pattern
def decode_long_context() -> Pattern:
    """One new token attending to a cache of 8,191, whose 8 heads are repeated to serve 32."""
    cache = " ".join(f"""
        present_{x} = Concat <axis=2> (past_{x}, {x})
        single_{x} = Unsqueeze (present_{x}, two)
        repeated_{x} = Expand (single_{x}, repeats)
        all_{x} = Reshape (repeated_{x}, heads)""" for x in "kv")
    return Pattern(17, f"""(float[1,32,1,128] q, float[1,8,1,128] k, float[1,8,1,128] v, float[1,8,P,128] past_k,
        float[1,8,P,128] past_v) => (float[1,32,1,128] y, float[1,8,T,128] present_k, float[1,8,T,128] present_v)
        <int64[1] two = {{2}}, int64[5] repeats = {{1,1,4,1,1}}, int64[4] heads = {{1,32,-1,128}},
         float scale = {{0.088}}> {{
        {cache}
        keys = Transpose <perm=[0,1,3,2]> (all_k)
        products = MatMul (q, keys)
        scores = Mul (products, scale)
        shares = Softmax (scores)
        y = MatMul (shares, all_v) }}""",
        [noise(1, 32, 1, 128), *(noise(1, 8, length, 128, seed=seed) for length in (1, 8191) for seed in (1, 2))])


@pattern
def vocabulary_sampling() -> Pattern:
    """Softmax, top-k and top-p over one row of 200,000 logits."""
    return Pattern(17, """(float[B,201088] logits) => (int64[B,50] tokens, float[B,50] mass, int64[B] best)
        <int64[1] k = {50}, int64 last = {1}> {
        shares = Softmax (logits)
        greatest, tokens = TopK (shares, k)
        mass = CumSum (greatest, last)
        best = ArgMax <axis=1, keepdims=0> (logits) }""",
        [noise(1, 201088) * 3])


@pattern
def dynamic_int8_feed_forward() -> Pattern:
    """A BERT feed-forward block after dynamic quantisation; 7-bit weights keep the expected values exact."""
    def product(x: str, w: str, y: str) -> str:
        return f"""
            {x}_q, {x}_step, {x}_zero = DynamicQuantizeLinear ({x})
            {y}_sums = MatMulInteger ({x}_q, {w}, {x}_zero, zero)
            {y}_wide = Cast <to=1> ({y}_sums)
            {y}_scale = Mul ({x}_step, step)
            {y} = Mul ({y}_wide, {y}_scale)"""
    return Pattern(17, f"""(float[B,T,768] x) => (float[B,T,768] y) <int8 zero = {{0}}, float step = {{0.001}}> {{
        {product("x", "w", "a")} b = Relu (a) {product("b", "v", "y")} }}""",
        [noise(8, 128, 768)],
        {name: (uniform(*shape) * 126 - 63).astype(np.int8)
         for name, shape in (("w", (768, 3072)), ("v", (3072, 768)))})


@pattern
def pool_window_1280() -> Pattern:
    """A global average written as a window of 1280x1280 over a 7x7 map, as in exports of EfficientNet."""
    return Pattern(18, """(float[B,1280,7,7] x) => (float[B,1280,1,1] y) {
        y = AveragePool <kernel_shape=[1280,1280], strides=[1280,1280], ceil_mode=1> (x) }""",
        [noise(1, 1280, 7, 7)])


@pattern
def grouped_upsampling() -> Pattern:
    """A ConvTranspose for each class that enlarges 32 times, as at the end of a fully convolutional network."""
    return Pattern(17, """(float[1,21,16,32] x) => (float[1,21,512,1024] y) {
        y = ConvTranspose <group=21, strides=[32,32], pads=[16,16,16,16]> (x, w) }""",
        [noise(1, 21, 16, 32)], {"w": uniform(21, 1, 64, 64)})


@pattern
def gru_hidden_1024() -> Pattern:
    """A wide GRU over a batch of sequences."""
    return Pattern(17, """(float[T,B,1024] x) => (float[T,1,B,1024] y) {
        y = GRU <hidden_size=1024, linear_before_reset=1> (x, w, r, b) }""",
        [noise(100, 16, 1024)], gru_weights(1, 1024, 1024))


@pattern
def gru_long_signal() -> Pattern:
    """A narrow bidirectional GRU over 3,200 steps."""
    return Pattern(17, """(float[T,B,128] x) => (float[T,2,B,64] y) {
        y = GRU <direction="bidirectional", hidden_size=64, linear_before_reset=1> (x, w, r, b) }""",
        [noise(3200, 16, 128)], gru_weights(2, 128, 64))


@pattern
def resize_antialias_photo() -> Pattern:
    """A cubic Resize with antialiasing from a photograph of any size to a classifier's input."""
    return Pattern(18, """(float[1,3,H,W] x) => (float[1,3,224,224] y) <int64[4] sizes = {1,3,224,224}> {
        y = Resize <mode="cubic", antialias=1> (x, "", "", sizes) }""",
        [uniform(1, 3, 2160, 3840)])
# fmt: on

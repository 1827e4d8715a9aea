"""Writes sixteen small models, each a pattern on which some engine is slow, with ONNX Runtime's CPU answers.

python -m bench.cliffs OUT
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from bench import zoo
from bench.harness import command_line

f16, f32, i32 = (partial(np.array, dtype=dtype) for dtype in (np.float16, np.float32, np.int32))


@dataclass
class Case:
    name: str
    opset: int
    graph: str  # In ONNX's text syntax, without its name.
    inputs: Sequence[Sequence[np.ndarray]]  # For each data set.
    weights: zoo.Feed = field(default_factory=dict)

    def write(self, root: Path) -> None:
        graph = onnx.parser.parse_graph(f"{self.name} {self.graph}")
        graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in self.weights.items())
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
        reference = zoo.reference_session(model.SerializeToString(), optimize=False)
        for index, arrays in enumerate(self.inputs):
            case = root / self.name / f"test_data_set_{index}"
            zoo.write_tensors(case, "input", dict(zip((value.name for value in graph.input), arrays, strict=True)))
            zoo.write_expected(case, reference)
        onnx.save(model, root / self.name / "model.onnx")


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def whole(*shape: int, limit: int) -> np.ndarray:
    return f32(np.random.default_rng([0, *shape]).integers(-limit, limit + 1, shape))


def kernel(*shape: int, seed: int = 0) -> np.ndarray:
    """Weights that keep the size of activations steady through a Relu."""
    return noise(*shape, seed=seed) * f32(np.sqrt(2 / np.prod(shape[1:])))


def conv_stack(name: str, channels: int, groups: int = 1, half: bool = True, depth: int = 30) -> Case:
    cast, element = (f16, "float16") if half else (f32, "float")
    tensor = f"{element}[1,{channels},14,14]"
    layers = " ".join(
        f"c{i} = Conv <pads=[1,1,1,1], group={groups}> (x{i}, w{i}) x{i + 1} = Relu (c{i})" for i in range(depth)
    )
    weights = {f"w{i}": cast(kernel(channels, channels // groups, 3, 3, seed=i)) for i in range(depth)}
    graph = f"({tensor} x0) => ({tensor} x{depth}) {{ {layers} }}"
    return Case(name, 17, graph, [(cast(noise(1, channels, 14, 14)),)], weights=weights)


def lstm_weights(layer: int, inputs: int, hidden: int) -> dict[str, np.ndarray]:
    shapes = {"w": (2, 4 * hidden, inputs), "r": (2, 4 * hidden, hidden), "b": (2, 8 * hidden)}
    return {f"{name}{layer}": noise(*shape, seed=layer) * 0.05 for name, shape in shapes.items()}


def detections(images: int, classes: int, anchors: int) -> tuple[np.ndarray, np.ndarray]:
    """Boxes in a 640-pixel image, and scores of which about one in 200 exceeds 0.25."""
    rng = np.random.default_rng(0)
    centres, reach = rng.uniform(0, 640, (images, anchors, 2)), rng.uniform(30, 150, (images, anchors, 2))
    scores = 1 / (1 + np.exp(5 - 1.5 * noise(images, classes, anchors)))
    return f32(np.concatenate([centres - reach, centres + reach], -1).round()), scores


# fmt: off
def cases() -> Iterator[Case]:
    # Depthwise kernels compiled on first use stall the first call.
    yield Case("depthwise_7x7", 17, """(float[1,96,56,56] x) => (float[1,96,56,56] y) {
            y = Conv <group=96, pads=[3,3,3,3]> (x, w) }""",
        [(noise(1, 96, 56, 56),)], weights={"w": kernel(96, 1, 7, 7)})
    # The same graph must take the same time at an old and a new opset.
    for opset in (13, 22):
        yield Case(f"pad_pool_resize_opset_{opset}", opset, """(float[1,64,128,128] x) => (float[1,64,260,260] y)
                <int64[8] pads = {0,0,1,1,0,0,1,1}, float[4] scales = {1,1,2,2}> {
                a = Conv <pads=[1,1,1,1]> (x, w)
                b = Pad <mode="reflect"> (a, pads)
                c = MaxPool <kernel_shape=[2,2], strides=[2,2]> (b)
                d = Resize <mode="linear"> (c, "", scales)
                y = ConvTranspose <strides=[2,2]> (d, v) }""",
            [(noise(1, 64, 128, 128),)], weights={"w": kernel(64, 64, 3, 3), "v": kernel(64, 64, 2, 2)})
    # An inverse STFT written as ConvTranspose should cost a MatMul and an overlap-add.
    yield Case("istft_conv_transpose", 17, """(float[12,2049,340] x) => (float[12,1,351232] y) {
            y = ConvTranspose <strides=[1024]> (x, w) }""",
        [(noise(12, 2049, 340),)], weights={"w": kernel(2049, 1, 4096)})
    # A wide 1-D convolution in half precision must reach the tensor cores.
    yield Case("conv_1d_float16", 17, """(float16[32,896,832] x) => (float16[32,896,832] y) {
            y = Conv <pads=[1,1]> (x, w) }""",
        [(f16(noise(32, 896, 832)),)], weights={"w": f16(kernel(896, 896, 3))})
    # Nearest upsampling of a volume should cost no more than writing its output.
    yield Case("resize_nearest_3d", 17, """(float[1,32,64,64,64] x) => (float[1,32,128,128,128] y)
            <float[5] scales = {1,1,2,2,2}> {
            y = Resize <mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">
                (x, "", scales) }""",
        [(noise(1, 32, 64, 64, 64),)])
    # At batch 1, half precision must not lose to float, nor fall far behind with unaligned channels or groups.
    yield conv_stack("conv_stack_float", 256, half=False)
    yield conv_stack("conv_stack_float16", 256)
    yield conv_stack("conv_stack_float16_250_channels", 250)
    yield conv_stack("conv_stack_float16_2_groups", 256, groups=2)
    # Small recurrent steps are dominated by launches unless steps and directions share them.
    yield Case("bidirectional_lstm", 17, """(float[60,32,293] x) => (float[60,2,32,128] y)
            <int64[3] joined = {0,0,256}> {
            a = LSTM <direction="bidirectional", hidden_size=128> (x, w0, r0, b0)
            b = Transpose <perm=[0,2,1,3]> (a)
            c = Reshape (b, joined)
            y = LSTM <direction="bidirectional", hidden_size=128> (c, w1, r1, b1) }""",
        [(noise(60, 32, 293),)], weights=lstm_weights(0, 293, 128) | lstm_weights(1, 256, 128))
    # Many short, strided rows: TopK should read its input once rather than sort each row.
    yield Case("top_k_channels", 17, """(float[1,192,272,960] x)
            => (float[1,3,272,960] values, int64[1,3,272,960] indices) <int64[1] k = {3}> {
            values, indices = TopK <axis=1> (x, k) }""",
        [(noise(1, 192, 272, 960),)])
    # 640 image and class pairs must not mean 640 round trips to the host.
    yield Case("nms_many_classes", 17, """(float[8,8400,4] boxes, float[8,80,8400] scores) => (int64[N,3] kept)
            <int64[1] most = {100}, float[1] overlap = {0.45}, float[1] floor = {0.25}> {
            kept = NonMaxSuppression (boxes, scores, most, overlap, floor) }""",
        [detections(8, 80, 8400)])
    # A count that never leaves the graph need not reach the host; none, about half, then all are selected.
    yield Case("non_zero_gather", 17, """(float[100000] x) => (float total) <float zero = {0}> {
            positive = Greater (x, zero)
            found = NonZero (positive)
            places = Transpose (found)
            values = GatherND (x, places)
            total = ReduceSum <keepdims=0> (values) }""",
        [(whole(100000, limit=50) + shift,) for shift in (-50, 0, 51)])
    # A quantised convolution must not be slower than a float one; binary scales and 7-bit weights keep it exact.
    yield Case("qdq_conv", 17, """(float[1,64,56,56] x) => (float[1,64,56,56] y)
            <float x_step = {0.03125}, float w_step = {0.0009765625}, float b_step = {0.000030517578125},
             float y_step = {0.0625}, int8 zero = {0}> {
            xq = QuantizeLinear (x, x_step, zero)
            xd = DequantizeLinear (xq, x_step, zero)
            wd = DequantizeLinear (w, w_step, zero)
            bd = DequantizeLinear (b, b_step)
            c = Conv <pads=[1,1,1,1]> (xd, wd, bd)
            yq = QuantizeLinear (c, y_step, zero)
            y = DequantizeLinear (yq, y_step, zero) }""",
        [(noise(1, 64, 56, 56),)],
        weights={"w": whole(64, 64, 3, 3, limit=63).astype(np.int8), "b": i32(whole(64, limit=10000))})
    # Layout changes left around activations by an exporter should cost nothing.
    yield Case("transposes_around_elu", 13, """(float[1,84,84,3] x) => (float[1,84,84,64] y) {
            a = Transpose <perm=[0,3,1,2]> (x)
            b = Conv <pads=[1,1,1,1]> (a, w)
            c = Transpose <perm=[0,2,3,1]> (b)
            d = Elu (c)
            e = Transpose <perm=[0,3,1,2]> (d)
            f = Conv <pads=[1,1,1,1]> (e, v)
            g = Transpose <perm=[0,2,3,1]> (f)
            y = Elu (g) }""",
        [(noise(1, 84, 84, 3),)], weights={"w": kernel(32, 3, 3, 3), "v": kernel(64, 32, 3, 3)})
# fmt: on


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("out", type=Path)
    with ThreadPoolExecutor(zoo.cores()) as pool:
        list(pool.map(partial(Case.write, root=parser.parse_args().out), cases()))


if __name__ == "__main__":
    main()

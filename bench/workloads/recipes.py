"""The workloads' weights and inputs, made from seeds.

A skeleton is an exported model whose large weights hold only their per-channel scales, with
"recipe SEED AXIS TRANSPOSED" as the tensor's doc_string. Weights and inputs come from raw PCG64
bits and exactly rounded arithmetic, so their bits are the same on every machine.
"""

import lzma
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bench.zoo import Arrays

SKELETONS = Path(__file__).resolve().parent / "skeletons"
LARGE = 1024  # Float tensors of rank 2 or more with this many elements become recipes.

# The signs of an exported weight's first elements -> its seed, its scale axis and whether it is transposed.
Recipes = dict[bytes, tuple[int, int, bool]]


def noise(seed: int, shape: Sequence[int]) -> np.ndarray:
    """Uniform float32 values in (-1, 1), none of them zero."""
    count = math.prod(shape)
    bits = np.random.PCG64(seed).random_raw((count + 3) // 4).astype("<u8", copy=False)
    values = bits.view("<i2")[:count].astype(np.float32)
    values += np.float32(0.5)
    values *= np.float32(2**-15)
    return values.reshape(shape)


def unscaled_weight(seed: int, shape: Sequence[int], transposed: bool) -> np.ndarray:
    return noise(seed, shape[::-1]).T if transposed else noise(seed, shape)


def tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and tensor attribute, those of subgraphs included."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from tensors(attribute.g)


def load(name: str, skeletons: Path = SKELETONS) -> onnx.ModelProto:
    """The named workload with all its weights."""
    model = onnx.load_from_string(lzma.decompress((skeletons / f"{name}.onnx.xz").read_bytes()))
    for tensor in tensors(model.graph):
        if tensor.doc_string.startswith("recipe "):
            seed, axis, transposed = map(int, tensor.doc_string.split()[1:])
            weight = unscaled_weight(seed, tuple(tensor.dims), bool(transposed))
            weight *= np.frombuffer(tensor.raw_data, "<f4").reshape(-1, *[1] * (weight.ndim - axis - 1))
            tensor.raw_data = np.ascontiguousarray(weight, "<f4").tobytes()
            tensor.ClearField("doc_string")
    return model


def signs(weight: np.ndarray) -> bytes:
    return np.signbit(weight.flat[:128]).tobytes()


def save(name: str, model: onnx.ModelProto, known: Recipes) -> None:
    """Replaces every large weight by its recipe, and writes the skeleton."""
    for tensor in tensors(model.graph):
        if tensor.data_type != onnx.TensorProto.FLOAT or len(tensor.dims) < 2:
            continue
        weight = onnx.numpy_helper.to_array(tensor)
        if weight.size < LARGE or weight.size == max(weight.shape):
            continue
        seed, axis, transposed = known[signs(weight)]
        base = unscaled_weight(seed, weight.shape, transposed)
        others = tuple(i for i in range(weight.ndim) if i != axis)
        total = partial(np.sum, axis=others, dtype=np.float64, keepdims=True)
        scale = (total(abs(weight)) / total(abs(base))).astype("<f4")
        assert np.allclose(base * scale, weight, rtol=1e-6, atol=0), tensor.name
        tensor.raw_data = scale.tobytes()
        tensor.doc_string = f"recipe {seed} {axis} {int(transposed)}"
    path = SKELETONS / f"{name}.onnx.xz"
    path.write_bytes(lzma.compress(model.SerializeToString()))
    print(f"{path.name}: {path.stat().st_size // 1000} kB", flush=True)


def scene(seed: int, height: int, width: int, shapes: int = 60) -> np.ndarray:
    """A [3, H, W] image in [0, 1]: a gradient, rectangles, striped patches, blobs and grain."""
    draws = noise(3 * seed, (shapes, 9)).astype(np.float64) / 2 + 0.5
    base, slope_y, slope_x = noise(3 * seed + 1, (3, 3, 1, 1)).astype(np.float64)
    y, x = np.arange(height)[:, None], np.arange(width)[None, :]
    image = 0.45 + 0.1 * base + 0.3 * (slope_y * (y / height - 0.5) + slope_x * (x / width - 0.5))
    for index, (at_y, at_x, size_y, size_x, kind, period, *colour) in enumerate(draws):
        reach = min(height, width) * (0.3 - 0.24 * index / shapes)
        dy = (y - at_y * height) / (reach * (0.2 + size_y))
        dx = (x - at_x * width) / (reach * (0.2 + size_x))
        rows, columns = (slice(i[0], i[-1] + 1) for i in (np.flatnonzero(abs(d) <= 2) for d in (dy, dx)))
        dy, dx = dy[rows], dx[:, columns]
        if kind < 0.4:
            cover = np.clip((1 - dy * dy - dx * dx) * (1 + 8 * period), 0, 1)
        else:
            cover = 1.0 * ((abs(dy) < 1) & (abs(dx) < 1))
        if kind > 0.8:
            cover *= (y[rows] * (index % 3 - 1) + x[:, columns]) // int(4 + 12 * period) % 2
        patch = image[:, rows, columns]
        patch += cover * (np.reshape(colour, (3, 1, 1)) - patch)
    return np.clip(image.astype(np.float32) + np.float32(0.04) * noise(3 * seed + 2, image.shape), 0, 1)


def batch(seed: int, count: int, height: int = 224, width: int = 224) -> Arrays:
    """Scenes as one [N, 3, H, W] input in [-2, 2]."""
    return [np.stack([scene(seed + i, height, width) for i in range(count)]) * 4 - 2]


def spiked(seed: int, count: int) -> Arrays:
    (images,) = batch(seed, count)
    images[:, 0, 0, 0] = 10000
    return [images]


def text_lines(seed: int, count: int, width: int) -> Arrays:
    return [np.stack([scene(seed + i, 48, width, width // 3) for i in range(count)]) * 2 - 1]


def tokens(seed: int, count: int, length: int) -> Arrays:
    """Token ids and their mask; row i ends in (i + 1) / 16 of its length as padding."""
    ids = (np.random.PCG64(seed).random_raw(count * length) % np.uint64(29522)).astype(np.int64) + 1000
    ids = ids.reshape(count, length)
    ids[:, 0] = 101
    mask = np.arange(length) < length - (np.arange(count)[:, None] % 8 + 1) * length // 16
    return [ids * mask, mask.astype(np.int64)]


def detector_cases(peak: int, grain: float) -> dict[str, Callable[[], Arrays]]:
    return {
        "800x1216": lambda: [scene(1, 800, 1216) * peak],
        "480x640": lambda: [scene(3, 480, 640, 24) * peak],
        "blank": lambda: [(np.float32(0.45) + np.float32(grain) * noise(0, (3, 480, 640))) * peak],
    }


CASES: dict[str, dict[str, Callable[[], Arrays]]] = {
    "resnet18": {"b1": lambda: batch(1, 1)},
    "resnet50": {"b1": lambda: batch(1, 1), "b32": lambda: batch(1, 32)},
    "resnet101": {"b1": lambda: batch(1, 1)},
    "branch": {"small": lambda: spiked(1, 1), "large": lambda: batch(1, 1)},
    "ocr_rec": {f"{n}x{w}": partial(text_lines, 1, n, w) for n, w in [(1, 160), (4, 320), (8, 480)]},
    "faster_rcnn": detector_cases(1, 0.04),
    "cascade_mask_rcnn": detector_cases(255, 0.1),
    "unet_nchw": {"512": lambda: batch(1, 1, 512, 512)},
    "unet_nhwc": {"512": lambda: [batch(1, 1, 512, 512)[0].transpose(0, 2, 3, 1).copy()]},
    "mask_rcnn": detector_cases(1, 0.04),
    "bert_base": {f"{n}x{s}": partial(tokens, 1, n, s) for n, s in [(1, 128), (8, 384)]},
}

"""Each architecture's inputs, in the graph's order. The first case is the one that exports and calibration see."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bench.workloads.recipes import batch, noise, scene
from bench.zoo import Arrays, Feed

SKELETONS = Path(__file__).resolve().parent / "skeletons"
Cases = dict[str, Callable[[], Arrays]]


def ids(count: int, length: int, vocabulary: int) -> np.ndarray:
    draws = np.random.PCG64(length).random_raw((count, length))
    return (draws % np.uint64(vocabulary - 3)).astype(np.int64) + 3


def padding_mask(count: int, length: int) -> np.ndarray:
    """Row i ends in i / 16 of its length as padding."""
    return (np.arange(length) < length - np.arange(count)[:, None] * length // 16).astype(np.int64)


def pictures(count: int, height: int, width: int) -> Arrays:
    return batch(1, count, height, width)


def channels_last(count: int, height: int, width: int) -> Arrays:
    return [pictures(count, height, width)[0].transpose(0, 2, 3, 1) / 2]


def photograph(height: int, width: int) -> Arrays:
    return [scene(1, height, width)]


def padded_pictures(count: int, height: int, width: int) -> Arrays:
    return [*pictures(count, height, width), padding_mask(count, width)[:, None].repeat(height, 1)]


def clip(count: int, frames: int) -> Arrays:
    return [batch(1, count * frames, 112, 112)[0].reshape(count, frames, 3, 112, 112).transpose(0, 2, 1, 3, 4)]


def two_frames(height: int, width: int) -> Arrays:
    both = scene(1, height + 3, width + 5)[None] * 2 - 1
    return [both[..., :height, :width], both[..., 3:, 5:]]


def sound(count: int, samples: int) -> Arrays:
    """Noise whose loudness changes every 50 ms."""
    return [noise(1, (count, samples)) * (noise(2, (count, samples // 800)) + 1).repeat(800, 1)]


def spectrogram(count: int) -> Arrays:
    return [np.stack([scene(i, 80, 3000, 200)[0] for i in range(count)]) * 2 - 1]


def transcript(count: int, length: int) -> Arrays:
    return [ids(count, length, 50000), noise(1, (count, 1500, 384)) * 2]


def words(count: int, length: int, vocabulary: int) -> Arrays:
    return [ids(count, length, vocabulary), padding_mask(count, length)]


def translation(count: int, source: int, target: int) -> Arrays:
    return [*words(count, source, 32000), ids(count, target, 32000)]


def decoding(count: int, new: int, past: int, layers: int, heads: int) -> Arrays:
    """Ids, a mask that pads on the left, positions, and each layer's cached keys and values."""
    mask = padding_mask(count, past + new)[:, ::-1]
    positions = np.maximum(mask.cumsum(1) - 1, 0)[:, past:]
    return [ids(count, new, 49000), mask, positions, *(noise(i, (count, heads, past, 64)) for i in range(2 * layers))]


def phonemes(length: int) -> Arrays:
    """The scales are of the noise, the durations and their noise. Without noise, the speech repeats."""
    return [ids(1, length, 130), np.array([length]), np.array([0, 3.6, 0], np.float32)]


def sized(make: Callable[..., Arrays], *sizes: tuple[int, ...]) -> Cases:
    return {"x".join(map(str, size)): partial(make, *size) for size in sizes}


def batches(side: int = 224, make: Callable[..., Arrays] = pictures, counts: tuple[int, ...] = (1, 8)) -> Cases:
    return {f"b{count}": partial(make, count, side, side) for count in sorted(counts, reverse=True)}


def decoder(layers: int, heads: int) -> Cases:
    return {
        "step": partial(decoding, 2, 1, 200, layers, heads),
        "prompt": partial(decoding, 1, 48, 0, layers, heads),
    }


CASES: dict[str, Cases] = {
    # PyTorch's TorchScript exporter.
    "convnext_tiny": batches(),
    "densenet121": batches(),
    "shufflenet_v2": batches(),
    "swin_t": batches(),
    "r2plus1d_18": sized(clip, (1, 8)),
    "deeplab_v3": sized(pictures, (2, 257, 321), (1, 520, 520)),
    "raft_small": sized(two_frames, (256, 320)),
    "ssdlite": sized(photograph, (480, 640)),
    "retinanet": sized(photograph, (480, 640)),
    "fcos": sized(photograph, (480, 640)),
    "detr": sized(padded_pictures, (2, 320, 416), (1, 640, 853)),
    "wav2vec2": sized(sound, (2, 16000), (1, 80000)),
    "distilgpt2": decoder(6, 12),
    "deberta_v3": sized(partial(words, vocabulary=128000), (4, 128), (1, 24)),
    # PyTorch's dynamo exporter.
    "efficientnet_b0": batches(),
    "mobilevit_xs": batches(256),
    "vit_small": batches(),
    "segformer_b0": sized(pictures, (2, 256, 320), (1, 512, 512)),
    "whisper_encoder": sized(spectrogram, (1,)),
    "whisper_decoder": sized(transcript, (2, 24), (1, 4)),
    "t5_small": sized(translation, (2, 96, 24), (1, 20, 1)),
    "smollm2": decoder(8, 3),
    # tf2onnx.
    "keras_inception_v3": batches(299, channels_last, (1, 4)),
    "keras_efficientnet_v2": batches(224, channels_last),
    # Files as they were published.
    "picodet": sized(pictures, (1, 800, 608)),
    "piper": sized(phonemes, (41,), (120,)),
}


def feeds(name: str, model: onnx.ModelProto) -> dict[str, Feed]:
    """The inputs of each case, under the names that the model has for them."""
    names = [value.name for value in model.graph.input]
    return {case: dict(zip(names, (a.copy() for a in make()), strict=True)) for case, make in CASES[name].items()}

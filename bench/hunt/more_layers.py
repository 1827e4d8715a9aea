"""A second set of layers, for operators that the first lacks. As there, the order of draws and entries is fixed."""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from bench.hunt import blocks, programs
from bench.hunt.programs import Layer, choose

# The rest come from the first set, so that the new layers meet both layouts.
SHARE_OF_NEW_LAYERS = 0.6


def assign_to_slice(x: torch.Tensor, axis: int) -> torch.Tensor:
    y = x.clone()
    part = (slice(None),) * axis + (slice(1, 5),)
    y[part] = x[part].tanh()
    return y


def picture_layer(rng: random.Random, x: torch.Tensor) -> tuple[str, Layer]:
    if rng.random() >= SHARE_OF_NEW_LAYERS:
        return programs.picture_layer(rng, x)
    channels, rank = x.shape[1], x.dim() - 2
    conv, batch_norm, max_pool, avg_pool = (
        getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm", "MaxPool", "AvgPool")
    )
    k = rng.choice([3, 5] if rank == 3 else [3, 9, 21])
    axis = rng.randrange(1, x.dim())
    along = rng.randrange(rank)
    line = [k if other == along else 1 for other in range(rank)]
    padding = rng.choice(["border", "reflection"])
    modules: dict[str, Callable[[], Layer]] = {
        f"depthwise{k}/2": lambda: conv(channels, channels, k, 2, k // 2, groups=channels),
        "depthwise_dilated": lambda: conv(channels, channels, 3, 1, 4, 4, groups=channels),
        "depthwise_doubling": lambda: conv(channels, 2 * channels, 3, 1, 1, groups=channels),
        f"depthwise_line{k}_{along}": lambda: conv(
            channels, channels, line, 1, [n // 2 for n in line], groups=channels
        ),
        f"dense_max_pool{k}": lambda: max_pool(k, 1, k // 2),
        f"avg_pool_inside{k}": lambda: avg_pool(k, 1, k // 2, count_include_pad=False),
        "max_pool2": lambda: max_pool(2),
        "batch_norm": lambda: batch_norm(channels),
        "prelu": lambda: nn.PReLU(channels),
        "inverted_residual3": lambda: blocks.InvertedResidual(rank, channels, 3, 1),
        "inverted_residual5/2": lambda: blocks.InvertedResidual(rank, channels, 5, 2),
        "bottleneck/2": lambda: blocks.Bottleneck(rank, channels, 2),
        "inception": lambda: blocks.Inception(rank, channels),
        "stem": lambda: nn.Sequential(conv(channels, 64, 7, 2, 3), nn.ReLU(), max_pool(3, 2, 1)),
    }
    functions: dict[str, Layer] = {
        "channel_norm": lambda x: F.layer_norm(x.movedim(1, rank + 1), [channels]).movedim(rank + 1, 1),
        "pad_circular": lambda x: F.pad(x, [2] * 2 * rank, "circular"),
        f"every_other{axis}": lambda x: x[(slice(None),) * axis + (slice(None, None, 2),)],
        f"assign{axis}": lambda x: assign_to_slice(x, axis),
        f"swap{axis}": lambda x: x.transpose(max(axis, 2), -1),
        f"log_sum_exp{axis}": lambda x: x - x.logsumexp(axis, keepdim=True),
        f"standardize{axis}": lambda x: x / (x.std(axis, keepdim=True) + 1),
        f"warp_{padding}": lambda x: F.grid_sample(
            x, (x[:, :rank].movedim(1, -1) * 0.02).tanh(), padding_mode=padding, align_corners=True
        ),
    }
    return choose(rng, modules, functions)


def token_layer(rng: random.Random, x: torch.Tensor) -> tuple[str, Layer]:
    if rng.random() >= SHARE_OF_NEW_LAYERS:
        return programs.token_layer(rng, x)
    axis = rng.choice([1, 2])
    functions: dict[str, Layer] = {
        "shift": lambda x: F.pad(x, [0, 0, 1, 0])[:, :-1],
        "swiglu": lambda x: F.silu(x[..., ::2]) * x[..., 1::2],
        "pool_tokens": lambda x: F.avg_pool1d(x.transpose(1, 2), 3, 1, 1).transpose(1, 2),
        f"assign{axis}": lambda x: assign_to_slice(x, axis),
        f"repeat{axis}": lambda x: torch.stack([x, x], axis + 1).flatten(axis, axis + 1),
        f"peak{axis}": lambda x: x / (x.abs().amax(axis, keepdim=True) + 1),
        f"triangle{axis}": lambda x: x.tril() if axis == 1 else x.triu(),
    }
    return choose(rng, {}, functions)


class Program(programs.Program):
    def draw_layer(self, rng: random.Random, x: torch.Tensor, tokens: bool) -> tuple[str, Layer]:
        return (token_layer if tokens else picture_layer)(rng, x)

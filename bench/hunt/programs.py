"""Draws a program of two to five layers from a seed.

Results name programs by seed alone. Any change to the order of the draws, or of a table's entries, changes them all.
"""

import math
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Layer = Callable[[torch.Tensor], torch.Tensor]


def choose(
    rng: random.Random, modules: dict[str, Callable[[], Layer]], functions: dict[str, Layer]
) -> tuple[str, Layer]:
    name = rng.choice([*modules, *functions])
    return name, functions[name] if name in functions else modules[name]()


def picture_layer(rng: random.Random, x: torch.Tensor) -> tuple[str, Layer]:
    """For [batch, channels, *space], with one to three spatial axes."""
    channels, rank, side = x.shape[1], x.dim() - 2, min(x.shape[2:])
    space = tuple(range(2, x.dim()))
    conv, transposed, instance_norm, max_pool, avg_pool = (
        getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose", "InstanceNorm", "MaxPool", "AvgPool")
    )
    out = rng.choice([3, 24, 64, 100, 128, 320])
    k = rng.choice([3, 5, 7, 13])
    k = min(k, 5) if rank == 3 else k
    groups = math.gcd(channels, rng.choice([1, 4, 32]))
    axis = rng.randrange(1, x.dim())
    factor = rng.choice([0.25, 0.5, 1.5, 2.0])
    mode = rng.choice(["nearest", ("linear", "bilinear", "trilinear")[rank - 1], "bicubic" if rank == 2 else "nearest"])
    pad = rng.choice(["reflect", "replicate", "constant"])
    modules: dict[str, Callable[[], Layer]] = {
        f"conv1>{out}": lambda: conv(channels, out, 1),
        f"conv3>{out}": lambda: conv(channels, out, 3, 1, 1),
        f"conv3/2>{out}": lambda: conv(channels, out, 3, 2, 1),
        f"dilated>{out}": lambda: conv(channels, out, 3, 1, 6, 6),
        f"grouped{groups}": lambda: conv(channels, channels, 3, 1, 1, groups=groups),
        f"depthwise{k}": lambda: conv(channels, channels, k, 1, k // 2, groups=channels),
        f"transposed>{out}": lambda: transposed(channels, out, 4, 2, 1),
        f"group_norm{groups}": lambda: nn.GroupNorm(groups, channels),
        "instance_norm": lambda: instance_norm(channels, affine=True),
        f"max_pool{k}": lambda: max_pool(k, 1 + k % 3, k // 2),
        f"avg_pool{k}": lambda: avg_pool(k, 1 + k % 3, k // 2),
    }
    functions: dict[str, Layer] = {
        f"{mode}x{factor}": lambda x: F.interpolate(x, scale_factor=factor, mode=mode),
        f"pad_{pad}": lambda x: F.pad(x, [min(3, side - 1)] * 2 * rank, pad),
        f"softmax{axis}": lambda x: x.softmax(axis) * 8,
        f"cumsum{axis}": lambda x: x.cumsum(axis) / 16,
        # In a float16 file the default epsilon is 0, so padding would be 0 / 0 there but not in the expected output.
        f"normalize{axis}": lambda x: F.normalize(x, dim=axis, eps=1e-4) * 4,
        f"roll{axis}": lambda x: x.roll(2, axis),
        f"flip{axis}": lambda x: x.flip(axis),
        "gate": lambda x: x * x.mean(space, keepdim=True).sigmoid(),
        "channel_max": lambda x: x * x.amax(1, keepdim=True).sigmoid(),
        "concat": lambda x: torch.cat([x, x.tanh()], 1),
        "glu": lambda x: F.glu(x, 1),
        "tokens": lambda x: x.flatten(2).transpose(1, 2),
        "shuffle": lambda x: x.unflatten(1, (groups, channels // groups)).transpose(1, 2).flatten(1, 2),
        "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
        "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
        "warp": lambda x: F.grid_sample(x, (x[:, :rank].movedim(1, -1) * 0.02).tanh(), align_corners=False),
    }
    return choose(rng, modules, functions)


def token_layer(rng: random.Random, x: torch.Tensor) -> tuple[str, Layer]:
    """For [batch, length, width]."""
    width = x.shape[2]
    out = rng.choice([10, 96, 250, 768, 3072])
    head = math.gcd(width, rng.choice([32, 64, 80, 128, 256]))
    causal = rng.random() < 0.5
    axis = rng.choice([1, 2])
    k = rng.choice([1, 10, 64])

    def heads(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(2, (width // head, head)).transpose(1, 2)

    def attention(x: torch.Tensor) -> torch.Tensor:
        mixed = F.scaled_dot_product_attention(heads(x) * 0.3, heads(x.flip(1)), heads(x.sin()), is_causal=causal)
        return mixed.transpose(1, 2).flatten(2)

    modules: dict[str, Callable[[], Layer]] = {
        f"linear>{out}": lambda: nn.Linear(width, out),
        "layer_norm": lambda: nn.LayerNorm(width),
        f"mlp{out}": lambda: nn.Sequential(nn.Linear(width, out), nn.GELU(), nn.Linear(out, width)),
    }
    functions: dict[str, Layer] = {
        f"attention{head}{'_causal' * causal}": attention,
        "rms_norm": lambda x: x * (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt().to(x.dtype),
        "rotate": lambda x: x * 0.8 + torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * 0.6,
        f"log_softmax{axis}": lambda x: x.log_softmax(axis) / 4,
        f"top{k}_{axis}": lambda x: x.topk(k, axis)[0],
        f"cumsum{axis}": lambda x: x.cumsum(axis) / 16,
        "centre": lambda x: x - x.mean(1, keepdim=True),
        "gram": lambda x: x.transpose(1, 2) @ x / 256,
        "channels_first": lambda x: x.transpose(1, 2),
        "gather": lambda x: x[:, torch.arange(x.shape[1], device=x.device) * 7 % x.shape[1]],
    }
    return choose(rng, modules, functions)


class Program(nn.Module):
    """On the GPU, the input has millions of elements. On the CPU it is a toy, and never float16."""

    def __init__(self, seed: int, device: str) -> None:
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.shrink = 1 if device == "cuda" else 8
        shape = self.draw_shape(rng)
        self.dtype = torch.float16 if rng.random() < 0.5 and device == "cuda" else torch.float32
        self.example = torch.randn(shape, device=device)
        self.names: list[str] = []
        self.steps: list[tuple[Layer, bool]] = []  # Each layer, and whether it is residual.
        self.parts = nn.ModuleList()
        self.example_output = self.draw_layers(rng, self.example)

    def draw_shape(self, rng: random.Random) -> list[int]:
        batch = rng.choice([1, 1, 2, 8])
        channels = rng.choice([16, 48, 64, 128, 320])
        self.on_tokens = rng.random() < 0.3
        rank = rng.choice([1, 2, 2, 2, 2, 3])
        side = (rng.uniform(2e6, 3e7) / self.shrink**3 / batch / channels) ** (1 / rank)
        space = [max(8, round(side * rng.uniform(0.7, 1.4) / 2) * 2) for _ in range(rank)]
        if self.on_tokens:
            return [batch * 2, rng.choice([197, 512, 1500, 4096]) // self.shrink, rng.choice([256, 640, 768, 1024])]
        return [batch, channels, *space]

    def draw_layer(self, rng: random.Random, x: torch.Tensor, tokens: bool) -> tuple[str, Layer]:
        return (token_layer if tokens else picture_layer)(rng, x)

    def draw_layers(self, rng: random.Random, x: torch.Tensor) -> torch.Tensor:
        """Keeps each drawn layer that fits `x` and gives a result of a usable size and range. Returns the last."""
        tokens, wanted = self.on_tokens, rng.randint(2, 5)
        for _ in range(40):
            try:
                name, layer = self.draw_layer(rng, x, tokens)
                if ("attention" in name and x.shape[1] > 4096) or (name == "gram" and x.shape[2] > 1024):
                    continue
                y = layer.to(x.device).eval()(x) if isinstance(layer, nn.Module) else layer(x)
            except (RuntimeError, ValueError, NotImplementedError):
                continue
            if not 1e5 / self.shrink**3 < y.numel() < 1.3e8 or not 1e-3 < y.std() < 100 or y.abs().max() > 1e3:
                continue
            residual = y.shape == x.shape and rng.random() < 0.4
            self.names.append(name + "+" * residual)
            self.steps.append((layer, residual))
            if isinstance(layer, nn.Module):
                self.parts.append(layer)
            x = x + F.silu(y) if residual else y
            tokens = tokens != (name in ("tokens", "channels_first"))
            if len(self.steps) == wanted:
                break
        return x

    def step(self, index: int, x: torch.Tensor) -> torch.Tensor:
        layer, residual = self.steps[index]
        return x + F.silu(layer(x)) if residual else layer(x)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for index in range(len(self.steps)):
            x = self.step(index, x)
        return x.contiguous()

    def describe(self) -> str:
        """Such as "float16[2, 64, 300, 412] conv3>24 gate+", where a plus marks a residual layer."""
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.example.shape)} {' '.join(self.names)}"

    def dynamic_axes(self) -> dict[int, str]:
        if self.on_tokens:
            return {0: "batch", 1: "length"}
        return {axis: f"extent{axis}" for axis in range(self.example.dim()) if axis != 1}

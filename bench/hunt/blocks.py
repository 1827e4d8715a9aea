"""Blocks of convolutional networks, whose layers may share a kernel. Each keeps the number of spatial axes."""

import torch
from torch import nn


def conv(rank: int, channels: int, outputs: int, taps: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1](channels, outputs, taps, stride, taps // 2, groups=groups)


class InvertedResidual(nn.Module):
    """With squeeze and excitation."""

    def __init__(self, rank: int, channels: int, taps: int, stride: int) -> None:
        super().__init__()
        wide = 3 * channels
        self.filter = nn.Sequential(
            conv(rank, channels, wide), nn.SiLU(), conv(rank, wide, wide, taps, stride, wide), nn.SiLU()
        )
        self.excite = nn.Sequential(conv(rank, wide, 12), nn.SiLU(), conv(rank, 12, wide), nn.Sigmoid())
        self.project = conv(rank, wide, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.filter(x)
        scaled: torch.Tensor = self.project(x * self.excite(x.mean(tuple(range(2, x.dim())), keepdim=True)))
        return scaled


class Bottleneck(nn.Module):
    """With a projection shortcut."""

    def __init__(self, rank: int, channels: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(conv(rank, channels, 32, 3, stride), nn.ReLU(), conv(rank, 32, channels + 64))
        self.shortcut = conv(rank, channels, channels + 64, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.main(x) + self.shortcut(x))


class Inception(nn.Module):
    def __init__(self, rank: int, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(conv(rank, channels, width), nn.ReLU(), conv(rank, width, 32, 3)) for width in (16, 48)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)

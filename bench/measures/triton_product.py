"""A plain product in Triton, held to mma.sync: what a compiler makes of the instructions of chips other than Hopper."""

import os
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from bench.measures.rates import torch_milliseconds

# Tile M, N and K, warps and stages.
TILES = [(128, 128, 32, 4, 4), (128, 128, 64, 4, 3), (128, 256, 32, 8, 3), (128, 256, 64, 8, 3)]


@triton.jit
def multiply(  # type: ignore[no-untyped-def]
    x, weight, y, n: tl.constexpr, k: tl.constexpr, tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr
):
    """The tiles divide the extents."""
    rows = tl.program_id(1) * tile_m + tl.arange(0, tile_m)
    columns = tl.program_id(0) * tile_n + tl.arange(0, tile_n)
    depths = tl.arange(0, tile_k)
    left = x + rows[:, None] * k + depths[None, :]
    right = weight + columns[None, :] * k + depths[:, None]
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for first in range(0, k, tile_k):
        total = tl.dot(tl.load(left + first), tl.load(right + first), total)
    tl.store(y + rows[:, None] * n + columns[None, :], total.to(tl.float16))


def milliseconds(x: np.ndarray, weight: np.ndarray) -> float:
    """With the best of its tiles, and the weight laid out as in a linear layer."""
    os.environ["DISABLE_MMA_V3"] = "1"
    (m, k), n = x.shape, weight.shape[1]
    a, b = (torch.from_numpy(np.ascontiguousarray(matrix)).cuda() for matrix in (x, weight.T))
    y = a.new_empty((m, n))
    calls = (
        partial(
            multiply[n // columns, m // rows], a, b, y, n, k, rows, columns, depth, num_warps=warps, num_stages=stages
        )
        for rows, columns, depth, warps, stages in TILES
    )
    return min(map(torch_milliseconds, calls))

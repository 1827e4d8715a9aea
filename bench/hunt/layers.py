"""A program with each layer's result as an output, to find the layer that an error comes from."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from bench.hunt.programs import Program


class EveryLayer(nn.Module):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = []
        for index in range(len(self.program.steps)):
            x = self.program.step(index, x)
            results.append(x.contiguous())
        return tuple(results)

    def expected(self, x: torch.Tensor, results: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Each layer in float32, on the engine's own result of the layer before. No error then carries over."""
        self.program.float()
        for index, given in enumerate([x, *results[:-1]]):
            yield self.program.step(index, given.float())

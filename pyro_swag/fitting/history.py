"""The moments of what the later part of a loop has seen, in memory that does not grow."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..core.errors import StateError
from ..core.linalg import converted

#: Blocks are dropped once they began in this first share of a run. The optimiser was then far
#: away, where the gradient has another slope.
_EARLIEST = 0.24


@dataclass(frozen=True)
class Moments:
    """The mean of `count` rows, and sums of products of their deviations from it."""

    count: int
    mean: Tensor
    scatter: Tensor


class History:
    """Moments of consecutive rows, in blocks that grow in length.

    Args:
        rows_of: Turns a list of what was added into a matrix of rows.
        scatter: Sums the wanted products of entries over the rows of a matrix.
        growth: Each block ends this many times as late as the one before.
        gathered: How many rows to gather, so that a few operations can add them all.

    Attributes:
        blocks: The moments of each block, by the number of rows before it.
    """

    def __init__(self, rows_of: Callable, scatter: Callable, growth: float, gathered: int) -> None:
        self.rows_of, self.scatter, self.growth, self.gathered = rows_of, scatter, growth, gathered
        self.clear()

    def clear(self) -> None:
        self.blocks: dict[int, Moments] = {}
        self._waiting: list[Any] = []

    def add(self, item: Any, count: int = 1) -> list[Any]:
        """Add an item of `count` rows. Returns the gathered items, if it completes them."""
        (gathered := self._waiting).append(item)
        if len(gathered) * count < self.gathered:
            return []
        self.blocks, self._waiting = self._all_blocks(), []
        return gathered

    def windows(self) -> list[Moments]:
        """The moments of the last block, of the last two, and so on."""
        return [*accumulate(reversed(self._all_blocks().values()), self._joined)]

    def state(self) -> list[list[Any]]:
        return [[start, dict(vars(block))] for start, block in self._all_blocks().items()]

    def load(self, state: list[list[Any]], row: Tensor) -> None:
        """Take over a state whose rows are such as `row`."""
        self.clear()
        for start, saved in state:
            scatter = checked(saved["scatter"], self.scatter(row[None]))
            self.blocks[int(start)] = Moments(
                int(saved["count"]), checked(saved["mean"], row), scatter
            )

    def _joined(self, first: Moments, second: Moments) -> Moments:
        count = first.count + second.count
        gap, share = second.mean - first.mean, second.count / count
        between = self.scatter(gap[None] * (first.count * share) ** 0.5)
        scatter = between.add_(first.scatter).add_(second.scatter)
        return Moments(count, first.mean.add(gap, alpha=share), scatter)

    def _all_blocks(self) -> dict[int, Moments]:
        """With the waiting rows, less any from a step that overflowed or had no weight."""
        rows = self.rows_of(self._waiting) if self._waiting else None
        if rows is None or not len(rows := rows[rows.square().sum(1).isfinite()]):
            return self.blocks
        blocks, last = dict(self.blocks), max(self.blocks, default=0)
        seen = last + blocks[last].count if blocks else 0
        with torch.autocast(rows.device.type, enabled=False):
            new = Moments(len(rows), mean := rows.mean(0), self.scatter(rows - mean))
            if seen >= self.growth * last:
                blocks[seen] = new
            else:
                blocks[last] = self._joined(blocks[last], new)
        earliest = min(_EARLIEST * (seen + len(rows)), last)
        return {start: block for start, block in blocks.items() if start >= earliest}


def checked(saved: Tensor, like: Tensor) -> Tensor:
    """A copy of a saved tensor of a loop, which must be finite and have the shape of `like`."""
    if saved.shape != like.shape or not saved.isfinite().all():
        raise StateError("The saved state is damaged: its loop holds NaN, or sizes that differ.")
    return converted(saved, like).clone()

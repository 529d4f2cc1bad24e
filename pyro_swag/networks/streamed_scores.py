"""Scores for each token or pixel, without keeping the distribution over classes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..core import metrics
from ..core.errors import DivergenceError
from .alignment import Targets
from .averager import NOT_FINITE, check_same_shape
from .batches import Batch, Batches
from .draws import Draw
from .evaluation import DrawRunner
from .likelihoods import Categorical
from .prediction import Scores, join_rows

#: With `scores_only`, batches share a pass over the draws until their probabilities reach this
#: many bytes. More would take more memory; fewer would make the weights be drawn more often.
SCORE_WINDOW_BYTES = 64 << 20
#: With `scores_only`, logits are normalised in blocks of about this many, to keep copies small.
SCORE_BLOCK = 1 << 20


@torch.no_grad()
def streamed_scores(
    draws: Callable[[], Iterator[Draw]],
    runner: DrawRunner,
    batches: Batches,
    likelihood: Categorical,
    given_targets: Any,
) -> Scores:
    """Average a few batches at a time over all draws, and keep only their scores.

    The entropy of an average needs the average itself, so the loops are the other way around from
    `Averager`'s. `draws` must therefore give the same draws each time that it is called.
    """
    targets = Targets(batches, likelihood, given_targets)
    pending = enumerate(batches)
    statistics: dict[int, dict[str, Tensor]] = {}
    finished: list[tuple[Tensor, Tensor, Tensor | None]] = []
    for first in pending:
        window: list[_Running] = []
        for index, draw in enumerate(draws()):
            if index in statistics:
                draw = replace(draw, buffers=statistics[index], needs_refresh=False)
            with runner.network(draw) as network:
                if runner.bn_batches is not None:  # Refreshed once, for all windows.
                    statistics[index] = draw.weights.buffers()
                if index:
                    for running in window:
                        running.add(runner.output(network, running.batch, likelihood), draw)
                    continue
                held = 0
                for number, batch in chain([first], pending):
                    window.append(running := _Running(number, batch, likelihood, targets))
                    running.add(runner.output(network, batch, likelihood), draw)
                    held += running.probabilities.nbytes
                    if held >= SCORE_WINDOW_BYTES:
                        break
        finished += [running.finish() for running in window]
    entropies, draw_entropies, densities = zip(*finished, strict=True)
    if not all(entropy.isfinite().all() for entropy in entropies):
        raise DivergenceError(NOT_FINITE)
    return Scores(join_rows(draw_entropies), targets.joined(densities), join_rows(entropies))


class _Running:
    """One batch's sums over draws, with one row for each token."""

    probabilities: Tensor

    def __init__(
        self, number: int, batch: Batch, likelihood: Categorical, targets: Targets
    ) -> None:
        self.number, self.batch, self.likelihood, self.targets = number, batch, likelihood, targets
        self.shape: torch.Size | None = None

    def add(self, logits: Tensor, draw: Draw) -> None:
        logits = logits.movedim(self.likelihood.class_dim(logits.dim()), -1)
        table = logits.reshape(-1, logits.shape[-1])
        check_same_shape(self.shape or self._start(table, logits.shape), logits.shape)
        temperature: Any = draw.tuning.spread(self.likelihood) or 1.0
        for block in self.blocks:
            log_probabilities = (table[block] / temperature).log_softmax(-1)
            probabilities = log_probabilities.exp()
            self.probabilities[block].add_(probabilities, alpha=draw.share)
            self.draw_entropy[block].add_(metrics.entropy(probabilities), alpha=draw.share)
            if self.labels is not None:
                own = log_probabilities.gather(1, self.labels[block])[:, 0] + math.log(draw.share)
                self.log_density[block] = torch.logaddexp(self.log_density[block], own)

    def finish(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The entropy, the draws' mean entropy and the log density. The rest is released."""
        assert self.shape is not None
        entropy = torch.cat([metrics.entropy(self.probabilities[block]) for block in self.blocks])
        del self.probabilities
        shape = self.shape[:-1]
        density = None if self.labels is None else self.log_density.reshape(shape)
        return entropy.reshape(shape), self.draw_entropy.reshape(shape), density

    def _start(self, table: Tensor, shape: torch.Size) -> torch.Size:
        # Aligning targets needs only a distribution's shape, which an expanded row has for free.
        one_row = replace(self.likelihood, dim=-1).distribution(table.new_zeros(shape[-1]), None)
        labels = self.targets.of(self.number, self.batch, lambda: one_row.expand(shape[:-1]))
        self.labels = None if labels is None else labels.reshape(-1, 1)
        self.probabilities = torch.zeros_like(table)
        self.draw_entropy = table.new_zeros(len(table))
        self.log_density = table.new_full((len(table),), -math.inf)
        rows = max(1, SCORE_BLOCK // shape[-1])
        self.blocks = [slice(start, start + rows) for start in range(0, len(table) or 1, rows)]
        self.shape = shape
        return shape

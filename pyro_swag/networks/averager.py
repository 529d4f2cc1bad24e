"""Averaging predictions over draws, batch by batch."""

import math
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..core.errors import DivergenceError, SWAGError, warn
from ..core.memory import check_memory
from ..core.private import tree_map, tree_map_only
from .alignment import Targets
from .average import Average
from .batches import Batch, Batches
from .draws import Draw
from .evaluation import DrawRunner
from .likelihoods import USE_NETWORKS, Likelihood, Spread, mean_and_variance
from .prediction import KeptDraws, Prediction, join_rows

#: `predict` holds back up to this many bytes of outputs, and averages them together. For outputs
#: this small, averaging each draw alone would take longer than the arithmetic itself.
WAITING_BYTES = 128 << 10

NOT_FINITE = (
    "The predictions hold NaN or infinite values. Check the inputs for them; if there are none, "
    "the draws are too wide: tune() the scales, or pass bn_data."
)


class Averager:
    """Averages predictions draw by draw, holding one `Average` for each batch."""

    def __init__(
        self,
        batches: Batches,
        likelihood: Likelihood,
        targets: Any = None,
        keep_draws: bool = False,
    ) -> None:
        self.batches, self.likelihood, self.keep_draws = batches, likelihood, keep_draws
        self.averages: list[Average] = []
        self._targets = Targets(batches, likelihood, targets)
        self._shapes: dict[int, torch.Size] = {}
        # For each batch, each draw's mean, variance and share.
        self._kept: list[list[tuple[Tensor, Tensor, float]]] = []
        self._kept_bytes = 0.0

    def add(self, draws: Iterable[Draw], runner: DrawRunner) -> None:
        for (share, spread), alike in groupby(draws, self._share_and_spread):
            waiting: list[list[Any]] = []
            for draw in alike:
                room = self._room_to_wait()
                with runner.network(draw) as network:
                    outputs = runner.outputs(network, self.batches, self.likelihood)
                    if room > 1:
                        # Copies: outputs can be a view of weights that the next draw overwrites.
                        waiting.append([tree_map(torch.clone, part) for _, part in outputs])
                    else:
                        for number, (batch, selected) in enumerate(outputs):
                            self.add_one(number, batch, selected, share, spread)
                        self._targets.check_all_used()
                if len(waiting) >= room:
                    self._add_waiting(waiting, share, spread)
            self._add_waiting(waiting, share, spread)

    def add_one(
        self, number: int, batch: Batch | None, selected: Any, share: float, spread: Spread
    ) -> None:
        """Add one draw's selected outputs for batch `number`. Only its first draw needs `batch`."""
        distribution = self.likelihood.distribution(selected, spread)
        self._check_shape(number, distribution.batch_shape)
        part = Average.of(
            distribution, share, self._targets.of(number, batch, lambda: distribution)
        )
        self._merge(number, part)
        if self.keep_draws:
            self._keep(number, [part.mean], [part.aleatoric], share)

    def add_stacked(
        self,
        number: int,
        batch: Batch | None,
        stacked: Any,
        count: int,
        share: float,
        spread: Spread,
    ) -> None:
        """Add the outputs of `count` draws, stacked in a first dimension, each with `share`."""

        def single(draw: int) -> Any:
            return tree_map_only(Tensor, itemgetter(draw), stacked)

        targets = self._targets.of(
            number, batch, lambda: self.likelihood.distribution(single(0), spread)
        )
        distributions = self.likelihood.stacked_distribution(stacked, spread, targets is not None)
        if distributions is None:
            for draw in range(count):
                self.add_one(number, batch, single(draw), share, spread)
            return
        self._check_shape(number, distributions.batch_shape[1:])
        self._merge(number, Average.of_stack(distributions, share, targets))
        if self.keep_draws:
            self._keep(number, *mean_and_variance(distributions), share)

    def result(self) -> Prediction:
        labels = self._targets.joined([average.log_density for average in self.averages])
        self._check_finite()
        kept = None
        if self._kept:
            by_draw = [list(zip(*parts, strict=True)) for parts in zip(*self._kept, strict=True)]
            means = torch.stack([join_rows(means) for means, _, _ in by_draw])
            variances = torch.stack([join_rows(variances) for _, variances, _ in by_draw])
            shares = means.new_tensor([shares[0] for _, _, shares in by_draw])
            kept = KeptDraws(means, variances, shares)
        return Prediction(self.averages, self.likelihood, labels, kept)

    def _share_and_spread(self, draw: Draw) -> tuple[float, Spread]:
        return draw.share, draw.tuning.spread(self.likelihood)

    def _room_to_wait(self) -> int:
        """How many draws' outputs may be held back. The first draw shows how large they are."""
        size = sum(average.mean.nbytes for average in self.averages)
        return WAITING_BYTES // size if size and self.likelihood.name != "custom" else 0

    def _add_waiting(self, waiting: list, share: float, spread: Spread) -> None:
        for number, parts in enumerate(zip(*waiting, strict=True)):
            self.add_stacked(number, None, tree_map(_stacked, *parts), len(parts), share, spread)
        waiting.clear()

    def _merge(self, number: int, part: Average) -> None:
        if number == len(self.averages):
            self.averages.append(part)
        else:
            check_same_shape(self.averages[number].mean.shape, part.mean.shape)
            self.averages[number] = self.averages[number].merge(part)

    def _check_shape(self, number: int, shape: torch.Size) -> None:
        check_same_shape(self._shapes.setdefault(number, shape), shape)

    def _check_finite(self) -> None:
        if _all_finite(average.mean for average in self.averages):
            return
        is_custom = self.likelihood.name == "custom"
        if is_custom and _all_finite(average.log_density for average in self.averages):
            warn("The likelihood has no known, finite mean, so only log_density and nll hold.")
            return
        raise DivergenceError(
            NOT_FINITE + " A distribution that has no mean can only score targets." * is_custom
        )

    def _keep(self, number: int, means: Any, variances: Any, share: float) -> None:
        if number == len(self._kept):
            self._kept.append([])
            self._kept_bytes += 4 * means[0].nbytes / share
            alternative = "Pass keep_draws=False, or fewer draws or inputs."
            check_memory(self._kept_bytes, means[0].device, "Keeping every draw", alternative)
        self._kept[number] += [(*pair, share) for pair in zip(means, variances, strict=True)]


def _stacked(*tensors: Tensor) -> Tensor:
    for tensor in tensors:
        check_same_shape(tensors[0].shape, tensor.shape)
    return torch.stack(tensors)


def check_same_shape(first: torch.Size, other: torch.Size) -> None:
    if first != other:
        raise SWAGError(
            f"Two draws give outputs of different shapes, {tuple(first)} and {tuple(other)}. "
            + USE_NETWORKS
        )


def _all_finite(parts: Iterable[Tensor | None]) -> bool:
    return all(part is not None and math.isfinite(part.detach().sum()) for part in parts)

"""Averaging predictions over draws, batch by batch, and scoring the targets."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .. import metrics
from ..core.errors import DivergenceError, SWAGError, warn
from ..core.memory import check_memory
from ..core.private import tree_map, tree_map_only
from .batches import Batch, Batches
from .draws import Draw
from .evaluation import DrawRunner
from .likelihoods import USE_NETWORKS, Categorical, Likelihood, Spread
from .prediction import Average, Labels, Prediction, Scores, join_rows

#: With `scores_only`, batches share a pass over the draws until their probabilities reach this
#: many bytes. More would take more memory; fewer would make the weights be drawn more often.
SCORE_WINDOW_BYTES = 64 << 20
#: With `scores_only`, logits are normalised in blocks of about this many, to keep copies small.
SCORE_BLOCK = 1 << 20

_NOT_FINITE = (
    "The predictions hold NaN or infinite values. Check the inputs for them; if there are none, "
    "the draws are too wide: tune() the scales."
)


class Averager:
    """Averages predictions draw by draw, holding one `Average` for each batch."""

    def __init__(
        self, batches: Batches, likelihood: Likelihood, targets: Any, keep_draws: bool = False
    ) -> None:
        self.batches, self.likelihood, self.keep_draws = batches, likelihood, keep_draws
        self.averages: list[Average] = []
        self._targets = _Targets(batches, likelihood, targets)
        self._kept: dict[int, list[tuple[Distribution, float]]] = {}
        self._kept_bytes = 0.0

    def add(self, draws: Iterable[Draw], runner: DrawRunner) -> None:
        for draw in draws:
            spread = draw.tuning.spread(self.likelihood)
            with runner.network(draw) as network:
                outputs = runner.outputs(network, self.batches, self.likelihood)
                for number, (batch, selected) in enumerate(outputs):
                    self.add_outputs(number, batch, selected, draw.share, spread)
            self._targets.check_all_used()

    def add_outputs(
        self, number: int, batch: Batch, selected: Any, share: float, spread: Spread, count: int = 0
    ) -> None:
        """Add one draw's outputs for batch `number`, or those of `count` draws in a stack."""
        if count and (self.keep_draws or self.likelihood.name == "custom"):
            for draw in range(count):
                self.add_outputs(number, batch, _one_draw(selected, draw), share, spread)
            return
        if self.keep_draws:  # Outputs can be a view of weights that the next draw overwrites.
            selected = tree_map_only(Tensor, torch.clone, selected)
        distribution = self.likelihood.distribution(selected, spread)
        shape = (distribution.batch_shape + distribution.event_shape)[bool(count) :]
        targets = self._targets.of(number, batch, selected, shape, bool(count))
        part = Average.of(distribution, share, targets, bool(count))
        if number < len(self.averages):
            self.averages[number] = self.averages[number].merge(part)
        else:
            self.averages.append(part)
            self._kept_bytes += 4 * part.mean.nbytes / share if self.keep_draws else 0
        if self.keep_draws:
            cure = "Pass keep_draws=False, a lower num_samples, or fewer inputs."
            check_memory(self._kept_bytes, part.mean.device, "Keeping every draw", cure)
            self._kept.setdefault(number, []).append((distribution, share))

    def result(self) -> Prediction:
        densities = [average.log_density for average in self.averages]
        labels = self._targets.joined(densities)
        if not _all_finite(average.mean for average in self.averages):
            if self.likelihood.name != "custom":
                raise DivergenceError(_NOT_FINITE)
            if not _all_finite(densities):
                raise DivergenceError(f"{_NOT_FINITE} A likelihood with no mean needs targets.")
            warn("The likelihood has no known, finite mean, so only log_density and nll hold.")
        by_draw = zip(*self._kept.values(), strict=True)
        kept = [([each for each, _ in parts], parts[0][1]) for parts in by_draw]
        return Prediction(self.averages, self.likelihood, labels, kept)


def _one_draw(stacked: Any, draw: int) -> Any:
    return stacked[draw] if isinstance(stacked, Tensor) else tree_map(itemgetter(draw), stacked)


def _all_finite(parts: Iterable[Tensor | None]) -> bool:
    return all(part is not None and math.isfinite(part.detach().sum()) for part in parts)


class _Targets:
    """Each batch's targets, from the batch itself or else from those given for all the rows."""

    def __init__(self, batches: Batches, likelihood: Likelihood, given: Any) -> None:
        self._likelihood = likelihood
        self._unused = None if given is None else batches.lined_up(given)
        self._shapes: list[torch.Size] = []
        #: By the batch's number, its targets and a mask of those that count.
        self._found: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._unscorable: str | None = None

    def of(
        self, number: int, batch: Batch, selected: Any, shape: torch.Size, is_stacked: bool = False
    ) -> Tensor | None:
        """The targets of batch `number`, for which each draw must predict values of `shape`."""
        if number == len(self._shapes):
            self._shapes.append(shape)
            self._find(number, batch, _one_draw(selected, 0) if is_stacked else selected)
        if shape != self._shapes[number]:
            raise SWAGError(
                f"Two draws predict different shapes, {tuple(self._shapes[number])} and "
                f"{tuple(shape)}. {USE_NETWORKS}"
            )
        return self._found[number][0] if number in self._found and not self._unscorable else None

    def check_all_used(self) -> None:
        if self._unused is not None and len(self._unused):
            raise SWAGError(f"There are {len(self._unused)} more targets than inputs.")

    def joined(self, densities: Sequence[Any]) -> Labels:
        """All the targets, with each batch's log densities of them."""
        self.check_all_used()
        if not self._found:
            return Labels()
        values, masks = zip(*self._found.values(), strict=True)
        if self._unscorable or len(values) < len(densities):
            reason = self._unscorable or "Only some of the batches hold targets. Give them to all."
            return Labels(join_rows(values, 0), unscorable=reason)
        masks = tuple(
            torch.ones_like(density, dtype=torch.bool) if mask is None else mask
            for density, mask in zip(densities, masks, strict=True)
        )
        targets, scored = join_rows(values, 0), join_rows(masks, False)
        if isinstance(self._likelihood, Categorical):
            targets = targets.masked_fill(~scored, self._likelihood.ignore_index)
        return Labels(targets, scored, join_rows(densities))

    def _find(self, number: int, batch: Batch, selected: Any) -> None:
        targets, counted = self._likelihood.observed(selected, batch.targets)
        if self._unused is not None:
            rows = (*self._shapes[number], 1)[0]
            targets, self._unused = self._unused[:rows], self._unused[rows:]
        if not isinstance(targets, Tensor):
            return
        try:
            distribution = self._likelihood.distribution(selected, None)
            targets, mask = self._likelihood.align(targets, distribution)
        except SWAGError as error:
            if self._unused is not None:
                raise
            # Labels that merely came along, as of unseen classes, fail only if a score is read.
            self._unscorable, mask = str(error), None
        self._found[number] = targets, mask if counted is None else counted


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
    targets, pending = _Targets(batches, likelihood, given_targets), enumerate(batches)
    statistics: dict[int, dict[str, Tensor]] = {}
    finished: list[list[Tensor]] = []
    for first in pending:
        window: dict[int, _Sums] = {}
        held = 0
        for index, draw in enumerate(draws()):
            if index in statistics:
                draw = replace(draw, buffers=statistics[index], needs_refresh=False)
            # The first draw shows how many batches fit.
            todo = [(n, sums.batch) for n, sums in window.items()] or chain([first], pending)
            with runner.network(draw) as network:
                if draw.needs_refresh and draw.weights.bn_rows:  # Once, for all windows.
                    statistics[index] = draw.weights.buffers()
                for number, batch in todo:
                    logits = runner.output(network, batch, likelihood)
                    labels = targets.of(number, batch, logits, logits.shape[:-1])
                    sums = window[number] = window.get(number) or _Sums(batch, logits)
                    sums.add(logits, labels, draw.share, draw.tuning.spread(likelihood) or 1.0)
                    del logits
                    held += sums.mean.nbytes
                    if not index and held >= SCORE_WINDOW_BYTES:
                        break
        finished += [sums.finish() for sums in window.values()]
    entropies, draw_entropies, densities = zip(*finished, strict=True)
    if not _all_finite(entropies):
        raise DivergenceError(_NOT_FINITE)
    return Scores(join_rows(draw_entropies), targets.joined(densities), join_rows(entropies))


class _Sums:
    """One batch's sums over draws, which grow in place, with one row for each token."""

    def __init__(self, batch: Batch, logits: Tensor) -> None:
        self.batch, self.shape = batch, logits.shape[:-1]
        self.mean = logits.new_zeros(self.shape.numel(), logits.shape[-1])
        self.draw_entropy = logits.new_zeros(len(self.mean))
        self.log_density = logits.new_full((len(self.mean),), -math.inf)
        rows = max(1, SCORE_BLOCK // logits.shape[-1])
        self.blocks = [slice(start, start + rows) for start in range(0, len(self.mean) or 1, rows)]

    def add(self, logits: Tensor, labels: Tensor | None, share: float, temperature: Any) -> None:
        table = logits.reshape(self.mean.shape)
        for block in self.blocks:
            logs = (table[block] / temperature).log_softmax(-1)
            probabilities = logs.exp()
            self.mean[block].add_(probabilities, alpha=share)
            self.draw_entropy[block].add_(metrics.entropy(probabilities), alpha=share)
            if labels is not None:
                own = logs.gather(1, labels.reshape(-1, 1)[block])[:, 0] + math.log(share)
                self.log_density[block] = torch.logaddexp(self.log_density[block], own)

    def finish(self) -> list[Tensor]:
        """The entropy, the draws' mean entropy and the log density. The rest is released."""
        entropy = torch.cat([metrics.entropy(self.mean[block]) for block in self.blocks])
        del self.mean
        return [part.reshape(self.shape) for part in (entropy, self.draw_entropy, self.log_density)]

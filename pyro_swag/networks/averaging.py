"""Averaging predictions over draws, batch by batch, and scoring the targets."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils import data

from ..core import metrics
from ..core.errors import DivergenceError, SWAGError, warn
from ..core.loaders import sampled_rows
from ..core.memory import check_memory
from ..core.private import tree_map, tree_map_only
from .batches import Batch, Batches
from .draws import Draw
from .evaluation import DrawRunner
from .likelihoods import (
    USE_NETWORKS,
    Categorical,
    Likelihood,
    Spread,
    is_standard,
    mean_and_variance,
)
from .prediction import Average, KeptDraws, Labels, Prediction, Scores, join_rows

#: `predict` holds back up to this many bytes of outputs, and averages them together. For outputs
#: this small, averaging each draw alone would take longer than the arithmetic itself.
WAITING_BYTES = 128 << 10
#: With `scores_only`, batches share a pass over the draws until their probabilities reach this
#: many bytes. More would take more memory; fewer would make the weights be drawn more often.
SCORE_WINDOW_BYTES = 64 << 20
#: With `scores_only`, logits are normalised in blocks of about this many, to keep copies small.
SCORE_BLOCK = 1 << 20

_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_NOT_FINITE = (
    "The predictions hold NaN or infinite values. Check the inputs for them; if there are none, "
    "the draws are too wide: tune() the scales."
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
        self._targets = _Targets(batches, likelihood, targets)
        self._shapes: dict[int, torch.Size] = {}
        # For each batch, each draw's mean, variance and share.
        self._kept: list[list[tuple[Tensor, Tensor, float]]] = []
        self._kept_bytes = 0.0
        self._distributions: dict[int, list[Distribution]] = {}
        self._is_standard = True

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
        if self.keep_draws:  # Outputs can be a view of weights that the next draw overwrites.
            selected = tree_map_only(Tensor, torch.clone, selected)
        distribution = self.likelihood.distribution(selected, spread)
        self._check_shape(number, distribution.batch_shape)
        targets = self._targets.of(number, batch, lambda: distribution, selected)
        self._merge(number, part := Average.of(distribution, share, targets))
        self._is_standard = is_standard(distribution)
        if self.keep_draws:
            self._keep(number, [part.mean], [part.aleatoric], share)
            if not self._is_standard:
                self._distributions.setdefault(number, []).append(distribution)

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
            distributions = list(zip(*self._distributions.values(), strict=True))
            kept = KeptDraws(means, variances, shares, distributions)
        return Prediction(self.averages, self.likelihood, labels, kept, self._is_standard)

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
            _check_same_shape(self.averages[number].mean.shape, part.mean.shape)
            self.averages[number] = self.averages[number].merge(part)

    def _check_shape(self, number: int, shape: torch.Size) -> None:
        _check_same_shape(self._shapes.setdefault(number, shape), shape)

    def _check_finite(self) -> None:
        if _all_finite(average.mean for average in self.averages):
            return
        is_custom = self.likelihood.name == "custom"
        if is_custom and _all_finite(average.log_density for average in self.averages):
            warn("The likelihood has no known, finite mean, so only log_density and nll hold.")
            return
        raise DivergenceError(
            _NOT_FINITE + " A distribution that has no mean can only score targets." * is_custom
        )

    def _keep(self, number: int, means: Any, variances: Any, share: float) -> None:
        if number == len(self._kept):
            self._kept.append([])
            self._kept_bytes += 4 * means[0].nbytes / share
            alternative = "Pass keep_draws=False, a lower num_samples, or fewer inputs."
            check_memory(self._kept_bytes, means[0].device, "Keeping every draw", alternative)
        self._kept[number] += [(*pair, share) for pair in zip(means, variances, strict=True)]


def _stacked(*tensors: Tensor) -> Tensor:
    for tensor in tensors:
        _check_same_shape(tensors[0].shape, tensor.shape)
    return torch.stack(tensors)


def _check_same_shape(first: torch.Size, other: torch.Size) -> None:
    if first != other:
        raise SWAGError(
            f"Two draws give outputs of different shapes, {tuple(first)} and {tuple(other)}. "
            + USE_NETWORKS
        )


def _all_finite(parts: Iterable[Tensor | None]) -> bool:
    return all(part is not None and math.isfinite(part.detach().sum()) for part in parts)


class _Targets:
    """Each batch's targets, from the batch itself or else from those given for all the rows."""

    def __init__(self, batches: Batches, likelihood: Likelihood, given: Any = None) -> None:
        self.likelihood = likelihood
        self._unused = None
        if given is not None:
            self._unused = torch.atleast_1d(batches.parser.given_targets(given, batches.data))
        if self._unused is not None and _reorders(batches.data, len(self._unused)):
            raise SWAGError(
                "The loader shuffles or reorders its rows, so they would not line up with "
                "targets=. Turn off shuffling, or put the targets in the batches."
            )
        self._aligned: list[tuple[Tensor | None, Tensor | None]] = []
        self._found: list[Tensor] = []
        self._unscorable: str | None = None

    def of(
        self,
        number: int,
        batch: Batch | None,
        distribution: Callable[[], Distribution],
        selected: Any = None,
    ) -> Tensor | None:
        """The targets of batch `number`, lined up with one draw's distribution at first."""
        if number == len(self._aligned):
            assert batch is not None
            own, counted = self.likelihood.observed(selected, batch.targets)
            exist = self._unused is not None or isinstance(own, Tensor)
            values, mask = self._align(own, distribution()) if exist else (None, None)
            self._aligned.append((values, mask if counted is None else counted))
        return self._aligned[number][0]

    def check_all_used(self) -> None:
        if self._unused is not None and len(self._unused):
            raise SWAGError(f"There are {len(self._unused)} more targets than inputs.")

    def joined(self, densities: Sequence[Tensor | None]) -> Labels:
        """All the targets, with each batch's log densities of them."""
        self.check_all_used()
        if not self._found:
            return Labels()
        if self._unscorable:
            return Labels(join_rows(self._found, 0), unscorable=self._unscorable)
        if len(self._found) < len(densities):
            return Labels(unscorable="Only some of the batches hold targets. Give them to all.")
        known = [density for density in densities if density is not None]
        targets = join_rows([values for values, _ in self._aligned if values is not None], 0)
        masks = [
            torch.ones_like(density, dtype=torch.bool) if mask is None else mask
            for density, (_, mask) in zip(known, self._aligned, strict=True)
        ]
        scored = join_rows(masks, False)
        if isinstance(self.likelihood, Categorical):
            targets = targets.masked_fill(~scored, self.likelihood.ignore_index)
        return Labels(targets, scored, join_rows(known))

    def _align(
        self, own: Tensor, distribution: Distribution
    ) -> tuple[Tensor | None, Tensor | None]:
        if self._unused is not None:
            rows = (distribution.batch_shape + distribution.event_shape + (1,))[0]
            targets, self._unused = self._unused[:rows], self._unused[rows:]
            self._found.append(targets)
            return self.likelihood.align(targets, distribution)
        self._found.append(own)
        try:
            return self.likelihood.align(own, distribution)
        except SWAGError as error:
            # Labels that merely came along, as of unseen classes, fail only if a score is read.
            self._unscorable = str(error)
            return None, None


def _reorders(loader: Any, num_targets: int) -> bool:
    """Whether a loader's rows come in another order than its data set's."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = getattr(sampler, "sampler", sampler)
    if isinstance(sampler, data.SequentialSampler):
        return False
    if isinstance(sampler, _SHUFFLERS):
        return True
    if isinstance(sampler, Sequence | Tensor) and num_targets != len(loader.dataset):  # type: ignore[arg-type]
        return False  # A list of chosen rows: the targets can only be theirs, in its order.
    keys = list(sampled_rows(loader))
    return keys != sorted(keys)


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
    targets = _Targets(batches, likelihood, given_targets)
    pending = enumerate(batches)
    statistics: dict[int, dict[str, Tensor]] = {}
    finished: list[tuple[Tensor, Tensor, Tensor | None]] = []
    for first in pending:
        window: list[_Running] = []
        for index, draw in enumerate(draws()):
            if index in statistics:
                draw = replace(draw, buffers=statistics[index], needs_refresh=False)
            with runner.network(draw) as network:
                if draw.needs_refresh and draw.weights.bn_rows:  # Once, for all windows.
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
        raise DivergenceError(_NOT_FINITE)
    return Scores(join_rows(draw_entropies), targets.joined(densities), join_rows(entropies))


class _Running:
    """One batch's sums over draws, with one row for each token."""

    probabilities: Tensor

    def __init__(
        self, number: int, batch: Batch, likelihood: Categorical, targets: _Targets
    ) -> None:
        self.number, self.batch, self.likelihood, self.targets = number, batch, likelihood, targets
        self.shape: torch.Size | None = None

    def add(self, logits: Tensor, draw: Draw) -> None:
        logits = logits.movedim(self.likelihood.class_dim(logits.dim()), -1)
        table = logits.reshape(-1, logits.shape[-1])
        _check_same_shape(self.shape or self._start(table, logits.shape), logits.shape)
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

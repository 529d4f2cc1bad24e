"""Bayesian model averaging over a network's weights."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..core.checks import check_count
from ..core.errors import DivergenceError, SWAGError, warn
from ..core.memory import check_memory
from ..core.targets import as_tensor
from .average import Average
from .batches import Batch, Batches, BatchParser, Unpack
from .evaluation import DrawRunner
from .likelihoods import Likelihood, LikelihoodLike
from .posterior import Draw, NetworkPosterior, likelihood_for
from .prediction import KeptDraws, Prediction, join_rows

_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Averager:
    """Averages predictions draw by draw, holding one `Average` for each batch."""

    def __init__(
        self,
        batches: Batches,
        likelihood: Likelihood,
        targets: Any = None,
        keep_draws: bool = False,
    ) -> None:
        if targets is not None and isinstance(getattr(batches.data, "sampler", None), _SHUFFLERS):
            raise SWAGError(
                "The loader shuffles its rows, so they would not line up with targets=. Turn off "
                "shuffling, or put the targets in the batches."
            )
        self.batches, self.likelihood, self.keep_draws = batches, likelihood, keep_draws
        self.averages: list[Average] = []
        self._unused_targets = None if targets is None else torch.atleast_1d(as_tensor(targets))
        self._aligned: list[tuple[Tensor | None, Tensor | None]] = []
        self._found_targets: list[Tensor] = []
        self._unscorable: str | None = None
        self._kept: list[tuple[Tensor, Tensor, float]] = []

    def add(self, draws: Iterable[Draw], runner: DrawRunner) -> None:
        for draw in draws:
            spread = draw.tuning.spread(self.likelihood)
            parts = []
            with runner.network(draw) as network:
                outputs = runner.outputs(network, self.batches, self.likelihood)
                for number, (batch, selected) in enumerate(outputs):
                    distribution = self.likelihood.distribution(selected, spread)
                    if number == len(self._aligned):
                        self._aligned.append(self._align(batch, distribution))
                    part = Average.of(distribution, draw.share, self._aligned[number][0])
                    if number == len(self.averages):
                        self.averages.append(part)
                    else:
                        self.averages[number] = self.averages[number].merge(part)
                    if self.keep_draws:
                        parts.append(part)
            if self._unused_targets is not None and len(self._unused_targets):
                raise SWAGError(f"There are {len(self._unused_targets)} more targets than inputs.")
            if self.keep_draws:
                self._keep(parts, draw.share)

    def result(self) -> Prediction:
        self._check_finite()
        targets = scored = kept = None
        if self._unscorable:
            targets = join_rows(self._found_targets, 0)
        elif self._found_targets:
            targets = join_rows([values for values, _ in self._aligned if values is not None], 0)
            masks = [
                torch.ones_like(average.log_density, dtype=torch.bool) if mask is None else mask
                for average, (_, mask) in zip(self.averages, self._aligned, strict=True)
                if average.log_density is not None
            ]
            scored = join_rows(masks, False)
            if self.likelihood.name == "categorical":
                targets = targets.masked_fill(~scored, vars(self.likelihood)["ignore_index"])
        if self._kept:
            means, variances, shares = zip(*self._kept, strict=True)
            kept = KeptDraws(
                torch.stack(means), torch.stack(variances), means[0].new_tensor(shares)
            )
        return Prediction(self.averages, self.likelihood, targets, scored, kept, self._unscorable)

    def _check_finite(self) -> None:
        if _all_finite(average.mean for average in self.averages):
            return
        is_custom = self.likelihood.name == "custom"
        if is_custom and _all_finite(average.log_density for average in self.averages):
            warn("The likelihood has no known, finite mean, so only log_density and nll hold.")
            return
        raise DivergenceError(
            "The predictions hold NaN or infinite values. Check the inputs for them; if "
            "there are none, the draws are too wide: tune() the scales, or pass bn_data."
            + " A distribution that has no mean can only score targets."
            * is_custom
        )

    def _align(
        self, batch: Batch, distribution: Distribution
    ) -> tuple[Tensor | None, Tensor | None]:
        if self._unused_targets is not None:
            rows = (distribution.batch_shape + distribution.event_shape + (1,))[0]
            targets, self._unused_targets = self._unused_targets[:rows], self._unused_targets[rows:]
            self._found_targets.append(targets)
            return self.likelihood.align(targets, distribution)
        if not isinstance(batch.targets, Tensor):
            return None, None
        self._found_targets.append(batch.targets)
        try:
            return self.likelihood.align(batch.targets, distribution)
        except SWAGError as error:
            # Labels that merely came along, as of unseen classes, fail only if a score is read.
            self._unscorable = str(error)
            return None, None

    def _keep(self, parts: list[Average], share: float) -> None:
        means = join_rows([part.mean for part in parts])
        alternative = "Pass keep_draws=False, or fewer draws or inputs."
        check_memory(4 * means.nbytes / share, means.device, "Keeping every draw", alternative)
        self._kept.append((means, join_rows([part.aleatoric for part in parts]), share))


def predict(
    posterior: NetworkPosterior,
    inputs: Any,
    likelihood: LikelihoodLike | None = None,
    num_samples: int = 30,
    bn_data: Any = None,
    generator: torch.Generator | None = None,
    *,
    targets: Any = None,
    keep_draws: bool = False,
    antithetic: bool = False,
    differentiable: bool = False,
    batch_size: int | None = None,
    unpack: Unpack | None = None,
) -> Prediction:
    """Average a network's predictive distributions over draws of its weights.

    Memory does not grow with the number of draws, each draw serves all batches, and the network
    is left exactly as it was.

    Args:
        posterior: A `SWAG` collector, one of its variants, a `MultiSWAG` or a baseline.
        inputs: A tensor, array, tuple or dict, or a loader of those. Targets found in the
            batches are scored.
        likelihood: ``"categorical"``, ``"bernoulli"``, ``"multilabel"``, ``"gaussian"``, an
            object from `pyro_swag.likelihoods`, or a function from outputs to a distribution.
        num_samples: How many weight draws to average.
        bn_data: Training inputs, or a subset, to refresh BatchNorm statistics for each draw.
            False keeps the network's statistics without a warning.
        generator: The source of randomness; by default torch's global one.
        targets: Targets for all the inputs, to get `Prediction.log_density`.
        keep_draws: Also keep each draw's predictions, which memory then grows with.
        antithetic: Draw in pairs mirrored through the mean.
        differentiable: Keep the graph from the inputs to the result.
        batch_size: Split the inputs into batches of at most this many rows.
        unpack: A function from a batch to ``(inputs, targets)``, for unusual batches.
    """
    check_posterior(posterior)
    check_count("num_samples", num_samples)
    network = posterior.weights.network
    parser = BatchParser(network, labelled=False, unpack=unpack)
    batches = Batches("inputs", inputs, parser, batch_size=batch_size)
    averager = Averager(batches, likelihood_for(posterior, likelihood), targets, keep_draws)
    draws = posterior.draws(num_samples, generator, antithetic)
    with torch.set_grad_enabled(differentiable):
        averager.add(
            _copies(draws) if differentiable else draws, DrawRunner(network, bn_data, unpack)
        )
        return averager.result()


def check_posterior(posterior: Any) -> None:
    if not isinstance(posterior, NetworkPosterior):
        raise SWAGError(
            f"Expected a SWAG collector or another network posterior, not a "
            f"{type(posterior).__name__}. For a Pyro guide, use Predictive or FastPredictive."
        )


def _all_finite(parts: Iterable[Tensor | None]) -> bool:
    return all(part is not None and part.isfinite().all() for part in parts)


def _copies(draws: Iterable[Draw]) -> Iterator[Draw]:
    """The backward pass needs every draw's weights, so they cannot share one buffer."""
    return (replace(draw, flat=draw.flat.clone()) for draw in draws)

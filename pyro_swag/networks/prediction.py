"""The result of model averaging, and conformal sets and intervals on top of it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from .. import metrics
from ..core.errors import SWAGError, check_count, check_probability
from ..core.memory import check_memory
from ..core.randomness import draw_seed, seeded
from ..core.tables import as_tensor, match_shape
from .likelihoods import UNKNOWN_NOISE, Likelihood, entrywise, mean_and_variance

_STANDARD = (distributions.Categorical, distributions.Bernoulli, distributions.Normal)


@dataclass(frozen=True)
class Average:
    """Moments of a weighted mixture of predictive distributions, for one batch.

    Attributes:
        family: The class of the draws' distributions.
        share: The total weight of the draws so far.
        epistemic: The variance, over draws, of their means.
        aleatoric: The mean, over draws, of their variances.
        draw_entropy: The mean, over draws, of their entropies.
        log_density: The mixture's log density at the targets, if there are any.
    """

    family: type
    share: float
    mean: Tensor
    epistemic: Tensor
    aleatoric: Tensor
    draw_entropy: Tensor
    log_density: Tensor | None

    @classmethod
    def of(cls, draws: Any, share: float, targets: Tensor | None, is_stacked: bool) -> "Average":
        """Of one draw's distribution, or of a stack of them, in which each has `share`."""
        mean, variance = mean_and_variance(draws)
        density = None if targets is None else draws.log_prob(targets)
        family = type(entrywise(draws))
        entropy = _entropy(_task(family), mean, variance)
        if not is_stacked:  # The outputs can be a view of weights that the next draw overwrites.
            own = mean.clone()
            return cls(family, share, own, torch.zeros_like(own), variance, entropy, density)
        (epistemic, centre), count = torch.var_mean(mean, 0, correction=0), len(mean)
        density = None if density is None else density.logsumexp(0) - math.log(count)
        aleatoric = variance.mean(0)
        return cls(family, share * count, centre, epistemic, aleatoric, entropy.mean(0), density)

    def merge(self, other: "Average") -> "Average":
        share = self.share + other.share
        step = other.share / share
        gap = other.mean - self.mean
        log_density = None
        if self.log_density is not None and other.log_density is not None:
            ours, theirs = self.log_density + math.log1p(-step), other.log_density + math.log(step)
            log_density = torch.logaddexp(ours, theirs)
        mean, epistemic = self.mean.add(gap, alpha=step), self.epistemic.lerp(other.epistemic, step)
        epistemic = epistemic.addcmul(gap, gap, value=step * (1 - step))
        aleatoric = self.aleatoric.lerp(other.aleatoric, step)
        entropy = self.draw_entropy.lerp(other.draw_entropy, step)
        return Average(self.family, share, mean, epistemic, aleatoric, entropy, log_density)


def _task(family: type) -> str:
    if issubclass(family, distributions.Categorical | distributions.OneHotCategorical):
        return "categorical"
    return "bernoulli" if issubclass(family, distributions.Bernoulli) else "regression"


def _entropy(task: str, mean: Tensor, variance: Tensor) -> Tensor:
    """Exact for labels. For regression, that of the Gaussian with this variance."""
    if task == "regression":
        return 0.5 * (2 * torch.pi * torch.e * variance).log()
    return metrics.entropy(mean if task == "categorical" else torch.stack([mean, 1 - mean], -1))


def join_rows(parts: Sequence[Tensor], fill: float = float("nan")) -> Tensor:
    """Concatenate batches, padding those of shorter sequences or smaller images with `fill`."""
    if len(parts) == 1 and parts[0].dim():
        return parts[0]
    parts = [torch.atleast_1d(part) for part in parts]
    rank = max(part.dim() for part in parts)
    # A forward() that ends in squeeze() drops the row dimension of a one-row batch.
    parts = [part if part.dim() == rank else part[None] for part in parts]
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]

    def padded(part: Tensor) -> Tensor:
        widths = [w for d in range(rank - 1, 0, -1) for w in (0, shape[d] - part.shape[d])]
        return torch.nn.functional.pad(part, widths, value=fill) if any(widths) else part

    return torch.cat([padded(part) for part in parts])


@dataclass(frozen=True)
class Labels:
    """The targets of all batches and their log densities, or why they have none."""

    targets: Tensor | None = None
    scored: Tensor | None = None
    log_density: Tensor | None = None
    unscorable: str | None = None


class Scores:
    """What `predict` returns with ``scores_only=True``: one number of each kind for each target.

    Attributes:
        targets: The targets, if any were given or found in the batches.
        scored: Which entries of `log_density` count: all but ignored and padded ones.
    """

    def __init__(self, draw_entropy: Tensor, labels: Labels, entropy: Tensor | None = None) -> None:
        self._entropy, self._draw_entropy, self._labels = entropy, draw_entropy, labels
        self.targets, self.scored = labels.targets, labels.scored

    def __repr__(self) -> str:
        return f"Scores(shape={tuple(self._draw_entropy.shape)})"

    @property
    def entropy(self) -> Tensor:
        """The predictive entropy in nats."""
        assert self._entropy is not None
        return self._entropy

    @property
    def mutual_information(self) -> Tensor:
        """The part of `entropy` that is due to uncertainty about the weights."""
        return (self.entropy - self._draw_entropy).clamp_min(0)

    @property
    def log_density(self) -> Tensor:
        """The log predictive density of each target; zero for those not `scored`."""
        density, scored = self._scored_density()
        self._require_noise()
        return density.masked_fill(~scored, 0.0)

    @property
    def nll(self) -> float:
        """The mean negative log predictive density of the scored targets."""
        # On the CPU, since not every device has float64.
        return -self.log_density[self.scored].detach().cpu().double().mean().item()

    def _scored_density(self) -> tuple[Tensor, Tensor]:
        if self._labels.log_density is None or self.scored is None:
            raise SWAGError(
                self._labels.unscorable
                or "There are no targets to score. Pass targets=, or batches that hold them."
            )
        return self._labels.log_density, self.scored

    def _require_noise(self) -> None:
        """Only a regression can lack it."""


class Prediction(Scores):
    """The predictive distribution, averaged over weight draws.

    Attributes:
        mean: The predictive mean, shaped like the outputs: probabilities, for a classifier.
        epistemic: The variance of the draws' means, which more training data would reduce.
        task: ``"categorical"``, ``"bernoulli"`` or ``"regression"``.
        targets: The targets, if any were given or found in the batches.
        scored: Which entries of `log_density` count: all but ignored and padded ones.
    """

    def __init__(
        self,
        averages: Sequence[Average],
        likelihood: Likelihood,
        labels: Labels,
        kept: Sequence[tuple[Sequence[Distribution], float]],
    ) -> None:
        # `kept` has, for each draw, each batch's distribution and the draw's share.
        self.likelihood, self._kept, self._family = likelihood, kept, averages[0].family
        self.task = _task(self._family)
        self._mean, self._epistemic, self._aleatoric, draw_entropy = (
            join_rows([getattr(average, name) for average in averages])
            for name in ("mean", "epistemic", "aleatoric", "draw_entropy")
        )
        self.mean = likelihood.restore_layout(self._mean)
        self.epistemic = likelihood.restore_layout(self._epistemic)
        super().__init__(draw_entropy, labels)

    def __repr__(self) -> str:
        return f"Prediction(task={self.task!r}, shape={tuple(self.mean.shape)})"

    @property
    def probabilities(self) -> Tensor:
        """A classifier's probabilities with the classes last, as `metrics` takes them."""
        if self.task == "regression":
            raise SWAGError("A regression has no class probabilities. Use mean and interval().")
        if self.task == "bernoulli":
            return torch.stack([1 - self._mean, self._mean], dim=-1)
        return self._mean

    @property
    def aleatoric(self) -> Tensor:
        """The mean of the draws' variances: noise, which no more data would remove."""
        self._require_noise()
        return self.likelihood.restore_layout(self._aleatoric)

    @property
    def variance(self) -> Tensor:
        """The predictive variance: `epistemic` plus `aleatoric`."""
        return self.epistemic + self.aleatoric

    @property
    def entropy(self) -> Tensor:
        """The predictive entropy in nats; for regression, of a Gaussian with this variance."""
        self._require_noise()
        return _entropy(self.task, self._mean, self._epistemic + self._aleatoric)

    @property
    def draws(self) -> Tensor:
        """Each draw's mean, draws first. Needs ``keep_draws=True``."""
        if not self._kept:
            raise SWAGError("Per-draw outputs were not kept. Pass keep_draws=True.")
        return torch.stack([self.likelihood.restore_layout(mean) for mean in self._moments[0]])

    @torch.no_grad()
    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """`n` simulated sets of targets, noise included, with the sets as the first dimension.

        With ``keep_draws=True`` all the rows of a set come from one draw of the weights, so they
        are correlated as the posterior says. Otherwise each row is drawn by itself, and a
        regression's is drawn from one Gaussian. Classes are given as labels, and padding as −1
        or NaN.
        """
        self._require_noise()
        like = self._mean
        size = 2 * check_count("n", n) * like.nbytes
        check_memory(size, like.device, f"Holding n={n:,} sets of targets", "Draw fewer.")
        with seeded(draw_seed(generator), like.device):  # Distributions take no generator.
            if not self._kept:
                sets = self._row_by_row().sample((n,))
                fill = math.nan if sets.is_floating_point() else -1
                return sets.masked_fill(self._draw_entropy.isnan(), fill)
            shares = like.new_tensor([share for _, share in self._kept])
            chosen, made = torch.multinomial(shares, n, True).tolist(), {}
            for draw, count in Counter(chosen).items():
                parts = [part.sample((count,)).movedim(0, -1) for part in self._kept[draw][0]]
                fill = math.nan if parts[0].is_floating_point() else -1
                made[draw] = iter(join_rows(parts, fill).unbind(-1))
        return torch.stack([next(made[draw]) for draw in chosen])

    def cdf(self, values: Any) -> Tensor:
        """The distribution function behind `interval`, at one value or one for each output."""
        means, scales, shares = self._components()
        values = as_tensor(values).to(means.dtype).to(means.device)
        if values.dim():
            values = match_shape(values, self.mean.shape)
        return (torch.special.ndtr((values - means) / scales) * shares).sum(0)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central predictive interval of a regression.

        With ``keep_draws=True`` it is that of the mixture of each draw's Gaussian. Otherwise it
        is that of one Gaussian with the predictive mean and variance.
        """
        tail = (1 - check_probability("level", level)) / 2
        return self._quantile(tail), self._quantile(1 - tail)

    @torch.no_grad()
    def conformal(self, level: float = 0.95) -> "Conformal":
        """Calibrate sets or intervals on this prediction's targets, by split conformal prediction.

        The rows must be new to training and to `tune`. The rule then covers the targets of rows
        like them with probability `level` or more, however wide or narrow the posterior is. Use
        one `Predictor` here and later, so that all rows are scored by the same draws.
        """
        level, scored = check_probability("level", level), self._scored_density()[1]
        targets: Any = self.targets
        if self.task == "regression":
            score = "standardised" if self._has_noise() else "residual"
            scores = (targets - self.mean).abs() / _unit(self, score)
        else:
            if self.task == "categorical" and targets.shape == self._mean.shape:
                targets = targets.argmax(-1)  # One-hot labels.
            labels = targets.long().clamp(0, self.probabilities.shape[-1] - 1)  # Ignored ones.
            score, scores = "probability", -self.probabilities.gather(-1, labels[..., None])[..., 0]
        # Columns are outputs with their own meaning, unless they are the tokens of a sequence.
        is_table = scores.dim() == 2 and scores.shape[1] > 1 and self.task != "categorical"
        if is_table and scored.all():
            return Conformal(level, tuple(_threshold(column, level) for column in scores.T), score)
        return Conformal(level, _threshold(scores[scored].flatten(), level), score)

    def _quantile(self, probability: float) -> Tensor:
        means, scales, _ = self._components()
        each = means + scales * torch.special.ndtri(means.new_tensor(probability))
        low, high = each.amin(0), each.amax(0)
        for _ in range(40 if len(means) > 1 else 0):
            middle = (low + high) / 2
            below = self.cdf(middle) < probability
            low, high = middle.where(below, low), high.where(below, middle)
        return (low + high) / 2

    def _components(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.task != "regression":
            raise SWAGError("Intervals are for regression. For a classifier, use entropy.")
        self._require_noise()
        if not self._kept:
            return self.mean[None], self.variance.sqrt()[None], self.mean.new_ones(())
        shares = self.mean.new_tensor([share for _, share in self._kept])
        means, variances = self._moments
        return means, variances.sqrt(), shares.reshape(-1, *[1] * self.mean.dim())

    @cached_property
    def _moments(self) -> list[Tensor]:
        """The kept draws' means and variances, with the draws first."""
        each = [[*zip(*map(mean_and_variance, parts), strict=True)] for parts, _ in self._kept]
        return [torch.stack([join_rows(moments[n]) for moments in each]) for n in (0, 1)]

    def _row_by_row(self) -> Distribution:
        if not issubclass(self._family, _STANDARD):
            raise SWAGError(
                "A mean and a variance do not define this likelihood's distribution. To sample "
                "from it, predict with keep_draws=True."
            )
        mean = self._mean.nan_to_num(1.0)  # Padding.
        if self.task == "regression":
            return distributions.Normal(mean, self.variance.nan_to_num(1.0).sqrt(), False)
        family = distributions.Bernoulli if self.task == "bernoulli" else distributions.Categorical
        return family(mean.clamp(0, 1), validate_args=False)

    def _has_noise(self) -> bool:
        return self.likelihood.spread_name != "noise" or not self._aleatoric.isnan().all()

    def _require_noise(self) -> None:
        if not self._has_noise():
            raise SWAGError(f"Only mean and epistemic are available. {UNKNOWN_NOISE}")


@dataclass(frozen=True)
class Conformal:
    """A rule whose sets or intervals hold a new row's target with probability `level` or more.

    `Prediction.conformal` makes one. It holds plain numbers only, so it is easy to store.

    Attributes:
        level: The promised coverage.
        threshold: The largest score that is covered; a tuple if each output has its own.
        score: How a target is scored. ``"probability"`` is minus its predicted probability,
            ``"standardised"`` its distance from the mean in predictive standard deviations, and
            ``"residual"``, used if the noise is unknown, its plain distance from the mean.
    """

    level: float
    threshold: float | tuple[float, ...]
    score: str

    def sets(self, prediction: Prediction) -> Tensor:
        """Which classes are in each set: a mask shaped like `Prediction.probabilities`."""
        if self.score != "probability":
            raise SWAGError("This rule was calibrated on a regression. Use interval().")
        probabilities = prediction.probabilities
        return -probabilities <= self._thresholds(probabilities[..., 0])[..., None]

    def interval(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """The lower and upper bounds, shaped like `Prediction.mean`."""
        if self.score == "probability" or prediction.task != "regression":
            raise SWAGError("Intervals are for regression. For a classifier, use sets().")
        half_width = self._thresholds(prediction.mean) * _unit(prediction, self.score)
        return prediction.mean - half_width, prediction.mean + half_width

    def _thresholds(self, outputs: Tensor) -> Tensor:
        thresholds = outputs.new_tensor(self.threshold)
        if thresholds.dim() and outputs.shape[1:] != thresholds.shape:
            raise SWAGError(
                f"This rule was calibrated on {len(thresholds)} outputs for each row, and the "
                f"prediction has shape {tuple(outputs.shape)}. Use the same network for both."
            )
        return thresholds


def _unit(prediction: Prediction, score: str) -> Tensor | float:
    if score == "residual":
        return 1.0
    return prediction.variance.clamp_min(torch.finfo(prediction.mean.dtype).tiny).sqrt()


def _threshold(scores: Tensor, level: float) -> float:
    """The score of rank ⌈(n + 1) level⌉, which covers a new one (Lei et al., 2018)."""
    share = Fraction(str(level))  # In floating point, 0.55 × 100 is above 55.
    rank = math.ceil((len(scores) + 1) * share)
    if rank > len(scores):
        raise SWAGError(
            f"A coverage of {level} needs at least {math.ceil(share / (1 - share))} calibration "
            f"targets, and there are {len(scores)}. Give more, or lower the level."
        )
    return scores.cpu().kthvalue(rank).values.item()

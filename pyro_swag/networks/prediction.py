"""The result of model averaging."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.errors import SWAGError, check_probability
from ..core.targets import as_tensor, match_shape
from .average import Average
from .conformal import Conformal, calibrate
from .likelihoods import UNKNOWN_NOISE, Likelihood, entropy_from_moments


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
class KeptDraws:
    """Per-draw means and variances, draws first, and each draw's share of the average."""

    means: Tensor
    variances: Tensor
    shares: Tensor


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
        kept: KeptDraws | None = None,
    ) -> None:
        self.task = averages[0].task
        self.likelihood, self._kept = likelihood, kept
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
        return entropy_from_moments(self.task, self._mean, self._epistemic + self._aleatoric)

    @property
    def draws(self) -> Tensor:
        """Each draw's mean, draws first. Needs ``keep_draws=True``."""
        if self._kept is None:
            raise SWAGError("Per-draw outputs were not kept. Pass keep_draws=True.")
        return torch.stack([self.likelihood.restore_layout(mean) for mean in self._kept.means])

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

    def conformal(self, level: float = 0.95) -> Conformal:
        """Calibrate sets or intervals on this prediction's targets, by split conformal prediction.

        The rows must be new to training and to `tune`. The rule then covers the targets of rows
        like them with probability `level` or more, however wide or narrow the posterior is. Use
        one `Predictor` here and later, so that all rows are scored by the same draws.
        """
        self._scored_density()
        return calibrate(self, level, self._has_noise())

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
        if self._kept is None:
            return self.mean[None], self.variance.sqrt()[None], self.mean.new_ones(())
        shares = self._kept.shares.reshape(-1, *[1] * self.mean.dim())
        return self._kept.means, self._kept.variances.sqrt(), shares

    def _has_noise(self) -> bool:
        return self.likelihood.spread_name != "noise" or not self._aleatoric.isnan().all()

    def _require_noise(self) -> None:
        if not self._has_noise():
            raise SWAGError(f"Only mean and epistemic are available. {UNKNOWN_NOISE}")

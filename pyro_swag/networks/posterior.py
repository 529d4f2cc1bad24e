"""What `predict` and `tune` need from any distribution over a network's weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..core.checks import check_positive
from .likelihoods import Likelihood, Spread, checked_noise
from .weights import NetworkWeights


@dataclass(frozen=True)
class Tuning:
    """What `tune` chose. None means that the untuned default applies.

    Attributes:
        diagonal_scale: The weight of the diagonal covariance.
        low_rank_scale: The weight of the low-rank covariance.
        temperature: Divides each draw's logits, or multiplies its predicted noise variance.
        noise: The standard deviation of Gaussian noise; a tuple if each output has its own.
        likelihood: The name of the likelihood that `temperature` or `noise` belongs to.
            None applies them to any.
        validation_nll: The negative log-likelihood per target that this choice reached.
    """

    diagonal_scale: float | None = None
    low_rank_scale: float | None = None
    temperature: float | None = None
    noise: Spread = None
    likelihood: str | None = None
    validation_nll: float | None = None

    def __post_init__(self) -> None:
        for name in ("diagonal_scale", "low_rank_scale", "temperature"):
            if (value := getattr(self, name)) is not None:
                number = check_positive(name, value, allow_zero=name != "temperature")
                object.__setattr__(self, name, number)
        if self.noise is not None:
            object.__setattr__(self, "noise", checked_noise(self.noise))

    def spread(self, likelihood: Likelihood) -> Spread:
        if self.likelihood not in (None, likelihood.name) or likelihood.spread_name is None:
            return None
        return getattr(self, likelihood.spread_name)


@dataclass(frozen=True)
class Draw:
    """One set of weights in a model average.

    Attributes:
        flat: The values of `weights`. The next draw may overwrite it.
        share: Its weight in the average. The shares of one pass sum to one.
        needs_refresh: Whether the BatchNorm statistics were computed for other weights.
        buffers: Buffers, by name, to use in place of the network's.
        train_modules: Layers of these types run in training mode, as for MC dropout.
    """

    weights: NetworkWeights
    flat: Tensor
    share: float
    tuning: Tuning
    needs_refresh: bool = True
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    train_modules: tuple[type, ...] = ()


class NetworkPosterior:
    """A source of weight draws. Subclasses give `weights`, `draws` and `posterior`."""

    weights: NetworkWeights
    tuning: Tuning

    @property
    def default_scales(self) -> tuple[float, float]:
        """The untuned diagonal and low-rank scales; zero for a part that it does not have."""
        return 0.0, 0.0

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        """About `num_samples` draws, under `tuning` if given and else under its own."""
        raise NotImplementedError

    def posterior(self, *, tuning: Tuning | None = None) -> Distribution:
        """The distribution of the flat weights, under `tuning` if given."""
        raise NotImplementedError

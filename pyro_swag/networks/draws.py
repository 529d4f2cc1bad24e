"""One draw of a network's weights, and the tuning that it is made under."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import SWAGError, check_choice, check_positive
from .likelihoods import Gaussian, Likelihood, Spread, checked_noise, likelihood_from, options_of
from .weights import NetworkWeights


@dataclass(frozen=True)
class Tuning:
    """What `tune` chose. None means that the untuned default applies.

    Attributes:
        diagonal_scale: The weight of the diagonal covariance.
        low_rank_scale: The weight of the low-rank covariance.
        temperature: Divides each draw's logits, or multiplies its predicted noise variance.
        noise: The standard deviation of Gaussian noise; a tuple if each output has its own.
        likelihood: The name of the likelihood that `temperature` or `noise` belongs to, which is
            also the default from now on. None applies them to any.
        validation_nll: The negative log-likelihood per target that this choice reached.
        likelihood_options: The arguments that the likelihood was made with, as they are saved.
        centre: Where the Gaussian is centred: at the snapshots' ``"mean"``, at the ``"last"``
            one, or at the ``"annealed"`` weights that `explore` finds.
        restart_share: The restarts' share of the draws.
    """

    diagonal_scale: float | None = None
    low_rank_scale: float | None = None
    temperature: float | None = None
    noise: Spread = None
    likelihood: str | None = None
    validation_nll: float | None = None
    likelihood_options: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    centre: str | None = None
    restart_share: float | None = None
    # A likelihood can hold a function, which no file can. As it is not a field, `replace` keeps
    # it and `asdict` leaves it out.
    _given: InitVar[Likelihood | None] = None

    def __post_init__(self, _given: Likelihood | None) -> None:
        for name in ("diagonal_scale", "low_rank_scale", "temperature", "restart_share"):
            if (value := getattr(self, name)) is not None:
                number = check_positive(name, value, allow_zero=name != "temperature")
                object.__setattr__(self, name, number)
        if (self.restart_share or 0) > 1:
            raise SWAGError(f"restart_share must be from 0 to 1, not {self.restart_share}.")
        if self.centre is not None:
            check_choice("centre", self.centre, ("mean", "last", "annealed"))
        if self.noise is not None:
            object.__setattr__(self, "noise", checked_noise(self.noise))
        if _given is not None and _given.name == self.likelihood:
            object.__setattr__(self, "_given", _given)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_given"}

    def __deepcopy__(self, memo: dict) -> "Tuning":
        return self

    def under(self, likelihood: Likelihood) -> "Tuning":
        """The same choice, recorded as belonging to `likelihood`."""
        name, options = likelihood.name, options_of(likelihood)
        return replace(self, likelihood=name, likelihood_options=options, _given=likelihood)

    def tuned_likelihood(self) -> Likelihood | None:
        """The likelihood that this choice belongs to, if it belongs to one."""
        if "_given" in vars(self):
            return vars(self)["_given"]
        if self.noise is not None and self.likelihood_options is None:
            return Gaussian()
        if self.likelihood is None:
            return None
        return likelihood_from(self.likelihood, self.likelihood_options)

    def spread(self, likelihood: Likelihood) -> Spread:
        if self.likelihood not in (None, likelihood.name) or likelihood.spread_name is None:
            return None
        return getattr(self, likelihood.spread_name)


class Drawing(NamedTuple):
    """A request for about `num_samples` draws."""

    num_samples: int
    generator: torch.Generator | None
    antithetic: bool
    tuning: Tuning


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

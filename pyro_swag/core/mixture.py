"""The posteriors that are not one Gaussian: a weighted mixture, and a set of draws."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import Delta, TorchDistribution, constraints
from torch import Tensor

from .errors import StateError, SWAGError
from .gaussian import LowRankGaussian
from .linalg import converted
from .memory import check_memory
from .randomness import deal, device_of


class _Drawn(TorchDistribution):
    """A distribution over one flat vector, which `draw` defines."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector

    def draw(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """`count` draws as a (count, P) tensor."""
        raise NotImplementedError

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        return self.draw(shape[:-1].numel()).reshape(shape)


class Empirical(_Drawn):
    """Equal mass on each row of `points`. One call repeats no row until it has given them all."""

    def __init__(self, points: Tensor, batch_shape: Sequence[int] = ()) -> None:
        self.points = points
        super().__init__(torch.Size(batch_shape), points.shape[1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Empirical":
        return Empirical(self.points, batch_shape)

    @property
    def mean(self) -> Tensor:
        return self.points.mean(0).expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.points.var(0, correction=0).expand(self.shape())

    def draw(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        _check_room(count, self.points[0])
        size = len(self.points)
        order = torch.randperm(size, generator=generator, device=device_of(generator))
        return self.points[order.repeat(math.ceil(count / size))[:count].to(self.points.device)]

    def log_prob(self, value: Tensor) -> Tensor:
        raise SWAGError(_NO_DENSITY)

    def to(self, like: Tensor) -> "Empirical":
        """The same distribution with the dtype and device of `like`."""
        return Empirical(converted(self.points, like))

    def state(self) -> dict[str, Any]:
        return {"points": self.points}


_NO_DENSITY = (
    "This posterior holds draws, which have no density, so it has no ELBO or importance weights. "
    "Predict with it, or use its Gaussian: guide.variant('gaussian'), or swag.posterior()."
)


class Mixture(_Drawn):
    """Unlike `MixtureSameFamily`, it takes components of different kinds and copies none.

    Args:
        components: Gaussians, point masses, sets of draws or other mixtures.
        weights: Their relative masses. By default they are equal.
    """

    def __init__(
        self,
        components: Sequence[Any],
        weights: Sequence[float] | Tensor | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        self.components = list(components)
        masses = [1.0] * len(components) if weights is None else [float(w) for w in weights]
        if len(masses) != len(components) or not (0 < sum(masses) < math.inf and min(masses) >= 0):
            raise SWAGError(f"{len(components)} components cannot have the weights {masses}.")
        self.weights = [mass / sum(masses) for mass in masses]
        super().__init__(torch.Size(batch_shape), components[0].event_shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Mixture":
        return Mixture(self.components, self.weights, batch_shape)

    @property
    def mean(self) -> Tensor:
        return self._weighted_sum([part.mean for part in self.components]).expand(self.shape())

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return self._weighted_sum([c.variance + (c.mean - mean).square() for c in self.components])

    @torch.no_grad()
    def draw(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        like = self.components[0].mean
        _check_room(count, like)
        out = like.new_empty(count, *self.event_shape)
        order = torch.randperm(count, generator=generator, device=device_of(generator))
        shares = order.to(like.device).split(deal(count, self.weights, generator))
        for part, rows in zip(self.components, shares, strict=True):
            if len(rows):
                out[rows] = part.v if isinstance(part, Delta) else part.draw(len(rows), generator)
        return out

    def log_prob(self, value: Tensor) -> Tensor:
        parts = zip(self.components, self.weights, strict=True)
        mixed = torch.stack([c.log_prob(value) + math.log(w) for c, w in parts if w]).logsumexp(0)
        return mixed.expand(torch.broadcast_shapes(mixed.shape, self.batch_shape))

    def to(self, like: Tensor) -> "Mixture":
        """The same distribution with the dtype and device of `like`."""
        return Mixture([moved(part, like) for part in self.components], self.weights)

    def state(self) -> dict[str, Any]:
        return {"components": [part.state() for part in self.components], "weights": self.weights}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Mixture":
        components = [_from_state(part) for part in state["components"]]
        if len({part.event_shape for part in components}) != 1:
            raise StateError("The saved state is damaged: a mixture's components differ in size.")
        return cls(components, state["weights"])

    def _weighted_sum(self, values: list[Tensor]) -> Any:
        return sum(weight * value for weight, value in zip(self.weights, values, strict=True))


def moved(posterior: Any, like: Tensor) -> Any:
    """Any of our posteriors, with the dtype and device of `like`."""
    if isinstance(posterior, Delta):
        return Delta(converted(posterior.v, like), event_dim=1)
    return posterior.to(like)


def _from_state(state: dict[str, Any]) -> Any:
    if "points" not in state:
        return (Mixture if "components" in state else LowRankGaussian).from_state(state)
    points = state["points"]
    if points.dim() != 2 or not len(points) or not points.isfinite().all():
        raise StateError("The saved state is damaged: its draws are missing, or hold NaN.")
    return Empirical(points.clone())


def _check_room(count: int, like: Tensor) -> None:
    check_memory(count * like.nbytes, like.device, f"Holding {count:,} draws", "Draw fewer.")

"""A Gaussian whose precision is Kronecker-factored, layer by layer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ..core.gaussian import standard_normal_


class KroneckerGaussian(TorchDistribution):
    """N(loc, precision⁻¹), where `precision` is laplace-torch's `KronDecomposed`."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, precision: Any, batch_shape: Sequence[int] = ()) -> None:
        self.loc, self.precision = loc, precision
        super().__init__(torch.Size(batch_shape), loc.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "KroneckerGaussian":
        return KroneckerGaussian(self.loc, self.precision, batch_shape)

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.precision.diag(exponent=-1).expand(self.shape())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        return self.draw(shape[:-1].numel()).reshape(shape)

    def draw(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """`count` draws as a (count, P) tensor."""
        noise = standard_normal_(self.loc.new_empty(count, len(self.loc)), generator)
        return self.loc + self._power(noise, -0.5)

    def stream(
        self, count: int, generator: torch.Generator | None = None, antithetic: bool = False
    ) -> Iterator[Tensor]:
        """`count` draws, one at a time. With `antithetic`, every second mirrors the last."""
        flat = self.loc
        for number in range(count):
            flat = 2 * self.loc - flat if antithetic and number % 2 else self.draw(1, generator)[0]
            yield flat

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._power(value - self.mean, 0.5).square().sum(-1)
        return 0.5 * (self.precision.logdet() - len(self.loc) * math.log(2 * math.pi) - distance)

    def _power(self, vectors: Tensor, exponent: float) -> Tensor:
        rows = vectors.reshape(-1, 1, len(self.loc))
        return self.precision.bmm(rows, exponent=exponent).reshape(vectors.shape)

"""Full-data gradients at antithetic draws from a Gaussian."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..core.gaussian import LowRankGaussian
from ..models.target import Target


@dataclass(frozen=True)
class Cloud:
    """The target at the Gaussian's mean plus and minus each row of coloured `noise`."""

    gaussian: LowRankGaussian
    params: Tensor
    noise: Tensor
    losses: Tensor
    gradients: Tensor

    @classmethod
    def at(
        cls, target: Target, gaussian: LowRankGaussian, params: Tensor, noise: Tensor
    ) -> "Cloud":
        points = gaussian.colour(torch.cat([noise, -noise]))
        return cls(gaussian, params, noise, *target.value_and_grad(points, params))

    @cached_property
    def elbo(self) -> float:
        """Up to a constant. Minus infinity if the cloud reaches where the model fails."""
        total = self.gaussian.log_volume - self.losses.mean()
        is_sound = (total + self.gradients.square().sum()).isfinite()
        return total.item() if is_sound else -torch.inf

    @cached_property
    def slopes(self) -> Tensor:
        """Half the difference of each pair's gradients: the Hessian times its offset."""
        plus, minus = self._pairs()
        return (plus - minus) / 2

    @cached_property
    def nonlinearity(self) -> float:
        """The variance, per whitened coordinate, of the part of the gradient that is even.

        A Gaussian posterior has a linear gradient, for which this is zero.
        """
        plus, minus = self._pairs()
        return self.gaussian.whiten_gradient((plus + minus) / 2).var(0).mean().item()

    def _pairs(self) -> tuple[Tensor, ...]:
        return self.gradients[:, : self.noise.shape[1]].chunk(2)

"""Full-data gradients at antithetic draws around a mean."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.potential import Potential
from .mode import equilibrate
from .roots import Root

#: Below this `nonlinearity`, the target is treated as close to Gaussian.
NEARLY_GAUSSIAN = 0.1


class Target:
    """A potential at a temperature."""

    def __init__(self, potential: Potential, temperature: float) -> None:
        self.potential, self.temperature = potential, temperature
        self._params_scale: Tensor | None = None

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        losses, gradients = self.potential.full(points)
        return losses.div_(self.temperature), gradients.div_(self.temperature)

    def params_scale(self, latents: Tensor) -> Tensor:
        """A natural step for each of the model's own parameters, measured once."""
        potential = self.potential
        params = potential.get_params().to(latents)
        if self._params_scale is None and len(params):

            def gradient(values: Tensor) -> Tensor:
                potential.set_params(values)
                return self(latents[None])[1][0, len(latents) :]

            def gradients(rows: Tensor) -> Tensor:
                return torch.stack([gradient(row) for row in rows])

            self._params_scale = equilibrate(gradients, params).clamp_max(params.abs().clamp_min(1))
            potential.set_params(params)
        return params if self._params_scale is None else self._params_scale


@dataclass(frozen=True)
class Cloud:
    """The target at mean ± root · noise.

    Attributes:
        slopes: Half the difference of each pair's gradients: the Hessian times its offset.
    """

    mean: Tensor
    root: Root
    noise: Tensor
    losses: Tensor
    gradients: Tensor
    slopes: Tensor
    nonlinearity: float

    @classmethod
    def at(cls, target: Target, mean: Tensor, root: Root, noise: Tensor) -> "Cloud | None":
        """None if the cloud reaches where the density overflows."""
        offsets = root.apply(noise)
        losses, gradients = target(mean + torch.cat([offsets, -offsets]))
        plus, minus = gradients[:, : len(mean)].chunk(2)
        nonlinearity = root.whiten_gradient((plus + minus) / 2).var(0).mean()
        if not (losses.sum() + gradients.square().sum() + nonlinearity).isfinite():
            return None
        return cls(mean, root, noise, losses, gradients, (plus - minus) / 2, nonlinearity.item())

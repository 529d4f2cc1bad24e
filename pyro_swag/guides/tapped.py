"""A Gaussian that reports the gradient of the model's loss at each of its draws."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ..core.gaussian import LowRankGaussian

#: Takes draws, and the gradient of the negative log joint at each, as rows.
Listener = Callable[[Tensor, Tensor], None]


class Tapped(TorchDistribution):
    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, gaussian: LowRankGaussian, listener: Listener) -> None:
        self.gaussian, self.listener = gaussian, listener
        self._last: tuple[Tensor, Tensor] | None = None
        super().__init__(gaussian.batch_shape, gaussian.event_shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Tapped":
        return Tapped(self.gaussian.expand(batch_shape), self.listener)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self.gaussian.rsample(sample_shape)
        self._last = _Tap.apply(draws, self.gaussian.log_prob(draws), self.listener)
        return self._last[0]

    def log_prob(self, value: Tensor) -> Tensor:
        if self._last is not None and value is self._last[0]:
            return self._last[1]
        return self.gaussian.log_prob(value)


class _Tap(torch.autograd.Function):
    """The identity on draws z and their density log q.

    Any ELBO weighs the model's loss at z as it weighs log q, whether for particles, for the size
    of the data or for mixed precision. So the ratio of their gradients is free of that weight.
    """

    @staticmethod
    def forward(ctx: Any, draws: Tensor, density: Tensor, listener: Listener) -> tuple:
        ctx.save_for_backward(draws)
        ctx.listener = listener
        return draws.clone(), density.clone()

    @staticmethod
    def backward(ctx: Any, of_draws: Tensor, of_density: Tensor) -> tuple:
        size = of_draws.shape[-1]
        draws = ctx.saved_tensors[0].detach().reshape(-1, size)
        gradients = (of_draws / of_density[..., None]).detach().reshape(-1, size)
        usable = gradients.square().sum(1).isfinite()
        if usable.any():
            ctx.listener(draws[usable], gradients[usable])
        return of_draws, of_density, None

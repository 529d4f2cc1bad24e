"""Update rules for one flat vector, given its gradient."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor

from ..models.calls import Call
from ..models.potential import Potential
from .roots import DenseRoot, LowRankRoot, Root

#: Made-up gradient noise is that of minibatches this many times smaller than the data.
NOISE_RATIO = 10.0
_NOISE_BATCHES = 100


class Stepper(Protocol):
    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        """Update `point` in place, with the learning rate multiplied by `factor`."""


class Adam:
    """Adam on one vector. torch's takes longer than a small model's whole gradient.

    `units`, if given, multiplies the rate of each coordinate.
    """

    def __init__(self, point: Tensor, lr: float, units: Tensor | None = None) -> None:
        self.lr, self.units, self.count = lr, units, 0
        self.first, self.second = torch.zeros_like(point), torch.zeros_like(point)

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        self.count += 1
        # Weights of 1/count at first do the work of bias correction. The short memory lets the
        # scale recover from the enormous gradients of a distant start.
        gradient = gradient.clamp(-1e18, 1e18)
        self.first.lerp_(gradient, max(0.1, 1 / self.count))
        self.second.lerp_(gradient.square_(), max(0.05, 1 / self.count))
        first = self.first if self.units is None else self.first * self.units
        point.addcdiv_(first, self.second.sqrt().add_(1e-12), value=-self.lr * factor)


class UserOptimizer:
    """A Pyro optimiser or scheduler, or a factory of torch optimisers."""

    def __init__(self, optim: Any, point: Tensor, lr: float | None) -> None:
        self.optim = optim
        self.parameter = torch.nn.Parameter(point.clone())
        if not isinstance(optim, PyroOptim):
            self.optim = optim([self.parameter])
            self.rates = [lr or group["lr"] for group in self.optim.param_groups]

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        self.parameter.data.copy_(point)
        self.parameter.grad = gradient.clone()
        if isinstance(self.optim, PyroOptim):
            self.optim([self.parameter])
            if isinstance(self.optim, PyroLRScheduler):
                self.optim.optim_objs[self.parameter].step()
        else:
            for group, rate in zip(self.optim.param_groups, self.rates, strict=True):
                group["lr"] = rate * factor
            self.optim.step()
        point.copy_(self.parameter.data)


class ConstantRate:
    """SGD at a constant rate for each of the root's whitened coordinates.

    `noise` is the standard deviation of made-up gradient noise in those coordinates.
    """

    def __init__(self, root: Tensor, rates: Tensor, noise: Tensor) -> None:
        self.root, self.rates, self.noise = root, rates, noise
        self.adds_noise = bool(noise.any())
        self._descent = root * rates
        self._kick = self._descent * noise
        if root.dim() == 1:
            self._descent = self._descent * root
        self._draw = torch.empty_like(rates)

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        if self.root.dim() == 2:
            whitened = gradient @ self.root
            if self.adds_noise:
                whitened.addcmul_(self.noise, self._draw.normal_())
            point.addmv_(self._descent, whitened, alpha=-factor)
            return
        point.addcmul_(self._descent, gradient, value=-factor)
        if self.adds_noise:
            point.addcmul_(self._kick, self._draw.normal_(), value=factor)


def mandt_rates(noise_variances: Tensor, precondition: bool) -> Tensor:
    """The rates whose stationary distribution is nearest the posterior.

    Mandt, Hoffman and Blei (JMLR 2017) give 2B/(N Cₖₖ) for each coordinate, or 2BD/(N tr C) for
    all, on the mean loss. On the summed loss, whose minibatch gradient has variance
    Vₖ = N² Cₖₖ / B, these are 2/Vₖ and 2/mean(V).
    """
    return 2 / (
        noise_variances if precondition else noise_variances.mean().expand_as(noise_variances)
    )


def automatic_stepper(
    potential: Potential, stream: Iterator[Call], point: Tensor, root: Root, precondition: bool
) -> ConstantRate:
    """Mandt's rates, lowered if they would be unstable.

    Where the data give too little gradient noise, or none, it is topped up to that of minibatches
    a tenth of the data: at the mode, that noise is proportional to the curvature.
    """
    size, data = potential.size, potential.data
    curvature = root.curvature()
    floor = torch.full_like(curvature, NOISE_RATIO) if precondition else NOISE_RATIO * curvature
    basis = root if precondition else LowRankRoot.diagonal(torch.ones_like(curvature))
    mean, variances = torch.zeros_like(floor), torch.zeros_like(floor)
    for count in range(1, _NOISE_BATCHES + 1 if data.is_minibatch else 0):
        gradient = potential.gradient(point, next(stream))[:size]
        gap = basis.whiten_gradient(gradient.to(floor)) - mean
        mean += gap / count
        variances += gap.square() * (count - 1) / count / (_NOISE_BATCHES - 1)
    rates = mandt_rates(variances.maximum(floor), precondition)
    rates = rates / max(1.0, _top_curvature(potential, data.epoch[0], point, basis, rates.sqrt()))
    matrix = basis.matrix if isinstance(basis, DenseRoot) else basis.scale
    noise = (floor - variances).clamp_min(0).sqrt()
    return ConstantRate(matrix.to(point), rates.to(point), noise.to(point))


def _top_curvature(
    potential: Potential, call: Call, point: Tensor, root: Root, scale: Tensor
) -> float:
    """The largest eigenvalue of rate × Hessian, by power iteration. SGD diverges from 2."""
    direction, top = torch.randn_like(scale), 1.0
    for _ in range(10):
        length = 1 / math.sqrt(max(top, 1e-2))
        step = root.apply(scale * direction * (length / direction.norm())).to(point)
        plus, minus = (potential.gradient(point + s, call)[: len(point)] for s in (step, -step))
        image = scale * root.whiten_gradient((plus - minus).to(scale)) / (2 * length)
        norm = image.norm().item()
        if not 0 < norm < math.inf:
            top *= 100 if norm else 1
            continue
        direction, top = image, norm
    return top


class WithNoise:
    """Gives another rule the gradient noise that a full-batch model lacks."""

    def __init__(self, stepper: Stepper, root: Root, like: Tensor) -> None:
        self.stepper = stepper
        inverse = root.matrix.inverse() if isinstance(root, DenseRoot) else 1 / root.scale
        self.mixing = (NOISE_RATIO**0.5 * inverse).to(like)

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        draw = torch.randn_like(point)
        noise = draw @ self.mixing if self.mixing.dim() == 2 else draw * self.mixing
        self.stepper.step(point, gradient + noise, factor)

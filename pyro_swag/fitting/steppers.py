"""Update rules for one flat vector, given its gradient."""

from typing import Any, Protocol

import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian, noise_like
from .options import FitOptions

#: Made-up gradient noise is that of minibatches this many times smaller than the data.
NOISE_RATIO = 10.0
#: A gradient of this many sds of the noise that its rate was chosen for never comes by chance. It
#: shows that the rate is unstable, as it is near the wall of a funnel.
LARGEST_GRADIENT = 10.0


class Stepper(Protocol):
    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        """Update `point` in place, with the learning rate multiplied by `factor`."""


class Adam:
    """Adam on one vector. torch's takes longer than a small model's whole gradient."""

    def __init__(self, point: Tensor, lr: float) -> None:
        self.lr, self.count = lr, 0
        self.first, self.second = torch.zeros_like(point), torch.zeros_like(point)

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        self.count += 1
        # Weights of 1/count at first do the work of bias correction. The short memory lets the
        # scale recover from the enormous gradients of a distant start.
        gradient = gradient.clamp(-1e18, 1e18)
        self.first.lerp_(gradient, max(0.1, 1 / self.count))
        self.second.lerp_(gradient.square_(), max(0.05, 1 / self.count))
        point.addcdiv_(self.first, self.second.sqrt().add_(1e-12), value=-self.lr * factor)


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


def chosen_stepper(options: FitOptions, point: Tensor) -> Stepper | None:
    """The rule that the user asked for, if any."""
    if options.optim is not None:
        return UserOptimizer(options.optim, point, options.lr)
    return None if options.lr is None else Adam(point, options.lr)


class ConstantRate:
    """SGD at a constant rate for each whitened coordinate of `root`, a matrix or a diagonal.

    `noise` is the standard deviation of made-up gradient noise in those coordinates. The rates
    suit the curvature at one point only. A step that leads to a far steeper place, or to one where
    the model fails, is taken back, and the rates are halved.
    """

    def __init__(self, root: Tensor, rates: Tensor, noise: Tensor, generator: Generator) -> None:
        self.root, self.generator = root, generator
        self.noise = noise if noise.any() else None
        self._descent = root * rates
        self._largest = LARGEST_GRADIENT * (2 / rates).sqrt()
        self._previous: Tensor | None = None
        self._has_arrived = False

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        is_dense = self.root.dim() == 2
        whitened = gradient @ self.root if is_dense else gradient * self.root
        if (whitened.abs() < self._largest).all():
            self._has_arrived = True
        elif self._previous is not None and (self._has_arrived or not whitened.isfinite().all()):
            point.copy_(self._previous)
            self._descent = self._descent / 2
            return
        else:  # SGD is still on its way from a distant start.
            whitened.clamp_(-self._largest, self._largest)
        self._previous = point.clone()
        if self.noise is not None:
            whitened.addcmul_(self.noise, noise_like(point, len(point), generator=self.generator))
        if is_dense:
            point.addmv_(self._descent, whitened, alpha=-factor)
        else:
            point.addcmul_(self._descent, whitened, value=-factor)


class WithNoise:
    """Gives another rule the gradient noise that a full-batch model lacks.

    Like a minibatch's, its covariance is proportional to the precision of `local`.
    """

    def __init__(self, stepper: Stepper, local: LowRankGaussian, generator: Generator) -> None:
        self.stepper, self.axes, self.generator = stepper, local.axes, generator

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        draw = noise_like(self.axes.scale, len(point), generator=self.generator)
        noise = self.axes.stretched(draw, -1) / self.axes.scale
        self.stepper.step(point, gradient + NOISE_RATIO**0.5 * noise.to(point), factor)

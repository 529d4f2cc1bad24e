"""SVI, Laplace and a point for a Pyro network, with the start and the care that SWAG gets."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from tqdm.auto import tqdm

from ..core.gaussian import LowRankGaussian
from ..core.randomness import spawn_generator
from ..fitting.monitor import Monitor
from ..fitting.network_recipe import Family, HeldOut, fit_network
from ..fitting.options import FitOptions
from ..models.contexts import full_precision
from ..models.serving import Serving
from ..models.target import Target
from .variational import OffsetSVI

#: Minibatches whose gradients estimate Laplace's curvature, to about 10% for each weight.
FISHER_BATCHES = 200
#: SVI's first standard deviation, and Adam's rate, as shares of a weight's typical size.
SVI_FIRST_SCALE, SVI_RATE = 0.1, 0.01
#: SVI is scored after these steps, since a wide prior can lead it away from the data. By the last,
#: standard deviations can have moved by a factor of e⁵ or so.
SVI_STOPS = (62, 250, 1000)
#: At each stop it is scored at its own width, and with its variances times this.
SVI_NARROWING = 1 / 16

#: A `Spread` of the network recipe, which first takes a generator and a monitor.
Method = Callable[..., Family]


def trained_network(
    method: Method, target: Target, options: FitOptions
) -> tuple[LowRankGaussian, Tensor, Serving | None, bool]:
    """Train as `AutoSWAG` does, and fit the method's Gaussian at the trained weights.

    The fit is made without the held-out rows, which choose its width, and then again with them.
    Also returns the model's parameters, how to serve the network, and whether training settled.
    """
    with tqdm(disable=not options.progress) as bar, full_precision():
        generator, monitor = spawn_generator(), Monitor(bar)
        spread = partial(method, generator, monitor)
        result, params = fit_network(target, options, generator, monitor, spread=spread)
    assert result.gaussian is not None and result.report is not None
    return result.gaussian, params, result.serving, result.report.converged


def point_mass(_: Generator, __: Monitor, target: Target, centre: Tensor, *___: Any) -> Family:
    point = centre[: target.size]
    mass = LowRankGaussian.diagonal(point, torch.zeros_like(point))
    return Family(lambda *_: mass, (0.0,), centre[target.size :])


def diagonal_laplace(
    generator: Generator, monitor: Monitor, target: Target, centre: Tensor, units: Tensor, *_: Any
) -> Family:
    """A diagonal precision, with one scale for the data's part and one for the prior's.

    The data's part is the empirical Fisher information, which is the variance of the minibatch
    gradients over the number of batches. The prior's starts at 1 / (typical size)². laplace-torch
    cannot serve here, since a Pyro model may have any likelihood.
    """
    point, params = centre[: target.size], centre[target.size :]
    mean, squares = torch.zeros_like(point), torch.zeros_like(point)
    batches = target.data.stream(generator)
    monitor.begin("curvature", FISHER_BATCHES)
    for count in range(1, FISHER_BATCHES + 1):
        gap = target.gradient(point, params, next(batches))[: target.size] - mean
        mean.add_(gap, alpha=1 / count)
        squares.addcmul_(gap, gap, value=1 - 1 / count)
        monitor.advance()
    fisher = squares / ((FISHER_BATCHES - 1) * target.data.num_batches)
    prior, no_rows = units[: target.size] ** -2, point.new_zeros(0, len(point))

    def at(data_scale: float, prior_scale: float) -> LowRankGaussian:
        return LowRankGaussian(point, no_rows, 1 / (fisher / data_scale + prior / prior_scale))

    return Family(at, (1.0, 1.0), params)


class StoppedSVI:
    """SVI for `steps`. If they are not given, the first held-out rows that it meets choose them."""

    def __init__(self, rank: int, steps: int | None, lr: float | None) -> None:
        self._rank, self._steps, self._lr = rank, steps, lr or SVI_RATE

    def __call__(
        self,
        generator: Generator,
        monitor: Monitor,
        target: Target,
        centre: Tensor,
        units: Tensor,
        held_out: HeldOut | None,
    ) -> Family:
        batches, size, found = target.data.stream(generator), target.size, {}
        svi = OffsetSVI(centre, units, size, self._rank, SVI_FIRST_SCALE, self._lr, self._lr)
        stops = (self._steps,) if self._steps else SVI_STOPS

        def loss(point: Tensor) -> Tensor:
            """SVI needs only its gradient, which the target computes far faster than Pyro."""
            at = point.detach()
            return target.gradient(at[:size], at[size:], next(batches)) @ point

        monitor.begin("SVI", stops[-1])
        for step in range(1, stops[-1] + 1):
            svi.step(loss)
            monitor.advance()
            if step in stops:
                gaussian, params = svi.result()
                found[step] = Family(partial(_scaled, gaussian), (1.0,), params)
        if held_out is not None and len(stops) > 1:
            self._steps = max(stops, key=lambda stop: _score(found[stop], held_out))
        return found[self._steps or stops[-1]]


def _scaled(gaussian: LowRankGaussian, scale: float) -> LowRankGaussian:
    return LowRankGaussian(gaussian.loc, gaussian.rows, scale * gaussian.cov_diag, math.sqrt(scale))


def _score(family: Family, held_out: HeldOut) -> float:
    return max(held_out.score(family.at(scale), family.params) for scale in (1.0, SVI_NARROWING))

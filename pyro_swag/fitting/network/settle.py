"""The last stage: the Gaussian, the latents outside the network, and BatchNorm's statistics."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ...core.estimators import PUBLISHED_SCALES, scaled_gaussian
from ...core.gaussian import LowRankGaussian, spawn_generator
from ...models.contexts import seeded
from ...models.target import Target
from ..monitor import Monitor
from ..options import FitOptions
from ..state import FitState, Info
from .noise import with_noise
from .plan import Plan

#: Minibatches, each at its own draw of the weights, that estimate their curvature.
CURVATURE_BATCHES = 8
#: A site's entries are probed in this many groups, so the curvature is exact for a site that is
#: no larger, and for one whose entries are independent given the rest.
CURVATURE_PROBES = 8
#: The step of the central difference, as a share of a latent's typical size.
CURVATURE_STEP = 0.1
#: Newton steps for a prior's scale. Each moves its logarithm by one at most.
NEWTON_STEPS = 12


def settle(
    target: Target,
    state: FitState,
    generator: torch.Generator,
    options: FitOptions,
    monitor: Monitor,
) -> tuple[FitState, Info]:
    """Give each prior's scale its best value for the trained weights, and make the Gaussian.

    Held-out rows say nothing about the error bar of a noise scale or any other latent outside the
    network, so under calibration those come from the curvature of the loss.
    """
    plan, size, moments = state.plan, target.size, copy.copy(state.moments)
    assert moments is not None
    tuning = state.memo.get("tuning", {"scales": PUBLISHED_SCALES["swag"], "noise": {}})
    spread = scaled_gaussian(moments, *tuning["scales"])
    centre = torch.cat([moments.mean, state.memo["mean_params"]])
    centre = with_prior_scales(plan, centre, spread, generator)
    moments.mean, gaussian = centre[:size].clone(), None
    if options.calibrate:
        wide = with_outside_widths(plan, centre, spread, generator)
        centre = with_noise(plan, centre, spread, tuning["noise"], generator)
        gaussian = LowRankGaussian(centre[:size].clone(), wide.rows, wide.cov_diag, wide.row_scale)
    params = centre[size:].clone()
    serving = state.serving and state.serving.at_mean(target, centre[:size], params)
    return replace(state, moments=moments, gaussian=gaussian, params=params, serving=serving), {}


def with_prior_scales(
    plan: Plan, centre: Tensor, spread: LowRankGaussian, generator: torch.Generator
) -> Tensor:
    """`centre` after Newton's method on the latents and parameters that only priors depend on."""
    places = plan.architecture.of_priors.values()
    if not places:
        return centre
    loss, centre = _Loss(plan, centre, spread, generator), centre.clone()
    for _ in range(NEWTON_STEPS):
        for place in places:
            step = loss.gradient()[place] / loss.curvature([place])[place].abs()
            loss.point[place] -= step.nan_to_num(0).clamp(-1, 1)
    for place in places:
        centre[place] = loss.point[place]
    return centre


def with_outside_widths(
    plan: Plan, centre: Tensor, spread: LowRankGaussian, generator: torch.Generator
) -> LowRankGaussian:
    """`spread` with each latent outside the network given its variance at fixed weights."""
    places = plan.architecture.outside.values()
    if not places:
        return spread
    count = CURVATURE_BATCHES
    losses = (_Loss(plan, centre, spread, generator) for _ in range(count))
    total = sum((loss.curvature(places) for loss in losses), torch.zeros_like(centre))
    curvature = total[: len(spread.loc)] / count
    is_curved = (curvature > 0) & curvature.isfinite()
    variances = curvature.reciprocal().where(is_curved, spread.cov_diag)
    return LowRankGaussian(spread.loc, spread.rows * ~is_curved, variances, spread.row_scale)


class _Loss:
    """The loss on one minibatch, at one draw of the weights, and with one dropout mask."""

    def __init__(
        self, plan: Plan, centre: Tensor, spread: LowRankGaussian, generator: torch.Generator
    ) -> None:
        self._plan, self._seed = plan, spawn_generator(generator).initial_seed() % 2**32
        self._batch = next(plan.whole.data.stream(generator))
        self.point = torch.cat([spread.draw(1, generator)[0], centre[plan.whole.size :]])
        for place in plan.architecture.outside.values():
            self.point[place] = centre[place]

    def gradient(self, offset: Tensor | float = 0.0) -> Tensor:
        target, point = self._plan.whole, self.point + offset
        with seeded(self._seed, point.device):
            return target.gradient(point[: target.size], point[target.size :], self._batch)

    def curvature(self, places: Iterable[slice]) -> Tensor:
        """The diagonal of the Hessian at `places`, by central differences, and zero elsewhere."""
        curvature = torch.zeros_like(self.point)
        for place in places:
            for first in range(place.start, place.stop)[:CURVATURE_PROBES]:
                group = slice(first, place.stop, CURVATURE_PROBES)
                step = torch.zeros_like(self.point)
                step[group] = CURVATURE_STEP * self._plan.units[group]
                change = self.gradient(step) - self.gradient(-step)
                curvature[group] = change[group] / (2 * step[group])
        return curvature

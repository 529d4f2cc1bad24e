"""The check: which of a Gaussian's error bars are wrong, and whether float32 can tell.

Short Markov chains start at draws from the Gaussian, and drift toward the posterior. Each has a
twin that follows the Gaussian itself with the same random numbers (Pinto and Neal, 2001). Where
the Gaussian is right the twins stay together, so few draws settle the matter, however many
latents there are. Where it is wrong, the gap between the two sets of draws is its error.
"""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.randomness import noise_like
from ..models.target import Target
from . import hmc
from .curvature import loss_of
from .monitor import Monitor

#: A mean is wrong if it is off by this many sds, and an sd if it is off by this share.
WRONG_SHIFT, WRONG_WIDTH = 0.2, 0.15
#: The gradients that each chain may take, for each chain that can be afforded, and the most of
#: them in one trajectory.
GRADIENTS_PER_CHAIN, LEAPFROGS = 12, 12
#: Nothing passes until the trajectories add up to this many quarter turns.
FEWEST_TURNS = 4
#: What the report calls the linear combinations that are checked beside the sites.
SUMS = "sums of latents"


class Errors(NamedTuple):
    """One site's worst errors. A severity is a share of the error that counts as wrong.

    `least` and `greatest` bound the worst severity, allowing for the check's own noise.
    """

    is_suspect: bool
    severity: float
    least: float
    greatest: float
    shift: float
    ratio: float


@torch.no_grad()
def check(
    target: Target,
    gaussian: LowRankGaussian,
    params: Tensor,
    generator: Generator,
    monitor: Monitor,
) -> dict[str, Errors] | None:
    """The errors of the visible latents, the deterministic sites and some sums of latents.

    None if the chains neither find a suspect nor travel far enough to pass the Gaussian.
    """
    loss, count = hmc.whitened(loss_of(target, params), gaussian), hmc.affordable_chains(target)
    starts = noise_like(gaussian.axes.scale, count + 4, target.size, generator=generator)
    # What the Gaussian leaves unexplained of a gradient points along its worst directions.
    probes, starts = starts[:4], starts[4:]
    sums = (loss(probes)[1] - probes).nan_to_num(0.0, 0.0, 0.0)
    chains, twins = hmc.Chains.at(starts, loss), hmc.Chains.at(starts, _standard_normal)
    budget, step = GRADIENTS_PER_CHAIN * count, hmc.first_step(target.size)
    monitor.begin("checking", budget)
    path: list[Tensor] = []
    turns, next_look = 0.0, 8
    while budget > 0:
        push = hmc.Push.draw(starts, step, hmc.QUARTER_TURN, min(LEAPFROGS, budget), generator)
        chains, stats = hmc.transition(loss, chains, push)
        twins, _ = hmc.transition(_standard_normal, twins, push)
        path.append(torch.stack([chains.positions, twins.positions]))
        turns += push.leapfrogs * step * float(stats.acceptance_rate.mean()) / hmc.QUARTER_TURN
        step, budget = hmc.adapted(step, stats), budget - push.leapfrogs
        monitor.advance(push.leapfrogs)
        if len(path) < next_look and budget:
            continue
        # The chains are still near their start in the first quarter of the path.
        positions, next_look = torch.stack(path[len(path) // 4 :], 2), 2 * next_look
        errors = _site_errors(target, params, gaussian.colour(positions))
        if target.size > 1 and target.visible.layout.size == target.size:
            errors[SUMS] = _errors(positions @ sums.T)
        has_travelled = turns >= FEWEST_TURNS
        has_passed = has_travelled and all(e.greatest < 1 for e in errors.values())
        if has_passed or (has_travelled and any(e.least > 1 for e in errors.values())):
            return errors
    # With the budget spent, a margin of one standard error must do, in place of three.
    has_passed = has_travelled and all(2 * e.severity + e.greatest < 3 for e in errors.values())
    return errors if has_passed or any(e.is_suspect for e in errors.values()) else None


def _standard_normal(positions: Tensor) -> tuple[Tensor, Tensor]:
    return positions.square().sum(1) / 2, positions


def _site_errors(target: Target, params: Tensor, points: Tensor) -> dict[str, Errors]:
    rows, visible = points.flatten(0, 2).to(target.start), target.visible
    sites = visible.constrain(rows[:, : visible.layout.size]) | _deterministic(target, params, rows)
    shape = *points.shape[:3], -1
    return {name: _errors(precise(v).reshape(shape)) for name, v in sites.items() if v.numel()}


def _deterministic(target: Target, params: Tensor, points: Tensor) -> dict[str, Tensor]:
    """A site with an element for each row of the data is judged on 256 that are evenly spaced."""
    parts = []
    for block in points.split(max(1, (1 << 23) // (target.data.num_rows + target.size))):
        found = target.deterministic(block, params)
        flat = {name: values.reshape(len(block), -1) for name, values in found.items()}
        parts.append({n: v[:, :: v.shape[1] // 256 + 1].clone() for n, v in flat.items()})
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _errors(values: Tensor) -> Errors:
    """From values of shape (2, chains, draws, elements): the chains' own, then their twins'."""
    # A value that overflows has no spread to compare, and the largest number stands in for it.
    single = torch.finfo(torch.float32)
    values = values.nan_to_num(0.0, single.max, -single.max)
    chain_means = values.mean(2)
    means = chain_means.mean(1, keepdim=True)
    chain_variances = (values - means[:, None]).square().mean(2)
    # The floor gives a constant, such as a zero of a triangular matrix, no error.
    variances = chain_variances.mean(1, keepdim=True) + single.tiny + (single.eps * means).square()
    shifts = (chain_means[1] - chain_means[0]) / variances[0].sqrt()
    ratio = (variances[1, 0] / variances[0, 0]).sqrt()
    # Each chain's part in the log ratio, to first order. hmc.Chains are independent, and draws not.
    parts = (chain_variances[1] / variances[1] - chain_variances[0] / variances[0]) / 2
    bounds = values.new_tensor([[WRONG_SHIFT], [WRONG_WIDTH]])
    severities = torch.stack([shifts.mean(0), ratio - 1]).abs() / bounds
    doubts = torch.stack([shifts.std(0), parts.std(0) * ratio]) / math.sqrt(len(shifts)) / bounds
    doubt = doubts.median(1).values
    # Among n elements, noise alone reaches about √(2 ln n) standard errors. So a lone element's
    # error may be underestimated, while the worst of many is overestimated.
    noise = math.sqrt(3 * math.log(len(ratio))) * doubt
    alarm = torch.maximum(noise, 1 - doubt + noise / 2)
    worst = [(severities + errors * doubts).max() for errors in (0, -3, 3)]
    worst += [shifts.mean(0).abs().max(), ratio[ratio.log().abs().argmax()]]
    return Errors(bool((severities.amax(1) > alarm).any()), *map(float, worst))


def needs_float64(
    target: Target, gaussian: LowRankGaussian, params: Tensor, generator: Generator
) -> bool:
    """Whether rounding makes the loss rough enough to mislead a test of acceptance.

    Over a short step, a smooth loss changes by the step times the mean of its two gradients.
    """
    if target.start.dtype == torch.float64 or target.data.is_random:
        return False
    steps = 0.01 * noise_like(gaussian.axes.scale, 8, target.size, generator=generator)
    steps[0] = 0
    losses, gradients = hmc.whitened(loss_of(target, params), gaussian)(steps)
    gaps = losses - losses[0] - ((gradients + gradients[0]) / 2 * steps).sum(1)
    return bool(gaps.abs().nanmean() > 0.03)

"""Hamiltonian Monte Carlo for many chains at once, in whitened coordinates.

All chains take the same number of leapfrog steps, so that each step is one vectorised gradient
(Hoffman, Radul and Sountsov, 2021).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.gaussian import Axes, noise_like
from ..core.linalg import precise
from ..models.target import Target

#: The mean acceptance probability that the step size is tuned for. It is Stan's default.
ACCEPTANCE = 0.8
#: If the other trajectories are accepted this often, those that diverged met a wall, such as a
#: point where the model fails, and a smaller step would not help.
EXACT_ACCEPTANCE = 0.98
#: A trajectory whose energy grows by this much has diverged (Hoffman and Gelman, 2014).
DIVERGENT_ENERGY = 1000.0
#: The first step size is this many times d^(−1/4), the scaling for d whitened coordinates.
FIRST_STEP = 1.0
#: A trajectory's duration varies by this share, so that no period is hit every time.
JITTER = 0.5

#: Gives the losses and their gradients at each row of its argument.
Loss = Callable[[Tensor], tuple[Tensor, Tensor]]


class WhitenedLoss:
    """A target's loss in coordinates u, for the points loc + R u that `axes` describe."""

    def __init__(self, target: Target, params: Tensor, loc: Tensor, axes: Axes) -> None:
        self.target, self.params = target, params
        self.loc, self.axes = precise(loc), Axes(*map(precise, axes))

    def colour(self, positions: Tensor) -> Tensor:
        return self.loc + self.axes.stretched(positions) * self.axes.scale

    def whiten(self, points: Tensor) -> Tensor:
        return self.axes.stretched((points - self.loc) / self.axes.scale, -1)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        losses, gradients = self.target.value_and_grad(self.colour(positions), self.params)
        return losses, self.axes.stretched(gradients[:, : self.target.size] * self.axes.scale)


class Chains(NamedTuple):
    """Where the chains stand, a row for each."""

    positions: Tensor
    losses: Tensor
    gradients: Tensor

    @classmethod
    def at(cls, positions: Tensor, loss: Loss) -> "Chains":
        """A chain that starts where the model fails starts at another chain's position instead."""
        chains = cls(positions, *loss(positions))
        return chains.keeping(chains.losses.isfinite() & chains.gradients.isfinite().all(1))

    def keeping(self, is_kept: Tensor) -> "Chains":
        """The other chains are replaced by copies of the kept ones, if there are any."""
        kept = is_kept.nonzero()[:, 0]
        if not len(kept):
            return self
        numbers = torch.arange(len(is_kept), device=kept.device)
        rows = numbers.where(is_kept, kept[numbers % len(kept)])
        return Chains(*(part[rows] for part in self))


class Plan(NamedTuple):
    """All the randomness of one transition."""

    momenta: Tensor
    step_sizes: Tensor
    leapfrogs: int
    uniforms: Tensor

    @classmethod
    def draw(
        cls, like: Tensor, step: float, duration: float, most: int, generator: torch.Generator
    ) -> "Plan":
        """For chains at `like`, with trajectories of about `duration` in at most `most` steps."""
        uniforms = torch.rand(3, len(like), generator=generator, device="cpu").to(like)
        duration *= 1 + JITTER * (2 * float(uniforms[0, 0]) - 1)
        leapfrogs = max(1, round(min(duration / step, most)))
        # These average `step`, and a few are small enough to free a chain from a tight corner.
        step_sizes = step * 1.5 * uniforms[1].sqrt()
        momenta = noise_like(like, *like.shape, generator=generator)
        return cls(momenta, step_sizes, leapfrogs, uniforms[2])


class Stats(NamedTuple):
    """What one transition did to each chain, under ArviZ's names."""

    lp: Tensor
    acceptance_rate: Tensor
    diverging: Tensor
    energy: Tensor
    n_steps: Tensor
    step_size: Tensor


def transition(loss: Loss, chains: Chains, plan: Plan) -> tuple[Chains, Stats]:
    """Follow one trajectory from each chain, and accept or reject its end.

    The test uses the losses alone, so the posterior is kept even if the gradients are wrong.
    """
    steps, (positions, losses, gradients) = plan.step_sizes[:, None], chains
    before = losses + plan.momenta.square().sum(1) / 2
    limit, is_sound = before + DIVERGENT_ENERGY, before.isfinite()
    momenta = plan.momenta + steps / 2 * gradients
    for _ in range(plan.leapfrogs):
        momenta = momenta.addcmul(steps, gradients, value=-1)
        # A chain that has diverged waits at its start, where the model is known to run.
        positions = positions.addcmul(steps, momenta).where(is_sound[:, None], chains.positions)
        losses, gradients = loss(positions)
        is_sound = is_sound & (losses < limit) & gradients.sum(1).isfinite()
    after = losses + (momenta - steps / 2 * gradients).square().sum(1) / 2
    is_sound = is_sound & (after < limit)
    acceptance = (before - after).clamp_max(0).exp().where(is_sound, 0.0)
    moves = plan.uniforms < acceptance
    chains = Chains(
        positions.where(moves[:, None], chains.positions),
        losses.where(moves, chains.losses),
        gradients.where(moves[:, None], chains.gradients),
    )
    counts = torch.full_like(moves, plan.leapfrogs, dtype=torch.long)
    energy = after.where(moves, before)
    return chains, Stats(-chains.losses, acceptance, ~is_sound, energy, counts, plan.step_sizes)


def first_step(size: int) -> float:
    return FIRST_STEP / size**0.25


def adapted(step: float, stats: Stats, divergence_weight: float = 0.0) -> float:
    """A step size nearer to the wanted acceptance. The mean over chains needs no more smoothing."""
    score = (stats.acceptance_rate - divergence_weight * stats.diverging).mean().clamp_min(0)
    factor = math.exp(float(score) - ACCEPTANCE)
    is_exact = stats.acceptance_rate[~stats.diverging].mean() > EXACT_ACCEPTANCE
    return step * (max(factor, 1.0) if is_exact else factor)

"""Hamiltonian Monte Carlo for many chains at once, and the measures of their convergence.

All chains take the same number of leapfrog steps, so that each step is one vectorised gradient
(Hoffman, Radul and Sountsov, 2021). The measures follow Vehtari et al. (2021) and ArviZ, which
itself takes the latents one at a time, and so would cost more than the chains do.
"""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.randomness import noise_like
from ..models.target import Target
from .curvature import DENSE_LIMIT, Loss

#: Split R-hat is about 1 + 1 / (effective draws in a chain) even when all is well. So this bound
#: also asks each chain for 20 of them.
R_HAT = 1.05

_BLOCK_ELEMENTS = 1 << 20


class Mixing(NamedTuple):
    """The least effective sample size, the greatest R-hat, and the coordinate that has it."""

    ess: float
    r_hat: float
    slowest: int

    def reaches(self, ess: float) -> bool:
        return self.ess >= ess and self.r_hat <= R_HAT


def mixing_of(points: Tensor) -> Mixing:
    """For (chains, draws, size), in the bulk and in the tails."""
    chains, draws, _ = points.shape
    half = draws // 2
    if half < 4:
        return Mixing(0.0, math.inf, 0)
    count, sizes, r_hats = 2 * chains * half, [], []
    normal = torch.special.ndtri((torch.arange(count, device="cpu") + 5 / 8) / (count + 1 / 4))

    def scores(order: Tensor) -> Tensor:
        ranked = normal.new_empty(order.shape).scatter_(1, order, normal.expand(order.shape))
        return ranked.view(-1, 2 * chains, half)

    split = torch.cat([points[:, :half], points[:, -half:]]).cpu()
    for block in split.split(max(1, _BLOCK_ELEMENTS // count), 2):
        values = block.flatten(0, 1).T.contiguous()
        ordered, order = values.sort(stable=True)
        bulk = scores(order)
        folded = scores((values - ordered[:, count // 2, None]).abs().argsort(stable=True))
        tails = [(values <= ordered[:, int(p * (count - 1)), None]) for p in (0.05, 0.95)]
        series = torch.stack([bulk, *(tail.view_as(bulk).to(bulk) for tail in tails)])
        sizes.append(_effective_size(series).amin(0))
        r_hats.append(torch.maximum(_r_hat(bulk), _r_hat(folded)))
    r_hat, slowest = torch.cat(r_hats).max(0)
    return Mixing(float(torch.cat(sizes).min()), float(r_hat), int(slowest))


def _r_hat(series: Tensor) -> Tensor:
    between = series.mean(-1).var(-1) / series.var(-1).mean(-1)
    return (between + 1 - 1 / series.shape[-1]).sqrt().nan_to_num(math.inf)


def _effective_size(series: Tensor) -> Tensor:
    """For (..., chains, draws), by Geyer's (1992) initial monotone sequence."""
    chains, draws = series.shape[-2:]
    means = series.mean(-1, keepdim=True)
    spectra = torch.view_as_real(torch.fft.rfft(series - means, 2 * draws))
    covariances = torch.fft.irfft(spectra.square().mean(-3).sum(-1))[..., :draws] / draws
    within = covariances[..., :1] * draws / (draws - 1)
    correlations = 1 - (within - covariances) / (covariances[..., :1] + means.var(-2))
    correlations[..., 0] = 1
    pairs = correlations[..., : draws // 2 * 2].unflatten(-1, (-1, 2)).sum(-1)
    time = 2 * pairs.cummin(-1).values.clamp_min(0).sum(-1) - 1
    return (chains * draws / time.clamp_min(1 / math.log10(chains * draws))).nan_to_num(0.0)


def spread_ess(values: Tensor) -> float:
    """How many independent normal draws would fix the least sure sd as well as these values do.

    They are shaped (chains, draws, ...). The error comes from the differences between chains.
    """
    values = values.cpu().double()
    variances = (values - values.mean((0, 1))).square().mean(1)
    doubts = (variances / variances.mean(0)).nan_to_num(1.0).var(0) / len(variances)
    return float(2 / doubts.max())


#: A small model's gradient costs about as much at this many points as at one.
CHAINS = 32
#: Beyond this many rows and latents each point's gradient is dear, so there are half as many.
DEAR_SIZE = 5000
#: The mean acceptance probability that the step size is tuned for. It is Stan's default.
ACCEPTANCE = 0.8
#: A trajectory has diverged if it gains this much energy, and is not followed further. NUTS allows
#: 1,000, which our short trajectories could stay under as they bounce off a funnel's neck.
DIVERGENT_ENERGY = 100.0
#: After a quarter of its period, a standard normal's trajectory has forgotten its start.
QUARTER_TURN = math.pi / 2


def affordable_chains(target: Target) -> int:
    is_dear = target.data.num_rows + target.size > DEAR_SIZE or target.fallback
    return CHAINS // 2 if is_dear else CHAINS


def whitened(loss: Loss, gaussian: LowRankGaussian) -> Loss:
    """`loss` in the coordinates in which `gaussian` is a standard normal."""
    loc = precise(gaussian.loc)
    root = gaussian.root.contiguous() if len(loc) <= DENSE_LIMIT else None

    def in_whitened(positions: Tensor) -> tuple[Tensor, Tensor]:
        if root is None:
            losses, gradients = loss(gaussian.colour(positions))
            return losses, gaussian.whiten_gradient(gradients)
        losses, gradients = loss(torch.addmm(loc, positions, root.T))
        return losses, gradients @ root

    return in_whitened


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


class Push(NamedTuple):
    """All the randomness of one transition."""

    momenta: Tensor
    step_sizes: Tensor
    leapfrogs: int
    uniforms: Tensor

    @classmethod
    def draw(
        cls, like: Tensor, step: float, duration: float, most: int, generator: Generator
    ) -> "Push":
        """For chains at `like`, with trajectories of about `duration` in at most `most` steps."""
        uniforms = torch.rand(3, len(like), generator=generator, device="cpu").to(like)
        duration *= 0.5 + float(uniforms[0, 0])  # So that no period is hit every time.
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


def transition(loss: Loss, chains: Chains, push: Push) -> tuple[Chains, Stats]:
    """Follow one trajectory from each chain, and accept or reject its end.

    The test uses the losses alone, so the posterior is kept even if the gradients are wrong.
    """
    steps, (positions, losses, gradients) = push.step_sizes[:, None], chains
    before = losses + push.momenta.square().sum(1) / 2
    limit, is_sound = before + DIVERGENT_ENERGY, before.isfinite()
    momenta = push.momenta + steps / 2 * gradients
    for _ in range(push.leapfrogs):
        momenta = momenta.addcmul(steps, gradients, value=-1)
        # A chain that has diverged waits at its start, where the model is known to run.
        positions = positions.addcmul(steps, momenta).where(is_sound[:, None], chains.positions)
        losses, gradients = loss(positions)
        is_sound = is_sound & (losses + 0 * gradients.sum(1) < limit)  # False if either is NaN.
    after = losses + (momenta - steps / 2 * gradients).square().sum(1) / 2
    is_sound = is_sound & (after < limit)
    acceptance = (before - after).clamp_max(0).exp().where(is_sound, 0.0)
    moves = push.uniforms < acceptance
    positions = positions.where(moves[:, None], chains.positions)
    gradients = gradients.where(moves[:, None], chains.gradients)
    chains = Chains(positions, losses.where(moves, chains.losses), gradients)
    counts = torch.full_like(moves, push.leapfrogs, dtype=torch.long)
    energy = after.where(moves, before)
    return chains, Stats(-chains.losses, acceptance, ~is_sound, energy, counts, push.step_sizes)


def first_step(size: int) -> float:
    """The usual scaling of the step size, for `size` whitened coordinates."""
    return size**-0.25


def adapted(step: float, stats: Stats, divergence_weight: float = 0.0) -> float:
    """A step size nearer to the wanted acceptance. The mean over chains needs no more smoothing."""
    score = (stats.acceptance_rate - divergence_weight * stats.diverging).mean().clamp_min(0)
    factor = math.exp(float(score) - ACCEPTANCE)
    # If the other trajectories are all but exact, those that diverged may have met a wall, such as
    # a point where the model fails, which no smaller step would avoid.
    is_exact = stats.acceptance_rate[~stats.diverging].mean() > 0.98
    return step * (max(factor, 1.0) if is_exact else factor)

"""Whether Markov chains have converged, by the definitions of Vehtari et al. (2021) and ArviZ.

ArviZ itself takes the latents one at a time, which would cost more than the chains do.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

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

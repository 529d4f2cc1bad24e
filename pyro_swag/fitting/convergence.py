"""Whether Markov chains have converged, and what to say if they have not."""

import math
from typing import NamedTuple

import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from ..core.linalg import precise
from .report import CorrectionReport  # noqa: F401

#: Split R-hat is about 1 + 1 / (effective draws in a chain) even when all is well. So this bound
#: also asks each chain for 20 of them.
R_HAT = 1.05
#: Divergences hide about their own share of the posterior. A tail of more than this share would
#: move a standard deviation by a tenth.
DIVERGENT_SHARE = 0.02

_FEWEST_DRAWS = 4  # Split R-hat needs two draws in each half.
_BLOCK_ELEMENTS = 1 << 22


class Mixing(NamedTuple):
    """The least effective sample size, the greatest R-hat, and the coordinate that has it."""

    ess: float
    r_hat: float
    slowest: int

    def reaches(self, ess: float) -> bool:
        return self.ess >= ess and self.r_hat <= R_HAT


def mixing_of(points: Tensor) -> Mixing:
    """For (chains, draws, size), in the bulk and in the tails (Vehtari et al., 2021)."""
    chains, draws, _ = points.shape
    if draws < _FEWEST_DRAWS:
        return Mixing(0.0, math.inf, 0)
    levels = precise(torch.arange(chains * draws, device=points.device)).add(0.5) / (chains * draws)
    normal = torch.special.ndtri(levels).float()
    sizes, r_hats = [], []
    # Pyro's effective_sample_size holds a square of half the draws for each coordinate.
    for block in points.split(max(1, _BLOCK_ELEMENTS // (draws * max(draws, chains))), 2):
        order = block.flatten(0, 1).T.contiguous().argsort().to(normal.device)
        scores = normal.new_empty(order.shape).scatter_(1, order, normal.expand(order.shape))
        both = torch.stack([scores, scores.abs()]).unflatten(2, (chains, draws))
        sizes.append(effective_sample_size(both, 2, 3).abs().amin(0))
        r_hats.append(split_gelman_rubin(both, 2, 3).amax(0))
    r_hat, slowest = torch.cat(r_hats).max(0)
    return Mixing(float(torch.cat(sizes).min()), float(r_hat), int(slowest))


def spread_ess(values: Tensor) -> float:
    """How many independent normal draws would fix the least sure sd as well as these values do.

    They are shaped (chains, draws, ...). The error comes from the differences between chains.
    """
    values = precise(values)
    variances = (values - values.mean((0, 1))).square().mean(1)
    doubts = (variances / variances.mean(0)).nan_to_num(1.0).var(0) / len(variances)
    return float(2 / doubts.max())

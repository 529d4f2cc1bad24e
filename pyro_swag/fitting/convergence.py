"""Whether Markov chains have converged, and what to say if they have not."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from ..core.linalg import precise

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


@dataclass
class CorrectionReport:
    """The outcome of `AutoSWAG.correct`. Print it for a summary in words.

    Attributes:
        converged: Whether the chains ran to their end, reached the effective sample size
            that was asked for with an R-hat of at most 1.05, and diverged too seldom to matter.
        ess: The least effective sample size of any latent, in the bulk or in the tails.
        r_hat: The greatest rank-normalised split R-hat of any latent.
        slowest: The latent with that R-hat.
        divergences: How many of the draws' trajectories diverged.
        num_draws: The number of draws in each chain.
        gradients: The gradients that each chain took, warm-up included.
        non_centred: The sites of which some element was sampled in a non-centred form.
        warmed_up: False if the draws come from the warm-up, because it was cut short.
        seconds: The time that the correction took, without the fit.
        fallback: Why the model ran without tracing, which is slower, if it did.
    """

    converged: bool
    ess: float
    r_hat: float
    slowest: str
    divergences: int
    num_chains: int
    num_draws: int
    gradients: int
    non_centred: list[str] = field(default_factory=list)
    warmed_up: bool = True
    interrupted: bool = False
    seconds: float = 0.0
    fallback: str | None = None

    @property
    def divergent_share(self) -> float:
        return self.divergences / (self.num_chains * self.num_draws)

    def warning(self) -> str | None:
        """Why the draws are not to be trusted, or None if they are."""
        if self.converged:
            return None
        figures = (
            f"the effective sample size is {self.ess:.0f}, and R-hat is {self.r_hat:.3f} for "
            f"{self.slowest}"
        )
        if self.interrupted:
            source = "" if self.warmed_up else "warm-up "
            return (
                f"Interrupted after {self.num_draws} {source}draws in each chain, which are kept. "
                f"The chains may not have converged: {figures}."
            )
        if self.warmed_up and self.divergent_share > DIVERGENT_SHARE:
            return (
                f"The chains have not converged: {self.divergent_share:.0%} of their trajectories "
                f"diverged, {figures}. They may have missed part of the posterior, so the error "
                "bars may be too narrow. Look for a funnel or a hard edge in the model, use "
                "tighter priors on scales, or work in float64."
            )
        return (
            f"The chains have not converged after {self.gradients:,} gradients each: {figures}. "
            "The error bars may be wrong. Check that the posterior is proper and has one mode, "
            "and that gradients reach the latents: .item(), NumPy and comparisons cut them off. "
            "For a larger budget, call CorrectedGuide(model, max_gradients=...).run(guide, *args)."
        )

    def __str__(self) -> str:
        rows = {
            "converged": "interrupted" if self.interrupted else "yes" if self.converged else "NO",
            "draws": f"{self.num_chains} chains of {self.num_draws}"
            + ("" if self.warmed_up else ", from an unfinished warm-up"),
            "ESS": f"{self.ess:.0f} or more",
            "R-hat": f"{self.r_hat:.3f} or less, for {self.slowest}",
            "divergences": str(self.divergences),
            "non-centred": ", ".join(self.non_centred),
            "work": f"{self.gradients:,} gradients for each chain, {self.seconds:.1f} s",
            "not traced": self.fallback,
        }
        return "\n".join(f"{name:<12} {text}" for name, text in rows.items() if text)

"""What a guide is fitted to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..core.gaussian import LowRankGaussian
from ..core.validation import unvalidated
from ..models.calls import Arguments, Call
from ..models.log_joint import LogJoint, trace_at
from ..models.potential import Potential
from ..models.sites import Latents, Model, check_static, find_latents, unblocked

_OVERFLOW = 1e18


@dataclass(frozen=True)
class Problem:
    """A guide's own latents, and the potential of the whole model, in which they come first.

    The latents that `poutine.block` hides from the guide are fitted too and then dropped, which
    leaves the right marginal posterior for the rest.
    """

    latents: Latents
    potential: Potential

    @classmethod
    def of(
        cls,
        model: Model,
        init: Callable,
        args: tuple,
        kwargs: Mapping[str, Any],
        compile: bool = False,
    ) -> "Problem":
        arguments, whole = Arguments(model, args, kwargs), unblocked(model)
        call = arguments.first()
        own = everything = find_latents(model, init, call.args, call.kwargs)
        if whole is not model:
            everything = find_latents(whole, init, call.args, call.kwargs).starting_with(own)
        check_static(whole, everything, call.args, call.kwargs)
        everything = _without_overflow(whole, everything, call)
        return cls(own, Potential(whole, everything, arguments, compile))

    def marginal(self, gaussian: LowRankGaussian) -> LowRankGaussian:
        size = self.latents.layout.size
        if size == self.potential.size:
            return gaussian
        rows = gaussian.cov_factor.T[:, :size].clone()
        return LowRankGaussian(gaussian.loc[:size].clone(), rows, gaussian.cov_diag[:size].clone())

    def widened(self, gaussian: LowRankGaussian) -> LowRankGaussian:
        """A Gaussian over the guide's latents, joined by a small cloud for the hidden ones."""
        rest = self.potential.start[self.latents.layout.size :]
        gaussian = gaussian.to(rest)
        return LowRankGaussian(
            torch.cat([gaussian.loc, rest]),
            torch.nn.functional.pad(gaussian.cov_factor.T, (0, len(rest))),
            torch.cat([gaussian.cov_diag, torch.full_like(rest, 1e-4)]),
        )


@torch.no_grad()
@unvalidated()
def _without_overflow(model: Model, latents: Latents, call: Call) -> Latents:
    """Pull the start toward zero if the density overflows there, as under an exponential link."""
    start = latents.initial()
    log_joint = LogJoint(model, latents, trace_at(model, latents.constrain(start), call))
    if not log_joint(start, call) > -_OVERFLOW:
        for power in range(1, 9):
            if log_joint(start / 10**power, call) > -_OVERFLOW:
                return latents.starting_at(latents.constrain(start / 10**power))
    return latents

"""What a fitted guide does under stock SVI."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..core.gaussian import LowRankGaussian
from ..fitting.result import Result


class Refinement:
    """Moves and reshapes a Gaussian in units of its own spread.

    So one learning rate suits coefficients of any size, and SVI's first steps do not undo the fit.
    """

    def __init__(self, result: Result, base: LowRankGaussian) -> None:
        self.result, self.base = result, base
        size, rank = base.cov_factor.shape
        shapes = {
            "log_scale": (size,),
            "shift": (size,),
            "factor_shift": (rank,),
            "factor_mixing": (rank, rank),
            "factor_turn": (rank, size),
        }
        self.parameters = {name: nn.Parameter(base.loc.new_zeros(s)) for name, s in shapes.items()}
        self._reported = self._position()

    def distribution(self) -> LowRankGaussian:
        base, parameters = self.base, self.parameters
        rows, spread = base.cov_factor.T, base.cov_diag.sqrt()
        scale = parameters["log_scale"].exp()
        shift = spread * parameters["shift"] + parameters["factor_shift"] @ rows
        # Each variance takes a share from all K rows, so their steps are kept √K times smaller.
        change = parameters["factor_mixing"] @ rows + parameters["factor_turn"] * spread
        rows = torch.add(rows, change, alpha=len(rows) ** -0.5)
        return LowRankGaussian(base.loc + scale * shift, scale * rows, (scale * spread).square())

    @torch.no_grad()
    def news(self) -> Result | None:
        """The refined result, if the optimiser has stepped since this was last asked."""
        # Optimisers write through `.data`, so only the values tell whether they have stepped.
        if torch.equal(position := self._position(), self._reported):
            return None
        self._reported = position
        report = self.result.report and replace(
            self.result.report, checked=False, suspect_sites=[], site_errors={}
        )
        return replace(self.result, gaussian=self.distribution(), report=report)

    def follow(self, like: Tensor) -> None:
        """Move all else to where the parameters now are."""
        self.result, self.base = self.result.to(like), self.base.to(like)
        self._reported = self._reported.to(like)

    def _position(self) -> Tensor:
        return torch.cat([self.parameters[name].detach() for name in ("shift", "log_scale")])

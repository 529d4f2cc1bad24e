"""Parameters through which SVI can refine a fitted Gaussian."""

import torch
from torch import Tensor, nn

from ..core.gaussian import LowRankGaussian


def refinement_parameters(base: LowRankGaussian) -> dict[str, nn.Parameter]:
    """Zeros, at which `refined` gives back `base`."""
    size, rank = base.cov_factor.shape
    shapes = {
        "log_scale": (size,),
        "shift": (size,),
        "factor_shift": (rank,),
        "factor_mixing": (rank, rank),
        "factor_turn": (rank, size),
    }
    return {name: nn.Parameter(base.loc.new_zeros(shape)) for name, shape in shapes.items()}


def refined(base: LowRankGaussian, parameters: dict[str, Tensor]) -> LowRankGaussian:
    """`base`, moved and reshaped in units of its own spread.

    So one learning rate suits coefficients of any size, and SVI's first steps do not undo the fit.
    """
    rows, spread = base.cov_factor.T, base.cov_diag.sqrt()
    scale = parameters["log_scale"].exp()
    shift = spread * parameters["shift"] + parameters["factor_shift"] @ rows
    # Each variance takes a share from all K rows, so their steps are kept √K times smaller.
    change = parameters["factor_mixing"] @ rows + parameters["factor_turn"] * spread
    new_rows = torch.add(rows, change, alpha=len(rows) ** -0.5)
    return LowRankGaussian(base.loc + scale * shift, scale * new_rows, (scale * spread).square())

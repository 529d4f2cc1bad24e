"""How often central predictive intervals hold the observations."""

import torch
from torch import Tensor

LEVELS = torch.arange(1, 20, dtype=torch.float64, device="cpu") / 20


def observed_coverage(quantiles: Tensor) -> Tensor:
    """The coverage at each of `LEVELS`, given each observation's predictive quantile."""
    # An observation is in the central interval of a level when its quantile is that near a half.
    narrowest = (2 * quantiles.detach().cpu().double().reshape(-1) - 1).abs()
    return torch.stack([(narrowest <= level).double().mean() for level in LEVELS])


def interval_scores(quantiles: Tensor) -> dict[str, float]:
    """The 95% interval's coverage, and the mean gap from nominal coverage over `LEVELS`."""
    observed = observed_coverage(quantiles)
    gap = (observed - LEVELS).abs().mean()
    return {"coverage": observed[-1].item(), "calibration_error": gap.item()}

"""Estimating Gaussian noise from training residuals, for the baselines that fit it."""

from torch import Tensor

from ..networks.tuning import MAX_NOISE_SCALES, SMALLEST_NOISE


def residual_noise(residuals: Tensor) -> Tensor:
    """Their root mean square: as in `tune`, for each column of a narrow table, else over all."""
    by_column = residuals.dim() == 2 and residuals.shape[1] <= MAX_NOISE_SCALES
    return (
        residuals.detach().square().mean(0 if by_column else None).sqrt().clamp_min(SMALLEST_NOISE)
    )

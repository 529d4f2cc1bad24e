"""The scores of one network prediction, as `compare` tabulates them."""

import torch

from ..core.errors import SWAGError
from ..core.targets import match_shape
from ..networks.prediction import Prediction
from .scores import HeldOut


def score_prediction(prediction: Prediction) -> dict[str, float]:
    """Score a prediction against its own targets, leaving out ignored and padded ones.

    Returns:
        ``log_density`` (the mean per target) and ``nll``. For labels, also ``accuracy``,
        ``brier`` and ``ece``. For regression, also ``rmse``, ``coverage`` of the central 95%
        interval, and ``calibration_error``: the mean absolute gap between nominal and observed
        coverage over the levels 0.05, 0.10, ..., 0.95.
    """
    return held_out_of(prediction).scores()


def held_out_of(prediction: Prediction) -> HeldOut:
    density, targets, scored = prediction.log_density, prediction.targets, prediction.scored
    assert targets is not None  # Without them, reading the density has raised.
    if scored is None:
        scored = torch.ones_like(density, dtype=torch.bool)
    if not scored.any():
        raise SWAGError("Every target is the ignore index, so none can be scored.")
    density = density[scored]
    if prediction.task != "regression":
        labels = [(prediction.probabilities[scored], targets[scored])]
        return HeldOut(density, labels, density[:0], density[:0])
    targets = match_shape(targets, prediction.mean.shape).to(prediction.mean)
    residuals, quantiles = (prediction.mean - targets)[scored], prediction.cdf(targets)[scored]
    return HeldOut(density, [], residuals.reshape(-1), quantiles.reshape(-1))

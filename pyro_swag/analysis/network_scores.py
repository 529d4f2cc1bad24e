"""The scores of one network prediction, as `compare` tabulates them."""

import torch
from torch import Tensor

from ..core import metrics
from ..core.errors import SWAGError
from ..core.targets import match_shape
from ..networks.prediction import Prediction
from .intervals import interval_scores


def score_prediction(prediction: Prediction) -> dict[str, float]:
    """Score a prediction against its own targets, leaving out ignored and padded ones.

    Returns:
        ``log_density`` (the mean per target) and ``nll``. For labels, also ``accuracy``,
        ``brier`` and ``ece``. For regression, also ``rmse``, ``coverage`` of the central 95%
        interval, and ``calibration_error``: the mean absolute gap between nominal and observed
        coverage over the levels 0.05, 0.10, ..., 0.95.
    """
    nll = prediction.nll
    targets, scored = prediction.targets, prediction.scored
    assert targets is not None  # Without them, reading nll has raised.
    if scored is None:
        scored = torch.ones_like(prediction.log_density, dtype=torch.bool)
    if not scored.any():
        raise SWAGError("Every target is the ignore index, so none can be scored.")
    score = _regression_scores if prediction.task == "regression" else _label_scores
    return {"log_density": -nll, "nll": nll, **score(prediction, targets, scored)}


def _label_scores(prediction: Prediction, targets: Tensor, scored: Tensor) -> dict[str, float]:
    probabilities, labels = prediction.probabilities[scored], targets[scored]
    return {
        "accuracy": metrics.accuracy(probabilities, labels),
        "brier": metrics.brier(probabilities, labels),
        "ece": metrics.ece(probabilities, labels),
    }


def _regression_scores(prediction: Prediction, targets: Tensor, scored: Tensor) -> dict[str, float]:
    targets = match_shape(targets, prediction.mean.shape).to(prediction.mean)
    rmse = metrics.rmse(prediction.mean[scored].detach(), targets[scored])
    return {"rmse": rmse, **interval_scores(prediction.cdf(targets)[scored])}

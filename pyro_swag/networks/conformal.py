"""Split-conformal sets and intervals on top of a model average."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..core.errors import SWAGError, check_probability

if TYPE_CHECKING:
    from .prediction import Prediction


@dataclass(frozen=True)
class Conformal:
    """A rule whose sets or intervals hold a new row's target with probability `level` or more.

    `Prediction.conformal` makes one. It holds plain numbers only, so it is easy to store.

    Attributes:
        level: The promised coverage.
        threshold: The largest score that is covered; a tuple if each output has its own.
        score: How a target is scored. ``"probability"`` is minus its predicted probability,
            ``"standardised"`` its distance from the mean in predictive standard deviations, and
            ``"residual"``, used if the noise is unknown, its plain distance from the mean.
    """

    level: float
    threshold: float | tuple[float, ...]
    score: str

    def sets(self, prediction: "Prediction") -> Tensor:
        """Which classes are in each set: a mask shaped like `Prediction.probabilities`."""
        if self.score != "probability":
            raise SWAGError("This rule was calibrated on a regression. Use interval().")
        probabilities = prediction.probabilities
        return -probabilities <= self._thresholds(probabilities[..., 0])[..., None]

    def interval(self, prediction: "Prediction") -> tuple[Tensor, Tensor]:
        """The lower and upper bounds, shaped like `Prediction.mean`."""
        if self.score == "probability" or prediction.task != "regression":
            raise SWAGError("Intervals are for regression. For a classifier, use sets().")
        half_width = self._thresholds(prediction.mean) * _unit(prediction, self.score)
        return prediction.mean - half_width, prediction.mean + half_width

    def _thresholds(self, outputs: Tensor) -> Tensor:
        thresholds = outputs.new_tensor(self.threshold)
        if thresholds.dim() and outputs.shape[1:] != thresholds.shape:
            raise SWAGError(
                f"This rule was calibrated on {len(thresholds)} outputs for each row, and the "
                f"prediction has shape {tuple(outputs.shape)}. Use the same network for both."
            )
        return thresholds


@torch.no_grad()
def calibrate(prediction: "Prediction", level: float, has_noise: bool) -> Conformal:
    """The rule that the targets of `prediction` give (Lei et al., 2018)."""
    level = check_probability("level", level)
    targets, scored = prediction.targets, prediction.scored
    assert targets is not None and scored is not None
    if prediction.task == "regression":
        score = "standardised" if has_noise else "residual"
        scores = (targets - prediction.mean).abs() / _unit(prediction, score)
    else:
        score, probabilities = "probability", prediction.probabilities
        if prediction.task == "categorical" and targets.shape == probabilities.shape:
            targets = targets.argmax(-1)  # One-hot labels.
        labels = targets.long().masked_fill(~_spread_over(scored, targets), 0)
        scores = -probabilities.gather(-1, labels[..., None])[..., 0]
    scored = _spread_over(scored, scores)
    # Columns are outputs with their own meaning, unless they are the tokens of a sequence.
    is_table = scores.dim() == 2 and scores.shape[1] > 1 and prediction.task != "categorical"
    if is_table and scored.all():
        return Conformal(level, tuple(_quantile(column, level) for column in scores.T), score)
    return Conformal(level, _quantile(scores[scored], level), score)


def _spread_over(scored: Tensor, values: Tensor) -> Tensor:
    """A multivariate likelihood has one flag for all the values of a row."""
    return scored.reshape(*scored.shape, *[1] * (values.dim() - scored.dim())).expand_as(values)


def _unit(prediction: "Prediction", score: str) -> Tensor | float:
    if score == "residual":
        return 1.0
    return prediction.variance.clamp_min(torch.finfo(prediction.mean.dtype).tiny).sqrt()


def _quantile(scores: Tensor, level: float) -> float:
    """The score of rank ⌈(n + 1) level⌉, which a new score exceeds with probability ≤ 1 − level."""
    share = Fraction(str(level))  # In floating point, 0.55 × 100 is above 55.
    rank = math.ceil((len(scores) + 1) * share)
    if rank > len(scores):
        raise SWAGError(
            f"A coverage of {level} needs at least {math.ceil(share / (1 - share))} calibration "
            f"targets, and there are {len(scores)}. Give more, or lower the level."
        )
    return scores.cpu().kthvalue(rank).values.item()

"""The one scorer behind `compare`, for guides and for networks."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..core import metrics
from .intervals import interval_scores


@dataclass(frozen=True)
class HeldOut:
    """A predictive distribution at the observations that count, with all observed sites joined.

    Attributes:
        log_density: The log predictive density of each observation.
        labels: For each site of labels, its class probabilities and the labels.
        residuals: For other sites, the predictive mean less the observation.
        quantiles: For other sites, where each observation falls in its predictive distribution.
    """

    log_density: Tensor
    labels: list[tuple[Tensor, Tensor]]
    residuals: Tensor
    quantiles: Tensor

    def scores(self) -> dict[str, float]:
        density = _on_cpu(self.log_density).mean().item()
        scores = {"log_density": density, "nll": -density}
        total = sum(len(labels) for _, labels in self.labels)
        for metric in (metrics.accuracy, metrics.brier, metrics.ece) if total else ():
            weighted = (metric(*pair) * len(pair[1]) for pair in self.labels)
            scores[metric.__name__] = sum(weighted) / total
        if len(self.residuals):
            scores["rmse"] = _on_cpu(self.residuals).square().mean().sqrt().item()
            scores.update(interval_scores(self.quantiles))
        return scores

    def standard_errors(self) -> dict[str, float]:
        """How much the scores would vary over other held-out data of the same size."""
        errors = {"log_density_se": standard_error(self.log_density)}
        if total := sum(len(labels) for _, labels in self.labels):
            right = sum(metrics.accuracy(*pair) * len(pair[1]) for pair in self.labels) / total
            variance = max(right * (1 - right), 0.0)
            errors["accuracy_se"] = math.sqrt(variance / (total - 1)) if total > 1 else math.nan
        if len(self.residuals):
            squares = _on_cpu(self.residuals).square()
            # By the delta method, from the error of the mean square.
            errors["rmse_se"] = (standard_error(squares) / (2 * squares.mean().sqrt())).item()
        return errors


def standard_error(values: Tensor) -> float:
    """That of the mean of independent values."""
    count = values.numel()
    return _on_cpu(values).std().item() / math.sqrt(count) if count > 1 else math.nan


def _on_cpu(values: Tensor) -> Tensor:
    return values.detach().cpu().double()

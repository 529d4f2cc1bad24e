"""Scores of predictions of held-out observations, the same for guides and for networks."""

import math
from typing import Any

import torch
from pyro import distributions as dist
from torch import Tensor
from torch import distributions as base

from .. import metrics
from ..core.errors import SWAGError
from ..core.tables import match_shape
from ..models.observations import full_shape
from ..models.sites import Message, unwrapped
from ..networks.prediction import Prediction
from .pointwise import Pointwise
from .site_draws import DrawSource, Key, ModelAtDraw, replicate

LEVELS = torch.arange(1, 20, dtype=torch.float64, device="cpu") / 20

#: Angles and directions have no mean or order on a line, and so no RMSE or central interval.
_DIRECTIONAL = (
    base.VonMises,
    dist.VonMises3D,
    dist.SineBivariateVonMises,
    dist.SineSkewed,
    dist.ProjectedNormal,
)


def network_scores(prediction: Prediction) -> dict[str, Any]:
    """The held-out columns of a network's prediction, without the ignored and padded targets."""
    density, targets, scored = prediction.log_density, prediction.targets, prediction.scored
    assert targets is not None and scored is not None  # Reading the density has checked that.
    if not scored.any():
        raise SWAGError("Every target is the ignore index, so none can be scored.")
    if prediction.task != "regression":
        labels = [(prediction.probabilities[scored], targets[scored])]
        return _columns(density[scored], labels, [], [])
    targets = match_shape(targets, prediction.mean.shape).to(prediction.mean)
    residuals, quantiles = prediction.mean - targets, prediction.cdf(targets)
    return _columns(density[scored], [], [residuals[scored]], [quantiles[scored]])


def _columns(
    density: Tensor, labels: list[tuple], residuals: list[Tensor], quantiles: list[Tensor]
) -> dict[str, Any]:
    """The scores of all the sites together, with their standard errors over other such rows.

    Args:
        density: The log predictive density of each row.
        labels: For each site of labels, its class probabilities and the labels.
        residuals: For each site of amounts, the predictive mean less the observation.
        quantiles: For the same, where each observation falls in its predictive distribution.
    """
    scores: dict[str, Any] = {"log_density": _flat([density])}
    scores["nll"] = -scores["log_density"].mean().item()
    if total := sum(len(truth) for _, truth in labels):
        for metric in (metrics.accuracy, metrics.brier, metrics.ece):
            scores[metric.__name__] = sum(metric(*pair) * len(pair[1]) for pair in labels) / total
        variance = max(scores["accuracy"] * (1 - scores["accuracy"]), 0.0)
        scores["accuracy_se"] = math.sqrt(variance / (total - 1)) if total > 1 else math.nan
    if quantiles:
        observed = observed_coverage(_flat(quantiles))
        scores["coverage"] = observed[-1].item()
        scores["calibration_error"] = (observed - LEVELS).abs().mean().item()
    # A likelihood without a mean, such as Cauchy's, has no RMSE.
    if residuals and (squares := _flat(residuals).square()).isfinite().all():
        rmse = squares.mean().sqrt()
        scores |= {"rmse": rmse.item(), "rmse_se": (standard_error(squares) / rmse / 2).item()}
    return scores


def standard_error(values: Tensor) -> float:
    """That of the mean of independent values."""
    count = values.numel()
    return _flat([values]).std().item() / math.sqrt(count) if count > 1 else math.nan


def observed_coverage(quantiles: Tensor) -> Tensor:
    """The coverage at each of `LEVELS`, given each observation's predictive quantile."""
    # An observation is in the central interval of a level when its quantile is that near a half.
    narrowest = (2 * _flat([quantiles]) - 1).abs()
    return torch.stack([(narrowest <= level).double().mean() for level in LEVELS])


def rank_quantiles(below: Tensor, ties: Tensor, count: int) -> Tensor:
    """Observations' quantiles among `count` draws, spread at random over the gap that they fall in.

    They are then uniform for a right model, even for counts and with few draws.
    """
    return (below + torch.rand_like(ties) * (ties + 1)) / (count + 1)


def guide_scores(rows: Pointwise, latents: DrawSource, count: int) -> dict[str, Any]:
    """The held-out columns of a Pyro model's predictions, averaged over `count` draws."""
    if not rows.names:
        raise SWAGError("The model has no observed site to score. Pass the held-out y too.")
    if not rows.count:
        raise SWAGError("Every held-out observation is masked, so there is nothing to score.")
    # A factor has no value to predict, and the other rows alone are a biased sample of the data.
    observed = {} if rows.factors else rows.draws.observations()
    names = [name for name, (_, mask) in observed.items() if mask.any()]

    def read(run: ModelAtDraw) -> dict[Key, Tensor]:
        found = rows.read(run)
        for name in filter(run.sites.__contains__, names):
            found |= {(label, name): value for label, value in _predicted(run.sites[name]).items()}
        return found

    density = torch.tensor(-math.inf, dtype=torch.float64, device="cpu")
    totals: dict[Key, Any] = {}
    for _, found in rows.draws.stream(read, latents, count):
        density = density.logaddexp(rows.flat(found).logsumexp(0).cpu().double())
        for key, values in found.items():
            if key[0] != "log_likelihood":
                totals[key] = values.cpu().sum(0, dtype=torch.float64) + totals.get(key, 0.0)

    labels, residuals, quantiles = [], [], []
    for name in names:
        value, mask = observed[name]
        if ("one_hot", name) in totals:
            mask = mask.all(-1)
            labels.append((totals["one_hot", name][mask] / count, value.argmax(-1)[mask]))
        elif ("probabilities", name) in totals:
            labels.append((totals["probabilities", name][mask] / count, value[mask]))
        elif ("mean", name) in totals:
            residuals.append((totals["mean", name] / count - value)[mask])
            ranks = rank_quantiles(totals["below", name], totals["ties", name], count)
            quantiles.append(ranks[mask])
    return _columns(density - math.log(count), labels, residuals, quantiles)


def _predicted(site: Message) -> dict[str, Tensor]:
    """What one draw says of an observed site, in the terms that suit its distribution."""
    fn, shape = unwrapped(site["fn"]), full_shape(site)
    if isinstance(fn, base.OneHotCategorical):
        return {"one_hot": fn.probs.expand(shape)}
    if (probabilities := _class_probabilities(fn)) is not None:
        return {"probabilities": probabilities.expand(*shape, -1)}
    if _is_built_on(fn, _DIRECTIONAL) or (draw := replicate(site)) is None:
        return {}
    try:
        mean = site["fn"].mean.expand(shape)
    except NotImplementedError:
        mean = draw * math.nan if _is_built_on(fn, (base.Cauchy,)) else draw
    return {"mean": mean, "below": draw < site["value"], "ties": draw == site["value"]}


def _class_probabilities(fn: Any) -> Tensor | None:
    """With the classes last; None unless the values are labels."""
    if isinstance(fn, base.Categorical):
        return fn.probs
    if isinstance(fn, base.Bernoulli):
        return torch.stack([1 - fn.probs, fn.probs], dim=-1)
    if isinstance(fn, base.MixtureSameFamily):
        parts = _class_probabilities(unwrapped(fn.component_distribution))
        trailing = 1 + len(fn.event_shape)
        if parts is not None:
            weights = fn.mixture_distribution.probs[(..., *[None] * trailing)]
            return (weights * parts).sum(-1 - trailing)
    return None


def _is_built_on(fn: Any, kinds: tuple[type, ...]) -> bool:
    names = ("base_dist", "component_distribution", "component0", "component1")
    inner = (getattr(fn, name) for name in names if hasattr(fn, name))
    return isinstance(fn, kinds) or any(_is_built_on(part, kinds) for part in inner)


def _flat(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.detach().cpu().double().reshape(-1) for part in parts])

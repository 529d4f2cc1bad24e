"""Scoring a guide's predictions of held-out observations."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import metrics
from ..core.errors import SWAGError
from ..guides.fast_predictive import LatentSource, fitted_params_of
from ..models.calls import Arguments
from ..models.sites import Message, Model, is_data, unwrapped
from .intervals import interval_scores
from .site_draws import SiteDraws, counted, latents_of, log_likelihood, replicate

_CHUNK = 250


@dataclass(frozen=True)
class HeldOut:
    """A predictive distribution at the observations, with all observed sites joined.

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
        scores = {"log_density": self.log_density.mean().item()}
        total = sum(len(labels) for _, labels in self.labels)
        for metric in (metrics.accuracy, metrics.brier, metrics.ece) if total else ():
            scores[metric.__name__] = (
                sum(metric(*pair) * len(pair[1]) for pair in self.labels) / total
            )
        if len(self.residuals):
            scores["rmse"] = self.residuals.square().mean().sqrt().item()
            scores.update(interval_scores(self.quantiles))
        return scores


def held_out(method: Any, model: Model, arguments: Arguments, num_samples: int) -> HeldOut:
    call, latents = arguments.first(), latents_of(method)
    if isinstance(latents, dict):
        num_samples = len(next(iter(latents.values())))
    with fitted_params_of(method, call):
        source = LatentSource(latents, call)
        draws = SiteDraws(model, arguments, source.example)
        fixed = draws.fixed(_read_observations)
        if not fixed:
            raise SWAGError("The model has no observed site to score. Pass the held-out y too.")
        totals: dict[tuple[str, str], Tensor] = {}
        size = sum(value.nbytes for value in source.example.values())
        step = min(_CHUNK, max(1, (128 << 20) // size))
        for start in range(0, num_samples, step):
            rows = slice(start, min(start + step, num_samples))
            for key, value in draws.collect(_read, source(rows), rows.stop - start).items():
                value = value.cpu().double()
                if key[0] == "log":
                    totals[key] = value.logsumexp(0).logaddexp(totals.get(key, value[0] - math.inf))
                else:
                    totals[key] = value.sum(0) / num_samples + totals.get(key, 0.0)

    densities, labels, residuals, quantiles = [], [], [torch.empty(0)], [torch.empty(0)]
    for name in dict.fromkeys(name for _, name in fixed):
        mask, observed = fixed["counted", name].cpu(), fixed["value", name].cpu()
        densities.append(totals["log", name][mask] - math.log(num_samples))
        if ("probabilities", name) in totals:
            probabilities = totals["probabilities", name][mask]
            labels.append((probabilities.flatten(0, -2), observed[mask].reshape(-1)))
        else:
            residuals.append((totals["mean", name] - observed)[mask].reshape(-1))
            # Ties, as among counts, are spread at random so that a right model looks uniform.
            ties = totals["ties", name]
            quantiles.append(
                (totals["below", name] + torch.rand_like(ties) * ties)[mask].reshape(-1)
            )
    return HeldOut(torch.cat(densities), labels, torch.cat(residuals), torch.cat(quantiles))


def _read_observations(site: Message) -> dict[str, Tensor]:
    if not is_data(site):
        return {}
    value = site["value"].expand(torch.broadcast_shapes(site["value"].shape, site["fn"].shape()))
    return {"value": value, "counted": counted(site)}


def _read(site: Message) -> dict[str, Tensor]:
    if not is_data(site):
        return {}
    values, base = {"log": log_likelihood(site)}, unwrapped(site["fn"])
    shape = torch.broadcast_shapes(site["value"].shape, site["fn"].shape())
    if isinstance(base, torch.distributions.Categorical):
        return {**values, "probabilities": base.probs.expand(*shape, -1)}
    if isinstance(base, torch.distributions.Bernoulli):
        pair = torch.stack([1 - base.probs, base.probs], dim=-1)
        return {**values, "probabilities": pair.expand(*shape, -1)}
    draw = replicate(site)
    try:
        mean = site["fn"].mean.expand(shape)
    except NotImplementedError:
        mean = draw
    return {**values, "mean": mean, "below": draw < site["value"], "ties": draw == site["value"]}

"""Scoring a guide's predictions of held-out observations."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.errors import SWAGError
from ..core.threads import one_at_a_time
from ..guides.fast_predictive import LatentSource, fitted_params_of
from ..models.calls import Arguments
from ..models.observations import full_shape, log_likelihood
from ..models.sites import Message, Model, is_data, unwrapped
from .scores import HeldOut
from .site_draws import SiteDraws, chunks, latents_of, read_observations, replicate


@one_at_a_time()
def held_out(method: Any, model: Model, arguments: Arguments, num_samples: int) -> HeldOut:
    call, latents = arguments.first(), latents_of(method)
    if isinstance(latents, dict):
        num_samples = len(next(iter(latents.values())))
    with fitted_params_of(method, call):
        source = LatentSource(latents, call)
        draws = SiteDraws(model, arguments, source.example, method)
        fixed = draws.fixed(read_observations)
        if not fixed:
            raise SWAGError("The model has no observed site to score. Pass the held-out y too.")
        if not any(mask.any() for (label, _), mask in fixed.items() if label == "counted"):
            raise SWAGError("Every held-out observation is masked, so there is nothing to score.")
        totals: dict[tuple[str, str], Tensor] = {}
        one = [*source.example.values(), *draws.fixed(_read).values()]
        for rows in chunks(num_samples, one):
            for key, value in draws.collect(_read, source(rows), rows.stop - rows.start).items():
                value = value.cpu().double()
                if key[0] == "log":
                    totals[key] = value.logsumexp(0).logaddexp(totals.get(key, value[0] - math.inf))
                else:
                    totals[key] = value.sum(0) / num_samples + totals.get(key, 0.0)

    nothing = torch.empty(0, device="cpu")
    densities, labels, residuals, quantiles = [], [], [nothing], [nothing]
    for name in dict.fromkeys(name for _, name in fixed):
        mask, observed = fixed["entries", name].cpu(), fixed["value", name].cpu()
        scored = totals["log", name][fixed["counted", name].cpu()]
        densities.append(scored - math.log(num_samples))
        if not mask.any():
            continue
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


def _read(site: Message) -> dict[str, Tensor]:
    if not is_data(site):
        return {}
    values, base = {"log": log_likelihood(site)}, unwrapped(site["fn"])
    shape = full_shape(site)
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

"""The importance ratios of any guide, from which its ELBO and Pareto k̂ follow."""

import math
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to

from ..core.errors import SWAGError
from ..core.linalg import precise
from ..models.calls import Call
from ..models.sites import Latents, sample_sites
from ..models.target import Target
from ..models.vectorize import DEFAULT_MAX_BYTES, DrawMapper, Values
from .flat_guide import FlatGuide


@torch.no_grad()
def log_ratios(guide: Any, target: Target, call: Call, count: int) -> Tensor | None:
    """log p(z, data) − log q(z) at `count` draws z from the guide q. Their mean is the ELBO.

    None unless the guide has a density over just the target's latents. A point estimate, a set of
    draws and a guide for part of the model have none.
    """
    draw = _flat_draws(guide, call) if isinstance(guide, FlatGuide) else _traced_draws(guide, call)
    chunk, parts = max(1, DEFAULT_MAX_BYTES // (8 * target.start.nbytes)), []
    for start in range(0, count, chunk):
        found = draw(target.latents, min(chunk, count - start))
        if found is None:
            return None
        losses = target.value(found[0], target.params)
        parts.append((-losses - precise(found[1]).to(losses)).cpu())
    return torch.cat(parts).nan_to_num(-math.inf, -math.inf, -math.inf)


def _flat_draws(guide: FlatGuide, call: Call) -> Any:
    own = guide.prepare(*call.args, **call.kwargs)
    posterior = guide.get_posterior()

    def draw(latents: Latents, count: int) -> tuple[Tensor, Tensor] | None:
        if list(own.sites) != list(latents.sites) or _has_no_spread(posterior.sample((2,))):
            return None
        points = posterior.sample((count,))
        try:
            return points, posterior.log_prob(precise(points))
        except SWAGError:  # Draws from Markov chains.
            return None

    return draw


def _traced_draws(guide: Any, call: Call) -> Any:
    def run(_: Values) -> Values:
        trace = poutine.trace(guide).get_trace(*call.args, **call.kwargs)
        sites = [site for site in sample_sites(trace) if not site["is_observed"]]
        values = {s["name"]: s["value"] for s in sites if not s["infer"].get("is_auxiliary")}
        terms = [precise(site["fn"].log_prob(site["value"])).sum() for site in sites]
        return {None: sum(terms, torch.zeros((), device="cpu")), **values}

    mapper = DrawMapper(run, {})

    def draw(latents: Latents, count: int) -> tuple[Tensor, Tensor] | None:
        if mapper.example.keys() != {None, *latents.sites}:
            return None
        values = mapper(count, lambda _: {})
        density, parts = values[None], []
        for name, site in latents.sites.items():
            transform, value = biject_to(site.support), values[name].reshape(-1, *site.value.shape)
            part = transform.inv(value)
            if count > 1 and _has_no_spread(part):
                return None
            jacobian = transform.log_abs_det_jacobian(part, value).reshape(count, -1)
            density = density + precise(jacobian).sum(1).to(density)
            parts.append(part.reshape(count, -1).to(site.value.device))
        return torch.cat(parts, dim=1), density

    return draw


def _has_no_spread(draws: Tensor) -> bool:
    return draws[0].numel() > 0 and bool((draws == draws[0]).all())

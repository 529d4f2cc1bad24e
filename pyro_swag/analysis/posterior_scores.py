"""How well a guide stands in for the posterior: by its ELBO, by PSIS-LOO and by a reference."""

import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..core.errors import SWAGError
from ..fitting.importance import pareto_k
from ..guides.fast_predictive import LatentSource
from ..guides.ratios import log_ratios
from ..models.calls import Call
from ..models.sites import Model
from ..models.target import Target
from . import arviz_versions
from .export import to_arviz
from .scores import standard_error
from .site_draws import latents_of

#: With fewer draws than this, a tail has too few points for k̂ and PSIS-LOO (Vehtari et al., 2024).
FEWEST_TAIL_DRAWS = 100


def reported(method: Any) -> dict[str, float]:
    """The ELBO and k̂ that a fit recorded."""
    record = getattr(method, "report", None) or method
    found = {name: getattr(record, name, None) for name in ("elbo", "elbo_se", "pareto_k")}
    return {name: value for name, value in found.items() if isinstance(value, float)}


def importance_scores(method: Any, target: Target, call: Call, count: int) -> dict[str, float]:
    """Needs the model's parameters to be the guide's, as in `fitted_params_of`."""
    ratios = log_ratios(method, target, call, count)
    if ratios is None:
        return {}
    scores = {"elbo": ratios.mean().item(), "elbo_se": standard_error(ratios)}
    return {**scores, "pareto_k": pareto_k(ratios)} if count >= FEWEST_TAIL_DRAWS else scores


def loo_scores(method: Any, model: Model, train: Any, count: int) -> dict[str, float]:
    args, kwargs = train
    data = to_arviz(method, *args, model=model, num_samples=count, sites=[], **kwargs)
    if "log_likelihood" not in arviz_versions.group_names(data):
        return {}
    scores = data["log_likelihood"]
    if all(np.allclose(scores[name], scores[name][:1, :1].values) for name in scores.data_vars):
        return {}  # A point estimate has no draws to reweight.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter")  # It is in the table.
        results = [arviz_versions.loo(data, name) for name in scores.data_vars]
    return {
        "elpd_loo": sum(elpd for elpd, _, _ in results),
        "elpd_loo_se": math.hypot(*(error for _, error, _ in results)),
        "loo_max_k": max(float(k.max()) for _, _, k in results),
    }


def reference_scores(reference: Any, method: Any, call: Call, count: int) -> dict[str, float]:
    draws, truth = (_draws(source, call, count) for source in (method, reference))
    shared = [name for name in draws if name in truth]
    if not shared:
        raise SWAGError(f"The reference has none of the guide's sites, {list(draws)}.")
    ours, theirs = (
        torch.cat([source[n].reshape(len(source[n]), -1).cpu().double() for n in shared], dim=1)
        for source in (draws, truth)
    )
    varies = theirs.std(0) > 0
    if not varies.any():
        raise SWAGError("The reference has no spread. Pass an MCMC run or guide.correct(...).")
    ours, theirs = ours[:, varies], theirs[:, varies]
    ratios = ours.std(0) / theirs.std(0)
    return {
        "mean_error": ((ours.mean(0) - theirs.mean(0)).abs() / theirs.std(0)).max().item(),
        "sd_ratio_min": ratios.min().item(),
        "sd_ratio_max": ratios.max().item(),
    }


def _draws(method: Any, call: Call, count: int) -> dict[str, torch.Tensor]:
    latents = latents_of(method)
    rows = slice(0, sys.maxsize if isinstance(latents, Mapping) else count)
    return LatentSource(latents, call)(rows)

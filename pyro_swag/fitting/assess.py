"""Assessment: whether the fit ended where the model is defined, and its ELBO and k̂."""

import torch
from torch import Generator

from ..core.estimators import estimate
from ..core.gaussian import LowRankGaussian
from ..models.domain import check_gaussian, check_point
from ..models.target import Target
from .importance import affordable_draws, effective_share, log_weights, pareto_k
from .monitor import Monitor
from .options import FitOptions
from .state import FitState, Info


@torch.no_grad()
def assess(
    target: Target, state: FitState, generator: Generator, options: FitOptions, monitor: Monitor
) -> tuple[FitState, Info]:
    """Judge `state.gaussian`, or else the published estimator."""
    if state.gaussian is not None:
        posterior = state.gaussian
        check_gaussian(target, posterior, state.params, generator)
    else:
        assert state.moments is not None
        posterior = estimate(state.moments, options.variant, options.scale)
        check_point(target, state.moments.mean, state.params)
    if not isinstance(posterior, LowRankGaussian):
        return state, {}
    count = affordable_draws(target)
    weights = log_weights(target, posterior, state.params, count, generator)
    return state, {
        "elbo": weights.mean().item(),
        "pareto_k": pareto_k(weights),
        "effective_share": effective_share(weights),
    }

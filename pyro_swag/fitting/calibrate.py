"""Calibration: setting the mean and width from gradients, and keeping the best result."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from ..core.estimators import best_gaussian, floored_
from ..core.gaussian import LowRankGaussian, spawn_generator
from ..core.linalg import precise
from ..models.target import Target
from .ascent import Summit, ascend
from .importance import log_weights
from .marginals import with_full_marginals
from .monitor import Monitor
from .options import FitOptions
from .state import FitState, Info
from .subspace import NEARLY_GAUSSIAN

#: Below this one, the posterior is so close to Gaussian that a second start cannot do better.
PLAINLY_GAUSSIAN = 0.025
#: Up to this many latents, all correlations are tried after the low rank, and are kept if they
#: gain these nats. A dense pass takes a second or so at this size.
FULL_RANK_LIMIT, FULL_RANK_GAIN = 768, 1.0
#: Draws for the ELBO by which candidates are compared. They share their noise.
CANDIDATE_DRAWS = 128


@torch.no_grad()
def calibrate(
    target: Target, state: FitState, generator: Generator, options: FitOptions, monitor: Monitor
) -> tuple[FitState, Info]:
    """Climb the ELBO from `state.gaussian`, or else from the iterates' Gaussian.

    SGD follows the joint density, which in a hierarchical model leads away from the posterior's
    mass. So unless the result is plainly Gaussian, the climb is also made from the starting point,
    and the higher ELBO wins. Where there was no mode, as down a funnel, that climb comes first.
    """
    iterates = best_gaussian(state.gaussian, state.moments)
    shared_noise = spawn_generator(generator).get_state()
    elbos: dict[str, float] = {}
    summits: dict[str, Summit] = {}

    def judge(name: str, gaussian: LowRankGaussian, params: Tensor) -> None:
        noise = torch.Generator("cpu").set_state(shared_noise)
        weights = log_weights(target, gaussian, params, CANDIDATE_DRAWS, noise)
        elbos[name] = weights.mean().item()

    def climb(name: str, start: LowRankGaussian, params: Tensor, rank: int = options.rank) -> None:
        passes = options.calibration_passes
        summit = summits[name] = ascend(
            target, start, params, generator, rank=rank, max_passes=passes, monitor=monitor
        )
        judge(name, summit.gaussian, summit.params)

    start = precise(target.start)
    starts = {
        "from the iterates": (iterates, state.params),
        "from the start": (
            LowRankGaussian.diagonal(start, torch.full_like(start, options.init_scale)),
            target.params,
        ),
    }
    judge("iterates", iterates, state.params)
    has_no_mode = state.reached_mode is False
    first, second = reversed(starts) if has_no_mode else starts
    climb(first, *starts[first])
    is_plain = summits[first].nonlinearity < PLAINLY_GAUSSIAN
    is_sound = summits[first].is_converged and elbos[first] > elbos["iterates"] - 1
    if not (is_sound and (is_plain or has_no_mode)):
        climb(second, *starts[second])
    name = max(summits, key=elbos.__getitem__)
    best = summits[name]
    if not best.is_dense and target.size <= FULL_RANK_LIMIT:
        climb("full rank", best.gaussian, best.params, target.size)
        if elbos["full rank"] > elbos[name] + FULL_RANK_GAIN:
            best = summits["full rank"]

    gaussian = best.gaussian
    if not best.is_dense and best.is_converged and best.nonlinearity < NEARLY_GAUSSIAN:
        # This lowers the ELBO, so it comes after the choice.
        gaussian = with_full_marginals(target, gaussian, best.params, generator)
    gaussian = gaussian.to(target.start)
    floored_(gaussian.cov_diag, gaussian.loc)
    info = {
        "converged": best.is_converged,
        "calibration": "dense" if best.is_dense else "subspace",
        "candidates": elbos,
    }
    return replace(state, gaussian=gaussian, params=best.params.to(target.start)), info

"""Pyro's variational guides and MAP, each fitted in one call."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO, autoguide
from pyro.optim import ClippedAdam
from torch import Tensor
from tqdm.auto import tqdm

from ..core.checks import check_count, check_positive
from ..core.errors import DivergenceError
from ..core.validation import unvalidated
from ..fitting.options import FitOptions
from ..fitting.problem import Problem
from ..fitting.trajectory import Trajectory
from ..guides.refinable import unique_name
from ..models.calls import Call
from ..models.domain import check_point
from ..models.initialization import init_near_prior
from ..models.log_joint import Bind
from ..models.params import FittedParams
from ..models.potential import Potential
from ..models.sites import Model, unblocked

_INITIAL_SCALE = 0.01
_FINAL_RATE_SHARE = 0.01


def fit_normal(model: Model, *args: Any, **options: Any) -> autoguide.AutoNormal:
    """Mean-field SVI. Arguments are as for `fit_guide`."""
    make = partial(autoguide.AutoNormal, init_scale=_INITIAL_SCALE)
    return fit_guide(make, model, *args, **options)


def fit_low_rank(
    model: Model, *args: Any, rank: int = 20, **options: Any
) -> autoguide.AutoLowRankMultivariateNormal:
    """SVI with a low-rank plus diagonal covariance. Arguments are as for `fit_guide`."""
    rank = check_count("rank", rank)
    make = partial(autoguide.AutoLowRankMultivariateNormal, init_scale=_INITIAL_SCALE, rank=rank)
    return fit_guide(make, model, *args, **options)


def fit_multivariate_normal(
    model: Model, *args: Any, **options: Any
) -> autoguide.AutoMultivariateNormal:
    """SVI with a dense covariance. Arguments are as for `fit_guide`."""
    make = partial(autoguide.AutoMultivariateNormal, init_scale=_INITIAL_SCALE)
    return fit_guide(make, model, *args, **options)


def fit_map(model: Model, *args: Any, steps: int = 500, **options: Any) -> autoguide.AutoDelta:
    """The mode in the constrained space, as `AutoDelta`. Arguments are as for `fit_guide`."""
    return fit_guide(autoguide.AutoDelta, model, *args, steps=steps, **options)


def fit_guide(
    make_guide: Callable,
    model: Model,
    *args: Any,
    steps: int = 2000,
    lr: float = 0.02,
    init_loc_fn: Callable = init_near_prior,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """Fit one of Pyro's autoguides by SVI, from the warm start that `AutoSWAG` gets.

    The guide has a name of its own, so it shares no parameters with any other.

    Args:
        make_guide: An autoguide class, or a function of the model and `init_loc_fn`.
        args: The model's arguments, or one loader of them. So are other keywords.
        steps: Steps of Adam, whose rate falls from `lr` to a hundredth of that.
    """
    began = time.perf_counter()
    decay = _FINAL_RATE_SHARE ** (1 / check_count("steps", steps))
    settings = {
        "lr": check_positive("lr", lr),
        "lrd": decay,
        "betas": (0.9, 0.99),
        "clip_norm": 1e15,
    }
    potential = Problem.of(unblocked(model), init_loc_fn, args, kwargs).potential
    with tqdm(disable=not progress) as bar:
        guide = new_guide(make_guide, potential, warm_start(potential, bar).progress.point)

        def bound_model(call: Call) -> None:
            # The guide's entropy is not scaled, so the model's density must not be.
            with (
                poutine.scale(scale=1 / potential.log_joint.overall_scale),
                Bind({}, call, strict=False),
            ):
                potential.log_joint.model(*call.args, **call.kwargs)

        nesting = potential.log_joint.plate_nesting
        elbo = TraceEnum_ELBO(1, nesting) if potential.log_joint.is_enumerated else Trace_ELBO()
        svi = SVI(
            bound_model, lambda call: guide(*call.args, **call.kwargs), ClippedAdam(settings), elbo
        )
        bar.reset(steps)
        bar.set_description(type(guide).__name__)
        with unvalidated():
            for step, call in zip(range(steps), potential.data.stream(), strict=False):
                if not math.isfinite(svi.step(call)):
                    raise DivergenceError(f"SVI diverged at step {step}. Lower the rate, lr.")
                bar.update()
    return finished(guide, potential, began)


def warm_start(potential: Potential, bar: tqdm) -> Trajectory:
    trajectory = Trajectory(potential, FitOptions(rank=1, warmup_steps=500))
    with unvalidated():
        trajectory.warm_up(bar)
    check_point(potential, trajectory.progress.point)
    return trajectory


def new_guide(make_guide: Callable, potential: Potential, point: Tensor) -> Any:
    """An autoguide over the potential's latents that starts at `point`."""
    latents = potential.latents
    values = latents.constrain(point[: potential.size].detach().clone())
    visible = potential.log_joint.model
    if potential.log_joint.is_enumerated:
        visible = poutine.block(visible, hide=latents.others)
    guide = make_guide(visible, init_loc_fn=partial(_init_to, values))
    guide._pyro_name = unique_name(type(guide).__name__)
    call = potential.data.epoch[0]
    with poutine.block(), torch.no_grad():
        guide._setup_prototype(*call.args, **call.kwargs)
    return guide


def finished(guide: Any, potential: Potential, began: float) -> Any:
    guide.fitted_params = FittedParams(potential.params)
    guide.register_forward_pre_hook(_check_params)
    guide.fit_seconds = time.perf_counter() - began
    return guide


def _init_to(values: dict[str, Tensor], site: dict[str, Any]) -> Tensor | None:
    return values.get(site["name"])


def _check_params(guide: Any, _: Any) -> None:
    if not torch.is_grad_enabled():
        guide.fitted_params.check()

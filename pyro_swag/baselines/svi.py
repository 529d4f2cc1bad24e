"""Pyro's variational guides and MAP, each fitted in one call."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from pyro.infer import autoguide
from tqdm.auto import tqdm

from ..core.errors import check_count, check_positive, warn
from ..core.gaussian import spawn_generator
from ..core.threads import one_at_a_time
from ..fitting.monitor import Monitor
from ..fitting.options import FitOptions
from ..fitting.recipes import recipe_for, to_mode
from ..fitting.state import FitState
from ..models.contexts import full_precision
from ..models.domain import check_point
from ..models.initialization import init_near_prior
from ..models.params import FittedParams
from ..models.sites import Model, unblocked
from ..models.target import Target
from . import stock, variational
from .autoguides import finished, new_guide, set_covariance
from .convergence import converge
from .network_guides import fit_network_guide

#: The first rate, in the guide's own standard deviations. A width can then grow a hundredfold in
#: the first cycle.
RATE = 0.1
#: Each cycle is twice as long as the last, so that a small gain shows that more would not help.
CYCLES = (200, 400, 800, 1600, 3200)

#: The guides that need no `SVI` loop, with their kind in the network recipe, if they have one.
_KINDS = {
    autoguide.AutoNormal: "normal",
    autoguide.AutoLowRankMultivariateNormal: "low_rank",
    autoguide.AutoDelta: "map",
    autoguide.AutoDiagonalNormal: None,
    autoguide.AutoMultivariateNormal: None,
}


def fit_normal(model: Model, *args: Any, **options: Any) -> autoguide.AutoNormal:
    """Mean-field SVI. Arguments are as for `fit_guide`."""
    return fit_guide(autoguide.AutoNormal, model, *args, **options)


def fit_low_rank(
    model: Model, *args: Any, rank: int = 20, **options: Any
) -> autoguide.AutoLowRankMultivariateNormal:
    """SVI with a low-rank plus diagonal covariance. Arguments are as for `fit_guide`."""
    make = partial(autoguide.AutoLowRankMultivariateNormal, rank=check_count("rank", rank))
    return fit_guide(make, model, *args, **options)


def fit_multivariate_normal(
    model: Model, *args: Any, **options: Any
) -> autoguide.AutoMultivariateNormal:
    """SVI with a dense covariance. Arguments are as for `fit_guide`."""
    return fit_guide(autoguide.AutoMultivariateNormal, model, *args, **options)


def fit_map(model: Model, *args: Any, **options: Any) -> autoguide.AutoDelta:
    """The mode in the constrained space, as `AutoDelta`. Arguments are as for `fit_guide`.

    `steps` and `lr` are those of Adam, after which L-BFGS goes the rest of the way.
    """
    return fit_guide(autoguide.AutoDelta, model, *args, **options)


@one_at_a_time()
def fit_guide(
    make_guide: Callable,
    model: Model,
    *args: Any,
    steps: int | None = None,
    lr: float | None = None,
    init_loc_fn: Callable = init_near_prior,
    recipe: str = "auto",
    recipe_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """Fit one of Pyro's autoguides until its ELBO stops rising, and warn if it does not stop.

    Pyro's Gaussian guides are fitted by natural gradients, and any other by `SVI`, which starts
    at the mean of a mean-field fit. The guide shares no parameters with any other. Its attributes
    `converged`, `elbo`, `pareto_k` and `fit_seconds` say how the fit went.

    Args:
        make_guide: An autoguide class, or a function of the model and `init_loc_fn`.
        args: The model's arguments, or one loader of them. So are other keywords.
        steps: The number of stochastic steps. By default, as many as convergence takes.
        lr: Their first rate, from which it falls. For Pyro's Gaussian guides it is in the guide's
            own standard deviations, and is 0.1 by default. For others it is Adam's, and is 0.02.
        recipe: As for `AutoSWAG`. A network is trained as `AutoSWAG` trains it, and held-out rows
            then choose the width of a mean-field or low-rank guide.
        recipe_options: For a network, `AutoSWAG`'s options for that training, such as `epochs`.
    """
    began = time.perf_counter()
    steps = None if steps is None else check_count("steps", steps)
    lr = None if lr is None else check_positive("lr", lr)
    target = Target.of(unblocked(model), init_loc_fn, args, kwargs)
    is_network = takes_network_recipe(target, recipe)
    guide = new_guide(make_guide, target, target.start)
    sites = (
        [name for name, _ in guide.prototype_trace.iter_stochastic_nodes()]
        if type(guide) in _KINDS
        else None
    )
    is_known = sites == list(target.latents.sites)
    kind = _KINDS[type(guide)] if is_known else None
    if kind and is_network:
        options = {"rank": guide.rank} if kind == "low_rank" else {}
        options.update(recipe_options or {}, progress=progress)
        options["keeps_start"] = init_loc_fn is not init_near_prior
        return fit_network_guide(kind, target, steps=steps, lr=lr, **options)
    with tqdm(disable=not progress) as bar, full_precision():
        monitor, generator = Monitor(bar), spawn_generator()
        if kind == "map":
            state = search_for_mode(target.without_jacobians(), generator, monitor, steps, lr)
            guide = new_guide(make_guide, target, state.point)
            params, guide.converged = state.params, bool(state.reached_mode)
            if not guide.converged:
                warn(
                    "fit_map reached no mode. A hierarchical model often has none, since its "
                    "density grows without bound as a group scale shrinks. Use fit_normal or "
                    "AutoSWAG for it."
                )
        elif is_known:
            fit, is_converged = _fit_gaussian(guide, target, steps, lr, generator, monitor)
            guide, params = new_guide(make_guide, target, fit.loc), fit.params
            set_covariance(guide, target, fit.covariance)
            guide.converged = is_converged
        else:
            fit = variational.approach(target, generator, monitor)
            check_point(target, fit.loc, fit.params)
            guide = new_guide(make_guide, target, fit.loc)
            FittedParams(target.live_params, target.named_params(fit.params)).restore()
            guide.converged = stock.train(guide, target, steps, lr, monitor)
            params = target.current_params()
        return finished(guide, target, params, began)


def takes_network_recipe(target: Target, recipe: str) -> bool:
    return recipe_for(target, FitOptions(recipe=recipe)).name == "network"


def search_for_mode(
    target: Target,
    generator: torch.Generator,
    monitor: Monitor,
    steps: int | None = None,
    lr: float | None = None,
) -> FitState:
    state = to_mode(target, FitOptions(warmup_steps=steps, lr=lr), generator, monitor)
    check_point(target, state.point, state.params)
    return state


def _fit_gaussian(
    guide: Any,
    target: Target,
    steps: int | None,
    lr: float | None,
    generator: torch.Generator,
    monitor: Monitor,
) -> tuple[variational.Variational, bool]:
    name, rate = type(guide).__name__, lr or RATE
    rank = (
        None if isinstance(guide, autoguide.AutoMultivariateNormal) else getattr(guide, "rank", 0)
    )

    def run(fit: variational.Variational, count: int) -> variational.Variational:
        monitor.begin(name, count)
        return variational.cycle(target, fit, count, rate, generator, monitor)

    start = variational.approach(target, generator, monitor)
    check_point(target, start.loc, start.params)
    seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    fit, is_converged = converge(
        name,
        variational.with_rank(start, rank, generator),
        target.size + target.params_size,
        CYCLES if steps is None else [steps],
        run,
        partial(variational.appraise, target, seed=seed),
    )
    check_point(target, fit.loc, fit.params)
    return fit, is_converged

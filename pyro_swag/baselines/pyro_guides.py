"""Pyro's variational guides, MAP and Laplace, each fitted in one call."""

import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from pyro.infer import autoguide
from torch import Generator, Tensor
from tqdm.auto import tqdm

from ..core.errors import (
    DivergenceError,
    SWAGError,
    check_choice,
    check_count,
    check_positive,
    warn,
)
from ..core.gaussian import noise_like, spawn_generator
from ..core.linalg import precise
from ..core.memory import check_memory
from ..core.threads import one_at_a_time
from ..fitting.importance import affordable_draws, pareto_k
from ..fitting.monitor import Monitor
from ..fitting.options import FitOptions
from ..fitting.run import recipe_name
from ..fitting.statistical import highest_mode, main_gaussian
from ..guides.fast_predictive import log_ratios
from ..models.contexts import full_precision
from ..models.params import FittedParams
from ..models.sites import Model, init_near_prior, unblocked
from ..models.target import Target, check_point
from .autoguides import forget_data, keep_params, new_guide, set_covariance
from .network_guides import fit_network_guide
from .variational import Training, best_of_rank, train_by_svi

#: The guides whose parameters we can set, with their kind in the network recipe, if they have one.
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
    rank = check_count("rank", rank)
    check_memory(32 * rank**2, "cpu", f"A guide with rank={rank:,}", "Lower rank.")
    make = partial(autoguide.AutoLowRankMultivariateNormal, rank=rank)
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

    It starts from the Gaussian of highest ELBO that `AutoSWAG`'s calibration finds, and Adam then
    fits its own family. The guide shares no parameters with any other, and holds no data. Its
    attributes `converged`, `elbo`, `pareto_k` and `fit_seconds` say how the fit went.

    Args:
        make_guide: An autoguide class, or a function of the model and `init_loc_fn`.
        args: The model's arguments, or one loader of them. So are other keywords.
        steps: Adam's steps. By default, as many as convergence takes.
        lr: Their first rate, from which it falls. For Pyro's Gaussian guides it is in posterior
            standard deviations, and is 0.1 by default. For others it is 0.02, in their own units.
        recipe: As for `AutoSWAG`. A network is trained as `AutoSWAG` trains it, and held-out rows
            then choose the width of a mean-field or low-rank guide.
        recipe_options: For a network, `AutoSWAG`'s options for that training, such as `epochs`.
    """
    began = time.perf_counter()
    steps = None if steps is None else check_count("steps", steps)
    lr = None if lr is None else check_positive("lr", lr)
    target = Target.of(unblocked(model), init_loc_fn, args, kwargs)
    if make_guide is autoguide.AutoMultivariateNormal:
        target.check_hessian_size()
    guide = new_guide(make_guide, target, target.start)
    name = type(guide).__name__
    is_known = type(guide) in _KINDS and list(guide.prototype_trace) == list(target.latents.sites)
    kind = _KINDS[type(guide)] if is_known else None
    rank = target.size if type(guide) is autoguide.AutoMultivariateNormal else 0
    rank = guide.rank if kind == "low_rank" else rank
    obstacle = None if kind else name
    if options := _network_options(target, recipe, recipe_options, obstacle, init_loc_fn, progress):
        return fit_network_guide(
            str(kind), target, FitOptions(**options), rank=rank, steps=steps, lr=lr
        )
    with tqdm(disable=not progress) as bar, full_precision():
        monitor, generator = Monitor(bar), spawn_generator()
        training, rank = Training(name, steps, lr, monitor), min(rank, target.size)
        if kind == "map":
            loc, params, is_converged = highest_mode(
                target.without_jacobians(), generator, monitor, steps, lr
            )
        else:
            gaussian, params, is_converged = main_gaussian(
                target, generator, monitor, max(rank, FitOptions.rank)
            )
            is_the_answer = is_converged and rank == len(gaussian.rows) == target.size
            if is_known and (steps or lr or not is_the_answer):
                check_point(target, gaussian.loc, params)
                gaussian, params, is_converged = best_of_rank(
                    target, gaussian, params, rank, generator, training
                )
            loc = gaussian.loc
        check_point(target, loc, params)
        guide = new_guide(make_guide, target, loc)
        if not is_known:
            FittedParams(target.live_params, target.named_params(params)).restore()
            is_converged, params = train_by_svi(guide, target, training), target.current_params()
            forget_data(guide)
        elif kind != "map":
            rows = gaussian.rows * gaussian.row_scale
            set_covariance(guide, target, gaussian.cov_diag.sqrt(), rows)
        elif not is_converged:
            warn(
                "fit_map reached no mode. A hierarchical model often has none, since its density "
                "grows without bound as a group scale shrinks. Use fit_normal or AutoSWAG for it."
            )
        guide.converged = is_converged
        return _finished(guide, target, params, began)


@one_at_a_time()
def fit_laplace(
    model: Model,
    *args: Any,
    damping: float | str = "auto",
    init_loc_fn: Callable = init_near_prior,
    recipe: str = "auto",
    recipe_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """The guide of Pyro's `AutoLaplaceApproximation`, with the Hessian of all the data.

    It is an `AutoMultivariateNormal` of at most 5,000 latents, whose precision is
    H + damping · diag(|H|) at the mode in unconstrained space. A model with no mode, such as a
    centred hierarchy, is expanded about the mean of a variational fit instead, with a warning. The
    guide's `damping` and `reached_mode` attributes report what was used.

    Args:
        args: The model's arguments, or one loader of them. So are other keywords.
        damping: A number; ``"elbo"``, for the value with the best ELBO; or ``"auto"``, which is
            zero if H is positive definite, and else ``"elbo"`` with a warning.
        recipe: As for `fit_guide`. Unless `damping` is given, a network of any size gets an
            approximate curvature, and a width that held-out rows choose.
        recipe_options: As for `fit_guide`.
    """
    began = time.perf_counter()
    if isinstance(damping, str):
        check_choice("damping", damping, ("auto", "elbo"))
    else:
        check_positive("damping", damping, allow_zero=True)
    target = Target.of(unblocked(model), init_loc_fn, args, kwargs)
    obstacle = None if damping == "auto" else f"damping={damping!r}"
    if options := _network_options(target, recipe, recipe_options, obstacle, init_loc_fn, progress):
        return fit_network_guide("laplace", target, FitOptions(**options))
    target.check_hessian_size()
    with tqdm(disable=not progress) as bar, full_precision():
        monitor, generator = Monitor(bar), spawn_generator()
        loc, params, has_mode = highest_mode(target, generator, monitor)
        if not has_mode:
            gaussian, params, _ = main_gaussian(target, generator, monitor, FitOptions.rank)
            loc = gaussian.loc
        check_point(target, loc, params)
        target = target.starting_at(loc, params)
        chosen, rows = _damped_inverse(target, damping, generator)
        causes = {
            "it is centred on a variational fit, for want of a mode": not has_mode,
            f"its Hessian is damped by {chosen:.3g} times its diagonal": chosen > 0,
        }
        if damping == "auto" and any(causes.values()):
            cause = ", and ".join(text for text, holds in causes.items() if holds)
            warn(
                f"The Laplace approximation is rough, because {cause}. Pass damping='elbo' to "
                "accept that, or use AutoSWAG."
            )
        guide = new_guide(autoguide.AutoMultivariateNormal, target, target.start)
        set_covariance(guide, target, torch.zeros_like(rows[0]), rows)
        guide.damping, guide.label = chosen, "Laplace"
        guide.converged = guide.reached_mode = has_mode
        for name in ("loc", "scale", "scale_tril"):  # As in Pyro, these are not to be trained.
            value = getattr(guide, name).detach().clone()
            delattr(guide, name)
            guide.register_buffer(name, value)
        return _finished(guide, target, target.params, began)


#: The multiples of the Hessian's diagonal that are tried, beyond the least that is needed.
_DAMPINGS = tuple(10 ** (power / 2) for power in range(-12, 7))
#: The least eigenvalue of a Hessian with a unit diagonal that counts as positive.
_LEAST_CURVATURE = 1e-9
#: Antithetic pairs, shared by all dampings, for the ELBO that chooses among them.
_DAMPING_PAIRS = 32


def _damped_inverse(
    target: Target, damping: float | str, generator: Generator
) -> tuple[float, Tensor]:
    """The damping, and rows R for which RᵀR inverts the damped Hessian at the target's start."""
    hessian = target.hessian(target.start, target.params)
    if not hessian.isfinite().all():
        raise DivergenceError("The Hessian is not finite. Start elsewhere with init_loc_fn.")
    diagonal = hessian.diagonal().abs()
    scale = diagonal.where(diagonal > 0, 1.0).rsqrt()
    values, vectors = torch.linalg.eigh(hessian * scale * scale[:, None])
    least = max(0.0, _LEAST_CURVATURE - values[0].item())

    def rows(damping: float) -> Tensor:
        return (scale[:, None] * vectors * (values + damping).rsqrt()).T

    def elbo(damping: float) -> float:
        points = precise(target.start) + torch.cat([noise, -noise]) @ rows(damping)
        total = -(values + damping).log().sum() / 2 - target.value(points, target.params).mean()
        return total.nan_to_num(-torch.inf).item()

    if damping == "auto" and not least:
        damping = 0.0
    elif isinstance(damping, str):
        noise = noise_like(scale, _DAMPING_PAIRS, target.size, generator=generator)
        damping = max([least + extra for extra in _DAMPINGS] + [0.0] * (not least), key=elbo)
    elif damping < least:
        raise DivergenceError(
            f"The Hessian is not positive definite with damping {damping:g}; it needs more "
            f"than {least:.3g}. Pass damping='auto'."
        )
    return float(damping), rows(damping)


def _network_options(
    target: Target,
    recipe: str,
    given: Mapping[str, Any] | None,
    obstacle: str | None,
    init_loc_fn: Callable,
    progress: bool,
) -> dict[str, Any] | None:
    """The options of the network recipe, if it applies. An `obstacle` is what it cannot fit."""
    known = {field.name for field in fields(FitOptions)} - {"recipe", "progress", "keeps_start"}
    if unknown := sorted(set(given or ()) - (known - {"lr", "rank"})):
        raise SWAGError(
            f"recipe_options has no {', '.join(unknown)}. It takes AutoSWAG's options for training "
            "a network, such as epochs. Pass init_loc_fn, progress, rank and recipe directly."
        )
    if recipe_name(target, FitOptions(recipe=recipe)) == "network" and not obstacle:
        keeps_start = init_loc_fn is not init_near_prior
        return {**(given or {}), "progress": progress, "keeps_start": keeps_start}
    if obstacle and (given or recipe == "network"):
        raise SWAGError(
            f"The network recipe cannot fit {obstacle}, so leave out recipe and recipe_options."
        )
    if given:
        raise SWAGError(
            "recipe_options apply to a network, and this model is fitted as a statistical one. "
            "Leave them out, or pass recipe='network'."
        )
    return None


def _finished(guide: Any, target: Target, params: Tensor, began: float) -> Any:
    """Keep the fitted parameters, and note how the fit went."""
    keep_params(guide, target, params)
    guide.fit_seconds = time.perf_counter() - began
    target, call = target.starting_at(params=params), next(target.data.stream())
    if (ratios := log_ratios(guide, target, call, affordable_draws(target))) is not None:
        guide.elbo, guide.pareto_k = ratios.mean().item(), pareto_k(ratios)
    return guide

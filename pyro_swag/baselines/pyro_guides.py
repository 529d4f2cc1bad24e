"""Pyro's variational guides, MAP and Laplace, each fitted in one call."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from uuid import uuid4

import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import autoguide
from torch import Generator, Tensor
from tqdm.auto import tqdm

from ..core import errors, private
from ..core.errors import DivergenceError, ModelError, SWAGError, warn
from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.memory import check_memory
from ..core.randomness import noise_like, spawn_generator
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated
from ..fitting.importance import affordable_draws, pareto_k
from ..fitting.monitor import Monitor
from ..fitting.options import FitOptions
from ..fitting.run import recipe_name
from ..fitting.statistical import highest_mode, main_gaussian
from ..guides.fast_predictive import log_ratios
from ..models.contexts import full_precision, kept_buffers
from ..models.params import FittedParams
from ..models.sites import Model, init_near_prior, unblocked
from ..models.target import Target, check_point
from .network_guides import Method, StoppedSVI, diagonal_laplace, point_mass, trained_network
from .variational import Training, best_of_rank, train_by_svi

#: The guides whose parameters we can set. The network recipe fits all but the last.
_KNOWN_GUIDES = (
    autoguide.AutoDelta,
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoLowRankMultivariateNormal,
    autoguide.AutoMultivariateNormal,
)
#: The options of `AutoSWAG` that say how a network is trained.
_RECIPE_OPTIONS = "epochs batch_size validation lr optim schedule warmup_steps num_snapshots every"


def fit_normal(model: Model, *args: Any, **options: Any) -> autoguide.AutoNormal:
    """Mean-field SVI. Arguments are as for `fit_guide`."""
    return fit_guide(autoguide.AutoNormal, model, *args, **options)


def fit_low_rank(
    model: Model, *args: Any, rank: int = 20, **options: Any
) -> autoguide.AutoLowRankMultivariateNormal:
    """SVI with a low-rank plus diagonal covariance. Arguments are as for `fit_guide`."""
    make = partial(autoguide.AutoLowRankMultivariateNormal, rank=errors.check_count("rank", rank))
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
    attributes `converged`, `elbo`, `pareto_k` and `fit_seconds` say how the fit went. A network's
    guide has no `elbo` or `pareto_k`, and its `converged` says whether the training settled.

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
    steps = None if steps is None else errors.check_count("steps", steps)
    lr = None if lr is None else errors.check_positive("lr", lr)
    target = Target.of(unblocked(model), init_loc_fn, args, kwargs)
    if rank := getattr(make_guide, "keywords", {}).get("rank"):
        check_memory(32 * rank * (rank + target.size), "cpu", f"rank={rank:,}", "Lower rank.")
    if make_guide is autoguide.AutoMultivariateNormal:
        target.check_hessian_size()
    guide = _new_guide(make_guide, target, target.start)
    kind, sites = type(guide), list(target.latents.sites)
    is_known = kind in _KNOWN_GUIDES and guide.prototype_trace.stochastic_nodes == sites
    is_point = is_known and kind is autoguide.AutoDelta
    is_dense = kind is autoguide.AutoMultivariateNormal
    rank = target.size if is_dense else min(target.size, getattr(guide, "rank", 0))
    obstacle = kind.__name__ if is_dense or not is_known else None
    if options := _network_options(target, recipe, recipe_options, obstacle, init_loc_fn, progress):
        if is_point and (steps or lr):
            raise SWAGError(
                "A network's point estimate comes from its training alone, so steps and lr would "
                "do nothing. Pass recipe_options={'epochs': ..., 'lr': ...} instead."
            )
        method = point_mass if is_point else StoppedSVI(rank, steps, lr)
        return _network_guide(make_guide, method, target, options, began)
    with tqdm(disable=not progress) as bar, full_precision():
        monitor, generator, gaussian = Monitor(bar), spawn_generator(), None
        training = Training(kind.__name__, steps, lr, monitor)
        if is_point:
            constrained = target.without_jacobians()
            loc, params, is_converged = highest_mode(constrained, generator, monitor, steps, lr)
        else:
            most = max(rank, FitOptions.rank)
            gaussian, params, is_converged = main_gaussian(target, generator, monitor, most)
            is_the_answer = is_converged and rank == len(gaussian.rows) == target.size
            if is_known and (steps or lr or not is_the_answer):
                check_point(target, gaussian.loc, params)
                gaussian, params, is_converged = best_of_rank(
                    target, gaussian, params, rank, generator, training
                )
            loc = gaussian.loc
        check_point(target, loc, params)
        guide = _new_guide(make_guide, target, loc, gaussian if is_known else None)
        if not is_known:
            FittedParams(target.live_params, target.named_params(params)).restore()
            is_converged, params = train_by_svi(guide, target, training), target.current_params()
        elif is_point and not is_converged:
            warn(
                "fit_map reached no mode. A hierarchical model often has none, since its density "
                "grows without bound as a group scale shrinks. Use fit_normal or AutoSWAG for it."
            )
        return _scored(_finished(guide, target, params, is_converged, began), target)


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
        errors.check_choice("damping", damping, ("auto", "elbo"))
    else:
        errors.check_positive("damping", damping, allow_zero=True)
    target = Target.of(unblocked(model), init_loc_fn, args, kwargs)
    obstacle = None if damping == "auto" else f"damping={damping!r}"
    if options := _network_options(target, recipe, recipe_options, obstacle, init_loc_fn, progress):
        make = autoguide.AutoDiagonalNormal
        guide = _network_guide(make, diagonal_laplace, target, options, began)
        guide.label, guide.damping, guide.reached_mode = "Laplace (diagonal)", 0.0, False
        return guide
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
        gaussian = LowRankGaussian(target.start, rows, torch.zeros_like(rows[0]))
        guide = _new_guide(autoguide.AutoMultivariateNormal, target, target.start, gaussian)
        guide.damping, guide.label, guide.reached_mode = chosen, "Laplace", has_mode
        for name in ("loc", "scale", "scale_tril"):  # As in Pyro, these are not to be trained.
            value = getattr(guide, name).detach().clone()
            delattr(guide, name)
            guide.register_buffer(name, value)
        return _scored(_finished(guide, target, params, has_mode, began), target)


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
) -> FitOptions | None:
    """The options of the network recipe, if it applies. An `obstacle` is what it cannot fit."""
    if unknown := sorted(set(given or ()) - set(_RECIPE_OPTIONS.split())):
        raise SWAGError(
            f"recipe_options has no {', '.join(unknown)}. It takes these options of AutoSWAG: "
            f"{', '.join(_RECIPE_OPTIONS.split())}."
        )
    if not obstacle and recipe_name(target, FitOptions(recipe=recipe)) == "network":
        keeps_start = init_loc_fn is not init_near_prior
        return FitOptions(**(given or {}), restarts=0, progress=progress, keeps_start=keeps_start)
    if given or FitOptions(recipe=recipe).recipe == "network":
        cause = f"cannot fit {obstacle}" if obstacle else "needs recipe='network' for this model"
        raise SWAGError(f"The network recipe {cause}. Leave out recipe and recipe_options.")
    return None


def _network_guide(
    make_guide: Callable, method: Method, target: Target, options: FitOptions, began: float
) -> Any:
    gaussian, params, serving, is_converged = trained_network(method, target, options)
    served = target.wrapped(serving.wrap) if serving else target
    guide = _new_guide(make_guide, served, gaussian.loc, None if method is point_mass else gaussian)
    guide.serving = serving
    _finished(guide, target, params, is_converged, began)
    if serving:
        call = next(target.data.stream())
        serving.install(target.model, call.args, call.kwargs)
    return guide


@torch.no_grad()
def _new_guide(
    make_guide: Callable, target: Target, point: Tensor, width: LowRankGaussian | None = None
) -> Any:
    """An autoguide at `point`, with the covariance of `width`, that shares no parameters."""
    latents, model, like = target.latents, target.model, target.start
    values = latents.constrain(point.detach().to(like, copy=True))
    if target.log_joint.is_enumerated:
        model = poutine.block(model, hide=latents.others)
    guide = make_guide(model, init_loc_fn=partial(_init_to, values))
    call, kind = next(target.data.stream()), type(guide).__name__
    with poutine.block(), unvalidated(), kept_buffers():
        try:
            private.set_up_autoguide(guide, f"{kind}_{uuid4().hex[:12]}", call.args, call.kwargs)
        except NotImplementedError as error:
            if not target.log_joint.loops:
                raise
            raise ModelError(
                f"Pyro's {kind} cannot serve latents inside `for i in pyro.plate(...)`. Loop over "
                "a plain range instead, or sample them all at once in `with pyro.plate(...)`."
            ) from error
    if width is None:
        return guide
    scale, rows = width.cov_diag.sqrt(), width.rows * width.row_scale
    if isinstance(guide, autoguide.AutoMultivariateNormal):
        # By QR, the triangular factor comes without squaring the condition number.
        triangle = torch.linalg.qr(precise(torch.cat([rows, scale.diag()]))).R.T
        triangle = triangle / triangle.diagonal().sign()
        guide.scale = triangle.diagonal().to(like, copy=True)
        guide.scale_tril = (triangle / triangle.diagonal()[:, None]).to(like)
    elif isinstance(guide, autoguide.AutoNormal):
        for name, part in latents.layout.unflatten(scale).items():
            owner, _, leaf = name.rpartition(".")
            module = guide.scales.get_submodule(owner)
            setattr(module, leaf, part.to(getattr(module, leaf), copy=True))
    else:
        guide.scale = scale.to(like, copy=True)
        if len(rows):
            guide.cov_factor.zero_()[:, : len(rows)] = (rows / scale).T.to(like)
    return guide


def _finished(guide: Any, target: Target, params: Tensor, is_converged: bool, began: float) -> Any:
    """Write the fitted parameters into the model, as SVI would have, and drop the data."""
    values = target.named_params(params.to(target.start))
    guide.fitted_params = FittedParams(target.live_params, values)
    guide.fitted_params.restore()
    guide.register_forward_pre_hook(_check_params)
    # A guide's trace of the model holds the arguments, and it needs only the latents' shapes.
    for trace in filter(None, (getattr(part, "prototype_trace", None) for part in guide.modules())):
        for name, site in list(trace.nodes.items()):
            if site.get("type") != "sample" or site["is_observed"]:
                trace.remove_node(name)
            elif isinstance(prior := site["fn"], torch.distributions.Distribution):
                shape = dist.ImproperUniform(prior.support, prior.batch_shape, prior.event_shape)
                site.update(fn=shape, mask=None, args=(), kwargs={})
    guide.schema, guide.converged = target.visible.schema, is_converged
    guide.fit_seconds = time.perf_counter() - began
    return guide


def _scored(guide: Any, target: Target) -> Any:
    target, call = target.starting_at(params=target.current_params()), next(target.data.stream())
    if (ratios := log_ratios(guide, target, call, affordable_draws(target))) is not None:
        guide.elbo, guide.pareto_k = ratios.mean().item(), pareto_k(ratios)
    return guide


def _init_to(values: dict[str, Tensor], site: dict[str, Any]) -> Tensor | None:
    return values.get(site["name"])


def _check_params(guide: Any, _: Any) -> None:
    if not torch.is_grad_enabled():
        guide.fitted_params.check()

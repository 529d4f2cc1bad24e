"""Making one of Pyro's autoguides for a target, and giving it fitted values."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.infer import autoguide
from torch import Tensor

from ..core import private
from ..core.errors import ModelError
from ..core.validation import unvalidated
from ..fitting.importance import affordable_draws, pareto_k
from ..guides.ratios import log_ratios
from ..guides.trainable import unique_name
from ..models.modules import kept_buffers
from ..models.params import FittedParams
from ..models.target import Target
from .families import Covariance


def new_guide(make_guide: Callable, target: Target, point: Tensor) -> Any:
    """An autoguide over the target's latents that starts at `point`, and shares no parameters."""
    latents, model = target.latents, target.model
    values = latents.constrain(point.detach().to(target.start, copy=True))
    if target.log_joint.is_enumerated:
        model = poutine.block(model, hide=latents.others)
    guide = make_guide(model, init_loc_fn=partial(_init_to, values))
    call = next(target.data.stream())
    kind = type(guide).__name__
    with poutine.block(), torch.no_grad(), unvalidated(), kept_buffers():
        try:
            private.set_up_autoguide(guide, unique_name(kind), call.args, call.kwargs)
        except NotImplementedError as error:
            if not target.log_joint.loops:
                raise
            raise ModelError(
                f"Pyro's {kind} cannot serve latents inside `for i in pyro.plate(...)`. Loop over "
                "a plain range instead, or sample them all at once in `with pyro.plate(...)`."
            ) from error
    return guide


@torch.no_grad()
def set_covariance(guide: Any, target: Target, covariance: Covariance) -> None:
    """Give one of Pyro's Gaussian guides a covariance of its own family."""
    scale, rows, like = covariance.scale, covariance.rows, target.start
    if covariance.is_dense:
        # By QR, the triangular factor comes without squaring the condition number.
        triangle = torch.linalg.qr(rows).R.T
        triangle = triangle / triangle.diagonal().sign()
        guide.scale = triangle.diagonal().to(like, copy=True)
        guide.scale_tril = (triangle / triangle.diagonal()[:, None]).to(like)
    elif isinstance(guide, autoguide.AutoNormal):
        for name, part in target.latents.layout.unflatten(scale).items():
            owner, _, leaf = name.rpartition(".")
            module = guide.scales.get_submodule(owner)
            setattr(module, leaf, part.to(getattr(module, leaf), copy=True))
    else:
        guide.scale = scale.to(like, copy=True)
        if len(rows):
            guide.cov_factor.copy_((rows / scale).T.to(like))


def keep_params(guide: Any, target: Target, params: Tensor) -> None:
    """Write the fitted parameters into the model, as SVI would have, and remember them."""
    guide.fitted_params = FittedParams(
        target.live_params, target.named_params(params.to(target.start))
    )
    guide.fitted_params.restore()
    guide.register_forward_pre_hook(_check_params)


def finished(guide: Any, target: Target, params: Tensor, began: float) -> Any:
    """Keep the fitted parameters, and note how the fit went."""
    keep_params(guide, target, params)
    guide.fit_seconds = time.perf_counter() - began
    target, call = target.starting_at(params=params), next(target.data.stream())
    if (ratios := log_ratios(guide, target, call, affordable_draws(target))) is not None:
        guide.elbo, guide.pareto_k = ratios.mean().item(), pareto_k(ratios)
    return guide


def _init_to(values: dict[str, Tensor], site: dict[str, Any]) -> Tensor | None:
    return values.get(site["name"])


def _check_params(guide: Any, _: Any) -> None:
    if not torch.is_grad_enabled():
        guide.fitted_params.check()

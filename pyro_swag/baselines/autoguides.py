"""Making one of Pyro's autoguides for a target, and giving it fitted values."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import autoguide
from torch import Tensor

from ..core import private
from ..core.errors import ModelError
from ..core.linalg import precise
from ..core.validation import unvalidated
from ..models.contexts import kept_buffers
from ..models.params import FittedParams
from ..models.target import Target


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
            private.set_up_autoguide(guide, f"{kind}_{uuid4().hex[:12]}", call.args, call.kwargs)
        except NotImplementedError as error:
            if not target.log_joint.loops:
                raise
            raise ModelError(
                f"Pyro's {kind} cannot serve latents inside `for i in pyro.plate(...)`. Loop over "
                "a plain range instead, or sample them all at once in `with pyro.plate(...)`."
            ) from error
    forget_data(guide)
    guide.schema = target.visible.schema
    return guide


def forget_data(guide: Any) -> None:
    """Cut its trace of the model, which holds the arguments, down to the latents' shapes."""
    for part in guide.modules():
        if (trace := getattr(part, "prototype_trace", None)) is None:
            continue
        for name, site in list(trace.nodes.items()):
            if site["type"] != "sample":
                trace.remove_node(name)
            elif isinstance(prior := site["fn"], torch.distributions.Distribution):
                shape = dist.ImproperUniform(prior.support, prior.batch_shape, prior.event_shape)
                site.update(fn=shape, mask=None, args=(), kwargs={})


@torch.no_grad()
def set_covariance(guide: Any, target: Target, scale: Tensor, rows: Tensor) -> None:
    """Give one of Pyro's Gaussian guides the covariance diag(scale²) + rowsᵀ rows."""
    like = target.start
    if isinstance(guide, autoguide.AutoMultivariateNormal):
        # By QR, the triangular factor comes without squaring the condition number.
        triangle = torch.linalg.qr(precise(torch.cat([rows, scale.diag()]))).R.T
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
            guide.cov_factor.zero_()[:, : len(rows)] = (rows / scale).T.to(like)


def keep_params(guide: Any, target: Target, params: Tensor) -> None:
    """Write the fitted parameters into the model, as SVI would have, and remember them."""
    guide.fitted_params = FittedParams(
        target.live_params, target.named_params(params.to(target.start))
    )
    guide.fitted_params.restore()
    guide.register_forward_pre_hook(_check_params)


def _init_to(values: dict[str, Tensor], site: dict[str, Any]) -> Tensor | None:
    return values.get(site["name"])


def _check_params(guide: Any, _: Any) -> None:
    if not torch.is_grad_enabled():
        guide.fitted_params.check()

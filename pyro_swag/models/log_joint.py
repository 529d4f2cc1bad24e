"""The model's log density at given latents, without a guide, a trace or an ELBO."""

import math
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from pyro import poutine
from pyro.ops.contract import contract_tensor_tree
from pyro.poutine.messenger import Messenger
from pyro.poutine.scale_messenger import ScaleMessenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from ..core.errors import ModelError
from ..core.linalg import has_float64
from ..core.private import compute_model_factors, handler_stack, plates_of_any_size
from .calls import Call
from .sites import (
    Latents,
    Message,
    Model,
    changed_structure,
    is_derived,
    is_enumerated,
    sample_sites,
    unwrapped,
)


class Unread:
    """Indices that cannot be read. A model that accepts them uses the plate only for its scale."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size


class Bind(Messenger):
    """Gives the latents their values, and applies a call's indices, masks and scales."""

    def __init__(self, values: Mapping[str, Tensor], call: Call, *, strict: bool = True) -> None:
        super().__init__()
        self.values, self.call, self.strict = values, call, strict
        self.unseen = set(values)
        #: For each latent that `obs_mask` made, which entries stand for missing data.
        self.missing: dict[str, Tensor] = {}
        #: The factor on the first latent, which can change with the batch.
        self.prior_scale: Any = None

    def __enter__(self) -> Any:
        self._exits = ExitStack()
        if given := [name for name, rows in self.call.indices.items() if rows is not None]:
            self._exits.enter_context(plates_of_any_size(given))
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        with self._exits:
            super().__exit__(*details)

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            if msg["value"] is None and name in self.call.indices:
                indices = self.call.indices[name]
                msg["value"] = Unread(msg["fn"].subsample_size) if indices is None else indices
            return
        if self.call.scales or self.call.masks or self.call.unscaled:
            self._adjust(msg)
        if msg["is_observed"]:
            _cast_labels(msg)
            return
        if name in self.values:
            if self.prior_scale is None:
                self.prior_scale = _own_scale(msg)
            value, shape = self.values[name], msg["fn"].shape()
            if self.strict and value.shape != shape:
                raise changed_structure(name)
            # Pyro's own samples can carry extra dimensions of size one.
            is_padded = value.shape != shape and value.numel() == shape.numel()
            msg["value"] = value.reshape(shape) if is_padded else value
            msg["is_observed"] = self.strict
            self.unseen.discard(name)
            if name.endswith("_unobserved") and isinstance(msg["mask"], Tensor):
                self.missing[name] = msg["mask"]
        elif self.strict and not is_enumerated(msg) and not _is_untraced(msg):
            raise changed_structure(name)

    def _adjust(self, msg: Message) -> None:
        """Apply the call's scales and masks for this site and for its plates."""
        masks, frames = self.call.masks, msg["cond_indep_stack"]
        for name in (msg["name"], *(frame.name for frame in frames)):
            if name in self.call.scales:
                msg["scale"] = msg["scale"] * self.call.scales[name]
        for frame in frames:
            if frame.name in self.call.unscaled:
                msg["scale"] = msg["scale"] * frame.size / frame.full_size
        found = [masks[msg["name"]]] if msg["name"] in masks else []
        for frame in frames:
            if (rows := masks.get(frame.name)) is not None:
                along = (..., *[None] * (-frame.dim - 1)) if frame.vectorized else frame.counter - 1
                found.append(rows[along])
        for mask in found if msg["mask"] is not False else ():
            msg["mask"] = mask & msg["mask"] if isinstance(msg["mask"], Tensor) else mask


def _is_untraced(msg: Message) -> bool:
    """A draw that the model makes for itself and weights elsewhere, as `ConjugateReparam` does."""
    return bool(msg["infer"].get("_do_not_trace"))


def _cast_labels(msg: Message) -> None:
    """`Bernoulli` scores only floats, and a column of labels usually holds integers or booleans."""
    value = msg["value"]
    if isinstance(value, Tensor) and not value.is_floating_point():
        base = unwrapped(msg["fn"])
        if isinstance(base, torch.distributions.Bernoulli):
            msg["value"] = value.to(base.logits.dtype)


class _Unroll(Messenger):
    """Gives whole sequential plates plain integers, since a tracer cannot read a tensor's."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.names and msg["value"] is None and site_is_subsample(msg):
            plate = msg["fn"]
            if (plate.subsample_size or math.inf) >= plate.size:
                msg["value"] = range(plate.size)


class _NoteScalers(Messenger):
    """Records which `poutine.scale` blocks each site is in."""

    def _pyro_sample(self, msg: Message) -> None:
        msg["scalers"] = {each for each in handler_stack if isinstance(each, ScaleMessenger)}


class _Sum(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.terms: list[Tensor] = []

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) or msg["mask"] is False or _is_untraced(msg):
            return
        log_prob, scale = masked_log_prob(msg), msg["scale"]
        if isinstance(scale, Tensor):
            log_prob, scale = log_prob * scale, 1.0
        self.terms.append(_total(log_prob) if scale == 1 else _total(log_prob) * scale)


def masked_log_prob(site: Message) -> Tensor:
    if site["mask"] is False:
        return torch.zeros((), device="cpu")
    log_prob = site["fn"].log_prob(site["value"])
    return log_prob.where(site["mask"], 0.0) if isinstance(site["mask"], Tensor) else log_prob


def _total(terms: Tensor) -> Tensor:
    # In float32 a sum over thousands of rows hides the last steps toward the mode.
    return terms.sum(dtype=torch.float64 if has_float64(terms.device) else None)


def trace_at(model: Model, values: Mapping[str, Tensor], call: Call) -> Any:
    """A trace of the model with its latents at `values`, hidden from outer handlers."""
    return trace_with(Bind(values, call, strict=False), model)


def trace_with(bind: Bind, model: Model) -> Any:
    with poutine.block(), _NoteScalers():
        return poutine.trace(bind(model)).get_trace(*bind.call.args, **bind.call.kwargs)


class LogJoint:
    """The log density of the flat unconstrained latents and the data, Jacobians included.

    Enumerated latents are summed out. A factor on the whole model, as in
    ``poutine.scale(model, 1 / N)``, is taken to be a convenience for the optimiser and removed:
    left in, it would widen the posterior by √N.

    Attributes:
        has_jacobians: If False, this is the density of the constrained latents.
        derived: The floating-point sites that the model computes from its latents.
    """

    has_jacobians = True

    def __init__(self, model: Model, latents: Latents, trace: Any) -> None:
        self.model, self.latents = model, latents
        sites = list(sample_sites(trace))
        self.overall_scale = overall_scale(sites)
        frames = [frame for site in sites for frame in site["cond_indep_stack"]]
        self.plate_nesting = -min((frame.dim for frame in frames if frame.vectorized), default=0)
        self.loops = {frame.name for frame in frames if not frame.vectorized}
        derived = filter(is_derived, sites)
        values = {site["name"]: torch.as_tensor(site["value"]) for site in derived}
        self.derived = [name for name, value in values.items() if value.is_floating_point()]
        self.is_enumerated = any(map(is_enumerated, sites))

    def __call__(self, flat: Tensor, call: Call) -> Tensor:
        unconstrained, values, jacobians = self.latents.layout.unflatten(flat), {}, {}
        for name, part in unconstrained.items():
            site = self.latents.sites[name]
            transform = biject_to(site.support)
            value = transform(part)
            if value is not part and self.has_jacobians:
                jacobians[name] = transform.log_abs_det_jacobian(part, value)
            values[name] = value.to(site.value.dtype)
        bind = Bind(values, call)
        with poutine.block(), _Unroll(self.loops):
            if self.is_enumerated:
                model = poutine.enum(bind(self.model), first_available_dim=-1 - self.plate_nesting)
                parts = _summed_out(poutine.trace(model).get_trace(*call.args, **call.kwargs))
            else:
                with _Sum() as summed, bind:
                    self.model(*call.args, **call.kwargs)
                parts = summed.terms
        density = sum(parts[1:], parts[0])
        if bind.unseen:
            raise changed_structure(min(bind.unseen))
        terms = []
        for name, missing in bind.missing.items():
            # The other entries affect nothing. Left flat, they would make the posterior improper.
            site, part = self.latents.sites[name], unconstrained[name]
            batch_dim = site.value.dim() - site.event_dim
            normal = -0.5 * (part.square() + math.log(2 * math.pi))
            terms.append(_masked(normal, ~missing, batch_dim))
            if name in jacobians:
                jacobians[name] = _masked(jacobians[name], missing, batch_dim)
        density = density if self.overall_scale == 1 else density / bind.prior_scale
        return sum(map(_total, [*terms, *jacobians.values()]), density)


def _masked(terms: Tensor, mask: Tensor, batch_dim: int) -> Tensor:
    return terms.where(mask.reshape(mask.shape + (1,) * (terms.dim() - batch_dim)), 0.0)


def declared_scale(site: Message) -> float:
    """The factor N/B that the site's subsampled plates put on it."""
    return math.prod((f.full_size or f.size) / f.size for f in site["cond_indep_stack"] if f.size)


def overall_scale(sites: list[Message]) -> float:
    """The factor that every latent shares, if the observed sites carry a factor too."""
    latents = [site for site in sites if not site["is_observed"] and not is_enumerated(site)]
    priors = [_own_scale(site) for site in latents]
    if not priors or any(isinstance(scale, Tensor) and scale.dim() for scale in priors):
        return 1.0
    factor = float(priors[0])
    if math.isclose(factor, 1) or not all(math.isclose(scale, factor) for scale in priors):
        return 1.0

    def is_scaled(site: Message) -> bool:
        if isinstance(scale := _own_scale(site), Tensor):  # Row weights hide any other factor.
            return latents[0].get("scalers", set()) <= site.get("scalers", set())
        return not math.isclose(scale, 1)

    observed = (site for site in sites if site["is_observed"] and not is_derived(site))
    return factor if all(map(is_scaled, observed)) else 1.0


def _own_scale(site: Message) -> Any:
    return site["scale"] / declared_scale(site)


def _summed_out(trace: Any) -> list[Tensor]:
    """`TraceEnum_ELBO`'s contraction, without its checks on values, which cannot be traced."""
    trace = prune_subsample_sites(trace)
    trace.compute_log_prob()
    trace.pack_tensors()
    for site in sample_sites(trace):
        if is_enumerated(site) and "_enumerate_dim" not in site["infer"]:
            raise ModelError(f"'{site['name']}' needs infer={{'enumerate': 'parallel'}}.")
    costs, factors, _, dims, scale = compute_model_factors(trace, poutine.Trace())
    contracted = contract_tensor_tree(factors, dims)
    terms = [_total(term) for group in costs.values() for term in group]
    return terms + [_total(term) * scale for group in contracted.values() for term in group]

"""Experiments on a model: running it on altered data to see what each site then scores."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..core.threads import one_at_a_time
from ..core.validation import unvalidated, validated
from .calls import Call
from .contexts import full_precision, kept_buffers, seeded
from .log_joint import Bind, declared_scale, overall_scale, trace_with
from .observations import full_shape, masks_of
from .sites import (
    Message,
    Model,
    changed_structure,
    is_derived,
    is_enumerated,
    is_factor,
    sample_sites,
    unwrapped,
)
from .vectorize import ByteCounter

#: Two runs on the same rows, in batches of different shapes, agree to this share of a term's size.
#: It is far above float32's rounding in a deep network, and below the effect of one row on others.
ROW_TOLERANCE = 1e-3
#: The same for two runs of one call, which differ only in the order of an accelerator's sums.
REPEAT_TOLERANCE = 1e-5
#: An exact pass joins small batches until one call computes this many bytes. Python's overhead is
#: then negligible, and the tensors of several points still fit in a processor's cache.
MERGED_BYTES = 1 << 20

_DROPOUTS = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
}


@dataclass(frozen=True)
class Term:
    """What one site scored in one run.

    Attributes:
        shape: The shape of its entries.
        log_prob: Entry by entry as far as its distribution allows, and zero where masked.
        scale: The factor on `log_prob`, without any factor on the whole model.
        factor: The scale if it is one number, or else its plates' part in it.
    """

    site: Message
    shape: torch.Size
    log_prob: Tensor
    scale: Tensor | float
    factor: float

    @property
    def weighted(self) -> Tensor:
        return self.log_prob * self.scale


@dataclass(frozen=True)
class Run:
    """One run of a model.

    Attributes:
        terms: Every sample site but the plates' own and the deterministic ones.
        sites: The same with the deterministic ones.
        nbytes: The size of all the tensors that the model computed.
    """

    trace: Any
    terms: dict[str, Term]
    sites: dict[str, Message]
    nbytes: int


class Probe:
    """Runs a model at fixed latents, leaving its buffers and the random streams as they were.

    Runs are at rest by default: dropout is off and BatchNorm sees one row at a time, so that a
    row's score can be compared between batches.
    """

    def __init__(self, model: Model, values: Mapping[str, Tensor], device: torch.device) -> None:
        self.model, self.values, self.device = model, values, device

    @torch.no_grad()
    def run(self, call: Call, seed: int = 0, *, at_rest: bool = True, check: bool = False) -> Run:
        """Run the model; with `check`, under Pyro's validation if that is switched on."""
        with (
            one_at_a_time(),
            validated() if check else unvalidated(),
            seeded(seed, self.device),
            full_precision(),
            kept_buffers(),
            ByteCounter() as counter,
            _AtRest() if at_rest else nullcontext(),
        ):
            trace = trace_with(_Fix(self.values, call, strict=False), self.model)
            sites = {site["name"]: site for site in sample_sites(trace)}
            overall = overall_scale(list(sites.values()))
            scored = [name for name, site in sites.items() if _is_scored(site)]
            terms = {name: _term(sites[name], overall) for name in scored}
        return Run(trace, terms, sites, counter.total)

    def attempt(self, call: Call) -> Run | None:
        """None if the model does not accept this altered call."""
        try:
            return self.run(call)
        except Exception:  # Models reject a wrong shape with every kind of error.
            return None

    def noisy_sites(self, call: Call, *, at_rest: bool = True) -> set[str]:
        """The sites whose score is random even at fixed latents and data."""
        first, *others = (self.run(call, seed, at_rest=at_rest) for seed in range(3))
        return {name for other in others for name in differing(first, other)}

    def is_at_rest(self, call: Call) -> bool:
        """Whether the model has no dropout, batch statistics or other randomness at work."""
        return not differing(self.run(call), self.run(call, 1, at_rest=False))


def differing(first: Run, second: Run, tolerance: float = REPEAT_TOLERANCE) -> set[str]:
    """The sites that score differently in two runs, or appear in only one."""
    shared = first.terms.keys() & second.terms.keys()
    return (first.terms.keys() ^ second.terms.keys()) | {
        name
        for name in shared
        if not agree(first.terms[name].weighted, second.terms[name].weighted, tolerance)
    }


def agree(first: Tensor, second: Tensor, tolerance: float = ROW_TOLERANCE) -> bool:
    """Whether two scores have one shape, and the same values but for rounding."""
    if first.shape != second.shape:
        return False
    tolerance = max(tolerance, 8 * torch.finfo(first.dtype).eps)
    typical = float(first.nan_to_num(0, 0, 0).abs().mean().nan_to_num(0))
    return torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)


def affordable_rows(first: Run, second: Run, extra_rows: int) -> int:
    """How many rows one call of an exact pass can take, if `first` ran on `extra_rows` more."""
    return int(MERGED_BYTES / max((first.nbytes - second.nbytes) / extra_rows, 1))


def _is_scored(site: Message) -> bool:
    """A reparameteriser's derived site can carry a weight. `pyro.deterministic` is masked."""
    return not is_derived(site) or not any(mask is False for mask in masks_of(site))


def _term(site: Message, overall: float) -> Term:
    shape, base, masks = full_shape(site), unwrapped(site["fn"]), masks_of(site)
    joint_dim = len(base.event_shape) - is_factor(site)
    entries = shape[: len(shape) - joint_dim]
    if any(mask is False for mask in masks):
        log_prob = torch.zeros(entries, device=site["value"].device)
    else:
        log_prob = base.log_prob(site["value"])
        with suppress(RuntimeError):  # A distribution of the user's own may misstate its shape.
            log_prob = log_prob.expand(entries)
        for mask in masks:
            assert isinstance(mask, Tensor)
            log_prob = log_prob.where(mask.reshape(mask.shape[: mask.dim() - joint_dim]), 0.0)
    scale = site["scale"] / overall
    factor = declared_scale(site) if getattr(scale, "ndim", 0) else float(scale)
    if isinstance(scale, Tensor):
        scale = scale[(..., *[None] * (len(site["fn"].event_shape) - len(base.event_shape)))]
        log_prob, scale = torch.broadcast_tensors(log_prob, scale.to(log_prob))
    return Term(site, shape, log_prob, scale, factor)


class _Fix(Bind):
    """Also fixes the enumerated latents, and insists that the others keep their size."""

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if not site_is_subsample(msg) and not msg["is_observed"]:
            if name in self.values and self.values[name].numel() != fn.shape().numel():
                raise changed_structure(name)
            if is_enumerated(msg) and fn.has_enumerate_support:
                msg["value"] = fn.enumerate_support()[0]
        super()._pyro_sample(msg)


class _AtRest(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is functional.batch_norm and kwargs["training"]:
            return functional.layer_norm(args[0], args[0].shape[1:])
        return func(*args, **kwargs)

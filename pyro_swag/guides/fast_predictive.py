"""Many draws of any guide at once: its latents, its predictions and its importance ratios."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import biject_to

from ..core.errors import SWAGError, check_count
from ..core.linalg import precise
from ..core.threads import one_at_a_time
from ..models.calls import Arguments, Call
from ..models.log_joint import Bind
from ..models.sites import Latents, Model, sample_sites
from ..models.target import Target
from ..models.vectorize import DEFAULT_MAX_BYTES, DrawMapper, Values
from .flat_guide import FlatGuide
from .summary import check_room, rows_of

_RETURN = "_RETURN"


class LatentSource:
    """Draws of the latents, by site and with the draws first, from a guide or a dict of samples.

    Attributes:
        example: The values of one draw.
    """

    def __init__(self, guide: Any, call: Call, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.guide, self.mapper = guide, None
        if isinstance(guide, FlatGuide):
            guide.prepare(*call.args, **call.kwargs)
        elif not isinstance(guide, Mapping):
            with poutine.block():
                _guide_values(guide, call, False, {})  # An autoguide now makes its parameters.
            self.mapper = DrawMapper(partial(_guide_values, guide, call, False), {}, max_bytes)
        self.example = {name: value[0] for name, value in self(slice(0, 1)).items()}

    @torch.no_grad()
    def __call__(self, rows: slice) -> dict[str, Tensor]:
        count = rows.stop - rows.start
        if self.mapper is not None:
            return self.mapper(count, lambda _: {})
        if isinstance(self.guide, Mapping):
            return rows_of(self.guide, rows)
        return self.guide.latents.constrain(self.guide.distribution().sample((count,)))


def _guide_values(guide: Any, call: Call, is_scored: bool, _: Values) -> Values:
    """One draw of any guide. If it `is_scored`, its log density is under the key None."""
    trace = poutine.trace(guide).get_trace(*call.args, **call.kwargs)
    sites = [site for site in sample_sites(trace) if not site["is_observed"]]
    values = {s["name"]: s["value"] for s in sites if not s["infer"].get("is_auxiliary")}
    terms = (precise(site["fn"].log_prob(site["value"])).sum() for site in sites)
    return {None: sum(terms, torch.zeros((), device="cpu")), **values} if is_scored else values


def _parts(guide: Any) -> list[Any]:
    return [*guide.modules()] if isinstance(guide, nn.Module) else []


def schema_of(guide: Any) -> Any:
    """The columns and categories that `guide`, or a part of it, was fitted to."""
    holders = (part.latents if isinstance(part, FlatGuide) else part for part in _parts(guide))
    return next(filter(None, (getattr(holder, "schema", None) for holder in holders)), None)


def draw_latents(guide: Any, num_samples: int, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    """Draws of each latent site of any guide, as (num_samples, *site shape)."""
    call = Arguments(getattr(guide, "model", guide), args, kwargs, schema_of(guide)).first()
    source, count = LatentSource(guide, call), check_count("num_samples", num_samples)
    check_room(count, source.example, count)
    return source(slice(0, count))


@contextmanager
def fitted_params_of(guide: Any, call: Call) -> Iterator[None]:
    """The model's own parameters as they were when `guide` was fitted, for the block only."""
    with ExitStack() as stack:
        for part in _parts(guide):
            if isinstance(part, FlatGuide):
                part.prepare(*call.args, **call.kwargs)
                part.distribution()  # Takes note of any steps by SVI, or refuses.
            if (params := getattr(part, "fitted_params", None)) is not None:
                stack.enter_context(params.applied())
        yield


def served(model: Model, guide: Any) -> Model:
    """`model`; for a network's guide, in eval mode and with the fit's BatchNorm statistics."""
    parts = [*_parts(guide), *getattr(guide, "members", ())]
    serving = next(filter(None, (getattr(part, "serving", None) for part in parts)), None)
    return model if serving is None else serving.wrap(model)


class FastPredictive(nn.Module):
    """Pyro's `Predictive`, with the same arguments and results, vectorised by `torch.vmap`.

    The model is written for one draw, so `PyroModule` layers such as `Linear` and `Conv2d` work.
    Recurrent layers, control flow that depends on values, and randomness from outside torch
    cannot be vectorised; then the draws run in a loop, and `fallback` says why. With a guide that
    was fitted as a network, the model runs in eval mode, with the fit's BatchNorm statistics.

    Args:
        guide: Any guide, or None with `posterior_samples` or to draw from the prior.
        max_bytes: Draws run in chunks that need about this much working memory.

    Attributes:
        fallback: Why the last call ran in a loop, or None if it was vectorised.
    """

    def __init__(
        self,
        model: Model,
        posterior_samples: Mapping[str, Tensor] | None = None,
        guide: Callable | None = None,
        num_samples: int | None = None,
        return_sites: Collection[str] | None = (),
        *,
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        super().__init__()
        if posterior_samples:
            counts = {len(value) for value in posterior_samples.values()} | {num_samples} - {None}
            if guide is not None or len(counts) > 1:
                raise SWAGError(
                    "posterior_samples must all have num_samples rows, and cannot go with a guide."
                )
            num_samples = counts.pop()
        if isinstance(return_sites, str):
            return_sites = [return_sites]
        self.model, self.guide, self.return_sites = model, guide, return_sites
        self.posterior_samples = posterior_samples or {}
        self.num_samples = check_count("num_samples", num_samples)
        self.max_bytes = check_count("max_bytes", max_bytes)
        self.fallback: str | None = None

    @one_at_a_time()
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        arguments = Arguments(self.model, args, kwargs, schema_of(self.guide))
        if arguments.is_loader:
            raise SWAGError("FastPredictive takes the model's arguments. Call it once a batch.")
        call = arguments.first()
        with fitted_params_of(self.guide, call):
            given = self.posterior_samples if self.guide is None else self.guide
            source = LatentSource(given, call, self.max_bytes)
            model = served(self.model, self.guide)
            mapper = DrawMapper(partial(self._run, model, call), source.example, self.max_bytes)
            check_room(self.num_samples, mapper.example, self.num_samples)
            results = mapper(self.num_samples, source)
        self.fallback = mapper.fallback or (source.mapper.fallback if source.mapper else None)
        return results

    def _run(self, model: Model, call: Call, values: Values) -> Values:
        model = poutine.mask(Bind(values, call, strict=False)(model), mask=False)
        trace = poutine.trace(model).get_trace(*call.args, **call.kwargs)
        sites = list(sample_sites(trace))
        dims = [f.dim for site in sites for f in site["cond_indep_stack"] if f.vectorized]
        wanted, depth = self.return_sites, -min(dims, default=0)
        results = {
            name: torch.as_tensor(site["value"])[(None,) * (depth - len(site["fn"].batch_shape))]
            for site in sites
            for name in [site["name"]]
            if (name in wanted if wanted else wanted is None or name not in self.posterior_samples)
        }
        returned = trace.nodes[_RETURN]["value"]
        if _RETURN in (wanted or ()) and isinstance(returned, Tensor):
            results[_RETURN] = returned
        for name in set(wanted or ()) - set(results):
            raise SWAGError(f"return_sites names '{name}', but the model gives no such tensor.")
        return results


@torch.no_grad()
def log_ratios(guide: Any, target: Target, call: Call, count: int) -> Tensor | None:
    """log p(z, data) − log q(z) at `count` draws z from the guide q. Their mean is the ELBO.

    None unless the guide has a density over just the target's latents. A point estimate, a set of
    draws and a guide for part of the model have none.
    """
    draw: Callable
    if isinstance(guide, FlatGuide):
        if list(guide.prepare(*call.args, **call.kwargs).sites) != list(target.latents.sites):
            return None
        draw = partial(_flat_draws, guide.distribution())
    else:
        mapper = DrawMapper(partial(_guide_values, guide, call, True), {})
        if mapper.example.keys() != {None, *target.latents.sites}:
            return None
        draw = partial(_traced_draws, mapper, target.latents)
    try:
        pairs = draw(2)[0].split(target.latents.layout.sizes, 1)
    except SWAGError:  # Draws from Markov chains.
        return None
    if any(pair.numel() and torch.equal(*pair) for pair in pairs):
        return None
    chunk, parts = max(1, DEFAULT_MAX_BYTES // (8 * target.start.nbytes)), []
    for start in range(0, count, chunk):
        points, density = draw(min(chunk, count - start))
        losses = target.value(points, target.params)
        parts.append((-losses - precise(density).to(losses)).cpu())
    return torch.cat(parts).nan_to_num(-math.inf, -math.inf, -math.inf)


def _flat_draws(posterior: Any, count: int) -> tuple[Tensor, Tensor]:
    return (points := posterior.sample((count,))), posterior.log_prob(precise(points))


def _traced_draws(mapper: DrawMapper, latents: Latents, count: int) -> tuple[Tensor, Tensor]:
    values = mapper(count, lambda _: {})
    density, parts = values[None], []
    for name, site in latents.sites.items():
        transform, value = biject_to(site.support), values[name].reshape(count, *site.value.shape)
        jacobian = transform.log_abs_det_jacobian(part := transform.inv(value), value)
        density = density + precise(jacobian).reshape(count, -1).sum(1).to(density)
        parts.append(part.reshape(count, -1).to(site.value.device))
    return torch.cat(parts, dim=1), density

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
from ..core.memory import check_memory
from ..core.threads import one_at_a_time
from ..models.calls import Arguments, Call
from ..models.log_joint import Bind
from ..models.sites import Latents, Model, sample_sites
from ..models.target import Target
from ..models.vectorize import DEFAULT_MAX_BYTES, DrawMapper, Values
from .flat_guide import FlatGuide

_RETURN = "_RETURN"


class LatentSource:
    """Draws of the latents, by site and with the draws first, from a guide or a dict of samples.

    Attributes:
        example: The values of one draw.
    """

    def __init__(self, guide: Any, call: Call, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.guide = guide
        self.mapper = None
        if isinstance(guide, FlatGuide):
            guide.prepare(*call.args, **call.kwargs)
        elif not isinstance(guide, Mapping):

            def run_guide(_: Values) -> Values:
                trace = poutine.trace(guide).get_trace(*call.args, **call.kwargs)
                return {
                    site["name"]: site["value"]
                    for site in sample_sites(trace)
                    if not site["is_observed"] and not site["infer"].get("is_auxiliary")
                }

            with poutine.block():
                run_guide({})  # An autoguide makes its parameters in its first call.
            self.mapper = DrawMapper(run_guide, {}, max_bytes)
        self.example = {name: value[0] for name, value in self(slice(0, 1)).items()}

    @torch.no_grad()
    def __call__(self, rows: slice) -> dict[str, Tensor]:
        count = rows.stop - rows.start
        if self.mapper is not None:
            return self.mapper(count, lambda _: {})
        if isinstance(self.guide, Mapping):
            return {name: value[rows] for name, value in self.guide.items()}
        return self.guide.latents.constrain(self.guide.distribution().sample((count,)))


def schema_of(guide: Any) -> Any:
    """The columns and categories that `guide`, or a part of it, was fitted to."""
    parts = guide.modules() if isinstance(guide, nn.Module) else ()
    holders = (part.latents if isinstance(part, FlatGuide) else part for part in parts)
    return next(filter(None, (getattr(holder, "schema", None) for holder in holders)), None)


def draw_latents(guide: Any, num_samples: int, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    """Draws of each latent site of any guide, as (num_samples, *site shape)."""
    call = Arguments(getattr(guide, "model", guide), args, kwargs, schema_of(guide)).first()
    source, count = LatentSource(guide, call), check_count("num_samples", num_samples)
    _check_room(count, source.example)
    return source(slice(0, count))


def _check_room(count: int, example: Values) -> None:
    size = count * sum(value.nbytes for value in example.values())
    for value in list(example.values())[:1]:
        what = f"Holding num_samples={count:,} draws"
        check_memory(size, value.device, what, "Ask for fewer draws or sites.")


@contextmanager
def fitted_params_of(guide: Any, call: Call) -> Iterator[None]:
    """The model's own parameters as they were when `guide` was fitted, for the block only."""
    with ExitStack() as stack:
        for part in guide.modules() if isinstance(guide, nn.Module) else ():
            if isinstance(part, FlatGuide):
                part.prepare(*call.args, **call.kwargs)
                part.distribution()  # Takes note of any steps by SVI, or refuses.
            if (params := getattr(part, "fitted_params", None)) is not None:
                stack.enter_context(params.applied())
        yield


def served(model: Model, guide: Any) -> Model:
    """`model`; for a network's guide, with dropout off and BatchNorm refreshed for each draw."""
    parts = (
        [*guide.modules(), *getattr(guide, "members", ())] if isinstance(guide, nn.Module) else []
    )
    serving = next(filter(None, (getattr(part, "serving", None) for part in parts)), None)
    return model if serving is None else serving.wrap(model)


class FastPredictive(nn.Module):
    """Pyro's `Predictive`, with the same arguments and results, vectorised by `torch.vmap`.

    The model is written for one draw, so `PyroModule` layers such as `Linear` and `Conv2d` work.
    Recurrent layers, control flow that depends on values, and randomness from outside torch
    cannot be vectorised; then the draws run in a loop, and `fallback` says why. With a guide that
    was fitted as a network, the model runs in eval mode, and BatchNorm is refreshed for each draw.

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
            _check_room(self.num_samples, mapper.example)
            results = mapper(self.num_samples, source)
        self.fallback = mapper.fallback or (source.mapper.fallback if source.mapper else None)
        return results

    def _run(self, model: Model, call: Call, values: Values) -> Values:
        model = poutine.mask(Bind(values, call, strict=False)(model), mask=False)
        trace = poutine.trace(model).get_trace(*call.args, **call.kwargs)
        sites = list(sample_sites(trace))
        dims = [f.dim for site in sites for f in site["cond_indep_stack"] if f.vectorized]
        results = {}
        for site in sites:
            if self._is_wanted(site["name"]):
                padding = -min(dims, default=0) - len(site["fn"].batch_shape)
                results[site["name"]] = torch.as_tensor(site["value"])[(None,) * padding]
        returned = trace.nodes[_RETURN]["value"]
        if _RETURN in (self.return_sites or ()) and isinstance(returned, Tensor):
            results[_RETURN] = returned
        for name in set(self.return_sites or ()) - set(results):
            raise SWAGError(f"return_sites names '{name}', but the model gives no such tensor.")
        return results

    def _is_wanted(self, name: str) -> bool:
        if self.return_sites:
            return name in self.return_sites
        return self.return_sites is None or name not in self.posterior_samples


@torch.no_grad()
def log_ratios(guide: Any, target: Target, call: Call, count: int) -> Tensor | None:
    """log p(z, data) − log q(z) at `count` draws z from the guide q. Their mean is the ELBO.

    None unless the guide has a density over just the target's latents. A point estimate, a set of
    draws and a guide for part of the model have none.
    """
    draw = _flat_draws(guide, call) if isinstance(guide, FlatGuide) else _traced_draws(guide, call)
    chunk, parts = max(1, DEFAULT_MAX_BYTES // (8 * target.start.nbytes)), []
    for start in range(0, count, chunk):
        found = draw(target.latents, min(chunk, count - start))
        if found is None:
            return None
        losses = target.value(found[0], target.params)
        parts.append((-losses - precise(found[1]).to(losses)).cpu())
    return torch.cat(parts).nan_to_num(-math.inf, -math.inf, -math.inf)


def _flat_draws(guide: FlatGuide, call: Call) -> Any:
    own = guide.prepare(*call.args, **call.kwargs)
    posterior = guide.distribution()

    def draw(latents: Latents, count: int) -> tuple[Tensor, Tensor] | None:
        if list(own.sites) != list(latents.sites) or _has_no_spread(posterior.sample((2,))):
            return None
        points = posterior.sample((count,))
        try:
            return points, posterior.log_prob(precise(points))
        except SWAGError:  # Draws from Markov chains.
            return None

    return draw


def _traced_draws(guide: Any, call: Call) -> Any:
    def run(_: Values) -> Values:
        trace = poutine.trace(guide).get_trace(*call.args, **call.kwargs)
        sites = [site for site in sample_sites(trace) if not site["is_observed"]]
        values = {s["name"]: s["value"] for s in sites if not s["infer"].get("is_auxiliary")}
        terms = [precise(site["fn"].log_prob(site["value"])).sum() for site in sites]
        return {None: sum(terms, torch.zeros((), device="cpu")), **values}

    mapper = DrawMapper(run, {})

    def draw(latents: Latents, count: int) -> tuple[Tensor, Tensor] | None:
        if mapper.example.keys() != {None, *latents.sites}:
            return None
        values = mapper(count, lambda _: {})
        density, parts = values[None], []
        for name, site in latents.sites.items():
            transform, value = biject_to(site.support), values[name].reshape(-1, *site.value.shape)
            part = transform.inv(value)
            if count > 1 and _has_no_spread(part):
                return None
            jacobian = transform.log_abs_det_jacobian(part, value).reshape(count, -1)
            density = density + precise(jacobian).sum(1).to(density)
            parts.append(part.reshape(count, -1).to(site.value.device))
        return torch.cat(parts, dim=1), density

    return draw


def _has_no_spread(draws: Tensor) -> bool:
    return draws[0].numel() > 0 and bool((draws == draws[0]).all())

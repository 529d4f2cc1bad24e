"""`Predictive`, vectorised over draws."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn

from ..core.errors import SWAGError, check_count
from ..core.threads import one_at_a_time
from ..models.calls import Arguments, Call
from ..models.log_joint import Bind
from ..models.sites import Model, sample_sites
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
        return self.guide.latents.constrain(self.guide.get_posterior().sample((count,)))


def draw_latents(guide: Any, num_samples: int, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    """Draws of each latent site of any guide, as (num_samples, *site shape)."""
    call = Arguments(guide, args, kwargs).first()
    return LatentSource(guide, call)(slice(0, check_count("num_samples", num_samples)))


@contextmanager
def fitted_params_of(guide: Any, call: Call) -> Iterator[None]:
    """The model's own parameters as they were when `guide` was fitted, for the block only."""
    with ExitStack() as stack:
        for part in guide.modules() if isinstance(guide, nn.Module) else ():
            if isinstance(part, FlatGuide):
                part.prepare(*call.args, **call.kwargs)
                part.get_posterior()  # Takes note of any steps by SVI.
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

    @property
    def vectorized(self) -> bool:
        """Whether the last call ran without a loop over draws."""
        return self.fallback is None

    @one_at_a_time()
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        arguments = Arguments(self.model, args, kwargs)
        if arguments.is_loader:
            raise SWAGError("FastPredictive takes the model's arguments. Call it once a batch.")
        call = arguments.first()
        with fitted_params_of(self.guide, call):
            given = self.posterior_samples if self.guide is None else self.guide
            source = LatentSource(given, call, self.max_bytes)
            model = served(self.model, self.guide)
            mapper = DrawMapper(partial(self._run, model, call), source.example, self.max_bytes)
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

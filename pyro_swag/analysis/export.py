"""Any guide as ArviZ data."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from pyro.infer import MCMC
from torch import Tensor

from ..core.checks import check_count
from ..core.errors import SWAGError, TooLargeError, warn
from ..core.linalg import working_dtype
from ..core.memory import format_bytes
from ..guides.fast_predictive import LatentSource, fitted_params_of
from ..models.calls import Arguments
from ..models.sites import Message, Model, is_data, is_derived, is_factor
from . import arviz_versions
from .site_draws import SiteDraws, latents_of, log_likelihood, model_of, replicate

_CHUNK_BYTES = 128 << 20
_INDEPENDENT = (
    "independent draws from a fitted guide, not a Markov chain: "
    "R-hat and ESS say nothing about convergence or about the fit"
)


def to_arviz(
    guide: Any,
    *args: Any,
    num_samples: int = 1000,
    model: Model | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    prior: bool = False,
    predictions: Any = None,
    sites: str | Sequence[str] | None = None,
    max_bytes: int = 2 << 30,
    **kwargs: Any,
) -> Any:
    """Draws from any guide, in the installed ArviZ's own container.

    The groups are posterior (latent and deterministic sites), posterior_predictive,
    log_likelihood (pointwise, over all rows) and observed_data. The draws form one chain, and
    the ``sampling`` attribute marks them as independent.

    Args:
        guide: Any guide; or an `MCMC` run, whose own draws and chains are used.
        args: The model's arguments with the observations, or one loader of them. So are other
            keywords.
        model: Needed only if the guide is a plain function.
        coords: Labels by dimension.
        dims: Dimension names by site. By default, dimensions are named after their plates.
        prior: Also add the prior and prior_predictive groups.
        predictions: New arguments for the model, as a tuple or a dict of keywords, whose
            predictive draws go in the predictions group.
        sites: Names or glob patterns of the latent and deterministic sites to keep.
        max_bytes: A larger export is refused before it starts.
    """
    model, count = model_of(guide, model), check_count("num_samples", num_samples)
    arguments, latents = Arguments(model, args, kwargs), latents_of(guide)
    call = arguments.first()
    if isinstance(latents, Mapping):
        count = len(next(iter(latents.values())))
    with fitted_params_of(guide, call):
        source = LatentSource(latents, call)
        draws = SiteDraws(model, arguments, source.example)
        export = _Export(draws, sites)
        new = None
        if predictions is not None:
            given = predictions if isinstance(predictions, tuple) else (predictions,)
            new_arguments = ((), predictions) if isinstance(predictions, Mapping) else (given, {})
            new = SiteDraws(model, Arguments(model, *new_arguments), source.example)
        export.check_size(count * (2 if prior else 1), max_bytes)
        export.add(draws, export.read_observed, None, 1)
        step = max(1, _CHUNK_BYTES // sum(value.nbytes for value in source.example.values()))
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            values = source(rows)
            export.add(draws, export.read_posterior, values, count, rows)
            if new is not None:
                export.add(new, export.read_predictions, values, count, rows)
        if prior:
            export.add(
                SiteDraws(model, arguments, {}), export.read_prior, {}, count, slice(0, count)
            )
    is_chain = isinstance(guide, MCMC)
    attrs = {"sampling": "MCMC" if is_chain else _INDEPENDENT, "independent_draws": not is_chain}
    attrs["method"] = getattr(guide, "label", type(guide).__name__)
    groups, named = export.arrays(guide.num_chains if is_chain else 1, dims or {})
    return arviz_versions.from_groups(
        groups, coords=coords, dims=dims, attrs=attrs, group_dims=named
    )


class _Export:
    """Decides which site goes in which group, and holds the results."""

    def __init__(self, draws: SiteDraws, patterns: str | Sequence[str] | None) -> None:
        self.draws = draws
        sites = draws.sites
        self.observed = [name for name, site in sites.items() if is_data(site)]
        unfitted = [
            n for n, site in sites.items() if not site["is_observed"] and n not in draws.example
        ]
        if not self.observed and not any(map(is_factor, sites.values())):
            warn("The model has no observed site, so only the posterior is exported. Pass y too.")
        elif unfitted:
            warn(
                f"The guide has no posterior for '{unfitted[0]}', so predictions draw it from its "
                "prior, and the log-likelihood and deterministic sites are left out. To get them, "
                "sum it out in the model, with MixtureSameFamily say."
            )
        self.is_complete = not (unfitted and self.observed)
        self.kept = [
            name
            for name, site in sites.items()
            if name in draws.example or (is_derived(site) and self.is_complete)
        ]
        if patterns is not None:
            self.kept = _matching(self.kept, [patterns] if isinstance(patterns, str) else patterns)
        self.results: dict[tuple[str, str], Tensor] = {}
        self.plates: dict[tuple[str, str], list[str | None]] = {}

    def read_observed(self, site: Message) -> dict[str, Tensor]:
        return {"observed_data": site["value"]} if is_data(site) else {}

    def read_posterior(self, site: Message) -> dict[str, Tensor]:
        if not is_data(site):
            return {"posterior": site["value"]} if site["name"] in self.kept else {}
        scores = {"log_likelihood": log_likelihood(site)} if self.is_complete else {}
        return {"posterior_predictive": replicate(site), **scores}

    def read_prior(self, site: Message) -> dict[str, Tensor]:
        if site["name"] in self.kept:
            return {"prior": site["value"]}
        return {"prior_predictive": replicate(site)} if is_data(site) else {}

    def read_predictions(self, site: Message) -> dict[str, Tensor]:
        if site["name"] in self.draws.example or is_factor(site):
            return {}
        if is_derived(site):
            return {"predictions": site["value"]} if site["name"] in self.kept else {}
        return {"predictions": replicate(site) if site["is_observed"] else site["value"]}

    def check_size(self, count: int, max_bytes: int) -> None:
        size = count * sum(t.nbytes for t in self.draws.fixed(self.read_posterior).values())
        if size > check_count("max_bytes", max_bytes):
            raise TooLargeError(
                f"The export would hold {format_bytes(size)}, over the limit of "
                f"{format_bytes(max_bytes)}. Keep fewer sites with sites=[...], lower "
                "num_samples, or raise max_bytes."
            )

    def add(
        self, draws: SiteDraws, read: Any, values: Any, count: int, rows: slice | None = None
    ) -> None:
        found = (
            draws.fixed(read)
            if rows is None
            else draws.collect(read, values, rows.stop - rows.start)
        )
        for key, tensor in found.items():
            self.plates[key] = draws.plate_names(key[1]) if key[1] in draws.sites else []
            tensor = tensor.to(
                "cpu", working_dtype(tensor.dtype) if tensor.is_floating_point() else None
            )
            if rows is None or len(tensor) == count:
                self.results[key] = tensor
            else:
                if key not in self.results:
                    self.results[key] = tensor.new_empty(count, *tensor.shape[1:])
                self.results[key][rows] = tensor

    def arrays(self, chains: int, dims: Mapping[str, Any]) -> tuple[dict, dict]:
        """NumPy arrays, and the names of their dimensions, by group and site."""
        groups: dict[str, dict[str, np.ndarray]] = {"posterior": {}}
        named: dict[str, dict[str, list[str | None]]] = {}
        for (group, name), tensor in self.results.items():
            leading = () if group == "observed_data" else (chains, len(tensor) // chains)
            shape = tensor.shape[bool(leading) :]
            if name not in dims or len(dims[name]) < len(shape):
                plates = [*self.plates[group, name], *[None] * len(shape)]
                # Dimensions of size one that no plate names are only there for broadcasting.
                axes = [axis for axis, size in enumerate(shape) if size > 1 or plates[axis]]
                shape = torch.Size(shape[axis] for axis in axes)
                if name not in dims:
                    named.setdefault(group, {})[name] = [plates[axis] for axis in axes]
            groups.setdefault(group, {})[name] = tensor.reshape((*leading, *shape)).numpy()
        return groups, named


def _matching(names: list[str], patterns: Sequence[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise SWAGError(f"The pattern '{pattern}' matches none of the sites {names[:20]}.")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]

"""Any guide as ArviZ data."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from math import ceil, nan
from typing import Any

import numpy as np
import torch
from pyro.contrib.easyguide import EasyGuide
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from ..core.errors import SWAGError, TooLargeError, check_count, warn
from ..core.linalg import working_dtype
from ..core.memory import check_memory, format_bytes
from ..core.threads import one_at_a_time
from ..guides.fast_predictive import schema_of
from ..guides.flat_guide import FlatGuide
from ..models.calls import Arguments
from ..models.sites import Model, is_data, is_derived, is_factor
from ..networks.posterior import NetworkPosterior
from .arviz_versions import from_groups
from .methods import (
    chains_of,
    check_fitted,
    describe,
    drawing,
    has_chains,
    model_of,
    samples_of,
)
from .rows import Rows
from .site_draws import (
    DrawSource,
    Key,
    ModelAtDraw,
    Reader,
    SiteDraws,
    read_observations,
    replicate,
    rows_of,
)

_GUIDES = (AutoGuide, EasyGuide, NetworkPosterior)
_FROM_PRIOR = "independent draws from the prior"
_INDEPENDENT = (
    "independent draws from a fitted guide, not a Markov chain: "
    "R-hat and ESS say nothing about convergence or about the fit"
)


@one_at_a_time()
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
    prior_factors: Collection[str] = (),
    max_bytes: int = 2 << 30,
    **kwargs: Any,
) -> Any:
    """Draws from any guide, in the installed ArviZ's own container.

    The groups are posterior (latent, enumerated and deterministic sites), posterior_predictive,
    log_likelihood (pointwise, over all rows) and observed_data. Independent draws form one chain.
    The attributes ``source`` and ``check`` say what the draws come from and what is known of their
    error bars. Masked observations are NaN in observed_data, and are left out of log_likelihood.

    Args:
        guide: Any guide. An `MCMC` run or a guide with chains gives those chains, and the latter
            its sample_stats too. A model, or an `AutoSWAG` that is not fitted yet, gives only
            the prior, prior_predictive and observed_data groups.
        args: The model's arguments with the observations, or one loader of them. So are other
            keywords.
        num_samples: How many draws to take. Chains are thinned to about this many only if they
            would otherwise exceed `max_bytes`.
        model: Needed only if the guide is a plain function.
        coords: Labels by dimension.
        dims: Dimension names by site. By default, dimensions are named after their plates.
        prior: Also add the prior and prior_predictive groups.
        predictions: New arguments for the model, as a tuple or a dict of keywords, whose
            predictive draws go in the predictions group.
        sites: Names or glob patterns of the latent and deterministic sites to keep.
        prior_factors: The names of any `pyro.factor` sites that are part of the prior. Other
            factors count as rows of data.
        max_bytes: A larger export is refused before it starts.
    """
    is_model = model is None and callable(guide) and not isinstance(guide, _GUIDES)
    model = guide if is_model else model_of(guide, model)
    assert model is not None
    is_unfitted = isinstance(guide, FlatGuide) and not (guide.is_fitted or guide.result.unfinished)
    check_count("num_samples", num_samples)
    arguments = Arguments(model, args, kwargs, schema_of(guide))
    export = _Export(check_count("max_bytes", max_bytes))
    attrs: dict[str, Any] = {"sampling": _FROM_PRIOR, "independent_draws": True, "method": "prior"}
    if is_model or is_unfitted:
        if predictions is not None:
            raise SWAGError("predictions= needs a posterior. Fit the guide first.")
        draws = SiteDraws(model, arguments, {}, None)
        if is_model and not _observes(draws):
            raise SWAGError(
                f"This {type(guide).__name__} observes nothing. If it is a guide, pass model=. If "
                "it is a model, pass its observations too."
            )
        export.add_prior(draws, sites, num_samples)
    else:
        check_fitted(guide, "The guide")
        about = describe(guide)
        attrs |= {"sampling": _INDEPENDENT, "method": about.pop("estimator"), **about}
        if has_chains(guide):
            attrs |= {"sampling": "MCMC", "independent_draws": False}
        with drawing(guide, arguments.first(), 1) as (source, _):
            draws, new = SiteDraws(model, arguments, source.example, guide), None
            if predictions is not None:
                given = predictions if isinstance(predictions, tuple) else (predictions,)
                given_as = ((), predictions) if isinstance(predictions, Mapping) else (given, {})
                new = Arguments(model, *given_as, schema_of(guide))
            from_prior = SiteDraws(model, arguments, {}, guide) if prior else None
            posterior = _Posterior(Rows(draws, prior_factors, joins_factors=False), sites)
            export.add_posterior(posterior, guide, source, num_samples, new and (model, new))
            if from_prior is not None:
                export.add_prior(from_prior, sites, export.count)
    export.add_observations(draws)
    groups, named, labels = export.arrays(dims or {})
    return from_groups(
        groups, coords={**labels, **(coords or {})}, dims=dims, attrs=attrs, group_dims=named
    )


class _Posterior:
    """Decides what the posterior's groups can hold, and reads that from each draw."""

    def __init__(self, rows: Rows, patterns: str | Sequence[str] | None) -> None:
        self.rows, draws = rows, rows.draws
        for name in set(rows.enumerated) & set(draws.shared):
            raise SWAGError(
                f"The posterior of the enumerated latent '{name}' needs all the rows in one call. "
                "Pass them whole, and call the model without subsampling."
            )
        lacking = [name for name in draws.unfitted if name not in rows.enumerated]
        self.has_log_likelihood = rows.loo_obstacle is None
        if not _observes(draws):
            warn("The model has no observed site, so only the posterior is exported. Pass y too.")
        elif lacking:
            warn(
                f"{rows.loo_obstacle} Predictions draw it from its prior, and the log-likelihood "
                "and deterministic sites are left out."
            )
        elif not self.has_log_likelihood:
            warn(f"The log-likelihood is left out. {rows.loo_obstacle}")
        is_whole = not (lacking and rows.names)
        self.kept = _matching(
            [
                name
                for name, site in draws.sites.items()
                if (is_derived(site) and is_whole) or not (site["is_observed"] or name in lacking)
            ],
            patterns,
        )

    def read(self, run: ModelAtDraw) -> dict[Key, Tensor]:
        found = self.rows.read(run) if self.has_log_likelihood else {}
        if self.rows.enumerated:
            run = run.with_inferred(self.rows.enumerated, self.rows.first_dim)
        for name, site in run.sites.items():
            if is_data(site):
                found["posterior_predictive", name] = replicate(site)
            elif name in self.kept:
                found["posterior", name] = site["value"]
        # New rows share these latents with the old.
        return found | {
            ("carried", name): run.sites[name]["value"] for name in self.rows.across_rows
        }

    def read_predictions(self, run: ModelAtDraw) -> dict[Key, Tensor]:
        return {
            ("predictions", name): replicate(site) if is_data(site) else site["value"]
            for name, site in run.sites.items()
            if name not in run.values and not is_factor(site)
            if name in self.kept or not is_derived(site)
        }


class _Export:
    """Collects the groups' tensors within a limit, and gives them ArviZ's shapes and names."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.chains, self.count = max_bytes, 1, 0
        self.results: dict[Key, Tensor] = {}
        self.plates: dict[Key, dict[int, str]] = {}
        self.rows: Rows | None = None

    def add_posterior(
        self, posterior: _Posterior, guide: Any, latents: DrawSource, count: int, new: Any
    ) -> None:
        """`new` is the model and the arguments to predict at, or None."""
        self.rows, draws = posterior.rows, posterior.rows.draws
        samples = samples_of(guide)
        if has_chains(guide):
            chains, stats = chains_of(guide)
            self.chains, length = next(iter(chains.values())).shape[:2]
            total = self.chains * length
            fits = total * _bytes(draws.fixed(posterior.read)) <= self.max_bytes
            kept = slice(None, None, 1 if fits else ceil(total / count))
            samples = {name: chain[:, kept].flatten(0, 1) for name, chain in chains.items()}
            self.results |= {("sample_stats", n): s[:, kept].flatten() for n, s in stats.items()}
        if samples is not None:
            count = len(next(iter(samples.values())))
        elif new is not None:
            # Predictions must come from the same draws, so those are kept.
            self._check_size(count * _bytes(draws.example))
            samples = latents(slice(0, count))
        self.count = count
        self._add(draws, posterior.read, latents if samples is None else rows_of(samples), count)
        carried = {name: self.results.pop(("carried", name)) for name in self.rows.across_rows}
        if new is not None:
            values = {**(samples or {}), **{n: v.to(draws.device) for n, v in carried.items()}}
            at_new = SiteDraws(*new, {name: value[0] for name, value in values.items()}, guide)
            self._add(at_new, posterior.read_predictions, rows_of(values), count)

    def add_prior(self, draws: SiteDraws, patterns: str | Sequence[str] | None, count: int) -> None:
        names = [n for n, s in draws.sites.items() if is_derived(s) or not s["is_observed"]]
        kept = _matching(names, patterns)

        def read(run: ModelAtDraw) -> dict[Key, Tensor]:
            data = {n: replicate(site) for n, site in run.sites.items() if is_data(site)}
            found = {("prior_predictive", name): value for name, value in data.items()}
            return found | {("prior", n): s["value"] for n, s in run.sites.items() if n in kept}

        self._add(draws, read, lambda _: {}, count)

    def add_observations(self, draws: SiteDraws) -> None:
        found = {key: _on_cpu(tensor) for key, tensor in draws.fixed(read_observations).items()}
        for name in [name for label, name in found if label == "value"]:
            value, entries = found["value", name], found["entries", name]
            if not entries.all():
                value = (value if value.is_floating_point() else value.double()).where(entries, nan)
            self.results["observed_data", name] = value
            self.plates["observed_data", name] = draws.plate_names(("value", name))

    def arrays(self, dims: Mapping[str, Any]) -> tuple[dict, dict, dict]:
        """NumPy arrays and their dimensions' names, by group and site; and some coordinates."""
        groups: dict[str, dict[str, np.ndarray]] = defaultdict(dict, posterior={})
        named: dict[str, dict[str, list[str | None]]] = defaultdict(dict)
        labels: dict[str, Any] = {}
        for (group, name), tensor in self.results.items():
            leading = () if group == "observed_data" else (self.chains, len(tensor) // self.chains)
            shape, plates = tensor.shape[bool(leading) :], self.plates.get((group, name), {})
            counted = None
            if group == "log_likelihood" and self.rows is not None:
                counted, name = self.rows.counted[name].cpu(), "+".join(self.rows.terms[name].sites)
            if counted is not None and not counted.all():
                # ArviZ has no masks, and would count each zero as an observation.
                places = counted.reshape(-1).nonzero()[:, 0]
                if not len(places):
                    continue
                tensor, shape = tensor.reshape(len(tensor), -1)[:, places], places.shape
                named[group][name], labels[f"{name}_entry"] = [f"{name}_entry"], places.numpy()
            elif name not in dims or len(dims[name]) < len(shape):
                # Dimensions of size one that no plate names are only there for broadcasting.
                axes = [axis for axis, size in enumerate(shape) if size > 1 or axis in plates]
                shape = torch.Size(shape[axis] for axis in axes)
                if name not in dims:
                    named[group][name] = [plates.get(axis) for axis in axes]
            groups[group][name] = tensor.reshape((*leading, *shape)).numpy()
        for stem, names in _numbered(groups["log_likelihood"]).items():
            rows = [groups["log_likelihood"].pop(name) for name in names]
            groups["log_likelihood"][stem] = np.stack(rows, -1)
            named["log_likelihood"][stem], labels[f"{stem}_site"] = [f"{stem}_site"], names
        return groups, named, labels

    def _add(self, draws: SiteDraws, read: Reader, latents: DrawSource, count: int) -> None:
        self._check_size(_bytes(self.results) + count * _bytes(draws.fixed(read)))
        for rows, found in draws.stream(read, latents, count):
            for key, tensor in found.items():
                tensor = _on_cpu(tensor)
                if not rows.start:
                    self.results[key] = tensor.new_empty(count, *tensor.shape[1:])
                    self.plates[key] = draws.plate_names(key)
                self.results[key][rows] = tensor

    def _check_size(self, size: int) -> None:
        cure = "Keep fewer sites with sites=[...], pass fewer rows, or lower num_samples"
        if size > self.max_bytes:
            raise TooLargeError(
                f"The export would hold {format_bytes(size)}, over the limit of "
                f"{format_bytes(self.max_bytes)}. {cure}; or raise max_bytes."
            )
        check_memory(size, "cpu", "The export", f"{cure}.")


def _observes(draws: SiteDraws) -> bool:
    return any(is_data(site) or is_factor(site) for site in draws.sites.values())


def _numbered(variables: Mapping[str, np.ndarray]) -> dict[str, list[str]]:
    """Sites of one row each whose names differ only by a number. ArviZ needs them in one array."""
    stems = defaultdict(list)
    for name, values in variables.items():
        if values.ndim == 2:
            stems[re.sub(r"[\W_]*\d+\]?", "", name) or "rows"].append(name)
    return {s: names for s, names in stems.items() if len(names) > 1 and s not in variables}


def _bytes(tensors: Mapping[Any, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _on_cpu(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.to(working_dtype(tensor.dtype)) if tensor.is_floating_point() else tensor


def _matching(names: list[str], patterns: str | Sequence[str] | None) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")

    if patterns is None:
        return names
    patterns = [patterns] if isinstance(patterns, str) else patterns
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise SWAGError(f"The pattern '{pattern}' matches none of the sites {names[:20]}.")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]

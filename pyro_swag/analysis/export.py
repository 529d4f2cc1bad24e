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
from ..guides.fast_predictive import fitted_params_of, schema_of
from ..guides.flat_guide import FlatGuide
from ..models.calls import Arguments
from ..models.sites import Message, Model, is_data, is_derived
from ..networks.posterior import NetworkPosterior
from . import methods
from .arviz_versions import from_groups
from .pointwise import Pointwise, evidence
from .site_draws import DrawSource, Key, ModelAtDraw, Reader, SiteDraws, replicate, source_of

_GUIDES = (AutoGuide, EasyGuide, NetworkPosterior)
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
    is_unfitted = isinstance(guide, FlatGuide) and not (guide.is_fitted or guide.result.unfinished)
    own, schema = guide if is_model else methods.model_of(guide, model), schema_of(guide)
    export = _Export(check_count("num_samples", num_samples), sites, max_bytes)
    arguments = Arguments(own, args, kwargs, schema)
    if is_model or is_unfitted:
        if predictions is not None:
            raise SWAGError("predictions= needs a posterior. Fit the guide first.")
        draws = SiteDraws(own, arguments, {}, None)
        attrs = {"sampling": "independent draws from the prior", "method": "prior"}
        if is_model and not evidence(draws.sites, ()):
            raise SWAGError(
                f"This {type(guide).__name__} observes nothing. If it is a guide, pass model=. If "
                "it is a model, pass its observations too."
            )
        export.add_prior(draws)
    else:
        methods.check_fitted(guide, "The guide")
        sampling = "MCMC" if methods.has_chains(guide) else _INDEPENDENT
        attrs = {"sampling": sampling, **methods.describe(guide)}
        attrs["method"] = attrs.pop("estimator")
        given = None if predictions is None else methods.as_given(predictions)
        new = given and Arguments(own, *given, schema)
        with fitted_params_of(guide, arguments.first()):
            latents, _ = methods.draws_of(guide, arguments.first(), 1)
            draws = SiteDraws(own, arguments, latents.example, guide)
            rows = Pointwise(draws, prior_factors, joins_factors=False)
            export.add_posterior(rows, guide, latents, new and (own, new))
            if prior:
                export.add_prior(SiteDraws(own, arguments, {}, guide))
    export.add_observations(draws)
    flag = {"independent_draws": int(not methods.has_chains(guide))}  # netCDF has no booleans.
    return export.container(dims or {}, coords or {}, attrs | flag)


def _warn_of_gaps(rows: Pointwise) -> None:
    if not evidence(rows.draws.sites, ()):
        warn("The model has no observed site, so only the posterior is exported. Pass y too.")
    elif rows.lacking:
        warn(
            f"{rows.loo_obstacle} Predictions draw it from its prior, and the log-likelihood and "
            "deterministic sites are left out."
        )
    elif rows.loo_obstacle is not None:
        warn(f"The log-likelihood is left out. {rows.loo_obstacle}")


class _Export:
    """Collects the groups' tensors within a limit, and gives them ArviZ's shapes and names."""

    def __init__(self, count: int, patterns: str | Sequence[str] | None, max_bytes: int) -> None:
        self.chains, self.count, self.max_bytes = 1, count, check_count("max_bytes", max_bytes)
        self.patterns = [patterns] if isinstance(patterns, str) else patterns
        self.results: dict[Key, Tensor] = {}
        self.plates: dict[Key, dict[int, str]] = {}
        self.rows: Pointwise | None = None

    def add_posterior(self, rows: Pointwise, guide: Any, latents: DrawSource, new: Any) -> None:
        """`new` is the model and the arguments to predict at, or None."""
        _warn_of_gaps(rows)
        self.rows, draws, has_likelihood = rows, rows.draws, rows.loo_obstacle is None
        names = _unobserved(draws.sites, with_derived=not (rows.lacking and rows.names))
        kept = self._matching([name for name in names if name not in rows.lacking])

        def read(run: ModelAtDraw) -> dict[Key, Tensor]:
            found = rows.read(run) if has_likelihood else {}
            run = run.with_inferred(rows.enumerated, rows.first_dim) if rows.enumerated else run
            # New rows share these latents with the old.
            found |= {("carried", name): run.sites[name]["value"] for name in rows.across_rows}
            return found | _simulated(run, kept, "posterior")

        def predict(run: ModelAtDraw) -> dict[Key, Tensor]:
            names = {*kept, *_unobserved(run.sites, with_derived=False)} - run.values.keys()
            return _simulated(run, names, "predictions")

        has_chains = methods.has_chains(guide)
        samples = self._chains(guide, draws, read) if has_chains else methods.samples_of(guide)
        if samples is not None:
            self.count = len(next(iter(samples.values())))
        elif new is not None:
            # Predictions must come from the same draws, so those are kept.
            self._check_size(self.count * _bytes(draws.example))
            samples = latents(slice(0, self.count))
        self._add(draws, read, latents if samples is None else source_of(samples))
        carried = {name: self.results.pop(("carried", name)) for name in rows.across_rows}
        if new is not None:
            values = {**(samples or {}), **{n: v.to(draws.device) for n, v in carried.items()}}
            at_new = SiteDraws(new[0], new[1], {n: v[0] for n, v in values.items()}, guide)
            self._add(at_new, predict, source_of(values))

    def _chains(self, guide: Any, draws: SiteDraws, read: Reader) -> dict[str, Tensor]:
        """The chains' draws end to end, thinned if they must be. Their statistics are added."""
        chains, stats = methods.chains_of(guide)
        self.chains, length = next(iter(chains.values())).shape[:2]
        fits = self.chains * length * _bytes(draws.fixed(read)) <= self.max_bytes
        step = 1 if fits else ceil(self.chains * length / self.count)
        self.results |= {("sample_stats", n): s[:, ::step].flatten() for n, s in stats.items()}
        return {name: chain[:, ::step].flatten(0, 1) for name, chain in chains.items()}

    def add_prior(self, draws: SiteDraws) -> None:
        kept = self._matching(_unobserved(draws.sites))
        self._add(draws, lambda run: _simulated(run, kept, "prior"), source_of({}))

    def add_observations(self, draws: SiteDraws) -> None:
        for name, (value, entries) in draws.observations().items():
            value = _on_cpu(value)
            if not entries.all():
                value = (value if value.is_floating_point() else value.double()).where(entries, nan)
            self.results["observed_data", name] = value
            self.plates["observed_data", name] = draws.plate_names(("value", name))

    def container(self, dims: Mapping[str, Any], coords: Mapping[str, Any], attrs: dict) -> Any:
        groups: dict[str, dict[str, np.ndarray]] = defaultdict(dict, posterior={})
        named: dict[str, dict[str, Any]] = defaultdict(lambda: dict(dims))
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
        return from_groups(groups, named, {**labels, **coords}, attrs)

    def _add(self, draws: SiteDraws, read: Reader, latents: DrawSource) -> None:
        self._check_size(_bytes(self.results) + self.count * _bytes(draws.fixed(read)))
        for rows, found in draws.stream(read, latents, self.count):
            for key, tensor in found.items():
                tensor = _on_cpu(tensor)
                if not rows.start:
                    self.results[key] = tensor.new_empty(self.count, *tensor.shape[1:])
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

    def _matching(self, names: list[str]) -> set[str]:
        kept = set(names if self.patterns is None else ())
        for pattern in self.patterns or ():
            inside = {name for name in names if f"{name}.".startswith(f"{pattern}.")}
            if not (found := inside | {name for name in names if fnmatchcase(name, pattern)}):
                raise SWAGError(f"The pattern '{pattern}' matches none of the sites {names[:20]}.")
            kept |= found
        return kept


def _unobserved(sites: Mapping[str, Message], with_derived: bool = True) -> list[str]:
    return [n for n, s in sites.items() if not s["is_observed"] or with_derived and is_derived(s)]


def _simulated(run: ModelAtDraw, kept: set[str], group: str) -> dict[Key, Tensor]:
    """The values of the kept sites, and a new draw of each observed one."""
    values = {(group, name): site["value"] for name, site in run.sites.items() if name in kept}
    predictive = group if group == "predictions" else f"{group}_predictive"
    new = {(predictive, name): replicate(s) for name, s in run.sites.items() if is_data(s)}
    return values | {key: draw for key, draw in new.items() if draw is not None}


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

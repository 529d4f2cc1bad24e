"""Any guide as ArviZ data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from math import nan
from typing import Any

import numpy as np
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from ..core.errors import SWAGError, TooLargeError, check_count, warn
from ..core.linalg import working_dtype
from ..core.memory import format_bytes
from ..core.threads import one_at_a_time
from ..guides.fast_predictive import LatentSource, fitted_params_of
from ..models.arrays import try_model
from ..models.calls import Arguments
from ..models.observations import log_likelihood
from ..models.sites import Message, Model, is_data, is_derived, is_factor
from ..models.vectorize import Values
from ..networks.posterior import NetworkPosterior
from . import arviz_versions
from .site_draws import (
    Key,
    Reader,
    SiteDraws,
    chunks,
    has_chains,
    latents_of,
    model_of,
    read_observations,
    replicate,
)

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
    max_bytes: int = 2 << 30,
    **kwargs: Any,
) -> Any:
    """Draws from any guide, in the installed ArviZ's own container.

    The groups are posterior (latent and deterministic sites), posterior_predictive,
    log_likelihood (pointwise, over all rows) and observed_data. A Gaussian guide's draws form
    one chain, and the ``sampling`` attribute marks them as independent. Masked observations are
    NaN in observed_data, and are left out of log_likelihood.

    Args:
        guide: Any guide. An `MCMC` run or a corrected guide gives its own chains, and the latter
            its sample_stats too. A model, or an `AutoSWAG` that is not fitted yet, gives only
            the prior, prior_predictive and observed_data groups.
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
    model, guide = _model_and_guide(guide, model, args, kwargs)
    count, chains = check_count("num_samples", num_samples), 1
    check_count("max_bytes", max_bytes)
    arguments = Arguments(model, args, kwargs)
    attrs: dict[str, Any] = {"sampling": _FROM_PRIOR, "independent_draws": True, "method": "prior"}
    if guide is None:
        if predictions is not None:
            raise SWAGError("predictions= needs a posterior. Fit the guide first.")
        export = _Export(SiteDraws(model, arguments, {}, None), sites, has_posterior=False)
        export.add_draws(export.draws, export.read_prior, count, max_bytes)
    else:
        call, latents = arguments.first(), latents_of(guide)
        attrs.update(sampling=_INDEPENDENT, method=getattr(guide, "label", type(guide).__name__))
        if has_chains(guide):
            attrs.update(sampling="MCMC", independent_draws=False)
            chains = len(next(iter(guide.get_samples(group_by_chain=True).values())))
        if isinstance(latents, Mapping):
            count = len(next(iter(latents.values())))
        with fitted_params_of(guide, call):
            source = LatentSource(latents, call)
            export = _Export(SiteDraws(model, arguments, source.example, guide), sites)
            new = None
            if predictions is not None:
                given = predictions if isinstance(predictions, tuple) else (predictions,)
                given_as = ((), predictions) if isinstance(predictions, Mapping) else (given, {})
                new = SiteDraws(model, Arguments(model, *given_as), source.example, guide)
            one = export.checked_draw(export.read_posterior, count * (1 + prior), max_bytes)
            for rows in chunks(count, [*one, *source.example.values()]):
                values = source(rows)
                export.add(export.draws, export.read_posterior, values, count, rows)
                if new is not None:
                    export.add(new, export.read_predictions, values, count, rows)
            if prior:
                from_prior = SiteDraws(model, arguments, {}, guide)
                export.add_draws(from_prior, export.read_prior, count, max_bytes)
    groups, named, entries = export.arrays(chains, dims or {})
    statistics = getattr(guide, "sample_stats", {})
    groups["sample_stats"] = {name: _on_cpu(stat).numpy() for name, stat in statistics.items()}
    return arviz_versions.from_groups(
        groups, coords={**entries, **(coords or {})}, dims=dims, attrs=attrs, group_dims=named
    )


def _model_and_guide(
    given: Any, model: Model | None, args: tuple, kwargs: Mapping[str, Any]
) -> tuple[Model, Any]:
    """The model, and the guide unless there is no posterior yet."""
    if model is None and callable(given) and not isinstance(given, AutoGuide | NetworkPosterior):
        call = Arguments(given, args, kwargs).first()
        found = try_model(given, call.args, call.kwargs)
        sites = [] if isinstance(found, Exception) else found
        # A guide observes nothing.
        if any(is_data(site) or is_factor(site) for site in sites):
            return given, None
    return model_of(given, model), given if getattr(given, "is_fitted", True) else None


class _Export:
    """Decides which site goes in which group, and holds the results."""

    def __init__(
        self, draws: SiteDraws, patterns: str | Sequence[str] | None, has_posterior: bool = True
    ) -> None:
        self.draws = draws
        sites = draws.sites
        observed = [name for name, site in sites.items() if is_data(site)]
        latents = [name for name, site in sites.items() if not site["is_observed"]]
        unfitted = [name for name in latents if has_posterior and name not in draws.example]
        if has_posterior and not observed and not any(map(is_factor, sites.values())):
            warn("The model has no observed site, so only the posterior is exported. Pass y too.")
        elif unfitted:
            warn(
                f"The guide has no posterior for '{unfitted[0]}', so predictions draw it from its "
                "prior, and the log-likelihood and deterministic sites are left out. To get them, "
                "sum it out in the model, with MixtureSameFamily say."
            )
        self.is_complete = not (unfitted and observed)
        self.kept = [
            name
            for name, site in sites.items()
            if (name in latents and name not in unfitted) or (is_derived(site) and self.is_complete)
        ]
        if patterns is not None:
            self.kept = _matching(self.kept, [patterns] if isinstance(patterns, str) else patterns)
        self.results: dict[Key, Tensor] = {}
        self.plates: dict[Key, dict[int, str]] = {}
        #: By site, which of its log probabilities count.
        self.counted: dict[str, Tensor] = {}
        self._add_observations()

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

    def checked_draw(self, read: Reader, count: int, max_bytes: int) -> list[Tensor]:
        """The tensors of one draw, if `count` of them are within the limit."""
        one = list(self.draws.fixed(read).values())
        if (size := count * sum(tensor.nbytes for tensor in one)) > max_bytes:
            raise TooLargeError(
                f"The export would hold {format_bytes(size)}, over the limit of "
                f"{format_bytes(max_bytes)}. Keep fewer sites with sites=[...], lower "
                "num_samples, or raise max_bytes."
            )
        return one

    def add_draws(self, draws: SiteDraws, read: Reader, count: int, max_bytes: int) -> None:
        """Add `count` draws from the prior."""
        latents = [site["value"] for site in draws.sites.values() if not site["is_observed"]]
        for rows in chunks(count, [*self.checked_draw(read, count, max_bytes), *latents]):
            self.add(draws, read, {}, count, rows)

    def add(self, draws: SiteDraws, read: Reader, values: Values, count: int, rows: slice) -> None:
        for key, tensor in draws.collect(read, values, rows.stop - rows.start).items():
            self.plates[key], tensor = draws.plate_names(key), _on_cpu(tensor)
            if len(tensor) == count:
                self.results[key] = tensor
            else:
                if key not in self.results:
                    self.results[key] = tensor.new_empty(count, *tensor.shape[1:])
                self.results[key][rows] = tensor

    def arrays(self, chains: int, dims: Mapping[str, Any]) -> tuple[dict, dict, dict]:
        """NumPy arrays and their dimensions' names, by group and site; and some coordinates."""
        groups: dict[str, dict[str, np.ndarray]] = defaultdict(dict, posterior={})
        named: dict[str, dict[str, list[str | None]]] = defaultdict(dict)
        entries = {}
        for (group, name), tensor in self.results.items():
            leading = () if group == "observed_data" else (chains, len(tensor) // chains)
            shape, plates = tensor.shape[bool(leading) :], self.plates[group, name]
            if group == "log_likelihood" and not self.counted[name].all():
                # ArviZ has no masks, and would count each zero as an observation.
                places = self.counted[name].reshape(-1).nonzero()[:, 0]
                if not len(places):
                    continue
                tensor, shape = tensor.reshape(len(tensor), -1)[:, places], places.shape
                named[group][name], entries[f"{name}_entry"] = [f"{name}_entry"], places.numpy()
            elif name not in dims or len(dims[name]) < len(shape):
                # Dimensions of size one that no plate names are only there for broadcasting.
                axes = [axis for axis, size in enumerate(shape) if size > 1 or axis in plates]
                shape = torch.Size(shape[axis] for axis in axes)
                if name not in dims:
                    named[group][name] = [plates.get(axis) for axis in axes]
            groups[group][name] = tensor.reshape((*leading, *shape)).numpy()
        return groups, named, entries

    def _add_observations(self) -> None:
        found = {key: _on_cpu(t) for key, t in self.draws.fixed(read_observations).items()}
        for name in [name for label, name in found if label == "value"]:
            value, entries = found["value", name], found["entries", name]
            self.counted[name] = found["counted", name]
            if not entries.all():
                value = (value if value.is_floating_point() else value.double()).where(entries, nan)
            self.results["observed_data", name] = value
            self.plates["observed_data", name] = self.draws.plate_names(("value", name))


def _on_cpu(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.to(working_dtype(tensor.dtype)) if tensor.is_floating_point() else tensor


def _matching(names: list[str], patterns: Sequence[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise SWAGError(f"The pattern '{pattern}' matches none of the sites {names[:20]}.")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]

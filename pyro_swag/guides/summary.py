"""What a user reads of a posterior: each site's draws, its quantiles, and ArviZ's table."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from pyro import poutine
from pyro.ops.provenance import get_provenance, track_provenance
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..core.errors import SWAGError, import_arviz
from ..core.gaussian import LowRankGaussian
from ..core.linalg import working_dtype
from ..core.memory import check_memory
from ..core.mixture import Empirical
from ..core.validation import unvalidated
from ..fitting.result import ChainDraws
from ..models.calls import Call
from ..models.contexts import forked_rng, seeded
from ..models.log_joint import Bind
from ..models.sites import Latents, Message, Model, is_derived, is_elementwise, sample_sites
from ..models.vectorize import DrawMapper, Values

if TYPE_CHECKING:
    from pandas import DataFrame

#: Statistics come from this many draws, made in chunks of at most so many numbers.
_DRAWS, _CHUNK = 4000, 1 << 24
_MOST_ROWS = 20_000
#: A deterministic site with more values than this and than the latents is given only by name.
_LARGEST_UNNAMED = 1000
#: Among a site's sources, the model's tensor arguments.
_DATA = "the arguments"


class Sites:
    """Turns flat draws into the values of latent and deterministic sites.

    Args:
        call: Arguments for the model. Without them, only the latents can be read.
        is_whole: Whether those hold all the rows that the user means, and not just some batch.
        names: The sites to read. By default, the latents and the deterministic sites that depend
            on nothing else. Those keep their values on any rows, so `Predictive` can be given them.
    """

    def __init__(
        self,
        latents: Latents,
        model: Model | None,
        call: Call | None,
        is_whole: bool,
        names: str | Sequence[str] | None,
    ) -> None:
        self.latents, self._model, self._call = latents, model, call
        self.names = [names] if isinstance(names, str) else list(names or latents.sites)
        self.example = {name: site.value for name, site in latents.sites.items()}
        others = [name for name in self.names if name not in latents.sites]
        sources = self._find_derived() if (others or names is None) and model and call else {}
        if names is None:
            largest = max(_LARGEST_UNNAMED, latents.layout.size)
            self.names += [n for n in sources if not sources[n] and self.size([n]) <= largest]
        for name in others:
            self._check(name, sources, is_whole)

    def size(self, names: Sequence[str]) -> int:
        return sum(self.example[name].numel() for name in names)

    def drawn(self, draw: Callable[[int], Tensor], count: int) -> dict[str, Tensor]:
        """The sites at `count` flat draws, of which `draw` makes a given number at a time."""
        like = self.latents.initial()
        size = count * sum(self.example[name].nbytes for name in self.names)
        what = f"Holding num_samples={count:,} draws"
        check_memory(size, like.device, what, "Ask for fewer draws or sites.")
        derived = [name for name in self.names if name not in self.latents.sites]
        first = self.latents.constrain(like)
        mapper = DrawMapper(lambda at: self._run(at, derived), first) if derived else None
        drawn = {n: self.example[n].new_empty(count, *self.example[n].shape) for n in self.names}
        step = max(1, _CHUNK // len(like))
        for start in range(0, count, step):
            values = self.latents.constrain(draw(rows := min(step, count - start)))
            if mapper is not None:
                values |= mapper(rows, lambda part, at=values: {n: at[n][part] for n in first})  # type: ignore[misc]
            for name, out in drawn.items():
                out[start : start + rows] = values[name]
        return drawn

    def at(self, points: Tensor) -> dict[str, Tensor]:
        """The sites at each row of `points`."""
        chunks = iter(points.split(max(1, _CHUNK // points.shape[1])))
        return self.drawn(lambda _: next(chunks), len(points))

    def _run(self, values: Values, names: Sequence[str]) -> Values:
        nodes = self._trace(self._model, values, self._call).nodes
        return {name: torch.as_tensor(nodes[name]["value"]) for name in names}

    @staticmethod
    def _trace(model: Any, values: Values, call: Any) -> Any:
        bound = poutine.mask(Bind(values, call, strict=False)(model), mask=False)
        return poutine.trace(bound).get_trace(*call.args, **call.kwargs)

    def _find_derived(self) -> dict[str, frozenset[str]]:
        """For each deterministic site, what it depends on besides the latents."""
        model, call, values = self._model, self._call, dict(self.example)
        assert model is not None and call is not None
        with poutine.block(), unvalidated(), forked_rng(self.latents.initial().device):
            for site in filter(is_derived, sample_sites(self._trace(model, values, call))):
                self.example[site["name"]] = torch.as_tensor(site["value"])
            if not (names := [name for name in self.example if name not in values]):
                return {}
            marked = call.with_tensors(_marked(tensor, _DATA) for tensor in call.tensors())
            nodes = self._trace(_MarkRandom(values)(model), values, marked).nodes
        return {name: get_provenance(nodes[name]["value"]) for name in names}

    def _check(self, name: str, sources: Mapping[str, frozenset[str]], is_whole: bool) -> None:
        cure = "Pass the model's arguments too, as in summary(sites, x, y) or sample(1000, x, y)."
        if name not in sources:
            known = f"The guide has no site '{name}'. Its sites are {list(self.example)}."
            raise SWAGError(known if self._call else f"{known} Is it deterministic? {cure}")
        for random in sources[name] - {_DATA}:
            raise SWAGError(
                f"'{name}' depends on '{random}', which is random and is not one of this guide's "
                "latents. Use Predictive, or to_arviz() for an enumerated latent."
            )
        if sources[name] and not is_whole:
            raise SWAGError(f"'{name}' depends on the rows, and the guide saw only batches. {cure}")


class _MarkRandom(Messenger):
    """Marks the values that neither the latents nor the arguments fix, subsamples included."""

    def __init__(self, known: Values) -> None:
        super().__init__()
        self.known = known

    def _pyro_post_sample(self, msg: Message) -> None:
        is_all_rows = site_is_subsample(msg) and len(msg["value"]) == msg["fn"].size
        if not (msg["is_observed"] or msg["name"] in self.known or is_all_rows):
            msg["value"] = _marked(msg["value"], msg["name"])


def _marked(value: Tensor, source: str) -> Tensor:
    return track_provenance(value, frozenset({source}))


def summarise(
    sites: Sites, posterior: Any, chains: ChainDraws | None, report: Any, prob: float | None
) -> "DataFrame":
    """ArviZ's statistics of repeatable draws, with what is known of each site's error bars."""
    import pandas

    if (rows := sites.size(sites.names)) > _MOST_ROWS:
        raise SWAGError(f"The table would have {rows:,} rows. Name fewer sites, with sites=[...].")
    with seeded(0, posterior.mean.device):
        if isinstance(posterior, Empirical):
            draws = sites.at(posterior.points)
        else:
            draws = sites.drawn(lambda count: posterior.sample((count,)), _DRAWS)
    is_old = import_arviz().__version__.startswith("0.")
    interval = {"hdi_prob" if is_old else "ci_prob": prob}
    modes = [(len(mode), sites.at(mode.flatten(0, 1))) for mode in chains.by_mode] if chains else []
    tables = []
    for name, values in draws.items():
        table = _arviz_table(name, values[None], kind="stats", **interval)
        if chains is not None:
            # Chains agree only within a mode, and the modes' errors add as variances do.
            own = [drawn[name].unflatten(0, (count, -1)) for count, drawn in modes]
            found = [_arviz_table(name, mode, kind="diagnostics") for mode in own]
            shares = [weight / sum(chains.weights) for weight in chains.weights]
            for key in ("ess_bulk", "ess_tail"):
                table[key] = 1 / sum(w**2 / t[key] for w, t in zip(shares, found, strict=True))
            table["r_hat"] = pandas.concat([t["r_hat"] for t in found], axis=1).max(axis=1)
        tables.append(table.assign(suspect=_doubt(report, name)))
    return pandas.concat(tables)


def _doubt(report: Any, site: str) -> bool | str:
    if report is None:
        return "unchecked"
    is_short_loop = getattr(report, "recipe", None) == "svi" and not report.converged
    if is_short_loop or report.verdict == "not converged":
        return "not converged"
    return report.suspect(site)


def _arviz_table(name: str, values: Tensor, **options: Any) -> "DataFrame":
    import pandas
    import xarray

    dims = ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.dim() - 2))]
    array = values.to("cpu", working_dtype(values.dtype)).numpy()
    coords = {dim: range(size) for dim, size in zip(dims, array.shape, strict=True)}
    dataset = xarray.Dataset({name: (dims, array)}, coords)
    return pandas.DataFrame(import_arviz().summary(dataset, round_to="none", **options))


def site_quantiles(posterior: Any, latents: Latents, quantiles: Any) -> dict[str, Tensor]:
    """Exact where a Gaussian passes through an elementwise transform, and else from draws."""
    mean = posterior.mean
    levels = torch.as_tensor(quantiles).to(mean).reshape(-1)
    if not ((levels > 0) & (levels < 1)).all():
        raise SWAGError(f"quantiles must lie strictly between 0 and 1, not {quantiles}.")
    result = {}
    if isinstance(posterior, LowRankGaussian):
        spread = torch.special.ndtri(levels)[:, None] * posterior.stddev
        above, below = latents.constrain(mean + spread), latents.constrain(mean - spread)
        for name, site in latents.sites.items():
            if is_elementwise(site.support):
                # An upper bound's transform is decreasing, which swaps the two sides.
                is_upper = (levels > 0.5).reshape(-1, *[1] * site.value.dim())
                pair = above[name], below[name]
                result[name] = torch.where(is_upper, torch.maximum(*pair), torch.minimum(*pair))
    if len(result) < len(latents.sites):
        for name, values in latents.constrain(repeatable_draws(posterior)).items():
            if name not in result:
                ranks = (levels * (len(values) - 1)).round().long()
                result[name] = values.sort(0).values[ranks]
    return {name: result[name] for name in latents.sites}


def repeatable_draws(posterior: Any) -> Tensor:
    """All of a set of draws; otherwise the same ones at every call, from a stream of their own."""
    if isinstance(posterior, Empirical):
        return posterior.points
    count = max(100, min(_DRAWS, 4 * _CHUNK // posterior.event_shape[0]))
    with seeded(0, posterior.mean.device):
        return posterior.sample((count,))

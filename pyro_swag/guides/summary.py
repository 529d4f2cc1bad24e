"""What a user reads of a posterior: each site's draws, its quantiles, and ArviZ's table."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pyro import poutine
from pyro.ops.provenance import get_provenance, track_provenance
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..core.errors import SWAGError, TooLargeError, import_arviz
from ..core.gaussian import LowRankGaussian
from ..core.layout import FlatLayout
from ..core.linalg import working_dtype
from ..core.memory import check_memory
from ..core.mixture import Empirical
from ..core.randomness import forked_rng, seeded
from ..core.validation import unvalidated
from ..fitting.result import ChainDraws
from ..models.calls import Call
from ..models.log_joint import Bind
from ..models.sites import Latents, Message, Model, is_derived, is_elementwise
from ..models.vectorize import DrawMapper, Values

if TYPE_CHECKING:
    from pandas import DataFrame

#: Statistics come from this many draws, made in chunks of at most so many numbers.
_DRAWS, _CHUNK = 4000, 1 << 24
_MOST_ROWS = 20_000
#: A deterministic site with more values than this and than the latents is given only by name.
_LARGEST_UNNAMED = 1000
#: Among a site's sources, the model's arguments.
_DATA = "the arguments"
_CURE = "Pass the model's arguments too, as in summary(sites, x, y) or sample(1000, x, y)."


class Sites:
    """Turns flat draws into the values of latent and deterministic sites.

    Args:
        call: Arguments for the model. Without them, only the latents can be read.
        is_whole: Whether those hold all the rows that the user means, and not just some batch.
        names: The sites to read. By default, the latents and the deterministic sites that depend
            on nothing else. Those keep their values on any rows, so `Predictive` can be given them.
    """

    def __init__(
        self, latents: Latents, model: Any, call: Call | None, is_whole: bool, names: Any
    ) -> None:
        self.latents, self._model, self._call = latents, model, call
        self.names = [names] if isinstance(names, str) else list(names or latents.sites)
        self.example = {name: site.value for name, site in latents.sites.items()}
        others = [name for name in self.names if name not in latents.sites]
        sources = {}
        # The latents need no model, which may not run, as when only the guide has changed device.
        with suppress(*[RuntimeError] * (names is None)):
            sources = self._find_derived(call) if call and (others or names is None) else {}
        if names is None:
            most = max(_LARGEST_UNNAMED, latents.layout.size)
            self.names += [n for n in sources if not sources[n] and self.example[n].numel() <= most]
        for name in others:
            if name not in sources:
                known = f"The guide has no site '{name}'. Its sites are {list(self.example)}."
                raise SWAGError(known if call else f"{known} Is it deterministic? {_CURE}")
            for random in sources[name] - {_DATA}:
                raise SWAGError(
                    f"'{name}' depends on '{random}', which is random and is not one of this "
                    "guide's latents. Use Predictive, or to_arviz() for an enumerated latent."
                )
            if sources[name] and not is_whole:
                raise SWAGError(f"'{name}' depends on the rows; the guide saw a batch. {_CURE}")
        self.example = {name: self.example[name] for name in self.names}

    def drawn(self, posterior: Any, count: int) -> dict[str, Tensor]:
        """The sites at `count` draws."""
        check_room(2 * count, self.example, count)  # The chunks are then joined.
        step = max(1, _CHUNK // self.latents.layout.size)
        return self.at(posterior.sample((min(step, count - n),)) for n in range(0, count, step))

    def at(self, chunks: Iterable[Tensor]) -> dict[str, Tensor]:
        """The sites at the rows of these chunks of flat draws."""
        derived = [name for name in self.names if name not in self.latents.sites]
        first = self.latents.constrain(self.latents.initial())
        run = partial(_derived, self._model, self._call, derived)
        mapper, parts = DrawMapper(run, first) if derived else None, []
        for chunk in chunks:
            values = self.latents.constrain(chunk)
            if mapper is not None:
                values |= mapper(len(chunk), partial(rows_of, values))
            parts.append([values[name].clone() for name in self.names])  # Views keep the chunk.
        return dict(zip(self.names, map(torch.cat, zip(*parts, strict=True)), strict=True))

    def _find_derived(self, call: Call) -> dict[str, frozenset[str]]:
        """For each deterministic site, what it depends on besides the latents."""
        values = dict(self.example)
        with poutine.block(), unvalidated(), forked_rng(self.latents.initial().device):
            self.example |= (found := _derived(self._model, call, None, values))
            if not found:
                return {}
            marks = frozenset({_DATA})
            marked = call.with_tensors(track_provenance(t, marks) for t in call.tensors())
            found = _derived(_MarkRandom(values)(self._model), marked, list(found), values)
        # An array or a table takes no mark, so any site may depend on it.
        is_blind = any(hasattr(x, "__array__") and not torch.is_tensor(x) for x in call.leaves())
        return {n: get_provenance(v) | ({_DATA} if is_blind else set()) for n, v in found.items()}


def _derived(model: Model, call: Any, names: Sequence[str] | None, values: Values) -> Values:
    """These deterministic sites, or all. The model runs only as far as the last of them."""
    with suppress(_Complete), _Derived(names) as kept, poutine.mask(mask=False):
        Bind(values, call, strict=False)(model)(*call.args, **call.kwargs)
    return kept.values


class _Complete(Exception):
    pass


class _Derived(Messenger):
    def __init__(self, names: Sequence[str] | None) -> None:
        self.names = names
        self.values: dict[str, Tensor] = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["name"] in self.names if self.names else is_derived(msg):
            self.values[msg["name"]] = torch.as_tensor(msg["value"])
            if self.names and len(self.values) == len(self.names):
                raise _Complete


class _MarkRandom(Messenger):
    """Marks the values that neither the latents nor the arguments fix, subsamples included."""

    def __init__(self, known: Values) -> None:
        self.known = known

    def _pyro_post_sample(self, msg: Message) -> None:
        is_all_rows = site_is_subsample(msg) and len(msg["value"]) == msg["fn"].size
        if not (msg["is_observed"] or msg["name"] in self.known or is_all_rows):
            msg["value"] = track_provenance(msg["value"], frozenset({msg["name"]}))


def rows_of(draws: Values, rows: slice) -> dict[str, Tensor]:
    return {name: values[rows] for name, values in draws.items()}


def check_room(copies: int, example: Values, num_samples: int) -> None:
    """Refuse a `num_samples` for which so many copies of one draw's values do not fit."""
    size, what = copies * sum(v.nbytes for v in example.values()), f"num_samples={num_samples:,}"
    for value in list(example.values())[:1]:
        check_memory(size, value.device, f"Holding {what} draws", "Ask for fewer draws or sites.")


def summarise(
    sites: Sites, posterior: Any, chains: ChainDraws | None, report: Any, prob: float | None
) -> "DataFrame":
    """ArviZ's statistics of repeatable draws, with what is known of each site's error bars."""
    layout = FlatLayout({name: value.shape for name, value in sites.example.items()})
    if layout.size > _MOST_ROWS:
        raise TooLargeError(f"The table would have {layout.size:,} rows. Name fewer sites=[...].")
    with seeded(0, posterior.mean.device):
        is_set = isinstance(posterior, Empirical)
        draws = sites.at([posterior.points]) if is_set else sites.drawn(posterior, _DRAWS)
    interval = "hdi_prob" if import_arviz().__version__.startswith("0.") else "ci_prob"
    table = _arviz_table(draws, 1, kind="stats", **{interval: prob})
    if chains is not None:
        # Chains agree only within a mode, and the modes' errors add as variances do.
        modes = [(sites.at([mode.flatten(0, 1)]), len(mode)) for mode in chains.by_mode]
        found = [_arviz_table(*mode, kind="diagnostics") for mode in modes]
        shares = [weight / sum(chains.weights) for weight in chains.weights]
        for key in ("ess_bulk", "ess_tail"):
            table[key] = 1 / sum(w**2 / t[key] for w, t in zip(shares, found, strict=True))
        table["r_hat"] = np.max([each["r_hat"] for each in found], 0)
    table["suspect"] = [_doubt(report, layout.name_at(row)) for row in range(layout.size)]
    return table.set_axis([*map(layout.label, range(layout.size))])


def _doubt(report: Any, site: str) -> bool | str:
    if report is None:
        return "unchecked"
    is_short_loop = getattr(report, "recipe", None) == "svi" and not report.converged
    if is_short_loop or report.verdict == "not converged":
        return "not converged"
    return report.suspect(site)


def _arviz_table(draws: Values, chains: int, **options: Any) -> "DataFrame":
    import pandas
    import xarray

    parts = [v.to("cpu", working_dtype(v.dtype)).reshape(len(v), -1) for v in draws.values()]
    array, dims = torch.cat(parts, 1).unflatten(0, (chains, -1)).numpy(), ("chain", "draw", "row")
    dataset = xarray.DataArray(array, [*map(range, array.shape)], dims).to_dataset(name="x")
    return pandas.DataFrame(import_arviz().summary(dataset, round_to="none", **options))


def site_quantiles(posterior: Any, latents: Latents, quantiles: Any) -> dict[str, Tensor]:
    """Exact where a Gaussian passes through an elementwise transform, and else from draws."""
    mean = posterior.mean
    levels = torch.as_tensor(quantiles).to(mean).reshape(-1)
    if not ((levels > 0) & (levels < 1)).all():
        raise SWAGError(f"quantiles must lie strictly between 0 and 1, not {quantiles}.")
    is_gaussian, found = isinstance(posterior, LowRankGaussian), {}
    if exact := [n for n, s in latents.sites.items() if is_gaussian and is_elementwise(s.support)]:
        spread = torch.special.ndtri(levels)[:, None] * posterior.stddev
        above, below = latents.constrain(mean + spread), latents.constrain(mean - spread)
    if len(exact) < len(latents.sites):
        drawn = latents.constrain(draws := repeatable_draws(posterior))
    for name, site in latents.sites.items():
        if name in exact:  # An upper bound's transform is decreasing, which swaps the two sides.
            is_upper = (levels > 0.5).reshape(-1, *[1] * site.value.dim())
            found[name] = above[name].where((above[name] > below[name]) == is_upper, below[name])
        else:
            found[name] = drawn[name].sort(0).values[(levels * (len(draws) - 1)).round().long()]
    return found


def repeatable_draws(posterior: Any) -> Tensor:
    """All of a set of draws; otherwise the same ones at every call, from a stream of their own."""
    if isinstance(posterior, Empirical):
        return posterior.points
    count = max(100, min(_DRAWS, 4 * _CHUNK // posterior.event_shape[0]))
    with seeded(0, posterior.mean.device):
        return posterior.sample((count,))

"""The likelihood of each row of the data, and leave-one-out cross-validation from it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add, or_
from typing import Any

import torch
from pyro import poutine
from pyro.ops import packed
from pyro.ops.einsum import contract
from torch import Tensor

from ..core.errors import SWAGError
from ..core.memory import check_memory
from ..core.randomness import seeded
from ..models.observations import counted, log_likelihood
from ..models.sites import Message, is_data, is_derived, is_factor, sample_sites, scored_shape
from .arviz_versions import pointwise_loo
from .site_draws import DrawSource, Key, MappableEnumeration, ModelAtDraw, SiteDraws

#: Pareto smoothing changes the estimate only for a row whose importance ratios are uneven. So it is
#: applied where their relative variance is above this, and to this many of the most uneven rows.
UNEVEN_RATIOS, FEWEST_SMOOTHED = 0.1, 300
#: If more rows are uneven than fill this many log-likelihoods, only the worst are smoothed.
SMOOTHED_ELEMENTS = 5_000_000


def evidence(sites: Mapping[str, Message], prior_factors: Collection[str]) -> list[str]:
    """The observed sites, and the factors that are not part of the prior."""
    priors = {prior_factors} if isinstance(prior_factors, str) else set(prior_factors)
    return [n for n, site in sites.items() if is_data(site) or is_factor(site) and n not in priors]


def why_inseparable(sites: Iterable[Message]) -> str | None:
    """What to say of the factors among these that are in no plate, if there are any."""
    loose = [site["name"] for site in sites if is_factor(site) and not site["cond_indep_stack"]]
    if not loose:
        return None
    return (
        f"The factor '{loose[0]}' is in no plate, so its rows cannot be separated. If it is a "
        "likelihood, give it one value for each row, inside a plate. If it is part of the prior, "
        f"pass prior_factors={loose}."
    )


def rows_key(site: Message) -> tuple:
    """The same for sites that describe the same rows."""
    plates = frozenset((frame.name, frame.counter) for frame in site["cond_indep_stack"])
    return plates, scored_shape(site)


@dataclass(frozen=True)
class Term:
    """Sites whose log densities add up to one for each row.

    Attributes:
        sites: The observed sites and factors.
        priors: The enumerated latents that are summed out, and the priors that depend on them.
    """

    sites: list[str]
    priors: list[str]


class Pointwise:
    """Reads a model's pointwise log-likelihood: that of observed sites and of factors in plates.

    Enumerated latents are summed out row by row.

    Args:
        prior_factors: The factors that are part of the prior.
        joins_factors: Whether a factor and the other sites of its plates make one row, as a hazard
            and a survival function do.

    Attributes:
        terms: By the name of their first site.
        enumerated: The latents that are summed out.
        across_rows: Those of them that several rows depend on.
        lacking: The other latents that the guide has no draws of.
        counted: By term, which of its rows are not masked.
        obstacle: Why the rows cannot be separated, or None if they can.
    """

    def __init__(
        self, draws: SiteDraws, prior_factors: Collection[str] = (), joins_factors: bool = True
    ) -> None:
        self.draws, sites = draws, draws.sites
        self.names = evidence(sites, prior_factors)
        self.factors = [name for name in self.names if is_factor(sites[name])]
        self.obstacle = why_inseparable(sites[name] for name in self.names)
        self.enumerated = [
            name for name in draws.unfitted if sites[name]["infer"].get("enumerate") == "parallel"
        ]
        self.lacking = [name for name in draws.unfitted if name not in self.enumerated]
        frames = (frame for site in sites.values() for frame in site["cond_indep_stack"])
        self.first_dim = min((frame.dim for frame in frames if frame.vectorized), default=0) - 1
        self.across_rows: list[str] = []
        if split := [name for name in self.enumerated if name in draws.shared]:
            raise SWAGError(
                f"The enumerated latent '{split[0]}' needs all the rows in one call. Pass them "
                "whole, and call the model without subsampling."
            )
        terms = self._mixtures() if self.enumerated else []
        mixed = {name for term in terms for name in term.sites}
        terms += [Term([name], []) for name in self.names if name not in mixed]
        terms.sort(key=lambda term: self.names.index(term.sites[0]))
        self.terms = {t.sites[0]: t for t in (self._joined(terms) if joins_factors else terms)}
        masks = draws.fixed(lambda run: self._combined(run, counted, or_))
        self.counted = {name: mask for (_, name), mask in masks.items()}
        self.count = sum(int(mask.sum()) for mask in self.counted.values())

    @property
    def loo_obstacle(self) -> str | None:
        """Why no row can be left out. Unlike a held-out score, that needs all the latents."""
        if self.lacking:
            return (
                f"The guide has no posterior for '{self.lacking[0]}'. If it is discrete, sum it "
                "out with infer={'enumerate': 'parallel'}."
            )
        if self.obstacle is None and self.count == 1:
            (name,) = (name for name, mask in self.counted.items() if mask.any())
            if len(self.terms[name].sites) > 1 or self.draws.sites[name]["value"].numel() > 1:
                return (
                    f"'{name}' has one density for all the data, so its rows cannot be separated. "
                    "If they are independent, put them in a plate, without to_event()."
                )
        return self.obstacle

    def read(self, run: ModelAtDraw) -> dict[Key, Tensor]:
        """Each term's log-likelihood, which is zero where it is masked."""
        if not self.enumerated:
            return self._combined(run, log_likelihood, add)
        trace, found = self._packed(run), {}
        for name, term in self._terms_of(run):
            shape = scored_shape(trace.nodes[name])
            shape = shape[len(shape) - len(scored_shape(self.draws.sites[name])) :]
            if term.priors:
                # The priors' sum is one, unless a continuous latent depends on the discrete ones.
                joint = _summed_out(trace, term.sites + term.priors)
                density = joint - _summed_out(trace, term.priors)
            else:
                density = reduce(add, (trace.nodes[site]["log_prob"] for site in term.sites))
            found["log_likelihood", name] = density.expand(shape)
        return found

    def flat(self, found: dict[Key, Tensor]) -> Tensor:
        """What `read` gave for some draws, as (draws, rows), without the masked rows."""
        parts = []
        for name, mask in self.counted.items():
            part = found["log_likelihood", name].reshape(-1, mask.numel())
            parts.append((part if mask.all() else part[:, mask.reshape(-1)]).to(self.draws.device))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _terms_of(self, run: ModelAtDraw) -> list[tuple[str, Term]]:
        return [(name, term) for name, term in self.terms.items() if name in run.sites]

    def _combined(self, run: ModelAtDraw, read: Callable, join: Callable) -> dict[Key, Tensor]:
        return {
            ("log_likelihood", name): reduce(join, (read(run.sites[site]) for site in term.sites))
            for name, term in self._terms_of(run)
        }

    def _packed(self, run: ModelAtDraw) -> Any:
        trace = poutine.util.prune_subsample_sites(run.enumerated(self.first_dim))
        for site in sample_sites(trace):
            if not is_derived(site):
                site["log_prob"] = site["unscaled_log_prob"] = log_likelihood(site)
        trace.pack_tensors()
        return trace

    def _mixtures(self) -> list[Term]:
        """Group the sites that enumerated latents tie together."""
        with torch.no_grad(), poutine.block():
            trace = self._packed(self.draws.first)
        plates = set(trace.plate_to_symbol.values())
        groups: list[tuple[set[str], set[str]]] = []
        for site in sample_sites(trace):
            if not is_derived(site) and (dims := set(_dims(site)) - plates):
                tied = [group for group in groups if group[0] & dims]
                groups = [group for group in groups if not group[0] & dims]
                names = {site["name"]}.union(*(group[1] for group in tied))
                groups.append((dims.union(*(group[0] for group in tied)), names))
        terms = []
        for _, names in groups:
            sites = [name for name in self.names if name in names]
            latents = [name for name in self.enumerated if name in names]
            if not sites:
                continue
            terms.append(Term(sites, sorted(names - set(sites))))
            stacks = (trace.nodes[name]["cond_indep_stack"] for name in names)
            if len({frozenset(f.name for f in stack if f.vectorized) for stack in stacks}) > 1:
                self.across_rows += latents
                self.obstacle = (
                    f"Several rows of '{sites[0]}' depend on one value of the enumerated latent "
                    f"'{latents[0]}', so they cannot be separated."
                )
        return terms

    def _joined(self, terms: list[Term]) -> list[Term]:
        by_plates = defaultdict(list)
        for term in terms:
            by_plates[rows_key(self.draws.sites[term.sites[0]])].append(term)
        joined = []
        for group in by_plates.values():
            sites = [name for term in group for name in term.sites]
            priors = [name for term in group for name in term.priors]
            joined += [Term(sites, priors)] if set(sites) & set(self.factors) else group
        return joined


def _dims(site: Message) -> str:
    return site["packed"]["log_prob"]._pyro_dims


def _summed_out(trace: Any, names: list[str]) -> Tensor:
    """The log of the sites' product, summed over all their dimensions but the plates'."""
    sites = [trace.nodes[name] for name in names]
    kept = set("".join(map(_dims, sites))) & set(trace.plate_to_symbol.values())
    terms, output = [site["packed"]["log_prob"] for site in sites], "".join(sorted(kept))
    equation = f"{','.join(map(_dims, sites))}->{output}"
    with MappableEnumeration():
        total = contract(equation, *terms, backend="pyro.ops.einsum.torch_log")
    total._pyro_dims = output
    return packed.unpack(total, trace.symbol_to_dim)


def leave_one_out(rows: Pointwise, latents: DrawSource, count: int) -> dict[str, Any]:
    """Each row's PSIS-LOO log density and the worst k̂; nothing if no draw differs from another.

    The draws are made again for the second pass, so that memory grows with the rows alone.
    """
    if not rows.count:
        return {}
    what = f"Leave-one-out with num_samples={count:,}"
    check_memory(32 * count * min(rows.count, FEWEST_SMOOTHED), "cpu", what, "Use fewer draws.")
    seed = int(torch.randint(1 << 31, (), device="cpu"))

    def repeatable(part: slice) -> Any:
        with seeded(seed + part.start, rows.draws.device):
            return latents(part)

    def log_likelihoods() -> Iterator[Tensor]:
        return (rows.flat(found) for _, found in rows.draws.stream(rows.read, repeatable, count))

    densities = torch.empty(rows.count, dtype=torch.float64, device="cpu")
    chosen = torch.arange(rows.count, device="cpu")
    if rows.count > FEWEST_SMOOTHED:
        densities, unevenness = _importance_sampled(log_likelihoods(), count)
        uneven = min(int((unevenness > UNEVEN_RATIOS).sum()), SMOOTHED_ELEMENTS // count)
        chosen = unevenness.topk(max(FEWEST_SMOOTHED, uneven)).indices
    table = torch.cat([part[:, chosen].cpu() for part in log_likelihoods()]).double()
    if table.isnan().any():
        raise SWAGError("The log-likelihood of some training rows is NaN. Check the data.")
    densities[chosen], varies = table[0], ~table.isclose(table[:1], 1e-6).all(0)
    if not varies.any():
        return {}
    smoothed, shapes = pointwise_loo(table[:, varies].numpy())
    densities[chosen[varies]] = torch.from_numpy(smoothed)
    return {"elpd_loo": densities, "loo_max_k": float(shapes.max())}


def _importance_sampled(parts: Iterator[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Plain importance sampling's LOO densities, and the relative variance of its ratios."""
    sums = torch.tensor(-math.inf, dtype=torch.float64, device="cpu")
    for part in parts:
        own = torch.stack([(part * power).logsumexp(0) for power in (-1, -2)])
        sums = sums.logaddexp(own.cpu().double())
    log_mean, log_square = sums - math.log(count)
    return -log_mean, (log_square - 2 * log_mean).expm1().nan_to_num(math.inf)

"""The sites of a model: which are latent, where they start, and whether a Gaussian can serve."""

import copy
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.distributions import constraints as pyro_constraints
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to, constraints
from torch.distributions.constraints import Constraint

from ..core.errors import ModelError, StateError, SWAGError, warn
from ..core.layout import FlatLayout
from ..core.linalg import working_dtype
from ..core.tables import Schema
from ..core.validation import unvalidated

Model = Callable[..., Any]
Message = dict[str, Any]


def sample_sites(trace: Any) -> Iterator[Message]:
    """A trace's sample sites, without the plates' own."""
    for site in trace.nodes.values():
        if site["type"] == "sample" and not site_is_subsample(site):
            yield site


def unwrapped(distribution: Any) -> Any:
    """The distribution inside any masks, expansions and `to_event` wrappers."""
    expanded = dist.torch_distribution.ExpandedDistribution
    wrappers = torch.distributions.Independent, dist.MaskedDistribution, expanded
    while isinstance(distribution, wrappers):
        distribution = distribution.base_dist
    return distribution


def is_derived(site: Message) -> bool:
    """A `pyro.deterministic` site, or one that a reparameteriser computes from others."""
    return site["is_observed"] and isinstance(unwrapped(site["fn"]), dist.Delta)


def is_factor(site: Message) -> bool:
    return isinstance(unwrapped(site["fn"]), dist.Unit)


def is_data(site: Message) -> bool:
    return site["is_observed"] and not is_derived(site) and not is_factor(site)


def is_enumerated(site: Message) -> bool:
    return not site["is_observed"] and bool(site["infer"].get("enumerate"))


def scored_shape(site: Message) -> torch.Size:
    """The shape of the site's log probability."""
    value = torch.as_tensor(site["value"])
    own = value.shape[: value.dim() - len(site["fn"].event_shape)]
    return torch.broadcast_shapes(site["fn"].batch_shape, own)


def unblocked(model: Model) -> Model:
    """The model inside any `poutine.block`, and any autoguide's initialising wrapper."""
    wrapper = model
    while isinstance(wrapper, partial):
        if len(wrapper.args) == 2 and isinstance(wrapper.args[0], BlockMessenger | InitMessenger):
            return unblocked(wrapper.args[1])
        wrapper = wrapper.func
    return model


@dataclass(frozen=True)
class LatentSite:
    """A continuous latent. `value` is where a fit starts."""

    name: str
    value: Tensor
    support: Constraint
    event_dim: int
    frames: tuple[CondIndepStackFrame, ...]

    @property
    def unconstrained_shape(self) -> torch.Size:
        return torch.Size(biject_to(self.support).inverse_shape(self.value.shape))

    def state(self) -> dict[str, Any]:
        own = {"name": self.name, "value": self.value, "event_dim": self.event_dim}
        plates = [[frame.name, frame.dim, int(frame.size)] for frame in self.frames]
        return {**own, "support": encode_support(self.support), "plates": plates}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device) -> "LatentSite":
        value = state["value"].to(device, copy=True)
        support = decode_support(state["support"], device)
        frames = tuple(CondIndepStackFrame(*plate, 0, plate[2]) for plate in state["plates"])
        return cls(state["name"], value, support, state["event_dim"], frames)


class Latents:
    """The continuous latents of a model, in the order of the flat unconstrained vector.

    Attributes:
        others: Names of the sites that are not part of the vector: data, and enumerated latents.
        schema: The columns and categories of the data that gave the latents their meaning.
    """

    def __init__(
        self, sites: Sequence[LatentSite], others: Sequence[str] = (), schema: Schema | None = None
    ) -> None:
        self.schema = schema or Schema()
        self.sites = {site.name: site for site in sites}
        self.others = list(others)
        self.layout = FlatLayout({site.name: site.unconstrained_shape for site in sites})

    def initial(self) -> Tensor:
        return self.flatten({name: site.value for name, site in self.sites.items()})

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        """The unconstrained vector of constrained `values`, in float32 at least."""
        parts = [biject_to(s.support).inv(values[name]) for name, s in self.sites.items()]
        flat = torch.cat([part.detach().reshape(-1) for part in parts])
        return flat.to(working_dtype(flat.dtype))

    def constrain(self, flat: Tensor) -> dict[str, Tensor]:
        """Each site's value. Leading dimensions of `flat` are kept."""
        return {
            name: biject_to(self.sites[name].support)(part).to(self.sites[name].value.dtype)
            for name, part in self.layout.unflatten(flat).items()
        }

    def starting_with(self, first: "Latents") -> "Latents":
        """These latents, with those of `first` moved to the front."""
        sites = first.sites | self.sites | first.sites
        return Latents([*sites.values()], self.others, self.schema)

    def starting_at(self, values: Mapping[str, Tensor]) -> "Latents":
        sites = [replace(s, value=values.get(name, s.value)) for name, s in self.sites.items()]
        return Latents(sites, self.others, self.schema)

    def with_schema(self, schema: Schema) -> "Latents":
        return Latents([*self.sites.values()], self.others, schema)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Latents":
        """These latents on another device or in another dtype."""
        sites = [
            replace(s, value=convert(s.value), support=_converted_support(s.support, convert))
            for s in self.sites.values()
        ]
        return Latents(sites, self.others, self.schema)

    def state(self) -> dict[str, Any]:
        sites = [site.state() for site in self.sites.values()]
        return {"sites": sites, "others": self.others, "schema": self.schema.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device) -> "Latents":
        sites = [LatentSite.from_state(site, device) for site in state["sites"]]
        return cls(sites, state["others"], Schema.from_state(state.get("schema")))


def trace_model(model: Model, init: Callable, args: tuple, kwargs: Mapping[str, Any]) -> Any:
    """One run, hidden from outer handlers, with continuous latents set by `init`."""

    def init_continuous(site: Message) -> Tensor | None:
        # Other sites are left to their prior, or to a reparameteriser that replaces them.
        return init(site) if _has_unconstrained_form(site["fn"].support) else None

    # The start may overflow, and is checked with the data later.
    with poutine.block(), unvalidated():
        return poutine.trace(InitMessenger(init_continuous)(model)).get_trace(*args, **kwargs)


def init_to_known(values: Mapping[str, Tensor], fallback: Callable) -> Callable:
    """Start at `values` where they fit. A site of another shape is left for checks to report."""

    def init(site: Message) -> Tensor:
        value = values.get(site["name"])
        fits = value is not None and value.shape == site["fn"].shape()
        return value if value is not None and fits else fallback(site)

    return init


def find_latents(
    model: Model,
    init: Callable,
    args: tuple,
    kwargs: Mapping[str, Any],
    skip: Sequence[str] = (),
    only: Container[str] | None = None,
) -> Latents:
    """Run the model and describe its latents, except those in `skip` or not in `only`."""
    sites, others = [], []
    for site in sample_sites(trace_model(model, init, args, kwargs)):
        is_skipped = site["name"] in skip or (only is not None and site["name"] not in only)
        if site["is_observed"] or is_enumerated(site) or is_skipped:
            others.append(site["name"])
        else:
            sites.append(_describe(site))
    latents = Latents(sites, others)
    if not latents.layout.size:
        raise ModelError(
            "The model has no continuous latent variables, so there is no posterior to fit. Give "
            "its parameters priors with pyro.sample or PyroSample, or use SWAG(net) for a network."
        )
    return latents


def check_static(model: Model, latents: Latents, args: tuple, kwargs: Mapping[str, Any]) -> None:
    """Run the model at a second point, and require the same sites with the same supports."""
    moved = latents.initial() + 0.25
    values = latents.constrain(moved)
    init = init_to_known(values, lambda site: site["fn"].sample())
    again = find_latents(model, init, args, kwargs, latents.others)
    for name in {**latents.sites, **again.sites}:
        if latents.layout.shapes.get(name) != again.layout.shapes.get(name):
            raise changed_structure(name)
    for name, part in latents.layout.unflatten(moved).items():
        other = biject_to(again.sites[name].support)(part).to(values[name])
        if not torch.allclose(other, values[name]):
            raise ModelError(
                f"The support of '{name}' depends on other latents, which no fixed transform can "
                "follow. Sample it on a fixed support, such as (0, 1), and rescale it in the model."
            )


def check_observations(trace: Any) -> None:
    sites = list(sample_sites(trace))
    if not any(site["is_observed"] and not is_derived(site) for site in sites):
        warn(
            "The model has no observed site, so its posterior is its prior. "
            "The targets (y) were probably left out of the call."
        )
    for site in filter(is_data, sites):
        check_not_broadcast(site)


def check_not_broadcast(site: Message) -> None:
    shape, rows = scored_shape(site), torch.as_tensor(site["value"]).numel()
    if rows > 1 and shape.count(rows) > 1:
        raise ModelError(
            f"The observations of '{site['name']}' have shape {tuple(site['value'].shape)}, and "
            f"broadcast against their distribution to {tuple(shape)}, so every row would be "
            "scored against every prediction. Give both one shape, with squeeze(-1) say."
        )


def changed_structure(name: str) -> ModelError:
    return ModelError(
        f"The model's structure changes between calls: the latent '{name}' appears, disappears or "
        "changes shape. A Gaussian guide needs the same latents in every call, so sample them "
        "all unconditionally. Sample a local latent, one for each row, in a plate over all the "
        "rows, and index it with the batch's row numbers."
    )


def _has_unconstrained_form(support: Constraint) -> bool:
    try:
        biject_to(support)
    except NotImplementedError:
        return False
    return True


def is_local(site: Message) -> bool:
    """Whether the site lies in a subsampled plate."""
    return any(f.size < (f.full_size or f.size) for f in site["cond_indep_stack"])


def _describe(site: Message) -> LatentSite:
    name, prior = site["name"], site["fn"]
    if prior.support.is_discrete:
        raise ModelError(
            f"'{name}' is a discrete latent, which a Gaussian cannot describe. If it is data, pass "
            "its observations. Otherwise sum it out with infer={'enumerate': 'parallel'}."
        )
    for frame in site["cond_indep_stack"]:
        if frame.size < (frame.full_size or 0):
            raise ModelError(
                f"'{name}' is a local latent inside the subsampled plate '{frame.name}', so most "
                "of its values would never be fitted. If it is data, pass its observations. "
                "Otherwise sample it in a plate of its own, and index it with the subsample; or "
                "give it an amortised guide beside this one, and train both with SVI or "
                "SWAGInference, whose calibrate() uses that guide."
            )
    if not _has_unconstrained_form(prior.support):
        raise ModelError(
            f"The support of '{name}', {prior.support}, has no unconstrained form. "
            "Reparameterise the site with poutine.reparam."
        )
    value = torch.as_tensor(site["value"]).detach().expand(prior.shape()).clone()
    frames = tuple(frame for frame in site["cond_indep_stack"] if frame.vectorized)
    return LatentSite(name, value, prior.support, len(prior.event_shape), frames)


_CLASSES = {
    name: value
    for module in (constraints, pyro_constraints)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Constraint)
}


def encode_support(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [encode_support(item) for item in value]
    if not isinstance(value, Constraint):
        return value
    name = type(value).__name__
    if _CLASSES.get(name) is not type(value):
        raise SWAGError(
            f"The custom constraint {name} cannot be saved without code. Sample the site with a "
            "built-in support and transform it in the model, or pickle the guide."
        )
    return {"constraint": name, "fields": {k: encode_support(v) for k, v in vars(value).items()}}


def decode_support(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [decode_support(item, device) for item in value]
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if not isinstance(value, dict):
        return value
    if value["constraint"] not in _CLASSES:
        raise StateError(f"The saved state uses an unknown constraint, {value['constraint']}.")
    constraint = object.__new__(_CLASSES[value["constraint"]])
    vars(constraint).update({key: decode_support(v, device) for key, v in value["fields"].items()})
    return constraint


def _converted_support(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A constraint with `convert` applied to any tensors among its bounds."""
    if isinstance(value, list):
        return [_converted_support(item, convert) for item in value]
    if not isinstance(value, Constraint):
        return convert(value) if isinstance(value, Tensor) else value
    fields = {key: _converted_support(field, convert) for key, field in vars(value).items()}
    if all(field is vars(value)[key] for key, field in fields.items()):
        return value  # Pyro knows some constraints, such as `real`, by their identity.
    twin = copy.copy(value)
    vars(twin).update(fields)
    return twin


def is_elementwise(support: Constraint) -> bool:
    """Whether each value depends on one unconstrained coordinate only."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support.event_dim == 0


#: Draws from each prior, as in Pyro's `init_to_median`.
PRIOR_DRAWS = 15
#: Beyond this unconstrained value, float32 has rounded a draw to the edge of its support.
EDGE_OF_SUPPORT = 20.0
#: Under stock SVI, a latent starts at zero if that is within this many of its prior's sds. The
#: figure is generous, because a few draws give the sd only roughly.
PLAUSIBLE_ZERO = 10.0


#: The key, in a site's ``infer`` dict, of a value to start from.
INITIAL_VALUE = "initial_value"


def init_near_prior(site: dict[str, Any]) -> Tensor:
    """Like Pyro's `init_to_median`, but safe under vague and improper priors.

    A vague prior's sample median can be far enough out to overflow the likelihood, so it is
    pulled toward zero, in unconstrained space, as far as the prior's quartiles allow.
    """
    if INITIAL_VALUE in site["infer"]:
        return site["infer"][INITIAL_VALUE].clone()
    return biject_to(site["fn"].support)(_centre_and_spread(site["fn"])[0])


def init_near_zero(site: dict[str, Any]) -> Tensor:
    """Where `AutoNormal` starts, at an unconstrained zero, unless the prior lies far from there."""
    if INITIAL_VALUE in site["infer"]:
        return site["infer"][INITIAL_VALUE].clone()
    centre, spread = _centre_and_spread(site["fn"])
    is_plausible = centre.abs() < PLAUSIBLE_ZERO * spread
    return biject_to(site["fn"].support)(centre.masked_fill(is_plausible, 0.0))


def is_users_choice(init: Callable) -> bool:
    return getattr(init, "func", init) is not init_near_prior


def _centre_and_spread(prior: Any) -> tuple[Tensor, Tensor]:
    transform, count = biject_to(prior.support), PRIOR_DRAWS
    try:
        samples = prior.sample((count,))
    except NotImplementedError:
        centre = torch.rand(transform.inverse_shape(prior.shape())) - 0.5
        return centre, torch.ones_like(centre)
    draws = transform.inv(samples)
    ordered = draws.sort(0).values
    low, median, high = ordered[count // 4], ordered[count // 2], ordered[3 * count // 4]
    spread = (high - low) / 1.35
    centre = (median / spread.div(1.5).clamp_min(1)).clamp(low, high)
    # Draws from a prior such as Gamma(0.001, 0.001) underflow to the edge of the support.
    is_constrained = draws.shape != samples.shape or not torch.equal(draws, samples)
    usable = centre.abs() < (EDGE_OF_SUPPORT if is_constrained else torch.inf)
    return centre.where(usable, 0.0), spread.where(usable & spread.isfinite(), 1.0)

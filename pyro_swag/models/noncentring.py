"""Partial non-centring of each element by itself (Gorinova, Moore and Hoffman, 2020).

A latent x = μ + σ η, whose μ or σ depends on other latents, is replaced by z = c μ + σᶜ η. With
c = 1 that is x itself, and with c = 0 it is η. Every c describes the same posterior, but only a
c that suits the element's own data leaves no funnel. The elements of a multivariate normal are
taken in turn, each with its μ and σ given the ones before it.
"""

import copy
import math
from typing import Any, NamedTuple

import torch
from pyro import distributions as dist
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..core.linalg import precise
from ..core.randomness import forked_rng
from .calls import Call
from .sites import Message
from .target import Target
from .vectorize import DrawMapper, Values

# A subclass of one of these may have another density, so types must match exactly.
_FAMILIES = {
    *(dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Gumbel),
    *(dist.LogNormal, dist.MultivariateNormal),
}


class Elements(NamedTuple):
    """Each coordinate's μ, log σ and η."""

    loc: Tensor
    log_scale: Tensor
    noise: Tensor

    def centred(self, centring: Tensor | float) -> Tensor:
        """The coordinates z for this c."""
        return centring * self.loc + (centring * self.log_scale).exp() * self.noise


class NonCentred:
    """A target in the coordinates z, and the ways between them and the model's own, x.

    It starts fully centred, where the two are the same. Both are flat and unconstrained.

    Args:
        call: Any batch of the data, which the model needs in order to run.

    Attributes:
        sites: The names of the sites that can be non-centred.
        centring: c for each flat coordinate.
    """

    def __init__(self, target: Target, call: Call) -> None:
        self._call, self._layout = call, target.latents.layout
        self.centring = precise(torch.ones_like(target.start))
        with torch.enable_grad(), forked_rng(target.start.device):
            nodes = target.trace(target.start.clone().requires_grad_(), target.params, call).nodes
        sites, scale = target.latents.sites, target.log_joint.overall_scale
        names = [name for name in sites if _can_be_non_centred(nodes[name], scale)]
        self._by_site = {name: torch.ones_like(sites[name].value) for name in names}
        self.sites, self.target = list(self._by_site), target
        if self.sites:
            self.target = target.wrapped(_NonCentre(self._by_site))
            centred = {name: torch.ones_like(part) for name, part in self._by_site.items()}
            self._from_z = self._mapper(self.target)
            self._from_x = self._mapper(target.wrapped(_NonCentre(centred)))

    def recentre(self, centring: Tensor) -> None:
        """Change c. The tensors change in place, so that the model need not be traced again."""
        old, new = self._layout.unflatten(self.centring), self._layout.unflatten(centring)
        for name, tensor in self._by_site.items():
            old[name].copy_(tensor.copy_(new[name]))

    def values(self, points: Tensor) -> Tensor:
        """x at each z. Leading dimensions are kept."""
        if not self.sites:
            return points
        return self._elements(self._from_z, points.flatten(0, -2)).centred(1.0).view_as(points)

    def elements(self, values: Tensor) -> Elements:
        """At each row x. Sites that cannot be non-centred have μ = 0 and σ = 1."""
        return self._elements(self._from_x, values)

    def _elements(self, mapper: DrawMapper, points: Tensor) -> Elements:
        whole = Elements(torch.zeros_like(points), torch.zeros_like(points), points.clone())
        own = points.to(self.target.start)
        # A loan of the parameters has no effect if it is made inside vmap.
        with forked_rng(own.device), self.target.using(self.target.params):
            found = mapper(len(own), lambda rows: {"point": own[rows]})
        views = [self._layout.unflatten(field) for field in whole]
        for (name, number), part in found.items():
            views[number][name].copy_(part)
        return whole

    def _mapper(self, target: Target) -> DrawMapper:
        def run(values: Values) -> Values:
            nodes = target.trace(values["point"], target.params, self._call).nodes
            found = {name: nodes[name]["fn"].elements(nodes[name]["value"]) for name in self.sites}
            parts = ((name, *each) for name in found for each in enumerate(found[name]))
            return {(name, n): part.expand(self._layout.shapes[name]) for name, n, part in parts}

        return DrawMapper(run, {"point": target.start})


class _NonCentre(Messenger):
    """Handlers outside this one see z and its density, while the model is given x."""

    def __init__(self, centring: dict[str, Tensor]) -> None:
        super().__init__()
        self.centring = centring

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.centring:
            msg["fn"] = _PartlyCentred(msg["fn"], self.centring[msg["name"]])

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["name"] in self.centring:
            value = msg["fn"].elements(msg["value"]).centred(1.0)
            msg["value"] = value.exp() if msg["fn"].is_log else value


class _PartlyCentred(dist.TorchDistribution):
    """The distribution of z, or of exp z for a log-normal, so that the site keeps its support."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self, prior: Any, centring: Tensor) -> None:
        super().__init__(prior.batch_shape, prior.event_shape, validate_args=False)
        self.prior, self.centring, self.family = prior, centring, _family(prior)
        self.is_log = isinstance(self.family, dist.LogNormal)

    @property
    def support(self) -> Any:
        return self.prior.support

    def elements(self, value: Tensor) -> Elements:
        centring, loc = self.centring, self.family.loc
        offset = (value.log() if self.is_log else value) - centring * loc
        if not isinstance(self.family, dist.MultivariateNormal):
            scale = self.family.scale
            noise = offset * (-centring * scale.log()).exp()
        else:
            root = self.family.scale_tril
            scale, below = root.diagonal(dim1=-2, dim2=-1), root.tril(-1)
            partial_root = centring[..., None] * below + (scale**centring).diag_embed()
            column = torch.linalg.solve_triangular(partial_root, offset[..., None], upper=False)
            noise, loc = column[..., 0], loc + (below @ column)[..., 0]
        return Elements(loc, scale.log(), noise)

    def log_prob(self, value: Tensor) -> Tensor:
        # Scoring η, not x, stays exact where σ is lost in the rounding of μ.
        _, log_scale, noise = self.elements(value)
        zero, one = noise.new_zeros(()), noise.new_ones(())
        if isinstance(self.family, dist.LogNormal | dist.MultivariateNormal):
            standard = dist.Normal(zero, one)
        else:
            standard = copy.copy(self.family)
            standard.loc, standard.scale = zero, one
        terms = standard.log_prob(noise) - self.centring * log_scale
        return sum_rightmost(terms - value.log() if self.is_log else terms, self.event_dim)


def _family(prior: Any) -> Any:
    """The distribution inside `to_event` and `expand`. A mask changes the density, and stays."""
    while isinstance(prior, torch.distributions.Independent | ExpandedDistribution):
        prior = prior.base_dist
    return prior


def _can_be_non_centred(site: Message, overall_scale: float) -> bool:
    family = _family(site["fn"])
    if type(family) not in _FAMILIES or isinstance(site["scale"], Tensor):
        return False
    # A mask or a scale on the site would fall on the Jacobian too.
    is_whole = site["mask"] is None or site["mask"] is True
    scale = family.scale_tril if isinstance(family, dist.MultivariateNormal) else family.scale
    is_dependent = family.loc.requires_grad or scale.requires_grad
    return is_whole and is_dependent and math.isclose(site["scale"], overall_scale)

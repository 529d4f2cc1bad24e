"""Whether a model is a neural network, and what each of its latents does there."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to

from ..core.validation import unvalidated
from .contexts import forked_rng
from .dataflow import Dataflow, Depth, Flow, tensors_in
from .evaluation_mode import evaluation_mode
from .initialization import INITIAL_VALUE
from .log_joint import trace_at
from .sites import LatentSite, is_derived, sample_sites
from .target import Target


def is_network(target: Target) -> bool:
    """Whether data reach an observed site through weighted layers, with a nonlinearity between.

    It costs one run of the model, and looks at neither names nor sizes.
    """
    with torch.no_grad():
        run = _Run(target)
    return any(flow.depth == Depth.NETWORK for flow in run.likelihood)


@dataclass(frozen=True)
class Architecture:
    """The roles of a model's latents and parameters.

    The tensors have one entry for each flat latent, and then one for each flat parameter.

    Attributes:
        sizes: For a weight or a bias, 1/√fan-in, over any factor that the model multiplies it by.
            Zero for anything else.
        centres: One for the gain of a normalisation layer, and zero for a weight or a bias. NaN
            for anything else.
        outside: Where each latent lies that no layer depends on.
        noise: Where each latent or parameter lies that sets an observed site's spread alone.
        of_priors: Where each one lies that acts only through the priors of others.
        priors: Each latent's prior, at the starting point.
        trained: The latents for which the model gives values to start from, as `lift` does.
    """

    sizes: Tensor
    centres: Tensor
    outside: dict[str, slice]
    noise: dict[str, slice]
    of_priors: dict[str, slice]
    priors: dict[str, Any]
    trained: set[str]

    @classmethod
    def of(cls, target: Target) -> "Architecture":
        with torch.enable_grad():
            run = _Run(target)
            sizes, centres = run.sizes_and_centres()
        inside = run.flows.found.inside
        reached = {name for flow in run.likelihood for name in flow.sources}
        spreads = {name for flow in run.likelihood if not flow.has_data for name in flow.sources}
        rest = {name: place for name, place in _places(run.leaves).items() if name not in inside}
        sites = [run.trace.nodes[name] for name in target.latents.sites]
        priors = map(run.flows.flow, tensors_in(site["fn"] for site in sites))
        hyper = {name for flow in priors for name in flow.sources} - reached
        return cls(
            sizes,
            centres,
            {name: place for name, place in rest.items() if name in target.latents.sites},
            {name: place for name, place in rest.items() if name in spreads},
            {name: place for name, place in rest.items() if name in hyper},
            {site["name"]: site["fn"] for site in sites},
            {site["name"] for site in sites if INITIAL_VALUE in site["infer"]},
        )


class _Run:
    """One run of the model on a batch, with the flow of each tensor.

    Attributes:
        leaves: The unconstrained latents, then the parameters.
        likelihood: The flows of the arguments of the observed sites' distributions.
    """

    def __init__(self, target: Target) -> None:
        self.like, latents = target.start, target.latents
        parts = latents.layout.unflatten(target.start)
        self.leaves = {name: part.detach().requires_grad_() for name, part in parts.items()}
        self.leaves.update(target.live_params)
        self.flows = Dataflow()
        for name, leaf in self.leaves.items():
            self.flows.mark(leaf, Flow.of_source(name))
        with forked_rng(self.like.device), unvalidated(), evaluation_mode(target.model):
            call = next(target.data.stream(torch.Generator("cpu").manual_seed(0)))
            for tensor in call.tensors():
                self.flows.mark(tensor, Flow(has_data=tensor.dim() > 0))
            with self.flows:
                values = {name: self._value(site) for name, site in latents.sites.items()}
                self.trace = trace_at(target.model, values, call)
        observed = (s for s in sample_sites(self.trace) if s["is_observed"] and not is_derived(s))
        self.likelihood = [*map(self.flows.flow, tensors_in(site["fn"] for site in observed))]

    def _value(self, site: LatentSite) -> Tensor:
        leaf, transform = self.leaves[site.name], biject_to(site.support)
        value = transform(leaf).to(site.value.dtype)
        if value is not leaf and (transform(torch.full_like(leaf, -5.0)) < 0).any():
            self.flows.mark(value, Flow.of_source(site.name))  # A bounded weight is a weight too.
        return value

    def sizes_and_centres(self) -> tuple[Tensor, Tensor]:
        places, found = _places(self.leaves), self.flows.found
        sizes = self.like.new_zeros(sum(leaf.numel() for leaf in self.leaves.values()))
        centres, seen = torch.full_like(sizes, math.nan), {}

        def assign(tensor: Tensor, size: float, centre: float = 0.0) -> None:
            key = (tensor.data_ptr(), tensor.shape)  # A loop over time uses one matrix many times.
            if key not in seen:
                seen[key] = tensor
                for name, gain in self._gains(tensor):
                    is_new = (gain > 0) & centres[places[name]].isnan()
                    sizes[places[name]][is_new] = size / gain[is_new]
                    centres[places[name]][is_new] = centre / gain[is_new]

        for layer in found.layers:
            size = 1.0
            for weight, fan_in in layer.weights:
                size = min(1.0, 1 / (math.sqrt(fan_in) * layer.factor))
                assign(weight, size / max(layer.input_size, 1.0))
            for bias in layer.biases:
                assign(bias, size)
        for gain in found.gains:
            assign(gain, 0.0, 1.0)
        for shift in found.shifts:
            assign(shift, 0.0)
        return sizes, centres

    def _gains(self, tensor: Tensor) -> Iterable[tuple[str, Tensor]]:
        """How fast `tensor` moves with each entry of the latents and parameters that it is made of.

        So a weight may be a slice of a longer vector, or a standard normal times a scale.
        """
        names = [name for name in self.flows.flow(tensor).signed if name in self.leaves]
        if not (names and tensor.requires_grad):
            return []
        leaves = [self.leaves[name] for name in names]
        found = torch.autograd.grad(tensor.sum(), leaves, retain_graph=True, allow_unused=True)
        pairs = zip(names, found, strict=True)
        return [(name, g.abs().reshape(-1).to(self.like)) for name, g in pairs if g is not None]


def _places(tensors: Mapping[str, Tensor]) -> dict[str, slice]:
    places, start = {}, 0
    for name, tensor in tensors.items():
        places[name] = slice(start, start := start + tensor.numel())
    return places

"""Whether a model is a neural network, and what each of its latents does there.

One run shows both. It follows which latents each tensor comes from and how deep it lies. To size
the weights it cuts the computation between layers, and feeds each layer standard normal inputs.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import AffineTransform, Distribution, biject_to
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..core.layout import FlatLayout
from ..core.randomness import forked_rng
from ..core.validation import unvalidated
from .log_joint import trace_at
from .serving import evaluation_mode
from .sites import INITIAL_VALUE, is_derived, sample_sites, unwrapped
from .target import Target

_names = str.split

# Operations, by the name that torch gives them, less any underscores at either end.
_LAYERS = ("linear", "bilinear", "conv1d", "conv2d", "conv3d", "conv_transpose")
_PRODUCTS = _names("matmul rmatmul mm bmm mv dot inner einsum tensordot addmm addmv baddbmm")
#: These hold several layers, and the nonlinearities between them.
_BLOCKS = ("lstm", "gru", "rnn_", "multi_head_attention")
_NORMS = _names("batch_norm layer_norm group_norm instance_norm rms_norm")
_ACTIVATIONS = _names("relu relu6 leaky_relu prelu tanh hardtanh gelu silu mish elu selu hardswish")
#: Statistical models apply these to a scaled or looked-up value, so they count only after a layer.
_CURVES = _names("sigmoid softplus sin cos erf celu glu softsign clamp clamp_min clip maximum")
#: These end a layer without making a hidden one.
_LINKS = _names("exp softmax log_softmax square pow")
#: Likelihoods of labels, and of real numbers that have a location.
_LABELS = _names("Categorical OneHotCategorical Bernoulli")
_LOCATED = _names("Normal StudentT Laplace Cauchy")

#: How far data have come: not at all, as they are, through a layer, a nonlinearity, and a layer.
_NONE, _ROWS, _LAYER, _HIDDEN, _NETWORK = range(5)

#: The typical size of a bias, and of anything that no layer gives a size, such as a log scale.
PLAIN_SIZE = 0.3
#: Random projections that measure how much a layer's outputs move with its weights.
PROBES = 8


def is_network(target: Target) -> bool:
    """Whether data reach an observed site through weighted layers, with a nonlinearity between."""
    with torch.no_grad():
        run = _Run(target)
    return any(run.flow(tensor).depth == _NETWORK for tensor in run.outputs())


@dataclass(frozen=True)
class Architecture:
    """The roles of a model's latents and parameters.

    The tensors have an entry for each flat latent, and then one for each flat parameter.

    Attributes:
        units: Each one's typical size. A layer's weights of this size give outputs of size one, or
            of the targets' size in the last layer. It is at most the prior's standard deviation.
        means: What a fresh weight starts around. NaN for anything that keeps its own start.
        weights: The latents that are a layer's weights or biases.
        outside: The latents that no layer depends on.
        noise: Those, and the parameters, that set an observed site's spread alone, each with 1 if
            the spread grows with it and -1 if it falls.
        of_priors: Those that act only through the priors of others.
        offsets: The last layer's biases, if the targets are real numbers.
        logits: The last layer's weights and biases, if the targets are labels.
        is_trained: Whether the model gives trained weights to start from, as `lift` does.
    """

    layout: FlatLayout
    units: Tensor
    means: Tensor
    weights: set[str]
    outside: set[str]
    noise: dict[str, float]
    of_priors: set[str]
    offsets: set[str]
    logits: set[str]
    is_trained: bool

    @classmethod
    @torch.enable_grad()
    def of(cls, target: Target) -> "Architecture":
        run, latents = _Run(target), set(target.latents.sites)
        layout = FlatLayout({name: leaf.shape for name, leaf in run.leaves.items()})
        units, offsets = run.sizes(layout)
        weights = {name for name, part in layout.unflatten(units).items() if part.any()}
        means, units = torch.full_like(units, math.nan), units.where(units > 0, PLAIN_SIZE)
        sites = [run.trace.nodes[name] for name in target.latents.sites]
        for site in sites:
            name, (mean, spread) = site["name"], _mean_and_spread(site["fn"], units)
            layout.unflatten(units)[name].clamp_(max=spread)
            # A prior whose mean differs from weight to weight is centred on weights to start from.
            if name in weights and INITIAL_VALUE not in site["infer"] and mean.min() == mean.max():
                layout.unflatten(means)[name].copy_(mean.where(mean != 0, name in run.gains))
        flows = [run.flow(tensor) for tensor in run.outputs()]
        inside = _sources(flow for flow in flows if flow.depth >= _LAYER) | weights
        spreads = _sources(flow for flow in flows if flow.depth == _NONE) - inside
        priors = _sources(map(run.flow, _tensors(site["fn"] for site in sites)))
        return cls(
            layout,
            units,
            means,
            weights & latents,
            latents - inside,
            {name: run.widening(name) for name in run.leaves if name in spreads},
            {*priors} - _sources(flows) - {""},
            offsets,
            run.logits() & weights,
            any(INITIAL_VALUE in site["infer"] for site in sites),
        )

    def mask(self, names: Iterable[str]) -> Tensor:
        """One at the entries of these latents and parameters, and zero elsewhere."""
        return self.layout.mask(names, self.units)


class _Flow(NamedTuple):
    """The latents and parameters behind a tensor, and those not made positive on the way."""

    sources: frozenset[str] = frozenset()
    signed: frozenset[str] = frozenset()
    depth: int = _NONE

    @property
    def is_weight(self) -> bool:
        return bool(self.signed) and self.depth == _NONE


class _Run(TorchFunctionMode):
    """One run of the model on a batch. With gradients on, it is cut into layers.

    Attributes:
        leaves: The unconstrained latents, then the parameters.
        ends: The outputs of each layer, in order.
        multipliers: The leaves that multiply data, where a bias is added.
        gains: The multipliers of normalisation layers.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        parts = target.latents.layout.unflatten(target.start)
        self.leaves = {name: part.detach().requires_grad_() for name, part in parts.items()}
        self.leaves.update(target.live_params)
        self.ends: list[Tensor] = []
        self.multipliers, self.gains, self._fixed_sizes = set[str](), set[str](), dict[str, float]()
        self._flows, self._like, values = WeakIdKeyDictionary(), target.start, {}
        for name, leaf in self.leaves.items():
            self._flows[leaf] = _Flow(frozenset([name]), frozenset([name]))
        for name, site in target.latents.sites.items():
            leaf, transform = self.leaves[name], biject_to(site.support)
            values[name], flow = transform(leaf).to(site.value.dtype), self.flow(leaf)
            is_signed = (transform(torch.full_like(leaf, -5.0)) < 0).any()
            self._flows[values[name]] = flow if is_signed else _Flow(flow.sources)
        with forked_rng(self._like.device), unvalidated(), evaluation_mode(target.model):
            call = target.data.example()
            for tensor in call.tensors():
                self._flows[tensor] = _Flow(depth=_ROWS if tensor.dim() else _NONE)
            with self:
                self.trace = trace_at(target.model, values, call)
        sites = sample_sites(self.trace)
        self.observed = [site for site in sites if site["is_observed"] and not is_derived(site)]

    def flow(self, tensor: Tensor) -> _Flow:
        """A frozen parameter is a weight without a name. Other unknown tensors are constants."""
        nameless = frozenset([""] * isinstance(tensor, nn.Parameter))
        return self._flows.get(tensor, _Flow(nameless, nameless))

    def outputs(self) -> list[Tensor]:
        """The arguments of the observed sites' distributions."""
        return list(_tensors(site["fn"] for site in self.observed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        inputs = list(_tensors([*args, *kwargs.values()]))
        if name in ("to", "type_as") or name.endswith("_as"):  # The rest give a shape or a type.
            inputs = inputs[:1]
        flow, is_cut = self._after(name, inputs)
        result = func(*map(self._cut, args) if is_cut else args, **kwargs)
        if not (name.startswith("new_") or name.endswith("_like")):
            for n, tensor in enumerate(_tensors([args[0] if name == "setitem" else result])):
                self._flows[tensor] = self.flow(inputs[n]) if name == "broadcast_tensors" else flow
        return result

    def _after(self, name: str, inputs: list[Tensor]) -> tuple[_Flow, bool]:
        """The flow of an operation's result, and whether a layer ends at its inputs."""
        flows = [self.flow(tensor) for tensor in inputs]
        signed = frozenset().union(*(flow.signed for flow in flows))
        sources, depth = _sources(flows), max((flow.depth for flow in flows), default=_NONE)
        weights = [tensor for tensor in inputs if self.flow(tensor).is_weight]
        is_product = name in _PRODUCTS or name.startswith(_LAYERS)
        if weights and (is_product or (name in ("mul", "rmul", "outer") and depth)):
            self.multipliers |= self.flow(max(weights, key=Tensor.numel)).signed
        if name.startswith(_BLOCKS) or name in _NORMS:
            for weight in weights:
                size = weight.shape[-1] ** -0.5 if weight.dim() > 1 else PLAIN_SIZE / 3
                self._fixed_sizes |= dict.fromkeys(self.flow(weight).signed, size)
            if name in _NORMS and weights:
                self.gains |= self.flow(weights[0]).signed
            return _Flow(sources, signed, depth if name in _NORMS else _NETWORK), True
        if is_product:
            # A lifted network's fixed layers hold weights that look like constants.
            if name.startswith(_LAYERS) or 0 < len(weights) < len(inputs):
                depth = _NETWORK if depth >= _HIDDEN else _LAYER
            return _Flow(sources, signed, depth), True
        if name in ("mul", "rmul") and depth == _HIDDEN and any(w.numel() > 1 for w in weights):
            return _Flow(sources, signed, _NETWORK), True
        is_layered = depth >= _LAYER
        if (name in _CURVES and is_layered) or (
            name in _ACTIVATIONS and (is_layered or (depth and sources))
        ):
            return _Flow(sources, signed, max(depth, _HIDDEN)), True
        if name in ("exp", "softplus", "sigmoid", "softmax", "abs") and not depth:
            signed = frozenset()
        return _Flow(sources, signed, depth), name in _LINKS and is_layered

    def _cut(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._cut, value))
        if not (isinstance(value, Tensor) and value.requires_grad and self.flow(value).depth):
            return value
        self.ends.append(value)
        self._flows[noise := torch.randn_like(value)] = self.flow(value)
        return noise

    def sizes(self, layout: FlatLayout) -> tuple[Tensor, set[str]]:
        """The size of each weight, or else zero; and the biases of real-valued targets."""
        sizes, offsets = self._like.new_zeros(layout.size), set[str]()
        parts, wanted = layout.unflatten(sizes), [(end, 1.0) for end in self.ends]
        for name, size in self._fixed_sizes.items():
            parts.get(name, sizes[:0]).fill_(size)
        for site in self.observed:
            fn, targets = unwrapped(site["fn"]), site["value"]
            if type(fn).__name__ in _LOCATED and targets.numel() > 1:
                wanted.append((fn.loc, targets.std().nan_to_num(1).item() or 1.0))
                width = fn.loc.numel() / len(torch.atleast_1d(fn.loc))
                moved = self._moves(fn.loc, self.flow(fn.loc).signed - self.multipliers)
                offsets |= {name for name, part in moved.items() if part.numel() <= width}
        wanted += [(output, 1.0) for output in self.outputs() if self.flow(output).depth]
        for end, size in wanted:
            # A weight may be a slice of a longer vector, or a standard normal times a scale.
            unsized = [name for name in self.flow(end).signed & {*parts} if not parts[name].all()]
            for name, moves in self._moves(end, unsized).items():
                share = 1.0 if name in self.multipliers else PLAIN_SIZE
                # A matrix belongs to one layer, also where a batch leaves some entries unused.
                is_new = (parts[name] == 0) & ((moves > 0) | (moves.dim() > 1))
                parts[name].masked_fill_(is_new, share * size / moves.sum().sqrt().item())
        return sizes, offsets

    def logits(self) -> set[str]:
        """The leaves of the layer that gives labels their logits, with or without a link."""
        fns = (unwrapped(site["fn"]) for site in self.observed)
        if not any(type(fn).__name__ in _LABELS for fn in fns):
            return set()
        moved = {name for output in self.outputs() for name in self._moves(output, self.leaves)}
        return moved or {name for end in self.ends[-1:] for name in self._moves(end, self.leaves)}

    def widening(self, name: str) -> float:
        """1 if the observations' spread grows with this leaf, and -1 if it falls."""
        fns = [unwrapped(site["fn"]) for site in self.observed]
        with suppress(NotImplementedError):
            spreads = [(fn.scale if hasattr(fn, "scale") else fn.variance).sum() for fn in fns]
            leaf = self.leaves[name]
            (slope,) = torch.autograd.grad(spreads, leaf, None, True, allow_unused=True)
            return -1.0 if slope is not None and slope.sum() < 0 else 1.0
        return 1.0

    def _moves(self, end: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
        """The mean square of the derivative of `end`'s entries by each entry of these leaves."""
        leaves = {name: self.leaves[name] for name in sorted(names) if name in self.leaves}
        if not (leaves and end.requires_grad and end.numel()):
            return {}
        totals, noise = dict[str, Any](), torch.Generator("cpu").manual_seed(0)
        for _ in range(PROBES):
            probe = torch.randn(end.shape, generator=noise, device="cpu").to(end)
            found = torch.autograd.grad(end, [*leaves.values()], probe, True, allow_unused=True)
            for name, part in zip(leaves, found, strict=True):
                if part is not None:
                    totals[name] = totals.get(name, 0) + part.to_dense().to(self._like).square()
        count = PROBES * end.numel()
        return {name: total / count for name, total in totals.items() if 0 < total.sum() < math.inf}


def _sources(flows: Iterable[_Flow]) -> frozenset[str]:
    return frozenset().union(*(flow.sources for flow in flows))


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among `values`, and in any lists, tuples and distributions there."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Distribution):
            yield from _tensors([*vars(value).values()])
        elif isinstance(value, AffineTransform):
            yield from _tensors([value.loc, value.scale])


def _mean_and_spread(prior: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """Zero and infinity for a prior that is constrained, or has no moments."""
    with suppress(NotImplementedError):
        if unwrapped(prior).support is torch.distributions.constraints.real:
            mean, spread = (part.detach().to(like) for part in (prior.mean, prior.stddev))
            return mean.nan_to_num(0, 0, 0), spread.nan_to_num(math.inf, math.inf)
    return like.new_zeros(()), like.new_full((), math.inf)

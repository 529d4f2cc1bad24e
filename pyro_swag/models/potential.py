"""The negative log joint and its gradient, as fast functions of one flat vector."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..core.errors import TooLargeError
from ..core.layout import FlatLayout
from ..core.linalg import precise
from ..core.memory import format_bytes
from ..core.validation import unvalidated
from .calls import Arguments, Call
from .contexts import seeded
from .data import Data
from .log_joint import LogJoint, trace_at
from .params import live_params
from .sites import Latents, Model
from .tracing import TracedGradient

MAX_HESSIAN_SIZE = 5000
_MAX_GRAPHS = 6
_POINT_ELEMENTS = 1 << 22
_PLAIN = (int, float, bool, str, type(None))


class Potential:
    """U(z) = −log p(z, data), over the flat unconstrained latents z.

    Gradients have `size` entries for the latents, then `params_size` for the model's own
    parameters, whose values are read from the model.
    """

    def __init__(
        self, model: Model, latents: Latents, arguments: Arguments, compile: bool = False
    ) -> None:
        self.latents, self.compile = latents, compile
        self.start = latents.initial()
        self.size = latents.layout.size
        trace = trace_at(model, latents.constrain(self.start), arguments.first())
        self.params = live_params(trace)
        self._params_layout = FlatLayout({name: t.shape for name, t in self.params.items()})
        self.params_size = self._params_layout.size
        self.log_joint = LogJoint(model, latents, trace)
        self.data = Data(self.log_joint, arguments)
        self._graphs: dict[Any, TracedGradient] = {}
        self._last: tuple[Call, TracedGradient, list[Tensor]] | None = None

    @property
    def fallback(self) -> str | None:
        """Why the model runs eagerly, if it does."""
        return next((graph.fallback for graph in self._graphs.values() if graph.fallback), None)

    @property
    def compile_seconds(self) -> float:
        return sum(graph.compile_seconds for graph in self._graphs.values())

    def on(self, data: Data) -> "Potential":
        """The same model on other data."""
        other = object.__new__(Potential)
        vars(other).update(vars(self), data=data, compile=False, _graphs={}, _last=None)
        return other

    def get_params(self) -> Tensor:
        parts = [tensor.detach().reshape(-1).to(self.start) for tensor in self.params.values()]
        return torch.cat([self.start[:0], *parts])

    def set_params(self, flat: Tensor) -> None:
        if self.params_size:
            for name, value in self._params_layout.unflatten(flat).items():
                self.params[name].data.copy_(value)

    def gradient(self, point: Tensor, call: Call) -> Tensor:
        """The gradient as estimated from one call. Grad mode must be off."""
        graph, tensors = self._graph(call)
        return graph.gradient(point, *tensors)

    @torch.no_grad()
    def full(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """U and its gradient over all the data, in float64, at each row of `points`."""
        points = points.to(self.start)
        losses = precise(points.new_zeros(len(points)))
        gradients = losses.new_zeros(len(points), self.size + self.params_size)
        step = max(1, _POINT_ELEMENTS // gradients.shape[1])
        for call in self.data.epoch:
            graph, tensors = self._graph(call)
            for start in range(0, len(points), step):
                rows = slice(start, start + step)
                loss, gradient = graph.each(points[rows], tensors, call.seed)
                losses[rows].add_(loss.to(losses), alpha=call.weight)
                gradients[rows].add_(gradient.to(losses), alpha=call.weight)
        return losses, gradients

    def value(self, point: Tensor) -> Tensor:
        """U over all the data, differentiable by autograd."""
        terms = [call.weight * self.log_joint(point, call) for call in self.data.epoch]
        return -torch.stack(terms).sum().to(point.dtype)

    def check_hessian_size(self) -> None:
        if self.size > MAX_HESSIAN_SIZE:
            raise TooLargeError(
                f"A dense Hessian of {self.size:,} latents needs {format_bytes(8 * self.size**2)}, "
                f"and the limit is {MAX_HESSIAN_SIZE:,} latents. Use AutoSWAG or a low-rank SVI "
                "guide, or NetworkLaplace for a network."
            )

    def hessian(self, point: Tensor) -> Tensor:
        """The exact Hessian of U over all the data, in float64."""
        self.check_hessian_size()
        total = precise(self.start.new_zeros(self.size, self.size))
        for call in self.data.epoch:
            with torch.enable_grad(), unvalidated(), seeded(call.seed, self.start.device):
                variable = point.detach().to(self.start).requires_grad_()
                loss = -call.weight * self.log_joint(variable, call)
                (gradient,) = torch.autograd.grad(loss, variable, create_graph=True)
                for row, entry in zip(total, gradient, strict=True):
                    (second,) = torch.autograd.grad(
                        entry, variable, retain_graph=True, materialize_grads=True
                    )
                    row += second.to(row)
        return (total + total.T) / 2

    def _graph(self, call: Call) -> tuple[TracedGradient, list[Tensor]]:
        if self._last is not None and self._last[0] is call:
            return self._last[1:]
        leaves, layout = tree_flatten((call.args, call.kwargs, call.indices, call.masks))
        tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
        # Everything but the tensors' values is built into a graph, so it belongs in the key.
        key = (layout, *call.scales.items(), *map(_signature, leaves))
        graph = self._graphs.get(key)
        if graph is None:
            function = self._function(call, leaves, layout)
            if len(self._graphs) < _MAX_GRAPHS:
                graph = TracedGradient(function, [self.start, *tensors], self.compile)
                self._graphs[key] = graph
            else:
                graph = TracedGradient(function, None)
        self._last = (call, graph, tensors)
        return graph, tensors

    def _function(self, call: Call, leaves: list[Any], layout: Any) -> Callable:
        def loss_and_gradient(point: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
            given = iter(tensors)
            filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs, indices, masks = tree_unflatten(filled, layout)
            bound = replace(call, args=args, kwargs=kwargs, indices=indices, masks=masks)
            with torch.enable_grad(), unvalidated():
                variables = [point.detach().requires_grad_(), *self.params.values()]
                loss = -self.log_joint(variables[0], bound)
                parts = torch.autograd.grad(loss, variables, materialize_grads=True)
            if len(parts) == 1:
                return loss.detach(), parts[0]
            return loss.detach(), torch.cat([part.reshape(-1).to(point) for part in parts])

        return loss_and_gradient


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device, leaf.is_contiguous()
    return (type(leaf), leaf) if isinstance(leaf, _PLAIN) else id(leaf)

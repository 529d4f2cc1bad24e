"""Replaying a function as a graph of tensor operations, without its Python."""

import time
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.errors import SWAGError
from .contexts import forked_rng, quiet_vmap, seeded
from .graph_passes import bytes_computed, for_vmap, keep_last_output, simplify, with_direct_calls

Function = Callable[..., Sequence[Tensor]]
_CHECKED_CALLS = 2
_CHECK_EVERY = 500
_VECTORISED_BYTES = 32 << 20


class TracedGradient:
    """Runs a function that returns a loss and its gradient as a graph, while the two agree.

    Random torch operations and the tensors that the function closes over stay live in the graph.
    Python's and NumPy's randomness and other Python state would be frozen, so the graph is
    compared with the function at its first calls, and now and then after.

    Args:
        inputs: Example inputs, the point first. With None the function is not traced.

    Attributes:
        fallback: Why the function runs eagerly, or None while the graph serves.
        compile_seconds: Time spent compiling.
    """

    def __init__(
        self, function: Function, inputs: Sequence[Tensor] | None, compile: bool = False
    ) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        self.function = function
        self.fallback: str | None = None
        self.compile_seconds = 0.0
        self._calls = 0
        if inputs is None:
            self.fallback = "its arguments take too many forms"
            return
        try:
            with forked_rng(inputs[0].device), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # Copies, because one tensor passed twice would be traced as a single input.
                graph = simplify(make_fx(function)(*(t.detach().clone() for t in inputs)))
        except SWAGError:
            raise
        except Exception as error:
            reads_value = "get value out of a tracing tensor" in str(error)
            cause = "it branches on a tensor's value" if reads_value else str(error)[:160]
            self.fallback = f"it cannot be traced: {cause}"
            return
        self._chunk = _VECTORISED_BYTES // max(bytes_computed(graph), 1)
        self._batchable: Function = for_vmap(graph).forward
        self._both: Function = with_direct_calls(graph).forward
        gradient = keep_last_output(graph)
        self._gradient = (
            self._compiled(gradient, inputs) if compile else with_direct_calls(gradient).forward
        )

    def gradient(self, *inputs: Tensor) -> Tensor:
        self._check(inputs)
        return (self.function if self.fallback else self._gradient)(*inputs)[-1]

    def each(self, points: Tensor, rest: Sequence[Tensor], seed: int | None) -> Sequence[Tensor]:
        """Losses and gradients at each row of `points`, all under one `seed`."""
        self._check((points[0], *rest))
        if not self.fallback and min(self._chunk, len(points)) > 2:
            if (vectorised := self._vectorised(points, rest, seed)) is not None:
                return vectorised
            self._chunk = 1
        results = []
        for point in points:
            with seeded(seed, point.device):
                results.append((self.function if self.fallback else self._both)(point, *rest))
        return [torch.stack(parts) for parts in zip(*results, strict=True)]

    def _check(self, inputs: Sequence[Tensor]) -> None:
        is_due = self._calls < _CHECKED_CALLS or self._calls % _CHECK_EVERY == 0
        self._calls += 1
        if self.fallback or not is_due:
            return
        with forked_rng(inputs[0].device):
            expected = self.function(*inputs)
        with forked_rng(inputs[0].device):
            replayed = self._both(*inputs)
        if not _agree(expected, replayed):
            self.fallback = "it depends on Python or NumPy state that a graph would freeze"

    def _vectorised(
        self, points: Tensor, rest: Sequence[Tensor], seed: int | None
    ) -> Sequence[Tensor] | None:
        """None if `vmap` lacks a rule for some operation."""
        chunk = self._chunk if self._chunk < len(points) else None
        run = torch.vmap(
            lambda point: self._batchable(point, *rest), randomness="same", chunk_size=chunk
        )
        try:
            with quiet_vmap(), seeded(seed, points.device):
                return run(points)
        except RuntimeError:
            return None

    def _compiled(self, graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Function:
        began = time.perf_counter()
        was_on = torch.distributions.Distribution._validate_args
        compiled = torch.compile(graph, dynamic=False, fullgraph=True)
        with forked_rng(inputs[0].device):
            compiled(*inputs)
        torch.distributions.Distribution.set_default_validate_args(was_on)
        self.compile_seconds = time.perf_counter() - began
        return compiled


def _agree(expected: Sequence[Tensor], found: Sequence[Tensor]) -> bool:
    slacks = [1e-5 * float(want.nan_to_num(0, 0, 0).abs().max()) for want in expected]
    return all(
        torch.allclose(got, want, rtol=0, atol=slack, equal_nan=True)
        for want, got, slack in zip(expected, found, slacks, strict=True)
    )

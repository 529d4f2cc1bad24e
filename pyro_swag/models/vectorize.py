"""Running a Pyro program for many draws at once, or in a loop where that cannot be done."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.memory import check_memory
from ..core.private import is_view, quiet_vmap
from ..core.randomness import forked_rng
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated, validated
from .contexts import watch_generators

Values = Mapping[Any, Tensor]
DEFAULT_MAX_BYTES = 128 << 20
_EMPTIES = {torch.empty, torch.empty_like, Tensor.new, Tensor.new_empty}


class DrawMapper:
    """Maps `program`, a function from site values to named tensors, over draws.

    `torch.vmap` shows the program one draw's shapes, so it needs no care for broadcasting. The
    program is first run twice, to size the chunks, and to find state or randomness from outside
    torch, which `vmap` would repeat in every draw.

    Attributes:
        fallback: Why the draws ran in a loop, or None if they were vectorised.
    """

    @one_at_a_time()
    def __init__(
        self,
        program: Callable[[Values], Values],
        example: Values,
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        self.program = program
        self.fallback: str | None = None
        self.device = _device_of(example, torch.get_default_device())
        with torch.no_grad(), poutine.block(), validated():
            with forked_rng(self.device):
                self.example = program(example)
            if (device := _device_of(self.example, self.device)) != self.device:
                self.device = device  # Only now is it known whose random stream to repeat.
                with forked_rng(device):
                    self.example = program(example)
            has_drawn = watch_generators(program)
            with forked_rng(self.device), ByteCounter(example) as counter:
                again = program(example)
        self.chunk = max(1, max_bytes // max(counter.total, 1))
        if has_drawn() or not _same(self.example, again):
            self.fallback = "it keeps state, or draws random numbers outside torch"

    @one_at_a_time()
    @torch.no_grad()
    def __call__(self, count: int, inputs: Callable[[slice], Values]) -> dict[Any, Tensor]:
        """Results for `count` draws, whose values `inputs` gives a chunk at a time."""
        size = count * sum(value.nbytes for value in self.example.values())
        check_memory(size, self.device, f"Holding {count:,} draws", "Ask for fewer draws or sites.")
        results = {key: value.new_empty(count, *value.shape) for key, value in self.example.items()}
        for start in range(0, count, self.chunk):
            rows = slice(start, min(start + self.chunk, count))
            values = inputs(rows)
            with poutine.block(), validated():
                if self.fallback is None:
                    self._vectorized(values, rows, results)
                for row in range(rows.start, rows.stop) if self.fallback else ():
                    one = self.program({name: value[row - start] for name, value in values.items()})
                    for key, result in results.items():
                        result[row] = one[key]
        return results

    def _vectorized(self, values: Values, rows: slice, results: dict[Any, Tensor]) -> None:
        def run(marker: Tensor, *tensors: Tensor) -> list[Tensor]:
            with _BatchedSampling(marker):
                one = self.program(dict(zip(values, tensors, strict=True)))
            return [one[key] for key in results]

        try:
            with unvalidated(), quiet_vmap():
                markers = torch.zeros(rows.stop - rows.start, device=self.device)
                parts = torch.vmap(run, randomness="different")(markers, *values.values())
        except (RuntimeError, TypeError, ValueError) as error:
            self.fallback = str(error).partition(". ")[0][:200]
            return
        for result, part in zip(results.values(), parts, strict=True):
            result[rows] = part


class _BatchedSampling(Messenger):
    """Distributions fill a new tensor in place, which `vmap` allows only if it is batched."""

    def __init__(self, marker: Tensor) -> None:
        super().__init__()
        self.marker = marker

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if msg["value"] is None and not msg["done"] and not site_is_subsample(msg):
            with _BatchedEmpties(self.marker):
                value = msg["fn"](*msg["args"], **msg["kwargs"])
            # A scalar on the CPU mixes with any device, but a batch of them does not.
            is_scalar = isinstance(value, Tensor) and not value.dim()
            msg["value"] = value.to(self.marker.device) if is_scalar else value


class _BatchedEmpties(TorchFunctionMode):
    def __init__(self, marker: Tensor) -> None:
        super().__init__()
        self.marker = marker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.binomial:  # Its batching rule warns unless both arguments are batched.
            args = [arg + self.marker.to(arg) for arg in args]
        result = func(*args, **(kwargs or {}))
        if func not in _EMPTIES:
            return result
        return self.marker.new_zeros(result.shape, dtype=result.dtype, device=result.device)


class ByteCounter(TorchFunctionMode):
    """Adds up the tensors that one run makes: a bound on the memory that each draw needs."""

    def __init__(self, inputs: Values | None = None) -> None:
        super().__init__()
        self.total = sum(value.nbytes for value in (inputs or {}).values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.layout == torch.strided and not is_view(result):
            self.total += result.nbytes
        return result


def _same(first: Values, second: Values) -> bool:
    return first.keys() == second.keys() and all(
        value.shape == second[key].shape
        and torch.allclose(value.float(), second[key].float(), rtol=1e-4, equal_nan=True)
        for key, value in first.items()
    )


def _device_of(values: Values, otherwise: torch.device) -> torch.device:
    """The accelerator, if any value is on one: scalars beside it may be on the CPU."""
    return next((value.device for value in values.values() if not value.is_cpu), otherwise)

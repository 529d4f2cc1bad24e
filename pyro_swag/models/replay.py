"""A model's loss and gradient on one form of batch, replayed from a graph where that is safe."""

import time
from collections.abc import Callable, Sequence

import pyro
import torch
from torch import Tensor

from ..core import private
from ..core.errors import SWAGError
from . import passes
from .contexts import forked_rng, seeded
from .recording import Recording, UnsafeGraph

#: A graph cannot see plain Python state, such as a counter, so it is compared with the model at
#: its first replays, and then rarely enough to cost a few percent.
FIRST_CHECKED_REPLAYS = 2
REPLAYS_BETWEEN_CHECKS = 500
#: A replay runs the same kernels, so it differs by rounding alone: some 100 float32 steps.
REPLAY_TOLERANCE = 1e-5
#: Points are vectorised in chunks whose intermediate results about fit a processor's cache.
VECTORISED_BYTES = 32 << 20
#: With fewer points than this, `vmap`'s overhead exceeds a loop's.
FEWEST_VECTORISED_POINTS = 3

Function = Callable[..., Sequence[Tensor]]
#: Which results are wanted.
Outputs = tuple[int, ...]
LOSS, GRADIENT, BOTH = (0,), (1,), (0, 1)


class Replay:
    """Gives the results of `eager` from the graph that `record` makes, or by calling it.

    Args:
        eager: Takes the outputs that are wanted, the point, and then the other inputs.
        record: Records `eager`, or raises `UnsafeGraph`.

    Attributes:
        fallback: Why the model runs eagerly, or None while the graph serves.
        compile_seconds: Time spent compiling.
    """

    def __init__(self, eager: Function, record: Callable[[], Recording], compile: bool) -> None:
        self.eager, self.compile = eager, compile
        self.fallback: str | None = None
        self.compile_seconds = 0.0
        self._functions: dict[tuple[Outputs, bool], Function] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._replays = 0
        try:
            self._recording = record()
            passes.simplify(self._recording)
            self._chunk = VECTORISED_BYTES // max(passes.bytes_computed(self._recording), 1)
            self._versions = [(t, private.version(t)) for t in self._recording.closed_over]
        except SWAGError:
            raise
        except Exception as error:  # If the fault is the model's own, running it will say so.
            cause = str(error) if isinstance(error, UnsafeGraph) else repr(error)[:160]
            self.fallback = f"it cannot be traced: {cause}"

    def changed(self) -> list[Tensor]:
        """The tensors that the graph took to be constant, and that have been written to since."""
        return [tensor for tensor, version in self._versions if private.version(tensor) != version]

    def one(self, outputs: Outputs, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._check(inputs)
        if self.fallback:
            return self.eager(outputs, *inputs)
        if self.compile and outputs == GRADIENT and (outputs, False) not in self._functions:
            self._functions[outputs, False] = self._compiled(inputs)
        return self._function(outputs, False)(*inputs)

    def many(
        self,
        outputs: Outputs,
        batched: Sequence[Tensor],
        shared: Sequence[Tensor],
        seed: int | None,
    ) -> Sequence[Tensor] | None:
        """Results for each row of the `batched` inputs, or None if they need a loop."""
        count = len(batched[0])
        if self.fallback or min(self._chunk, count) < FEWEST_VECTORISED_POINTS:
            return None
        function = self._function(outputs, True)
        run = torch.vmap(lambda *rows: function(*rows, *shared), randomness="same")
        try:
            self._check([*(tensor[0] for tensor in batched), *shared])
            if self.fallback:
                return None
            parts = []
            for start in range(0, count, self._chunk):
                rows = [tensor[start : start + self._chunk] for tensor in batched]
                with private.quiet_vmap(), seeded(seed, batched[0].device):
                    parts.append(run(*rows))
        except Exception:  # Either vmap lacks a rule, or a point fails. A loop tells which.
            return None
        return parts[0] if len(parts) == 1 else [*map(torch.cat, zip(*parts, strict=True))]

    def stop_vectorising(self) -> None:
        self._chunk = 1

    def _function(self, outputs: Outputs, for_vmap: bool) -> Function:
        if (outputs, for_vmap) not in self._functions:
            kept = passes.keeping(self._recording, outputs)
            kept = passes.for_vmap(kept) if for_vmap else kept
            self._functions[outputs, for_vmap] = passes.as_function(kept)
        return self._functions[outputs, for_vmap]

    def _check(self, inputs: Sequence[Tensor]) -> None:
        """Compare the graph with the model now and then, for the sake of plain Python state."""
        number, self._replays = self._replays, self._replays + 1
        is_due = number < FIRST_CHECKED_REPLAYS or not number % REPLAYS_BETWEEN_CHECKS
        if self.fallback or not is_due:
            return
        with forked_rng(inputs[0].device):
            expected = self.eager(BOTH, *inputs)
        try:
            with forked_rng(inputs[0].device):
                agrees = all(map(_agree, expected, self._function(BOTH, False)(*inputs)))
        except Exception as error:
            self.fallback = f"its graph cannot be replayed: {repr(error)[:160]}"
            return
        if not agrees:
            self.fallback = "it depends on Python state that a graph would freeze"

    def _compiled(self, inputs: Sequence[Tensor]) -> Function:
        began = time.perf_counter()
        module = passes.as_module(passes.keeping(self._recording, GRADIENT))
        is_validating = pyro.settings.get("validate_distributions_torch")  # Compiling turns it off.
        compiled = torch.compile(module, dynamic=False, fullgraph=True)
        with forked_rng(inputs[0].device):
            compiled(*inputs)
        torch.distributions.Distribution.set_default_validate_args(is_validating)
        self.compile_seconds = time.perf_counter() - began
        return compiled


def _agree(expected: Tensor, found: Tensor) -> bool:
    slack = REPLAY_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=slack, equal_nan=True)

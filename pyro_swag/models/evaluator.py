"""The negative log joint of one batch, at one point or many, whether or not the model fails."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core import private
from ..core.errors import SWAGError
from ..core.randomness import forked_rng, seeded
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated
from . import passes
from .calls import Call
from .contexts import without_cudnn
from .log_joint import LogJoint
from .params import Params, lent
from .recording import Recording, UnsafeGraph, record

#: Full and last batches, for training, held-out and whole data, with two to spare. Arguments of
#: more forms than this would spend longer on recording than replaying saves.
MAX_GRAPHS = 8

_PLAIN = (int, float, bool, str, type(None))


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
#: After this many calls at one number of points, the operations that `vmap` issues are recorded in
#: their turn. That costs some thirty calls, and saves over half of each later one in a small model.
CALLS_UNDER_VMAP = 20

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
    """

    def __init__(self, eager: Function, record: Callable[[], Recording]) -> None:
        self.eager = eager
        self.fallback: str | None = None
        self._functions: dict[tuple[Outputs, bool], Function] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._replays = 0
        self._batched: dict[Any, Function] = {}
        self._calls: Counter[Any] = Counter()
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
        try:
            self._check([*(tensor[0] for tensor in batched), *shared])
            if self.fallback:
                return None
            parts = []
            for start in range(0, count, self._chunk):
                # Copies, so that every call has the memory layout of the one that is recorded.
                slices = (tensor[start : start + self._chunk] for tensor in batched)
                rows = [part.clone(memory_format=torch.contiguous_format) for part in slices]
                with seeded(seed, batched[0].device):
                    parts.append(self._vectorised(outputs, rows, shared))
        except Exception:  # Either vmap lacks a rule, or a point fails. A loop tells which.
            return None
        return parts[0] if len(parts) == 1 else [*map(torch.cat, zip(*parts, strict=True))]

    def stop_vectorising(self) -> None:
        self._chunk = 1

    def _vectorised(
        self, outputs: Outputs, rows: list[Tensor], shared: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        key = outputs, len(rows), len(rows[0])
        if key in self._batched:
            with torch.inference_mode():
                return self._batched[key](*rows, *shared)
        dims = (0,) * len(rows) + (None,) * len(shared)
        run = torch.vmap(self._function(outputs, True), dims, randomness="same")
        self._calls[key] += 1
        with private.quiet_vmap():
            if self._calls[key] == CALLS_UNDER_VMAP:
                inputs = [tensor.detach() for tensor in (*rows, *shared)]
                with suppress(UnsafeGraph), forked_rng(rows[0].device):
                    passes.simplify(recording := record(partial(run, *inputs), inputs))
                    self._batched[key] = passes.as_function(recording)
            return run(*rows, *shared)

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


def _agree(expected: Tensor, found: Tensor) -> bool:
    slack = REPLAY_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=slack, equal_nan=True)


class Evaluator:
    """Keeps a graph for each form that a model's calls take. Grad mode must be off.

    Args:
        fixed: Arguments that are the same in every call, and so are built into the graphs.
        modules: Those that the model runs. Each mix of their modes gets a graph of its own.
    """

    def __init__(
        self,
        log_joint: LogJoint,
        params: Params,
        fixed: Iterable[Tensor],
        modules: Iterable[nn.Module],
    ) -> None:
        self.log_joint, self.params = log_joint, params
        self._modules = list(modules)
        self._modes: list[bool] = []
        self._start = log_joint.latents.initial()
        self._sound = [self._start, *params.split(params.flatten(self._start))]
        self._fixed = {id(tensor): tensor for tensor in fixed}
        #: Tensors that the model closes over and that have been seen to change: inputs too.
        self._changing: list[Tensor] = []
        self._replays: list[tuple[Any, Replay]] = []
        self._overflow: str | None = None
        self._last: tuple[Call, Replay, list[Tensor]] | None = None

    @property
    def fallback(self) -> str | None:
        return next((r.fallback for _, r in self._replays if r.fallback), self._overflow)

    def of(self, log_joint: LogJoint) -> "Evaluator":
        """One like this, for a model with the same latents and parameters."""
        return Evaluator(log_joint, self.params, self._fixed.values(), self._modules)

    def gradient(self, point: Tensor, params: Tensor, call: Call) -> Tensor:
        replay, data = self._replay(call)
        return self._one(replay, GRADIENT, [point, *self.params.split(params)], data)[0][0]

    def each(
        self, outputs: Outputs, points: Tensor, params: Tensor, call: Call
    ) -> Sequence[Tensor]:
        """The results at each row of `points`, all under the call's seed."""
        replay, data = self._replay(call)
        parts, is_shared = self.params.split(params), params.dim() == 1
        batched, shared = ([points], parts + data) if is_shared else ([points, *parts], data)
        if (results := replay.many(outputs, batched, shared, call.seed)) is not None:
            return results
        rows, any_failed = [], False
        for number, point in enumerate(points):
            own = parts if is_shared else [part[number] for part in parts]
            with seeded(call.seed, point.device):
                row, has_failed = self._one(replay, outputs, [point, *own], data)
            rows.append(row)
            any_failed |= has_failed
        if len(points) >= FEWEST_VECTORISED_POINTS and not any_failed:
            replay.stop_vectorising()
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    @contextmanager
    def running(self, parts: Sequence[Tensor]) -> Iterator[None]:
        """The conditions under which the model is differentiated."""
        with (
            one_at_a_time(),
            lent(self.params.live.values(), parts),
            without_cudnn(any(map(_has_no_cudnn_gradient, self._modules))),
            unvalidated(),
        ):
            yield

    def _one(
        self, replay: Replay, outputs: Outputs, variables: list[Tensor], data: list[Tensor]
    ) -> tuple[Sequence[Tensor], bool]:
        """The results at one point, and whether the model raised an error there."""
        try:
            return replay.one(outputs, variables + data), False
        except (SWAGError, MemoryError, torch.OutOfMemoryError, Warning):
            raise
        except Exception:
            pass
        # An error that the starting point meets too is not the point's fault, and is raised here.
        with forked_rng(self._start.device):
            sound = replay.one(outputs, self._sound + data)
        return [torch.full_like(result, math.nan) for result in sound], True

    def _replay(self, call: Call) -> tuple[Replay, list[Tensor]]:
        modes = [module.training for module in self._modules]
        if self._last is None or self._last[0] is not call or modes != self._modes:
            self._modes = modes
            self._last = (call, *self._find(call))
        if changed := self._last[1].changed():
            self._changing = self._changing + changed
            self._replays = []
            self._last = (call, *self._find(call))
        return self._last[1:]

    def _find(self, call: Call) -> tuple[Replay, list[Tensor]]:
        leaves, layout = private.tree_flatten((call.args, call.kwargs, call.indices, call.masks))
        varies = [isinstance(leaf, Tensor) and id(leaf) not in self._fixed for leaf in leaves]
        data = [leaf.detach() for leaf, is_input in zip(leaves, varies, strict=True) if is_input]
        # Everything but the inputs' values is built into a graph, so it belongs in the key.
        signatures = map(_signature, leaves, varies)
        key = (*signatures, *call.scales.items(), call.unscaled, self._modes, layout)
        replay = next((r for known, r in self._replays if known == key), None)
        if replay is None:
            rest = [_INPUT if v else leaf for leaf, v in zip(leaves, varies, strict=True)]
            bind = partial(_bound, replace(call, args=(), kwargs={}), rest, layout)
            has_room = len(self._replays) < MAX_GRAPHS
            recorder = partial(self._record, bind, data) if has_room else _no_room
            replay = Replay(partial(self._eager, bind), recorder)
            if has_room:
                self._replays.append((key, replay))
            else:
                self._overflow = replay.fallback
        return replay, data + self._changing

    def _eager(self, bind: Any, outputs: Outputs, point: Tensor, *rest: Tensor) -> list[Tensor]:
        count = len(self.params.live)
        with self.running(rest[:count]):
            if outputs == LOSS:
                return [-self.log_joint(point, bind(rest[count:]))]
            results = self._loss_and_gradient(point.detach().requires_grad_(), bind(rest[count:]))
        return [results[number] for number in outputs]

    def _record(self, bind: Any, data: list[Tensor]) -> Recording:
        # Copies, so that no two inputs share their memory.
        point, *parts = (tensor.clone() for tensor in self._sound)
        data = [tensor.clone() for tensor in data]
        function = partial(self._loss_and_gradient, point.requires_grad_(), bind(data))
        with self.running(parts), forked_rng(point.device):
            return record(function, [point, *self.params.live.values(), *data, *self._changing])

    def _loss_and_gradient(self, point: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            loss = -self.log_joint(point, call)
            variables = [point, *self.params.live.values()]
            parts = torch.autograd.grad(loss, variables, materialize_grads=True)
        if len(parts) == 1:
            return loss.detach(), parts[0]
        return loss.detach(), torch.cat([part.reshape(-1).to(point) for part in parts])


_INPUT = object()


def _bound(call: Call, leaves: list[Any], layout: Any, data: Sequence[Tensor]) -> Call:
    given = iter(data)
    filled = [next(given) if leaf is _INPUT else leaf for leaf in leaves]
    args, kwargs, indices, masks = private.tree_unflatten(filled, layout)
    return replace(call, args=args, kwargs=kwargs, indices=indices, masks=masks)


def _has_no_cudnn_gradient(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and not module.training


def _no_room() -> Recording:
    raise UnsafeGraph("its arguments take too many forms")


def _signature(leaf: Any, is_input: bool) -> Any:
    if is_input:
        strides = leaf.stride() if leaf.layout == torch.strided else leaf.layout
        return leaf.shape, leaf.dtype, leaf.device, strides
    return (type(leaf), leaf) if isinstance(leaf, _PLAIN) else id(leaf)

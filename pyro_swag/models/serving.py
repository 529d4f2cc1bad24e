"""How a network with dropout or BatchNorm predicts, once it has been trained."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..core.errors import StateError
from ..core.linalg import working_dtype
from ..core.validation import unvalidated
from ..networks.batchnorm import batchnorm_layers
from .calls import Call
from .contexts import forked_rng
from .evaluation_mode import evaluation_mode
from .log_joint import Bind, trace_at
from .refresh_rows import REFRESH_ROWS, call_from_state, call_state, moved_like, refresh_calls
from .sites import Model
from .target import Target


@dataclass(frozen=True)
class Serving:
    """Runs a model in eval mode, with BatchNorm statistics that belong to the weights in use.

    Attributes:
        latents: The sites whose values the statistics depend on.
        refreshed: For each BatchNorm layer, in the order of use, whether it trained on batch
            statistics. One that the user had put in eval mode keeps its own.
        calls: A few batches of training rows, from which the statistics are computed.
        statistics: The mean and variance of each refreshed layer, at the mean weights.
    """

    latents: Sequence[str]
    refreshed: Sequence[bool] = ()
    calls: Sequence[Call] = ()
    statistics: Sequence[Sequence[Tensor]] = ()

    @classmethod
    def of(cls, target: Target, generator: torch.Generator) -> "Serving | None":
        """None if the model runs no module in train mode."""
        target = target.on(target.data.in_batches(REFRESH_ROWS))
        values, call = target.latents.constrain(target.start), next(target.data.stream(generator))
        with torch.no_grad(), unvalidated():
            with evaluation_mode(target.model) as training, _Statistics(()) as used:
                trace_at(target.model, values, call)
            if not training:
                return None
            layers = [layer for module in training for layer in batchnorm_layers(module)]
            trained = {id(layer.running_mean) for layer in layers if layer.training}
            refreshed = [id(mean) in trained for mean, _ in used.buffers]
            calls = refresh_calls(target, generator) if any(refreshed) else []
        return cls([*target.latents.sites], refreshed, calls)

    def wrap(self, model: Model) -> Model:
        """`model` as it should predict. Its modules are left as they were after each call."""
        return _Served(self, model.model if isinstance(model, _Served) else model)

    @torch.no_grad()
    def at_mean(self, target: Target, point: Tensor, params: Tensor) -> "Serving":
        """With the statistics at this point, for `install`."""
        with target.using(params), poutine.block(), evaluation_mode(target.model):
            found, _ = self._measure(target.model, target.latents.constrain(point), self.calls)
        return replace(self, statistics=found.pooled())

    @torch.no_grad()
    def install(self, model: Model) -> None:
        """Write the mean weights' statistics to the model's BatchNorm layers, as training would."""
        if not self.statistics:
            return
        call = moved_like(self.calls[0], model)
        device = next((tensor.device for tensor in call.tensors()), torch.device("cpu"))
        with forked_rng(device), poutine.block(), evaluation_mode(model):
            found, _ = self._measure(model, {}, [call])  # Any weights will do to find the buffers.
        buffers = [pair for pair, is_on in zip(found.buffers, self.refreshed, strict=True) if is_on]
        for pair, statistics in zip(buffers, self.statistics, strict=True):
            for buffer, value in zip(pair, statistics, strict=True):
                buffer.copy_(value)

    def state(self) -> dict[str, Any]:
        return {**vars(self), "calls": [call_state(call) for call in self.calls]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Serving":
        return cls(**{**state, "calls": [call_from_state(call) for call in state["calls"]]})

    def _measure(
        self, model: Model, given: Mapping[str, Tensor], calls: Iterable[Call]
    ) -> tuple["_Statistics", dict[str, Tensor]]:
        """Run the model on `calls`, and return the statistics and the latents' values.

        Outer handlers see each latent that is not `given` once, and nothing else.
        """
        values = dict(given)
        with _Statistics(self.refreshed) as statistics, unvalidated():
            for call in calls:
                unknown = {*self.latents} - {*values}
                with poutine.block(expose_fn=_sampling(unknown)):
                    bound = Bind(values, call, strict=False)(model)
                    nodes = poutine.trace(bound).get_trace(*call.args, **call.kwargs).nodes
                values.update({name: nodes[name]["value"] for name in unknown if name in nodes})
        if len(statistics.buffers) != len(self.refreshed) and calls:
            raise StateError(
                f"The guide was fitted to a model with {len(self.refreshed)} BatchNorm layers, and "
                f"this one uses {len(statistics.buffers)}. Use the guide with its own model."
            )
        return statistics, values


@dataclass(frozen=True, eq=False)
class _Served:
    serving: Serving
    model: Model

    @property
    def __wrapped__(self) -> Callable:
        """Gives `inspect.signature` the model's own arguments."""
        return getattr(self.model, "forward", self.model)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with evaluation_mode(self.model), ExitStack() as stack:
            if self.serving.calls:
                given = Call(args, kwargs)
                calls = [moved_like(call, self.model, given) for call in self.serving.calls]
                statistics, values = self.serving._measure(self.model, {}, calls)
                statistics.freeze()
                stack.enter_context(poutine.block(hide_fn=_sampling(values)))
                stack.enter_context(Bind(values, given, strict=False))
                stack.enter_context(statistics)
            return self.model(*args, **kwargs)


def _sampling(names: Iterable[str]) -> Callable[[Any], bool]:
    return lambda site: site["type"] == "sample" and site["name"] in names


class _Statistics(TorchFunctionMode):
    """Measures the inputs of BatchNorm layers, and once frozen normalises by what it measured.

    It writes to no buffer, so `torch.vmap` can give each draw its own statistics.

    Attributes:
        buffers: The running mean and variance of each layer, in the order of first use.
    """

    def __init__(self, refreshed: Sequence[bool]) -> None:
        super().__init__()
        self.buffers: list[tuple[Tensor, Tensor]] = []
        self._unmet = iter(refreshed)
        self._batches: dict[int, list[tuple[int, Tensor, Tensor]]] = {}
        self._frozen: dict[int, list[Tensor]] | None = None

    def pooled(self) -> list[list[Tensor]]:
        """Each refreshed layer's mean and variance over all its batches."""
        pooled: list[list[Any]] = []
        for batches in self._batches.values():
            total = sum(count for count, _, _ in batches)
            mean = sum(count / total * part for count, part, _ in batches)
            squares = sum(n * (variance + (part - mean).square()) for n, part, variance in batches)
            pooled.append([mean, squares / max(total - 1, 1)])
        return pooled

    def freeze(self) -> None:
        self._frozen = dict(zip(self._batches, self.pooled(), strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm or args[1] is None:
            return func(*args, **(kwargs or {}))
        inputs, mean, variance = args
        if self._frozen is not None:
            own = self._frozen.get(id(mean), (mean, variance))
            return func(inputs, own[0].to(mean), own[1].to(variance), **kwargs)
        if not any(mean is known for known, _ in self.buffers):
            self.buffers.append((mean, variance))
            if next(self._unmet, False):
                self._batches[id(mean)] = []
        if (batches := self._batches.get(id(mean))) is None:
            return func(*args, **kwargs)
        values, dims = inputs.detach().to(working_dtype(inputs.dtype)), [0, *range(2, inputs.dim())]
        centre = values.mean(dims, keepdim=True)
        spread = (values - centre).square().mean(dims)
        batches.append((inputs.numel() // len(mean), centre.reshape(-1), spread))
        return func(inputs, centre.reshape(-1).to(mean), spread.to(variance), **kwargs)

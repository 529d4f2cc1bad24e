"""How a Pyro model with dropout or BatchNorm predicts, once it has been trained."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..core.errors import StateError, warn
from ..core.private import BatchNorm, tree_map_only
from ..core.randomness import forked_rng
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated
from ..networks.batchnorm import Normalising, Statistics, batchnorm_layers
from ..networks.likelihoods import Calls
from .calls import Call
from .log_joint import Bind, trace_at
from .sites import Model
from .target import Target

#: A guide's statistics are measured once, on this many rows, in batches of at most this size.
STATISTICS_ROWS, STATISTICS_BATCH = 4096, 512
#: The layers whose mode matters, besides any that call one of torch's dropout functions.
_MODAL = (BatchNorm, nn.RNNBase, nn.MultiheadAttention, nn.RReLU)


@dataclass(frozen=True)
class Serving:
    """Runs a model in eval mode, with BatchNorm statistics that are fixed like its parameters.

    The statistics are those of the posterior's centre. The fit chooses the width, and ends the
    restarts, under these same statistics, so they are right for every draw and no row is kept.

    Attributes:
        latents: The names of the model's latents.
        refreshed: For each BatchNorm layer, in the order of use, whether it trained on batch
            statistics. One that the user had put in eval mode keeps its own.
        statistics: The mean and variance of each refreshed layer.
        calls: The training rows in a file of format 2, whose draws each get statistics of their
            own. They are never saved again.
    """

    latents: Sequence[str]
    refreshed: Sequence[bool] = ()
    statistics: Sequence[Sequence[Tensor]] = ()
    calls: Sequence[Call] = ()

    @classmethod
    @torch.no_grad()
    def of(
        cls, target: Target, point: Tensor, params: Tensor, generator: torch.Generator
    ) -> "Serving | None":
        """For these latents and parameters. None if the model runs no module in train mode."""
        data, values = target.data.in_batches(STATISTICS_BATCH), target.latents.constrain(point)
        wanted = math.ceil(data.num_batches * min(1, STATISTICS_ROWS / max(data.num_rows, 1)))
        calls = data.stream(generator)
        with target.using(params), unvalidated():
            with evaluation_mode(target.model) as training, Normalising(lambda _: None) as used:
                trace_at(target.model, values, next(calls))
            if not training:
                return None
            layers = [layer for module in training for layer in batchnorm_layers(module)]
            trained = {id(layer.running_mean) for layer in layers if layer.training}
            refreshed = [key in trained for key in used.layers]
            found = [Statistics() for _ in range(sum(refreshed))]
            with evaluation_mode(target.model):
                for call in islice(data.stream(generator), wanted if found else 0):
                    with _normalising(refreshed, found):
                        trace_at(target.model, values, call)
        for statistics in found:
            statistics.fix()
        return cls([*target.latents.sites], refreshed, [[s.mean, s.variance] for s in found])

    def wrap(self, model: Model) -> Model:
        """`model` as it should predict. Its modules are left as they were after each call."""
        return _Served(self, _bare(model), is_training=False)

    def frozen(self, model: Model, batch_share: float = 0) -> Model:
        """`model` with these statistics, and otherwise in its own mode, for further training.

        Each batch's own statistics give `batch_share` of a BatchNorm layer's outputs.
        """
        return _Served(self, _bare(model), True, batch_share)

    @torch.no_grad()
    def install(self, model: Model, args: tuple, kwargs: dict[str, Any]) -> None:
        """Make the bare model right under Pyro's `Predictive`. Any arguments will do.

        Its BatchNorm layers get the statistics, as training would have left them there, and its
        modules run in eval mode whenever `Predictive` calls them.
        """
        call = Call(args, dict(kwargs))
        device = next((tensor.device for tensor in call.tensors()), torch.device("cpu"))
        drops = Calls(lambda func: "dropout" in getattr(func, "__name__", ""))
        normalising = self._normalising()
        called = evaluation_mode(None)  # Only a module that is called runs its hooks.
        with forked_rng(device), unvalidated(), called as training, drops, normalising as used:
            trace_at(model, {}, call)
        for mean, variance, statistics in used.layers.values() if used else ():
            if statistics is not None:
                mean.copy_(statistics.mean)
                variance.copy_(statistics.variance)
        if not drops.seen and not any(isinstance(module, _MODAL) for module in training):
            return
        inner = {child for module in training for child in module.modules() if child is not module}
        for root in set(training) - inner:
            if _enter_predictive not in root._forward_pre_hooks.values():
                root.register_forward_pre_hook(_enter_predictive)
                root.register_forward_hook(_leave_predictive, always_call=True)

    def state(self) -> dict[str, Any]:
        if self.calls:
            warn(
                "This guide is from version 0.2, and refreshes BatchNorm on training rows, which "
                "are no longer saved. The saved copy uses the mean weights' statistics, so its "
                "error bars can be wider. Fit the guide again to choose their width."
            )
        return {name: value for name, value in vars(self).items() if name != "calls"}

    __getstate__ = state

    def __deepcopy__(self, memo: dict) -> "Serving":
        return self

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Serving":
        state = tree_map_only(Tensor, Tensor.clone, state)
        calls = [Call(tuple(c["args"]), c["kwargs"], c["indices"]) for c in state.get("calls", ())]
        return cls(state["latents"], state["refreshed"], state["statistics"], calls)

    def _normalising(self, batch_share: float = 0) -> AbstractContextManager:
        if not self.statistics:
            return nullcontext()
        found = [Statistics(mean, variance, None) for mean, variance in self.statistics]
        return _normalising(self.refreshed, found, batch_share)

    @contextmanager
    def _refreshing(self, model: Model, given: Call) -> Iterator[None]:
        """Sample the latents, and measure their statistics on the rows of a file of format 2."""
        found, values = [Statistics() for _ in range(sum(self.refreshed))], dict[str, Tensor]()
        device = next((tensor.device for tensor in given.tensors()), None)
        for saved in self.calls:
            parts = (saved.args, saved.kwargs, saved.indices)
            call = Call(*tree_map_only(Tensor, lambda tensor: tensor.to(device), parts))
            unknown = {*self.latents} - {*values}
            exposed = poutine.block(expose_fn=_sampling(unknown))
            with exposed, _normalising(self.refreshed, found), unvalidated():
                bound = Bind(values, call, strict=False)(model)
                nodes = poutine.trace(bound).get_trace(*call.args, **call.kwargs).nodes
            values.update({name: nodes[name]["value"] for name in unknown if name in nodes})
        for statistics in found:
            statistics.fix()
        hidden = poutine.block(hide_fn=_sampling(values))
        with hidden, Bind(values, given, strict=False), _normalising(self.refreshed, found):
            yield


@contextmanager
def _normalising(
    refreshed: Sequence[bool], found: Sequence[Statistics], batch_share: float = 0
) -> Iterator[Normalising]:
    """One run of a model. Its layers are known by their order, since a function may hide them."""
    flags, unused = iter(refreshed), iter(found)
    with Normalising(lambda _: next(unused) if next(flags, False) else None, batch_share) as mode:
        yield mode
    if len(mode.layers) != len(refreshed):
        raise StateError(
            f"The guide was fitted to a model with {len(refreshed)} BatchNorm layers, and this "
            f"one uses {len(mode.layers)}. Use the guide with its own model."
        )


@dataclass(frozen=True, eq=False)
class _Served:
    serving: Serving
    model: Model
    is_training: bool
    batch_share: float = 0

    @property
    def __wrapped__(self) -> Callable:
        """Gives `inspect.signature` the model's own arguments."""
        return getattr(self.model, "forward", self.model)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        serving, model = self.serving, self.model
        refreshing = serving.calls and serving._refreshing(model, Call(args, kwargs))
        mode = nullcontext() if self.is_training else evaluation_mode(model)
        with mode, refreshing or serving._normalising(self.batch_share):
            return model(*args, **kwargs)


def _bare(model: Model) -> Model:
    return model.model if isinstance(model, _Served) else model


def _sampling(names: Iterable[str]) -> Callable[[Any], bool]:
    return lambda site: site["type"] == "sample" and site["name"] in names


def _enter_predictive(root: nn.Module, _: Any) -> None:
    """`Predictive` marks its runs by masking every site."""
    if poutine.get_mask() is False:
        switched = [module for module in root.modules() if module.training]
        vars(root).setdefault("_left_training", []).extend(switched)
        for module in switched:
            module.training = False


def _leave_predictive(root: nn.Module, *_: Any) -> None:
    for module in vars(root).pop("_left_training", ()):
        module.training = True


@contextmanager
def evaluation_mode(model: Any) -> Iterator[list[nn.Module]]:
    """Every module that this thread calls in the block runs in eval mode.

    Yields a list that grows to hold the modules that were in train mode. They go back to it.
    """
    switched: list[nn.Module] = []
    seen: set[int] = set()
    thread = threading.get_ident()

    def switch(root: nn.Module, _: Any = None) -> None:
        if threading.get_ident() != thread or id(root) in seen:
            return
        for module in root.modules():
            if id(module) not in seen and module.training:
                switched.append(module)
                module.training = False
            seen.add(id(module))

    # A module has one flag for all threads, so two blocks must not overlap.
    with one_at_a_time(), register_module_forward_pre_hook(switch):
        try:
            if isinstance(owner := getattr(model, "__self__", model), nn.Module):
                switch(owner)
            yield switched
        finally:
            for module in switched:
                module.training = True

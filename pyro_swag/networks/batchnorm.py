"""Recomputing BatchNorm statistics for a set of weights."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.linalg import working_dtype
from ..core.private import BatchNorm
from .batches import Batch, forward_of


def batchnorm_layers(network: nn.Module) -> list[Any]:
    """The BatchNorm layers that keep running statistics, scripted ones included."""
    return [
        module
        for module in network.modules()
        if (isinstance(module, BatchNorm) or "BatchNorm" in _scripted_class(module))
        and getattr(module, "num_batches_tracked", None) is not None
    ]


def _scripted_class(module: nn.Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else ""


class _Pooler:
    """Pools one layer's batch statistics by row count (Chan, Golub and LeVeque's update).

    With momentum 1 the layer leaves each batch's own statistics in its buffers, so reading them
    needs no second pass over the activations.
    """

    def __init__(self, layer: Any) -> None:
        assert layer.running_mean is not None and layer.running_var is not None
        self.running_mean, self.running_var = layer.running_mean, layer.running_var
        self.count = 0
        self.mean = torch.zeros_like(
            self.running_mean, dtype=working_dtype(self.running_mean.dtype)
        )
        self.squares = torch.zeros_like(self.mean)

    def before(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # One value per channel has no variance: it is normalised by the statistics so far.
        layer.training = inputs[0].numel() > len(self.mean)

    def after(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        count = inputs[0].numel() // len(self.mean)
        if not count:  # As for an expert that no row was routed to.
            return
        gap = (self.running_mean if count > 1 else inputs[0].reshape(-1)) - self.mean
        total = self.count + count
        self.mean += gap * (count / total)
        self.squares += self.running_var * (count - 1) + gap.square() * (self.count * count / total)
        self.count = total
        if total > 1:
            self.running_mean.copy_(self.mean)
            self.running_var.copy_(self.squares / (total - 1))


def _unsynchronised(layer: Any, inputs: Tensor) -> Tensor:
    return super(nn.SyncBatchNorm, layer).forward(inputs)


@torch.no_grad()
def refresh_batchnorm_(
    network: nn.Module, batches: Iterable[Batch], layers: Iterable[Any] | None = None
) -> None:
    """Set the BatchNorm buffers of `network`, which is in eval mode, from one pass over `batches`.

    Only `layers` are refreshed, if they are given. Dropout stays off, as it will when predicting.
    """
    poolers = []
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Compiled code would skip the hooks added below.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in batchnorm_layers(network) if layers is None else layers:
            if not isinstance(layer, BatchNorm):
                raise SWAGError(
                    "The BatchNorm layers of a scripted or traced network cannot be refreshed. "
                    "Collect from the network as it was before scripting, which shares its "
                    "weights, or pass bn_data=False to keep the statistics."
                )
            if isinstance(layer, nn.SyncBatchNorm):  # Other processes hold other draws, or none.
                vars(layer)["forward"] = partial(_unsynchronised, layer)
                stack.callback(vars(layer).pop, "forward")
            poolers.append(pooler := _Pooler(layer))
            stack.callback(setattr, layer, "momentum", layer.momentum)
            stack.callback(setattr, layer, "training", False)
            stack.enter_context(layer.register_forward_pre_hook(pooler.before))
            stack.enter_context(layer.register_forward_hook(pooler.after))
            layer.momentum = 1.0
        forward = forward_of(network)
        for batch in batches:
            forward(batch)
    if any(pooler.count == 1 for pooler in poolers):
        raise SWAGError("bn_data has a single row, which gives no variance. Pass more rows.")

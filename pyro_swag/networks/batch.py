"""One call to a network, on its device and in its precision."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from ..core.private import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Batch:
    args: tuple
    kwargs: dict[str, Any]
    targets: Any = None

    def run(self, network: nn.Module) -> Any:
        return network(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        """The input tensors."""
        return [
            leaf
            for value in (*self.args, *self.kwargs.values())
            for leaf in ([value] if isinstance(value, Tensor) else tree_leaves(value))
            if isinstance(leaf, Tensor)
        ]

    def is_one_row(self) -> bool:
        return any(first.dim() > 1 and len(first) == 1 for first in self.tensors()[:1])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        parts = (self.args, self.kwargs, self.targets)
        return Batch(*tree_map_only(Tensor, function, parts))

    def to(self, like: Tensor, keep: Collection[torch.dtype] = ()) -> "Batch":
        """A copy on the device of `like`, with floating-point inputs in its dtype or in `keep`.

        A copy, because a `forward` that works in place would change the next draw's inputs.
        """
        return Batch(_moved(self.args, like, keep), _moved(self.kwargs, like, keep), self.targets)


def _moved(value: Any, like: Tensor, keep: Collection[torch.dtype]) -> Any:
    # Not a closure, whose cycle would keep `like`, and so a whole draw, until garbage collection.
    if isinstance(value, Tensor):
        is_cast = value.is_floating_point() and value.dtype not in keep
        return value.to(like.device, like.dtype if is_cast else value.dtype, copy=True)
    moved = partial(_moved, like=like, keep=keep)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        data, sizes, *orders = value
        return PackedSequence(moved(data), sizes, *map(moved, orders))
    if type(value) in (list, tuple):
        return type(value)(map(moved, value))
    if type(value) is dict:
        return {key: moved(item) for key, item in value.items()}
    return tree_map_only(Tensor, moved, value)


def forward_of(network: nn.Module) -> Callable[[Batch], Any]:
    """A function that runs `network` on a batch of any device and precision."""
    weights = [weight for weight in network.parameters() if weight.is_floating_point()]
    dtypes = {weight.dtype for weight in weights}
    # Where the layers differ in precision, only the user knows which the inputs should have.

    def forward(batch: Batch) -> Any:
        moved = batch.to(weights[0], dtypes)
        if weights[0].is_cpu or not any(map(_could_be_lengths, batch.tensors())):
            return moved.run(network)
        with _LengthsOnCpu():
            return moved.run(network)

    return forward


class _LengthsOnCpu(TorchFunctionMode):
    """Gives `pack_padded_sequence` its lengths on the CPU, where it needs them.

    Inputs cannot simply stay behind, since the same lengths often make a mask on the device.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if getattr(func, "__name__", "").endswith("pack_padded_sequence"):
            args = (args[0], args[1].cpu(), *args[2:])
        return func(*args, **(kwargs or {}))


def _could_be_lengths(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 1

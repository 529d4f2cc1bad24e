"""One rank's part of a sharded network's weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ...core.errors import SWAGError
from ...core.layout import FlatLayout
from ...core.private import foreach_copy_
from ...core.threads import uninterrupted
from ...networks.weights import NetworkWeights
from .ranks import Ranks

OUT_OF_STEP = (
    "The ranks are out of step. A sharded network runs on all of them together, so each needs "
    "the same options, and the same number of batches of inputs and of bn_data."
)


def needs_whole_weights(what: str) -> SWAGError:
    return SWAGError(
        f"{what} needs whole weights, and these are sharded. Save the collector with "
        "torch.distributed.checkpoint, and load it into a ShardedSWAG on an unsharded network."
    )


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ShardedWeights(NetworkWeights):
    """The local shards of the chosen weights, which may be uneven or empty.

    Attributes:
        layout: The shapes of the local shards.
        whole_layout: The shapes of the whole weights.
    """

    def __init__(
        self, network: nn.Module, params: str | Sequence[str] | None, ranks: Ranks
    ) -> None:
        super().__init__(network, params)
        if any(isinstance(module, FullyShardedDataParallel) for module in network.modules()):
            raise SWAGError("FSDP1 flattens the weights. Shard with fully_shard (FSDP2) instead.")
        self.ranks = ranks
        self.whole_layout = self.layout
        shapes = (tensor.shape for tensor in self.tensors())
        self.layout = FlatLayout(dict(zip(self.layout.shapes, shapes, strict=True)))

    @property
    def is_sharded(self) -> bool:
        return any(isinstance(module, FSDPModule) for module in self.network.modules()) or any(
            isinstance(tensor, DTensor) for tensor in self.network.parameters()
        )

    @property
    def is_plain(self) -> bool:  # type: ignore[override]
        return not self.is_sharded

    def tensors(self) -> list[Tensor]:
        return [local(tensor) for tensor in self._sharded()]

    def shard_numbers(self) -> list[int]:
        """Which part of each weight this rank holds. Replicas of one part have one number."""
        numbers = []
        for tensor in self._sharded():
            number = 0
            if isinstance(tensor, DTensor):
                mesh = tensor.device_mesh
                for dim, placement in enumerate(tensor.placements):
                    if not placement.is_replicate():
                        number = number * mesh.size(dim) + mesh.get_local_rank(dim)
            numbers.append(number)
        return numbers

    def distribute(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a local flat vector by name, each sharded as its weight is."""
        parts = self.layout.unflatten(flat)
        for name, like in zip(self.layout.shapes, self._sharded(), strict=True):
            if isinstance(like, DTensor):
                parts[name] = DTensor.from_local(
                    parts[name],
                    like.device_mesh,
                    like.placements,
                    shape=like.shape,
                    stride=like.stride(),
                )
        return parts

    @contextmanager
    def substituted(
        self, flat: Tensor, buffers: Mapping[str, Tensor] | None = None
    ) -> Iterator[nn.Module]:
        """The network in eval mode with `flat` as its shards, which are restored afterwards.

        FSDP gathers from its own references to the shards, so they are overwritten in place.
        """
        if not self.is_sharded:
            with super().substituted(flat, buffers) as network:
                yield network
            return
        shards = self.tensors()
        self.layout.check_shapes(shards)
        stand_ins = {
            id(live): (buffers or {}).get(name, live).clone()
            for name, live in self.buffers().items()
        }
        with ExitStack() as stack:
            stack.callback(self._overwrite, [shard.clone() for shard in shards])
            self._overwrite(list(self.layout.unflatten(flat).values()))
            for module in self.network.modules():
                stack.callback(setattr, module, "training", module.training)
                stack.callback(module._buffers.update, dict(module._buffers))
                module.training = False
                for key, live in module._buffers.items():
                    module._buffers[key] = stand_ins.get(id(live))
            stack.enter_context(self.network.register_forward_pre_hook(self._meet, prepend=True))
            yield self.network
        self.ranks.check_same("done", OUT_OF_STEP)

    def _meet(self, *_: Any) -> None:
        """A rank with a batch to spare would gather the others' shards of the next draw."""
        if torch.is_grad_enabled():
            raise needs_whole_weights("A differentiable prediction")
        self.ranks.check_same("forward", OUT_OF_STEP)

    def _overwrite(self, values: list[Tensor]) -> None:
        with uninterrupted(), torch.no_grad():
            foreach_copy_(self.tensors(), values)

    def _sharded(self) -> list[Tensor]:
        # After a forward pass with no backward, FSDP leaves whole weights in the modules.
        for module in self.network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return super().tensors()

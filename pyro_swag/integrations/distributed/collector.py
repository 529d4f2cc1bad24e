"""The SWAG collector for a network sharded by FSDP2."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...core.errors import StateError, SWAGError
from ...core.files import check_header, join_state, split_state
from ...core.layout import FlatLayout
from ...core.moments import IterateTrace, RunningMoments
from ...core.threads import uninterrupted
from ...networks.collector import Collector
from ...networks.variants import Collection
from .ranks import Ranks
from .shards import ShardedWeights, local
from .variants import ShardedVariant

_KIND = "ShardedSWAG"


class _NoTrace(IterateTrace):
    """A shard's trajectory says nothing of the other shards, and cannot be resharded."""

    def record(self, iterate: Tensor, position: int) -> None:
        pass

    def values(self) -> Tensor:
        raise SWAGError(
            "A ShardedSWAG keeps no trajectory to diagnose. Try the same learning rate with SWAG "
            "on a network that fits in one process."
        )


class _ShardMoments(RunningMoments):
    """Allocated from the start, since a distributed checkpoint loads into existing tensors."""

    def __init__(self, weights: ShardedWeights, rank: int, dtype: torch.dtype | None) -> None:
        super().__init__(weights.layout, rank, deviation_dtype=dtype)
        self.ranks, self.trace = weights.ranks, _NoTrace(weights.layout)
        super()._prepare_storage(weights.reference())
        self.storage.zero_()

    def _prepare_storage(self, like: Tensor) -> None:
        self.move_to(like)

    def _check_finite(self, tensors: Sequence[Tensor]) -> None:
        # If one rank alone refused a snapshot, its shard would describe other iterates.
        with self.ranks.failing_together():
            super()._check_finite(tensors)


class ShardedSWAG(Collector, ShardedVariant):
    """`SWAG` for a network under ``fully_shard``: each rank keeps the statistics of its shards.

    Make it after sharding, and call its methods, and `predict`, on all ranks together. `sample`
    returns this rank's part of each draw, and rank 0's generator decides the draw.

    It is a ``Stateful`` for `torch.distributed.checkpoint`, and loads at any world size. Loaded
    onto an unsharded network, it also gives `posterior` and `swa_network`.

    Args:
        net: The sharded network.
        rank: How many deviations to keep. Each process holds ``rank + 2`` copies of its shards.
        params: As for `SWAG`.
        variant: ``"swag"``, ``"diagonal"``, ``"low_rank"`` or ``"swa"``.
        deviation_dtype: Store the deviations in this type, such as ``torch.bfloat16``.
        group: The processes that hold the network; by default, all.
    """

    _variant_class = ShardedVariant

    def __init__(
        self,
        net: nn.Module,
        rank: int = 20,
        params: str | Sequence[str] | None = None,
        *,
        variant: str = "swag",
        deviation_dtype: torch.dtype | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        ranks = Ranks(group)
        with ranks.failing_together():
            weights = ShardedWeights(net, params, ranks)
            super().__init__(
                weights, Collection(_ShardMoments(weights, rank, deviation_dtype)), variant
            )
        ranks.check_same(
            (weights.whole_layout.state(), rank, variant),
            "The ranks chose different weights or options. Each needs a part of the same network.",
        )

    def state_dict(self) -> dict[str, Any]:
        """Views of the statistics, sharded as the weights are. The network is not included."""
        header, _ = split_state(
            _KIND,
            {
                "layout": self.weights.whole_layout.state(),
                "count": self.moments.count,
                **self._notes(),
            },
        )
        return {self._header_key(): header, **self._statistics(distributed=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a state that is sharded as this collector is."""
        header = state.get(self._header_key())
        if header is None:
            raise StateError(
                f"The state has no '{self._header_key()}'. Load it into a ShardedSWAG with the "
                "rank, the network and the choice of weights that it was saved from."
            )
        check_header(header, _KIND)
        saved = join_state(header, {})
        self.weights.whole_layout.check_same(FlatLayout.from_state(saved["layout"]))
        commit_notes = self._prepare_notes(saved)
        own = self._statistics(distributed=False)
        for key, tensor in own.items():
            if key not in state or local(state[key]).shape != tensor.shape:
                raise StateError(
                    f"'{key}' is missing from the state, or sharded differently. To change the "
                    "world size, save and load through torch.distributed.checkpoint."
                )
        with uninterrupted(), torch.no_grad():
            for key, tensor in own.items():
                tensor.copy_(local(state[key]))
            self.moments.count, self.moments.filled = saved["count"], min(saved["count"], self.rank)
            commit_notes()

    def _header_key(self) -> str:
        # A checkpoint is matched by its keys before anything is overwritten, so they say enough.
        return f"header for rank={self.rank} over {self.weights.whole_layout.size} weights"

    def _statistics(self, distributed: bool) -> dict[str, Tensor]:
        split = self.weights.distribute if distributed else self.weights.layout.unflatten
        flats = {"mean": self.moments.mean, "squares": self.moments.squares}
        flats.update({f"deviation{slot}": row for slot, row in enumerate(self.moments.storage)})
        return {
            f"{statistic}/{name}": part
            for statistic, flat in flats.items()
            for name, part in split(flat).items()
        }

"""SWAG for a network that FSDP2 has sharded: each rank keeps and draws its own part."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributions import Distribution

from ...core.errors import NotFittedError, StateError, SWAGError, check_choice
from ...core.estimators import PUBLISHED_SCALES, check_collected
from ...core.files import check_header, join_state, split_state
from ...core.gaussian import LowRankGaussian
from ...core.layout import FlatLayout
from ...core.moments import IterateTrace, RunningMoments
from ...core.private import foreach_copy_
from ...core.randomness import draw_seed, standard_normal_
from ...core.threads import uninterrupted
from ...networks.batches import Unpack
from ...networks.collector import Collector
from ...networks.draws import Draw, Drawing, Tuning
from ...networks.likelihoods import LikelihoodLike
from ...networks.variants import Collection, Variant
from ...networks.weights import NetworkWeights
from .ranks import Ranks, signature

OUT_OF_STEP = (
    "The ranks are out of step. A sharded network runs on all of them together, so each needs "
    "the same options, and the same number of batches of inputs and of bn_data."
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

    def check_whole(self, what: str) -> None:
        if self.is_sharded:
            raise SWAGError(
                f"{what} needs whole weights, and these are sharded. Save the collector with "
                "torch.distributed.checkpoint, and load it into a ShardedSWAG on a whole network."
            )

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
        given, own = buffers or {}, self.buffers()
        stand_ins = {id(live): given.get(name, live).clone() for name, live in own.items()}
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
            self.check_whole("A differentiable prediction")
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


class ShardGaussian(LowRankGaussian):
    """The local coordinates of a Gaussian, drawn so that the ranks' parts form one joint draw.

    The K-vector that mixes the deviations is the same on all ranks, or weights on different
    ranks would be uncorrelated. The diagonal noise differs between shards, or they would be
    spuriously correlated; between replicas of one shard it does not.
    """

    def __init__(self, local: LowRankGaussian, weights: ShardedWeights) -> None:
        super().__init__(local.loc, local.rows, local.cov_diag, local.row_scale)
        self.weights = weights

    def _noise(self, out: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        ranks, numbers = self.weights.ranks, self.weights.shard_numbers()
        ranks.check_same(len(out), OUT_OF_STEP)
        seed = ranks.gather(draw_seed(generator))[0]
        shared, own = torch.Generator().manual_seed(seed), torch.Generator(out.device)
        mixing = standard_normal_(out.new_empty(len(out), len(self.rows)), shared)
        seeds = torch.randint(2**62, (len(numbers),), generator=shared, device="cpu").tolist()
        parts = out.split(self.weights.layout.sizes, dim=-1)
        for part, weight_seed, number in zip(parts, seeds, numbers, strict=True):
            standard_normal_(part, own.manual_seed(weight_seed + number))
        return mixing, out


class ShardedVariant(Variant):
    """A live view of a `ShardedSWAG` as one estimator. All ranks call its methods together."""

    weights: ShardedWeights

    def __init__(self, weights: ShardedWeights, collection: Collection, name: str) -> None:
        choices = (*PUBLISHED_SCALES, "swa")
        super().__init__(weights, collection, check_choice("variant", name, choices))

    def _draws(self, wanted: Drawing) -> Iterator[Draw]:
        options = self.variant_name, wanted.num_samples, wanted.antithetic
        self.weights.ranks.check_same(options, OUT_OF_STEP)
        return super()._draws(wanted)

    def tune(
        self, batches: Any, likelihood: LikelihoodLike | None = None, *args: Any, **options: Any
    ) -> Tuning:
        """As `SWAG.tune`, with the same validation batches and `bn_data` on every rank."""
        ranks, unpack = self.weights.ranks, options.get("unpack")
        with ranks.failing_together():
            rows = signature(self.weights.batches("batches", batches, labelled=True, unpack=unpack))
        ranks.check_same(
            rows,
            "The ranks were given different validation batches, and would choose different "
            "scales. Give each the same batches, with no DistributedSampler or shuffling.",
        )
        self.tuning = ranks.gather(super().tune(batches, likelihood, *args, **options))[0]
        return self.tuning

    def posterior(self, scale: float = 1.0, *, tuning: Tuning | None = None) -> Distribution:
        self.weights.check_whole("The joint distribution")
        posterior = super().posterior(scale, tuning=tuning)
        if isinstance(posterior, LowRankGaussian):
            posterior.rows = posterior.rows.clone()  # A checkpoint loads into the live rows.
        return posterior

    def swa_network(self, bn_data: Any = None, *, unpack: Unpack | None = None) -> nn.Module:
        self.weights.check_whole("A copy of the network")
        return super().swa_network(bn_data, unpack=unpack)

    def networks(self, *args: Any, **options: Any) -> Iterator[nn.Module]:
        """As `SWAG.networks`, once the statistics are loaded onto an unsharded network."""
        self.weights.check_whole("A copy of the network")
        return super().networks(*args, **options)

    def _check_ready(self) -> None:
        """One shard may be empty, or may never have moved, so long as another is ready."""
        refusal: str | None = ""
        if self.weights.layout.size:
            try:
                check_collected(self.moments, self.variant_name)
                refusal = None
            except NotFittedError as error:
                refusal = str(error)
        refusals = self.weights.ranks.gather(refusal)
        if None not in refusals:
            raise NotFittedError(max(refusals))
        self.collection.cache.clear()
        self.moments.move_to(self.weights.reference())

    def _gaussian(self, scales: tuple[float, float]) -> LowRankGaussian:
        self.weights.ranks.check_same(scales, OUT_OF_STEP)
        return ShardGaussian(super()._gaussian(scales), self.weights)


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
            moments = _ShardMoments(weights, rank, deviation_dtype)
            super().__init__(weights, Collection(moments), variant)
        ranks.check_same(
            (weights.whole_layout.state(), rank, variant),
            "The ranks chose different weights or options. Each needs a part of the same network.",
        )

    def explore(self, *args: Any, **options: Any) -> NoReturn:
        """Not available, since restarts train a copy of the whole weights."""
        raise SWAGError(
            "A ShardedSWAG cannot explore, because restarts need whole weights. Save checkpoints "
            "of the whole network, and explore on SWAG.from_checkpoints(...); or train several "
            "networks, and average their predictions."
        )

    def state_dict(self) -> dict[str, Any]:
        """Views of the statistics, sharded as the weights are. The network is not included."""
        described = {"layout": self.weights.whole_layout.state(), "count": self.moments.count}
        header, _ = split_state(_KIND, described | self._notes())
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
            if not local(state[key]).isfinite().all():
                raise StateError(f"The saved state is damaged: '{key}' holds NaN or infinity.")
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
        parts = {statistic: split(flat) for statistic, flat in flats.items()}
        return {f"{key}/{name}": part for key in parts for name, part in parts[key].items()}

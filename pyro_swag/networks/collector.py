"""The SWAG collector for a plain PyTorch network."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import nn

from ..core.errors import SWAGError, check_choice, warn
from ..core.estimators import VARIANTS, check_collected
from ..core.files import PathLike, Persistent
from ..core.layout import FlatLayout
from ..core.moments import RunningMoments
from .checkpoints import absorb_checkpoints, trained_weights
from .posterior import Tuning
from .variants import Collection, Variant
from .weights import NetworkWeights


class Collector(Variant):
    """What `SWAG` and `ShardedSWAG` share: taking snapshots, and reading them as any variant."""

    _variant_class: type[Variant] = Variant

    @property
    def rank(self) -> int:
        """How many deviations are kept."""
        return self.moments.rank

    @property
    def num_snapshots(self) -> int:
        """How many snapshots have been collected."""
        return self.moments.count

    def collect(self) -> None:
        """Add the network's current weights as a snapshot."""
        self.collection.cache.clear()
        self.moments.update(self.weights.tensors())
        self.weights.note_snapshot()
        self.weights.overrides = {}
        if self.collection.tunings:
            self.collection.tunings.clear()
            warn(
                "A new snapshot changes the posterior, so the scales and the temperature or noise "
                "that tune() chose were reset. Tune again when collection is over."
            )

    def variant(self, name: str) -> Variant:
        """These snapshots read as another estimator, for `predict`, `tune` or `compare`.

        Nothing is copied. Each variant has its own tuning, which is saved with the collector.
        """
        return self._variant_class(self.weights, self.collection, name)

    def _notes(self) -> dict[str, Any]:
        """What a collector saves besides its tensors, as JSON values."""
        tunings = {name: asdict(tuning) for name, tuning in self.collection.tunings.items()}
        held = self.weights.held_statistics
        return {"variant": self.variant_name, "tunings": tunings, "held_statistics": held}

    def _prepare_notes(self, state: dict[str, Any]) -> Callable[[], None]:
        """Check what `_notes` saved, and return the step that takes it over."""
        tunings = {name: Tuning(**fields) for name, fields in state["tunings"].items()}
        variant_name = check_choice("variant", state["variant"], VARIANTS)
        held = state.get("held_statistics", {})  # Format 1 refreshed every BatchNorm layer.

        def commit() -> None:
            self.collection.tunings, self.variant_name = tunings, variant_name
            self.weights.held_statistics = held
            self.collection.cache.clear()

        return commit


class SWAG(Collector, Persistent):
    """Fits a Gaussian to the weights that your own training loop visits.

    Call `collect` after each epoch, or any number of steps, once training has settled at a
    constant learning rate. The collector reads the network and never changes it.

    Its statistics follow the network from one device to another. `to`, `cpu` and `double` move or
    convert the statistics alone, which then stay as they were put, in float32 at least.

    Args:
        net: The network, which may be compiled or wrapped for data parallelism.
        rank: How many deviations to keep. Memory is about ``rank + 3`` copies of the weights.
        params: Names, module names or glob patterns of the weights to collect. By default, all
            that require grad. The others keep their current values in every draw.
        variant: ``"swag"``, ``"diagonal"``, ``"low_rank"``, ``"swa"`` or ``"empirical"``.
        sketch: Summarise the whole trajectory by Frequent Directions, in ``2 * rank`` rows,
            instead of keeping the last `rank` deviations.
        deviation_dtype: Store the deviations in this type, such as ``torch.bfloat16``.
        deviation_device: Store the deviations on this device, such as ``"cpu"``.
        save_fixed: Save the buffers and the weights that are not collected too, so that the
            state predicts the same with a freshly made network. Turn it off for a large frozen
            network that you restore yourself.
    """

    _kind = "SWAG"

    def __init__(
        self,
        net: nn.Module,
        rank: int = 20,
        params: str | Sequence[str] | None = None,
        *,
        variant: str = "swag",
        sketch: bool = False,
        deviation_dtype: torch.dtype | None = None,
        deviation_device: torch.device | str | None = None,
        save_fixed: bool = True,
    ) -> None:
        Persistent.__init__(self)
        self.save_fixed = save_fixed
        self._storage: dict[str, Any] = {
            "deviation_dtype": deviation_dtype,
            "deviation_device": deviation_device,
        }
        weights = NetworkWeights(net, params)
        if any(hasattr(tensor, "device_mesh") for tensor in weights.tensors()):
            raise SWAGError(
                "The network's weights are sharded across processes. Use "
                "pyro_swag.integrations.distributed.ShardedSWAG."
            )
        moments = RunningMoments(weights.layout, rank, sketch=sketch, **self._storage)
        moments.check_memory(weights.reference())
        Variant.__init__(self, weights, Collection(moments), variant)

    @classmethod
    def from_checkpoints(
        cls,
        net: nn.Module,
        paths: PathLike | Iterable[PathLike | Mapping[str, Any]],
        rank: int = 20,
        params: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Self:
        """A collector whose snapshots are the checkpoints of a run that is already over.

        Checkpoints are read one at a time, and no pickled code is run. Buffers and weights that
        are not collected take their values from the last one. `net` itself is never changed.

        Args:
            net: A network with the architecture of the checkpoints, and with their adapters.
            paths: A folder or a glob pattern, which is read in training order; or files, folders
                or state dicts, oldest first. It reads what `torch.save`, safetensors, Lightning
                and Hugging Face's `Trainer` write.
            rank: How many of the last checkpoints shape the low-rank part of the covariance.
            params: The weights to collect, as for `SWAG`. By default, those that require grad
                and any adapters, or all of them if the whole network is frozen.
            options: The other options of `SWAG`, such as ``variant``.
        """
        swag = cls(net, rank, trained_weights(net) if params is None else params, **options)
        absorb_checkpoints(paths, swag.weights, swag.moments)
        check_collected(swag.moments, swag.variant_name)
        return swag

    def extra_repr(self) -> str:
        size = self.weights.layout.size
        return f"weights={size:,}, rank={self.rank}, num_snapshots={self.num_snapshots}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cpu`, `double` and the like, for the collector's own tensors only."""
        self.collection.cache.clear()
        self.moments.convert(fn, self.weights.reference())
        device, overrides = self.moments.mean.device, self.weights.overrides
        self.weights.overrides = {name: tensor.to(device) for name, tensor in overrides.items()}
        return self

    def _state(self) -> dict[str, Any]:
        return {
            **self._notes(),
            "moments": self.moments.state(),
            "fixed": {**self.weights.fixed(), **self.weights.overrides}
            if self.save_fixed
            else None,
        }

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        self.weights.layout.check_same(FlatLayout.from_state(state["moments"]["layout"]))
        overrides = {} if state["fixed"] is None else self.weights.differing(state["fixed"])
        storage = {**self._storage, "device": self.moments.device, "dtype": self.moments.dtype}
        saved = state["moments"]
        if saved["rows"].dtype != saved["mean"].dtype:
            storage["deviation_dtype"] = storage["deviation_dtype"] or saved["rows"].dtype
        moments = RunningMoments.from_state(saved, **storage)
        commit_notes = self._prepare_notes(state)

        def commit() -> None:
            self.collection.moments, self.weights.overrides = moments, overrides
            commit_notes()

        return commit

"""When to collect and at what learning rate: the part that all trainer callbacks share."""

import copy
import inspect
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.errors import NotFittedError, StateError, SWAGError, check_count, check_positive, warn
from ..networks.checkpoints import trained_weights
from ..networks.collector import SWAG
from ..networks.weights import unwrap

# One-cycle schedulers move the momentum too, and with it the effective rate.
_HELD_SETTINGS = ("lr", "momentum", "betas")


class CollectionSchedule:
    """Holds a trainer's learning rate from epoch `start` on, and collects snapshots.

    Attributes:
        held: The settings of each parameter group, or None until collection starts.
        last_step: The optimiser step of the last snapshot, or else of the start.
    """

    def __init__(
        self,
        start: float,
        lr: float | Sequence[float] | None,
        every: int | None,
        collector_options: dict[str, Any],
    ) -> None:
        self.start = check_positive("start", start, allow_zero=True)
        self.every = None if every is None else check_count("every", every)
        self.lr: float | list[float] | None = None
        if isinstance(lr, Sequence) and not isinstance(lr, str):
            self.lr = [check_positive("lr", rate, allow_zero=True) for rate in lr]
        elif lr is not None:
            self.lr = check_positive("lr", lr)
        inspect.signature(SWAG).bind(None, **collector_options)
        self.collector_options = collector_options
        self.held: list[dict[str, Any]] | None = None
        self.last_step = 0
        self._swag: SWAG | None = None
        self._frozen: dict[str, Tensor] = {}
        self._ends_too_soon = False

    @property
    def is_attached(self) -> bool:
        return self._swag is not None

    @property
    def swag(self) -> SWAG:
        if self._swag is None:
            raise NotFittedError(
                "The callback has no collector until training starts in this process. If it ran "
                "in spawned processes, restore the callback from a checkpoint."
            )
        return self._swag

    def attach(self, network: nn.Module, progress: dict[str, Any] | None = None) -> SWAG:
        """Start with an empty collector, or at the `progress` of a run whose state it will load."""
        _check_whole(network)
        progress = progress or {"held": None, "last_step": 0}
        if (held := progress["held"]) is not None and self.lr is not None:
            saved = [settings["lr"] for settings in held]
            if not all(map(math.isclose, saved, self._rates(len(held)))):
                raise StateError(
                    f"The checkpoint's snapshots were collected at lr={saved}, not {self.lr}, and "
                    "snapshots from two rates must not be mixed. Resume with the same rate, or "
                    "from a checkpoint made before collection started."
                )
        # A resumed run's layers may not be unfrozen again yet, so its progress names the weights.
        given = self.collector_options.get("params")
        params = given or progress.get("weights") or trained_weights(network)
        self._swag = SWAG(network, **{**self.collector_options, "params": params})
        fixed = {} if given else self._swag.weights.fixed()
        self._frozen = {name: t for name, t in fixed.items() if isinstance(t, nn.Parameter)}
        self.held, self.last_step = held, progress["last_step"]
        return self._swag

    def begin_run(self, network: nn.Module, step: int, epochs: float | None) -> None:
        """Keep what was collected only if this run continues the one that it came from."""
        self._ends_too_soon = epochs is not None and 0 <= epochs <= self.start
        if self._ends_too_soon:
            warn(
                f"Training ends after {epochs:g} epochs, and collection starts after "
                f"{self.start:g}, so this run collects nothing. Lower start, or train for longer."
            )
        is_same_network = self.is_attached and self.swag.weights.network is unwrap(network)
        if not (is_same_network and 0 < step >= self.last_step):
            self.attach(network)

    def before_step(self, optimizers: Sequence[Optimizer], epochs_done: float, step: int) -> None:
        if self.held is None and epochs_done < self.start - 1e-9:
            return
        self.hold(optimizers)
        groups, weights = _groups(optimizers), self.swag.weights
        if self.held is None:  # Layers may have been unfrozen since the run began.
            self.attach(weights.network, {"held": self._settings(groups), "last_step": step})
        elif names := [name for name, tensor in self._frozen.items() if tensor.requires_grad]:
            warn(
                f"{len(names)} weights, such as '{names[0]}', were unfrozen after collection "
                f"started, so it starts again, without the {self.swag.num_snapshots} snapshots "
                "that lack them. To lose none, start after the last layer is unfrozen."
            )
            progress = {"last_step": step, "weights": [*weights.layout.shapes, *names]}
            self.attach(weights.network, self.progress() | progress)
        if len(groups) != len(self.held or ()):
            self.held = self._settings(groups)
        self.hold(optimizers)

    def hold(self, optimizers: Sequence[Optimizer]) -> None:
        """Undo whatever a scheduler has done since the last call."""
        for group, settings in zip(_groups(optimizers), self.held or (), strict=False):
            for name, value in settings.items():
                if isinstance(group[name], Tensor):  # Compiled steps hold on to the tensor.
                    group[name].fill_(value)
                else:
                    group[name] = tuple(value) if isinstance(value, list) else value

    def after_step(self, step: int, ends_epoch: bool) -> None:
        """Collect if a snapshot is due. No step is ever collected twice."""
        if self.held is None or step <= self.last_step:
            return
        if ends_epoch if self.every is None else step - self.last_step >= self.every:
            self.swag.collect()
            self.last_step = step

    def end_run(self) -> None:
        if self.held is None and not self._ends_too_soon:  # That was reported at the beginning.
            warn(
                f"Training stopped before collection was due to start, after {self.start:g} "
                "epochs, so there are no snapshots. Lower start, or let training go on for longer "
                "by raising max_steps or relaxing early stopping."
            )
        elif self.held is not None and self.swag.num_snapshots < 2:
            warn(
                f"Training ended with {self.swag.num_snapshots} of the two or more snapshots that "
                "SWAG needs. Start earlier, train for longer, or collect more often with every=."
            )

    def progress(self) -> dict[str, Any]:
        """All that resuming needs besides the collector, as JSON values."""
        weights = list(self.swag.weights.layout.shapes)
        return {"held": self.held, "last_step": self.last_step, "weights": weights}

    def statistics(self) -> SWAG:
        """The collector, set to save none of what the trainer's checkpoint holds already."""
        twin = copy.copy(self.swag)
        twin.save_fixed = False
        return twin

    def _settings(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        held = [
            {name: _plain(group[name]) for name in _HELD_SETTINGS if group.get(name) is not None}
            for group in groups
        ]
        if self.lr is not None:
            for settings, rate in zip(held, self._rates(len(held)), strict=True):
                settings["lr"] = rate
        if not any(settings.get("lr") for settings in held):
            raise SWAGError(
                "The learning rate is zero where collection starts, so the weights would never "
                "move. Give the callback lr=, or start after the warm-up and before the decay ends."
            )
        return held

    def _rates(self, groups: int) -> list[float]:
        assert self.lr is not None
        rates = self.lr if isinstance(self.lr, list) else [self.lr] * groups
        if len(rates) != groups:
            raise SWAGError(
                f"lr has {len(rates)} rates, and the optimiser has {groups} parameter groups. "
                "Give one rate for each group, or a single number for all."
            )
        return rates


def _groups(optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def _plain(value: Any) -> Any:
    return [float(item) for item in value] if isinstance(value, tuple | list) else float(value)


def _check_whole(network: nn.Module) -> None:
    """Refuse the marks that FSDP2, FSDP1 and DeepSpeed's ZeRO-3 leave on the weights."""
    marks = ("placements", "_is_flat_param", "_fsdp_flattened", "ds_id")
    if any(hasattr(tensor, mark) for tensor in network.parameters() for mark in marks):
        raise SWAGError(
            "The weights are sharded, and a trainer's checkpoint would keep only one rank's "
            "statistics. Under FSDP2, use pyro_swag.integrations.distributed.ShardedSWAG."
        )

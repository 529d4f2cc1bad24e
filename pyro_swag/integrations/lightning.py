"""SWAG for Lightning's `Trainer`. Needs the ``lightning`` extra."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..core.errors import SWAGError, import_extra, warn
from ..networks.collector import SWAG
from .schedule import CollectionSchedule

if TYPE_CHECKING:
    from lightning import pytorch as pl
else:
    pl = import_extra("lightning.pytorch", "lightning")

__all__ = ["SWAGCallback"]


class SWAGCallback(pl.Callback):
    """Holds the learning rate from a chosen epoch on, and collects snapshots into `swag`.

    Its state is part of Lightning's own checkpoints, so ``fit(ckpt_path=...)`` resumes it. A
    trainer may have several, such as one for each submodule.

    Args:
        start: How many epochs to train first. It may be fractional.
        lr: The rate to hold, or one for each parameter group, whatever any scheduler says. By
            default, the rates in force at `start`.
        every: Collect after this many optimiser steps, instead of after each epoch.
        submodule: The name of the network inside the `LightningModule`, if that has no
            ``forward`` of its own.
        collector_options: Passed to `SWAG`, such as ``rank`` and ``params``.
    """

    def __init__(
        self,
        start: float,
        lr: float | Sequence[float] | None = None,
        every: int | None = None,
        *,
        submodule: str = "",
        **collector_options: Any,
    ) -> None:
        self._schedule = CollectionSchedule(start, lr, every, collector_options)
        self._submodule = submodule
        self._is_fitting = False
        self._trained_on: torch.device | None = None

    @property
    def swag(self) -> SWAG:
        """The collector, for `predict`, `tune` and `save`."""
        swag = self._schedule.swag
        trained_on, self._trained_on = self._trained_on, None
        if trained_on and trained_on.type != "cpu" and swag.weights.reference().is_cpu:
            warn(
                f"Lightning moved the module from {trained_on} to the CPU when fit() ended, so "
                f"predict() and tune() will run on the CPU. To run them on {trained_on}, call "
                f'module.to("{trained_on}") first, and the statistics will follow.'
            )
        return swag

    @property
    def state_key(self) -> str:
        """Tells its state in a checkpoint from that of another `SWAGCallback`."""
        schedule = self._schedule
        own = {"start": schedule.start, "every": schedule.every, "submodule": self._submodule}
        return self._generate_state_key(**own, **dict(sorted(schedule.collector_options.items())))

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._module, self._is_fitting = pl_module, stage == "fit"
        if any(other._schedule.lr != self._schedule.lr for other in _callbacks_of(trainer)):
            raise SWAGError(
                "The SWAG callbacks of one trainer hold the same optimisers, so give each the "
                "same lr. For rates that differ, pass a list with one for each parameter group."
            )

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The only callback takes the only state, also if its options, and so its key, changed.
        states = checkpoint["callbacks"]
        keys = [key for key in states if str(key).startswith(type(self).__qualname__)]
        if len(keys) == len(_callbacks_of(trainer)) == 1:
            states[self.state_key] = states.pop(keys[0])

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._schedule.begin_run(self._network(), trainer.global_step, trainer.max_epochs)
        if 0 < self._schedule.start < 1 and math.isinf(trainer.num_training_batches):
            warn(
                f"The loader has no length, so start={self._schedule.start:g} cannot be found "
                "within the first epoch, and collection starts when that epoch ends. Give the "
                "length of an epoch with Trainer(limit_train_batches=...)."
            )

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        epoch, length = trainer.current_epoch, trainer.num_training_batches
        if epoch and math.isinf(length):  # The earlier epochs have measured the loader.
            length = (trainer.fit_loop.total_batch_idx - batch_idx) / epoch
        epochs_done = epoch + min(batch_idx / length, 1)
        self._schedule.before_step(trainer.optimizers, epochs_done, trainer.global_step)

    def on_before_optimizer_step(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        # The module itself may have set a rate since the batch began, as for a manual warm-up.
        self._schedule.hold(trainer.optimizers)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._schedule.hold(trainer.optimizers)  # So that loggers see the rate in use.
        # A checkpoint can precede on_train_epoch_end, which a resumed run then skips.
        self._schedule.after_step(trainer.global_step, trainer.is_last_batch)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._schedule.after_step(trainer.global_step, trainer.is_last_batch)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._schedule.end_run()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Lightning has just moved the module to the CPU, to free the accelerator's memory.
        if self._schedule.is_attached:
            swag = self._schedule.swag
            swag.to(swag.weights.reference().device)
            self._trained_on = trainer.strategy.root_device

    def state_dict(self) -> dict[str, Any]:
        if self._schedule.held is None:
            return {}
        statistics = dict(self._schedule.statistics().state_dict())
        return {"progress": self._schedule.progress(), "swag": statistics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # test(ckpt_path="best") restores callbacks too, and must not cost the later snapshots.
        if self._is_fitting or not self._schedule.is_attached:
            swag = self._schedule.attach(self._network(), state_dict["progress"])
            swag.load_state_dict(state_dict["swag"])

    def _network(self) -> nn.Module:
        return self._module.get_submodule(self._submodule)


def _callbacks_of(trainer: Any) -> list[SWAGCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, SWAGCallback)]

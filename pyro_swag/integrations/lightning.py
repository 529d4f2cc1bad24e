"""SWAG for Lightning's `Trainer`. Needs the ``lightning`` extra."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from ..core.checks import import_extra
from ..networks.collector import SWAG
from .schedule import CollectionSchedule

if TYPE_CHECKING:
    from lightning import pytorch as pl
else:
    pl = import_extra("lightning.pytorch", "lightning")

__all__ = ["SWAGCallback"]


class SWAGCallback(pl.Callback):
    """Holds the learning rate from a chosen epoch on, and collects snapshots into `swag`.

    Its state is part of Lightning's own checkpoints, so ``fit(ckpt_path=...)`` resumes it.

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

    @property
    def swag(self) -> SWAG:
        """The collector, for `predict`, `tune` and `save`."""
        return self._schedule.swag

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._module, self._is_fitting = pl_module, stage == "fit"

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._schedule.begin_run(self._network(), trainer.global_step, trainer.max_epochs)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        epochs_done = trainer.current_epoch + batch_idx / trainer.num_training_batches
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

    def state_dict(self) -> dict[str, Any]:
        if self._schedule.held is None:
            return {}
        with self._schedule.statistics_only() as swag:
            return {"progress": self._schedule.progress(), "swag": dict(swag.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # test(ckpt_path="best") restores callbacks too, and must not cost the later snapshots.
        if not self._is_fitting and self._schedule.is_attached:
            return
        swag = self._schedule.empty_collector(self._network())
        swag.load_state_dict(state_dict["swag"])
        self._schedule.resume(state_dict["progress"], swag)

    def _network(self) -> nn.Module:
        return self._module.get_submodule(self._submodule)

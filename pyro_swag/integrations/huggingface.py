"""SWAG for the Hugging Face `Trainer`. Needs the ``huggingface`` extra."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..core.checks import import_extra
from ..core.errors import StateError
from ..networks.collector import SWAG
from .schedule import CollectionSchedule

if TYPE_CHECKING:
    import transformers
else:
    transformers = import_extra("transformers", "huggingface")

__all__ = ["SWAGCallback"]

_FILE_NAME = "swag.safetensors"
_RECORD = "pyro_swag"


class SWAGCallback(transformers.TrainerCallback):
    """Holds the learning rate from a chosen epoch on, and collects snapshots into `swag`.

    It adds ``swag.safetensors`` to each of the trainer's checkpoints, and reads it back under
    ``train(resume_from_checkpoint=...)``. With peft, the adapters are what is collected.

    Args:
        start: How many epochs to train first. It may be fractional.
        lr: The rate to hold, or one for each parameter group, whatever the scheduler says. By
            default, the rates in force at `start`.
        every: Collect after this many optimiser steps, instead of after each epoch.
        collector_options: Passed to `SWAG`, such as ``rank`` and ``params``.
    """

    def __init__(
        self,
        start: float,
        lr: float | Sequence[float] | None = None,
        every: int | None = None,
        **collector_options: Any,
    ) -> None:
        self._schedule = CollectionSchedule(start, lr, every, collector_options)

    @property
    def swag(self) -> SWAG:
        """The collector, for `predict`, `tune` and `save`."""
        return self._schedule.swag

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any
    ) -> None:
        record = state.stateful_callbacks.get(_RECORD)
        if record is None:
            self._schedule.attach(model)
        else:
            self._schedule.resume(record, self._restore(model, record, args, state))
        self._schedule.begin_run(model, state.global_step, state.num_train_epochs)

    def on_step_begin(
        self, args: Any, state: Any, control: Any, optimizer: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        self._schedule.before_step([optimizer], state.epoch or 0, state.global_step)
        scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)
        if self._schedule.held is not None and hasattr(scheduler, "_last_lr"):
            # The trainer logs the scheduler's rate, not the optimiser's.
            scheduler._last_lr = [settings["lr"] for settings in self._schedule.held]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_step(args, state, ends_epoch=float(state.epoch).is_integer())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A data set without a length ends its epochs at fractional values of state.epoch.
        self._after_step(args, state, ends_epoch=not control.should_training_stop)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_resumable = args.should_save and not state.is_hyper_param_search
        if is_resumable and self._schedule.held is not None:
            with self._schedule.statistics_only() as swag:
                swag.save(_checkpoint(args.output_dir, state) / _FILE_NAME)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._schedule.end_run()

    def _after_step(self, args: Any, state: Any, ends_epoch: bool) -> None:
        if self._schedule.held is None:
            return
        self._schedule.after_step(state.global_step, ends_epoch)
        # This goes into trainer_state.json. As an ExportableState, the callback would be
        # replaced on resuming, and the user's own reference to it would stay empty.
        record = state.stateful_callbacks.setdefault(_RECORD, {})
        if record.get("last_step") != self._schedule.last_step:
            record.update(self._schedule.progress(), signature=_signature(self.swag))
        record["output_dir"] = str(Path(args.output_dir).absolute())

    def _restore(self, model: nn.Module, record: dict[str, Any], args: Any, state: Any) -> SWAG:
        """Callbacks are not told which checkpoint was loaded, so its file is found by signature."""
        folders = [_checkpoint(root, state) for root in (record["output_dir"], args.output_dir)]
        if isinstance(args.resume_from_checkpoint, str):
            folders.insert(0, Path(args.resume_from_checkpoint))
        for path in (folder / _FILE_NAME for folder in folders):
            if path.is_file():
                swag = self._schedule.empty_collector(model).load(path)
                if _signature(swag) == record["signature"]:
                    return swag
        raise StateError(
            f"The checkpoint was saved during collection, but its own {_FILE_NAME} is not in "
            f"{' or '.join(dict.fromkeys(map(str, folders)))}. If it has moved, name its folder "
            "in TrainingArguments(resume_from_checkpoint=...) too."
        )


def _checkpoint(output_dir: str, state: Any) -> Path:
    return Path(output_dir) / f"checkpoint-{state.global_step}"


def _signature(swag: SWAG) -> list[int]:
    """Tells one run's statistics from another's, by a sample of the mean."""
    mean = swag.moments.mean
    sample = mean[:: len(mean) // 1024 + 1].tolist()
    return [swag.num_snapshots, zlib.crc32(str(sample).encode())]

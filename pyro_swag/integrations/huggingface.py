"""SWAG for the Hugging Face `Trainer`. Needs the ``huggingface`` extra."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..core.errors import StateError, import_extra, warn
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
    ``train(resume_from_checkpoint=...)``. When training ends, it writes the final statistics to
    ``output_dir`` too, unless ``save_strategy="no"``. With peft, it collects the adapters.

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
        self._steps_in_stream: int | None = None

    @property
    def swag(self) -> SWAG:
        """The collector, for `predict`, `tune` and `save`."""
        return self._schedule.swag

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any
    ) -> None:
        record = state.stateful_callbacks.pop(_RECORD, {})
        self._steps_in_stream = record.get("steps_in_stream")
        self._schedule.attach(model)
        if record.get("held") is not None:
            self._resume(model, record, args, state.global_step)
        self._schedule.begin_run(model, state.global_step, state.num_train_epochs)
        # on_save comes after older checkpoints were deleted, and never for a just-in-time one.
        # Every checkpoint does end by writing the trainer's state, so ours goes just before.
        state.save_to_json = partial(self._save_with_trainer_state, state)

    def on_step_begin(
        self, args: Any, state: Any, control: Any, optimizer: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        steps = self._steps_in_stream
        epochs_done = state.global_step / steps if steps else state.epoch or 0
        self._schedule.before_step([optimizer], epochs_done, state.global_step)
        scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)
        if self._schedule.held is not None and hasattr(scheduler, "_last_lr"):
            # The trainer logs the scheduler's rate, not the optimiser's.
            scheduler._last_lr = [settings["lr"] for settings in self._schedule.held]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_step(state)

    def on_epoch_end(
        self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any
    ) -> None:
        # For a data set without a length, state.epoch counts shares of max_steps, not of the data.
        if not (self._steps_in_stream or transformers.trainer_utils.has_length(train_dataloader)):
            self._steps_in_stream = None if control.should_training_stop else state.global_step
        self._schedule.after_step(state.global_step, ends_epoch=not control.should_training_stop)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        vars(state).pop("save_to_json", None)
        writes = args.should_save and args.save_strategy != "no" and not state.is_hyper_param_search
        if writes and self._schedule.held is not None:
            # The checkpoints that remain may all be older than the last snapshot.
            try:
                self._schedule.statistics().save(Path(args.output_dir) / _FILE_NAME)
            except OSError as error:
                warn(
                    f"The final {_FILE_NAME} could not be written ({error}). The snapshots are "
                    "still in memory, so save them elsewhere with callback.swag.save(path)."
                )
        self._schedule.end_run()

    def _after_step(self, state: Any) -> None:
        self._schedule.after_step(state.global_step, float(state.epoch or 0).is_integer())

    def _save_with_trainer_state(self, state: Any, json_path: str) -> None:
        self._after_step(state)  # A just-in-time checkpoint comes before our on_step_end.
        record = {"step": state.global_step, "steps_in_stream": self._steps_in_stream}
        if self._schedule.held is not None:
            folder = Path(json_path).absolute().parent
            self._schedule.statistics().save(folder / _FILE_NAME)
            record |= self._schedule.progress()
            record |= {"signature": _signature(self.swag), "output_dir": str(folder.parent)}
        # As an ExportableState, the callback would be replaced on resuming, and the user's own
        # reference to it would stay empty.
        state.stateful_callbacks[_RECORD] = record
        type(state).save_to_json(state, json_path)

    def _resume(self, model: nn.Module, record: dict[str, Any], args: Any, step: int) -> None:
        """Callbacks are not told which checkpoint was loaded, so its file is found by signature."""
        # A run without the callback copies the record, unchanged, into its own checkpoints.
        if (saved_at := record.get("step", step)) != step:
            return warn(
                f"Training went on without the SWAG callback from step {saved_at} to step {step}, "
                "so a new collection starts here. To keep the earlier snapshots, resume from "
                f"checkpoint-{saved_at} instead."
            )
        places = record["output_dir"], args.output_dir
        folders = [Path(place) / f"checkpoint-{step}" for place in places]
        if isinstance(args.resume_from_checkpoint, str):
            folders.insert(0, Path(args.resume_from_checkpoint))
        for path in filter(Path.is_file, (folder / _FILE_NAME for folder in folders)):
            if _signature(self._schedule.attach(model, record).load(path)) == record["signature"]:
                return None
        raise StateError(
            f"The checkpoint was saved during collection, but its own {_FILE_NAME} is not in "
            f"{' or '.join(dict.fromkeys(map(str, folders)))}. If it has moved, name its folder "
            "in TrainingArguments(resume_from_checkpoint=...) too."
        )


def _signature(swag: SWAG) -> list[int]:
    """Tells one run's statistics from another's, by a sample of the mean."""
    mean = swag.moments.mean
    sample = mean[:: len(mean) // 1024 + 1].tolist()
    return [swag.num_snapshots, zlib.crc32(str(sample).encode())]

"""How a running recipe shows its progress, and offers states to resume from."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from tqdm.auto import tqdm

from ..core.moments import RunningMoments


class Progress(Protocol):
    """Where a recipe stands: its steps of SGD, the model's flat parameters, and the snapshots."""

    @property
    def step(self) -> int: ...
    @property
    def params(self) -> Tensor: ...
    @property
    def moments(self) -> RunningMoments | None: ...

    def state(self) -> dict[str, Any]:
        """All that the recipe needs in order to resume, as JSON values and tensors."""


class Monitor:
    """With no arguments it shows nothing and saves nothing.

    Args:
        save: Writes a checkpoint, which `keep` asks for once in `save_every` steps.

    Attributes:
        latest: The last progress that was kept, which is what Ctrl-C leaves.
    """

    def __init__(
        self,
        bar: tqdm | None = None,
        save: Callable[[Progress], None] | None = None,
        save_every: int = 1,
    ) -> None:
        self._bar, self._save, self._save_every = bar, save, save_every
        self.latest: Progress | None = None
        self._saved_step = 0

    def begin(self, description: str, total: int | None = None) -> None:
        if self._bar is not None:
            self._bar.set_description(description, refresh=False)
            self._bar.total = total
            self._bar.reset()

    def advance(self, count: int = 1) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def keep(self, progress: Progress, is_due: bool = False) -> None:
        """Offer a place from which the fit could go on. With `is_due`, it is saved at once."""
        if self.latest is None:
            self._saved_step = progress.step
        self.latest = progress
        is_due = is_due or progress.step - self._saved_step >= self._save_every
        if self._save is not None and is_due:
            self._save(progress)
            self._saved_step = progress.step

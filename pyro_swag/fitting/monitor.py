"""How a running stage shows its progress, and offers states to resume from."""

from collections.abc import Callable

from tqdm.auto import tqdm

from .state import FitState


class Monitor:
    """With no arguments it shows nothing and saves nothing.

    Args:
        save: Writes a checkpoint, which `keep` asks for once in `save_every` steps.

    Attributes:
        latest: The last state that was kept, which is what Ctrl-C leaves.
    """

    def __init__(
        self,
        bar: tqdm | None = None,
        save: Callable[[FitState], None] | None = None,
        save_every: int = 1,
    ) -> None:
        self._bar, self._save, self._save_every = bar, save, save_every
        self.latest: FitState | None = None
        self._saved_step = 0

    def begin(self, description: str, total: int | None = None) -> None:
        if self._bar is not None:
            self._bar.set_description(description, refresh=False)
            self._bar.total = total
            self._bar.reset()

    def advance(self, count: int = 1) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def keep(self, state: FitState, is_due: bool = False) -> None:
        """Offer a state from which the fit could go on. With `is_due`, it is saved at once."""
        if self.latest is None:
            self._saved_step = state.step
        self.latest = state
        is_due = is_due or state.step - self._saved_step >= self._save_every
        if self._save is not None and is_due:
            self._save(state)
            self._saved_step = state.step

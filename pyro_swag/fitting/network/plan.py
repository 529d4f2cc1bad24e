"""What the stages of one network fit share."""

from dataclasses import dataclass

from torch import Tensor

from ...models.architecture import Architecture
from ...models.serving import Serving
from ...models.target import Target
from .held_out import HeldOut
from .windows import Window


@dataclass(frozen=True)
class Plan:
    """The first stage makes it, and makes the same one again when a fit is resumed.

    Attributes:
        whole: The target on all the rows, in minibatches.
        trial: The same without any rows that were held out of them.
        held_out: Scores those rows, or the user's validation data. None if there are neither.
        units: The typical size of each latent, then of each parameter.
    """

    whole: Target
    trial: Target
    held_out: HeldOut | None
    serving: Serving | None
    architecture: Architecture
    units: Tensor
    windows: list[Window]

    @property
    def repeats(self) -> bool:
        """Whether the chosen window is to be run again, with the rows that were held out."""
        return self.trial is not self.whole

"""The settings of a fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyro.optim import PyroOptim
from torch.optim import Optimizer

from ..core.errors import SWAGError, check_choice, check_count, check_positive
from ..core.estimators import VARIANTS
from ..core.files import PathLike

#: The width of a guide that has learnt nothing yet, in the latents' own units, as in Pyro.
INITIAL_SCALE = 0.1

#: The least value of each count that a recipe chooses if it is None.
_OPTIONAL_COUNTS = {
    "warmup_steps": 0,
    "num_snapshots": 2,
    "every": 1,
    "epochs": 1,
    "batch_size": 1,
    "restarts": 0,
}


@dataclass(frozen=True)
class FitOptions:
    """`AutoSWAG` documents the fields."""

    rank: int = 20
    recipe: str = "auto"
    calibrate: bool = True
    init_scale: float = INITIAL_SCALE
    variant: str = "swag"
    scale: float = 1.0
    sketch: bool = False
    lr: float | None = None
    optim: Any = None
    schedule: Callable[[int], float] | None = None
    precondition: bool = True
    warmup_steps: int | None = None
    find_mode: bool = True
    num_snapshots: int | None = None
    every: int | None = None
    calibration_passes: int = 80
    check: bool = True
    correct: bool = True
    restarts: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    validation: Any = None
    checkpoint: PathLike | None = None
    checkpoint_every: int = 1000
    progress: bool = True
    #: Whether the user chose the start, which the network recipe then keeps.
    keeps_start: bool = False

    def __post_init__(self) -> None:
        for name in ("rank", "calibration_passes", "checkpoint_every"):
            check_count(name, getattr(self, name))
        for name, least in _OPTIONAL_COUNTS.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        check_choice("recipe", self.recipe, ("auto", "statistical", "network"))
        check_choice("variant", self.variant, VARIANTS)
        check_positive("scale", self.scale)
        check_positive("init_scale", self.init_scale)
        if self.lr is not None:
            check_positive("lr", self.lr)
        if self.calibrate and (self.variant != "swag" or self.scale != 1):
            raise SWAGError(
                "variant and scale shape the published estimator, which calibration replaces. "
                "Pass calibrate=False with them."
            )
        if self.optim is None:
            return
        if isinstance(self.optim, Optimizer) or not callable(self.optim):
            raise SWAGError(
                "optim must be a Pyro optimiser, or a function from a list of parameters to a "
                "torch optimiser, such as: lambda parameters: torch.optim.SGD(parameters, lr=1e-3)"
            )
        if isinstance(self.optim, PyroOptim) and (self.lr is not None or self.schedule is not None):
            raise SWAGError(
                "A Pyro optimiser carries its own rate and schedule. Leave out lr and schedule."
            )

"""The settings of a fit, and the optimiser that the user may give among them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.optim import Optimizer

from ..core.errors import SWAGError, check_choice, check_count, check_positive
from ..core.estimators import VARIANTS
from ..core.files import PathLike

#: The width of a guide that has learnt nothing yet, in the latents' own units, as in Pyro.
INITIAL_SCALE = 0.1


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
        fewest = {"warmup_steps": 0, "restarts": 0, "num_snapshots": 2}
        for name in (*fewest, "every", "epochs", "batch_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), fewest.get(name, 1))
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
        if isinstance(self.optim, Optimizer) or not (self.optim is None or callable(self.optim)):
            raise SWAGError(
                "optim must be a Pyro optimiser, or a function from a list of parameters to a "
                "torch optimiser, such as: lambda parameters: torch.optim.SGD(parameters, lr=1e-3)"
            )
        if isinstance(self.optim, PyroOptim) and (self.lr is not None or self.schedule is not None):
            raise SWAGError(
                "A Pyro optimiser carries its own rate and schedule. Leave out lr and schedule."
            )


class UserOptimizer:
    """A Pyro optimiser or scheduler, or a factory of torch optimisers."""

    def __init__(self, optim: Any, point: Tensor, lr: float | None) -> None:
        self.optim = optim
        self.parameter = torch.nn.Parameter(point.clone())
        if not isinstance(optim, PyroOptim):
            self.optim = optim([self.parameter])
            self.rates = [lr or group["lr"] for group in self.optim.param_groups]

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        self.parameter.data.copy_(point)
        self.parameter.grad = gradient.clone()
        if isinstance(self.optim, PyroOptim):
            self.optim([self.parameter])
            if isinstance(self.optim, PyroLRScheduler):
                self.optim.optim_objs[self.parameter].step()
        else:
            for group, rate in zip(self.optim.param_groups, self.rates, strict=True):
                group["lr"] = rate * factor
            self.optim.step()
        point.copy_(self.parameter.data)

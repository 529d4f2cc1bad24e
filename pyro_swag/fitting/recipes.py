"""The recipes: each is a short list of stages, run in turn."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Generator

from ..models.target import Target
from .assess import assess
from .calibrate import calibrate
from .check import check
from .collect import collect
from .mode import find_mode
from .monitor import Monitor
from .optimise import optimise
from .options import FitOptions
from .state import FitState, Info

Stage = Callable[[Target, FitState, Generator, FitOptions, Monitor], tuple[FitState, Info]]


@dataclass(frozen=True)
class Recipe:
    """`name` is what the report calls it."""

    name: str
    stages: tuple[Stage, ...]


STATISTICAL = Recipe("statistical", (optimise, find_mode, collect, calibrate, assess, check))
PUBLISHED = Recipe("statistical", (optimise, find_mode, collect, assess))
#: For snapshots or a Gaussian that the user's own loop has made.
CALIBRATION = Recipe("statistical", (calibrate, assess, check))


def recipe_for(target: Target, options: FitOptions) -> Recipe:
    return STATISTICAL if options.calibrate else PUBLISHED


def to_mode(
    target: Target, options: FitOptions, generator: Generator, monitor: Monitor
) -> FitState:
    """The warm-up and the search for a mode alone, for methods that need no snapshots."""
    state = FitState(target.start, target.params)
    for stage in (optimise, find_mode):
        state, _ = stage(target, state, generator, options, monitor)
    return state

"""The package's exceptions and its warning, and the checks of arguments that raise them."""

import importlib
import math
import sys
import warnings
from collections.abc import Collection, Iterator
from numbers import Integral
from types import FrameType, ModuleType
from typing import Any

_LIBRARIES = ("pyro_swag", "pyro", "torch", "contextlib")


class SWAGError(Exception):
    """Base of the package's errors."""


class NotFittedError(SWAGError):
    """The snapshots collected so far do not define a posterior."""


class DivergenceError(SWAGError):
    """Weights or a loss became NaN or infinite."""


class ModelError(SWAGError):
    """The Pyro model has a structure that a Gaussian guide cannot serve."""


class StateError(SWAGError):
    """A saved file or state is damaged, foreign, too new or for another architecture."""


class TooLargeError(SWAGError, MemoryError):
    """The request would need more memory than is allowed or installed."""


class SWAGWarning(UserWarning):
    """The result is usable, but probably not what was intended."""


def warn(message: str) -> None:
    """Issue a `SWAGWarning` that points at the user's own line."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SWAGWarning, stacklevel=level)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SWAGError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        bound = "zero or more" if allow_zero else "above zero"
        raise SWAGError(f"{name} must be a finite number, {bound}, not {value!r}.")
    return number


def check_probability(name: str, value: float) -> float:
    if not 0 < value < 1:
        raise SWAGError(f"{name} must lie strictly between 0 and 1, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SWAGError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_reiterable(name: str, batches: Any) -> None:
    if isinstance(batches, Iterator):
        raise SWAGError(
            f"{name} is a one-shot iterator, but several passes over it are needed. "
            "Pass a DataLoader or a list of batches."
        )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This feature needs the '{extra}' extra, and {error.name} is not installed. "
            f'In a checkout of pyro_swag, run: pip install ".[{extra}]"'
        ) from error


def import_arviz() -> Any:
    """ArviZ, without the notice of a coming redesign that version 0.23 gives on import."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        return importlib.import_module("arviz")

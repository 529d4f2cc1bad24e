"""The package's exceptions and its warning."""

import sys
import warnings
from types import FrameType

_LIBRARIES = ("pyro_swag", "pyro", "torch", "contextlib")


class SWAGError(ValueError, RuntimeError):
    """Base of the package's errors.

    torch and Pyro raise either built-in class for the same faults, so both catch this one.
    """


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

"""Running a fit from a seed, with its CPU seconds and its warnings."""

import time
import warnings
from typing import Any, NamedTuple

import pyro

from pyro_swag import SWAGWarning


class Timed(NamedTuple):
    guide: Any
    seconds: float
    has_warned: bool


def timed(seed, fit, *args, **kwargs):
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        began = time.process_time()
        guide = fit(*args, **kwargs)
        seconds = time.process_time() - began
    return Timed(guide, seconds, any(issubclass(w.category, SWAGWarning) for w in caught))


def worst(errors):
    """The greatest error of a mean, and the least and the greatest ratio of sds."""
    shifts, lows, highs = zip(*errors, strict=True)
    return max(shifts), min(lows), max(highs)


def is_accurate(shift, low, high):
    return shift <= 0.2 and low >= 0.85 and high <= 1.15


def error_cell(errors):
    """The worst of some errors as a table's cell, in bold if they are all accurate."""
    shift, low, high = worst(errors)
    text = f"{shift:.2f} / {low:.2f}–{high:.2f}"
    return f"**{text}**" if is_accurate(shift, low, high) else text

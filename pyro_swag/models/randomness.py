"""Noticing random numbers that Python or NumPy draws, which neither a graph nor `vmap` redraws.

Comparing two runs would miss a rare event. A generator's state moves whatever it drew.
"""

import gc
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np


@dataclass
class Watch:
    has_drawn: bool = False


@contextmanager
def watching_generators() -> Iterator[Watch]:
    """Watch every generator that exists, since a model can hold one anywhere."""
    generators = _all_generators()
    watch, before = Watch(), pickle.dumps(generators)
    yield watch
    watch.has_drawn = pickle.dumps(generators) != before


def _all_generators() -> list[Any]:
    kinds = {random.Random, np.random.RandomState, *np.random.BitGenerator.__subclasses__()}
    objects = gc.get_objects()
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))

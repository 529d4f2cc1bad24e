"""Noticing random numbers that Python or NumPy draws, which neither a graph nor `vmap` redraws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np


@dataclass
class Watch:
    has_drawn: bool = False


@contextmanager
def watching_generators() -> Iterator[Watch]:
    def states() -> tuple:
        return random.getstate(), repr(np.random.get_state())

    watch, before = Watch(), states()
    yield watch
    watch.has_drawn = states() != before

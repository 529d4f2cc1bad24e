"""Noticing random numbers that Python or NumPy draws, which neither a graph nor `vmap` redraws.

Comparing two runs would miss a rare event. A generator's state moves whatever it drew.
"""

import gc
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
# Code that keeps no generator of its own, and is too large to search.
_LIBRARIES = {"torch", "pyro", "pyro_swag", "numpy", "pandas", *sys.stdlib_module_names}


@dataclass
class Watch:
    has_drawn: bool = False


@contextmanager
def watching_generators(function: Callable) -> Iterator[Watch]:
    """Watch the global generators, and those that `function` can reach, during the block."""
    own = _reachable_generators(function)

    def states() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), own))

    watch, before = Watch(), states()
    yield watch
    # The system's generator has no state to watch, so it is taken to be in use.
    watch.has_drawn = states() != before or None in own


def _reachable_generators(root: Any) -> list[Any]:
    found, seen, waiting = [], {}, [root]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), _GENERATORS):
            found.append(None if isinstance(value, random.SystemRandom) else value)
        else:
            waiting.extend(filter(gc.is_tracked, _held_by(value)))
    return found


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, ModuleType | FrameType):
        return []
    if issubclass(kind, type) and _is_library(value.__module__):
        return []
    if kind is not FunctionType:
        return gc.get_referents(value)
    held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    return held if _is_library(value.__globals__.get("__name__")) else held + _globals_of(value)


def _globals_of(function: FunctionType) -> list[Any]:
    """The globals that a function names, also through the modules that it names."""
    names = _names(function.__code__)
    values = [scope.get(name) for scope in (function.__globals__, sys.modules) for name in names]
    opened = set()
    for value in values:  # The list grows as modules are opened.
        if type(value) is ModuleType and value not in opened and not _is_library(value.__name__):
            opened.add(value)
            values.extend(map(vars(value).get, names))
    return values


def _names(code: CodeType) -> set[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES

"""What a subsampled plate is given in place of the indices that it would draw."""

import sys
from typing import Any

import pyro
from torch import Tensor


class Unread:
    """Indices that cannot be read. A model that accepts them uses the plate only for its scale."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size


def subsample(indices: Tensor | None, size: int) -> Any:
    """The value for the subsample site of a plate that is being made, with this `size`."""
    if indices is None:
        return Unread(size)
    if len(indices) == size:
        return indices
    resize_plate(indices)
    return Unread(size)


def resize_plate(indices: Tensor) -> None:
    """Make the plate that is being constructed use `indices`, however many there are.

    A plate insists on its own `subsample_size`, and shows itself to no handler, so it is found on
    the call stack. Only that one object changes. Callers verify the result through the model.
    """
    frame: Any = sys._getframe()
    while type(plate := frame.f_locals.get("self")) is not pyro.plate:
        frame = frame.f_back
    plate.__class__, plate.given = _ResizedPlate, indices


class _ResizedPlate(pyro.plate):
    subsample_size = property(lambda self: len(self.given), lambda self, _: None)
    _indices = property(lambda self: self.given, lambda self, _: None)

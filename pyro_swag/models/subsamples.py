"""What a subsampled plate is given in place of the indices that it would draw."""

from typing import Any

from torch import Tensor

from ..core.private import resize_plate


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

"""High-precision algebra on short, very wide matrices, a block of columns at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 1 << 20


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or float32 where it is narrower than that."""
    return torch.promote_types(dtype, torch.float32)


def precise(tensor: Tensor) -> Tensor:
    """`tensor` in float64. Apple's GPUs have no such type, so there it moves to the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def column_blocks(rows: Tensor) -> Iterator[slice]:
    """Slices of the last dimension, each small enough for a temporary copy not to matter."""
    width = max(1024, _BLOCK_ELEMENTS // max(1, len(rows)))
    return (slice(start, start + width) for start in range(0, rows.shape[-1], width))


def precise_gram(rows: Tensor) -> Tensor:
    """``rows @ rows.T`` in float64."""
    gram = precise(rows.new_zeros(len(rows), len(rows)))
    for block in column_blocks(rows):
        part = precise(rows[:, block])
        gram += part @ part.T
    return gram

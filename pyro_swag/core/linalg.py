"""Algebra on short, very wide matrices, a block of columns at a time."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 1 << 20


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or float32 where it is narrower than that."""
    return torch.promote_types(dtype, torch.float32)


@cache
def has_float64(device: torch.device) -> bool:
    """Whether `device` can hold float64. Apple's GPUs cannot."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def precise(tensor: Tensor) -> Tensor:
    """`tensor` in float64, and on the CPU if its own device has no such type."""
    return (tensor if tensor.is_cpu or has_float64(tensor.device) else tensor.cpu()).double()


def converted(tensor: Tensor, like: Tensor) -> Tensor:
    """``tensor.to(like)``, such that no device without float64 meets it, even in a gradient."""
    recast = precise(tensor) if like.dtype == torch.float64 else tensor.to(like.dtype)
    return recast.to(like.device)


def column_blocks(rows: Tensor) -> Iterator[slice]:
    """Slices of the last dimension, each small enough for a temporary copy not to matter."""
    width = max(1024, _BLOCK_ELEMENTS // max(1, len(rows)))
    return (slice(start, start + width) for start in range(0, rows.shape[-1], width))


def add_mixed_rows_(out: Tensor, mixing: Tensor, rows: Tensor) -> None:
    """``out += mixing @ rows``, where `rows` may have another dtype or device."""
    is_beside = rows.dtype == out.dtype and rows.device == out.device
    for block in [slice(None)] if is_beside and not out.is_cpu else column_blocks(rows):
        if len(rows):
            out[:, block].addmm_(mixing, rows[:, block].to(out))


def precise_gram(rows: Tensor) -> Tensor:
    """``rows @ rows.T`` in float64."""
    gram = precise(rows.new_zeros(len(rows), len(rows)))
    for block in column_blocks(rows):
        part = precise(rows[:, block])
        gram += part @ part.T
    return gram

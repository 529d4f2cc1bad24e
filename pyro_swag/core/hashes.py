"""Hashes that tell whether tensors, or single rows of them, are the same as some seen before."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tables import is_array


def checksum(values: Iterable[Any], most: int | None = None) -> int:
    """A hash of tensors, arrays, numbers and strings, in order. Other objects are passed over.

    It is the same in every process, and has 48 bits, which a float and JSON keep exactly.

    Args:
        most: Read only about this many entries of each tensor, spread evenly over it.
    """
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(str(list(value.shape)).encode())
            if value.layout != torch.strided:
                value = value.to_sparse().coalesce().values()
            flat = value.detach().reshape(-1)
            digest.update(_words(flat[:: (len(flat) // most) | 1] if most else flat).data)
        elif is_array(value):
            array = np.asarray(value)
            digest.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
        elif isinstance(value, int | float | str):
            digest.update(repr(value).encode())
    return int.from_bytes(digest.digest()[:6])


def row_hashes(parts: Iterable[tuple[Tensor, int]]) -> np.ndarray:
    """A hash of each row that some tensors, each given with the axis of its rows, make together.

    Trailing zeros, as in padding, change nothing.
    """
    keys = np.zeros(1, np.uint64)
    for tensor, axis in parts:
        rows = tensor.detach().to_dense().movedim(axis, 0)
        words = _words(rows.reshape(-1))
        words = words.reshape(len(rows), len(words) // max(len(rows), 1))
        sums = np.einsum("ij,j->i", words, _odd_numbers(words.shape[1]), dtype=np.uint64)
        keys = _mixed(keys + sums)
    return keys


def unordered(hashes: np.ndarray) -> int:
    """One number for some rows in any order. Those of several batches add up exactly."""
    return int((hashes >> np.uint64(32)).sum())


def _words(flat: Tensor) -> np.ndarray:
    flat = flat.cpu().float() if flat.element_size() < 4 else flat.cpu()
    packed = flat.clone(memory_format=torch.contiguous_format)
    return packed.view(torch.int32).numpy().view(np.uint32)


@lru_cache(maxsize=4)
def _odd_numbers(count: int) -> np.ndarray:
    return _mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(values: np.ndarray) -> np.ndarray:
    """Scrambles the bits, so that a sum of results does not depend linearly on the values."""
    for _ in range(2):
        values = values * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio.
        values = values ^ (values >> np.uint64(32))
    return values

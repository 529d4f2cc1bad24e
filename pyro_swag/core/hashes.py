"""Hashes that tell whether tensors, or single rows of them, are the same as some seen before."""

import hashlib
import zlib
from collections.abc import Iterable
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
    columns = [_words(tensor.to_dense().movedim(axis, 0)) for tensor, axis in parts]
    rows = ([part.tobytes().rstrip(b"\0") for part in row] for row in zip(*columns, strict=True))
    return np.array([zlib.crc32(b"|".join(row)) for row in rows], np.int64)


def _words(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16."""
    tensor = tensor.detach().cpu()
    return np.ascontiguousarray((tensor.float() if tensor.element_size() < 4 else tensor).numpy())

"""Hashes that tell whether tensors, or single rows of them, are the same as some seen before."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tables import is_array


def checksum(values: Iterable[Any], most: int | None = None) -> int:
    """A hash of the tensors and arrays among `values`, of which it reads about `most` entries."""
    parts = []
    for value in values:
        if isinstance(value, Tensor):
            is_sparse = value.layout != torch.strided
            flat = (value.to_sparse().coalesce().values() if is_sparse else value).reshape(-1)
            words = _words(flat[:: (len(flat) // most) | 1] if most else flat)
            parts.append((value.shape, hashlib.sha256(words.data).digest()))
        elif is_array(value):
            parts.append(_plain(value))
    return summarised(parts)


def digest(batches: Iterable[list[Any]], axes: Mapping[int, int]) -> Counter[Any]:
    """Hashes of a pass, for each tensor and each pair, that ignore the order of the rows.

    Checkpoints hold these, so they must not change.

    Args:
        batches: The leaves of each batch.
        axes: The axis of the rows, by a leaf's place among the tensors and arrays.
    """
    content: Counter[Any] = Counter()
    for leaves in batches:
        arrays = enumerate(x for x in leaves if isinstance(x, Tensor) or is_array(x))
        hashes = {n: row_hashes(x, axes.get(n)) for n, x in arrays if isinstance(x, Tensor)}
        pairs = combinations(sorted(axes.keys() & hashes.keys()), 2)
        for key, own in (hashes | {(m, n): mixed(hashes[m]) + hashes[n] for m, n in pairs}).items():
            content[key] += int((mixed(own) >> np.uint64(32)).sum())  # This cannot overflow.
        others = [_plain(x) for x in leaves if is_array(x) or isinstance(x, int | float | str)]
        content["others"] += sum(map(summarised, others))
    return content


def summarised(value: Any) -> int:
    """48 bits, which a float and JSON keep exactly, for anything with a stable `repr`."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:6])


def row_hashes(tensor: Tensor, axis: int | None) -> np.ndarray:
    """With no axis, the tensor is one row. Trailing zeros, as in padding, change nothing."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values() if axis is None else tensor.to_dense()
    rows = _words(tensor[None] if axis is None else tensor.movedim(axis, 0))
    words = rows.reshape(len(rows), math.prod(rows.shape[1:])).view(np.uint32)
    odd = mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return np.einsum("ij,j->i", words, odd, dtype=np.uint64)


def mixed(values: np.ndarray) -> np.ndarray:
    """Scrambles the bits, so that a sum of results does not depend linearly on the values."""
    for _ in range(2):
        values = values * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio.
        values = values ^ (values >> np.uint64(32))
    return values


def _plain(value: Any) -> Any:
    if not is_array(value):
        return value
    return array.tolist() if (array := np.asarray(value)).dtype.hasobject else array.tobytes()


def _words(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16."""
    tensor = tensor.detach().cpu()
    return np.ascontiguousarray((tensor.float() if tensor.element_size() < 4 else tensor).numpy())

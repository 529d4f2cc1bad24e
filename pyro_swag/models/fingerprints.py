"""Hashes of data, row by row, so that they can ignore the order of the rows."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.tables import is_array
from .calls import Call


class Digest:
    """Sums of hashes over a pass, for each argument and for each pair of those that hold rows.

    Attributes:
        content: The same for any order of the rows.
        order: By the position of each tensor; the same only if its rows come in the same order.
    """

    def __init__(self, calls: Iterable[Call], axes: Mapping[int, int]) -> None:
        self.content: Counter[Any] = Counter()
        self.order: Counter[int] = Counter()
        for number, call in enumerate(calls):
            hashes = {n: _row_hashes(t, axes.get(n)) for n, t in enumerate(call.tensors())}
            for n, values in hashes.items():
                self.content[n] += _total(values)
                self.order[n] += _total(values * _odd_numbers(len(values))) * (2 * number + 1)
            for m, n in itertools.combinations(sorted(axes), 2):
                self.content[m, n] += _total(_mixed(hashes[m]) + hashes[n])
            self.content["others"] += sum(map(_other_hash, call.leaves()))


def summarised(values: Any) -> float:
    """One number, which JSON keeps exactly, for anything with a stable `repr`."""
    return float(int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:6]))


def row_keys(call: Call, axes: Mapping[int, int]) -> list[int]:
    """A hash of each row of a batch."""
    tensors, keys = call.tensors(), np.zeros(1, np.uint64)
    for position, axis in axes.items():
        keys = _mixed(keys + _row_hashes(tensors[position], axis))
    return keys.tolist()


def _row_hashes(tensor: Tensor, axis: int | None) -> np.ndarray:
    """With no axis, the tensor is one row. Trailing zeros, as in padding, change nothing."""
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values() if axis is None else tensor.to_dense()
    rows = tensor[None] if axis is None else tensor.movedim(axis, 0)
    rows = rows.float() if rows.element_size() < 4 else rows
    flat = rows.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.int32)
    words = flat.numpy().view(np.uint32).reshape(len(rows), len(flat) // max(len(rows), 1))
    return np.einsum("ij,j->i", words, _odd_numbers(words.shape[1]), dtype=np.uint64)


def _other_hash(leaf: Any) -> int:
    if is_array(leaf):
        array = np.asarray(leaf)
        return int(summarised(array.tolist() if array.dtype.hasobject else array.tobytes()))
    return int(summarised(leaf)) if isinstance(leaf, int | float | str) else 0


@lru_cache(maxsize=4)
def _odd_numbers(count: int) -> np.ndarray:
    return _mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(values: np.ndarray) -> np.ndarray:
    """Scrambles the bits, so that a sum of results does not depend linearly on the values."""
    for _ in range(2):
        values = values * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio.
        values = values ^ (values >> np.uint64(32))
    return values


def _total(values: np.ndarray) -> int:
    """The sum of the upper halves, which cannot overflow, so that batches add up exactly."""
    return int((_mixed(values) >> np.uint64(32)).sum())

"""Lining targets up with predictions, without ever broadcasting them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import SWAGError


def is_array(value: Any) -> bool:
    """Whether `value` is a NumPy array or a pandas table or column."""
    return isinstance(value, np.ndarray) or hasattr(value, "to_numpy")


def as_tensor(values: Any) -> Tensor:
    """Like `torch.as_tensor`, but also for read-only and reversed arrays, and for pandas."""
    if not is_array(values):
        return torch.as_tensor(values)
    array = np.array(values, order="C")
    if array.dtype.kind not in "biufc":
        raise SWAGError(f"Expected numbers, not an array of {array.dtype}. Convert it to numbers.")
    return torch.from_numpy(array)


def match_shape(targets: Any, shape: Sequence[int]) -> Tensor:
    """`targets` in `shape`, from which it may differ only by dimensions of size one."""
    targets = as_tensor(targets)
    if [size for size in targets.shape if size != 1] != [size for size in shape if size != 1]:
        raise SWAGError(
            f"Targets of shape {tuple(targets.shape)} do not match predictions of shape "
            f"{tuple(shape)}. Give one target for each prediction."
        )
    return targets.reshape(tuple(shape))


def class_labels(
    labels: Any, shape: Sequence[int], classes: int, ignore_index: int | None = None
) -> Tensor:
    """`labels` as int64 in `shape`, checked to be class indices or `ignore_index`."""
    labels = match_shape(labels, shape)
    indices = labels.long()
    wrong = (indices != labels) | (indices < 0) | (indices >= classes)
    if ignore_index is not None:
        wrong &= indices != ignore_index
    if wrong.any():
        raise SWAGError(
            f"Label {labels[wrong][0].item()} is out of range: with {classes} classes, labels "
            f"must be whole numbers from 0 to {classes - 1}. Renumber them, or leave them out."
        )
    return indices

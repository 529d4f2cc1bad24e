"""Arrays and tables as tensors, and targets lined up with predictions, never by broadcasting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import SWAGError


def is_array(value: Any) -> bool:
    """Whether `value` is a NumPy array or a pandas table or column."""
    return isinstance(value, np.ndarray) or hasattr(value, "to_numpy")


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas table."""
    return is_array(value) and hasattr(value, "columns")


def as_tensor(values: Any) -> Tensor:
    """Like `torch.as_tensor`, but also for read-only and reversed arrays, and for pandas.

    A table is a matrix of features, so it becomes floating-point unless every column holds
    integers. A column of categories that are not numbers becomes its codes. Columns of integers
    become int64, since torch cannot index with narrower ones and takes uint8 for a mask.
    """
    if not is_array(values):
        return torch.as_tensor(values)
    array = _table(values) if is_table(values) else _numbers(values, "an array")
    is_pixels = array.dtype == np.uint8 and array.ndim > 1
    if array.dtype.kind in "iu" and not is_pixels:
        array = array.astype(np.int64, copy=False)
    return torch.from_numpy(array)


def _table(table: Any) -> np.ndarray:
    columns = [_numbers(column, f"the column {name!r}") for name, column in table.items()]
    array = np.stack(columns, axis=1)
    # pandas.get_dummies gives bool columns, or uint8 ones on request.
    has_dummies = any(column.dtype in (np.bool_, np.uint8) for column in columns)
    return array.astype(np.promote_types(array.dtype, np.float32)) if has_dummies else array


def _numbers(values: Any, what: str) -> np.ndarray:
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise SWAGError(
            "A tensor cannot carry the mask of a NumPy masked array, so the masked entries would "
            "count as data. Leave those rows out, or pass array.filled(0) and ~array.mask to a "
            "model that applies the mask with poutine.mask."
        )
    categories = getattr(values, "cat", values)
    if hasattr(categories, "codes") and categories.categories.dtype.kind not in "biuf":
        if (categories.codes < 0).any():
            raise SWAGError(
                f"Some categories are missing in {what}. Leave those rows out, or give them a "
                "category of their own."
            )
        values = categories.codes
    if hasattr(getattr(values, "dtype", None), "numpy_dtype"):  # One of pandas' nullable types.
        has_gaps = values.isna().any()
        values = values.astype(float if has_gaps else values.dtype.numpy_dtype)
    array = np.array(values, order="C")
    if array.dtype.kind not in "biufc":
        raise SWAGError(
            f"Expected numbers, not {what} of {array.dtype}. Convert it to numbers, with "
            "pandas.get_dummies or .astype('category').cat.codes say."
        )
    return array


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

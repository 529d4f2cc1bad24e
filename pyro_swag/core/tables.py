"""Arrays and tables as tensors, with columns, categories and rows that keep their meaning.

pandas is never imported here. Its objects are known by their methods.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import SWAGError
from .private import keystr, tree_flatten_with_path, tree_unflatten


def is_array(value: Any) -> bool:
    """Whether `value` is a NumPy array or a pandas table or column."""
    return isinstance(value, np.ndarray) or hasattr(value, "to_numpy")


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas table."""
    return is_array(value) and hasattr(value, "columns")


def is_labelled(value: Any) -> bool:
    """Whether `value` is a pandas table, column or array of categories."""
    return hasattr(value, "to_numpy") and hasattr(value, "isna")


def as_tensor(values: Any) -> Tensor:
    """Like `torch.as_tensor`, but also for read-only and reversed arrays, and for pandas.

    A table is a matrix of features, so it becomes floating-point unless every column holds
    integers. A column of categories that are not numbers becomes its codes. Columns of integers
    become int64, since torch cannot index with narrower ones and takes uint8 for a mask.
    """
    if not is_array(values):
        return torch.as_tensor(values)
    array = _table(values) if is_table(values) else _numbers(values, _described(values))
    is_pixels = array.dtype == np.uint8 and array.ndim > 1
    if array.dtype.kind in "iu" and not is_pixels:
        array = array.astype(np.int64, copy=False)
    return torch.from_numpy(array)


def _table(table: Any) -> np.ndarray:
    columns = [_numbers(column, _described(column)) for _, column in table.items()]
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
    if hasattr(values, "convert_dtypes") and values.dtype == object:
        values = values.convert_dtypes()  # Booleans that once had an empty cell among them.
    if hasattr(getattr(values, "dtype", None), "numpy_dtype"):  # One of pandas' nullable types.
        has_gaps = values.isna().any()
        values = values.astype(float if has_gaps else values.dtype.numpy_dtype)
    array = np.array(values, order="C")
    if array.dtype == object and all(isinstance(cell, Real | np.bool_) for cell in array.flat):
        array = np.array(array.tolist())  # What `to_numpy` makes of numbers beside booleans.
    if array.dtype.kind not in "biufc":
        texts = [str(cell) for cell in array.flat]
        example = min(
            texts, key=lambda text: text.lstrip("-").replace(".", "", 1).isdigit(), default=""
        )
        raise SWAGError(
            f"Expected numbers in {what}, and found {example!r}. If it holds categories, use "
            ".astype('category') or pandas.get_dummies. If it holds numbers, mend that cell, or "
            "give read_csv the file's decimal=, thousands= or na_values=, or use pandas.to_numeric."
        )
    return array


def _described(column: Any) -> str:
    name = getattr(column, "name", None)
    return "an array" if name is None else f"the column {name!r}"


def _columns(value: Any) -> Iterator[tuple[str, Any]]:
    """A table's columns by name. A lone column has the empty name."""
    return ((_text(n), c) for n, c in value.items()) if is_table(value) else iter([("", value)])


def _text(label: Any) -> str:
    """A label as it is saved. An empty cell turns a column's 1 into 1.0, which is the same."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _labels(categories: Any) -> list:
    """Categories as they are saved: as numbers if they are numbers, and else as text."""
    return categories.tolist() if categories.dtype.kind in "biuf" else [*map(_text, categories)]


def _leaves(name: str, value: Any) -> tuple[dict[str, Any], Any]:
    """The parts of an argument, under names such as ``data['town']``, and how they nest."""
    leaves, layout = tree_flatten_with_path(value)
    return {name + keystr(path): leaf for path, leaf in leaves}, layout


def _labelled(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The pandas objects among named values, at any depth."""
    for name, value in values.items():
        yield from (item for item in _leaves(name, value)[0].items() if is_labelled(item[1]))


def empty_cells(values: Mapping[str, Any]) -> dict[str, str]:
    """For each pandas column that has empty cells, a sentence that says where they are."""
    found = {}
    for slot, value in _labelled(values):
        for _, column in _columns(value) if np.asarray(value.isna()).any() else ():
            if len(rows := np.flatnonzero(column.isna())):
                what = f"{_described(column)} of '{slot}'"
                found[what] = (
                    f"There are empty cells in {what}: {len(rows):,} in all, the first at position "
                    f"{rows[0]:,}. Leave those rows out with dropna(), or fill them in."
                )
    return found


def check_indexes(values: Mapping[str, Any]) -> None:
    """Refuse pandas objects of one length whose rows have different labels.

    Aligning them would be a guess, since `reset_index` gives rows labels that mean nothing.
    """
    first: dict[int, tuple[str, Any]] = {}
    for slot, value in _labelled(values):
        if hasattr(value, "index"):
            other, index = first.setdefault(len(value), (slot, value.index))
            if not index.equals(value.index):
                raise SWAGError(
                    f"'{other}' and '{slot}' have different indexes, so their rows may not belong "
                    "together. Line them up by label, as in y.loc[x.index]; or, if they are in "
                    "the right order already, call reset_index(drop=True) on both."
                )


@dataclass(frozen=True)
class Schema:
    """The columns and categories of a fit's pandas arguments, by the name of each argument.

    Tensors and NumPy arrays have no names, so they are taken as they come.

    Attributes:
        columns: The order of each table's columns.
        categories: For each argument and column, the categories in the order of their codes.
    """

    columns: dict[str, list[str]] = field(default_factory=dict)
    categories: dict[str, dict[str, list]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.columns or self.categories)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Schema":
        schema = cls()
        for slot, value in _labelled(values):
            if is_table(value):
                schema.columns[slot] = list(map(_text, value.columns))
            for name, column in _columns(value):
                if column.dtype == "category":
                    schema.categories.setdefault(slot, {})[name] = _labels(column.dtype.categories)
        return schema

    def matched(self, values: Mapping[str, Any], *, exact: bool = True) -> dict[str, Any]:
        """`values`, with the fit's order of columns and its codes. What agrees is not copied.

        Args:
            exact: False lets a table lack columns or have more, for code that reads it by name.
        """
        check_indexes(values)
        result = dict(values)
        for name, value in values.items() if self else ():
            leaves, layout = _leaves(name, value)
            new = [self._matched(s, x, exact) if is_labelled(x) else x for s, x in leaves.items()]
            if any(a is not b for a, b in zip(leaves.values(), new, strict=True)):
                result[name] = tree_unflatten(new, layout)
        return result

    def state(self) -> dict[str, Any]:
        return {"columns": self.columns, "categories": self.categories}

    @classmethod
    def from_state(cls, state: Mapping[str, Any] | None) -> "Schema":
        """Files from before there were schemas give None."""
        return cls(dict(state["columns"]), dict(state["categories"])) if state else cls()

    def _matched(self, slot: str, value: Any, exact: bool) -> Any:
        categories = self.categories.get(slot, {})
        if not is_table(value):
            labels = getattr(value, "index", None)
            if slot in self.columns and labels is not None and labels.inferred_type == "string":
                # It is one row of the table, and its index names the columns.
                order = _order(labels, self.columns[slot], slot, exact)
                return value if order == sorted(order) else value.iloc[order]
            known = [*categories.values()]
            return _recoded(value, known[0], slot) if len(known) == 1 else value
        if slot in self.columns:
            order = _order(value.columns, self.columns[slot], slot, exact)
            value = value if order == sorted(order) else value.iloc[:, order]
        for position, (name, column) in enumerate(list(_columns(value))):
            known_here = categories.get(name, categories.get(""))
            if known_here and (recoded := _recoded(column, known_here, slot)) is not column:
                value = value.copy(deep=False)
                value.isetitem(position, recoded)
        return value


def _order(labels: Any, known: list[str], slot: str, exact: bool) -> list[int]:
    """The places of the fit's columns among `labels`, and then those of any others."""
    names = list(map(_text, labels))
    if names == known:
        return list(range(len(names)))
    missing, extra = [n for n in known if n not in names], [n for n in names if n not in known]
    is_ambiguous = len({*names}) < len(names) or len({*known}) < len(known)
    if is_ambiguous or (missing and extra) or (exact and (missing or extra)):
        faults = {"lacks": missing, "has no use for": extra}
        fault = " and ".join(f"{verb} {found[:8]}" for verb, found in faults.items() if found)
        raise SWAGError(
            f"The columns of '{slot}' are not those of the fit: it {fault or 'repeats a name'}. "
            "Give it the same columns. If they come from get_dummies, give the column that it "
            "expands the same categories as in the fit."
        )
    return [names.index(name) for name in known + extra if name in names]


def _recoded(column: Any, known: list, slot: str) -> Any:
    """A column of categories, or of plain labels, with the codes that they had in the fit."""
    names = [label for label in known if isinstance(label, str)]
    if column.dtype.kind in "biuf" and not any(map(str.isdigit, names)):
        return column  # Numbers stand for themselves, and may well be the codes.
    typed = column if column.dtype == "category" else column.astype("category")
    if _labels(typed.dtype.categories) == known:
        return typed
    typed = getattr(typed, "cat", typed).remove_unused_categories()
    found, by_text = _labels(typed.dtype.categories), {_text(label): label for label in known}
    unseen = [label for label in found if _text(label) not in by_text]
    if unseen and (names or isinstance(unseen[0], str)):
        raise SWAGError(
            f"The fit saw no categories {unseen[:8]} in {_described(column)} of '{slot}', but only "
            f"ones like {known[:8]}. Mend their spelling, leave those rows out, or fit with a "
            "pandas.CategoricalDtype that lists every category."
        )
    names = [by_text.get(_text(x), x) for x in found]
    typed = getattr(typed, "cat", typed).rename_categories(names)
    return getattr(typed, "cat", typed).set_categories(known + unseen)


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

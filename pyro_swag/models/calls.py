"""One call of a model, and telling a loader from the model's own arguments."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, IterableDataset

from ..core.checks import check_reiterable
from ..core.errors import SWAGError
from ..core.validation import unvalidated
from .contexts import forked_rng
from .sites import Model, unblocked


@dataclass(frozen=True)
class Call:
    """Arguments for the model, and how the result counts toward the full-data log density.

    Attributes:
        indices: Subsample indices, by plate.
        masks: Which entries count, by site.
        scales: Extra factors on the log probability, by site.
        weight: The weight of this call in a pass over the data.
        seed: Fixes any other randomness in the model.
    """

    args: tuple
    kwargs: dict[str, Any]
    indices: dict[str, Tensor] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    weight: float = 1.0
    seed: int | None = None

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @property
    def rows(self) -> int:
        return next((len(tensor) for tensor in self.tensors() if tensor.dim()), 1)


class Arguments:
    """What the user passed: the arguments of one call, or a loader of such arguments."""

    def __init__(self, model: Model, args: tuple, kwargs: Mapping[str, Any]) -> None:
        self.is_loader = len(args) == 1 and _is_loader(unblocked(model), args[0])
        self._model, self._args, self._kwargs = model, args, dict(kwargs)
        self._wants_arrays: bool | None = None
        held = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
        floats = (t for t in Call(args, self._kwargs).tensors() + held if t.is_floating_point())
        self._dtype = next((tensor.dtype for tensor in floats), torch.get_default_dtype())
        if self.is_loader:
            check_reiterable("The loader", args[0])

    def __iter__(self) -> Iterator[Call]:
        """One pass over the data."""
        if not self.is_loader:
            yield self._call(self._args, {})
            return
        is_empty = True
        for batch in self._args[0]:
            is_empty = False
            yield self._call(*_as_arguments(batch))
        if is_empty:
            raise SWAGError("The loader is empty: it gave no batches.")

    def first(self) -> Call:
        return next(iter(self))

    def dropped_rows(self) -> int:
        """How many rows a `DataLoader` with `drop_last` leaves out of each pass."""
        loader = self._args[0] if self.is_loader else None
        if not isinstance(loader, DataLoader) or not loader.drop_last or not loader.batch_size:
            return 0
        return len(loader.sampler) % loader.batch_size if isinstance(loader.sampler, Sized) else 0

    def _call(self, args: tuple, kwargs: Mapping[str, Any]) -> Call:
        def convert(array: np.ndarray) -> Any:
            if array.dtype.kind not in "fiub":
                return array
            return torch.tensor(
                array.copy(), dtype=self._dtype if array.dtype.kind == "f" else None
            )

        given = args, {**kwargs, **self._kwargs}
        if self._wants_arrays or not any(isinstance(x, np.ndarray) for x in tree_leaves(given)):
            return Call(*given)
        converted = tree_map_only(np.ndarray, convert, given)
        if self._wants_arrays is None:  # A model may call torch.from_numpy itself.
            self._wants_arrays = not _runs(self._model, *converted) and _runs(self._model, *given)
        return Call(*(given if self._wants_arrays else converted))


def _runs(model: Model, args: tuple, kwargs: Mapping[str, Any]) -> bool:
    try:
        with poutine.block(), unvalidated(), forked_rng(torch.device("cpu")):
            model(*args, **kwargs)
    except Exception:  # If it fails both ways, the real call reports why.
        return False
    return True


def _as_arguments(batch: Any) -> tuple[tuple, Mapping[str, Any]]:
    if isinstance(batch, Mapping):
        return (), batch
    return (tuple(batch) if isinstance(batch, list | tuple) else (batch,)), {}


def _is_loader(model: Model, value: Any) -> bool:
    if isinstance(value, DataLoader | IterableDataset | Iterator):
        return True
    if not isinstance(value, Iterable) or isinstance(value, Tensor | np.ndarray | Mapping | str):
        return False
    # A list of batches, unless the model takes the whole list as its one argument.
    batch = next(iter(value), ())
    if not isinstance(batch, list | tuple | Mapping):
        return False
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    if leaves and not any(isinstance(leaf, Tensor | np.ndarray) for leaf in leaves):
        return False
    args, kwargs = _as_arguments(batch)
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        signature.bind_partial(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True

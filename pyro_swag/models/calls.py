"""One call of a model, and the calls that the user's arguments or loader stand for."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor, nn, strided
from torch.utils.data import DataLoader, default_collate

from ..core.errors import SWAGError, check_reiterable
from ..core.loaders import check_sampler, is_loader
from ..core.private import tree_leaves, tree_map, tree_map_only
from ..core.targets import is_array
from .arrays import Converter, try_model
from .sites import Model, is_derived, unblocked


@dataclass(frozen=True)
class Call:
    """Arguments for the model, and how the result counts toward the full-data log density.

    Attributes:
        indices: Subsample indices, by plate. None for a plate whose indices the model never reads.
        masks: Which entries count, by site; or which rows, by plate.
        scales: Extra factors on the log probability, by site or by plate.
        weight: The weight of this call in a pass over the data.
        seed: Fixes any other randomness in the model.
    """

    args: tuple
    kwargs: dict[str, Any]
    indices: dict[str, Tensor | None] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    weight: float = 1.0
    seed: int | None = None

    def leaves(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Call":
        """This call with other tensors, in the order of `tensors()`."""
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    @property
    def nbytes(self) -> int:
        dense = (x for x in self.leaves() if getattr(x, "layout", strided) is strided)
        return sum(getattr(leaf, "nbytes", 0) for leaf in dense)


class Arguments:
    """What the user passed: the arguments of one call, or a loader of such arguments.

    Attributes:
        loader: The loader, or None.
    """

    def __init__(self, model: Model, args: tuple, kwargs: Mapping[str, Any]) -> None:
        self._model, self._args, self._kwargs = unblocked(model), args, dict(kwargs)
        self._convert = Converter(self._model)
        self._first: Call | None = None
        self.is_loader = len(args) == 1 and is_loader(args[0], self._holds_batches)
        self.loader: Any = args[0] if self.is_loader else None
        if self.is_loader:
            check_reiterable("The loader", self.loader)
            check_sampler("The loader", self.loader)

    def __iter__(self) -> Iterator[Call]:
        """One pass over the data."""
        return self.read(self.loader) if self.is_loader else iter([self.first()])

    def first(self) -> Call:
        if self._first is None:
            self._first = next(iter(self)) if self.is_loader else self._call(self._args, {})
        return self._first

    def read(self, loader: Iterable[Any]) -> Iterator[Call]:
        """The calls for a loader's batches. Each stays valid after the next one is read."""
        may_refill = not isinstance(loader, list | tuple) and not is_collated(loader)
        is_empty = True
        for batch in loader:
            is_empty = False
            given = _as_arguments(batch)
            yield self._call(*(tree_map(_copied, given) if may_refill else given))
        if is_empty:
            raise SWAGError("The loader is empty: it gave no batches.")

    def batch_tensors(self, call: Call) -> range:
        """The positions in `call.tensors()` that came from the loader, and not from a keyword."""
        shared = Call((), {name: call.kwargs[name] for name in self._kwargs})
        return range(len(call.tensors()) - len(shared.tensors()))

    def _call(self, args: tuple, kwargs: Mapping[str, Any]) -> Call:
        own = {name: value for name, value in kwargs.items() if name not in self._kwargs}
        return Call(*self._convert(args, {**own, **self._kwargs}))

    def _holds_batches(self, items: Iterable[Any]) -> bool:
        """Whether the model takes each item as its arguments, and not the whole as one of them."""
        batch = next(iter(items), ())
        if _is_numeric(batch):
            return self._holds_bare_batches(items, batch)
        if not isinstance(batch, list | tuple | Mapping):
            return False
        args, kwargs = _as_arguments(batch)
        leaves = tree_leaves((args, kwargs))
        if leaves and not any(map(_is_numeric, leaves)):
            return False
        function = self._model.forward if isinstance(self._model, nn.Module) else self._model
        try:
            inspect.signature(function).bind_partial(*args, **kwargs)
        except (TypeError, ValueError):
            return False
        return True

    def _holds_bare_batches(self, items: Iterable[Any], first: Any) -> bool:
        def attempt(argument: Any) -> Any:
            return try_model(self._model, *Converter(self._model)((argument,), self._kwargs))

        if not isinstance(error := attempt(items), Exception):
            return False
        sites = attempt(first)
        observes = not isinstance(sites, Exception) and any(
            site["is_observed"] and not is_derived(site) for site in sites
        )
        if not observes:
            raise SWAGError(
                f"The model fails on this {type(items).__name__} of tensors as one argument "
                f"({error}), and cannot score its first item as a batch. If the tensors are the "
                "model's arguments, pass them one by one, as in fit(x, y). If they are batches, "
                "make each a tuple of all the arguments, as in list(zip(xs, ys))."
            ) from error
        return True


def is_collated(loader: Any) -> bool:
    """Whether torch stacks the loader's rows, so that each tensor is new and has them first."""
    return isinstance(loader, DataLoader) and loader.collate_fn is default_collate


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor) or is_array(value)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _as_arguments(batch: Any) -> tuple[tuple, dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return (tuple(batch) if isinstance(batch, list | tuple) else (batch,)), {}

"""One call of a model, and the calls that the user's arguments or loader stand for."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn, strided
from torch.overrides import TorchFunctionMode

from ..core.errors import SWAGError, check_reiterable
from ..core.loaders import is_collated, is_loader
from ..core.private import tree_leaves, tree_map, tree_map_only
from ..core.randomness import forked_rng
from ..core.tables import Schema, as_tensor, empty_cells, is_array, is_labelled, is_table
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated
from .contexts import kept_buffers
from .observations import log_likelihood
from .sites import Message, Model, init_near_prior, is_derived, sample_sites, trace_model, unblocked


@dataclass(frozen=True)
class Call:
    """Arguments for the model, and how the result counts toward the full-data log density.

    Attributes:
        indices: Subsample indices, by plate. None for a plate whose indices the model never reads.
        masks: Which entries count, by site; or which rows, by plate.
        scales: Extra factors on the log probability, by site or by plate.
        weight: The weight of this call in a pass over the data.
        seed: Fixes any other randomness in the model.
        unscaled: The plates whose own factor N/B is left out, because `scales` stands for it.
    """

    args: tuple
    kwargs: dict[str, Any]
    indices: dict[str, Tensor | None] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    weight: float = 1.0
    seed: int | None = None
    unscaled: tuple[str, ...] = ()

    def leaves(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Call":
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def arrays(self) -> list[Any]:
        """The tensors, and the arrays and tables that the model takes as they are."""
        return [*filter(_is_numeric, self.leaves())]

    def with_arrays(self, arrays: Iterable[Any]) -> "Call":
        """This call with other arrays, in the order of `arrays()`."""
        given, parts = iter(arrays), (self.args, self.kwargs)
        args, kwargs = tree_map(lambda leaf: next(given) if _is_numeric(leaf) else leaf, parts)
        return replace(self, args=args, kwargs=kwargs)

    @property
    def nbytes(self) -> int:
        dense = (x for x in self.leaves() if getattr(x, "layout", strided) is strided)
        return sum(getattr(leaf, "nbytes", 0) for leaf in dense)


class OneCall(tuple):
    """Positional arguments that Pyro hands to the model as they are, and so are no loader."""


class Arguments:
    """What the user passed: the arguments of one call, or a loader of such arguments.

    Attributes:
        loader: The loader, or None.

    Args:
        schema: The columns and categories of a fit, to which these data are matched by name.
    """

    def __init__(
        self, model: Model, args: tuple, kwargs: Mapping[str, Any], schema: Schema | None = None
    ) -> None:
        self._model, self._args, self._kwargs = unblocked(model), tuple(args), dict(kwargs)
        self._convert = _Converter(self._model, schema)
        self._first: Call | None = None
        may_be_loader = len(args) == 1 and not isinstance(args, OneCall)
        self.is_loader = may_be_loader and is_loader(args[0], self._holds_batches)
        self.loader: Any = args[0] if self.is_loader else None
        if self.is_loader:
            check_reiterable("The loader", self.loader)

    @property
    def schema(self) -> Schema:
        """The schema that was given, or else that of the first call."""
        self.first()
        return self._convert.schema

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

    def batch_arrays(self, call: Call) -> range:
        """The places in `call.arrays()` that came from the loader, and not from a keyword."""
        shared = Call((), {name: call.kwargs[name] for name in self._kwargs})
        return range(len(call.arrays()) - len(shared.arrays()))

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
        try:
            _signature(self._model).bind_partial(*args, **kwargs)
        except (TypeError, ValueError):
            return False
        return True

    def _holds_bare_batches(self, items: Iterable[Any], first: Any) -> bool:
        def attempt(argument: Any) -> Any:
            convert = _Converter(self._model, self._convert.schema)
            return try_model(self._model, *convert((argument,), self._kwargs))

        if not isinstance(error := attempt(items), Exception):
            return False
        sites = attempt(first)
        if isinstance(sites, Exception) or all(
            is_derived(s) or not s["is_observed"] for s in sites
        ):
            raise SWAGError(
                f"The model fails on this {type(items).__name__} of tensors as one argument "
                f"({error}), and cannot score its first item as a batch. If the tensors are the "
                "model's arguments, pass them one by one, as in fit(x, y). If they are batches, "
                "make each a tuple of all the arguments, as in list(zip(xs, ys))."
            ) from error
        return True


def is_same(first: Any, second: Any) -> bool:
    """Whether two arguments hold the same values. Unknown kinds of object must be identical."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first.shape != second.shape or first.layout != strided:
            return False
        return bool(((first == second) | ((first != first) & (second != second))).all())
    if hasattr(first, "shape"):
        return np.array_equal(first, second)
    return isinstance(first, int | float | str | None) and first == second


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


#: The forms in which arrays are offered to a model, in order: which ones stay as they are, and
#: whether matrices of whole numbers become floating-point.
_FORMS = ((is_table, False), (is_labelled, False), (is_array, False), (None, False), (None, True))


class _Converter:
    """Turns arrays into tensors, unless the model works on them as they are.

    The form is settled by running the model on the first call. A table is first offered
    unchanged, since `table[0]` and `table.mean()` mean something else for a tensor.
    """

    def __init__(self, model: Model, schema: Schema | None) -> None:
        self._model, self.schema = model, schema or Schema()
        self._form: tuple[Callable[[Any], bool] | None, bool] | None = None
        #: The flaws in the data that the model has been seen to cope with.
        self._harmless: set[str] = set()

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        leaves = tree_leaves((args, kwargs))
        arrays = list(filter(_is_convertible, leaves))
        if not arrays:
            return args, kwargs
        for array in filter(np.ma.isMaskedArray, arrays):
            as_tensor(array)  # Refuses masked entries, which torch.from_numpy would let through.
        named = _by_name(self._model, args, kwargs) if any(map(is_labelled, arrays)) else {}
        if named:
            self.schema = self.schema or Schema.of(named)
            matched = [*self.schema.matched(named, exact=False).values()]
            kwargs = dict(zip(kwargs, matched[len(args) :], strict=True))
            args = tuple(matched[: len(args)])
        held = [*self._model.parameters()] if isinstance(self._model, nn.Module) else []
        floats = (t for t in leaves + held if isinstance(t, Tensor) and t.is_floating_point())
        like = next(floats, torch.empty(0))

        def converted(stays: Callable[[Any], bool] | None, floats_matrices: bool) -> Any:
            def convert(value: Any) -> Any:
                if not _is_convertible(value) or (stays and stays(value)):
                    return value
                made = as_tensor(value)
                is_float = made.is_floating_point() or (floats_matrices and made.dim() > 1)
                return made.to(like if is_float else like.device)

            return tree_map(convert, (args, kwargs))

        def runs(form: tuple) -> bool:
            try:
                return not isinstance(try_model(self._model, *converted(*form)), Exception)
            except SWAGError:  # Text, which the model may yet take as it is.
                return False

        # If it fails in every form, the real call reports why.
        self._form = self._form or next(filter(runs, _FORMS), (None, False))
        if self._form[0] is None:
            self.schema.matched(named)  # As a matrix, a table needs just the columns of the fit.
        result = converted(*self._form)
        self._check_gaps(empty_cells(named), any(map(_has_missing_codes, arrays)), *result)
        return result

    def _check_gaps(self, gaps: dict[str, str], has_codes: bool, args: tuple, kwargs: dict) -> None:
        """Some models mask their empty cells, or mean -1 as a number. The model's run tells."""
        flaws = {*gaps, *(["codes"] if has_codes else [])} - self._harmless
        if not flaws:
            return
        with _NegativeIndices() as watch:
            sites = try_model(self._model, args, kwargs)
        if has_codes and watch.were_used:
            raise SWAGError(
                "The model indexes with a -1 from an array. That is pandas' code for a missing "
                "category, and would count as the last one. Leave those rows out, or give them a "
                "category of their own. If you do mean the last entry, pass a tensor."
            )
        if gaps and (isinstance(sites, Exception) or any(map(_is_spoilt, sites))):
            cause = sites if isinstance(sites, Exception) else None
            raise SWAGError(" ".join(gaps.values())) from cause
        self._harmless |= flaws


def _has_missing_codes(array: Any) -> bool:
    columns = [column for _, column in array.items()] if is_table(array) else [array]
    return any(each.dtype.kind == "i" and each.size and each.min() == -1 for each in columns)


class _NegativeIndices(TorchFunctionMode):
    were_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index in tree_leaves(args[1]) if func is Tensor.__getitem__ else ():
            is_many = isinstance(index, Tensor | np.ndarray) or is_labelled(index)
            self.were_used |= is_many and bool((index < 0).any())
        return func(*args, **(kwargs or {}))


@torch.no_grad()
@unvalidated()
def _is_spoilt(site: Message) -> bool:
    """Whether a NaN reaches any entry of the site that counts."""
    try:
        return not is_derived(site) and bool(log_likelihood(site).isnan().any())
    except (RuntimeError, IndexError):  # A NaN label, cast to an index.
        return True


def check_names(model: Model, schema: Schema, args: tuple, kwargs: Mapping[str, Any]) -> None:
    """Refuse tables that reach the model directly, unless they agree with the fit's as they are."""
    if not any(map(is_labelled, tree_leaves((args, kwargs)))):
        return
    named = _by_name(unblocked(model), args, kwargs)
    for name, value in schema.matched(named, exact=False).items():
        if value is not named[name]:
            raise SWAGError(
                f"The columns or categories of '{name}' are not in the order that they had in the "
                "fit, and Pyro hands them to the model as they are. Give them that order, or use "
                "FastPredictive, which matches them by name."
            )


def _signature(model: Model) -> inspect.Signature:
    return inspect.signature(model.forward if isinstance(model, nn.Module) else model)


def _by_name(model: Model, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in order, under names that do not depend on how they were passed."""
    while isinstance(model, partial) and model.args[1:] and isinstance(model.args[0], Messenger):
        model = model.args[1]  # The model inside one of Pyro's handlers.
    try:
        parameters = [*_signature(model).parameters.values()]
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"argument {number + 1}" for number in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def try_model(model: Model, args: tuple, kwargs: Mapping[str, Any]) -> list[Message] | Exception:
    """The sites of one run, or the reason why the model cannot take these."""
    try:
        with (
            one_at_a_time(),
            kept_buffers(),
            forked_rng(torch.get_default_device()),
            warnings.catch_warnings(action="ignore"),  # They may be about a form that is not used.
        ):
            sites = list(sample_sites(trace_model(model, init_near_prior, args, kwargs)))
        for site in sites:
            if is_array(site["value"]) or isinstance(site["value"], list | tuple):
                raise TypeError(f"'{site['name']}' observes a {type(site['value']).__name__}")
    except Exception as error:
        return error
    return sites


def _is_convertible(value: Any) -> bool:
    """A NumPy array of text or of other objects is left to the model."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "fiub":
        return value.dtype == object and isinstance(next(value.flat, None), Real | np.bool_)
    return is_array(value)

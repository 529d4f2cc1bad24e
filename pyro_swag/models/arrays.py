"""Giving NumPy arrays and pandas objects to a model in the form that it takes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.private import tree_leaves, tree_map
from ..core.targets import as_tensor, is_array, is_table
from ..core.threads import one_at_a_time
from .contexts import forked_rng
from .initialization import init_near_prior
from .modules import kept_buffers
from .sites import Message, Model, sample_sites, trace_model

#: Gives what the model should get for one array, from the array and a maker of tensors.
Form = Callable[[Any, Callable[..., Tensor]], Any]


def _unchanged(value: Any, tensor: Callable) -> Any:
    return value


def _tensors(value: Any, tensor: Callable) -> Any:
    return tensor(value)


def _pandas_unchanged(value: Any, tensor: Callable) -> Any:
    return tensor(value) if isinstance(value, np.ndarray) else value


def _tables_unchanged(value: Any, tensor: Callable) -> Any:
    return value if is_table(value) else tensor(value)


def _float_matrices(value: Any, tensor: Callable) -> Any:
    return tensor(value, is_float=value.ndim > 1)


class Converter:
    """Turns arrays into tensors, unless the model works on them as they are.

    The form is settled by running the model on the first call. A table is first offered
    unchanged, since `table[0]` and `table.mean()` mean something else for a tensor.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._form: Form | None = None

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        leaves = tree_leaves((args, kwargs))
        arrays = list(filter(_is_convertible, leaves))
        if not arrays:
            return args, kwargs
        for array in filter(np.ma.isMaskedArray, arrays):
            as_tensor(array)  # Refuses masked entries, which torch.from_numpy would let through.
        held = [*self._model.parameters()] if isinstance(self._model, nn.Module) else []
        floats = (t for t in leaves + held if isinstance(t, Tensor) and t.is_floating_point())
        like = next(floats, torch.empty(0))

        def tensor(value: Any, is_float: bool = False) -> Tensor:
            made = as_tensor(value)
            return made.to(like if is_float or made.is_floating_point() else like.device)

        def converted(form: Form) -> Any:
            return tree_map(lambda x: form(x, tensor) if _is_convertible(x) else x, (args, kwargs))

        def runs(form: Form) -> bool:
            try:
                return not isinstance(try_model(self._model, *converted(form)), Exception)
            except SWAGError:  # Text, which the model may yet take as it is.
                return False

        if self._form is None:
            forms = [_tables_unchanged, _pandas_unchanged, _unchanged, _tensors, _float_matrices]
            # If it fails in every form, the real call reports why.
            self._form = next(filter(runs, forms), _tensors)
        return converted(self._form)


def try_model(model: Model, args: tuple, kwargs: Mapping[str, Any]) -> list[Message] | Exception:
    """The sites of one run, or the reason why the model cannot take these."""
    try:
        with one_at_a_time(), kept_buffers(), forked_rng(torch.get_default_device()):
            sites = list(sample_sites(trace_model(model, init_near_prior, args, kwargs)))
        for site in sites:
            if is_array(site["value"]) or isinstance(site["value"], list | tuple):
                raise TypeError(f"'{site['name']}' observes a {type(site['value']).__name__}")
    except Exception as error:
        return error
    return sites


def _is_convertible(value: Any) -> bool:
    is_text = isinstance(value, np.ndarray) and value.dtype.kind not in "fiub"
    return is_array(value) and not is_text

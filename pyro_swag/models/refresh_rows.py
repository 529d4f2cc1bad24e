"""The few training rows that a guide keeps, in order to refresh BatchNorm statistics."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..core.errors import StateError
from ..core.private import tree_map_only
from ..settings.network import REFRESH_BATCHES, REFRESH_ROWS
from .calls import Call
from .sites import Model
from .target import Target


def refresh_calls(target: Target, stream: Iterator[Call]) -> list[Call]:
    """Minibatches from `stream` that hold about `REFRESH_ROWS` rows, or else all of them."""
    data = target.data
    wanted = round(REFRESH_ROWS * data.num_batches / data.num_rows)
    count = max(1, min(wanted, data.num_batches, REFRESH_BATCHES))
    return [next(stream) for _ in range(count)]


def moved_like(call: Call, model: Model, other: Call | None = None) -> Call:
    """`call` on the device of the model's buffers, or else of `other`, as after a load."""
    held = [*model.buffers()] if isinstance(model, nn.Module) else []
    likes = held + (other.tensors() if other else [])
    if not likes:
        return call
    parts = (call.args, call.kwargs, call.indices)
    args, kwargs, indices = tree_map_only(Tensor, lambda tensor: tensor.to(likes[0].device), parts)
    return replace(call, args=args, kwargs=kwargs, indices=indices)


def call_state(call: Call) -> dict[str, Any]:
    return {"args": _saved(call.args), "kwargs": _saved(call.kwargs), "indices": call.indices}


def call_from_state(state: dict[str, Any]) -> Call:
    state = tree_map_only(Tensor, Tensor.clone, state)
    return Call(tuple(state["args"]), state["kwargs"], state["indices"])


def _saved(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _saved(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_saved(item) for item in value]
    if not isinstance(value, Tensor | str | int | float | None):
        raise StateError(
            "A guide for a network with BatchNorm saves a few batches of the model's arguments, "
            f"and cannot save a {type(value).__name__}. Pass fit() tensors, numbers and strings, "
            "and give the model anything else when you make it."
        )
    return value

"""The few training rows that a guide keeps, in order to refresh BatchNorm statistics."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import StateError
from ..core.private import tree_map_only
from .calls import Call
from .observations import held_out_terms
from .probing import Probe, agree
from .sites import Model
from .target import Target

#: Training rows that refresh the statistics for each draw. A mean's error is then 4% of its sd.
REFRESH_ROWS = 512
#: The most minibatches that those rows may come from, since each is a run of the model.
REFRESH_BATCHES = 16


def refresh_calls(target: Target, generator: torch.Generator) -> list[Call]:
    """Batches that hold about `REFRESH_ROWS` rows, or else all of them."""
    data = target.data
    wanted = round(REFRESH_ROWS * data.num_batches / data.num_rows)
    count = max(1, min(wanted, data.num_batches, REFRESH_BATCHES))
    return [_compact(target, call) for call in islice(data.stream(generator), count)]


def _compact(target: Target, call: Call) -> Call:
    """A call whose plate picks its rows from all the data, cut down to those rows.

    The cut is kept only if the model then gives the same scores.
    """
    tensors = call.tensors()
    drawn = [(plate, rows) for plate, rows in call.indices.items() if rows is not None]
    if len(drawn) != 1 or not tensors:
        return call
    plate, rows = drawn[0]
    length = max(tensor.shape[:1] for tensor in tensors)
    cut = call.with_tensors(t[rows] if t.dim() and t.shape[:1] == length else t for t in tensors)
    cut = replace(cut, indices={**call.indices, plate: torch.arange(len(rows), device=rows.device)})
    start = target.start
    probe = Probe(target.log_joint.model, target.latents.constrain(start), start.device)
    before, after = held_out_terms(probe.run(call).trace), probe.attempt(cut)
    return cut if after is not None and agree(before, held_out_terms(after.trace)) else call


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

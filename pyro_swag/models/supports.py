"""Constraints as plain data, so that a saved guide holds no pickled code."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import constraints as pyro_constraints
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from ..core.errors import StateError, SWAGError

_CLASSES = {
    name: value
    for module in (constraints, pyro_constraints)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Constraint)
}


def encode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if not isinstance(value, Constraint):
        return value
    name = type(value).__name__
    if _CLASSES.get(name) is not type(value):
        raise SWAGError(
            f"The custom constraint {name} cannot be saved without code. Sample the site with a "
            "built-in support and transform it in the model, or pickle the guide."
        )
    return {"constraint": name, "fields": {key: encode(v) for key, v in vars(value).items()}}


def decode(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [decode(item, device) for item in value]
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if not isinstance(value, dict):
        return value
    if value["constraint"] not in _CLASSES:
        raise StateError(f"The saved state uses an unknown constraint, {value['constraint']}.")
    constraint = object.__new__(_CLASSES[value["constraint"]])
    vars(constraint).update({key: decode(v, device) for key, v in value["fields"].items()})
    return constraint


def converted(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A constraint with `convert` applied to any tensors among its bounds."""
    if isinstance(value, list):
        return [converted(item, convert) for item in value]
    if not isinstance(value, Constraint):
        return convert(value) if isinstance(value, Tensor) else value
    fields = {key: converted(field, convert) for key, field in vars(value).items()}
    if all(field is vars(value)[key] for key, field in fields.items()):
        return value  # Pyro knows some constraints, such as `real`, by their identity.
    twin = copy.copy(value)
    vars(twin).update(fields)
    return twin


def is_elementwise(support: Constraint) -> bool:
    """Whether each value depends on one unconstrained coordinate only."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support.event_dim == 0

"""A nested state, split into a JSON header and flat named tensors, and joined again."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .errors import StateError

FORMAT_VERSION = 2
_TENSOR = "$tensor"


def split(kind: str, state: Mapping[str, Any]) -> tuple[str, dict[str, Tensor]]:
    """The header, and the tensors that it refers to by key."""
    tensors: dict[str, Tensor] = {}

    def visit(value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, Tensor):
            key = "/".join(path)
            tensors[key] = value.detach()
            return {_TENSOR: key}
        if isinstance(value, Mapping):
            return {name: visit(item, (*path, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, (*path, str(i))) for i, item in enumerate(value)]
        return value

    header = {"version": FORMAT_VERSION, "kind": kind, "state": visit(state, ())}
    return json.dumps(header), tensors


def check_header(header: str, kind: str) -> None:
    """Raise `StateError` unless this release can load `header` into an object of `kind`."""
    try:
        parsed = json.loads(header)
        is_newer, saved_kind = parsed["version"] > FORMAT_VERSION, parsed.get("kind")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise StateError("The saved state is damaged: its header cannot be read.") from error
    if is_newer:
        raise StateError(
            f"The state was saved by a newer pyro_swag, in format version {parsed['version']}; "
            f"this release reads up to version {FORMAT_VERSION}. Upgrade pyro_swag."
        )
    if saved_kind != kind:
        raise StateError(
            f"The state was saved by {saved_kind}, and cannot be loaded into {kind}. "
            f"Load it with {saved_kind}."
        )


def join(header: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    def resolve(node: dict[str, Any]) -> Any:
        if set(node) != {_TENSOR}:
            return node
        if str(node[_TENSOR]) not in tensors:
            raise StateError(f"The saved state is damaged: tensor '{node[_TENSOR]}' is missing.")
        return tensors[node[_TENSOR]]

    return json.loads(header, object_hook=resolve).get("state", {})

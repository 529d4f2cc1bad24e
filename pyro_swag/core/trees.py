"""Taking nested tuples, lists and dicts apart, for a torch that has moved its own functions."""

from collections.abc import Iterable, Iterator
from typing import Any


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and a layout from which `unflatten` rebuilds the containers."""
    if not isinstance(tree, tuple | list | dict) or type(tree).__name__ == "Size":
        return [tree], None
    keys = list(tree) if isinstance(tree, dict) else None
    parts = [flatten(child) for child in (tree.values() if isinstance(tree, dict) else tree)]
    leaves = [leaf for found, _ in parts for leaf in found]
    return leaves, (type(tree), keys, [layout for _, layout in parts])


def unflatten(leaves: Iterable[Any], layout: Any) -> Any:
    return _build(iter(leaves), layout)


def _build(leaves: Iterator[Any], layout: Any) -> Any:
    if layout is None:
        return next(leaves)
    kind, keys, layouts = layout
    children = [_build(leaves, child) for child in layouts]
    if keys is not None:
        return kind(dict(zip(keys, children, strict=True)))
    return kind(*children) if hasattr(kind, "_fields") else kind(children)

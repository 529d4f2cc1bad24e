"""Private names of torch and Pyro stay in one module, and leave both as they found them."""

import ast
from pathlib import Path

import pyro
import pytest
import torch
from pyro import poutine

import pyro_swag
from pyro_swag.core.private import plates_of_any_size

# Attributes of torch's and Pyro's objects, which no import shows.
PRIVATE_ATTRIBUTES = {"_mask", "_schema", "_version", "_indices", "_subsample", "_forward_hooks"}


def private_paths(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and "(" not in ast.unparse(node):
            yield ast.unparse(node)


def private_names(source):
    tree = ast.parse(source)
    roots = {"torch", "pyro"}
    for node in ast.walk(tree):
        is_import = isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
        for alias in node.names if is_import else ():
            if getattr(node, "module", alias.name).partition(".")[0] in ("torch", "pyro"):
                roots.add(alias.asname or alias.name)
    for path in private_paths(tree):
        root, *parts = path.split(".")
        is_private = any(part.startswith("_") and not part.endswith("__") for part in parts)
        if (root in roots and is_private) or (root != "self" and PRIVATE_ATTRIBUTES & {*parts}):
            yield path


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils._pytree import tree_map",
        "import torch._dynamo",
        "from torch import Tensor as T; T._base",
        "from pyro.poutine import runtime; runtime._PYRO_STACK",
        "tensor._version",
    ],
)
def test_the_search_finds_each_way_of_using_one(source):
    assert list(private_names(source))


def test_private_names_are_used_in_one_module():
    files = Path(pyro_swag.__file__).parent.rglob("*.py")
    found = {path.name: names for path in files if (names := [*private_names(path.read_text())])}
    assert found.pop("private.py") and found == {}


def test_only_the_named_plates_are_resized_and_only_in_the_block():
    def rows_of(name):
        with poutine.condition(data={name: torch.arange(5)}):
            return pyro.plate(name, 10, subsample_size=2).subsample_size

    with pytest.raises(ValueError, match="subsample_size"), plates_of_any_size(["rows"]):
        assert rows_of("rows") == 5
        rows_of("others")
    with pytest.raises(ValueError, match="subsample_size"):
        rows_of("rows")

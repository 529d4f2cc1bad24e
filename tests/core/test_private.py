"""A private name that torch or Pyro moves costs speed, and not the import."""

import ast
import subprocess
import sys
from collections import OrderedDict, namedtuple
from pathlib import Path

import pyro_swag
from pyro_swag.core import trees


def private_paths(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and "(" not in ast.unparse(node):
            yield ast.unparse(node)


def test_private_names_are_used_in_one_module():
    found = [
        (path.name, name)
        for path in Path(pyro_swag.__file__).parent.rglob("*.py")
        for name in private_paths(ast.parse(path.read_text()))
        if name.startswith(("torch.", "pyro.", "nn.", "dist.", "poutine."))
        if any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    ]
    assert found == []


def test_everything_works_with_every_private_name_gone(pytestconfig):
    script = """
import pkgutil, torch
def gone(name):
    raise AttributeError(name)
pkgutil.resolve_name = gone

from pyro_swag import AutoSWAG, FastPredictive, predict
from tests.networks.scenarios import collected, mlp, rows
from tests.scenarios import QUICK, conjugate, regression

torch.manual_seed(0)
data = conjugate()
guide = AutoSWAG(regression, check=False, **QUICK).fit(data.x, data.y)
data.check(guide.get_posterior())
assert "has moved" in guide.report.fallback
assert FastPredictive(regression, guide=guide, num_samples=5)(data.x)["y"].shape == (5, 100)
assert predict(collected(mlp()), rows(20, 4), "categorical").mean.sum().round() == 20
"""
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_stand_in_for_pytrees_keeps_containers():
    pair = namedtuple("pair", "a b")
    leaves, layout = trees.flatten([pair(1, (2,)), OrderedDict(z=3, y={"x": None})])
    rebuilt = trees.unflatten("abcd", layout)
    assert leaves == [1, 2, 3, None] and rebuilt[0].b == ("b",)
    assert rebuilt[1] == OrderedDict(z="c", y={"x": "d"}) and type(rebuilt[1]) is OrderedDict

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pyro_swag
from pyro_swag.core.errors import import_extra

LAYERS = [
    "core",
    "networks",
    "models",
    "fitting",
    "guides",
    "predicting",
    "baselines",
    "analysis",
    "integrations",
]
PACKAGE = Path(pyro_swag.__file__).parent


def test_importing_the_package_loads_nothing_heavy_or_optional():
    code = (
        "import sys, pyro; old = set(sys.modules); import pyro_swag; print(*set(sys.modules) - old)"
    )
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = {name.partition(".")[0] for name in added.stdout.split()}
    heavy = {
        "arviz",
        "matplotlib",
        "pandas",
        "scipy",
        "sklearn",
        "lightning",
        "transformers",
        "laplace",
    }
    assert "pyro_swag" in loaded and not loaded & heavy


def test_every_exported_name_resolves():
    assert all(getattr(pyro_swag, name).__doc__ for name in pyro_swag.__all__)


def test_imports_run_one_way():
    upward = []
    for rank, layer in enumerate(LAYERS):
        for path in (PACKAGE / layer).rglob("*.py"):
            depth = len(path.relative_to(PACKAGE).parts)
            for node in ast.walk(ast.parse(path.read_text())):
                is_across = isinstance(node, ast.ImportFrom) and node.level == depth and node.module
                if is_across and node.module.partition(".")[0] not in LAYERS[: rank + 1]:
                    upward.append((path.name, node.module))
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    imports = {}
    for path in PACKAGE.glob("*/**/*.py"):
        *folders, name = path.relative_to(PACKAGE.parent).with_suffix("").parts
        package = ".".join(folders)
        imports[f"{package}.{name}"] = {
            resolve_name("." * node.level + node.module, package)
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.level and node.module
        }
    assert set(imports) <= set(graphlib.TopologicalSorter(imports).static_order())


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[laplace\]"'):
        import_extra("no_such_package", "laplace")

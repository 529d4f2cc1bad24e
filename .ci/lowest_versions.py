"""Prints requirements that pin each required package to its lower bound in pyproject.toml."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, bounds = requirement.split(">=")
    print(f"{name}=={bounds.split(',')[0]}")

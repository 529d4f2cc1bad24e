"""Builds the API reference from the docstrings: python -m docs.build_reference FOLDER."""

import sys
from pathlib import Path

import pdoc

import pyro_swag

INTEGRATIONS = ["lightning", "huggingface", "distributed"]
# What the public functions return, and the base classes that hold their methods.
RESULTS = [
    "analysis.confidence",
    "analysis.iterates.report",
    "core.errors",
    "core.persistent",
    "fitting.report",
    "guides.flat_guide",
    "guides.refinable",
    "networks.posterior",
    "networks.prediction",
    "networks.tuning",
    "networks.variants",
]

if __name__ == "__main__":
    for name in pyro_swag.__all__:
        setattr(pyro_swag, name, getattr(pyro_swag, name))  # pdoc does not see lazy names.
    names = ["plots", *(f"integrations.{name}" for name in INTEGRATIONS), *RESULTS]
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(
        "pyro_swag", *(f"pyro_swag.{name}" for name in names), output_directory=Path(sys.argv[1])
    )

"""Measure speed and memory, each beside its baseline, and print one Markdown table."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .rows import table

#: Each is a module here, whose measure() yields rows.
GROUPS = (
    "collect",
    "sample",
    "training",
    "predict",
    "serving",
    "guides",
    "memory",
    "growth",
    "options",
    "peers",
)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="groups to run")
    parser.add_argument("--output", type=Path, default=Path("output/speed.md"))
    options = parser.parse_args(arguments)
    rows = []
    for group in options.only:
        print(f"Measuring {group}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        rows += importlib.import_module(f"{__package__}.{group}").measure()
    report = f"{table(rows)}\n\ntorch {torch.__version__}, threads: {torch.get_num_threads()}\n"
    print(report, end="")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(report, encoding="utf-8")


if __name__ == "__main__":
    main()

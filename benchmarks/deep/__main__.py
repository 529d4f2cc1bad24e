"""The command line: python -m benchmarks.deep STEP SETTING --data DIR."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from pyro_swag import diagnose

from . import calibration, drift, shift, shortcuts, unseen
from .datasets import load_data
from .experiment import Experiment
from .settings import BUDGETS, RECIPES


def train(experiment: Experiment) -> str:
    for seed in experiment.seeds:
        run = experiment.run(seed)
        _ = run.sgd, run.swag
    return f"The runs are in {experiment.folder}."


def diagnose_runs(experiment: Experiment) -> str:
    reports = {seed: diagnose(experiment.run(seed).swag) for seed in experiment.seeds}
    return "\n\n".join(f"Seed {seed}\n{report}" for seed, report in reports.items())


STEPS = {
    "train": train,
    "rates": calibration.report_rates,
    "calibration": calibration.report,
    "unseen": unseen.report,
    "shift": shift.report,
    "shortcuts": shortcuts.report,
    "diagnose": diagnose_runs,
    "drift": drift.report,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.deep",
        description="Each step trains and tunes what it needs, and resumes from --output.",
    )
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("setting", choices=RECIPES)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the data set's folder")
    parser.add_argument("--download", action="store_true", help="fetch it through torchvision")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("output/deep"))
    options = parser.parse_args(arguments)

    name, output = options.setting, options.output
    recipe = RECIPES[name]
    if recipe.seen_classes and options.step not in ("train", "unseen", "diagnose"):
        parser.error(f"'{name}' has unseen classes, so its steps are train, unseen and diagnose.")
    output.mkdir(parents=True, exist_ok=True)
    data = load_data(recipe.dataset, options.data, output, recipe.seen_classes, options.download)
    experiment = Experiment(
        name, recipe, BUDGETS[name], data, options.seeds, output, options.device
    )
    print(STEPS[options.step](experiment))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    torch.set_flush_denormal(True)  # Weight decay makes denormals, which slow a CPU severalfold.
    main()

"""Print one setting's table: python -m benchmarks.deep SETTING --data DIR.

Trained networks and scores are kept under --output, so a second run does only what is missing.
"""

import argparse
import sys
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from pyro_swag import metrics

from ..markdown import markdown
from .datasets import Data, load_data
from .methods import METHODS, Experiment, Fitted
from .settings import SETTINGS


def scores(fitted: Fitted, data: Data) -> dict[str, float]:
    """On the seen classes, and how well uncertainty tells any unseen ones from those."""
    inputs, labels = data.test
    seen = labels < data.classes
    prediction = fitted.predict((inputs, labels * seen))
    table = prediction.mean[seen], labels[seen]
    found = {
        "Accuracy": metrics.accuracy(*table),
        "NLL": metrics.nll(*table),
        "ECE": metrics.ece(*table),
    }
    if not seen.all():
        doubts = {"entropy": prediction.entropy}
        if prediction.epistemic.any():
            doubts["mutual information"] = prediction.mutual_information
        found |= {f"AUROC, {k}": metrics.auroc(d[seen], d[~seen]) for k, d in doubts.items()}
    return found | {f"NLL, {k}": fitted.predict(rows).nll for k, rows in data.other_tests.items()}


def evaluate(experiment: Experiment, method: str, seed: int) -> list[dict]:
    rows = []
    for fitted in METHODS[method](experiment, seed):
        found = scores(fitted, experiment.data)
        rows.append({"Method": fitted.name, **found, "Training, s": fitted.seconds})
        print(f"Seed {seed}: {rows[-1]}", file=sys.stderr, flush=True)
    return rows


def table(rows: list[dict]) -> str:
    """Means over the seeds. The NLL also has its standard deviation."""
    lines, results = [], pd.DataFrame(rows)
    for name, group in results.groupby("Method", sort=False):
        means = group.drop(columns="Method").mean()
        line = {k: "" if pd.isna(mean) else f"{mean:.3f}" for k, mean in means.items()}
        line["NLL"] += f" ± {group['NLL'].std():.3f}" if len(group) > 1 else ""
        del line["Training, s"]
        lines.append({"Method": name, **line, "Training, s": f"{means['Training, s']:.0f}"})
    return markdown(lines)


def main(arguments: Sequence[str] | None = None) -> list[dict]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deep", description=__doc__)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the data set's folder")
    parser.add_argument("--download", action="store_true", help="fetch it through torchvision")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("output/deep"))
    options = parser.parse_args(arguments)

    setting = SETTINGS[options.setting]
    data = load_data(setting, options.data, options.output, options.download, options.device)
    # A change to the setting or the data trains afresh.
    key = [getattr(value, "__name__", value) for value in vars(setting).values()]
    key += data.validation[1].tolist()
    folder = options.output / f"{options.setting}-{zlib.crc32(repr(key).encode()):08x}"
    experiment, rows = Experiment(setting, data, folder), []
    for method in options.methods:
        for seed in options.seeds:
            rows += experiment.cached(
                f"{method}-{seed}", partial(evaluate, experiment, method, seed)
            )
    print(f"{table(rows)}\n\nThe weight decay is {experiment.decay}.")
    return rows


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Weight decay makes denormals, which slow a CPU severalfold.
    main()

"""NLL and ECE as the test images get noisier, more blurred or more rotated."""

import math

import matplotlib.pyplot as plt
import pandas as pd
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from pyro_swag import metrics

from ..markdown import markdown
from .datasets import Images
from .experiment import Experiment
from .figures import COLOURS, save

#: Each corruption's axis label and levels.
CORRUPTIONS = {
    "noise": ("Noise (standard deviation, of the pixel range)", (0.05, 0.1, 0.2)),
    "blur": ("Blur (standard deviation, in pixels)", (0.5, 1.0, 2.0)),
    "rotation": ("Rotation (degrees)", (10.0, 20.0, 40.0)),
}
_METHODS = (
    "SGD",
    "SWA + temperature",
    "Laplace, Kronecker",
    "SWAG, tuned",
    "Deep ensemble + temperature",
    "MultiSWAG, tuned",
)


def corrupted(pixels: Tensor, kind: str, level: float) -> Tensor:
    values = pixels.float()
    if kind == "noise":
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        values = values + 255 * level * noise
    elif kind == "blur":
        values = transforms.gaussian_blur(values, 2 * math.ceil(3 * level) + 1, level)
    elif kind == "rotation":
        values = transforms.rotate(values, level, transforms.InterpolationMode.BILINEAR)
    return values.round().clamp(0, 255).byte()


def report(experiment: Experiment) -> str:
    clean = experiment.data.test[: experiment.budget.shift_rows]
    shifts = [("none", 0.0)]
    shifts += [(kind, level) for kind, (_, levels) in CORRUPTIONS.items() for level in levels]
    # One set for all levels, so that each draw and its BatchNorm refresh serve them all.
    pixels = torch.cat([corrupted(clean.pixels, *shift) for shift in shifts])
    images = Images(pixels, clean.labels.repeat(len(shifts)))
    rows = []
    for method, seeds in experiment.cases(_METHODS):
        parts = experiment.prediction(method, seeds, "shifted", images).mean.split(len(clean))
        rows += [
            {"method": method, "seeds": seeds, "kind": kind, "level": level}
            | {
                s.__name__: s(part, clean.labels)
                for s in (metrics.accuracy, metrics.nll, metrics.ece)
            }
            for (kind, level), part in zip(shifts, parts, strict=True)
        ]
    results = pd.DataFrame(rows)
    results.to_csv(experiment.output / f"{experiment.name}-shift.csv", index=False)
    _plot(experiment, results)
    return _table(results)


def _table(results: pd.DataFrame) -> str:
    """NLL / ECE for each corruption, averaged over its levels and the seeds."""
    means = results.groupby(["method", "kind"], sort=False)[["nll", "ece"]].mean()
    rows: dict[str, dict[str, str]] = {}
    for (method, kind), (nll, ece) in means.iterrows():
        rows.setdefault(method, {"Method": method})[kind.capitalize()] = f"{nll:.3f} / {ece:.3f}"
    return markdown(rows.values())


def _plot(experiment: Experiment, results: pd.DataFrame) -> None:
    figure, grid = plt.subplots(2, 3, figsize=(12, 6), sharex="col", layout="constrained")
    for column, (kind, (label, _)) in zip(grid.T, CORRUPTIONS.items(), strict=True):
        chosen = results[results["kind"].isin(["none", kind])]
        for axes, score in zip(column, ("nll", "ece"), strict=True):
            for method, group in chosen.groupby("method", sort=False):
                curve = group.groupby("level")[score].mean()
                axes.plot(curve, "o-", ms=4, color=COLOURS[method], label=method)
            axes.set_ylabel(score.upper())
        column[-1].set_xlabel(label)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    save(figure, experiment, "shift")

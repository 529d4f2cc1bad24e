"""Draws the README's picture: four methods' error bars in a gap, and on a hierarchical scale.

Every method runs with its default options, on the same model and the same rows.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Predictive
from pyro.nn import PyroModule, PyroSample
from torch import nn

from examples.eight_schools import EFFECTS, ERRORS, LOG_TAU, schools, true_masses
from pyro_swag import AutoSWAG, baselines

COLOURS = ["#767676", "#b8651b", "#7a55a8", "#1767b0"]


class Network(PyroModule):
    def __init__(self, width=50):
        super().__init__()
        sizes = [(1, width), (width, width), (width, 1)]
        self.layers = PyroModule[nn.ModuleList](PyroModule[nn.Linear](*size) for size in sizes)
        for layer in self.layers:
            for name in ("weight", "bias"):
                prior = dist.Normal(0.0, 1.0).expand(getattr(layer, name).shape).to_event()
                setattr(layer, name, PyroSample(prior))

    def forward(self, x, y=None):
        first, second, last = self.layers
        mean = last(second(first(x).relu()).relu()).squeeze(-1)
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)
        return mean


def curve(x):
    return torch.sin(2 * x[:, 0])


def fit_all(model, *data, **options):
    options["progress"] = False
    return {
        "SWAG as published": AutoSWAG(model, calibrate=False, **options).fit(*data),
        "SVI, mean-field": baselines.fit_normal(model, *data, **options),
        "Laplace": baselines.fit_laplace(model, *data, **options),
        "pyro_swag": AutoSWAG(model, **options).fit(*data),
    }


def draw_gap(row):
    x = torch.cat([torch.rand(100, 1) - 2, torch.rand(100, 1) + 1])
    y, grid = curve(x) + 0.1 * torch.randn(200), torch.linspace(-2.5, 2.5, 200)[:, None]
    model = Network()
    for axes, colour, (name, guide) in zip(row, COLOURS, fit_all(model, x, y).items(), strict=True):
        predictive = Predictive(model, guide=guide, num_samples=300, return_sites=["_RETURN"])
        means = predictive(grid)["_RETURN"].detach()
        centre, sd = means.mean(0), means.std(0)
        axes.fill_between(
            grid[:, 0], centre - 2 * sd, centre + 2 * sd, color=colour, alpha=0.3, lw=0
        )
        axes.plot(grid, centre, color=colour)
        axes.plot(grid, curve(grid), "k--", lw=1, label="the truth")
        axes.plot(x, y, "k.", ms=1.5)
        axes.set(title=name, ylim=(-2.5, 2.5), xlabel="x")
    row[0].set_ylabel("A network's mean ± 2 sd")
    row[0].legend(frameon=False, loc="upper center")


def draw_scale(row):
    truth, guides = true_masses() / LOG_TAU.diff()[0], fit_all(schools, ERRORS, EFFECTS)
    for axes, colour, guide in zip(row, COLOURS, guides.values(), strict=True):
        predictive = Predictive(schools, guide=guide, num_samples=2000, return_sites=["tau"])
        draws = predictive(ERRORS)["tau"].detach().log().flatten()
        axes.hist(draws, 40, density=True, color=colour, alpha=0.55)
        axes.plot(LOG_TAU, truth, "k--", lw=1)
        axes.set(xlim=(-4, 5), ylim=(0, 0.75), xlabel="log τ")
    row[0].set_ylabel("A group scale's posterior")


def run(path):
    pyro.set_rng_seed(0)
    figure, rows = plt.subplots(2, 4, figsize=(11, 4.8), sharey="row", layout="constrained")
    draw_gap(rows[0])
    draw_scale(rows[1])
    for axes in rows.flat:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/error-bars.png"))
    run(parser.parse_args().out)

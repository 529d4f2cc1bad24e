"""Ridge and lasso priors on the diabetes data: posterior intervals beside confidence intervals.

The two answer different questions. A posterior interval says where the coefficient lies if the
model and prior are right. A confidence interval says how much the penalised estimate would vary
over new samples, whether or not the likelihood is right, and ignores the penalty's bias.
"""

import argparse
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from sklearn.datasets import load_diabetes

from pyro_swag import AutoSWAG, confidence_intervals

PRIORS = {"ridge": dist.Normal(0.0, 0.15), "lasso": dist.Laplace(0.0, 0.05)}


def regression(prior, x, y=None):
    coefficients = pyro.sample("coefficients", prior.expand([x.shape[1]]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("patients", len(x)):
        pyro.sample("y", dist.Normal(x @ coefficients, noise), obs=y)


def run(out):
    pyro.set_rng_seed(0)
    data = load_diabetes()
    x, y = (torch.tensor((v - v.mean(0)) / v.std(0)).float() for v in (data.data, data.target))

    intervals = {}
    for name, prior in PRIORS.items():
        guide = AutoSWAG(partial(regression, prior), progress=False).fit(x, y)
        intervals[f"{name} posterior"] = guide.quantiles([0.025, 0.975])["coefficients"]
    # The sandwich needs a smooth objective, which the lasso's kink at zero is not.
    sandwich = confidence_intervals(partial(regression, PRIORS["ridge"]), x, y, progress=False)
    intervals["ridge confidence"] = torch.stack(sandwich.interval(0.95)["coefficients"])

    figure, axes = plt.subplots(figsize=(6, 4.5), layout="constrained")
    for number, (name, (lower, upper)) in enumerate(intervals.items()):
        rows = torch.arange(len(lower)) + 0.22 * (number - 1)
        axes.errorbar((lower + upper) / 2, rows, xerr=(upper - lower) / 2, fmt=".", label=name)
        print(f"{name:<17} mean width of the 95% intervals: {(upper - lower).mean():.3f}")
    axes.axvline(0, color="gray", linewidth=1)
    axes.set_yticks(range(x.shape[1]), data.feature_names)
    axes.set(xlabel="Standardised coefficient, with its 95% interval")
    axes.legend(frameon=False)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "penalised_regression.png", dpi=110)
    return x, y, intervals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output"))
    run(parser.parse_args().out)

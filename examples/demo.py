"""A Bayesian neural network on scikit-learn's diabetes data, by SWAG, SVI and Laplace.

Prints the comparison table and an ArviZ summary, and writes a calibration plot and a netCDF file.
"""

import argparse
from pathlib import Path

import arviz as az
import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from sklearn.datasets import load_diabetes
from torch import nn

from pyro_swag import AutoSWAG, FastPredictive, baselines, compare, plots, to_arviz


class BayesianNetwork(PyroModule):
    """One hidden layer, with priors scaled to each layer's fan-in."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden = PyroModule[nn.Linear](inputs, hidden)
        self.output = PyroModule[nn.Linear](hidden, 1)
        for layer in (self.hidden, self.output):
            weight = dist.Normal(0.0, layer.in_features**-0.5).expand(layer.weight.shape)
            layer.weight = PyroSample(weight.to_event())
            layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand(layer.bias.shape).to_event())

    def forward(self, x, y=None):
        mean = self.output(torch.tanh(self.hidden(x))).squeeze(-1)
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)


def standardised_split(x, y, train_share=0.7):
    """Training and test pairs, both standardised by the training rows alone."""
    order = torch.randperm(len(x))
    train, test = order.tensor_split([int(train_share * len(x))])
    columns = [torch.as_tensor(values, dtype=torch.float32) for values in (x, y)]
    x, y = ((c - c[train].mean(0)) / c[train].std(0).clamp_min(1e-8) for c in columns)
    return (x[train], y[train]), (x[test], y[test])


def run(out, hidden=24, svi_steps=2000):
    pyro.set_rng_seed(0)
    train, test = standardised_split(*load_diabetes(return_X_y=True))
    model = BayesianNetwork(train[0].shape[1], hidden)

    swag = AutoSWAG(model).fit(*train)
    guides = {
        "SWAG": swag,
        "SWAG, published": swag.variant("swag"),
        "SWAG-Diagonal": swag.variant("diagonal"),
        "SVI, mean-field": baselines.fit_normal(model, *train, steps=svi_steps),
        "Laplace": baselines.fit_laplace(model, *train, damping="elbo"),
    }
    print(f"\nSWAG's fit report\n{swag.report}")
    print(f"\nLaplace's damping: {guides['Laplace'].damping:.3g}")

    table = compare(guides, *test)
    shown = ["estimator", "log_density", "rmse", "coverage", "calibration_error", "fit_seconds"]
    print(f"\nOn {len(test[1])} held-out patients, in standard deviations of the target")
    print(table[shown].round(3).to_string())

    out.mkdir(parents=True, exist_ok=True)
    draws = {
        name: FastPredictive(model, guide=guide, num_samples=1000, return_sites=["y"])(test[0])["y"]
        for name, guide in guides.items()
    }
    axes = plots.plot_coverage(draws, test[1])
    axes.set_title("Predictive intervals on held-out diabetes data", fontsize="medium")
    axes.figure.savefig(out / "calibration.png", dpi=130)

    to_arviz(swag, *train).to_netcdf(out / "swag.nc")
    reopened = az.from_netcdf(out / "swag.nc")
    print("\nArviZ summary, from the reopened file")
    print(az.summary(reopened, var_names=["noise", "output.bias"], kind="stats").to_string())
    print(f"\nWrote {out / 'calibration.png'} and {out / 'swag.nc'}")
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/demo"))
    run(parser.parse_args().out)

"""A Bayesian convolutional network on all of Fashion-MNIST, by SWAG, SVI and Laplace.

Predicts with Pyro's own `Predictive`, prints one table of the three methods, and exports the last
layer to ArviZ.
"""

import argparse
from pathlib import Path

import arviz as az
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Predictive
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples.fashion_mnist import load_fashion_mnist
from pyro_swag import AutoSWAG, baselines, compare, to_arviz


def small_cnn():
    net = nn.Sequential(nn.Unflatten(1, (1, 28)))
    net.extend([nn.Conv2d(1, 8, 5, stride=2, padding=2), nn.ReLU()])
    net.extend([nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()])
    net.extend([nn.Linear(16 * 7 * 7, 32), nn.ReLU()])
    net.add_module("head", nn.Linear(32, 10))
    return net


class BayesianClassifier(PyroModule):
    """Any network, with a standard normal prior on each weight of its linear and conv layers."""

    def __init__(self, net):
        super().__init__()
        to_pyro_module_(net)
        self.net = net
        for layer in net.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                for name, value in list(layer.named_parameters()):
                    prior = dist.Normal(0.0, 1.0).expand(value.shape).to_event()
                    setattr(layer, name, PyroSample(prior))

    def forward(self, x, y=None):
        logits = self.net(x)
        with pyro.plate("images", len(x)):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)
        return logits


def run(train, test, out, epochs=15):
    pyro.set_rng_seed(0)
    model = BayesianClassifier(small_cnn())
    loader = DataLoader(TensorDataset(*train), batch_size=128, shuffle=True)

    swag = AutoSWAG(model, epochs=epochs).fit(loader)
    print(f"\nSWAG's fit report\n{swag.report}")

    labels = Predictive(model, guide=swag, num_samples=30, return_sites=["y"])(test[0])["y"]
    accuracy = (labels.mode(0).values == test[1]).float().mean()
    print(
        f"\nThe majority of 30 labels from Predictive is right for {accuracy:.1%} of test images."
    )

    guides = {
        "SWAG": swag,
        "SVI": baselines.fit_normal(model, loader, recipe_options={"epochs": epochs}),
        "Laplace": baselines.fit_laplace(model, loader, recipe_options={"epochs": epochs}),
    }
    table = compare(guides, *test, num_samples=30)
    print(table[["estimator", "nll", "accuracy", "ece", "fit_seconds"]].round(3).to_string())

    out.mkdir(parents=True, exist_ok=True)
    some = [part[:200] for part in test]
    to_arviz(swag, *some, sites="net.head", num_samples=200).to_netcdf(out / "last_layer.nc")
    reopened = az.from_netcdf(out / "last_layer.nc")
    print(f"\nThe last layer's biases, from {out / 'last_layer.nc'}")
    print(az.summary(reopened, var_names=["net.head.bias"], kind="stats").to_string())
    return table


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # The prior makes denormals, which slow a CPU severalfold.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of IDX files; by default, download")
    parser.add_argument("--out", type=Path, default=Path("output/bayesian_cnn"))
    parser.add_argument("--rows", type=int, default=60_000, help="of the training set")
    args = parser.parse_args()
    train = [part[: args.rows] for part in load_fashion_mnist(args.data, True)]
    run(train, load_fashion_mnist(args.data, False), args.out)

"""Small Pyro networks, and data whose best predictions are known."""

import math

import pyro
import torch
from pyro import distributions as dist
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from torch import nn

SHORT = {"epochs": 40, "progress": False}


def curve(rows=240, noise=0.2):
    x = torch.randn(rows, 3)
    return x, torch.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + noise * torch.randn(rows)


def best_log_density(noise):
    return -0.5 * math.log(2 * math.pi * math.e * noise**2)


def with_priors(net, scale=1.0, prefix=""):
    """`net` with a normal prior on the weights of each linear or conv layer under `prefix`."""
    to_pyro_module_(net)
    for name, layer in net.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and name.startswith(prefix):
            for key, value in [*layer.named_parameters()]:
                setattr(
                    layer, key, PyroSample(dist.Normal(0.0, scale).expand(value.shape).to_event())
                )
    return net


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 24), *middle, nn.Tanh(), nn.Linear(24, 1))


class Regression(PyroModule):
    def __init__(self, net=None, noise=None, **prior):
        super().__init__()
        self.net, self.fixed_noise = with_priors(net or mlp(), **prior), noise

    def forward(self, x, y=None):
        noise = self.fixed_noise or pyro.sample("noise", dist.HalfNormal(1.0))
        mean = self.net(x).squeeze(-1)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)
        return mean

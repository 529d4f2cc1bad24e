"""A Bayesian regression network and a split of its data, for the demo and the benchmarks."""

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from torch import nn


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

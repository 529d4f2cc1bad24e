"""Training many small regression networks at once.

One network of 50 hidden units leaves a core idle between tensor operations. Stacked, a hundred
independent ones cost only a few times as much.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from pyro_swag import SWAG, swa_schedule
from pyro_swag.networks.likelihoods import Gaussian

HIDDEN = 50
LIKELIHOOD = Gaussian(noise="softplus_scale")


@dataclass(frozen=True)
class Schedule:
    """Adam for `steps`, of which the second half runs at `swa_lr` and gives the snapshots."""

    steps: int = 6000
    lr: float = 0.01
    swa_lr: float = 0.003
    batch_size: int = 32
    snapshots: int = 40


@dataclass(frozen=True)
class Problem:
    """One network's training rows, and the precision of its weights' Gaussian prior."""

    x: Tensor
    y: Tensor
    prior_precision: float


def network(features: int) -> nn.Sequential:
    """Predicts a mean and a noise scale."""
    return nn.Sequential(nn.Linear(features, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2))


def stacked_forward(weights: Tensor, x: Tensor) -> Tensor:
    """`network` for (networks, P) flat weights and (networks, rows, features) inputs."""
    count, _, features = x.shape
    w1, b1, w2, b2 = weights.split([HIDDEN * features, HIDDEN, 2 * HIDDEN, 2], dim=1)
    hidden = torch.baddbmm(b1[..., None], w1.view(count, HIDDEN, features), x.mT).relu_()
    return torch.baddbmm(b2[..., None], w2.view(count, 2, HIDDEN), hidden).mT


def fit_collectors(problems: Sequence[Problem], schedule: Schedule) -> list[SWAG]:
    """Train a network for each problem, which must all have one shape, and collect its iterates."""
    x, y = torch.stack([p.x for p in problems]), torch.stack([p.y for p in problems])
    count, rows, features = x.shape
    decay = torch.tensor([[p.prior_precision / rows] for p in problems])
    networks = [network(features) for _ in problems]
    collectors = [SWAG(net, rank=schedule.snapshots) for net in networks]
    weights = torch.stack([parameters_to_vector(net.parameters()) for net in networks]).detach()
    for net, flat in zip(networks, weights, strict=True):
        vector_to_parameters(flat, net.parameters())  # Views: each network follows its row.
    weights.requires_grad_()

    optimizer = torch.optim.Adam([weights], schedule.lr, fused=True)
    rates = swa_schedule(optimizer, schedule.snapshots, schedule.swa_lr)
    each = torch.arange(count)[:, None]
    for period in range(2 * schedule.snapshots):
        for _ in range(schedule.steps // (2 * schedule.snapshots)):
            chosen = torch.randint(rows, (count, schedule.batch_size))
            mean, raw = stacked_forward(weights, x[each, chosen]).unbind(-1)
            scale = softplus(raw)
            nll = scale.log() + 0.5 * ((y[each, chosen] - mean) / scale).square()
            (gradient,) = torch.autograd.grad(nll.sum() / schedule.batch_size, weights)
            weights.grad = gradient.addcmul_(weights.detach(), decay)
            optimizer.step()
        rates.step()
        if period >= schedule.snapshots:
            for collector in collectors:
                collector.collect()
    return collectors

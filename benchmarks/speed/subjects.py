"""The networks and collectors that are measured. Their cost does not depend on training."""

import torch
from torch import nn

from pyro_swag import SWAG


def resnet18() -> nn.Module:
    from torchvision import models

    return models.resnet18()


def cnn() -> nn.Module:
    """For 28 × 28 images, with 207,000 weights."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def wide(size: int) -> nn.Module:
    """One layer of `size` weights, with 1,000 inputs."""
    return nn.Linear(1000, size // 1000, bias=False)


@torch.no_grad()
def nudge(net: nn.Module) -> None:
    """Stands in for training between two snapshots."""
    for weight in net.parameters():
        weight.add_(1e-3 * torch.randn(weight.shape[-1]))


def filled(net: nn.Module, rank: int = 20, **options: object) -> SWAG:
    """A collector that holds all its deviations."""
    swag = SWAG(net, rank, likelihood="categorical", **options)
    for _ in range(rank):
        nudge(net)
        swag.collect()
    return swag

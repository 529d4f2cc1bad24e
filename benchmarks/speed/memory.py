"""Memory at rest, and the extra that predict() needs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from pyro_swag import SWAG, predict

from .allocations import allocated
from .rows import Row
from .subjects import filled, resnet18


def at_rest(name: str, net: nn.Module, rank: int) -> Row:
    def used() -> SWAG:
        swag = filled(net, rank)
        swag.sample()  # This leaves the variances cached.
        return swag

    limit = (rank + 4) * sum(weight.nbytes for weight in net.parameters())
    work = f"Memory at rest, {name}, rank {rank}"
    return Row(work, allocated(used).kept, limit, "(K + 4) P floats", at_most=1, unit="bytes")


def in_predict(width: int, few: int, many: int) -> Iterator[Row]:
    net = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    inputs, size = torch.randn(8, width), sum(weight.numel() for weight in net.parameters())
    peaks = [
        allocated(partial(predict, filled(net, 5), inputs, num_samples=count)).peak
        for count in (few, many)
    ]
    work = "Extra peak memory in `predict`"
    first = f"{work}, {size:,} weights, {few} draws"
    yield Row(first, peaks[0], 4 * 4 * size, "4P floats", at_most=1, unit="bytes")
    yield Row(f"{work}, {many:,} draws", peaks[1], peaks[0], f"{few} draws", 1.01, unit="bytes")


def measure() -> Iterator[Row]:
    yield at_rest("ResNet-18", resnet18(), 20)
    yield from in_predict(1000, 10, 1000)

"""sample() against drawing the noise alone."""

from collections.abc import Iterator

import torch

from .rows import Row
from .subjects import filled, resnet18
from .timing import fastest


def measure() -> Iterator[Row]:
    swag = filled(resnet18())
    size = swag.weights.layout.size
    times = fastest(lambda: swag.sample(10), lambda: torch.randn(10, size), repeats=4)
    yield Row("`sample(10)`, ResNet-18, rank 20", *times, "`torch.randn(10, P)`", at_most=1.5)

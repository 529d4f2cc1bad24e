"""What one snapshot an epoch adds to training."""

from collections.abc import Iterator

import torch
from torch.nn.functional import cross_entropy

from pyro_swag import SWAG

from .rows import Row
from .subjects import cnn
from .timing import seconds


def measure(images: int = 5000, epochs: int = 3) -> Iterator[Row]:
    net = cnn()
    inputs, labels = torch.randn(images, 1, 28, 28), torch.randint(10, (images,))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)

    def epoch() -> None:
        for x, y in zip(inputs.split(128), labels.split(128), strict=True):
            optimizer.zero_grad()
            cross_entropy(net(x), y).backward()
            optimizer.step()

    # Two separate runs differ by more than the target, so one run is timed in parts.
    swag, training, collecting = SWAG(net), 0.0, 0.0
    for _ in range(epochs):
        training += seconds(epoch)
        collecting += seconds(swag.collect)
    work = f"Training a CNN on {images:,} images, one snapshot an epoch"
    yield Row(work, training + collecting, training, "its steps alone", at_most=1.02)

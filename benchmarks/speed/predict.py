"""predict() against its bare forward passes."""

from collections.abc import Iterator

import torch

from pyro_swag import SWAG, predict

from .rows import Row
from .subjects import cnn, filled
from .timing import fastest


def _times(swag: SWAG, images: int) -> list[float]:
    net, batches = swag.weights.network.eval(), list(torch.randn(images, 1, 28, 28).split(250))

    @torch.no_grad()
    def bare() -> None:
        for batch in 30 * batches:
            net(batch)

    return fastest(
        lambda: predict(swag, batches, num_samples=30), bare, repeats=3 if images > 250 else 15
    )


def measure(images: int = 1000) -> Iterator[Row]:
    swag = filled(cnn())
    for count, target in [(images, 1.1), (32, 1.5)]:
        work = f"`predict`, 30 draws, a CNN, {count:,} images"
        yield Row(work, *_times(swag, count), "30 bare forward passes", at_most=target)

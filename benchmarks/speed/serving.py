"""A Predictor against bare forward passes, and the memory of scores for each token."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from pyro_swag import SWAG, Predictor, predict

from .allocations import allocated
from .rows import Row
from .subjects import cnn, filled, mlp, resnet18
from .timing import fastest


def _times(swag: SWAG, inputs: Tensor, passes: int, calls: int = 1) -> list[float]:
    net, predictor = swag.weights.network, Predictor(swag, bn_data=False)

    @torch.no_grad()
    def bare() -> None:
        for _ in range(passes * calls):
            net(inputs)

    both = fastest(lambda: [predictor(inputs) for _ in range(calls)], bare, repeats=8 * calls)
    return [seconds / calls for seconds in both]


def token_scores(vocabulary: int, length: int, sequences: int) -> Iterator[Row]:
    """On an embedding and an output layer alone: the memory is that of the logits."""
    swag = filled(nn.Sequential(nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)), 3)
    swag.sample()  # The variances that this caches belong to the collector.
    tokens = torch.randint(vocabulary, (4 * sequences, length))
    run = partial(predict, swag, num_samples=2, batch_size=1)
    full, few, many = (
        allocated(partial(run, (tokens[:count], tokens[-count:].flip(1)), scores_only=only))
        for count, only in [(sequences, False), (sequences, True), (4 * sequences, True)]
    )
    size = f"{sequences * length:,} tokens"
    work = f"`scores_only`, {size} of {vocabulary:,} classes"
    yield Row(f"{work}: memory kept", few.kept, full.kept, "a full prediction", unit="bytes")
    yield Row(f"{work}: peak memory", few.peak, full.peak, "a full prediction", unit="bytes")
    work = f"`scores_only`, {4 * sequences * length:,} tokens: peak memory"
    yield Row(work, many.peak, few.peak, size, at_most=1.05, unit="bytes")


def measure() -> Iterator[Row]:
    work, against = "`Predictor`, 30 draws", "30 bare forward passes"
    times = _times(filled(mlp().eval()), torch.randn(1, 784), 30, calls=10)
    yield Row(f"{work}, 784-64-10, one row", *times, against, at_most=1.5)
    for images in (1, 32):
        times = _times(filled(cnn().eval()), torch.randn(images, 1, 28, 28), 30)
        yield Row(f"{work}, a CNN, a batch of {images}", *times, against)
    times = _times(filled(resnet18().eval(), params="fc"), torch.randn(1, 3, 224, 224), 1)
    yield Row(f"{work}, ResNet-18's head, one image", *times, "one forward pass", at_most=3)
    yield from token_scores(50_257, 128, 8)

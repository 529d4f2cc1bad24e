"""collect() against one copy of the weights."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from pyro_swag import SWAG

from .rows import Row
from .subjects import resnet18
from .timing import fastest, seconds


def copier(net: nn.Module) -> Callable[[], None]:
    weights = [weight.detach() for weight in net.parameters()]
    buffers = [torch.zeros_like(weight) for weight in weights]
    return lambda: torch._foreach_copy_(buffers, weights)


def measure() -> Iterator[Row]:
    net = resnet18()
    swag = SWAG(net, rank=20)
    first = seconds(swag.collect)
    low, high = SWAG(net, rank=2), SWAG(net, rank=40)
    copy, usual, at_low, at_high = fastest(
        copier(net), swag.collect, low.collect, high.collect, repeats=20
    )
    against = "copying the weights once"
    yield Row("`collect()`, ResNet-18, rank 20", usual, copy, against, at_most=6)
    yield Row("`collect()`, the first, which allocates", first, copy, against)
    yield Row("`collect()`, rank 40", at_high, at_low, "rank 2", at_most=1.2)

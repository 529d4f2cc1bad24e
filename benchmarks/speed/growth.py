"""Linear growth in the number of weights and of draws: a ratio near one."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch

from pyro_swag import predict

from .memory import at_rest
from .rows import Row
from .subjects import cnn, filled, wide
from .timing import fastest

RANK = 5


def _times(size: int) -> list[float]:
    swag = filled(wide(size), RANK)
    # Not in turns: a snapshot makes the next draw work out the variances again.
    return fastest(swag.collect, repeats=3) + fastest(swag.sample, repeats=3)


def _steps(work: str, unit: str, counts: Sequence[int], times: Sequence[float]) -> Iterator[Row]:
    for (fewer, before), (more, after) in pairwise(zip(counts, times, strict=True)):
        against = f"{more // fewer} × the time for {fewer:,}"
        yield Row(f"{work}, {more:,} {unit}", after, before * more / fewer, against)


def measure(
    sizes: Sequence[int] = (10**6, 10**7, 10**8), draws: Sequence[int] = (10, 100, 1000)
) -> Iterator[Row]:
    collecting, sampling = zip(*map(_times, sizes), strict=True)
    yield from _steps(f"`collect()`, rank {RANK}", "weights", sizes, collecting)
    yield from _steps(f"`sample(1)`, rank {RANK}", "weights", sizes, sampling)
    for size in sizes:
        yield at_rest(f"{size:,} weights", wide(size), RANK)
    run = partial(predict, filled(cnn()), torch.randn(8, 1, 28, 28), "categorical")
    times = fastest(*(partial(run, count) for count in draws), repeats=2, warm_up=False)
    yield from _steps("`predict`, a CNN, 8 images", "draws", draws, times)

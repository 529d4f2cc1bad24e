"""Passes over a loader: in its own order, shuffled, or repeatable."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..calls import Arguments, Call
from ..contexts import seeded

#: A loader that does not shuffle is shuffled by whole batches, within a buffer of this size. In a
#: fixed order SGD settles into a cycle, which snapshots can hit in step.
SHUFFLE_BYTES = 8 << 20
#: The most batches in that buffer, for the sake of batches whose size cannot be seen.
SHUFFLE_BATCHES = 256

Numbered = Iterator[tuple[int, Call]]
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Reader:
    """Gives one pass over a loader each time it is called, shuffled if it is given a generator.

    Attributes:
        size: The rows and the batches in a pass, once some rows are held out.
    """

    size: tuple[int, int]

    def __init__(self, arguments: Arguments, loader: Any) -> None:
        self.arguments, self.loader = arguments, loader
        self.is_list = isinstance(loader, list | tuple)
        self.shuffles = isinstance(getattr(loader, "sampler", None), _SHUFFLERS)

    def __call__(self, random: np.random.Generator | None = None) -> Iterator[Call]:
        return (call for _, call in self.numbered(random))

    def numbered(self, random: np.random.Generator | None) -> Numbered:
        """The batches, each with its place in the loader's own order."""
        if random is not None and self.is_list:
            order = random.permutation(len(self.loader)).tolist()
            return zip(order, self.arguments.read([self.loader[n] for n in order]), strict=True)
        calls = enumerate(self.arguments.read(self.loader))
        return calls if random is None or self.shuffles else _shuffled(calls, random)


def repeatable(calls: Iterable[Call], seed: int = 0) -> Iterator[Call]:
    """A pass whose shuffling and augmentation are fixed, if they use the global generators."""
    calls = iter(calls)
    for number in itertools.count(seed):
        with seeded(number, torch.get_default_device()):
            call = next(calls, None)
        if call is None:
            return
        yield call


def _shuffled(calls: Numbered, random: np.random.Generator) -> Numbered:
    buffer, nbytes = [], 0
    for item in calls:
        buffer.append(item)
        nbytes += item[1].nbytes
        while nbytes > SHUFFLE_BYTES or len(buffer) > SHUFFLE_BATCHES:
            item = buffer.pop(random.integers(len(buffer)))
            nbytes -= item[1].nbytes
            yield item
    yield from (buffer[number] for number in random.permutation(len(buffer)))

"""What counts as a loader, whether it gives every row once, and leaving some of its rows out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from .errors import warn
from .tables import is_array

_PLAIN_SAMPLER = "Use the default sampler, with or without shuffle=True"


def is_loader(value: Any, holds_batches: Callable[[Any], bool]) -> bool:
    """Whether `value` is an iterable of batches, as opposed to one batch or one argument.

    A list, a tuple or an iterable of the user's own could be either. Only the function that will
    receive it can tell, so `holds_batches` is asked about those.
    """
    if isinstance(value, DataLoader | IterableDataset | Iterator):
        return True
    if isinstance(value, Tensor | Mapping | PackedSequence | str) or is_array(value):
        return False
    return isinstance(value, Iterable) and holds_batches(value)


def is_collated(loader: Any) -> bool:
    """Whether torch stacks the loader's rows, so that each tensor is new and has them first."""
    return isinstance(loader, DataLoader) and loader.collate_fn is data.default_collate


def shuffles(loader: Any) -> bool:
    kinds = data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler
    return isinstance(getattr(loader, "sampler", None), kinds)


def with_batches(loader: DataLoader, batches: Iterable[list]) -> DataLoader:
    """A loader like this one, over other batches of its data set's keys."""
    shared = (
        "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context "
        "generator prefetch_factor persistent_workers"
    )
    options = {name: getattr(loader, name) for name in shared.split()}
    return DataLoader(loader.dataset, batch_sampler=batches, **options)


def without_workers(loader: Any) -> DataLoader | None:
    """A loader whose several workers each read one `IterableDataset`, in this process alone."""
    if getattr(loader, "num_workers", 0) < 2 or not isinstance(loader.dataset, IterableDataset):
        return None
    return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)


def split_keys(
    loader: DataLoader, share: float, is_rigid: bool, random: np.random.Generator
) -> tuple[DataLoader, DataLoader]:
    """A loader without a share of this one's keys, and a loader of those keys.

    Args:
        is_rigid: Whether every batch must be full.
    """
    batches = list(_WithoutKeys(loader.batch_sampler, set(), False))
    keys, size = sorted(set().union(*batches)), len(batches[0])
    count = max(round(share * len(keys)), 1)
    count = max(count - count % size, size) if is_rigid else count
    held = [keys[n] for n in random.choice(len(keys), count, replace=count > len(keys))]
    parts = [held[start : start + size] for start in range(0, count, size)]
    rest = _WithoutKeys(loader.batch_sampler, set(held), is_rigid)
    return with_batches(loader, rest), with_batches(loader, parts)


@dataclass(frozen=True)
class _WithoutKeys:
    """Batches of keys without some keys, refilled if the batches have a fixed size."""

    batcher: Any
    held: set
    is_rigid: bool

    def __iter__(self) -> Iterator[list]:
        if type(self.batcher) is not data.BatchSampler:
            return filter(None, map(self._kept, self.batcher))
        keys, size = self._kept(self.batcher.sampler), self.batcher.batch_size
        keys = keys[: len(keys) - len(keys) % size] if self.is_rigid else keys
        # One row is never left alone, because BatchNorm refuses it.
        ends = [0, *range(size, len(keys) - (size > 1), size), len(keys)]
        return (keys[start:stop] for start, stop in pairwise(ends))

    def _kept(self, keys: Iterable) -> list:
        plain = (key.item() if isinstance(key, Tensor) else key for key in keys)
        return [key for key in plain if key not in self.held]


def misstatement(loader: Any) -> str | None:
    """How a pass over a `DataLoader` drops, repeats or reweights its rows, and the cure.

    The text continues a sentence that names the loader. None if every row comes once.
    """
    if not isinstance(loader, DataLoader):
        return None
    return _sampler_fault(loader) or _dropped_rows(loader)


def check_sampler(name: str, loader: Any) -> None:
    if fault := misstatement(loader):
        warn(f"{name} {fault}")


def sampled_rows(loader: DataLoader) -> Iterator[Any]:
    """The data set's keys in one pass over a loader, without loading the rows."""
    for keys in loader.sampler if loader.batch_sampler is None else loader.batch_sampler:
        keys = keys.tolist() if hasattr(keys, "tolist") else keys
        for key in keys if isinstance(keys, list | range) else [keys]:
            yield key.item() if isinstance(key, Tensor) else key


def _dropped_rows(loader: DataLoader) -> str | None:
    batcher = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if not isinstance(batcher, data.BatchSampler) or not batcher.drop_last:
        return None
    rows = loader.dataset if isinstance(loader.dataset, IterableDataset) else batcher.sampler
    cure = "so the result would be for the others alone. Make it with drop_last=False."
    if not isinstance(rows, Sized):
        return f"drops its last rows unless they fill a batch, {cure}"
    dropped = len(rows) % batcher.batch_size
    return f"drops its last {dropped:,} rows, {cure}" if dropped else None


def _sampler_fault(loader: DataLoader) -> str | None:
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        return None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    is_batched = type(sampler) is data.BatchSampler
    sampler = sampler.sampler if is_batched else sampler  # type: ignore[union-attr]
    size = len(loader.dataset)
    if getattr(sampler, "replacement", False):
        given, distinct = size + 1, size
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler):
        given = len(sampler)  # type: ignore[arg-type]
        distinct = min(given, size)
    else:
        with torch.random.fork_rng(devices=[]):
            # One key more than there are rows shows a repeat, even in an endless sampler.
            keys = islice(sampler if is_batched else sampled_rows(loader), size + 1)
            counts = Counter(key.item() if isinstance(key, Tensor) else key for key in keys)
        given, distinct = counts.total(), len(counts)
    if given > distinct:
        return (
            "has a sampler that repeats rows, so the result would be for reweighted data in which "
            f"each repeat counts as a new row. {_PLAIN_SAMPLER}, and put any weights in the "
            "model."
        )
    is_chosen = isinstance(sampler, data.SubsetRandomSampler | list | tuple | range | Tensor)
    if distinct < size and not is_chosen and not is_array(sampler):
        return (
            f"has a sampler that drops rows: it gives {distinct:,} of {size:,}, so the result "
            f"would be for those alone. {_PLAIN_SAMPLER}, and choose rows with "
            "torch.utils.data.Subset."
        )
    return None

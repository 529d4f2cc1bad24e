"""Turning tensors, tuples, dicts and loaders into calls to a network."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ..core.errors import SWAGError, check_count, check_reiterable
from ..core.loaders import check_sampler
from .batch import Batch, forward_of
from .parsing import BatchParser, Unpack

#: A loader that gives no more bytes than this is read once and kept for the other draws.
CACHE_BYTES = 256 << 20

__all__ = ["Batch", "BatchParser", "Batches", "Unpack", "forward_of"]


class Batches:
    """Parsed batches that come in the same order on every pass.

    A loader is read once and remembered if it is small. A large one is read on every pass, and
    must then repeat itself if `ordered`, since rows are matched across passes by position.
    """

    def __init__(
        self,
        name: str,
        data: Any,
        parser: BatchParser,
        *,
        ordered: bool = True,
        batch_size: int | None = None,
    ) -> None:
        check_reiterable(name, data)
        is_map_dataset = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
        if is_map_dataset or not isinstance(data, Iterable):
            raise SWAGError(
                f"{name} must be a tensor, a tuple, a dict or a loader of those, not a "
                f"{type(data).__name__}. Wrap a Dataset in a DataLoader."
            )
        if ordered:  # Statistics may come from the training loader, whatever its sampler.
            check_sampler(name, data)
        self.name, self.data, self.parser, self.ordered = name, data, parser, ordered
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self._cache: list[Batch] | None = None
        self._fingerprints: list[int] | None = None
        if parser.is_one_batch(data):
            self._cache = list(self._split(parser(data, from_loader=False)))
        elif isinstance(data, list | tuple):
            self._cache = list(self._read())
        if self._cache is not None and all(map(_has_no_rows, self._cache)):
            raise SWAGError(f"{name} is empty: it has no rows.")

    def __iter__(self) -> Iterator[Batch]:
        if self._cache is not None:
            return iter(self._cache)
        return self._first_pass() if self._fingerprints is None else self._later_pass()

    def _read(self) -> Iterator[Batch]:
        return (part for batch in self.data for part in self._split(self.parser(batch)))

    def _stream(self) -> Iterator[Batch]:
        """Copies, since a loader may fill the same tensors again for its next batch."""
        return (batch.map(torch.clone) for batch in self._read())

    def _split(self, batch: Batch) -> Iterator[Batch]:
        if self.batch_size is None:
            yield batch
            return
        rows = len(batch.tensors()[0])
        for start in range(0, rows, self.batch_size):
            yield batch.map(_row_slicer(slice(start, start + self.batch_size), rows))

    def _first_pass(self) -> Iterator[Batch]:
        cache, fingerprints, size = [], [], 0
        for batch in self._stream():
            size += sum(tensor.nbytes for tensor in batch.tensors())
            cache.append(batch)
            if size > CACHE_BYTES:
                cache.clear()
            fingerprints.append(_fingerprint(batch))
            yield batch
        if not fingerprints:
            raise SWAGError(f"{self.name} is empty: it gave no batches. Check the loader.")
        self._cache, self._fingerprints = cache or None, fingerprints

    def _later_pass(self) -> Iterator[Batch]:
        expected = iter(self._fingerprints or ())
        changed = SWAGError(
            f"{self.name} gave different batches on a later pass, so rows cannot be matched "
            "across draws. Turn off shuffling and random augmentation."
        )
        count = 0
        for batch in self._stream():
            if self.ordered and _fingerprint(batch) != next(expected, None):
                raise changed
            count += 1
            yield batch
        if not count or (self.ordered and next(expected, None) is not None):
            raise changed


def _row_slicer(chosen: slice, rows: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor[chosen] if tensor.shape[:1] == (rows,) else tensor


def _fingerprint(batch: Batch) -> int:
    """A hash of a few hundred values spread over the batch."""
    flat = [tensor.detach().reshape(-1) for tensor in batch.tensors()]
    return hash(str([x[:: (len(x) // 256) | 1].tolist() for x in flat]))


def _has_no_rows(batch: Batch) -> bool:
    return any(tensor.shape[:1] == (0,) for tensor in batch.tensors()[:1])

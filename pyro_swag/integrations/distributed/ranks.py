"""Agreement between processes, so that a fault stops all of them and none is left waiting."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...core.errors import SWAGError


@dataclass(frozen=True)
class Ranks:
    """A process group; or this process alone, if `torch.distributed` is not initialised."""

    group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group) if dist.is_initialized() else 1

    @property
    def own(self) -> int:
        return dist.get_rank(self.group) if dist.is_initialized() else 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def check_same(self, value: Any, message: str) -> None:
        values = self.gather(value)
        if any(other != values[0] for other in values):
            raise SWAGError(message)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all. It must not communicate itself."""
        try:
            yield
        except Exception as error:
            self.gather((type(error) if isinstance(error, SWAGError) else SWAGError, str(error)))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                kind, message = failure
                raise kind(f"On rank {rank}: {message}")


def signature(tensors: Iterable[Any]) -> int:
    """A checksum of the shapes of `tensors` and a sample of their values, alike in any process."""
    checksum = 0
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            sample = tensor.detach().reshape(-1)[:: (tensor.numel() // 256) | 1].tolist()
            checksum = zlib.crc32(f"{tuple(tensor.shape)}{sample}".encode(), checksum)
    return checksum

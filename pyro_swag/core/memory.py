"""Large allocations: making them quickly, and refusing those that cannot fit."""

import math
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .errors import TooLargeError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_HUGE_BYTES = 32 << 20


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def installed_memory(device: torch.device) -> float:
    """Bytes of `device`'s memory that this process may use; infinite where that is not known."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type != "cpu" or sys.platform == "win32":
        return math.inf
    import resource  # Windows has no such module.

    caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([_machine_memory(), *(cap for cap in caps if cap != resource.RLIM_INFINITY)])


@cache
def _machine_memory() -> int:
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if os.path.exists(path)]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def check_memory(size: float, device: torch.device | str, what: str, alternative: str) -> None:
    """Raise `TooLargeError` if `size` bytes exceed the device's memory."""
    installed = installed_memory(torch.device(device))
    if size > installed:
        raise TooLargeError(
            f"{what} needs {format_bytes(size)} of memory, and {device} has "
            f"{format_bytes(installed)}. {alternative}"
        )


def large_empty(like: Tensor, *shape: int) -> Tensor:
    """``like.new_empty(shape)``. NumPy asks Linux for huge pages, which are quicker to fill."""
    is_large = math.prod(shape) * like.element_size() >= _HUGE_BYTES
    if is_large and like.is_cpu and like.dtype == torch.float32 and not torch.jit.is_tracing():
        return torch.from_numpy(np.empty(shape, np.float32))
    return like.new_empty(shape)

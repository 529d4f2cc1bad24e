"""Temporary changes to torch's global settings and the random streams, always undone."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Silence the notice, printed from C++ at every call, that `vmap` loops over an operation."""
    set_enabled = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    set_enabled(False)
    try:
        yield
    finally:
        set_enabled(True)  # torch's default; the flag cannot be read.


def forked_rng(device: torch.device) -> AbstractContextManager:
    """Leave torch's random streams, on the CPU and on `device`, where they were."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Run the block with torch, NumPy and Python seeded. None leaves them alone."""
    if seed is None:
        yield
        return
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with forked_rng(device):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

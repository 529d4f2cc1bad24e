"""Temporary changes to torch's and Pyro's global settings, always undone."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from torch.distributions import Distribution


@contextmanager
def unvalidated() -> Iterator[None]:
    """Skip argument checks, which branch on values and turn a NaN into an exception."""
    torch_default, torch_check = Distribution._validate_args, torch._is_all_true
    try:
        # A distribution made beforehand, such as a PyroSample's prior, has its own flag.
        torch._is_all_true = _passes
        with pyro.validation_enabled(False):
            yield
    finally:
        torch._is_all_true = torch_check
        Distribution.set_default_validate_args(torch_default)


def _passes(*_: Any, **__: Any) -> Any:
    return True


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

"""Switching distributions' checks on or off for a block, and putting the switches back.

There are two, Pyro's and torch's. The first `torch.compile` in a process turns torch's off for
good and leaves Pyro's on, so only Pyro's tells what the user wants.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch.distributions import Distribution


@contextmanager
def validated() -> Iterator[None]:
    """Check arguments and observations, unless Pyro's validation is off."""
    if Distribution._validate_args or not pyro.distributions.is_validation_enabled():
        yield
        return
    try:
        Distribution.set_default_validate_args(True)
        yield
    finally:
        Distribution.set_default_validate_args(False)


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

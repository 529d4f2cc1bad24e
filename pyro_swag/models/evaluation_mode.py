"""Putting a Pyro model's modules in eval mode for a while, even those that a function hides."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..core.threads import one_at_a_time


@contextmanager
def evaluation_mode(model: Any) -> Iterator[list[nn.Module]]:
    """Every module that this thread calls in the block runs in eval mode.

    Yields a list that grows to hold the modules that were in train mode. They go back to it.
    """
    switched: list[nn.Module] = []
    seen: set[int] = set()
    thread = threading.get_ident()

    def switch(root: nn.Module, _: Any = None) -> None:
        if threading.get_ident() != thread or id(root) in seen:
            return
        for module in root.modules():
            if id(module) not in seen and module.training:
                switched.append(module)
                module.training = False
            seen.add(id(module))

    # A module has one flag for all threads, so two blocks must not overlap.
    with one_at_a_time(), register_module_forward_pre_hook(switch):
        try:
            if isinstance(owner := getattr(model, "__self__", model), nn.Module):
                switch(owner)
            yield switched
        finally:
            for module in switched:
                module.training = True

"""Temporary changes to torch's global settings and the random streams, always undone."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from ..core.threads import one_at_a_time

_NOTHING = nullcontext()
_AUTOCASTING = [
    kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.amp.is_autocast_available(kind)
]


def full_precision() -> AbstractContextManager:
    """Switch off autocast and TF32, whose rounding is coarser than a posterior's error bars.

    Where both are off already this costs a few microseconds.
    """
    casting = [kind for kind in _AUTOCASTING if torch.is_autocast_enabled(kind)]
    rounding = _rounding_settings()
    return _precise(casting, rounding) if casting or rounding else _NOTHING


def _rounding_settings() -> list[tuple[Callable[[Any], None], Any, Any]]:
    """For each setting that lowers float32's precision: its setter, its value and the exact one."""
    backends: Any = torch.backends
    found: list[tuple[Callable[[Any], None], Any, Any]]
    try:
        found = [
            (torch.set_float32_matmul_precision, torch.get_float32_matmul_precision(), "highest")
        ]
        if torch.cuda.is_initialized():
            found.append(
                (partial(setattr, backends.cudnn, "allow_tf32"), backends.cudnn.allow_tf32, False)
            )
    except RuntimeError:  # torch refuses these getters once the settings of version 2.9 are in use.
        parts = (
            backends.cuda.matmul,
            backends.mkldnn.matmul,
            backends.cudnn.conv,
            backends.cudnn.rnn,
        )
        found = [(partial(setattr, p, "fp32_precision"), p.fp32_precision, "ieee") for p in parts]
    return [(setter, value, exact) for setter, value, exact in found if value != exact]


@contextmanager
def _precise(casting: list[str], rounding: list[tuple]) -> Iterator[None]:
    with one_at_a_time(), ExitStack() as stack:
        for kind in casting:
            stack.enter_context(torch.autocast(kind, enabled=False))
        for setter, value, exact in rounding:
            stack.callback(setter, value)
            setter(exact)
        yield


@contextmanager
def without_cudnn(is_needed: bool) -> Iterator[None]:
    if not (is_needed and torch.backends.cudnn.enabled):
        yield
        return
    try:
        torch.backends.cudnn.enabled = False
        yield
    finally:
        torch.backends.cudnn.enabled = True


def forked_rng(device: torch.device) -> AbstractContextManager:
    """Leave torch's random streams, on the CPU and on `device`, where they were."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def seeded(seed: int | None, device: torch.device) -> AbstractContextManager:
    """Run the block with torch, NumPy and Python seeded. None leaves them alone."""
    return _NOTHING if seed is None else _seeded(seed, device)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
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

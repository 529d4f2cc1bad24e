"""Timing a piece of work beside its baselines."""

import time
from collections.abc import Callable

import torch


def now() -> float:
    """Wall-clock seconds; on one thread, CPU seconds, which other processes disturb less."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def fastest(*works: Callable[[], object], repeats: int = 5, warm_up: bool = True) -> list[float]:
    """Each work's best time. They take turns, so that a slow spell falls on all alike."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats + warm_up)]
    return [min(times) for times in zip(*rounds[warm_up:], strict=True)]

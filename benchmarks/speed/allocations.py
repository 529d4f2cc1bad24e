"""Exact counts of tensor memory, from the records of torch's allocator."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile


class Allocated(NamedTuple):
    """Bytes above the starting level: the most, and what the work and its result still hold."""

    peak: int
    kept: int


def allocated(work: Callable[[], object]) -> Allocated:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = work()
    del result
    # The raw records: building the profiler's tree of events takes minutes for 1,000 draws.
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels = list(accumulate((event.nbytes() for event in events), initial=0))
    return Allocated(max(levels), levels[-1])

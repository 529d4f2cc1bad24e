"""A budget of SGD steps, cut into windows that each collect snapshots at a constant rate."""

import math
from typing import NamedTuple

from ...settings import network as settings
from ..options import FitOptions


class Window(NamedTuple):
    """`settling` steps from step `start`, and then `count` snapshots that are `every` steps apart.

    `rate` is Adam's, as a share of each weight's typical size.
    """

    start: int
    settling: int
    count: int
    every: int
    rate: float

    @property
    def length(self) -> int:
        return self.settling + self.count * self.every

    @property
    def stop(self) -> int:
        return self.start + self.length


def budget(options: FitOptions, steps_per_epoch: int) -> int:
    if options.epochs is not None:
        return options.epochs * steps_per_epoch
    return max(settings.EPOCHS * steps_per_epoch, settings.LEAST_STEPS)


def ladder(options: FitOptions, steps: int) -> list[Window] | None:
    """Windows that double in length at the first rate, and then one at each lower rate.

    Held-out rows choose among them, which sets both the stopping point and the collection rate.
    One more window's steps are left over, to repeat the chosen one on all the rows. None if the
    options fix when to collect, or the budget is too small.
    """
    needed = (options.num_snapshots or 0) / (1 - settings.SETTLING_SHARE)
    shortest = max(settings.SHORTEST_WINDOW, math.ceil(needed))
    full = steps // settings.WINDOWS_IN_BUDGET
    if options.warmup_steps is not None or options.every is not None or full < shortest:
        return None
    first, *later = settings.RATES
    stops = [steps - number * full for number in range(settings.WINDOWS_IN_BUDGET - 1, 0, -1)]
    while stops[0] // 2 >= shortest:
        stops.insert(0, stops[0] // 2)
    rates = [first] * (len(stops) - len(later)) + later
    spans = zip([0, *stops], stops, rates, strict=False)
    return [_window(start, stop - start, options, rate) for start, stop, rate in spans]


def warm_up_and_collect(options: FitOptions, steps: int, repeats: bool) -> list[Window]:
    """A warm-up without snapshots, and one window. Counts that the options give are kept."""
    warmup = steps // 2 if options.warmup_steps is None else options.warmup_steps
    length = (steps - steps // 2) // (2 if repeats else 1)
    first, second = settings.RATES[:2]
    return [Window(0, warmup, 0, 1, first), _window(warmup, length, options, second)]


def _window(start: int, length: int, options: FitOptions, rate: float) -> Window:
    room = length - int(settings.SETTLING_SHARE * length)
    most = max(2, min(settings.NUM_SNAPSHOTS, room))
    count = options.num_snapshots or (settings.NUM_SNAPSHOTS if options.every else most)
    every = options.every or max(1, round(room / count))
    if options.every is None and count * every > length:
        every = max(1, room // count)
    settling = 0 if options.every else max(0, length - count * every)
    return Window(start, settling, count, every, rate)

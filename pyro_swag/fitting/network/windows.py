"""A budget of SGD steps, cut into windows that each collect snapshots at a constant rate."""

import math
from typing import NamedTuple

from ...core.estimators import PUBLISHED_SCALES
from ...core.scale_search import Scales
from ...models.data import Data
from ...settings import network as settings
from ..options import FitOptions


class Window(NamedTuple):
    """`settling` steps from step `start`, and then `snapshots` that are `every` steps apart.

    `rate` is Adam's, as a share of each weight's typical size.
    """

    start: int
    settling: int
    snapshots: int
    every: int
    rate: float

    @property
    def length(self) -> int:
        return self.settling + self.snapshots * self.every

    @property
    def stop(self) -> int:
        return self.start + self.length


def first_scales(window: Window, options: FitOptions) -> Scales:
    """The published scales, widened to make up for a rate that is below the first one.

    The iterates' variance is in proportion to the rate, and the posterior's does not depend on it.
    """
    is_ours = options.lr is None and options.optim is None and options.schedule is None
    factor = settings.RATES[0] / window.rate if is_ours and options.calibrate else 1.0
    return tuple(factor * scale for scale in PUBLISHED_SCALES["swag"])


def budget(options: FitOptions, data: Data) -> int:
    """How many steps a fit may take."""
    if options.epochs is not None:
        return options.epochs * data.num_batches
    smallness = settings.BATCH_SIZE * data.num_batches / data.num_rows
    small_steps = min(round(smallness * settings.LEAST_STEPS), settings.MOST_SMALL_STEPS)
    return max(settings.EPOCHS * data.num_batches, settings.LEAST_STEPS, small_steps)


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

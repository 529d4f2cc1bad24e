"""A budget of SGD steps, cut into windows that each collect snapshots at a constant rate."""

import math
from typing import NamedTuple

from ...core.estimators import PUBLISHED_SCALES
from ...core.scale_search import Scales
from ...models.data import Data
from ..options import FitOptions

#: Passes over the rows. It is the length of a usual SWAG run on a small image set.
EPOCHS = 30
#: A small data set needs more passes than that, so the default budget has at least this many steps.
LEAST_STEPS = 3000
#: Batches below `BATCH_SIZE` get more steps in proportion, up to this many. On 350 rows of UCI
#: data, 8,000 steps predicted 0.02 nats better than 3,000.
MOST_SMALL_STEPS = 8000
#: Rows in a minibatch, unless that would leave an epoch with fewer than `LEAST_BATCHES`. SWAG's
#: width comes from the noise between minibatches, so a small data set gets small ones.
BATCH_SIZE, LEAST_BATCHES = 128, 8
#: Adam's rate in each phase, as a share of a weight's typical size. For a fan-in of 784 they are
#: 0.0036, 0.001 and 0.00036, which span the usual rates.
RATES = (0.1, 0.03, 0.01)
#: The budget is this many full windows: three at the first rate, one at each other, and a repeat.
WINDOWS_IN_BUDGET = 6
#: A small, noisy data set can be overfitted within a hundred steps, so windows begin this short.
SHORTEST_WINDOW = 25
#: The share of a window that passes before its first snapshot, while the iterates leave the last.
SETTLING_SHARE = 0.2
#: Twice the default rank, and enough for `diagnose` to test.
NUM_SNAPSHOTS = 40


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
    factor = RATES[0] / window.rate if is_ours and options.calibrate else 1.0
    return tuple(factor * scale for scale in PUBLISHED_SCALES["swag"])


def budget(options: FitOptions, data: Data) -> int:
    """How many steps a fit may take."""
    if options.epochs is not None:
        return options.epochs * data.num_batches
    smallness = BATCH_SIZE * data.num_batches / data.num_rows
    small_steps = min(round(smallness * LEAST_STEPS), MOST_SMALL_STEPS)
    return max(EPOCHS * data.num_batches, LEAST_STEPS, small_steps)


def ladder(options: FitOptions, steps: int) -> list[Window] | None:
    """Windows that double in length at the first rate, and then one at each lower rate.

    Held-out rows choose among them, which sets both the stopping point and the collection rate.
    One more window's steps are left over, to repeat the chosen one on all the rows. None if the
    options fix when to collect, or the budget is too small.
    """
    needed = (options.num_snapshots or 0) / (1 - SETTLING_SHARE)
    shortest = max(SHORTEST_WINDOW, math.ceil(needed))
    full = steps // WINDOWS_IN_BUDGET
    if options.warmup_steps is not None or options.every is not None or full < shortest:
        return None
    first, *later = RATES
    stops = [steps - number * full for number in range(WINDOWS_IN_BUDGET - 1, 0, -1)]
    while stops[0] // 2 >= shortest:
        stops.insert(0, stops[0] // 2)
    rates = [first] * (len(stops) - len(later)) + later
    spans = zip([0, *stops], stops, rates, strict=False)
    return [_window(start, stop - start, options, rate) for start, stop, rate in spans]


def warm_up_and_collect(options: FitOptions, steps: int, repeats: bool) -> list[Window]:
    """A warm-up without snapshots, and one window. Counts that the options give are kept."""
    warmup = steps // 2 if options.warmup_steps is None else options.warmup_steps
    length = (steps - steps // 2) // (2 if repeats else 1)
    first, second = RATES[:2]
    return [Window(0, warmup, 0, 1, first), _window(warmup, length, options, second)]


def _window(start: int, length: int, options: FitOptions, rate: float) -> Window:
    room = length - int(SETTLING_SHARE * length)
    most = max(2, min(NUM_SNAPSHOTS, room))
    count = options.num_snapshots or (NUM_SNAPSHOTS if options.every else most)
    every = options.every or max(1, round(room / count))
    if options.every is None and count * every > length:
        every = max(1, room // count)
    settling = 0 if options.every else max(0, length - count * every)
    return Window(start, settling, count, every, rate)

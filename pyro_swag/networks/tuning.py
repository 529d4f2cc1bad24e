"""Choosing a posterior's centre, its width and its restarts' share on held-out rows.

Collectors, guides and baselines all choose here. Each gives the loss of every held-out row, in
nats, under the same random numbers for every candidate, so that luck does not decide among them.

Rows like the training data cannot show what a narrow posterior loses elsewhere. So a default stays
unless another choice is better by more than the standard error of the difference.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache

from torch import Tensor

#: The multipliers of the parts of a covariance: usually the diagonal and the low-rank part.
Scales = tuple[float, ...]

#: In nats for each row, a gain that is too small to act on. As the width vanishes, a gain and its
#: standard error vanish together, so their ratio alone would not do.
NEGLIGIBLE_GAIN = 1e-4
#: How many widths are tried. Each takes under half the draws of a prediction.
MOST_TRIALS = 10
#: Factors on all the scales. Widths that are far too large all predict equally badly, which would
#: strand a local search.
FIRST_FACTORS = (1.0, 16.0, 1 / 16, 1 / 256)
#: The restarts' share of the draws, unless held-out rows choose another.
RESTART_SHARE = 0.5
#: In nats for each row, what familiar rows may lose for the sake of unfamiliar ones. A share this
#: small cannot cost them more, so only restarts that predict NaN are ever left out.
TOLERATED_LOSS = 0.003
LARGER_SHARES, SMALLER_SHARES = (0.7, 0.9), (0.25, 0.1, 0.03, TOLERATED_LOSS, 0.0)


def mean_loss(losses: Tensor) -> float:
    mean = losses.mean().item()
    return mean if math.isfinite(mean) else math.inf


def beats(losses: Tensor, others: Tensor, errors: float = 1.0) -> bool:
    """Whether `losses` are lower by that many standard errors. One row shows nothing."""
    if math.inf in (mean_loss(losses), mean_loss(others)):
        return mean_loss(losses) < mean_loss(others)
    gains = others - losses
    if len(gains) < 2:
        return False
    error = float(gains.std()) / math.sqrt(len(gains))
    return float(gains.mean()) > max(errors * error, NEGLIGIBLE_GAIN)


def choose_centre(losses: Mapping[str, Tensor]) -> str:
    """The best of the centres that beat the first one, or else the first."""
    default = next(iter(losses))
    better = [name for name in losses if beats(losses[name], losses[default])]
    return min(better, key=lambda name: mean_loss(losses[name]), default=default)


def choose_scales(losses_at: Callable[[Scales], Tensor], start: Scales) -> Scales:
    """Search the scales' logarithms, all together and then each alone. A zero scale stays zero.

    Of the scales that beat `start`, and that the best does not beat, the least narrowed is chosen.
    """
    parts = [part for part, scale in enumerate(start) if scale]
    if not parts:
        return start
    tried: dict[Scales, Tensor] = {}

    def times(scales: Scales, factor: float, moved: list[int] = parts) -> Scales:
        return tuple(s * factor if part in moved else s for part, s in enumerate(scales))

    def best_with(*candidates: Scales) -> Scales:
        for scales in candidates:
            if scales not in tried and len(tried) < MOST_TRIALS:
                tried[scales] = losses_at(scales)
        return min(tried, key=lambda scales: mean_loss(tried[scales]))

    best = best_with(*(times(start, factor) for factor in FIRST_FACTORS))
    moves = [(16, parts), (4, parts), *((4, [part]) for part in parts), (2, parts)]
    for number, (step, moved) in enumerate(moves):
        if number > 1 and not beats(tried[best], tried[start]):  # Finer steps would gain less.
            return start
        for factor in (step, 1 / step):
            while beats(tried[better := best_with(times(best, factor, moved))], tried[best], 0):
                best = better
    better_than_start = (scales for scales in tried if beats(tried[scales], tried[start]))
    rivals = [scales for scales in better_than_start if not beats(tried[best], tried[scales])]

    def narrowing(scales: Scales) -> tuple[float, float]:
        steps = sum(max(0.0, math.log2(start[part] / scales[part])) for part in parts)
        return steps, mean_loss(tried[scales])

    return min(rivals, key=narrowing, default=start)


def choose_share(losses_at: Callable[[float], Tensor]) -> float:
    """The restarts' share. It falls only if they clearly do harm, and not if they do no good."""
    losses = cache(losses_at)
    best = min((RESTART_SHARE, *LARGER_SHARES), key=lambda share: mean_loss(losses(share)))
    if beats(losses(best), losses(RESTART_SHARE), errors=0):
        return best
    shares = (RESTART_SHARE, *SMALLER_SHARES)
    return next(share for share in shares if not _does_harm(losses(share), losses(0.0)))


def _does_harm(losses: Tensor, without: Tensor) -> bool:
    return beats(without + TOLERATED_LOSS, losses, errors=1.5)

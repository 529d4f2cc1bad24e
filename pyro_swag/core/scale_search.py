"""Choosing the diagonal and low-rank scales of a covariance on held-out rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

#: The factors by which a scale moves, coarse and then fine. Held-out losses are flat within a
#: factor of two in variance, so a finer step would only fit noise.
STEPS = (4.0, 2.0)
#: How far a scale may move from the published one, either way. It is a factor of 64 in the
#: standard deviation; draws that are so much narrower predict as their mean does.
MAX_RATIO = 4.0**6
#: In nats for each row, a gain that is too small to act on. As the width vanishes, a gain and its
#: standard error vanish together, so their ratio alone would never stop the search.
NEGLIGIBLE_GAIN = 1e-4
#: Held-out rows count as wanting no width only if they narrowed every scale by at least this
#: factor. It is a quarter of the standard deviation; a milder choice keeps most of the uncertainty.
NO_WIDTH_RATIO = 16.0
#: All widths that are far too large predict equally badly, which strands a local search. So before
#: the published scales are kept, they are divided by these factors.
FAR_RATIOS = (4.0**3, MAX_RATIO)


#: The multipliers of the parts of a covariance: usually the diagonal and the low-rank part.
Scales = tuple[float, ...]


@dataclass(frozen=True)
class ScaleChoice:
    """What `search_scales` found.

    Attributes:
        scales: The chosen scales.
        loss: Their mean loss, which is infinite if no scales gave a finite one.
        wants_no_width: Whether the rows chose a far narrower width than the published one, and
            are predicted as well with next to no width at all.
        tried: The mean loss of every candidate.
    """

    scales: Scales
    loss: float
    wants_no_width: bool
    tried: dict[Scales, float]


def search_scales(row_losses: Callable[[Scales], Tensor], published: Scales) -> ScaleChoice:
    """Find the scales with the lowest held-out loss, as far as the rows can tell them apart.

    The published scales stay unless others beat them by more than the standard error of the
    difference. Of those that do, and that the best does not beat, the least narrowed is chosen,
    because rows like the training data cannot show what a narrow posterior loses elsewhere.

    Args:
        row_losses: The loss of each held-out row, in nats, under the given scales. It should use
            the same random numbers each time, and is called once for each candidate.
        published: The scales to start from. One that is zero stays zero.
    """
    trials = _Trials(row_losses)
    best = _descend(trials.mean, published, published)
    if not trials.beats(best, published):
        far = min((_divided(published, ratio) for ratio in FAR_RATIOS), key=trials.mean)
        if trials.beats(far, published):
            best = _descend(trials.mean, far, published)
    chosen = published
    if trials.beats(best, published):
        rivals = [
            scales
            for scales in trials.rows
            if trials.beats(scales, published) and not trials.beats(best, scales)
        ]
        chosen = min(rivals, key=lambda each: (_narrowing(each, published), trials.mean(each)))
    narrowest = _divided(published, MAX_RATIO)
    is_narrowed = max(_ratios(chosen, published), default=1.0) <= 1 / NO_WIDTH_RATIO
    wants_no_width = is_narrowed and not trials.beats(chosen, narrowest)
    tried = {scales: trials.mean(scales) for scales in trials.rows}
    return ScaleChoice(chosen, trials.mean(chosen), wants_no_width, tried)


def is_measurable(gains: Tensor) -> bool:
    """Whether the mean of the rows' gains is above its standard error. One row shows nothing."""
    if len(gains) < 2:
        return False
    return bool(gains.mean() > (gains.std() / math.sqrt(len(gains))).clamp_min(NEGLIGIBLE_GAIN))


class _Trials:
    """Each candidate's losses, computed once."""

    def __init__(self, row_losses: Callable[[Scales], Tensor]) -> None:
        self._row_losses = row_losses
        self.rows: dict[Scales, Tensor] = {}

    def mean(self, scales: Scales) -> float:
        if scales not in self.rows:
            self.rows[scales] = self._row_losses(scales).detach().cpu().to(torch.float64).flatten()
        mean = self.rows[scales].mean().item()
        return mean if math.isfinite(mean) else math.inf

    def beats(self, scales: Scales, other: Scales) -> bool:
        loss, other_loss = self.mean(scales), self.mean(other)
        if math.isinf(loss) or math.isinf(other_loss):
            return loss < other_loss
        return is_measurable(self.rows[other] - self.rows[scales])


def _descend(loss: Callable[[Scales], float], start: Scales, published: Scales) -> Scales:
    """A pattern search in the logarithm of the scales: all together, and then each alone."""
    best = start
    parts = [part for part, scale in enumerate(start) if scale]
    moves = [parts, *([part] for part in parts if len(parts) > 1)]
    for step in STEPS:
        for move in moves:
            for factor in (step, 1 / step):
                origin = best
                while True:
                    candidate = tuple(
                        scale * factor if part in move else scale for part, scale in enumerate(best)
                    )
                    is_in_range = _is_in_range(candidate, published)
                    if not (is_in_range and loss(candidate) < loss(best) - NEGLIGIBLE_GAIN):
                        break
                    best = candidate
                if best != origin:
                    break
    return best


def _divided(scales: Scales, ratio: float) -> Scales:
    return tuple(scale / ratio for scale in scales)


def _ratios(scales: Scales, published: Scales) -> list[float]:
    return [new / old for new, old in zip(scales, published, strict=True) if old]


def _is_in_range(scales: Scales, published: Scales) -> bool:
    return all(1 / MAX_RATIO <= ratio <= MAX_RATIO for ratio in _ratios(scales, published))


def _narrowing(scales: Scales, published: Scales) -> float:
    return sum(max(0.0, -math.log2(ratio)) for ratio in _ratios(scales, published))

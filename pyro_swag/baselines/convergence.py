"""Running an optimiser in ever longer cycles until its ELBO stops rising."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from ..core.errors import DivergenceError, warn

#: A fit has converged when it stands to gain less than these nats, and these for each latent.
#: A mean that is off by 0.1 sd, or an sd that is off by 7%, costs 0.005.
TOLERANCE, TOLERANCE_PER_LATENT = 0.02, 0.005
#: A gain counts only as far as it exceeds this many of its standard errors.
STANDARD_ERRORS = 2.0

Fit = TypeVar("Fit")


def converge(
    name: str,
    fit: Fit,
    size: int,
    cycles: Sequence[int],
    run: Callable[[Fit, int], Fit],
    appraise: Callable[[Fit], tuple[Tensor, float | None]],
) -> tuple[Fit, bool]:
    """The last fit, and whether it converged. If it did not, this warns.

    Args:
        size: The number of latents and parameters.
        run: Takes a number of steps from a fit.
        appraise: Gives log importance weights, always from the same noise, and the nats that the
            gradient shows are left to gain, if it is known.
    """
    tolerance = TOLERANCE + TOLERANCE_PER_LATENT * size
    weights, left = appraise(fit)[0], math.inf
    for steps in cycles:
        fit, before = run(fit, steps), weights
        weights, gap = appraise(fit)
        gains = (weights - before)[weights.isfinite()]
        if not len(gains):
            raise DivergenceError(f"{name} diverged: the model fails at its draws. Lower lr.")
        gain = gains.mean() - STANDARD_ERRORS * gains.std() / math.sqrt(len(gains))
        # A single cycle is meant to gain, so only its gradient can show that it fell short.
        measures = [gap] if gap is not None else []
        measures += [gain.nan_to_num(math.inf).item()] if len(cycles) > 1 else []
        if (left := max(measures, default=0.0)) < tolerance:
            return fit, True
    amount = f"by {left:.2g} nats or more" if left < 1e300 else "by much"
    warn(
        f"{name} has not converged in {sum(cycles):,} steps: its ELBO could still rise {amount}. "
        "Raise steps, or try another lr."
    )
    return fit, False

"""L-BFGS for float32 potentials.

`torch.optim.LBFGS` cannot back away from a NaN, and stalls once rounding hides the decrease in
the loss. This one accepts a step on the evidence of the slope as well (Hager and Zhang, 2005).
"""

import math
from collections import deque
from collections.abc import Callable

from torch import Tensor

Objective = Callable[[Tensor], tuple[float, Tensor]]
_HISTORY = 20


def minimise(
    objective: Objective,
    point: Tensor,
    max_evaluations: int,
    tolerance: float,
    known: tuple[float, Tensor] | None = None,
) -> tuple[Tensor, float]:
    """The best point found, and how much lower its loss is.

    The coordinates should be roughly whitened, so that minus the gradient is a fair first step.
    It stops when the predicted decrease falls below `tolerance`. `known` is the objective at
    `point`, if that is already at hand.
    """
    loss, gradient = known or objective(point)
    first_loss = loss
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_HISTORY)
    scale = 1.0
    while max_evaluations > 0:
        direction = -_apply_inverse_hessian(gradient, history, scale)
        slope = float(direction @ gradient)
        if not slope < 0:
            break
        if -slope / 2 < tolerance:
            return point + direction, first_loss - loss
        length = 1.0
        while True:
            new_loss, new_gradient = objective(point + length * direction)
            new_slope = float(direction @ new_gradient)
            max_evaluations -= 1
            is_finite = math.isfinite(new_loss) and math.isfinite(new_slope)
            has_dropped = new_loss <= loss + 1e-4 * length * slope
            has_flattened = abs(new_slope) < -0.5 * slope and new_loss < loss + 1e-4 * abs(loss)
            if is_finite and (has_dropped or has_flattened):
                break
            if max_evaluations <= 0 or length < 1e-8:
                return point, first_loss - loss
            secant = slope / (slope - new_slope) if is_finite and new_slope > 0 else 0.1
            length *= min(max(secant, 0.1), 0.5)
        step, change = length * direction, new_gradient - gradient
        curvature = float(step @ change)
        if curvature > 0:
            history.append((step, change, curvature))
            scale = curvature / float(change @ change)
        else:
            history.clear()
            scale *= 4 * length
        point, loss, gradient = point + step, new_loss, new_gradient
    return point, first_loss - loss


def _apply_inverse_hessian(
    vector: Tensor, history: deque[tuple[Tensor, Tensor, float]], scale: float
) -> Tensor:
    vector, shares = vector.clone(), []
    for step, change, curvature in reversed(history):
        shares.append(float(step @ vector) / curvature)
        vector.sub_(change, alpha=shares[-1])
    vector *= scale
    for (step, change, curvature), share in zip(history, reversed(shares), strict=True):
        vector.add_(step, alpha=share - float(change @ vector) / curvature)
    return vector

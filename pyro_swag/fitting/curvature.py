"""Second-order tools: local widths from differences of gradients, L-BFGS, and finding a mode.

Lengths are in posterior standard deviations unless they say otherwise, so that none depends on
the units of the data.
"""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.randomness import noise_like
from ..models.calls import Call
from ..models.target import Target
from .importance import elbo_of
from .monitor import Monitor

#: Gives the losses and their gradients at each row of its argument.
Loss = Callable[[Tensor], tuple[Tensor, Tensor]]

#: Up to this many latents, every correlation is estimated. The algebra grows with the cube.
DENSE_LIMIT = 256
#: No width grows past this, in the latents' own units, so that its square fits in float32.
WIDEST = 1e12
#: Probes that reach where the model fails are made this many times shorter.
RETREAT = 4.0


def loss_of(target: Target, params: Tensor) -> Loss:
    """The target's loss as a function of the latents alone."""

    def loss(points: Tensor) -> tuple[Tensor, Tensor]:
        losses, gradients = target.value_and_grad(points, params)
        return losses, gradients[:, : target.size]

    return loss


def joint_loss(target: Target, batch: Call | None = None) -> Loss:
    """The target's loss as a function of rows that hold the latents and then the parameters."""

    def loss(rows: Tensor) -> tuple[Tensor, Tensor]:
        params = rows[:, target.size :] if target.params_size else target.params
        return target.value_and_grad(rows[:, : target.size], params, batch)

    return loss


def local_gaussian(
    loss: Loss, point: Tensor, generator: Generator, previous: LowRankGaussian | None = None
) -> LowRankGaussian:
    """A Gaussian at `point` in whose whitened coordinates the curvature is near the identity.

    Gradients are differenced over about one standard deviation. Such steps outlast float32
    rounding and smooth over kinks, as tiny ones and exact Hessians do not.
    """
    if len(point) > DENSE_LIMIT:
        scale = previous and previous.axes.scale
        return LowRankGaussian.diagonal(point, equilibrate(loss, point, generator, scale))
    root = previous.root if previous else equilibrate(loss, point, generator).diag()
    for _ in range(4):
        plus, minus = loss(point + torch.cat([root.T, -root.T]))[1].chunk(2)
        curvature = (plus - minus) @ root / 2
        failed = ~curvature.isfinite().all(1)
        if failed.any():
            root = root * torch.where(failed, 1 / RETREAT, 1.0)
            continue
        values, vectors = torch.linalg.eigh((curvature + curvature.T) / 2)
        change = _rescaling(values.abs())
        proposed = root @ (vectors * change) @ vectors.T
        if proposed.abs().max() > WIDEST:
            break
        root = proposed
        if _is_small(change):
            break
    return LowRankGaussian.from_root(point, root)


def equilibrate(
    loss: Loss, point: Tensor, generator: Generator, scale: Tensor | None = None
) -> Tensor:
    """Scales under which every row of the Hessian has about unit norm (Ruiz, 2001)."""
    scale = 0.01 * point.abs().clamp_min(1) if scale is None else scale
    for _ in range(12):
        # Eight random probes give a row's norm to about a quarter, which is enough for a scale.
        signs = noise_like(point, 8, len(point), generator=generator).sign()
        plus, minus = loss(point + torch.cat([signs, -signs]) * scale / 2)[1].chunk(2)
        norms = ((plus - minus) * scale).square().mean(0).sqrt()
        change = _rescaling(norms).nan_to_num(1 / RETREAT)
        scale = (scale * change).clamp_max(WIDEST)
        if _is_small(change):
            break
    return scale


def _rescaling(curvatures: Tensor) -> Tensor:
    """Bounded, since a finite difference says little about a much longer or shorter step."""
    return curvatures.rsqrt().clamp(1 / 30, 30)


def _is_small(change: Tensor) -> bool:
    """A preconditioner needs its widths only to within a factor of two."""
    return bool(change.log().abs().max() < math.log(2))


_HISTORY = 20


def minimise(
    loss: Loss,
    points: Tensor,
    max_evaluations: int,
    tolerance: float,
    known: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """L-BFGS from each row of `points`, side by side. Gives the best points, and their gains.

    `torch.optim.LBFGS` cannot back away from a NaN, and stalls once rounding hides the decrease in
    the loss. This accepts a step on the evidence of the slope as well (Hager and Zhang, 2005).

    The coordinates should be roughly whitened, so that minus the gradient is a fair first step.
    A row stops when its predicted decrease falls below `tolerance`. `known` is the loss at
    `points`, if that is already at hand.
    """
    losses, gradients = known or loss(points)
    first, is_active = losses, (losses + gradients.sum(1)).isfinite()
    gradients = gradients.where(is_active[:, None], 0.0)
    steps = changes = points.new_zeros(len(points), 0, points.shape[1])
    scale = length = torch.ones_like(losses)
    for _ in range(max_evaluations):
        direction = -_inverse_hessian_times(gradients, steps, changes, scale)
        slope = (direction * gradients).sum(1)
        has_arrived = is_active & (slope < 0) & (-slope / 2 < tolerance)
        points = points + direction.where(has_arrived[:, None], 0.0)
        is_active = is_active & (-slope / 2 >= tolerance) & (length > 1e-8)
        if not is_active.any():
            break
        step = (length[:, None] * direction).where(is_active[:, None], 0.0)
        new_losses, new_gradients = loss(points + step)
        new_slope = (direction * new_gradients).sum(1)
        has_dropped = new_losses <= losses + 1e-4 * length * slope
        has_flattened = (new_slope.abs() < -slope / 2) & (new_losses < losses + 1e-4 * losses.abs())
        moves = is_active & (new_losses + new_slope).isfinite() & (has_dropped | has_flattened)
        step = step.where(moves[:, None], 0.0)
        change = (new_gradients - gradients).where(moves[:, None], 0.0)
        curvature = (step * change).sum(1)
        # Where the loss is concave, the history is forgotten and the next step is bolder.
        is_concave = moves & (curvature <= 0)
        steps, changes = (
            torch.cat([old[:, 1 - _HISTORY :], new[:, None]], 1) * ~is_concave[:, None, None]
            for old, new in ((steps, step), (changes, change))
        )
        scale = (4 * length * scale).where(is_concave, scale)
        scale = (curvature / change.square().sum(1)).where(curvature > 0, scale)
        secant = (slope / (slope - new_slope)).where(new_slope > 0, 0.1).clamp(0.1, 0.5)
        length = (length * secant).where(~moves, 1.0)
        points, losses = points + step, new_losses.where(moves, losses)
        gradients = new_gradients.where(moves[:, None], gradients)
    return points, (first - losses).nan_to_num(0.0)


def _inverse_hessian_times(rows: Tensor, steps: Tensor, changes: Tensor, scale: Tensor) -> Tensor:
    """The compact form of Byrd, Nocedal and Schnabel (1994). Pairs of zeros have no effect."""
    scale, columns = scale[:, None, None], rows[..., None]
    if not steps.shape[1]:
        return (scale * columns)[..., 0]
    products = steps @ changes.mT
    curvatures = products.diagonal(dim1=1, dim2=2)
    upper = products.triu() + (curvatures == 0).to(rows).diag_embed()
    shares = torch.linalg.solve_triangular(upper, steps @ columns, upper=True)
    scaled = scale * (columns - changes.mT @ shares)
    rest = curvatures[..., None] * shares - changes @ scaled
    return (scaled + steps.mT @ torch.linalg.solve_triangular(upper.mT, rest, upper=False))[..., 0]


#: L-BFGS evaluations in all, and in the first round. A well-posed model needs under 100.
MODE_EVALUATIONS, FIRST_ROUND = 200, 15
#: The search has arrived when a whole round gains fewer nats than this.
MODE_GAIN = 0.02
#: At a kink, such as a lasso's, the whitened gradient stays of order one. Above this mean square,
#: a round that gains nothing has stalled instead.
MODE_GRADIENT = 4.0


def find_mode(
    target: Target, start: Tensor, generator: Generator, monitor: Monitor, least_elbo: float
) -> Tensor | None:
    """Rounds of L-BFGS on all the data, each in coordinates whitened where it begins.

    `start` and the mode hold the latents and then the parameters. There is none if the rounds run
    out, or lead away from the mass, to where a diagonal Gaussian has under `least_elbo`.
    """
    monitor.begin("finding the mode", MODE_EVALUATIONS)
    loss, size, evaluations = joint_loss(target), target.size, 0

    def whitened(positions: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal evaluations
        evaluations += 1
        monitor.advance()
        losses, gradients = loss(local.colour(positions))
        return losses, local.whiten_gradient(gradients)

    local = local_gaussian(loss, precise(start), generator)
    origin = torch.zeros_like(local.loc)[None]
    while (left := MODE_EVALUATIONS - evaluations) > 0:
        known = whitened(origin)
        length = min(max(FIRST_ROUND, evaluations), left)
        step, gain = minimise(whitened, origin, length, MODE_GAIN**2, known)
        point = local.colour(step[0])
        if gain < MODE_GAIN and known[1].square().mean() < MODE_GRADIENT:
            # Down a funnel, the density rises for ever, and only rounding stops the descent.
            resolution = 8 * torch.finfo(start.dtype).eps * point.abs()
            return point.to(start) if (local.curvature.rsqrt() > resolution).all() else None
        local = local_gaussian(loss, point, generator, local)
        there = LowRankGaussian.diagonal(point[:size], local.curvature[:size].rsqrt())
        if least_elbo > -math.inf and elbo_of(target, there, point[size:], 16) < least_elbo:
            break
    return None

"""Finding the mode, and the local scale of every direction, on unstandardised problems."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.linalg import precise
from ..models.potential import Potential
from .lbfgs import minimise
from .roots import DenseRoot, LowRankRoot, Root

#: Up to this many latents, every correlation is estimated.
DENSE_LIMIT = 256
Gradients = Callable[[Tensor], Tensor]
_PROBES = 8
_MAX_CHANGE = 30.0
_MAX_SCALE = 1e10
_ROUNDING_STEPS = 8


@dataclass(frozen=True)
class Mode:
    """Where the search ended, in float64, and a root of the inverse curvature there."""

    point: Tensor
    root: Root
    is_reached: bool


def local_root(gradients: Gradients, point: Tensor, previous: Root | None = None) -> Root:
    """A root R for which the curvature at `point` is near the identity in R's coordinates.

    Gradients are differenced over about one standard deviation. Such steps outlast float32
    rounding and smooth over kinks, as tiny ones and exact Hessians do not.
    """
    if not isinstance(previous, DenseRoot):
        scale = None if previous is None else previous.scale
        previous = LowRankRoot.diagonal(equilibrate(gradients, point, scale))
        if len(point) > DENSE_LIMIT:
            return previous
        previous = previous.dense()
    matrix = previous.matrix
    for _ in range(4):
        plus, minus = gradients(point + torch.cat([matrix.T, -matrix.T])).chunk(2)
        curvature = (plus - minus) @ matrix / 2
        failed = ~curvature.isfinite().all(1)
        if failed.any():
            matrix = matrix * torch.where(failed, 0.1, 1.0)
            continue
        values, vectors = torch.linalg.eigh((curvature + curvature.T) / 2)
        change = values.abs().rsqrt().clamp(1 / _MAX_CHANGE, _MAX_CHANGE)
        proposed = matrix @ (vectors * change) @ vectors.T
        if proposed.abs().max() > _MAX_SCALE:
            break
        matrix = proposed
        if change.log().abs().max() < 0.7:
            break
    return DenseRoot(matrix)


def equilibrate(gradients: Gradients, point: Tensor, scale: Tensor | None = None) -> Tensor:
    """Scales under which every row of the Hessian has about unit norm (Ruiz, 2001)."""
    scale = 0.01 * point.abs().clamp_min(1) if scale is None else scale
    for _ in range(12):
        steps = 0.5 * scale * torch.randn(_PROBES, len(point)).to(point).sign()
        plus, minus = gradients(point + torch.cat([steps, -steps])).chunk(2)
        norms = ((plus - minus) * scale).square().mean(0).sqrt()
        change = norms.rsqrt().clamp(1 / _MAX_CHANGE, _MAX_CHANGE).nan_to_num(0.1)
        scale = (scale * change).clamp_max(_MAX_SCALE)
        if change.log().abs().max() < 0.7:
            break
    return scale


def find_mode(potential: Potential, start: Tensor, max_evaluations: int) -> Mode:
    """Rounds of L-BFGS, each in coordinates whitened where it begins.

    `start` and the result hold the latents and then the model's parameters, if it has any.
    """

    def evaluate(points: Tensor) -> tuple[Tensor, Tensor]:
        if not potential.params_size:
            return potential.full(points)
        results = []
        for point in points:
            potential.set_params(point[potential.size :])
            results.append(potential.full(point[None, : potential.size]))
        losses, gradients = zip(*results, strict=True)
        return torch.cat(losses), torch.cat(gradients)

    def objective(whitened: Tensor) -> tuple[float, Tensor]:
        nonlocal max_evaluations
        max_evaluations -= 1
        loss, gradient = evaluate((point + root.apply(whitened))[None])
        return loss.item(), root.whiten_gradient(gradient[0])

    def log_mass() -> float:
        return root.log_volume() - evaluate(point[None])[0].item()

    point, origin = precise(start), precise(torch.zeros_like(start))
    root = local_root(lambda points: evaluate(points)[1], point)
    is_reached, round_length, first_log_mass = False, 15, log_mass()
    while max_evaluations > 0 and not is_reached:
        known = objective(origin)
        step, gain = minimise(objective, origin, min(round_length, max_evaluations), 1e-4, known)
        point = point + root.apply(step)
        # At a kink, such as a lasso's, the gradient stays of order one in these coordinates.
        is_reached = gain < 0.02 and known[1].square().mean().item() < 4
        if not is_reached:
            root = local_root(lambda points: evaluate(points)[1], point, root)
            round_length += 10
    # Down a funnel, the density rises but the mass nearby falls, until rounding stops the descent.
    resolution = _ROUNDING_STEPS * torch.finfo(start.dtype).eps * point.abs()
    if is_reached and (root.curvature().rsqrt() < resolution).any():
        is_reached = log_mass() > first_log_mass - 1
    potential.set_params(point[potential.size :])
    return Mode(point, root, is_reached)

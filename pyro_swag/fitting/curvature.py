"""The local width of every direction, from differences of gradients."""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian, noise_like

#: Up to this many latents, every correlation is estimated. The algebra grows with the cube.
DENSE_LIMIT = 256
#: Eight random probes give a row norm of the Hessian to about a quarter, enough for a scale.
CURVATURE_PROBES = 8
#: The first probes step this share of each value, which float32 still resolves.
FIRST_PROBE_SHARE = 0.01
#: Rounds of rescaling, for the scales and then for all directions. Each may change a width by this
#: factor, since a finite difference says little about a much longer or shorter step.
SCALE_ROUNDS, DIRECTION_ROUNDS, MOST_RESCALING = 12, 4, 30.0
#: A preconditioner needs its widths only to within this factor.
GOOD_ENOUGH_RESCALING = 2.0
#: No width grows past this, in the latents' own units, so that its square fits in float32.
WIDEST = 1e12
#: A cloud that reaches where the model fails is made this many times narrower.
RETREAT = 4.0

Gradients = Callable[[Tensor], Tensor]


def local_gaussian(
    gradients: Gradients,
    point: Tensor,
    generator: Generator,
    previous: LowRankGaussian | None = None,
) -> LowRankGaussian:
    """A Gaussian at `point` in whose whitened coordinates the curvature is near the identity.

    Gradients are differenced over about one standard deviation. Such steps outlast float32
    rounding and smooth over kinks, as tiny ones and exact Hessians do not.
    """
    if len(point) > DENSE_LIMIT:
        scale = previous and previous.axes.scale
        return LowRankGaussian.diagonal(point, equilibrate(gradients, point, generator, scale))
    root = previous.root if previous else equilibrate(gradients, point, generator).diag()
    for _ in range(DIRECTION_ROUNDS):
        plus, minus = gradients(point + torch.cat([root.T, -root.T])).chunk(2)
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
    gradients: Gradients, point: Tensor, generator: Generator, scale: Tensor | None = None
) -> Tensor:
    """Scales under which every row of the Hessian has about unit norm (Ruiz, 2001)."""
    scale = FIRST_PROBE_SHARE * point.abs().clamp_min(1) if scale is None else scale
    for _ in range(SCALE_ROUNDS):
        signs = noise_like(point, CURVATURE_PROBES, len(point), generator=generator).sign()
        plus, minus = gradients(point + torch.cat([signs, -signs]) * scale / 2).chunk(2)
        norms = ((plus - minus) * scale).square().mean(0).sqrt()
        change = _rescaling(norms).nan_to_num(1 / RETREAT)
        scale = (scale * change).clamp_max(WIDEST)
        if _is_small(change):
            break
    return scale


def _rescaling(curvatures: Tensor) -> Tensor:
    return curvatures.rsqrt().clamp(1 / MOST_RESCALING, MOST_RESCALING)


def _is_small(change: Tensor) -> bool:
    return bool(change.log().abs().max() < math.log(GOOD_ENOUGH_RESCALING))

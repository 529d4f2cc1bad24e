"""The Laplace approximation, on all the data."""

import time
from collections.abc import Callable
from typing import Any

import torch
from pyro.infer.autoguide import AutoMultivariateNormal
from torch import Tensor
from tqdm.auto import tqdm

from ..core.checks import check_choice, check_positive
from ..core.errors import DivergenceError, warn
from ..fitting.problem import Problem
from ..models.initialization import init_near_prior
from ..models.potential import Potential
from ..models.sites import Model, unblocked
from .svi import finished, new_guide, warm_start

_DAMPINGS = [10 ** (power / 2) for power in range(-12, 7)]


def fit_laplace(
    model: Model,
    *args: Any,
    damping: float | str = "auto",
    init_loc_fn: Callable = init_near_prior,
    progress: bool = True,
    **kwargs: Any,
) -> AutoMultivariateNormal:
    """What Pyro's `AutoLaplaceApproximation` gives, with the Hessian of all the data.

    The precision is H + damping · diag(|H|), at the mode in unconstrained space. The guide's
    `damping` and `reached_mode` attributes report what was used. At most 5,000 latents.

    Args:
        args: The model's arguments, or one loader of them. So are other keywords.
        damping: A number; ``"elbo"``, for the value with the best ELBO, which suits networks; or
            ``"auto"``, which is zero if H is positive definite, and else ``"elbo"`` with a warning.
    """
    began = time.perf_counter()
    if isinstance(damping, str):
        check_choice("damping", damping, ("auto", "elbo"))
    else:
        check_positive("damping", damping, allow_zero=True)
    potential = Problem.of(unblocked(model), init_loc_fn, args, kwargs).potential
    potential.check_hessian_size()
    with tqdm(disable=not progress) as bar:
        run = warm_start(potential, bar).progress
    point = run.point[: potential.size]
    curvature = _Curvature(potential.hessian(point))
    chosen = _choose_damping(potential, point, curvature, damping)
    if damping == "auto" and (chosen or not run.reached_mode):
        warn(
            f"The warm-up reached {'a' if run.reached_mode else 'no'} mode, and the Hessian there "
            f"was damped by {chosen:.3g} times its diagonal, so the Laplace approximation is "
            "rough. Pass damping='elbo' to accept that, or use AutoSWAG."
        )
    # R = L Q, so the triangular factor comes without squaring the condition number.
    triangle = torch.linalg.qr(curvature.root(chosen).T).R.T
    triangle = triangle * triangle.diagonal().sign()
    guide = new_guide(AutoMultivariateNormal, potential, point)
    scale = triangle.norm(dim=1)
    for name, value in {
        "loc": point,
        "scale": scale,
        "scale_tril": triangle / scale[:, None],
    }.items():
        delattr(guide, name)
        guide.register_buffer(name, value.to(point, copy=True))
    guide.damping, guide.reached_mode, guide.label = chosen, bool(run.reached_mode), "Laplace"
    return finished(guide, potential, began)


class _Curvature:
    """The eigensystem of the Hessian scaled to a unit diagonal."""

    def __init__(self, hessian: Tensor) -> None:
        if not hessian.isfinite().all():
            raise DivergenceError("The Hessian is not finite. Start elsewhere with init_loc_fn.")
        diagonal = hessian.diagonal().abs()
        self.scale = diagonal.where(diagonal > 0, 1.0).rsqrt()
        self.values, self.vectors = torch.linalg.eigh(hessian * self.scale * self.scale[:, None])

    def root(self, damping: float) -> Tensor:
        return self.scale[:, None] * self.vectors * (self.values + damping).rsqrt()


def _choose_damping(
    potential: Potential, point: Tensor, curvature: _Curvature, damping: float | str
) -> float:
    least = max(0.0, 1e-9 - curvature.values[0].item())
    if not isinstance(damping, str):
        if damping < least:
            raise DivergenceError(
                f"The Hessian is not positive definite with damping {damping:g}; it needs more "
                f"than {least:.3g}. Pass damping='auto'."
            )
        return float(damping)
    if damping == "auto" and not least:
        return 0.0
    noise = torch.randn(32, len(point)).to(curvature.scale)
    noise = torch.cat([noise, -noise])

    def elbo(value: float) -> float:
        losses = potential.full(point.to(noise) + noise @ curvature.root(value).T)[0]
        entropy = -0.5 * (curvature.values + value).log().sum()
        return (entropy - losses.mean()).nan_to_num(-torch.inf).item()

    return max([least + extra for extra in _DAMPINGS] + [0.0] * (not least), key=elbo)

"""The Laplace approximation, on all the data."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro.infer.autoguide import AutoMultivariateNormal
from torch import Generator, Tensor
from tqdm.auto import tqdm

from ..core.errors import DivergenceError, check_choice, check_positive, warn
from ..core.gaussian import noise_like, spawn_generator
from ..core.linalg import precise
from ..core.threads import one_at_a_time
from ..fitting.monitor import Monitor
from ..models.contexts import full_precision
from ..models.initialization import init_near_prior
from ..models.sites import Model, unblocked
from ..models.target import Target
from .autoguides import finished, new_guide, set_covariance
from .families import Covariance
from .network_guides import fit_network_guide
from .svi import search_for_mode, takes_network_recipe
from .variational import approach

#: The multiples of the Hessian's diagonal that are tried, beyond the least that is needed.
DAMPINGS = tuple(10 ** (power / 2) for power in range(-12, 7))
#: The least eigenvalue of a Hessian with a unit diagonal that counts as positive.
LEAST_CURVATURE = 1e-9
#: Antithetic pairs, shared by all dampings, for the ELBO that chooses among them.
DAMPING_PAIRS = 32


@one_at_a_time()
def fit_laplace(
    model: Model,
    *args: Any,
    damping: float | str = "auto",
    init_loc_fn: Callable = init_near_prior,
    recipe: str = "auto",
    recipe_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """The guide of Pyro's `AutoLaplaceApproximation`, with the Hessian of all the data.

    It is an `AutoMultivariateNormal` of at most 5,000 latents, whose precision is
    H + damping · diag(|H|) at the mode in unconstrained space. A model with no mode, such as a
    centred hierarchy, is expanded about the mean of a mean-field fit instead, with a warning. The
    guide's `damping` and `reached_mode` attributes report what was used.

    Args:
        args: The model's arguments, or one loader of them. So are other keywords.
        damping: A number; ``"elbo"``, for the value with the best ELBO; or ``"auto"``, which is
            zero if H is positive definite, and else ``"elbo"`` with a warning.
        recipe: As for `fit_guide`. Unless `damping` is given, a network of any size gets an
            approximate curvature, and a width that held-out rows choose.
        recipe_options: As for `fit_guide`.
    """
    began = time.perf_counter()
    if isinstance(damping, str):
        check_choice("damping", damping, ("auto", "elbo"))
    else:
        check_positive("damping", damping, allow_zero=True)
    target = Target.of(unblocked(model), init_loc_fn, args, kwargs)
    if takes_network_recipe(target, recipe) and (damping == "auto" or recipe == "network"):
        options = {**(recipe_options or {}), "keeps_start": init_loc_fn is not init_near_prior}
        return fit_network_guide("laplace", target, progress=progress, **options)
    target.check_hessian_size()
    with tqdm(disable=not progress) as bar, full_precision():
        monitor, generator = Monitor(bar), spawn_generator()
        state = search_for_mode(target, generator, monitor)
        if state.reached_mode:
            target = target.starting_at(state.point, state.params)
        else:
            centre = approach(target, generator, monitor)
            target = target.starting_at(centre.loc, centre.params)
        curvature = _Curvature(target.hessian(target.start, target.params))
        chosen = _choose_damping(target, curvature, damping, generator)
        if damping == "auto" and (chosen or not state.reached_mode):
            causes = {
                "it is centred on a mean-field fit, for want of a mode": not state.reached_mode,
                f"its Hessian is damped by {chosen:.3g} times its diagonal": chosen > 0,
            }
            cause = ", and ".join(text for text, holds in causes.items() if holds)
            warn(
                f"The Laplace approximation is rough, because {cause}. Pass damping='elbo' to "
                "accept that, or use AutoSWAG."
            )
        guide = new_guide(AutoMultivariateNormal, target, target.start)
        set_covariance(guide, target, Covariance(curvature.scale[:0], curvature.root(chosen).T))
        guide.damping, guide.label = chosen, "Laplace"
        guide.converged = guide.reached_mode = bool(state.reached_mode)
        for name in ("loc", "scale", "scale_tril"):  # As in Pyro, these are not to be trained.
            value = getattr(guide, name).detach().clone()
            delattr(guide, name)
            guide.register_buffer(name, value)
        return finished(guide, target, target.params, began)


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
    target: Target, curvature: _Curvature, damping: float | str, generator: Generator
) -> float:
    least = max(0.0, LEAST_CURVATURE - curvature.values[0].item())
    if not isinstance(damping, str):
        if damping < least:
            raise DivergenceError(
                f"The Hessian is not positive definite with damping {damping:g}; it needs more "
                f"than {least:.3g}. Pass damping='auto'."
            )
        return float(damping)
    if damping == "auto" and not least:
        return 0.0
    noise = noise_like(curvature.scale, DAMPING_PAIRS, target.size, generator=generator)
    noise = torch.cat([noise, -noise])

    def elbo(value: float) -> float:
        losses = target.value(
            precise(target.start) + noise @ curvature.root(value).T, target.params
        )
        entropy = -0.5 * (curvature.values + value).log().sum()
        return (entropy - losses.mean()).nan_to_num(-torch.inf).item()

    return max([least + extra for extra in DAMPINGS] + [0.0] * (not least), key=elbo)

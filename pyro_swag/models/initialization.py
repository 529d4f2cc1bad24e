"""Where a fit starts unless the user says otherwise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to

#: Draws from each prior, as in Pyro's `init_to_median`.
PRIOR_DRAWS = 15
#: Beyond this unconstrained value, float32 has rounded a draw to the edge of its support.
EDGE_OF_SUPPORT = 20.0
#: Under stock SVI, a latent starts at zero if that is within this many of its prior's sds. The
#: figure is generous, because a few draws give the sd only roughly.
PLAUSIBLE_ZERO = 10.0


#: The key, in a site's ``infer`` dict, of a value to start from.
INITIAL_VALUE = "initial_value"


def init_near_prior(site: dict[str, Any]) -> Tensor:
    """Like Pyro's `init_to_median`, but safe under vague and improper priors.

    A vague prior's sample median can be far enough out to overflow the likelihood, so it is
    pulled toward zero, in unconstrained space, as far as the prior's quartiles allow.
    """
    if INITIAL_VALUE in site["infer"]:
        return site["infer"][INITIAL_VALUE].clone()
    return biject_to(site["fn"].support)(_centre_and_spread(site["fn"], PRIOR_DRAWS)[0])


def init_near_zero(site: dict[str, Any]) -> Tensor:
    """Where `AutoNormal` starts, at an unconstrained zero, unless the prior lies far from there."""
    if INITIAL_VALUE in site["infer"]:
        return site["infer"][INITIAL_VALUE].clone()
    centre, spread = _centre_and_spread(site["fn"], PRIOR_DRAWS)
    is_plausible = centre.abs() < PLAUSIBLE_ZERO * spread
    return biject_to(site["fn"].support)(centre.masked_fill(is_plausible, 0.0))


def is_users_choice(init: Callable) -> bool:
    return getattr(init, "func", init) not in (init_near_prior, init_dispersed)


def init_dispersed(
    offsets: dict[tuple[int, str], Tensor], run: int, site: dict[str, Any]
) -> Tensor:
    """A start for run number `run` of several. Runs that share `offsets` mirror in pairs."""
    centre, spread = _centre_and_spread(site["fn"], 16 * PRIOR_DRAWS)
    key = (run // 2, site["name"])
    if key not in offsets or offsets[key].shape != centre.shape:
        offsets[key] = torch.randn_like(centre)
    offset = offsets[key].sign() * (0.3 + 0.5 * offsets[key].abs()) * spread.clamp_max(2)
    return biject_to(site["fn"].support)(centre + (-offset if run % 2 else offset))


def _centre_and_spread(prior: Any, count: int) -> tuple[Tensor, Tensor]:
    transform = biject_to(prior.support)
    try:
        samples = prior.sample((count,))
    except NotImplementedError:
        centre = torch.rand(transform.inverse_shape(prior.shape())) - 0.5
        return centre, torch.ones_like(centre)
    draws = transform.inv(samples)
    ordered = draws.sort(0).values
    low, median, high = ordered[count // 4], ordered[count // 2], ordered[3 * count // 4]
    spread = (high - low) / 1.35
    centre = (median / spread.div(1.5).clamp_min(1)).clamp(low, high)
    # Draws from a prior such as Gamma(0.001, 0.001) underflow to the edge of the support.
    is_constrained = draws.shape != samples.shape or not torch.equal(draws, samples)
    usable = centre.abs() < (EDGE_OF_SUPPORT if is_constrained else torch.inf)
    return centre.where(usable, 0.0), spread.where(usable & spread.isfinite(), 1.0)

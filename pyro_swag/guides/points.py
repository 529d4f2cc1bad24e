"""Keeping the Jacobians of constrained sites under `TraceMeanField_ELBO`.

An autoguide gives each site a point mass whose density is its transform's Jacobian. Pyro's KL
divergence from a point mass leaves that density out, which moves the posterior.
"""

from typing import Any

from pyro.distributions import Delta, Distribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import register_kl


class _Point(Delta):
    pass


@register_kl(_Point, Distribution)
def _kl_from_point(point: _Point, prior: Distribution) -> Tensor:
    return point.log_density - prior.log_prob(point.v)


class KeepJacobians(Messenger):
    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if type(point := msg["fn"]) is Delta:
            msg["fn"] = _Point(point.v, point.log_density, point.event_dim)

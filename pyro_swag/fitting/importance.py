"""How well a Gaussian stands in for the posterior: its ELBO and Pareto k̂."""

import math

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from ..core.gaussian import LowRankGaussian
from ..models.potential import Potential

_BLOCK = 64


def log_weights(potential: Potential, gaussian: LowRankGaussian, count: int) -> Tensor:
    """log p(z, data) − log q(z) at `count` draws from q. Their mean estimates the ELBO."""
    block = max(_BLOCK, (1 << 18) // potential.size)
    parts = []
    for start in range(0, count, block):
        draws = gaussian.draw(min(block, count - start))
        losses = potential.full(draws)[0]
        parts.append(-losses - gaussian.log_prob(draws).to(losses))
    return torch.cat(parts).nan_to_num(-math.inf, -math.inf, -math.inf).cpu()


def effective_share(weights: Tensor) -> float:
    """Kish's effective sample size, over the number of draws."""
    return 1 / (len(weights) * weights.softmax(0).square().sum().nan_to_num(math.inf).item())


def pareto_k(weights: Tensor) -> float:
    """The shape of the importance ratios' tail (Yao, Vehtari, Simpson and Gelman, 2018)."""
    length = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    tail = (weights.sort().values[-length - 1 :] - weights.max()).exp()
    if not tail.isfinite().all() or tail[0] == 0:
        return math.inf
    if tail[0] > 0.95:
        return 0.0  # The ratios are all but equal, and their tail is rounding error.
    excess = tail[1:] - tail[0]
    return float(fit_generalized_pareto(excess[excess > 0])[0])

"""How well a Gaussian stands in for the posterior: its ELBO and Pareto k̂."""

import math

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian, noise_like
from ..core.linalg import precise
from ..models.target import Target

#: k̂ needs about a thousand draws. Where draws times rows and latents would exceed this work, it
#: gets fewer, but not under the second figure.
IMPORTANCE_DRAWS, FEWEST_IMPORTANCE_DRAWS, IMPORTANCE_WORK = 1000, 200, 20_000_000
#: If the whole tail lies above this share of the largest ratio, it is rounding error.
FLAT_TAIL = 0.95

_BLOCK_ELEMENTS = 1 << 20


def affordable_draws(target: Target) -> int:
    """How many draws to spend on the ELBO and k̂, which is fewer where each is costly."""
    affordable = IMPORTANCE_WORK // (target.data.num_rows + target.size)
    return min(max(affordable, FEWEST_IMPORTANCE_DRAWS), IMPORTANCE_DRAWS)


def log_weights(
    target: Target, gaussian: LowRankGaussian, params: Tensor, count: int, generator: Generator
) -> Tensor:
    """log p(z, data) − log q(z) at `count` draws from q. Their mean estimates the ELBO."""
    block, parts = max(1, _BLOCK_ELEMENTS // target.size), []
    for start in range(0, count, block):
        noise = noise_like(
            gaussian.axes.scale, min(block, count - start), target.size, generator=generator
        )
        # The model sees the draws rounded to its own precision, so the Gaussian must too.
        draws = gaussian.colour(noise).to(target.start)
        losses = target.value(draws, params)
        parts.append(-losses - precise(gaussian.log_prob(draws)))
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
    if tail[0] > FLAT_TAIL:
        return 0.0  # The ratios are all but equal, and their tail is rounding error.
    excess = tail[1:] - tail[0]
    with excess.device:  # Pyro makes its grid on the default device.
        return float(fit_generalized_pareto(excess[excess > 0])[0])

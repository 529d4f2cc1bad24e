"""Importance ratios of the posterior to a guide, and what they tell: the ELBO, k̂ and the mass."""

import math
from typing import Any

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..models.target import Target

_BLOCK_ELEMENTS = 1 << 20


def affordable_draws(target: Target) -> int:
    """k̂ needs about a thousand draws, and gets fewer where each is costly."""
    most = 200 if target.data.is_random else 1000
    return min(max(20_000_000 // (target.data.num_rows + target.size), 200), most)


def log_weights(
    target: Target, posterior: Any, params: Tensor, generator: Generator, count: int | None = None
) -> Tensor:
    """The log ratios at draws from a Gaussian or a mixture. Their mean is the ELBO."""
    count, block, parts = count or affordable_draws(target), _BLOCK_ELEMENTS // target.size + 1, []
    for start in range(0, count, block):
        draws = posterior.draw(min(block, count - start), generator)
        parts.append(log_ratios_at(target, posterior, params, draws))
    return torch.cat(parts)


def log_ratios_at(target: Target, posterior: Any, params: Tensor, draws: Tensor) -> Tensor:
    """log p(z, data) − log q(z) at rows z, on the CPU. Where the model fails, minus infinity."""
    draws = draws.to(target.start)  # The density must see them as the model does, rounded.
    ratios = -target.value(draws, params) - precise(posterior.log_prob(draws))
    return ratios.nan_to_num(-math.inf, -math.inf, -math.inf).cpu()


def elbo_of(target: Target, gaussian: LowRankGaussian, params: Tensor, count: int = 128) -> float:
    """An estimate for comparing Gaussians, which all get the same noise."""
    noise = torch.Generator("cpu").manual_seed(0)
    return log_weights(target, gaussian, params, noise, count).mean().item()


def log_mean(weights: Tensor) -> float:
    """The logarithm of the mean ratio, which estimates that of the posterior's mass."""
    return float(weights.logsumexp(0)) - math.log(len(weights))


def bridged_log_mass(target: Target, gaussian: Any, draws: Tensor, generator: Generator) -> float:
    """The log mass of the mode that chains gave `draws` of, by Meng and Wong's (1996) bridge.

    Unlike `log_mean`, it stays accurate where the mode's tails are heavier than the Gaussian's.
    """
    at_draws = log_ratios_at(target, gaussian, target.params, draws[:: len(draws) // 2000 + 1])
    at_gaussian = log_weights(target, gaussian, target.params, generator, len(at_draws))
    mass, log_share = float(at_draws.median()), torch.nn.functional.logsigmoid
    for _ in range(20):
        mass += log_mean(log_share(at_gaussian - mass)) - log_mean(log_share(mass - at_draws))
    return mass


def pareto_k(weights: Tensor) -> float:
    """The shape of the importance ratios' tail (Yao, Vehtari, Simpson and Gelman, 2018)."""
    length = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    tail = (weights.sort().values[-length - 1 :] - weights.max()).exp()
    if not tail.isfinite().all() or tail[0] == 0:
        return math.inf
    if tail[0] > 0.95:
        return 0.0  # The ratios are all but equal, and their tail is rounding error.
    excess = tail[1:] - tail[0]
    with excess.device:  # Pyro makes its grid on the default device.
        return float(fit_generalized_pareto(excess[excess > 0])[0])

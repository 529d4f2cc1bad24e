"""SVI's and Laplace's Gaussians over the weights of a Pyro network that has been trained."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import DivergenceError
from ..core.gaussian import LowRankGaussian, noise_like
from ..fitting.monitor import Monitor
from ..fitting.network.descent import ScaledAdam
from ..fitting.network.plan import Plan
from ..fitting.network.windows import RATES
from ..models.target import Target

#: Its first standard deviation, as a share of a weight's typical size.
SVI_FIRST_SCALE = 0.1
#: Adam's rate for the logarithms of its standard deviations.
SVI_SCALE_RATE = 0.01
#: Minibatches whose gradients estimate Laplace's curvature, to about 10% for each weight.
FISHER_BATCHES = 200


@dataclass(frozen=True)
class Family:
    """Gaussians about one mean, among which held-out rows choose, and the model's parameters."""

    at: Callable[..., LowRankGaussian]
    first_scales: tuple[float, ...]
    params: Tensor


@torch.no_grad()
def laplace(
    target: Target, plan: Plan, centre: Tensor, generator: torch.Generator, monitor: Monitor
) -> Family:
    """A diagonal precision, with one scale for the data's part and one for the prior's.

    The data's part is the empirical Fisher information, which is the variance of the minibatch
    gradients over the number of batches. The prior's starts at 1 / (typical size)².
    """
    point, params = centre[: target.size], centre[target.size :]
    mean, squares = torch.zeros_like(point), torch.zeros_like(point)
    stream = target.data.stream(generator)
    monitor.begin("curvature", FISHER_BATCHES)
    for count in range(1, FISHER_BATCHES + 1):
        gap = target.gradient(point, params, next(stream))[: target.size] - mean
        mean.add_(gap, alpha=1 / count)
        squares.addcmul_(gap, gap, value=1 - 1 / count)
        monitor.advance()
    fisher = squares / ((FISHER_BATCHES - 1) * target.data.num_batches)
    prior, no_rows = plan.units[: target.size] ** -2, point.new_zeros(0, len(point))

    def at(data_scale: float, prior_scale: float) -> LowRankGaussian:
        return LowRankGaussian(point, no_rows, 1 / (fisher / data_scale + prior / prior_scale))

    return Family(at, (1.0, 1.0), params)


class Variational:
    """SVI for the draws z = mean + sd ∘ (ε + Wᵀη), where W has `rank` rows, on a target's gradient.

    Pyro's own SVI would take the same steps several times more slowly.
    """

    def __init__(
        self, target: Target, plan: Plan, centre: Tensor, rank: int, generator: torch.Generator
    ) -> None:
        self.target, self.generator, self.steps = target, generator, 0
        size, self._stream = target.size, target.data.stream(generator)
        log_sd = (SVI_FIRST_SCALE * plan.units[:size]).log()
        rows = noise_like(centre, rank * size, generator=generator) / size
        self._flat = torch.cat([centre, log_sd, rows])
        self._centre, self._log_sd, rows = self._flat.split([len(centre), size, rank * size])
        self._rows = rows.view(rank, size)
        rates = [
            RATES[-1] * plan.units,
            torch.full_like(log_sd, SVI_SCALE_RATE),
            torch.full_like(rows, SVI_SCALE_RATE / math.sqrt(size)),
        ]
        self._rates = torch.cat(rates)
        self._adam: ScaledAdam | None = None

    @torch.no_grad()
    def run(self, stop: int, lr: float | None, monitor: Monitor) -> Family:
        """Go on to step `stop`. `lr` replaces every rate."""
        rates = self._rates if lr is None else torch.full_like(self._rates, lr)
        self._adam = self._adam or ScaledAdam(rates)
        for self.steps in range(self.steps + 1, stop + 1):  # noqa: B020
            self._adam.step(self._flat, self._gradient(), 1.0)
            monitor.advance()
        if not self._flat.isfinite().all():
            raise DivergenceError(f"SVI diverged within {stop} steps. Lower the rate, lr.")
        size, centre, sd = self.target.size, self._centre.clone(), self._log_sd.exp()
        rows = self._rows * sd

        def at(scale: float) -> LowRankGaussian:
            return LowRankGaussian(centre[:size], rows, scale * sd.square(), math.sqrt(scale))

        return Family(at, (1.0,), centre[size:])

    def _gradient(self) -> Tensor:
        """Of the negative ELBO, whose entropy is Σ log sd + ½ log det(I + WWᵀ)."""
        size, rows, sd = self.target.size, self._rows, self._log_sd.exp()
        mixing = noise_like(sd, len(rows), generator=self.generator)
        offset = sd * (noise_like(sd, size, generator=self.generator) + mixing @ rows)
        point, params = self._centre[:size] + offset, self._centre[size:]
        gradient = self.target.gradient(point, params, next(self._stream))
        parts = [gradient, gradient[:size] * offset - 1]
        if len(rows):
            capacitance = rows @ rows.T + torch.eye(len(rows)).to(rows)
            entropy = torch.linalg.inv(capacitance) @ rows
            parts.append((mixing[:, None] * (gradient[:size] * sd) - entropy).reshape(-1))
        return torch.cat(parts)

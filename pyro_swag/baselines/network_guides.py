"""SVI, Laplace and point guides for a Pyro network, with the start and the care that SWAG gets."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pyro.infer import autoguide
from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import DivergenceError, check_count, check_positive
from ..core.estimators import PUBLISHED_SCALES, scaled_gaussian
from ..core.gaussian import LowRankGaussian, noise_like, spawn_generator
from ..fitting.monitor import Monitor
from ..fitting.network.collect import collect
from ..fitting.network.descent import ScaledAdam
from ..fitting.network.held_out import HeldOut
from ..fitting.network.initialise import initialise
from ..fitting.network.noise import with_noise
from ..fitting.network.plan import Plan
from ..fitting.network.settle import with_outside_widths, with_prior_scales
from ..fitting.network.train import train
from ..fitting.network.tune import choose_width
from ..fitting.network.windows import RATES
from ..fitting.options import FitOptions
from ..fitting.state import FitState
from ..models.contexts import full_precision
from ..models.target import Target
from .autoguides import keep_params, new_guide, set_covariance

#: Steps of SVI after training. Standard deviations can then move by a factor of e⁵ or so.
SVI_STEPS = 1000
#: SVI is scored after these shares of its steps, since a wide prior can lead it away from the data.
SVI_STOPS = (1 / 16, 1 / 4, 1.0)
#: At each stop it is scored at its own width, and with its variances times this.
SVI_NARROWING = 1 / 16


def fit_network_guide(
    kind: str,
    target: Target,
    *,
    rank: int = 20,
    steps: int | None = None,
    lr: float | None = None,
    **recipe_options: Any,
) -> Any:
    """Train as the network recipe does, and fit one of Pyro's autoguides at the mean weights.

    The fit is made without the held-out rows, which choose its width, and then again with them.

    Args:
        kind: ``"normal"``, ``"low_rank"``, ``"laplace"`` or ``"map"``.
        steps: Steps of SVI. By default, held-out rows choose when it stops.
        lr: SVI's rate. By default each weight's follows its fan-in.
        recipe_options: Fields of `FitOptions`, for the training.
    """
    began, generator, options = time.perf_counter(), spawn_generator(), FitOptions(**recipe_options)
    method = _Method(
        kind,
        min(rank, target.size) * (kind == "low_rank"),
        None if steps is None else check_count("steps", steps),
        None if lr is None else check_positive("lr", lr),
        generator,
    )
    with tqdm(disable=not options.progress) as bar, torch.no_grad(), full_precision():
        monitor, state = Monitor(bar), FitState(target.start, target.params)
        for stage in (initialise, train):
            state = stage(target, state, generator, options, monitor)[0]
        plan: Plan = state.plan
        family = method.fit(plan.trial, state, plan.held_out, monitor)
        tuning: dict[str, Any] = {"scales": (), "noise": {}}
        if kind != "map" or plan.held_out is not None:
            tuning = choose_width(
                plan.held_out, family.at, family.first_scales, family.params, monitor
            )
        if plan.repeats:
            state = collect(target, state, generator, options, monitor)[0]
            family = method.fit(plan.whole, state, None, monitor)
        gaussian = family.at(*tuning["scales"])
        centre = torch.cat([gaussian.loc, family.params])
        gaussian = with_outside_widths(plan, centre, gaussian, generator)
        centre = with_noise(plan, centre, gaussian, tuning["noise"], generator)
        guide = _autoguide(kind, plan.whole, state, centre, gaussian)
    guide.fit_seconds = time.perf_counter() - began
    return guide


class _Method:
    """Fits one kind of Gaussian at the mean of a state's snapshots."""

    def __init__(
        self, kind: str, rank: int, steps: int | None, lr: float | None, generator: torch.Generator
    ) -> None:
        self.kind, self.rank, self.steps, self.lr, self.generator = kind, rank, steps, lr, generator

    def fit(
        self, target: Target, state: FitState, held_out: HeldOut | None, monitor: Monitor
    ) -> "Family":
        assert state.moments is not None
        iterates = scaled_gaussian(state.moments, *PUBLISHED_SCALES["swag"])
        centre = torch.cat([iterates.loc, state.memo["mean_params"]])
        centre = with_prior_scales(state.plan, centre, iterates, self.generator)
        point, params = centre[: target.size], centre[target.size :]
        if self.kind == "map":
            mass = LowRankGaussian(point, iterates.rows[:0], torch.zeros_like(point))
            return Family(lambda *_: mass, (0.0,), params)
        if self.kind == "laplace":
            return laplace(target, state.plan, centre, self.generator, monitor)
        svi = Variational(target, state.plan, centre, self.rank, self.generator)
        monitor.begin("SVI", self.steps or SVI_STEPS)
        if self.steps is not None or held_out is None:
            return svi.run(self.steps or SVI_STEPS, self.lr, monitor)
        stops = [round(share * SVI_STEPS) for share in SVI_STOPS]
        families = {stop: svi.run(stop, self.lr, monitor) for stop in stops}
        self.steps = max(stops, key=lambda stop: _score(held_out, families[stop]))
        return families[self.steps]


def _score(held_out: HeldOut, family: "Family") -> float:
    draws = (held_out.draws(family.at(scale)) for scale in (1.0, SVI_NARROWING))
    return max(held_out.with_best_noise(each, family.params).mean().item() for each in draws)


def _autoguide(
    kind: str, target: Target, state: FitState, centre: Tensor, gaussian: LowRankGaussian
) -> Any:
    """Pyro's own guide of this kind, for the model as it should predict."""
    point, params, rank = centre[: target.size], centre[target.size :], len(gaussian.rows)
    serving = state.serving and state.serving.at_mean(target, point, params)
    make: Any = {
        "normal": autoguide.AutoNormal,
        "low_rank": partial(autoguide.AutoLowRankMultivariateNormal, rank=rank),
        "laplace": autoguide.AutoDiagonalNormal,
        "map": autoguide.AutoDelta,
    }[kind]
    guide = new_guide(make, target.wrapped(serving.wrap) if serving else target, point)
    if kind != "map":
        rows = gaussian.rows * gaussian.row_scale
        set_covariance(guide, target, gaussian.cov_diag.sqrt(), rows)
    if kind == "laplace":
        guide.label, guide.damping, guide.reached_mode = "Laplace (diagonal)", 0.0, False
    guide.converged, guide.serving = True, serving
    keep_params(guide, target, params)
    if serving:
        call = next(target.data.stream())
        serving.install(target.model, call.args, call.kwargs)
    return guide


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

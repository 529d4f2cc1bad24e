"""The stage that replaces a Gaussian by draws from Markov chains that start at it."""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.errors import SWAGError
from ..core.gaussian import LowRankGaussian, noise_like
from ..core.linalg import converted
from ..core.threads import uninterrupted
from ..models.noncentring import NonCentred
from ..models.target import Target
from .check import CHAINS, QUARTER_TURN
from .convergence import DIVERGENT_SHARE, CorrectionReport, Mixing, mixing_of, spread_ess
from .geometry import best_centring, fitted_axes, widest_spread
from .hmc import Chains, Plan, Stats, WhitenedLoss, adapted, first_step, transition
from .monitor import Monitor

#: A divergence counts as this many rejections, which holds divergences near 1% or below.
DIVERGENCE_WEIGHT = 20.0
#: The effective sample size that Vehtari et al. (2021) ask for before R-hat can be trusted.
EFFECTIVE_SIZE = 400
#: A heavy tail makes an sd noisier than the effective size says, and chains that have converged go
#: on to make up for it. They make at most this many times the draws, as there may be no finite sd.
HEAVY_TAIL_DRAWS = 3
#: The default budget, in gradients for each chain. It is about a minute on a small model.
GRADIENTS = 30_000
#: The most leapfrog steps in one trajectory.
LEAPFROGS = 128
#: The transitions in each window of warm-up. The geometry is fitted again after each.
WINDOWS = (15, 20, 30)
#: Warm-up goes on, in doubling windows, while the last window's R-hat is above this.
WARM_R_HAT = 1.3
#: It opens no such window once it has used this share of the budget.
WARM_UP_SHARE = 0.25
#: Transitions that tune the step size to the final geometry.
SETTLING = 20
#: Draws from each chain before the first test of convergence, and their growth between tests.
FIRST_DRAWS, GROWTH = 100, 1.25
#: Sampling stops at this many draws from each chain, which bounds the memory.
MOST_DRAWS = 2000
#: The geometry is fitted to at most this many of a window's draws.
GEOMETRY_DRAWS = 1024


class Budget(NamedTuple):
    """`CorrectedGuide` documents the fields."""

    num_chains: int = CHAINS
    ess: int = EFFECTIVE_SIZE
    max_gradients: int = GRADIENTS


class Draws(NamedTuple):
    """The model's own unconstrained latents as (chains, draws, size), and each draw's `Stats`."""

    points: Tensor
    stats: Stats


def correct(
    target: Target,
    gaussian: LowRankGaussian,
    generator: torch.Generator,
    budget: Budget,
    monitor: Monitor,
) -> tuple[Draws, CorrectionReport]:
    """Warm up, then draw until the chains have converged, the budget is spent or Ctrl-C comes.

    The model's parameters stay at `target.params`. If warm-up is cut short, the draws are those
    of its last window.
    """
    sampler, is_interrupted = _Sampler(target, gaussian, generator, budget, monitor), False
    try:
        sampler.warm_up()
        mixing = sampler.draw()
    except KeyboardInterrupt:
        if not sampler.gradients:
            raise
        mixing, is_interrupted = mixing_of(sampler.draws().points), True
    draws, layout = sampler.draws(), target.latents.layout
    centring = layout.unflatten(sampler.form.centring)
    report = CorrectionReport(
        converged=False,
        ess=mixing.ess,
        r_hat=mixing.r_hat,
        slowest=layout.label(mixing.slowest),
        divergences=int(draws.stats.diverging.sum()),
        num_chains=budget.num_chains,
        num_draws=draws.points.shape[1],
        gradients=sampler.gradients,
        non_centred=[name for name in sampler.form.sites if (centring[name] < 1).any()],
        warmed_up=sampler.has_warm_draws,
        interrupted=is_interrupted,
        fallback=sampler.form.target.fallback,
    )
    report.converged = (
        report.warmed_up
        and not is_interrupted
        and mixing.reaches(budget.ess)
        and report.divergent_share <= DIVERGENT_SHARE
    )
    return draws, report


class _Sampler:
    """The chains, their tuning, and the draws of the present window."""

    def __init__(
        self,
        target: Target,
        gaussian: LowRankGaussian,
        generator: torch.Generator,
        budget: Budget,
        monitor: Monitor,
    ) -> None:
        self.generator, self.budget, self.monitor = generator, budget, monitor
        self.form = NonCentred(target, next(target.data.stream(generator)))
        self.loss = WhitenedLoss(self.form.target, target.params, gaussian.loc, gaussian.axes)
        starts = noise_like(self.loss.loc, budget.num_chains, target.size, generator=generator)
        self.chains = Chains.at(starts, self.loss)
        if not self.chains.losses.isfinite().all():
            raise SWAGError(
                "The model's log density is NaN or infinite at every draw from the guide, so no "
                "chain can start. Pass the arguments that the guide was fitted to."
            )
        self.step, self.duration = first_step(target.size), QUARTER_TURN
        self.gradients, self.has_warm_draws = 0, False
        # Draws wait in the chains' coordinates, and are mapped to the model's many at a time.
        self._waiting: list[tuple[Tensor, Stats]] = []
        self._mapped: list[Draws] = []

    @property
    def has_budget(self) -> bool:
        return self.gradients < self.budget.max_gradients

    def warm_up(self) -> None:
        windows = list(WINDOWS)
        for number, length in enumerate(windows, 1):
            self._tune(length, f"Warming up, window {number}")
            if not self.has_budget:
                return
            can_go_on = self.gradients < WARM_UP_SHARE * self.budget.max_gradients
            if number == len(windows) and can_go_on and 2 * length <= MOST_DRAWS:
                is_cold = mixing_of(self.draws().points).r_hat > WARM_R_HAT
                windows += [2 * length] * is_cold
            self._fit_geometry()
        self._tune(SETTLING, "Warming up, step size")

    def draw(self) -> Mixing:
        count, goal, most, label = 0, FIRST_DRAWS, MOST_DRAWS, "Drawing"
        while True:
            self.monitor.begin(label, goal)
            self.monitor.advance(count)
            while count < goal and self.has_budget:
                self._move(opens_window=not count, is_warm=True)
                count += 1
            mixing = mixing_of(points := self.draws().points)
            if not self.has_budget or goal == MOST_DRAWS:
                return mixing
            if mixing.reaches(self.budget.ess):
                most = min(most, HEAVY_TAIL_DRAWS * count)
                sites = self.form.target.latents.constrain(points).values()
                if count >= most or all(
                    spread_ess(values) >= self.budget.ess for values in sites if values.numel()
                ):
                    return mixing
            goal = min(math.ceil(goal * GROWTH), MOST_DRAWS)
            label = f"Drawing (ESS {mixing.ess:.0f}, R-hat {mixing.r_hat:.3f})"

    def draws(self) -> Draws:
        if self._waiting:
            points, stats = zip(*self._waiting, strict=True)
            values = self.form.values(torch.stack(points, 1))
            block = Draws(values, Stats(*(torch.stack(s, 1) for s in zip(*stats, strict=True))))
            with uninterrupted():
                self._mapped, self._waiting = [*self._mapped, block], []
        points, stats = zip(*self._mapped, strict=True)
        parts = (torch.cat(part, 1) for part in zip(*stats, strict=True))
        return Draws(torch.cat(points, 1), Stats(*parts))

    def _move(self, opens_window: bool, is_warm: bool) -> Stats:
        most = min(LEAPFROGS, self.budget.max_gradients - self.gradients)
        plan = Plan.draw(self.chains.positions, self.step, self.duration, most, self.generator)
        chains, stats = transition(self.loss, self.chains, plan)
        points = self.loss.colour(chains.positions).to(self.form.target.start)
        with uninterrupted():
            if opens_window:
                self._mapped, self._waiting, self.has_warm_draws = [], [], is_warm
            self._waiting.append((points, stats))
            self.chains, self.gradients = chains, self.gradients + plan.leapfrogs
        self.monitor.advance()
        return stats

    def _tune(self, length: int, label: str) -> None:
        """A window of transitions that adapt the step size."""
        self.monitor.begin(label, length)
        steps, start = [], self.chains.positions
        for number in range(length):
            if not self.has_budget:
                return
            stats = self._move(opens_window=not number, is_warm=False)
            self.step = adapted(self.step, stats, DIVERGENCE_WEIGHT)
            steps.append(self.step)
            if number == length // 2:
                # A draw from the Gaussian's tail can be too steep a place for any step to leave.
                self.chains = self.chains.keeping((self.chains.positions != start).any(1))
        self.step = statistics.geometric_mean(steps[length // 2 :])

    def _fit_geometry(self) -> None:
        """Choose the centring, and then the metric, from the later half of the window."""
        form, count = self.form, len(self.chains.positions)
        later = self.draws().points.flip(1).tensor_split(2, 1)[0]
        thinned = later[:, :: math.ceil(later.shape[1] * count / GEOMETRY_DRAWS)]
        points = converted(thinned.flatten(0, 1), self.loss.loc)
        if form.sites:
            elements = form.elements(points)
            gradients = self._gradients(elements.centred(form.centring))
            form.recentre(best_centring(elements, form.centring, gradients))
            points = elements.centred(form.centring)
        axes = fitted_axes(points, self._gradients(points))
        self.loss = WhitenedLoss(form.target, form.target.params, points.mean(0), axes)
        positions = self.loss.whiten(points)
        self.duration = QUARTER_TURN * widest_spread(positions)
        self.chains = Chains.at(positions[:: thinned.shape[1]], self.loss)

    def _gradients(self, points: Tensor) -> Tensor:
        target = self.form.target
        gradients = target.value_and_grad(points, target.params)[1]
        return gradients[:, : target.size].nan_to_num(0.0, 0.0, 0.0)

"""Markov chains that start at a Gaussian in each mode, and run until they have converged."""

import math
import statistics
import time
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.distributions import constraints

from ..core.errors import ModelError, SWAGError, TooLargeError
from ..core.gaussian import LowRankGaussian
from ..core.linalg import converted, precise
from ..core.memory import check_memory
from ..core.mixture import Mixture
from ..core.threads import uninterrupted
from ..models.noncentring import NonCentred
from ..models.target import Target
from . import hmc
from .check import needs_float64
from .curvature import loss_of
from .geometry import Taper, best_centring, fitted_axes, fitted_taper, widest_spread
from .hmc import CHAINS, Chains, Mixing, Stats, mixing_of, spread_ess
from .importance import bridged_log_mass, log_ratios_at
from .monitor import Monitor
from .report import DIVERGENT_SHARE, CorrectionReport
from .result import ChainDraws

#: The most latents whose draws fit in a few gigabytes.
MOST_LATENTS = 20_000
#: A network with more weights has too many equivalent modes for chains ever to agree.
MOST_NETWORK_WEIGHTS = 500
#: The transitions in each window of warm-up, after which the geometry is fitted again, and those
#: that then tune the step size to the final geometry.
WINDOWS, SETTLING = (15, 20, 30), 20
#: Draws from each chain before the first test of convergence, and the most.
FIRST_DRAWS, MOST_DRAWS = 60, 2000
#: The chains of one mode stop once they hold this many numbers.
MOST_NUMBERS = 1 << 28
#: The most leapfrog steps in one trajectory, during warm-up and after it.
WARMING_LEAPFROGS, LEAPFROGS = 48, 128
#: A divergence counts as so many rejections while the geometry is fitted, and then the step size.
FITTING_WEIGHT, SETTLING_WEIGHT = 5.0, 20.0
#: While the draws diverge too often, the step is cut by this factor, at most so many times.
CUT, MOST_CUTS = 0.7, 4


class Budget(NamedTuple):
    """`CorrectedGuide` documents the fields. Vehtari et al. (2021) ask for an ESS of 400."""

    num_chains: int = CHAINS
    ess: int = 400
    max_gradients: int = 30_000


def refusal(target: Target, is_network: bool = False) -> SWAGError | None:
    """Why chains cannot run on `target`, if they cannot."""
    if is_network and target.size > MOST_NETWORK_WEIGHTS:
        return TooLargeError(
            f"A network with {target.size:,} weights is too large for Markov chains: its posterior "
            f"has so many modes that they would never agree. The limit is {MOST_NETWORK_WEIGHTS}. "
            "Judge the guide by its held-out predictions."
        )
    if target.size > MOST_LATENTS:
        return TooLargeError(
            f"A model with {target.size:,} latents is too large for Markov chains, because their "
            f"draws would take many gigabytes. The limit is {MOST_LATENTS:,}."
        )
    if target.data.is_random:
        return ModelError(
            "The model's log density is random even at fixed latents and data, so Markov chains "
            "cannot follow it. Turn off dropout with eval(), or let "
            "pyro.plate(subsample_size=...) draw the rows."
        )
    return None


@torch.no_grad()
def run_chains(
    target: Target, modes: Mixture, generator: Generator, budget: Budget, monitor: Monitor
) -> tuple[ChainDraws, CorrectionReport]:
    """Chains in each of the Gaussians `modes`, with the parameters held at `target.params`.

    Modes between which the chains can pass are sampled as one. With one mode, Ctrl-C keeps the
    draws so far, which are those of the last window if warm-up is cut short.
    """
    began, what = time.perf_counter(), f"Running {budget.num_chains:,} chains"
    size = 32 * budget.num_chains * FIRST_DRAWS * target.size * len(modes.components)
    check_memory(size, target.start.device, what, "Lower num_chains.")
    waiting, is_interrupted = [[number] for number in range(len(modes.components))], False
    samplers: dict[tuple[int, ...], _Sampler] = {}
    while waiting:
        group = waiting.pop(0)
        sampler = _Sampler(target, modes, group, generator, budget, monitor)
        try:
            sampler.run()
        except KeyboardInterrupt:
            if len(modes.components) > 1 or not sampler.gradients:
                raise
            is_interrupted = True
        if reached := sampler.strayed_to():
            joined = [other for other in [*waiting, *samplers] if reached & set(other)]
            waiting = [sorted(set(group).union(*joined)), *(g for g in waiting if g not in joined)]
            samplers = {key: each for key, each in samplers.items() if key not in joined}
        else:
            samplers[tuple(group)] = sampler
    chains = _joined(list(samplers.values()), generator)
    report = _report(chains, list(samplers.values()), is_interrupted)
    report.seconds = time.perf_counter() - began
    return chains, report


def _joined(samplers: list["_Sampler"], generator: Generator) -> ChainDraws:
    """The draws of all the modes, at one length, and the modes' masses."""
    weights: tuple[float, ...] = (1.0,)
    if len(samplers) > 1:
        longest = max(sampler.count for sampler in samplers)
        masses = []
        for sampler in samplers:
            sampler.extend(longest if sampler.is_warm else 0)
            draws = sampler.draws()[0].flatten(0, 1)
            masses.append(bridged_log_mass(sampler.target, sampler.start, draws, generator))
        weights = tuple(torch.tensor(masses, dtype=torch.float64, device="cpu").softmax(0).tolist())
    length = min(sampler.count for sampler in samplers)
    found = [sampler.draws() for sampler in samplers]
    each_stat = zip(Stats._fields, zip(*(each for _, each in found), strict=True), strict=True)
    stats = {name: torch.cat([s[:, -length:].cpu() for s in parts]) for name, parts in each_stat}
    return ChainDraws(torch.cat([draws[:, -length:] for draws, _ in found]), stats, weights)


def _report(chains: ChainDraws, samplers: list["_Sampler"], interrupted: bool) -> CorrectionReport:
    first, layout = samplers[0], samplers[0].target.latents.layout
    length = chains.draws.shape[1]
    mixings = [
        sampler.mixing() if sampler.count == length else mixing_of(draws)
        for sampler, draws in zip(samplers, chains.by_mode, strict=True)
    ]
    worst = max(mixings, key=lambda mixing: mixing.r_hat)
    centring = layout.unflatten(torch.stack([each.form.centring for each in samplers]).amin(0))
    report = CorrectionReport(
        converged=False,
        ess=min(mixing.ess for mixing in mixings),
        r_hat=worst.r_hat,
        slowest=layout.label(worst.slowest),
        divergences=int(chains.stats["diverging"].sum()),
        num_chains=len(chains.draws),
        num_draws=length,
        gradients=max(sampler.gradients for sampler in samplers),
        non_centred=[name for name in first.form.sites if (centring[name] < 1).any()],
        warmed_up=all(sampler.is_warm for sampler in samplers),
        interrupted=interrupted,
        fallback=first.form.target.fallback,
    )
    is_whole = report.warmed_up and not interrupted
    has_mixed = all(mixing.reaches(first.budget.ess) for mixing in mixings)
    report.converged = is_whole and has_mixed and report.divergent_share <= DIVERGENT_SHARE
    return report


class _Sampler:
    """The chains of a `group` of the `modes`, their tuning, and the draws of the present window.

    Attributes:
        count: The window's draws in each chain.
        most: The most that it may hold.
        is_warm: Whether the window comes after warm-up.
    """

    chains: Chains

    def __init__(
        self,
        target: Target,
        modes: Mixture,
        group: list[int],
        generator: Generator,
        budget: Budget,
        monitor: Monitor,
    ) -> None:
        self.generator, self.budget, self.monitor = generator, budget, monitor
        self._modes, self._group, gaussian = modes, group, modes.components[group[0]]
        weights = [modes.weights[number] for number in group]
        self.start = Mixture([modes.components[number] for number in group], weights)
        self.form = NonCentred(target, next(target.data.stream(generator)))
        self.target, reshaped = target, self.form.target
        if needs_float64(target, gaussian, target.params, generator):
            self.target, reshaped = target.in_float64(), reshaped.in_float64()
        self._loss = loss_of(reshaped, reshaped.params)
        self._place(precise(self.start.draw(budget.num_chains, generator)), gaussian, None)
        if not self.chains.losses.isfinite().all():
            raise SWAGError(
                "The model's log density is NaN or infinite at every draw from the guide, so no "
                "chain can start. Pass the arguments that the guide was fitted to."
            )
        self.step, self.duration = hmc.first_step(target.size), hmc.QUARTER_TURN
        self.gradients, self.count, self.is_warm = 0, 0, False
        self.most = min(MOST_DRAWS, max(MOST_NUMBERS // self.chains.positions.numel(), FIRST_DRAWS))
        # Draws wait in the chains' coordinates, and are mapped to the model's many at a time.
        self._waiting: list[tuple[Tensor, Stats]] = []
        self._mapped: list[tuple[Tensor, Stats]] = []
        self._mixing: tuple[int, Mixing] | None = None

    @property
    def has_budget(self) -> bool:
        return self.gradients < self.budget.max_gradients

    def run(self) -> None:
        windows = list(WINDOWS)
        for number, length in enumerate(windows, 1):
            self._tune(length, FITTING_WEIGHT, f"warming up, window {number}")
            if not self.has_budget or self.strayed_to():
                return
            can_go_on = self.gradients < self.budget.max_gradients / 4 and 2 * length <= self.most
            if number == len(windows) and can_go_on and self.mixing().r_hat > 1.3:
                windows.append(2 * length)
            self._fit_geometry()
        self._tune(SETTLING, SETTLING_WEIGHT, "warming up, step size")
        # Tuning leaves a step at which divergences are about as common as may be.
        self.step *= 0.8 if self.draws()[1].diverging[:, SETTLING // 2 :].any() else 1
        if self.has_budget:
            self._draw()

    def _draw(self) -> None:
        """Draw until the chains have mixed, with shorter steps for as long as they diverge."""
        goal, cuts = FIRST_DRAWS // 2, 0  # The first look is only for divergences.
        enough = self.most
        self.monitor.begin("drawing", FIRST_DRAWS)
        self._move(opens_window=True, is_warm=True)
        while self.has_budget and self.count < self.most and not self.strayed_to():
            self.extend(goal)
            points, stats = self.draws()
            share = float(stats.diverging.float().mean())
            if share > DIVERGENT_SHARE and cuts < MOST_CUTS:
                self.step, cuts = CUT * self.step, cuts + 1
                # Later draws can make up for a few divergences too many, but not for these.
                if share > 2 * DIVERGENT_SHARE and self.gradients < self.budget.max_gradients / 2:
                    self._move(opens_window=True, is_warm=True)
                    goal = FIRST_DRAWS // 2
                    continue
            elif goal >= FIRST_DRAWS and self.mixing().reaches(self.budget.ess):
                # A heavy tail makes an sd noisier than the effective size says. The chains make up
                # for that only so far, as there may be no finite sd.
                enough = min(enough, 3 * self.count)
                sites = [v for v in self.target.latents.constrain(points).values() if v.numel()]
                is_sure = min(map(spread_ess, sites)) >= self.budget.ess
                if (is_sure and share <= DIVERGENT_SHARE) or self.count >= enough:
                    return
            goal = min(max(math.ceil(1.25 * goal), FIRST_DRAWS), self.most)
            self.monitor.begin("drawing", goal)
            self.monitor.advance(self.count)

    def extend(self, count: int) -> None:
        while self.count < count and self.has_budget:
            self._move(opens_window=False, is_warm=True)

    def draws(self) -> tuple[Tensor, Stats]:
        """The model's own unconstrained latents as (chains, draws, size), and their statistics."""
        if self._waiting:
            positions, stats = zip(*self._waiting, strict=True)
            stacked = Stats(*(torch.stack(s, 1) for s in zip(*stats, strict=True)))
            block = self._values(torch.stack(positions, 1)), stacked
            with uninterrupted():
                self._mapped, self._waiting = [*self._mapped, block], []
        values, stats = zip(*self._mapped, strict=True)
        return torch.cat(values, 1), Stats(*(torch.cat(s, 1) for s in zip(*stats, strict=True)))

    def strayed_to(self) -> set[int]:
        """The modes outside the group whose Gaussians claim over a hundredth of the draws."""
        if len(self._group) == len(self._modes.components):
            return set()
        rows = self.draws()[0].flatten(0, 1)
        counts = _claims(self._modes, rows).argmax(1).cpu().bincount()
        return set((counts > len(rows) / 100).nonzero()[:, 0].tolist()) - set(self._group)

    def mixing(self) -> Mixing:
        if self._mixing is None or self._mixing[0] != self.gradients:
            self._mixing = self.gradients, mixing_of(self.draws()[0])
        return self._mixing[1]

    def _values(self, positions: Tensor) -> Tensor:
        points = self._whitener.colour(positions.flatten(0, -2))
        points = (self._taper(points) if self._taper else points).to(self.form.target.start)
        return self.form.values(points).view(positions.shape)

    def _hop(self) -> None:
        """Offer each chain the place in another mode that matches its own, by their Gaussians.

        With the two modes chosen like this, the move keeps the posterior.
        """
        start, old, parts = self.start, self.chains.positions, self.start.components
        here, each = converted(self._values(old), old), torch.arange(len(old), device=old.device)
        weights = torch.tensor(start.weights, device="cpu").expand(len(old), -1)
        own, other = (
            chances.multinomial(1, generator=self.generator)[:, 0].to(old.device)
            for chances in (_claims(start, here).softmax(1).cpu(), weights)
        )
        noise = torch.stack([part.whiten(here) for part in parts])[own, each]
        there = torch.stack([part.colour(noise) for part in parts])[other, each]
        ratios = log_ratios_at(self.target, start, self.target.params, torch.cat([here, there]))
        dice = torch.rand(len(old), generator=self.generator, device="cpu")
        hops = (dice.log() < ratios[len(old) :] - ratios[: len(old)]).to(old.device)
        points = self.form.elements(there).centred(self.form.centring) if self.form.sites else there
        new = self._whitener.whiten(self._taper.inverse(points) if self._taper else points)
        self.chains = Chains.at(new.where(hops[:, None], old), self.loss)

    def _place(self, points: Tensor, whitener: LowRankGaussian, taper: Taper | None) -> None:
        self._whitener, self._taper = whitener, taper
        self.loss = hmc.whitened(taper.pulled_back(self._loss) if taper else self._loss, whitener)
        self.chains = Chains.at(whitener.whiten(points), self.loss)

    def _move(self, opens_window: bool, is_warm: bool) -> Stats:
        if len(self._group) > 1:
            self._hop()
        left = self.budget.max_gradients - self.gradients
        most = min(LEAPFROGS if is_warm else WARMING_LEAPFROGS, left)
        push = hmc.Push.draw(self.chains.positions, self.step, self.duration, most, self.generator)
        chains, stats = hmc.transition(self.loss, self.chains, push)
        with uninterrupted():
            if opens_window:
                self._mapped, self._waiting, self.count, self.is_warm = [], [], 0, is_warm
            self._waiting.append((chains.positions, stats))
            self.chains, self.count = chains, self.count + 1
            self.gradients += push.leapfrogs
        self.monitor.advance()
        return stats

    def _tune(self, length: int, divergence_weight: float, label: str) -> None:
        """A window of transitions that adapt the step size."""
        self.monitor.begin(label, length)
        steps, start = [], self.chains.positions
        for number in range(length):
            if not self.has_budget:
                return
            stats = self._move(opens_window=not number, is_warm=False)
            self.step = hmc.adapted(self.step, stats, divergence_weight)
            steps.append(self.step)
            if number == length // 2:
                # A draw from the Gaussian's tail can be too steep a place for any step to leave.
                self.chains = self.chains.keeping((self.chains.positions != start).any(1))
        self.step = statistics.geometric_mean(steps[length // 2 :])

    def _fit_geometry(self) -> None:
        """Choose the centring, the taper and the metric, from the later half of the window."""
        form, count = self.form, len(self.chains.positions)
        later = self.draws()[0].flip(1).tensor_split(2, 1)[0]
        thinned = later[:, :: math.ceil(later.shape[1] * count / 1024)]
        points = converted(thinned.flatten(0, 1), self.chains.positions)
        is_scale = _is_constrained(self.target).to(points.device)
        if form.sites:
            elements = form.elements(points)
            gradients = _finite(self._loss(elements.centred(form.centring))[1])
            form.recentre(best_centring(elements, form.centring, gradients, is_scale))
            points = elements.centred(form.centring)
        gradients = _finite(self._loss(points)[1])
        if taper := fitted_taper(points, gradients, is_scale)[0]:
            points = taper.inverse(points)
            gradients = taper.pulled_back(lambda _: (points[:, 0], gradients))(points)[1]
        whitener = LowRankGaussian.from_axes(points.mean(0), *fitted_axes(points, gradients))
        self.duration = hmc.QUARTER_TURN * widest_spread(whitener.whiten(points))
        self._place(points[:: thinned.shape[1]], whitener, taper)


def _claims(modes: Mixture, rows: Tensor) -> Tensor:
    """The log of each mode's weighted density, as (rows, modes)."""
    weighted = zip(modes.components, modes.weights, strict=True)
    return torch.stack([part.log_prob(rows) + math.log(weight) for part, weight in weighted], 1)


def _finite(gradients: Tensor) -> Tensor:
    return gradients.nan_to_num(0.0, 0.0, 0.0)


def _is_constrained(target: Target) -> Tensor:
    """For each flat coordinate, whether its site has a bounded support, as a scale has."""
    flags = []
    for site in target.latents.sites.values():
        support = site.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        is_real = isinstance(support, type(constraints.real))
        flags += [not is_real] * site.unconstrained_shape.numel()
    return torch.tensor(flags, device="cpu")

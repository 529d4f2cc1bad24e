"""The recipe for a neural network, on the descent, restarts and tuner that collectors use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from ..core.errors import DivergenceError, warn
from ..core.estimators import PUBLISHED_SCALES, floored_, scaled_gaussian
from ..core.gaussian import LowRankGaussian
from ..core.mixture import Mixture
from ..core.moments import RunningMoments
from ..core.randomness import draw_seed, seeded
from ..models.target import Target
from ..networks import tuning
from ..networks.descent import Explorer, Sizes, annealed, check_restarts
from ..networks.tuning import RESTART_SHARE, Scales, mean_loss
from .held_out import HeldOut
from .monitor import Monitor
from .network_training import COLLECTING_RATE, TargetLoss, Training, Trajectory
from .options import FitOptions
from .report import FitReport
from .result import Result

#: The share of the budget that anneals, and the part of it that comes last, on all the rows.
ANNEALING_SHARE, LAST_ANNEALING_SHARE = 0.3, 0.2
#: Each restart ends with this share more of its steps, on all the rows, at this share of its rate.
LAST_SHARE, LAST_RATE = 0.15, 0.25
#: All draws share the centre's BatchNorm statistics, under which a restart must therefore end. It
#: learns faster under each batch's own, which have these shares in the equal parts of its run.
BATCH_SHARES = (1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0, 0)
#: A trajectory is still on its way if its ends are further apart than this share of its length.
#: A random walk of 40 steps gives 0.16, and a straight line one.
MOST_STRAIGHTNESS = 0.6
#: A site's entries are probed in this many groups, so the curvature is exact for a site that is
#: no larger, and for one whose entries are independent given the rest.
CURVATURE_PROBES = 8
#: The step of the central difference, as a share of a latent's typical size.
CURVATURE_STEP = 0.1
#: The most that the gap between training and held-out noise adds to the sd of its logarithm.
#: More would spoil the predictions that the held-out rows have vouched for.
MOST_NOISE_DOUBT = 0.25


@dataclass(frozen=True)
class Family:
    """Gaussians about one mean, among which held-out rows choose, and the model's parameters."""

    at: Callable[..., LowRankGaussian]
    first_scales: Scales
    params: Tensor


#: Fits a family to a target, from the trained latents and parameters and their typical sizes.
Spread = Callable[[Target, Tensor, Tensor, HeldOut | None], Family]


@torch.no_grad()
def fit_network(
    target: Target,
    options: FitOptions,
    generator: Generator,
    monitor: Monitor,
    resume: dict[str, Any] | None = None,
    spread: Spread | None = None,
) -> tuple[Result, Tensor]:
    """Train, collect, restart, tune on held-out rows, and then learn from those rows too.

    A baseline gives its own `spread`, in place of the snapshots' Gaussian and the restarts.
    """
    check_restarts(options.restarts, target.start, target.size)
    path = Trajectory.from_state(resume, target.start) if resume else None
    seed = path.seed if path else draw_seed(generator)
    training = Training(target, options, seed, monitor)
    monitor.keep(path := path or training.start())
    path = training.train(path)
    path = training.collect(path, training.trial if options.calibrate else training.whole)
    fit, moments = _Fit(training, path, spread), path.moments
    assert moments is not None
    if options.calibrate:
        fit.choose_centre()
        if spread is None and options.restarts != 0 and training.architecture.weights:
            fit.explore()
        fit.choose_width()
        if training.trial is not training.whole:
            fit.add_held_out_rows()
        gaussian, mixture, params = fit.posterior()
    else:
        fit.move_to(path.average, training.whole)
        moments.mean, params = path.average[: target.size].clone(), path.average[target.size :]
        gaussian, mixture = None, None
    is_converged = training.kept_share(path) < 1 or not _is_on_its_way(moments)
    report = FitReport(is_converged, steps=fit.steps, restarts=len(fit.restarts), **fit.report)
    report.epochs = max(1, round(fit.steps / training.whole.data.num_batches))
    return Result(moments, gaussian, report, serving=fit.serving, mixture=mixture), params.clone()


class _Fit:
    """The steps from the snapshots to the posterior.

    Attributes:
        centre: The flat latents, then the parameters. The restarts differ from it in the weights.
        report: The fields of the `FitReport` that the held-out rows give.
    """

    def __init__(self, training: Training, path: Trajectory, spread: Spread | None) -> None:
        self.training, self.path, self.size = training, path, training.size
        self.architecture, self.units = training.architecture, training.architecture.units
        self._spread, self.monitor = spread or self._snapshots, training.monitor
        self.centre, self.steps, self.share = path.average, path.step, RESTART_SHARE
        self.restarts: list[Tensor] = []
        self.report: dict[str, Any] = {}

    def move_to(self, centre: Tensor, target: Target) -> None:
        self.centre, self.serving = centre, self.training.serving(target, centre)

    def choose_centre(self) -> None:
        """The annealed weights, unless held-out rows prefer the snapshots' mean."""
        training, noise = self.training, self.architecture.mask(self.architecture.noise)
        share = ANNEALING_SHARE - LAST_ANNEALING_SHARE * (training.trial is not training.whole)
        centre = self._annealed(training.trial, training.rates, share)
        if training.held_out is not None:
            centres = {"annealed": centre, "mean": self.centre.lerp(centre, noise)}
            losses = {name: training.held_out_losses(each) for name, each in centres.items()}
            centre = centres[tuning.choose_centre(losses)]
        self.move_to(centre, training.trial)

    def explore(self) -> None:
        """Only the weights that are latents can differ from draw to draw, so only they move."""
        training, found = self.training, self.architecture
        # A fit that stopped early would overfit in long restarts, but short ones go nowhere.
        budget = training.budget * math.sqrt(training.kept_share(self.path))
        budget /= 1 + LAST_SHARE * (training.trial is not training.whole)
        sizes = Sizes.of(self.centre, found.layout, found.weights)
        loss = self._loss(training.trial, BATCH_SHARES)
        count, has_labels = training.options.restarts, bool(found.logits)
        self._explorer = Explorer(loss, self.centre, sizes, budget, count, has_labels)
        loss.is_anchored = not self._explorer.style.decay
        self.monitor.begin("restarts", self._explorer.total_steps)
        self.restarts = [p for p, _ in self._explorer.run(training.generator, self.monitor.advance)]

    def choose_width(self) -> None:
        """And the restarts' share, and with them the noise or the temperature."""
        training, held_out = self.training, self.training.held_out
        self.family = family = self._spread(training.trial, self.centre, self.units, held_out)
        self.scales = family.first_scales
        if held_out is None:
            if any(self.scales):
                warn(_ALREADY_SEEN if self.architecture.is_trained else _NOT_HELD_OUT)
            return

        def losses_at(scales: Scales) -> Tensor:
            self.monitor.advance()
            return held_out.losses(held_out.draws(family.at(*scales)), family.params)(None)

        self.monitor.begin("choosing the width")
        held_out.serving = self.serving
        self.scales = tuning.choose_scales(losses_at, self.scales)
        main, ends = held_out.draws(family.at(*self.scales)), self.restarts
        draws = torch.vstack([main, *(end[: self.size] for end in ends)])
        mixed = held_out.losses(draws, family.params)

        def losses_with(share: float) -> Tensor:
            return mixed([(1 - share) / len(main)] * len(main) + [share / len(ends) for _ in ends])

        self.share = tuning.choose_share(losses_with) if ends else 0.0
        self._losses = losses_with(self.share)  # Last, so that its adjustment is the one kept.
        if mean_loss(self._losses) == math.inf:
            raise DivergenceError(
                "The held-out log density is not finite at any width. Check the rows for NaN, and "
                "for values that the likelihood cannot produce."
            )
        scores = {"chosen": -mean_loss(self._losses)}
        self.report = {"calibration": "held_out", "scales": [*self.scales], "held_out": scores}

    def add_held_out_rows(self) -> None:
        """Anneal the centre and the restarts once more, on all the rows."""
        training, whole, found = self.training, self.training.whole, self.architecture
        rates = training.rates * (1 - found.mask(found.noise))
        self.move_to(self._annealed(whole, rates, LAST_ANNEALING_SHARE), whole)
        self.family = self._spread(whole, self.centre, self.units, None)
        if not self.restarts:
            return
        explorer, loss = self._explorer, self._loss(whole, [0])
        loss.is_anchored = not explorer.style.decay
        steps, ends = math.ceil(LAST_SHARE * explorer.steps), list[Tensor]()
        starts = torch.stack(self.restarts).where(explorer.sizes.units > 0, self.centre)
        groups = starts.split(explorer.width)
        self.monitor.begin("restarts on all the rows", len(groups) * steps)
        for group in groups:
            stepper = explorer.stepper(group.new_full((len(group), 1), LAST_RATE))
            ends.extend(annealed(loss, group, stepper, steps, self.monitor.advance))
        self.restarts = [point for point in ends if point.isfinite().all()]

    def posterior(self) -> tuple[LowRankGaussian, Mixture | None, Tensor]:
        """The main Gaussian, its mixture with the restarts, and the model's own parameters."""
        found, held_out, size = self.architecture, self.training.held_out, self.size
        factor, shift = held_out.adjustment() if held_out else (1 + 0 * self.units, 0 * self.units)
        chosen = self.family.at(*self.scales)
        loss = TargetLoss(self.training.whole, self.training.generator)
        # The latents outside the network get their means and variances at the trained weights.
        centre = factor * torch.cat([chosen.loc, self.family.params])
        centre = loss.solved(centre, self.units * found.mask(found.of_priors))
        outside = [found.mask([name]) for name in found.outside]
        variances = 1 / _curvature(loss, centre, self.units, outside)
        if held_out is not None:
            # Only the held-out rows measure a noise scale. The truth lies somewhere between the
            # noise that they need, which includes the network's error, and that of the training.
            fewer = max(1.0, self.training.whole.data.num_rows / len(self._losses))
            doubt = (shift.abs() / math.sqrt(3)).clamp_max(MOST_NOISE_DOUBT)
            variances = variances.where(found.mask(found.noise) == 0, variances * fewer + doubt**2)
        is_set, factor = ((variances > 0) & variances.isfinite())[:size], factor[:size]
        loc, params = (centre + shift).tensor_split([size])
        cov_diag = variances[:size].where(is_set, chosen.cov_diag * factor**2)
        rows = chosen.rows * (factor * ~is_set)
        main = LowRankGaussian(loc.clone(), rows, cov_diag, chosen.row_scale)
        if not self.restarts:
            return main, None, params
        # A restart is a point in the weights, and has the main Gaussian's other latents.
        is_weight = self._explorer.sizes.units[:size] > 0
        parts, no_rows = [main], main.rows.new_empty(0, size)
        for point in self.restarts:
            end = (factor * point[:size]).where(is_weight, loc)
            parts.append(LowRankGaussian(end, no_rows, floored_(cov_diag * ~is_weight, end)))
        shares = [1 - self.share] + [self.share / len(self.restarts)] * len(self.restarts)
        return main, Mixture(parts, shares), params

    def _snapshots(self, _: Target, centre: Tensor, *__: Any) -> Family:
        def at(*scales: float) -> LowRankGaussian:
            assert self.path.moments is not None
            gaussian = scaled_gaussian(self.path.moments, *scales)
            gaussian.loc = centre[: self.size]
            return gaussian

        return Family(at, PUBLISHED_SCALES["swag"], centre[self.size :])

    def _annealed(self, target: Target, rates: Tensor, share: float) -> Tensor:
        training, steps = self.training, self.training.length(share, self.path)
        self.monitor.begin("annealing", steps)
        self.steps += steps
        loss = TargetLoss(target, training.generator)
        own = training.stepper(rates, COLLECTING_RATE, self.path.easing)
        point = annealed(loss, self.centre[None], own, steps, self.monitor.advance)[0]
        training.check_finite(point, self.steps)
        return point

    def _loss(self, target: Target, batch_shares: Sequence[float]) -> TargetLoss:
        if self.serving is None or not self.serving.statistics:
            return TargetLoss(target, self.training.generator)
        frozen = {s: partial(self.serving.frozen, batch_share=s) for s in batch_shares}
        targets = {s: target if s == 1 else target.wrapped(frozen[s]) for s in frozen}
        return TargetLoss(targets[0], self.training.generator, [targets[s] for s in batch_shares])


def _curvature(loss: TargetLoss, point: Tensor, units: Tensor, sites: list[Tensor]) -> Tensor:
    """The diagonal of the Hessian where the masks in `sites` are set, by central differences."""
    target, total = loss.target, torch.zeros_like(point)

    def gradient(at: Tensor, number: int) -> Tensor:
        with seeded(number, point.device):  # One dropout mask for both sides.
            return target.gradient(at[: target.size], at[target.size :], loss.compared[number])

    for places in (mask.nonzero()[:, 0] for mask in sites):
        for group in (places[n::CURVATURE_PROBES] for n in range(len(places[:CURVATURE_PROBES]))):
            step = torch.zeros_like(point)
            step[group] = CURVATURE_STEP * units[group]
            for number in range(len(loss.compared)):
                change = gradient(point + step, number) - gradient(point - step, number)
                total[group] += change[group] / (2 * step[group] * len(loss.compared))
    return total


def _is_on_its_way(moments: RunningMoments) -> bool:
    path = moments.trace.values().double()
    length, distance = path.diff(dim=0).norm(dim=1).sum(), (path[-1] - path[0]).norm()
    return bool(distance >= MOST_STRAIGHTNESS * length)


_NOT_HELD_OUT = (
    "No rows could be held out of these data, so the guide's width was not chosen, and may be far "
    "off. Pass validation=(x, y), or give the model its rows as tensor arguments."
)
_ALREADY_SEEN = (
    "A lifted network has been trained, perhaps on these rows, so they cannot judge it. The "
    "guide's width was not chosen, and may be far off. Pass validation=(x, y), with other rows."
)

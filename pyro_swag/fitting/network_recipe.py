"""The recipe for a neural network, on the descent, restarts and tuner that collectors use."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from ..core.errors import DivergenceError, warn
from ..core.estimators import PUBLISHED_SCALES, floored_, scaled_gaussian
from ..core.gaussian import LowRankGaussian, spawn_generator
from ..core.mixture import Mixture
from ..core.moments import RunningMoments
from ..models.contexts import seeded
from ..models.serving import Serving
from ..models.target import Target
from ..networks.descent import Explorer, Restarts, Sizes, annealed, check_restarts
from ..networks.tuning import (
    RESTART_SHARE,
    Scales,
    choose_centre,
    choose_scales,
    choose_share,
    mean_loss,
)
from .held_out import HeldOut
from .monitor import Monitor
from .network_training import (
    ANNEALING_RATE,
    ANNEALING_SHARE,
    Progress,
    TargetLoss,
    Training,
)
from .options import FitOptions
from .report import FitReport
from .result import Result

#: The share of each restart's steps that come last, on all the rows, and their rate.
LAST_SHARE, LAST_RATE = 0.15, 0.05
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
    progress = Progress.from_state(resume, target.start) if resume else None
    seed = progress.seed if progress else spawn_generator(generator).initial_seed()
    training = Training(target, options, seed, monitor)
    monitor.keep(progress := progress or training.start())
    progress = training.train(progress)
    progress = training.collect(progress, training.trial if options.calibrate else training.whole)
    posterior = _Posterior(training, progress, spread)
    if options.calibrate:
        posterior.choose_centre()
        if spread is None and options.restarts != 0:
            posterior.explore()
        posterior.choose_width()
        posterior.add_held_out_rows()
    return posterior.result()


class _Posterior:
    """The steps from the snapshots to the result.

    Attributes:
        centre: The flat latents, then the parameters. The restarts differ from it in the weights.
        report: The fields of the `FitReport` that are known so far.
    """

    def __init__(self, training: Training, progress: Progress, spread: Spread | None) -> None:
        assert progress.moments is not None
        self.training, self.progress, self.moments = training, progress, progress.moments
        self.architecture, self.size = training.architecture, training.size
        self._spread = spread or self._snapshots
        self.centre, self.steps = progress.average, progress.step
        self.restarts, self.share, self._last_steps = Restarts(), RESTART_SHARE, 0
        self.report: dict[str, Any] = {}

    def choose_centre(self) -> None:
        """The annealed weights, unless held-out rows prefer the snapshots' mean."""
        training, noise = self.training, self.architecture.mask(self.architecture.noise)
        centres = {"annealed": self._annealed(training.trial, training.rates)}
        if training.held_out is not None:
            centres["mean"] = self.centre.lerp(centres["annealed"], noise)
            losses = {name: training.held_out_losses(point) for name, point in centres.items()}
            centres["annealed"] = centres[choose_centre(losses)]
        self._move_to(centres["annealed"], training.trial)

    def explore(self) -> None:
        """Only the weights that are latents can differ from draw to draw, so only they move."""
        training, found = self.training, self.architecture
        if not found.weights:
            return
        # A fit that stopped early would overfit in long restarts, but short ones go nowhere.
        budget = training.budget * math.sqrt(training.kept_share(self.progress))
        self._sizes = Sizes.of(self.centre, found.layout, found.weights)
        loss, later = (
            self._frozen(training.trial),
            LAST_SHARE * (training.trial is not training.whole),
        )
        explorer = Explorer(
            loss, self.centre, self._sizes, (1 - later) * budget, training.options.restarts
        )
        training.monitor.begin("restarts", explorer.total_steps)
        explorer.run(self.restarts, training.generator, training.monitor.advance)
        self._width, self._last_steps = (
            explorer.width,
            math.ceil(explorer.steps * later / (1 - later)),
        )

    def choose_width(self) -> None:
        training, held_out = self.training, self.training.held_out
        self.family = family = self._spread(training.trial, self.centre, self._units, held_out)
        self.scales = family.first_scales
        if held_out is None:
            if any(self.scales):
                warn(_ALREADY_SEEN if self.architecture.is_trained else _NOT_HELD_OUT)
            return

        def losses_at(scales: Scales) -> Tensor:
            training.monitor.advance()
            return held_out.losses(held_out.draws(family.at(*scales)), family.params)

        training.monitor.begin("choosing the width")
        held_out.serving = self.serving
        self.scales = choose_scales(losses_at, self.scales)
        draws = held_out.draws(family.at(*self.scales))

        def losses_with(share: float) -> Tensor:
            restarts = [point[None, : self.size] for point in self.restarts.points if share]
            shares = [(1 - share) / len(draws)] * len(draws) + [
                share / len(restarts) for _ in restarts
            ]
            return held_out.losses(torch.cat([draws, *restarts]), family.params, shares)

        self.share = choose_share(losses_with) if self.restarts else 0.0
        published = held_out.score(
            scaled_gaussian(self.moments, *PUBLISHED_SCALES["swag"]),
            self.progress.average[self.size :],
        )
        losses = losses_with(self.share)  # Last, so that `held_out` keeps the noise for this.
        if mean_loss(losses) == math.inf:
            raise DivergenceError(
                "The held-out log density is not finite at any width. Check the rows for NaN, and "
                "for values that the likelihood cannot produce."
            )
        self._num_held_out = len(losses)
        scores = {"chosen": -mean_loss(losses), "published": published}
        self.report |= {"calibration": "held_out", "scales": [*self.scales], "held_out": scores}

    def add_held_out_rows(self) -> None:
        """Anneal the centre and the restarts once more, on all the rows."""
        training, whole, found = self.training, self.training.whole, self.architecture
        if training.trial is whole:
            return
        before = self.centre
        self._move_to(self._annealed(whole, training.rates * (1 - found.mask(found.noise))), whole)
        self.family = self._spread(whole, self.centre, self._units, None)
        if not (self.restarts and self.share):
            return
        points = torch.stack(self.restarts.points)
        points += (self.centre - before) * (self._sizes.units == 0)
        loss, rates, groups = (
            self._frozen(whole),
            LAST_RATE * self._sizes.units,
            points.split(self._width),
        )
        training.monitor.begin("restarts on all the rows", len(groups) * self._last_steps)
        ends = [
            annealed(loss, g, rates, self._last_steps, training.monitor.advance) for g in groups
        ]
        self.restarts.points = [point for point in torch.cat(ends) if point.isfinite().all()]

    def result(self) -> tuple[Result, Tensor]:
        training, gaussian, mixture = self.training, None, None
        if training.options.calibrate:
            gaussian, params = self._gaussian()
            mixture = self._mixture(gaussian) if self.restarts and self.share else None
        else:
            self._move_to(self.centre, training.whole)
            self.moments.mean, params = self.centre[: self.size].clone(), self.centre[self.size :]
        if mixture is not None:
            self.report |= {"restarts": len(self.restarts), "kick": max(self.restarts.kicks)}
        is_converged = training.kept_share(self.progress) < 1 or not _is_on_its_way(self.moments)
        epochs = max(1, round(self.steps / training.whole.data.num_batches))
        report = FitReport(is_converged, steps=self.steps, epochs=epochs, **self.report)
        return Result(
            self.moments, gaussian, report, serving=self.serving, mixture=mixture
        ), params.clone()

    @property
    def _units(self) -> Tensor:
        return self.architecture.units

    def _snapshots(self, _: Target, centre: Tensor, *__: Any) -> Family:
        def at(*scales: float) -> LowRankGaussian:
            gaussian = scaled_gaussian(self.moments, *scales)
            gaussian.loc = centre[: self.size]
            return gaussian

        return Family(at, PUBLISHED_SCALES["swag"], centre[self.size :])

    def _annealed(self, target: Target, rates: Tensor) -> Tensor:
        training, steps = self.training, self.training.length(ANNEALING_SHARE, self.progress)
        training.monitor.begin("annealing", steps)
        self.steps += steps
        loss = TargetLoss(target, training.generator)
        point = annealed(
            loss, self.centre[None], ANNEALING_RATE * rates, steps, training.monitor.advance
        )[0]
        training.check_finite(point, self.steps)
        return point

    def _move_to(self, centre: Tensor, target: Target) -> None:
        self.centre = centre
        self.serving: Serving | None = self.training.serving(target, centre)

    def _frozen(self, target: Target) -> TargetLoss:
        """All draws share the centre's BatchNorm statistics, so restarts train under them."""
        is_normalised = self.serving is not None and self.serving.statistics
        frozen = target.wrapped(self.serving.frozen) if self.serving and is_normalised else target
        return TargetLoss(frozen, self.training.generator)

    def _gaussian(self) -> tuple[LowRankGaussian, Tensor]:
        """The chosen Gaussian, with the latents outside the network set; and the parameters."""
        found, held_out, size = self.architecture, self.training.held_out, self.size
        gaussian = self.family.at(*self.scales)
        loss = TargetLoss(self.training.whole, self.training.generator)
        centre = loss.solved(
            torch.cat([gaussian.loc, self.family.params]), self._units * found.mask(found.of_priors)
        )
        variances = 1 / _curvature(
            loss, centre, self._units, [found.mask([n]) for n in found.outside]
        )
        if held_out is not None:
            # Only the held-out rows measure a noise scale. The truth lies somewhere between the
            # noise that they need, which includes the network's error, and that of the training.
            fewer = max(1.0, self.training.whole.data.num_rows / self._num_held_out)
            doubt = (held_out.shift.abs() / math.sqrt(3)).clamp_max(MOST_NOISE_DOUBT)
            variances = variances.where(
                found.mask(found.noise) == 0, variances * fewer + doubt.square()
            )
            centre = centre + held_out.shift
        is_set = ((variances > 0) & variances.isfinite())[:size]
        cov_diag, rows = variances[:size].where(is_set, gaussian.cov_diag), gaussian.rows * ~is_set
        return LowRankGaussian(centre[:size].clone(), rows, cov_diag, gaussian.row_scale), centre[
            size:
        ]

    def _mixture(self, gaussian: LowRankGaussian) -> Mixture:
        """A restart is a point in the weights, and has the main Gaussian's other latents."""
        is_weight = self._sizes.units[: self.size] > 0
        parts = []
        for point in self.restarts.points:
            loc = point[: self.size].where(is_weight, gaussian.loc)
            parts.append(
                LowRankGaussian(
                    loc, gaussian.rows[:0], floored_(gaussian.cov_diag * ~is_weight, loc)
                )
            )
        return Mixture(
            [gaussian, *parts], [1 - self.share] + [self.share / len(parts)] * len(parts)
        )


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

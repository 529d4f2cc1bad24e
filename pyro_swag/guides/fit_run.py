"""One call of `AutoSWAG.fit` or `calibrate`, which changes the guide only when it has a result."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from tqdm.auto import tqdm

from ..core.errors import warn
from ..core.estimators import PUBLISHED_SCALES, estimate
from ..core.gaussian import LowRankGaussian
from ..core.layout import FlatLayout
from ..core.moments import RunningMoments
from ..core.validation import unvalidated
from ..fitting.mode import Mode
from ..fitting.options import FitOptions
from ..fitting.problem import Problem
from ..fitting.report import FitReport
from ..fitting.selection import Selection, assess
from ..fitting.trajectory import Progress, Trajectory
from ..models.domain import check_gaussian, check_point
from .estimate import Estimate

#: Nats for each latent, which is about what error bars a third too wide cost.
_WIDENING = 0.1
_LEAST_SHARE, _MOST_FOR_IMPORTANCE = 0.1, 20


class FitRun:
    def __init__(self, problem: Problem, options: FitOptions, began: float) -> None:
        self.problem, self.options, self.began = problem, options, began
        self.potential = problem.potential
        self.initial_params = self.potential.get_params()

    def fit(self, resumed: Progress | None, checkpoint: Callable[[Estimate], None]) -> Estimate:
        if resumed is not None and resumed.fingerprint != self.potential.data.fingerprint():
            warn("The unfinished fit was on other data, so this one starts afresh.")
            resumed = None
        trajectory = Trajectory(
            self.potential,
            self.options,
            resumed,
            lambda: checkpoint(self._unfinished(trajectory.progress)),
        )
        progress = trajectory.progress
        try:
            with self._working() as bar:
                with unvalidated():
                    trajectory.run(bar)
                checkpoint(self._unfinished(progress))
                report = self._report(progress)
                gaussian = self._finish(progress.moments, trajectory.mode, report, bar)
        except KeyboardInterrupt:
            self.potential.set_params(progress.point[self.potential.size :])
            warn(
                f"Interrupted after {progress.moments.count} snapshots, which are kept. Their "
                "width is not calibrated. Call fit() again to continue."
            )
            return self._unfinished(progress)
        return Estimate(self._own(progress.moments), gaussian, self._closed(report, gaussian))

    def calibrate(self, iterates: LowRankGaussian, report: FitReport) -> LowRankGaussian | None:
        if not math.isclose(share := self.potential.data.share_seen(), 1):
            warn(
                f"calibrate() was given one minibatch or several, {share:.1%} of the rows. The "
                "model scales them up, so the mean is less sure than the error bars say. Pass all "
                "the data, or a loader of it."
            )
        with self._working() as bar:
            gaussian = self._calibrated(self.problem.widened(iterates), None, report, bar)
        self._closed(report, gaussian)
        return gaussian

    @contextmanager
    def _working(self) -> Iterator[tqdm]:
        try:
            with tqdm(disable=not self.options.progress) as bar, torch.no_grad():
                yield bar
        except BaseException:
            self.potential.set_params(self.initial_params)
            raise

    def _finish(
        self, moments: RunningMoments, mode: Mode | None, report: FitReport, bar: tqdm
    ) -> LowRankGaussian | None:
        options = self.options
        published = estimate(moments, options.variant, options.scale)
        if options.calibrate:
            return self._calibrated(published, mode, report, bar)
        if options.variant in PUBLISHED_SCALES:
            with unvalidated():
                assess(self.potential, published, report)
        check_point(self.potential, moments.mean)
        return None

    def _calibrated(
        self, iterates: LowRankGaussian, mode: Mode | None, report: FitReport, bar: tqdm
    ) -> LowRankGaussian | None:
        with unvalidated():
            selection = Selection(self.potential, iterates, mode, self.options, bar)
            gaussian = selection.choose(self.initial_params, report)
            assess(self.potential, gaussian, report)
        check_gaussian(self.potential, gaussian)
        return None if gaussian is iterates else self.problem.marginal(gaussian)

    def _own(self, moments: RunningMoments) -> RunningMoments:
        layout = self.problem.latents.layout
        return moments if layout.size == moments.layout.size else _leading(moments, layout)

    def _unfinished(self, progress: Progress) -> Estimate:
        report = self._report(progress)
        report.converged, report.interrupted = False, True
        return Estimate(self._own(progress.moments), None, report, progress)

    def _report(self, progress: Progress) -> FitReport:
        return FitReport(
            converged=bool(progress.reached_mode),
            reached_mode=progress.reached_mode,
            num_snapshots=progress.moments.count,
            steps=progress.step,
            collection_seconds=time.perf_counter() - self.began,
        )

    def _closed(self, report: FitReport, gaussian: LowRankGaussian | None) -> FitReport:
        report.seconds += time.perf_counter() - self.began
        report.compile_seconds = self.potential.compile_seconds
        report.fallback = self.potential.fallback
        if (caveat := _caveat(report, self.options, self.potential.size)) is not None:
            warn(f"{caveat} See guide.report.")
        elif gaussian is not None and not report.held_out:
            self._check_resolution(gaussian)
        return report

    def _check_resolution(self, gaussian: LowRankGaussian) -> None:
        lost = gaussian.stddev < 3 * torch.finfo(gaussian.loc.dtype).eps * gaussian.loc.abs()
        if lost.any():
            warn(
                f"The posterior of {self.problem.latents.layout.label(int(lost.nonzero()[0]))} is "
                f"too narrow for {gaussian.loc.dtype} to resolve at its size, so its error bar "
                "is rough. Centre the data, or work in float64."
            )


def _caveat(report: FitReport, options: FitOptions, size: int) -> str | None:
    """The most serious reason to doubt the fit's error bars."""
    is_calibrated = report.calibration != "none"
    if report.held_out and not (is_calibrated and report.temperature == 1):
        return (
            "The posterior is far from Gaussian, and held-out rows favoured a narrower guide than "
            "its best Gaussian. Use the guide to predict; its error bars on single latents are "
            "too narrow."
        )
    if report.held_out and not report.converged:
        return (
            "The posterior is far from Gaussian, as a network's always is. Use the guide to "
            "predict; its error bars on single latents may be wrong."
        )
    if options.calibrate and not is_calibrated:
        return (
            "Calibration did not improve on the iterates' Gaussian, whose width depends on the "
            "learning rate. Check that the posterior is proper."
        )
    is_low_rank = report.calibration == "subspace"
    if not report.converged and (options.calibrate or report.reached_mode is False):
        return (
            "The fit did not converge, so its error bars may be wrong. Raise warmup_steps, "
            f"calibration_passes{' or rank' * is_low_rank}, and check that the posterior is proper."
        )
    # With more latents, importance ratios degenerate even where every marginal is right.
    is_far = (report.pareto_k or 0) > 1 and (report.effective_share or 0) < _LEAST_SHARE
    if is_calibrated and is_far and size <= _MOST_FOR_IMPORTANCE:
        return (
            f"The guide is far from the posterior (Pareto k {report.pareto_k:.1f}), so its error "
            "bars may be wrong. Reparameterise any funnel, and check that gradients reach the "
            "latents: .item(), NumPy and comparisons cut them off."
        )
    # Widening the diagonal to the marginal variances costs ELBO, and more the more is missing.
    if is_low_rank and max(report.candidates.values()) - (report.elbo or 0) > _WIDENING * size:
        return (
            f"The latents are more correlated than rank {options.rank} can hold. Each one's error "
            "bar is matched, but those of their combinations, such as predictions, can be too "
            f"wide. rank={size} keeps every correlation."
        )
    return None


def _leading(moments: RunningMoments, layout: FlatLayout) -> RunningMoments:
    """The moments of the first tensors alone."""
    part = RunningMoments(layout, moments.rank, sketch=moments.sketch)
    if not moments.count:
        return part
    state = moments.state()
    if moments.trace.is_whole:
        rows = moments.trace.values()[:, : layout.size]
        part.trace.rows, part.trace.stride = list(part.trace.probe(rows)), moments.trace.stride
    cut = {key: state[key][..., : layout.size] for key in ("mean", "squares", "rows")}
    return RunningMoments.from_state(
        {**state, **cut, "layout": layout.state(), "trace": part.trace.state()}
    )

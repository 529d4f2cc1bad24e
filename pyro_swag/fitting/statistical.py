"""The recipe for statistical models.

Trajectories search for the modes, and SGD gives snapshots in the best. Each mode gets a calibrated
Gaussian and a weight. If those fail their check, Markov chains take over.
"""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Generator, Tensor

from ..core.errors import DivergenceError, ModelError
from ..core.estimators import PUBLISHED_SCALES, estimate, floored_, scaled_gaussian
from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.mixture import Mixture
from ..core.moments import RunningMoments
from ..models.target import Target, check_gaussian, check_point
from .calibration import Summit, calibrate
from .chains import Budget, refusal, run_chains
from .check import check, needs_float64
from .curvature import find_mode, joint_loss, local_gaussian, loss_of
from .hmc import affordable_chains
from .importance import elbo_of, log_mean, log_weights, pareto_k
from .monitor import Monitor
from .options import FitOptions
from .report import FitReport
from .result import Result
from .search import STEPS, are_apart, search, without_relabellings
from .snapshots import Descent, Walk

#: The trajectories that give snapshots side by side, where their noise is not a shared minibatch's.
COLLECTING_TRAJECTORIES = 16
#: A search that finds more modes than this has probably missed others. That matters unless the
#: next one is so many nats below the best.
MOST_MODES, NEGLIGIBLE_NATS = 16, 6.0
#: A mode with a smaller share of the mass is dropped.
LEAST_WEIGHT = 1e-4
#: Chains over more rows would take hours, so they wait to be asked for.
MOST_ROWS = 1_000_000

#: Gaussians to calibrate from, by name, each with its values of the model's own parameters.
Starts = dict[str, tuple[LowRankGaussian, Tensor]]


@torch.no_grad()
def fit_statistical(
    target: Target,
    options: FitOptions,
    generator: Generator,
    monitor: Monitor,
    resume: dict[str, Any] | None = None,
    given: LowRankGaussian | None = None,
) -> tuple[Result, Tensor]:
    """The whole recipe. A Gaussian that is `given` by the user's loop stands in for snapshots."""
    iter(target.data.epoch)  # Refuses data that have no exact pass, before any work is done.
    fit = _Fit(target, options, generator, monitor)
    if given is not None:
        return fit.finished({"the guide": (given, target.params), **fit.searched(None)})
    walk, starts = fit.collected(resume)
    assert walk.moments is not None
    if options.calibrate:
        starts["iterates"] = scaled_gaussian(walk.moments, *PUBLISHED_SCALES["swag"]), walk.params
        result, params = fit.finished(starts)
        return replace(result, moments=walk.moments), params
    check_point(target, walk.moments.mean, walk.params)
    published = estimate(walk.moments, options.variant, options.scale)
    if isinstance(published, LowRankGaussian):
        fit.assess(target, published, walk.params)
    return Result(walk.moments, report=fit.report), walk.params


@torch.no_grad()
def highest_mode(
    target: Target,
    generator: Generator,
    monitor: Monitor,
    steps: int | None = None,
    lr: float | None = None,
) -> tuple[Tensor, Tensor, bool]:
    """The latents and parameters where the search for the highest mode ends, and whether it is one.

    With `lr`, one trajectory of Adam at that rate stands in for the search.
    """
    options, walk = FitOptions(warmup_steps=steps, lr=lr), Walk(target.start[None], target.params)
    if lr is None:
        row = search(target, generator, monitor, steps=steps, width=0)[0].rows[0].to(target.start)
        walk = Walk(row[None, : target.size], row[target.size :])
    else:
        walk = Descent(target, options, generator, monitor).warm_up(walk)
    walk = _Fit(target, options, generator, monitor).at_mode(walk)
    return walk.points[0], walk.params, bool(walk.reached_mode)


def main_gaussian(
    target: Target, generator: Generator, monitor: Monitor, rank: int
) -> tuple[LowRankGaussian, Tensor, bool]:
    """The heaviest mode's Gaussian, the model's parameters, and whether calibration converged."""
    result, params = fit_statistical(target, FitOptions(rank, check=False), generator, monitor)
    assert result.gaussian is not None and result.report is not None
    return result.gaussian, params, result.report.converged


@dataclass
class _Fit:
    """The recipe's stages, which fill in `report` on their way."""

    target: Target
    options: FitOptions
    generator: Generator
    monitor: Monitor
    report: FitReport = field(default_factory=lambda: FitReport(False))

    def searched(self, steps: int | None) -> Starts:
        options = self.options
        count = None if options.restarts is None else options.restarts + 1
        ends, self.report.relabellings = search(
            self.target, self.generator, self.monitor, count, steps, options.init_scale
        )
        return {f"trajectory {n + 1}": ends.gaussian(n) for n in range(len(ends.rows))}

    def at_mode(self, walk: Walk, least_elbo: float = -math.inf) -> Walk:
        """`walk` at the mode, unless the way there leads to where the ELBO is too low."""
        if not self.options.find_mode or walk.reached_mode is not None:
            return walk
        size, start = self.target.size, torch.cat([walk.points[0], walk.params])
        mode = find_mode(self.target, start, self.generator, self.monitor, least_elbo)
        if mode is not None:
            walk = replace(walk, points=mode[:size].expand_as(walk.points), params=mode[size:])
        self.monitor.keep(walk := replace(walk, reached_mode=mode is not None))
        return walk

    def collected(self, resume: dict[str, Any] | None) -> tuple[Walk, Starts]:
        """The trajectories with all their snapshots, and the ends of the search."""
        began, target, options, report = time.perf_counter(), self.target, self.options, self.report
        moments = RunningMoments(target.latents.layout, options.rank, sketch=options.sketch)
        moments.check_memory(target.start)
        walk, sizes = Walk(target.start[None], target.params), (target.size, target.params_size)
        saved = resume and Walk.from_state(resume, target.start)
        walk = saved if saved and (saved.points.shape[1], len(saved.params)) == sizes else walk
        self.monitor.keep(walk)
        descent = Descent(target, options, self.generator, self.monitor)
        # A trajectory that the user steers runs as published, with the search beside it.
        is_steered = not options.calibrate or any((options.lr, options.optim, options.schedule))
        steps = STEPS if is_steered or options.warmup_steps is None else options.warmup_steps
        starts = self.searched(steps) if options.calibrate else {}
        if walk.moments is None and is_steered:
            walk = self.at_mode(descent.warm_up(walk))
        elif walk.moments is None:
            best, params = starts["trajectory 1"]
            count = 1 if target.data.is_minibatch else COLLECTING_TRAJECTORIES
            walk = Walk(best.loc.to(target.start).expand(count, -1), params.to(target.start), steps)
            walk = self.at_mode(walk, elbo_of(target, best, params, 16) - 3)
        loss = loss_of(target, walk.params)
        local = local_gaussian(loss, precise(walk.points[0]), self.generator)
        if walk.reached_mode and not is_steered:
            starts["trajectory 1"] = local, walk.params
        walk = descent.collect(replace(walk, moments=walk.moments or moments), local)
        report.reached_mode, report.converged = walk.reached_mode, bool(walk.reached_mode)
        report.steps, report.trajectories = walk.step, len(walk.points)
        report.collection_seconds = time.perf_counter() - began
        return walk, starts

    def finished(self, starts: Starts) -> tuple[Result, Tensor]:
        """Calibrate, weigh, check and correct."""
        model, options, generator, report = self.target, self.options, self.generator, self.report
        report.candidates = {name: elbo_of(model, *start, 32) for name, start in starts.items()}
        starts = dict(sorted(starts.items(), key=lambda item: -report.candidates[item[0]]))
        is_rough = needs_float64(model, *next(iter(starts.values())), generator)
        target = model.in_float64() if is_rough else model
        summits = self._summits(target, starts)
        # The model can hold only one value of its own parameters, so all the modes share the best.
        params = summits[0].params.to(model.start)
        summits = self._weighed(target, summits, params)
        gaussians = [_in_own_dtype(model, summit.gaussian) for summit in summits]
        mixture, chains = Mixture(gaussians, report.mode_weights), None
        report.converged = report.calibration_converged = all(s.is_converged for s in summits)
        report.calibration = "dense" if summits[0].is_dense else "subspace"
        self.assess(target, mixture, params)
        if options.check and not target.data.is_random:
            found = [check(target, s.gaussian, params, generator, self.monitor) for s in summits]
            report.record(found)
        if options.check and (report.suspect_sites or not (report.checked and report.converged)):
            report.no_chains = _why_no_chains(target)
            if options.correct and report.no_chains is None:
                held, budget = model.starting_at(params=params), Budget(affordable_chains(target))
                chains, report.chains = run_chains(held, mixture, generator, budget, self.monitor)
                report.converged, report.mode_weights = report.chains.converged, [*chains.weights]
                # Chains that pass freely between all the modes also pass to those that were left.
                report.has_more_modes &= not (report.converged and len(chains.weights) == 1)
        if chains is None:
            check_gaussian(model, gaussians[0], params, generator)
        for draw in chains.draws[::4, -1] if chains else ():
            check_point(model, draw, params)
        modes = mixture if len(gaussians) > 1 else None
        return Result(gaussian=gaussians[0], report=report, mixture=modes, chains=chains), params

    def assess(self, target: Target, posterior: Any, params: Tensor) -> None:
        weights, report = log_weights(target, posterior, params, self.generator), self.report
        report.elbo, report.log_evidence = weights.mean().item(), log_mean(weights)
        squares = weights.softmax(0).square().sum().nan_to_num(math.inf).item()
        report.pareto_k, report.effective_share = pareto_k(weights), 1 / (len(weights) * squares)

    def _summits(self, target: Target, starts: Starts) -> list[Summit]:
        """The best Gaussian of each mode, the best first. A failed climb gets another."""
        summits: list[Summit] = []
        elbos, generator = self.report.candidates, self.generator

        def in_same_mode(gaussian: LowRankGaussian, params: Tensor) -> list[Summit]:
            if not summits:
                return []
            rows = torch.stack([torch.cat([each.gaussian.loc, each.params]) for each in summits])
            row = torch.cat([precise(gaussian.loc), precise(params)])
            is_apart = are_apart(joint_loss(target), rows, row).tolist()
            return [each for each, apart in zip(summits, is_apart, strict=True) if not apart]

        for name, start in starts.items():
            if any(each.is_converged for each in in_same_mode(*start)):
                continue
            if len(summits) == MOST_MODES:
                self.report.has_more_modes = elbos[name] > elbos[[*starts][0]] - NEGLIGIBLE_NATS
                break
            summit = calibrate(target, *start, self.options, generator, self.monitor)
            elbos[f"from {name}"] = summit.elbo
            rivals = in_same_mode(summit.gaussian, summit.params)
            summits = [each for each in summits if each not in rivals]
            summits.append(max([summit, *rivals], key=lambda each: each.elbo))
        summits.sort(key=lambda each: -each.elbo)
        if not summits[0].gaussian.stddev.isfinite().all():
            raise DivergenceError(
                "Every trajectory ended where the model's log density is NaN or infinite. "
                "Standardise the data, or start elsewhere with init_loc_fn."
            )
        gaussians, heights = [each.gaussian for each in summits], [each.elbo for each in summits]
        kept = without_relabellings(target, gaussians, heights, generator)
        self.report.relabellings += len(summits) - len(kept)
        return [summits[number] for number in kept]

    def _weighed(self, target: Target, summits: list[Summit], params: Tensor) -> list[Summit]:
        """The modes that hold mass, the heaviest first. Their shares of it go in the report."""
        masses = [0.0]
        if len(summits) > 1:
            ratios = (log_weights(target, s.gaussian, params, self.generator) for s in summits)
            masses = [log_mean(each) for each in ratios]
        first, *rest = sorted(range(len(summits)), key=lambda number: -masses[number])
        relative = {number: math.exp(masses[number] - masses[first]) for number in rest}
        kept = {first: 1.0} | {n: share for n, share in relative.items() if share > LEAST_WEIGHT}
        self.report.mode_weights = [share / sum(kept.values()) for share in kept.values()]
        return [summits[number] for number in kept]


def _in_own_dtype(target: Target, gaussian: LowRankGaussian) -> LowRankGaussian:
    """Refused if the model's dtype has too few values within an sd to stand for its draws."""
    gaussian = gaussian.to(target.start)
    loc = gaussian.loc
    if len(lost := (gaussian.stddev < 3 * torch.finfo(loc.dtype).eps * loc.abs()).nonzero()):
        raise ModelError(
            f"The posterior of {target.latents.layout.label(int(lost[0]))} is too narrow for "
            f"{loc.dtype} to resolve at its size. Centre the data, or give the model float64 data "
            "and priors."
        )
    floored_(gaussian.cov_diag, loc)
    return gaussian


def _why_no_chains(target: Target) -> str | None:
    if (refused := refusal(target)) is not None:
        return str(refused)
    if target.data.num_rows > MOST_ROWS:
        return (
            f"Markov chains would be slow on over {MOST_ROWS:,} rows, and did not run. To run "
            "them, call guide.correct() with the model's arguments."
        )
    return None

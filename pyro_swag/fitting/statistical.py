"""The recipe for statistical models.

Trajectories search for the modes, and SGD gives snapshots in the best. Each mode gets a calibrated
Gaussian and a weight. If those fail their check, Markov chains take over.
"""

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from ..core.errors import DivergenceError, ModelError
from ..core.estimators import estimate, floored_
from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.mixture import Mixture
from ..core.moments import RunningMoments
from ..models.target import Target, check_gaussian, check_point
from .calibration import Summit, calibrate, elbo_of
from .chains import Budget, check_all_rows, refusal, run_chains
from .check import Errors, check, needs_float64
from .curvature import find_mode, joint_loss, local_gaussian, loss_of
from .importance import affordable_draws, effective_share, log_mean, log_weights, pareto_k
from .monitor import Monitor
from .options import FitOptions
from .report import FitReport
from .result import Result
from .search import STEPS, are_apart, search, without_relabellings
from .snapshots import Descent, Walk

#: The trajectories that give snapshots side by side, where their noise is not a shared minibatch's.
COLLECTING_TRAJECTORIES = 16
#: A search that finds more modes than this has probably missed others.
MOST_MODES = 8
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
) -> tuple[Result, Tensor]:
    """The whole recipe. Without calibration it ends at the snapshots of one trajectory."""
    began, layout = time.perf_counter(), target.latents.layout
    RunningMoments(layout, options.rank, sketch=options.sketch).check_memory(target.start)
    check_all_rows(target)
    walk = Walk(target.start[None], target.params)
    saved = resume and Walk.from_state(resume, target.start)
    if saved and (saved.points.shape[1], len(saved.params)) == (target.size, target.params_size):
        walk = saved
    monitor.keep(walk)
    descent, report = Descent(target, options, generator, monitor), FitReport(False)
    # A trajectory that the user steers runs as published, with the search beside it.
    is_steered = not options.calibrate or any((options.lr, options.optim, options.schedule))
    starts: Starts = {}
    if options.calibrate:
        steps = None if is_steered else options.warmup_steps
        starts, report.relabellings = _searched(target, options, generator, monitor, steps)
    if walk.moments is None and is_steered:
        walk = _at_mode(target, descent.warm_up(walk), options, generator, monitor)
    elif walk.moments is None:
        best, params = starts["trajectory 1"]
        count = 1 if target.data.is_minibatch else COLLECTING_TRAJECTORIES
        points = best.loc.to(target.start).expand(count, -1)
        walk = Walk(points, params.to(target.start), STEPS if steps is None else steps)
        walk = _at_mode(
            target, walk, options, generator, monitor, elbo_of(target, best, params, 16)
        )
    local = local_gaussian(loss_of(target, walk.params), precise(walk.points[0]), generator)
    if walk.reached_mode and not is_steered:
        starts["trajectory 1"] = local, walk.params
    walk = descent.collect(walk, local)
    assert walk.moments is not None
    report.reached_mode, report.steps = walk.reached_mode, walk.step
    report.collection_seconds = time.perf_counter() - began
    if options.calibrate:
        starts["iterates"] = estimate(walk.moments, "swag"), walk.params
        result, params = _from_starts(target, starts, report, options, generator, monitor)
        return replace(result, moments=walk.moments), params
    check_point(target, walk.moments.mean, walk.params)
    report.converged = bool(walk.reached_mode)
    if isinstance(
        posterior := estimate(walk.moments, options.variant, options.scale), LowRankGaussian
    ):
        _assess(target, posterior, walk.params, report, generator)
    return Result(walk.moments, report=report), walk.params


@torch.no_grad()
def finish_from(
    given: LowRankGaussian,
    target: Target,
    options: FitOptions,
    generator: Generator,
    monitor: Monitor,
    resume: None = None,
) -> tuple[Result, Tensor]:
    """The recipe without snapshots, for a Gaussian that the user's own loop has made."""
    check_all_rows(target)
    report = FitReport(False)
    starts, report.relabellings = _searched(target, options, generator, monitor)
    starts = {"the guide": (given, target.params), **starts}
    return _from_starts(target, starts, report, options, generator, monitor)


class Mode(NamedTuple):
    point: Tensor
    params: Tensor
    is_reached: bool


@torch.no_grad()
def highest_mode(
    target: Target,
    generator: Generator,
    monitor: Monitor,
    steps: int | None = None,
    lr: float | None = None,
) -> Mode:
    """The highest mode that the search finds, or else where it ended, as down a funnel.

    With `lr`, one trajectory of Adam at that rate stands in for the search.
    """
    options, walk = FitOptions(warmup_steps=steps, lr=lr), Walk(target.start[None], target.params)
    if lr is None:
        row = search(target, generator, monitor, steps=steps, width=0)[0].rows[0].to(target.start)
        walk = Walk(row[None, : target.size], row[target.size :])
    else:
        walk = Descent(target, options, generator, monitor).warm_up(walk)
    walk = _at_mode(target, walk, options, generator, monitor)
    return Mode(walk.points[0], walk.params, bool(walk.reached_mode))


def main_gaussian(
    target: Target, generator: Generator, monitor: Monitor, rank: int
) -> tuple[LowRankGaussian, Tensor, bool]:
    """The heaviest mode's Gaussian, the model's parameters, and whether calibration converged."""
    result, params = fit_statistical(target, FitOptions(rank, check=False), generator, monitor)
    assert result.gaussian is not None and result.report is not None
    return result.gaussian, params, result.report.converged


def _searched(
    target: Target,
    options: FitOptions,
    generator: Generator,
    monitor: Monitor,
    steps: int | None = None,
) -> tuple[Starts, int]:
    count = None if options.restarts is None else options.restarts + 1
    ends, relabellings = search(
        target, generator, monitor, count=count, steps=steps, width=options.init_scale
    )
    return {f"trajectory {n + 1}": ends.gaussian(n) for n in range(len(ends.rows))}, relabellings


def _at_mode(
    target: Target,
    walk: Walk,
    options: FitOptions,
    generator: Generator,
    monitor: Monitor,
    elbo: float | None = None,
) -> Walk:
    """`walk` at the mode, unless the way there leads from the mass that `elbo` speaks for."""
    if not options.find_mode or walk.reached_mode is not None:
        return walk
    size = target.size

    def is_astray(local: LowRankGaussian) -> bool:
        there = LowRankGaussian.diagonal(local.loc[:size], local.curvature[:size].rsqrt())
        return elbo is not None and elbo_of(target, there, local.loc[size:], 16) < elbo - 3

    mode = find_mode(
        target, torch.cat([walk.points[0], walk.params]), generator, monitor, is_astray
    )
    if mode is not None:
        walk = replace(walk, points=mode[:size].expand_as(walk.points), params=mode[size:])
    monitor.keep(walk := replace(walk, reached_mode=mode is not None))
    return walk


def _from_starts(
    model: Target,
    starts: Starts,
    report: FitReport,
    options: FitOptions,
    generator: Generator,
    monitor: Monitor,
) -> tuple[Result, Tensor]:
    """Calibrate, weigh, check and correct. `report` is filled in on the way."""
    report.candidates = {name: elbo_of(model, *start, 32) for name, start in starts.items()}
    starts = dict(sorted(starts.items(), key=lambda item: -report.candidates[item[0]]))
    is_rough = needs_float64(model, *next(iter(starts.values())), generator)
    target = model.in_float64() if is_rough else model
    summits = _summits(target, starts, report, options, generator, monitor)
    summits, report.mode_weights = _weighed(target, summits, generator)
    main, params = summits[0], summits[0].params.to(model.start)
    gaussians = [_in_own_dtype(model, summit) for summit in summits]
    mixture = Mixture(gaussians, report.mode_weights)
    report.converged = report.calibration_converged = all(summit.is_converged for summit in summits)
    report.calibration = "dense" if main.is_dense else "subspace"
    _assess(target, mixture, params, report, generator)
    if options.check and not target.data.is_random:
        found = [check(target, each.gaussian, each.params, generator, monitor) for each in summits]
        _record(found, report)
    chains = None
    if options.check and report.verdict != "passed":
        report.no_chains = _why_no_chains(target)
        if options.correct and report.no_chains is None:
            held = model.starting_at(params=params)
            chains, report.chains = run_chains(held, mixture, generator, Budget(), monitor)
            report.converged, report.mode_weights = report.chains.converged, list(chains.weights)
    if chains is None:
        check_gaussian(model, gaussians[0], params, generator)
    else:
        for draw in chains.draws[::4, -1]:
            check_point(model, draw, params)
    modes = mixture if len(gaussians) > 1 else None
    return Result(gaussian=gaussians[0], report=report, mixture=modes, chains=chains), params


def _summits(
    target: Target,
    starts: Starts,
    report: FitReport,
    options: FitOptions,
    generator: Generator,
    monitor: Monitor,
) -> list[Summit]:
    """The best Gaussian of each mode, the best first. A mode gets a second climb if one fails."""
    summits: list[Summit] = []
    loss, passes = joint_loss(target), options.calibration_passes

    def in_same_mode(gaussian: LowRankGaussian, params: Tensor) -> list[Summit]:
        if not summits:
            return []
        rows = torch.stack([torch.cat([each.gaussian.loc, each.params]) for each in summits])
        is_apart = are_apart(
            loss, rows, precise(torch.cat([gaussian.loc, params.to(gaussian.loc)]))
        )
        return [each for each, apart in zip(summits, is_apart.tolist(), strict=True) if not apart]

    for name, start in starts.items():
        if any(each.is_converged for each in in_same_mode(*start)):
            continue
        if len(summits) == MOST_MODES:
            report.has_more_modes = True
            break
        summit = calibrate(
            target, *start, generator, rank=options.rank, max_passes=passes, monitor=monitor
        )
        report.candidates[f"from {name}"] = summit.elbo
        rivals = in_same_mode(summit.gaussian, summit.params)
        summits = [each for each in summits if not any(each is rival for rival in rivals)]
        summits.append(max([summit, *rivals], key=lambda each: each.elbo))
    summits.sort(key=lambda each: -each.elbo)
    if not summits[0].gaussian.stddev.isfinite().all():
        raise DivergenceError(
            "Every trajectory ended where the model's log density is NaN or infinite. Standardise "
            "the data, or start elsewhere with init_loc_fn."
        )
    gaussians, heights = [each.gaussian for each in summits], [each.elbo for each in summits]
    kept = without_relabellings(target, gaussians, heights, generator)
    report.relabellings += len(summits) - len(kept)
    # The model can hold only one value of its own parameters, and so only one mode.
    return [summits[number] for number in (kept[:1] if target.params_size else kept)]


def _weighed(
    target: Target, summits: list[Summit], generator: Generator
) -> tuple[list[Summit], list[float]]:
    """The modes that hold mass, the heaviest first, and their shares of it."""
    if len(summits) == 1:
        return summits, [1.0]
    count = affordable_draws(target)
    masses = [
        log_mean(log_weights(target, s.gaussian, s.params, count, generator)) for s in summits
    ]
    order = sorted(range(len(summits)), key=lambda number: -masses[number])
    relative = [math.exp(masses[number] - masses[order[0]]) for number in order]
    relative = [1.0, *(share for share in relative[1:] if share > LEAST_WEIGHT)]
    return [summits[n] for n in order[: len(relative)]], [r / sum(relative) for r in relative]


def _in_own_dtype(target: Target, summit: Summit) -> LowRankGaussian:
    """Refused if the model's dtype has too few values within an sd to stand for its draws."""
    gaussian = summit.gaussian.to(target.start)
    loc = gaussian.loc
    if len(lost := (gaussian.stddev < 3 * torch.finfo(loc.dtype).eps * loc.abs()).nonzero()):
        raise ModelError(
            f"The posterior of {target.latents.layout.label(int(lost[0]))} is too narrow for "
            f"{loc.dtype} to resolve at its size. Centre the data, or give the model float64 data "
            "and priors."
        )
    floored_(gaussian.cov_diag, loc)
    return gaussian


def _assess(
    target: Target, posterior: Any, params: Tensor, report: FitReport, generator: Generator
) -> None:
    weights = log_weights(target, posterior, params, affordable_draws(target), generator)
    report.elbo, report.log_evidence = weights.mean().item(), log_mean(weights)
    report.pareto_k, report.effective_share = pareto_k(weights), effective_share(weights)


def _record(found: list[dict[str, Errors] | None], report: FitReport) -> None:
    """Each site's worst errors over the modes."""
    worst: dict[str, Errors] = {}
    for name, errors in (item for sites in filter(None, found) for item in sites.items()):
        worst[name] = max(errors, worst.get(name, errors), key=lambda e: (e.is_suspect, e.severity))
    suspects = [name for name, errors in worst.items() if errors.is_suspect]
    report.suspect_sites = sorted(suspects, key=lambda name: -worst[name].severity)
    report.site_errors = {name: [errors.shift, errors.ratio] for name, errors in worst.items()}
    report.checked = bool(suspects) or None not in found


def _why_no_chains(target: Target) -> str | None:
    if (refused := refusal(target)) is not None:
        return str(refused)
    if target.data.num_rows > MOST_ROWS:
        return (
            f"Markov chains would be slow on over {MOST_ROWS:,} rows, and did not run. To run "
            "them, call guide.correct() with the model's arguments."
        )
    return None

"""Running a recipe, with checkpoints and Ctrl-C."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import warn
from ..core.layout import FlatLayout
from ..core.mixture import Mixture
from ..core.moments import RunningMoments
from ..core.randomness import spawn_generator
from ..models.architecture import is_network
from ..models.contexts import full_precision
from ..models.target import Target
from .monitor import Monitor, Progress
from .network_recipe import fit_network
from .options import FitOptions
from .report import FitReport
from .result import Result, Unfinished
from .statistical import fit_statistical


def recipe_name(target: Target, options: FitOptions) -> str:
    """``"network"`` or ``"statistical"``."""
    if options.recipe != "auto":
        return options.recipe
    return "network" if is_network(target) else "statistical"


def run_recipe(
    target: Target,
    options: FitOptions,
    began: float,
    earlier: Result | None = None,
    save: Callable[[Result, Tensor], None] | None = None,
    **extra: Any,
) -> tuple[Result, Tensor]:
    """The guide's result, which Ctrl-C leaves unfinished, and the model's own flat parameters.

    It changes neither the guide nor the model.

    Args:
        options: They must name the recipe, which also gets the `extra` arguments.
        began: When the work began, by `time.perf_counter`.
        earlier: If this is an unfinished fit of the same data, the recipe goes on from it.
        save: Writes a checkpoint.
    """
    fingerprint, resume = cache(target.data.fingerprint), None
    if earlier and earlier.unfinished and earlier.report:
        if earlier.moments is not None:
            target.visible.layout.check_same(earlier.moments.layout)
        is_same = earlier.unfinished.fingerprint in (fingerprint(), _format_1_fingerprint(target))
        if is_same and earlier.report.recipe == options.recipe:
            resume = earlier.unfinished.state
        else:
            warn("The unfinished fit was on other data or another model, so it starts afresh.")

    def for_guide(result: Result, params: Tensor) -> tuple[Result, Tensor]:
        report: Any = result.report
        report.recipe, report.source = options.recipe, result.source
        report.fallback, report.num_snapshots = target.fallback, result.num_snapshots
        report.seconds = time.perf_counter() - began
        return _visible(target, result), params

    def unfinished(progress: Progress) -> tuple[Result, Tensor]:
        report = FitReport(False, steps=progress.step, interrupted=True)
        state = Unfinished(progress.state(), fingerprint())
        return for_guide(Result(progress.moments, report=report, unfinished=state), progress.params)

    recipe: Any = fit_network if options.recipe == "network" else fit_statistical
    with tqdm(disable=not options.progress) as bar, full_precision():
        keep = (lambda progress: save(*unfinished(progress))) if save else None
        monitor = Monitor(bar, keep, options.checkpoint_every)
        try:
            return for_guide(*recipe(target, options, spawn_generator(), monitor, resume, **extra))
        except KeyboardInterrupt:
            if monitor.latest is None:
                raise
            return unfinished(monitor.latest)


def _format_1_fingerprint(target: Target) -> list[float] | None:
    """Such a checkpoint knows the sum of each tensor. Of a loader it knows too little."""
    if target.data.arguments.is_loader:
        return None
    tensors = target.data.arguments.first().tensors()
    return [float(f"{t.detach().cpu().double().nansum().item():.6g}") for t in tensors]


def _visible(target: Target, result: Result) -> Result:
    """The result without the latents that are hidden from the guide, which come last."""
    layout, modes, chains = target.visible.layout, result.mixture, result.chains
    if layout.size == target.size:
        return result
    return replace(
        result,
        moments=result.moments and _leading(result.moments, layout),
        gaussian=result.gaussian and target.marginal(result.gaussian),
        mixture=modes and Mixture([*map(target.marginal, modes.components)], modes.weights),
        chains=chains and chains.leading(layout.size),
    )


def _leading(moments: RunningMoments, layout: FlatLayout) -> RunningMoments:
    part = RunningMoments(layout, moments.rank, sketch=moments.sketch)
    if moments.count and moments.trace.is_whole:
        rows = moments.trace.values()[:, : layout.size]
        part.trace.rows, part.trace.stride = list(part.trace.probe(rows)), moments.trace.stride
    state: dict = moments.state() | {"layout": layout.state(), "trace": part.trace.state()}
    cut = {key: state[key][..., : layout.size] for key in ("mean", "squares", "rows")}
    return RunningMoments.from_state(state | cut)

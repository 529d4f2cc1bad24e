"""Running a recipe, with checkpoints and Ctrl-C."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Generator, Tensor
from tqdm.auto import tqdm

from ..core.errors import warn
from ..core.gaussian import spawn_generator
from ..core.layout import FlatLayout
from ..core.mixture import Empirical, Mixture
from ..core.moments import RunningMoments
from ..models.architecture import is_network
from ..models.contexts import full_precision
from ..models.target import Target
from .monitor import Monitor, Progress
from .options import FitOptions
from .report import FitReport
from .result import Result, Unfinished

#: Gives a result over all the target's latents, and the flat values of the model's own parameters.
#: Its last argument is the `Progress.state` to go on from, if there is one.
Recipe = Callable[
    [Target, FitOptions, Generator, Monitor, dict[str, Any] | None], tuple[Result, Tensor]
]


def recipe_name(target: Target, options: FitOptions) -> str:
    """``"network"`` or ``"statistical"``."""
    if options.recipe != "auto":
        return options.recipe
    return "network" if is_network(target) else "statistical"


class Run:
    """One run of a recipe. It changes neither the guide nor the model.

    Args:
        name: What the report calls the recipe.
        began: When the work began, by `time.perf_counter`.
        save: Writes a checkpoint of a result and the flat parameters that go with it.
    """

    def __init__(
        self,
        name: str,
        target: Target,
        options: FitOptions,
        began: float,
        save: Callable[[Result, Tensor], None] | None = None,
    ) -> None:
        self.name, self.target, self.options = name, target, options
        self._began, self._save = began, save

    def __call__(self, recipe: Recipe, earlier: Result | None = None) -> tuple[Result, Tensor]:
        """The guide's result, and the model's own parameters. It goes on from `earlier` if it can.

        After Ctrl-C the result is unfinished.
        """
        options, resume = self.options, earlier and self._resumable(earlier)
        with tqdm(disable=not options.progress) as bar, full_precision():
            monitor = Monitor(bar, self._save and self._checkpoint, options.checkpoint_every)
            try:
                result, params = recipe(self.target, options, spawn_generator(), monitor, resume)
            except KeyboardInterrupt:
                if monitor.latest is None:
                    raise
                return self._unfinished(monitor.latest), monitor.latest.params
        return self._for_guide(result), params

    def _resumable(self, earlier: Result) -> dict[str, Any] | None:
        target, unfinished = self.target, earlier.unfinished
        if unfinished is None or earlier.report is None:
            return None
        if earlier.moments is not None:
            target.visible.layout.check_same(earlier.moments.layout)
        fingerprints = (self._fingerprint, _version_1_fingerprint(target))
        if earlier.report.recipe == self.name and unfinished.fingerprint in fingerprints:
            return unfinished.state
        warn("The unfinished fit was on other data or another model, so this one starts afresh.")
        return None

    @cached_property
    def _fingerprint(self) -> Any:
        return self.target.data.fingerprint()

    def _checkpoint(self, progress: Progress) -> None:
        if self._save is not None:
            self._save(self._unfinished(progress), progress.params)

    def _unfinished(self, progress: Progress) -> Result:
        report = FitReport(False, steps=progress.step, interrupted=True)
        unfinished = Unfinished(progress.state(), self._fingerprint)
        return self._for_guide(Result(progress.moments, report=report, unfinished=unfinished))

    def _for_guide(self, result: Result) -> Result:
        """With the report completed, and without the latents that are hidden from the guide."""
        target, layout = self.target, self.target.visible.layout
        assert result.report is not None
        report = replace(
            result.report,
            recipe=self.name,
            source=result.source,
            num_snapshots=result.num_snapshots,
            seconds=time.perf_counter() - self._began,
            fallback=target.fallback,
        )
        if layout.size == target.size:
            return replace(result, report=report)
        chains = result.chains
        return replace(
            result,
            report=report,
            moments=result.moments and _leading(result.moments, layout),
            gaussian=result.gaussian and target.marginal(result.gaussian),
            mixture=result.mixture and self._marginal(result.mixture),
            chains=chains and replace(chains, draws=chains.draws[..., : layout.size].clone()),
        )

    def _marginal(self, part: Any) -> Any:
        if isinstance(part, Mixture):
            return Mixture([self._marginal(each) for each in part.components], part.weights)
        if isinstance(part, Empirical):
            return Empirical(part.points[:, : self.target.visible.layout.size].clone())
        return self.target.marginal(part)


def _version_1_fingerprint(target: Target) -> list[float] | None:
    """A version 1 checkpoint knows the sum of each tensor. Of a loader it knows too little."""
    if target.data.arguments.is_loader:
        return None
    tensors = target.data.arguments.first().tensors()
    return [float(f"{t.detach().cpu().double().nansum().item():.6g}") for t in tensors]


def _leading(moments: RunningMoments, layout: FlatLayout) -> RunningMoments:
    """The moments of the first tensors alone."""
    if layout.size == moments.layout.size:
        return moments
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

"""Running a recipe from a state to a result, with checkpoints and Ctrl-C."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import warn
from ..core.gaussian import spawn_generator
from ..core.layout import FlatLayout
from ..core.moments import RunningMoments
from ..models.contexts import full_precision
from ..models.target import Target
from .monitor import Monitor
from .options import FitOptions
from .recipes import Recipe
from .report import FitReport
from .result import Result, Unfinished
from .state import FitState, Info


class Run:
    """One run of a recipe. It changes neither the guide nor the model.

    Args:
        began: When the work began, by `time.perf_counter`.
        save: Writes a checkpoint of a result and the flat parameters that go with it.
    """

    def __init__(
        self,
        recipe: Recipe,
        target: Target,
        options: FitOptions,
        began: float,
        save: Callable[[Result, Tensor], None] | None = None,
    ) -> None:
        self.recipe, self.target, self.options = recipe, target, options
        self._began, self._save = began, save
        self._info: Info = {"recipe": recipe.name}

    def start(self, earlier: Result) -> FitState:
        """Where `earlier` left off if it is an unfinished fit of this target, else the start."""
        target, unfinished = self.target, earlier.unfinished
        fresh = FitState(target.start, target.params)
        if unfinished is None or earlier.report is None:
            return fresh
        state = unfinished.state
        if state.moments is not None:
            target.latents.layout.check_same(state.moments.layout)
        is_same = (
            earlier.report.recipe == self.recipe.name
            and (len(state.point), len(state.params)) == (target.size, target.params_size)
            and unfinished.fingerprint in (self._fingerprint, _version_1_fingerprint(target))
        )
        if not is_same:
            warn(
                "The unfinished fit was on other data or another model, so this one starts afresh."
            )
            return fresh
        return replace(
            state, point=state.point.to(fresh.point), params=state.params.to(fresh.point)
        )

    def __call__(self, state: FitState) -> tuple[Result, Tensor]:
        """The result, and the values of the model's own parameters that go with it."""
        options, generator = self.options, spawn_generator()
        with tqdm(disable=not options.progress) as bar, full_precision():
            monitor = Monitor(bar, self._save and self._checkpoint, options.checkpoint_every)
            monitor.keep(state)
            try:
                for stage in self.recipe.stages:
                    before = state
                    state, info = stage(self.target, state, generator, options, monitor)
                    self._info |= info
                    has_collected = state.moments is not before.moments
                    if has_collected:
                        self._info["collection_seconds"] = time.perf_counter() - self._began
                    monitor.keep(state, is_due=has_collected)
            except KeyboardInterrupt:
                state = monitor.latest or state
                return self._unfinished(state), state.params
        return self._result(state), state.params

    @cached_property
    def _fingerprint(self) -> Any:
        return self.target.data.fingerprint()

    def _checkpoint(self, state: FitState) -> None:
        if self._save is not None:
            self._save(self._unfinished(state), state.params)

    def _unfinished(self, state: FitState) -> Result:
        result = self._result(state, converged=False, interrupted=True)
        resumable = replace(state, gaussian=None, serving=None, plan=None)
        return replace(result, unfinished=Unfinished(resumable, self._fingerprint))

    def _result(self, state: FitState, **overrides: Any) -> Result:
        target = self.target
        fields: Info = {
            "converged": bool(state.reached_mode),
            "reached_mode": state.reached_mode,
            "num_snapshots": state.moments.count if state.moments else 0,
            "steps": state.step,
            "seconds": time.perf_counter() - self._began,
            "compile_seconds": target.compile_seconds,
            "fallback": target.fallback,
        }
        return Result(
            state.moments and _leading(state.moments, target.visible.layout),
            state.gaussian and target.marginal(state.gaussian),
            FitReport(**fields | self._info | overrides),
            serving=state.serving,
        )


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

"""SWAG as a Pyro autoguide."""

import copy
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, Self

import pyro
import torch
from pyro import distributions as dist
from torch import Tensor

from ..core.errors import NotFittedError, SWAGError, warn
from ..core.estimators import LABELS, estimate
from ..core.files import PathLike
from ..core.gaussian import LowRankGaussian
from ..core.moments import RunningMoments
from ..core.persistent import Persistent
from ..fitting.options import FitOptions
from ..fitting.problem import Problem
from ..fitting.report import FitReport
from ..models.initialization import init_near_prior
from ..models.params import FittedParams
from ..models.sites import Model, init_to_known
from .estimate import Estimate
from .fit_run import FitRun
from .flat_guide import picklable_or_none
from .refinable import RefinableGuide

_UNFITTED_SCALE = 0.1
_SAVED_OPTIONS = ("rank", "calibrate", "variant", "scale", "sketch")


class AutoSWAG(RefinableGuide, Persistent):
    """A Gaussian guide fitted to the iterates of SGD, with its width calibrated from gradients.

    ``AutoSWAG(model).fit(*args)`` needs no options. The posterior is a
    `LowRankMultivariateNormal` over the flat unconstrained latents.

    Args:
        model: A Pyro model with continuous latents of fixed shapes.
        rank: How many deviations to keep. Calibration gives a model with up to 256 latents, or up
            to `rank`, all its correlations; up to 768, it does so where that helps.
        calibrate: False gives the published estimator, whose width depends on the learning rate.
            True by default, unless `variant` or `scale` asks for a published estimator.
        init_loc_fn: Where to start; any of Pyro's initialisation strategies.
        variant: ``"swag"``, ``"diagonal"``, ``"low_rank"``, ``"swa"`` or ``"empirical"``.
        scale: Multiplies the published estimator's covariance.
        sketch: Summarise the whole trajectory by Frequent Directions, in ``2 * rank`` rows.
        lr: Run Adam, or `optim`, at this rate. By default the warm-up is Adam, and collection
            is SGD at the constant rates of Mandt, Hoffman and Blei (2017).
        optim: A Pyro optimiser or scheduler, or a function from a list of parameters to a torch
            optimiser.
        schedule: Maps the step number, warm-up included, to a factor on the learning rate.
        precondition: Whether the automatic rate is one for each whitened coordinate, or a single
            rate for the latents as they are.
        warmup_steps: SGD steps before the search for the mode.
        find_mode: Whether to end the warm-up with L-BFGS on all the data.
        num_snapshots: How many snapshots to collect.
        every: Steps between snapshots; by default 5 to 25, more for slower rates.
        calibration_passes: The most passes that calibration may take to settle.
        compile: Compile the gradient with torch's inductor. That takes tens of seconds, and pays
            for long runs.
        checkpoint: A file to save to during `fit`, and to continue from if it holds an
            unfinished fit.
        checkpoint_every: Steps between checkpoints.
        progress: Whether to show a progress bar.
    """

    _kind = "AutoSWAG"
    _shared_by_copies = (*RefinableGuide._shared_by_copies, "options")

    def __init__(
        self,
        model: Model,
        rank: int = 20,
        *,
        recipe: str = "auto",
        calibrate: bool | None = None,
        init_loc_fn: Callable = init_near_prior,
        variant: str = "swag",
        scale: float = 1.0,
        sketch: bool = False,
        lr: float | None = None,
        optim: Any = None,
        schedule: Callable[[int], float] | None = None,
        precondition: bool = True,
        warmup_steps: int = 500,
        find_mode: bool = True,
        num_snapshots: int = 200,
        every: int | None = None,
        calibration_passes: int = 40,
        check: bool = True,
        epochs: int | None = None,
        batch_size: int | None = None,
        validation: Any = None,
        compile: bool = False,
        checkpoint: PathLike | None = None,
        checkpoint_every: int = 1000,
        progress: bool = True,
    ) -> None:
        if calibrate is None:
            calibrate = variant == "swag" and scale == 1
        given = locals()
        options = FitOptions(**{field.name: given[field.name] for field in fields(FitOptions)})
        super().__init__(model, init_loc_fn)
        self.options = options
        self.estimate = Estimate()
        self._published: Any = None
        self._last_warning = ""
        #: While True, the guide is a point mass at the iterate, for `SWAGInference` to move.
        self.is_stepping = False

    @property
    def moments(self) -> RunningMoments | None:
        return self.estimate.moments

    @property
    def num_snapshots(self) -> int:
        return self.moments.count if self.moments else 0

    @property
    def report(self) -> FitReport | None:
        """What the last `fit` or `calibrate` did; None before either."""
        return self.estimate.report

    @property
    def fit_seconds(self) -> float | None:
        return self.report.seconds if self.report else None

    @property
    def label(self) -> str:
        """The estimator's name in tables."""
        if self.report and self.report.calibration != "none":
            temperature = self.report.temperature
            return f"SWAG (calibrated{f', T={temperature:g}' * (temperature != 1)})"
        return f"{LABELS[self.options.variant]} (uncalibrated)"

    def fit(self, *args: Any, **kwargs: Any) -> Self:
        """Warm up, collect snapshots and calibrate. Returns the guide.

        Takes the model's arguments, or one loader or list of them. If the model treats each of
        a loader's batches as all the data, its likelihood is scaled up to the loader's size.

        Ctrl-C keeps the snapshots so far, and the next call continues from them. An error leaves
        the guide as it was.
        """
        began, path = time.perf_counter(), self.options.checkpoint
        model, init = self._source
        problem = Problem.of(model, init, args, kwargs, self.options.compile)
        resumed = self.estimate.progress
        if path is not None and os.path.exists(path):
            resumed = AutoSWAG(model).load(path).estimate.progress or resumed
        if resumed is not None:
            problem.potential.latents.layout.check_same(resumed.moments.layout)

        def checkpoint(unfinished: Estimate) -> None:
            if path is not None:
                twin = AutoSWAG(model)
                twin.options = self.options
                twin._commit(problem, unfinished)
                twin.save(path)

        run = FitRun(problem, self.options, began)
        self._commit(problem, run.fit(copy.deepcopy(resumed), checkpoint))
        if path is not None:
            self.save(path)
        return self

    def calibrate(self, *args: Any, **kwargs: Any) -> Self:
        """Set the mean and width from gradients, starting from the snapshots' Gaussian.

        Takes what `fit` takes, and needs all the data. Returns the guide.
        """
        began = time.perf_counter()
        if self.moments is None or self.latents is None:
            raise NotFittedError("There are no snapshots to calibrate. Run SWAGInference first.")
        iterates = estimate(self.moments, "swag")
        model, init = self._source
        problem = Problem.of(model, init_to_known(self._neighbours(), init), args, kwargs)
        problem.latents.layout.check_same(self.latents.layout)
        options = replace(self.options, calibrate=True, variant="swag", scale=1.0)
        report = FitReport(False, num_snapshots=self.num_snapshots, steps=self.estimate.steps)
        if self.report is not None:
            report.seconds, report.steps = self.report.seconds, self.report.steps
        gaussian = FitRun(problem, options, began).calibrate(iterates, report)
        self._commit(problem, replace(self.estimate, gaussian=gaussian, report=report))
        return self

    def variant(self, name: str, scale: float = 1.0) -> "AutoSWAG":
        """A new guide that reads the same snapshots as a published estimator, uncalibrated."""
        if self.moments is None:
            raise NotFittedError("There are no snapshots yet. Call fit() first.")
        options = replace(self.options, calibrate=False, variant=name, scale=scale, checkpoint=None)
        twin = copy.deepcopy(self)
        twin.options = options
        report = self.report and FitReport(
            bool(self.report.reached_mode),
            self.report.reached_mode,
            num_snapshots=self.num_snapshots,
            steps=self.report.steps,
            seconds=self.report.collection_seconds or self.report.seconds,
        )
        twin._replace_estimate(Estimate(twin.moments, report=report))
        return twin

    def potential(self, *args: Any, **kwargs: Any) -> Callable[[Tensor], Tensor]:
        """The negative log joint on these data, as a function of the flat unconstrained latents."""
        model, init = self._source
        problem = Problem.of(model, init_to_known(self._neighbours(), init), args, kwargs)
        rest = problem.potential.start[problem.latents.layout.size :]
        return lambda point: problem.potential.value(torch.cat([point.to(rest), rest]))

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self.is_stepping:
            return super().sample_latent(*args, **kwargs)
        assert self.estimate.iterate is not None
        self._declare("iterate", self.estimate.iterate)
        point = dist.Delta(self.estimate.iterate, event_dim=1)
        return pyro.sample(f"_{self._pyro_name}_latent", point, infer={"is_auxiliary": True})

    def start_stepping(self, *args: Any, **kwargs: Any) -> None:
        """Give `SWAGInference` an iterate to move: the current one, else the mean or the start."""
        if self.moments is None and self.estimate.iterate is None:
            self._setup_prototype(*args, **kwargs)  # An earlier call may have left out the data.
            self._replace_estimate(Estimate())
        latents = self.prepare(*args, **kwargs)
        if self.estimate.iterate is None:
            start = self.loc if self.num_snapshots > 1 else latents.initial()
            moments = RunningMoments(latents.layout, self.options.rank, sketch=self.options.sketch)
            moments.check_memory(start)
            self._replace_estimate(Estimate(moments, iterate=start.requires_grad_()))

    def collect(self) -> None:
        """Add the iterate of a `SWAGInference` loop as a snapshot."""
        if self.estimate.iterate is None or self.moments is None:
            raise NotFittedError("There is no iterate to collect. Take a SWAGInference step first.")
        self._published = None
        self.moments.update(
            [*self.moments.layout.unflatten(self.estimate.iterate.detach()).values()]
        )
        if self.estimate.gaussian is not None or self._parameters or self.report:
            self._replace_estimate(replace(self.estimate, gaussian=None, report=None))

    def _base_posterior(self) -> Any:
        if self.estimate.gaussian is not None:
            return self.estimate.gaussian
        if self._published is None:
            self._published = self._from_snapshots()
        return self._published

    def _from_snapshots(self) -> Any:
        assert self.latents is not None
        options = self.options
        if self.moments is not None and self.moments.count:
            published = estimate(self.moments, options.variant, options.scale)
            if options.calibrate and self.report is None:
                self._warn_once(
                    "The guide's width is that of the iterates, which depends on the learning rate "
                    "and can be far too narrow. Call calibrate() with the data, or make the guide "
                    "with calibrate=False to keep the published estimator."
                )
            return published
        self._warn_once(
            "This AutoSWAG guide is not fitted, so its draws are not from the posterior. Call "
            "guide.fit(*args), or train it with SWAGInference past its start step."
        )
        iterate = self.estimate.iterate
        loc = self.latents.initial() if iterate is None else iterate.detach().clone()
        rows = loc.new_zeros(min(options.rank, len(loc)), len(loc))
        return LowRankGaussian(loc, rows, torch.full_like(loc, _UNFITTED_SCALE**2))

    def _warn_once(self, message: str) -> None:
        if self._last_warning != message:
            warn(message)
            self._last_warning = message

    def _check_params(self) -> None:
        if not self.is_stepping:
            super()._check_params()

    def _neighbours(self) -> dict[str, Tensor]:
        """The medians of the other parts of an `AutoGuideList`, where they have any."""
        values: dict[str, Tensor] = {}
        master: Any = self.master
        for part in master() if master is not None else ():
            if part is not self and part.prototype_trace is not None and hasattr(part, "median"):
                with suppress(NotImplementedError, TypeError, SWAGError):
                    values.update(part.median())
        return values

    def _commit(self, problem: Problem, result: Estimate) -> None:
        self._adopt(problem.latents)
        self.fitted_params, self._is_unchecked = FittedParams(problem.potential.params), False
        self._replace_estimate(result)

    def _replace_estimate(self, result: Estimate) -> None:
        self._forget_refinement()
        self.estimate, self._published, self._last_warning = result, None, ""

    def _follow(self, like: Tensor) -> None:
        self.estimate.move_to(like)
        self._replace_estimate(self.estimate)

    def _state(self) -> dict[str, Any]:
        if self.latents is None:
            return {"latents": None}
        current = self.estimate
        if self._parameters and self.get_posterior() is not self._base_posterior():
            current = replace(current, gaussian=self.get_posterior())
        return {
            "latents": self.latents.state(),
            "params": self.fitted_params.state(),
            "options": {name: getattr(self.options, name) for name in _SAVED_OPTIONS},
            **current.state(),
        }

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        if state["latents"] is None:
            return lambda: self._replace_estimate(Estimate())
        commit_latents = self._load_latents(state, torch.device("cpu"))
        loaded, options = Estimate.from_state(state), replace(self.options, **state["options"])

        def commit() -> None:
            commit_latents()
            self.options = options
            self._replace_estimate(loaded)

        return commit

    def __getstate__(self) -> dict[str, Any]:
        kept = {
            name: picklable_or_none(getattr(self.options, name)) for name in ("optim", "schedule")
        }
        return {**super().__getstate__(), "options": replace(self.options, **kept)}

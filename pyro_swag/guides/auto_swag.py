"""SWAG as a Pyro autoguide."""

import copy
import time
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ..core.errors import NotFittedError, warn
from ..core.estimators import LABELS
from ..core.files import PathLike, Persistent, check_writable, read_state, write_state
from ..core.moments import RunningMoments
from ..core.threads import one_at_a_time, uninterrupted
from ..fitting.options import INITIAL_SCALE, FitOptions
from ..fitting.report import FitReport
from ..fitting.result import Result
from ..fitting.run import recipe_name, run_recipe
from ..models.params import FittedParams
from ..models.serving import Serving
from ..models.sites import Latents, Model, init_near_prior, is_users_choice, unblocked
from ..models.target import Target
from .corrected import CorrectedGuide, fitted_target
from .trainable import TrainableGuide

_SAVED_OPTIONS = ("rank", "calibrate", "variant", "scale", "sketch")


class AutoSWAG(TrainableGuide, Persistent):
    """A guide fitted by trajectories of SGD, which checks and corrects its own error bars.

    ``AutoSWAG(model).fit(*args)`` needs no options. The guide also learns under stock `SVI`, in
    place of `AutoNormal`. `get_posterior` gives its main `LowRankMultivariateNormal`, over the flat
    unconstrained latents. Its draws come from that, from a weighted mixture or from Markov chains,
    as ``report.source`` says.

    Args:
        model: A Pyro model with continuous latents of fixed shapes.
        rank: How many deviations to keep. Calibration gives a model with up to 256 latents, or up
            to `rank`, all its correlations; up to 768, it does so where that helps.
        recipe: ``"statistical"`` sets the width from gradients, and ``"network"`` chooses it on
            held-out rows. ``"auto"`` looks at what the model computes.
        calibrate: False gives the published estimator, whose width depends on the learning rate.
            True by default, unless `variant` or `scale` asks for a published estimator.
        init_loc_fn: Where to start; any of Pyro's initialisation strategies.
        init_scale: The standard deviation that the guide starts with.
        variant: ``"swag"``, ``"diagonal"``, ``"low_rank"``, ``"swa"`` or ``"empirical"``.
        scale: Multiplies the published estimator's covariance.
        sketch: Summarise the whole trajectory by Frequent Directions, in ``2 * rank`` rows.
        lr: Run Adam, or `optim`, at this rate. By default the recipe chooses its own rates.
        optim: A Pyro optimiser or scheduler, or a function from a list of parameters to a torch
            optimiser.
        schedule: Maps the step number, warm-up included, to a factor on the learning rate.
        precondition: Whether the statistical recipe has a rate for each whitened coordinate, or
            a single rate for the latents as they are.
        warmup_steps: SGD steps before collection. The statistical recipe takes 150, or 500 if
            you steer it with `lr`, `optim`, `schedule` or ``calibrate=False``.
        find_mode: Whether the statistical recipe ends its warm-up with L-BFGS on all the data.
        num_snapshots: How many snapshots to collect; 200 in the statistical recipe.
        every: Steps between snapshots; 5 to 25 in the statistical recipe.
        calibration_passes: The most passes that calibration may take to converge.
        check: Whether the statistical recipe checks its error bars with short Markov chains.
        correct: Whether it goes on to long chains, and serves their draws, if that check fails.
        restarts: How many trajectories to run beside the first. The statistical recipe runs 31, and
            128 more if they find many modes. With 0 there is one trajectory, and so one mode.
        epochs: The network recipe's budget, in passes over the training rows.
        batch_size: The rows in each minibatch that the network recipe cuts from whole tensors.
        validation: The model's arguments as a tuple, or a loader of them, on which the network
            recipe chooses the width. By default it holds out some of the training rows.
        checkpoint: A file to save to during `fit`, and to continue from if it holds an
            unfinished fit of the same data.
        checkpoint_every: Steps between checkpoints.
        progress: Whether to show a progress bar.
    """

    _kind = "AutoSWAG"

    def __init__(
        self,
        model: Model,
        rank: int = 20,
        *,
        recipe: str = "auto",
        calibrate: bool | None = None,
        init_loc_fn: Callable = init_near_prior,
        init_scale: float = INITIAL_SCALE,
        variant: str = "swag",
        scale: float = 1.0,
        sketch: bool = False,
        lr: float | None = None,
        optim: Any = None,
        schedule: Callable[[int], float] | None = None,
        precondition: bool = True,
        warmup_steps: int | None = None,
        find_mode: bool = True,
        num_snapshots: int | None = None,
        every: int | None = None,
        calibration_passes: int = 80,
        check: bool = True,
        correct: bool = True,
        restarts: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        validation: Any = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int = 1000,
        progress: bool = True,
    ) -> None:
        if calibrate is None:
            calibrate = variant == "swag" and scale == 1
        given = {**locals(), "keeps_start": is_users_choice(init_loc_fn)}
        options = FitOptions(**{field.name: given[field.name] for field in fields(FitOptions)})
        super().__init__(model, init_loc_fn, options)
        self._interrupted: Result | None = None

    @property
    def moments(self) -> RunningMoments | None:
        return self.result.moments

    @property
    def num_snapshots(self) -> int:
        return self.result.num_snapshots

    @property
    def serving(self) -> Serving | None:
        """For a network with dropout or BatchNorm, how those layers are to predict."""
        return self._result.serving

    @property
    def model(self) -> Model:
        """The model. A network's runs in eval mode, with the fit's BatchNorm statistics."""
        model = self._source[0]
        return self.serving.wrap(unblocked(model)) if self.serving and model is not None else model

    @property
    def fit_seconds(self) -> float | None:
        return (self.report.seconds or None) if self.report else None

    @property
    def label(self) -> str:
        """The estimator's name in tables."""
        report = self.report
        if report and report.recipe == "svi":
            return "SWAG (SVI)" if report.converged else "SWAG (SVI, not converged)"
        if report and report.chains:
            return "SWAG (chains)"
        if report and report.calibration != "none":
            return "SWAG (calibrated)"
        return f"{LABELS[self.options.variant]} (uncalibrated)"

    @one_at_a_time()
    def fit(self, *args: Any, **kwargs: Any) -> Self:
        """Find the posterior, check its error bars and correct them if need be. Returns the guide.

        Takes the model's arguments, or one loader or list of them. If the model treats each of
        a loader's batches as all the data, its likelihood is scaled up to the loader's size.

        After Ctrl-C, the next call continues from the snapshots so far. Neither that nor an error
        replaces a finished result, in the guide or in its checkpoint.
        """
        began, (model, init) = time.perf_counter(), self._source
        checkpoint = self.options.checkpoint and _Checkpoint(self.options.checkpoint, self._kind)
        earlier = (checkpoint and checkpoint.unfinished) or self._interrupted or self.result
        target = Target.of(model, init, args, kwargs)
        options = self._options_for(recipe_name(target, self.options))

        def save(result: Result, params: Tensor) -> None:
            if checkpoint:
                twin = AutoSWAG(model)
                twin.options = options
                twin._take(target, result, params)
                checkpoint.write(twin._state(), result.is_finished)

        result, params = run_recipe(target, options, began, earlier, save if checkpoint else None)
        is_kept = self.result.is_finished and not result.is_finished
        self._interrupted = result if is_kept else None
        if not is_kept:
            self._finish(target, result, params, args, kwargs)
        save(result, params)
        if is_kept:
            warn("The fit was interrupted, and the guide keeps its last result. Call fit() again.")
        else:
            _warn_of(result, target, options)
        return self

    def calibrate(self, *args: Any, **kwargs: Any) -> Self:
        """Go on from what a loop has learnt, as `fit` does from its snapshots.

        Takes what `fit` takes, and needs all the data. Returns the guide.
        """
        return self._calibrate(self._source[0], args, kwargs, self.options.check)

    def correct(self, *args: Any, **kwargs: Any) -> CorrectedGuide:
        """A new guide over the draws of Markov chains that start in each of this one's modes.

        Takes what `fit` takes, and leaves this guide unchanged. It runs until the effective
        sample size is 400 and the chains agree, or for 30,000 gradients in each chain, and warns
        if they have not converged.
        """
        corrected = CorrectedGuide(self._source[0], progress=self.options.progress)
        return corrected.run(self, *args, **kwargs)

    def variant(self, name: str, scale: float = 1.0) -> "AutoSWAG":
        """A new guide that reads the same fit in another way.

        ``"gaussian"`` is the main Gaussian alone, without other modes, restarts or chains. Any
        other name is that of a published estimator of the snapshots, uncalibrated.
        """
        result, options = self.result, replace(self.options, checkpoint=None)
        if name == "gaussian" and scale == 1:
            self.distribution()  # Refuses a guide that is not fitted.
            report = result.report and _of_gaussian(result.report)
            result = replace(result, report=report, mixture=None, chains=None)
        else:
            options = replace(options, calibrate=False, variant=name, scale=scale)
            if result.moments is None:
                raise NotFittedError("There are no snapshots yet. Call fit() first.")
            report = result.report and _of_snapshots(result.report)
            result = Result(result.moments, report=report, serving=result.serving)
        twin, result = copy.deepcopy((self, result))
        twin.options, twin._interrupted = options, None
        twin._replace_result(result)
        return twin

    def potential(self, *args: Any, **kwargs: Any) -> Callable[[Tensor], Tensor]:
        """The negative log joint on these data, as a function of the flat unconstrained latents."""
        target = fitted_target(self, self._source[0], args, kwargs)
        rest = target.start[target.visible.layout.size :]
        return lambda point: target.differentiable(torch.cat([point.to(rest), rest]), target.params)

    def _options_for(self, recipe: str) -> FitOptions:
        return replace(self.options, recipe=recipe)

    @one_at_a_time()
    def _calibrate(self, model: Model, args: tuple, kwargs: dict[str, Any], check: bool) -> Self:
        began, earlier = time.perf_counter() - (self.fit_seconds or 0.0), self.result
        if (earlier.gaussian is None and not earlier.num_snapshots) or self.latents is None:
            raise NotFittedError("There is nothing to calibrate yet. Call fit(), or train by SVI.")
        target = fitted_target(self, model, args, kwargs)
        target.visible.layout.check_same(self.latents.layout)
        options = replace(self._options_for("statistical"), calibrate=True, variant="swag", scale=1)
        options = replace(options, check=check)
        if recipe_name(target, self.options) == "network":
            options = replace(options, check=False, restarts=0)
            warn(
                "The model is a network, and calibrate() sets the width by the ELBO, which is slow "
                "there and can predict badly. fit() chooses a network's width on held-out rows."
            )
        start = target.widened(earlier.main_gaussian)
        result, params = run_recipe(target, options, began, given=start)
        if not result.is_finished:
            raise KeyboardInterrupt  # The guide is as it was, and there is nothing to resume.
        assert result.report is not None
        result.report.num_snapshots = earlier.num_snapshots
        last = self.iterate or earlier.report
        result.report.steps = last.steps if last else 0
        result.report.trajectories = getattr(last, "trajectories", 1)
        result = replace(result, moments=earlier.moments, serving=earlier.serving)
        self._finish(target, result, params, args, kwargs)
        _warn_of(result, target, options)
        return self

    def _take(self, target: Target, result: Result, params: Tensor) -> None:
        self._adopt(target.visible)
        self.fitted_params = FittedParams(target.live_params, target.named_params(params))
        self._is_unchecked = False
        self._replace_result(result)

    def _finish(
        self, target: Target, result: Result, params: Tensor, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        """Hold the result, and leave the model with what training would have left in it."""
        with uninterrupted():
            self._take(target, result, params)
            self._remember(args, kwargs)
            self.fitted_params.restore()
            if result.serving is not None:
                call = target.data.example()
                result.serving.install(unblocked(self._source[0]), call.args, call.kwargs)

    def _state(self) -> dict[str, Any]:
        if self.latents is None:
            return {"latents": None}
        options = {name: getattr(self.options, name) for name in _SAVED_OPTIONS}
        own = {"latents": self.latents.state(), "params": self.fitted_params.state()}
        return {**own, "options": options, **self.result.state(), **self._loop_state()}

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        if state["latents"] is None:
            return lambda: self._replace_result(Result())
        state = _upgraded(state)
        commit_latents = self._load_latents(state, torch.device("cpu"))
        result, options = Result.from_state(state), replace(self.options, **state["options"])
        result.check_size(Latents.from_state(state["latents"], torch.device("cpu")).layout.size)
        commit_loop = self._prepare_loop(state, result, options)
        if result.unfinished is not None:
            warn(
                f"This is the checkpoint of an unfinished fit, with {result.num_snapshots} "
                "snapshots and no posterior yet. Call fit() on the same data to finish it."
            )
        elif result.chains and result.report and not result.report.trusted:
            warn(result.report.explanation)

        def commit() -> None:
            commit_latents()
            commit_loop()
            self._interrupted = None

        return commit

    def _check_loaded(self, args: tuple, kwargs: dict[str, Any]) -> None:
        super()._check_loaded(args, kwargs)
        if self.serving is not None:
            call = self._call(args, kwargs)
            self.serving.install(unblocked(self._source[0]), call.args, call.kwargs)


class _Checkpoint:
    """A fit's file. While that holds a finished fit, an unfinished one goes in a file beside it."""

    def __init__(self, path: PathLike, kind: str) -> None:
        check_writable(path)
        self.path, self.kind, self.beside = Path(path), kind, Path(f"{path}.unfinished")
        saved = [self._read(each) for each in (self.path, self.beside)]
        self.holds_finished = saved[0].is_finished
        self.unfinished = next((result for result in saved if result.unfinished), None)

    def write(self, state: dict[str, Any], is_finished: bool) -> None:
        path = self.beside if self.holds_finished and not is_finished else self.path
        try:
            write_state(path, self.kind, state)
            if is_finished:
                self.beside.unlink(missing_ok=True)
        except OSError as error:
            warn(
                f"The checkpoint could not be written ({error}). The fit is not lost: when it has "
                "ended, free some space or choose another path, and call guide.save()."
            )

    def _read(self, path: Path) -> Result:
        if not path.exists():
            return Result()
        state = read_state(path, self.kind)
        return Result.from_state(_upgraded(state.get("members", [state])[0]))


def _warn_of(result: Result, target: Target, options: FitOptions) -> None:
    """The one warning that a fit ends with, if there is a reason to doubt what was asked for."""
    report: Any = result.report
    is_statistical = report.recipe == "statistical" and not report.interrupted
    if is_statistical and not options.calibrate:
        if report.reached_mode is False:
            warn("The fit reached no mode. Raise warmup_steps. Is the posterior proper?")
        return
    # A random model has had its warning already.
    wants_verdict = is_statistical and options.check and not target.data.is_random
    if report.trusted is False or (wants_verdict and not report.trusted):
        warn(report.warning())


def _of_gaussian(report: FitReport) -> FitReport:
    """The report of a fit as it stood before any chains, for its main Gaussian alone."""
    if report.chains is not None:
        seconds, converged = report.seconds - report.chains.seconds, report.calibration_converged
        report = replace(report, chains=None, seconds=seconds, converged=converged)
    if len(report.mode_weights) > 1:
        report = replace(report, elbo=None, log_evidence=None, pareto_k=None, has_more_modes=True)
    return replace(report, source="gaussian", mode_weights=[1.0], restarts=0, kick=None)


def _of_snapshots(report: FitReport) -> FitReport:
    kept = ("reached_mode", "num_snapshots", "trajectories", "steps", "recipe", "epochs")
    return FitReport(
        bool(report.reached_mode) or report.recipe != "statistical",
        seconds=report.collection_seconds or report.seconds,
        **{name: getattr(report, name) for name in kept},
    )


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A saved state in format 2 or later. Only format 1 has the field ``progress``."""
    if "progress" not in state:
        return state
    state = dict(state)
    progress, point, steps = (state.pop(key) for key in ("progress", "iterate", "steps"))
    unfinished = None
    if progress is not None:
        size = len(progress["point"]) - sum(entry["value"].numel() for entry in state["params"])
        latents, params = progress["point"].tensor_split([size])
        moments = progress["moments"] if progress["moments"]["count"] else None
        walk = {**progress, "point": latents, "params": params, "moments": moments}
        unfinished = {"state": walk, "fingerprint": progress["fingerprint"]}
    iterate = None if point is None else {"point": point, "steps": steps}
    return {**state, "unfinished": unfinished, "serving": None, "iterate": iterate, "learner": None}

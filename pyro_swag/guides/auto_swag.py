"""SWAG as a Pyro autoguide."""

import copy
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..core.errors import NotFittedError, SWAGError, warn
from ..core.estimators import LABELS, best_gaussian
from ..core.files import PathLike, Persistent, check_writable, read_state
from ..core.moments import RunningMoments
from ..core.threads import one_at_a_time, uninterrupted
from ..fitting.caveats import caveat, check_all_rows_seen
from ..fitting.network_recipe import fit_network
from ..fitting.options import INITIAL_SCALE, FitOptions
from ..fitting.report import FitReport
from ..fitting.result import Result
from ..fitting.run import Run, recipe_name
from ..fitting.state import FitState
from ..fitting.statistical import calibration_from, fit_statistical
from ..models.architecture import is_network
from ..models.params import FittedParams
from ..models.serving import Serving
from ..models.sites import Model, init_near_prior, init_to_known, is_users_choice, unblocked
from ..models.target import Target
from .corrected import CorrectedGuide
from .migration import upgraded
from .trainable import TrainableGuide

_SAVED_OPTIONS = ("rank", "calibrate", "variant", "scale", "sketch")


class AutoSWAG(TrainableGuide, Persistent):
    """A Gaussian guide fitted to the iterates of SGD, with a calibrated width.

    ``AutoSWAG(model).fit(*args)`` needs no options. The guide also learns under stock `SVI`, in
    place of `AutoNormal`. Its posterior is a `LowRankMultivariateNormal` over the flat
    unconstrained latents.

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
        warmup_steps: SGD steps before collection; 500 in the statistical recipe.
        find_mode: Whether the statistical recipe ends its warm-up with L-BFGS on all the data.
        num_snapshots: How many snapshots to collect; 200 in the statistical recipe.
        every: Steps between snapshots; 5 to 25 in the statistical recipe.
        calibration_passes: The most passes that calibration may take to converge.
        check: Whether the statistical recipe checks its error bars with short Markov chains.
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

    @property
    def moments(self) -> RunningMoments | None:
        return self.result.moments

    @property
    def num_snapshots(self) -> int:
        return self.result.num_snapshots

    @property
    def report(self) -> FitReport | None:
        """What the last `fit`, `calibrate` or SVI loop did; None before any."""
        return self.result.report

    @property
    def serving(self) -> Serving | None:
        """For a network with dropout or BatchNorm, how those layers are to predict."""
        return self._result.serving

    @property
    def model(self) -> Model:
        """The model. A network's runs in eval mode, with BatchNorm refreshed for each draw."""
        model = self._source[0]
        return (
            model if self.serving is None or model is None else self.serving.wrap(unblocked(model))
        )

    @property
    def fit_seconds(self) -> float | None:
        return (self.report.seconds or None) if self.report else None

    @property
    def label(self) -> str:
        """The estimator's name in tables."""
        if self.report and self.report.calibration != "none":
            return "SWAG (calibrated)"
        return f"{LABELS[self.options.variant]} (uncalibrated)"

    @one_at_a_time()
    def fit(self, *args: Any, **kwargs: Any) -> Self:
        """Warm up, collect snapshots, set the width and check it. Returns the guide.

        Takes the model's arguments, or one loader or list of them. If the model treats each of
        a loader's batches as all the data, its likelihood is scaled up to the loader's size.

        Ctrl-C keeps the snapshots so far, and the next call continues from them. An error leaves
        the guide as it was.
        """
        began, options, earlier = time.perf_counter(), self.options, self.result
        if (path := options.checkpoint) is not None:
            check_writable(path)
            if os.path.exists(path):
                saved = upgraded(read_state(path, self._kind))
                earlier = Result.from_state(saved) if saved.get("unfinished") else earlier
        model, init = self._source
        target = Target.of(model, init, args, kwargs)

        def checkpoint(result: Result, params: Tensor) -> None:
            twin = AutoSWAG(model)
            twin.options = options
            twin._take(target, result, params)
            twin._save_checkpoint()

        name = recipe_name(target, options)
        run = Run(name, target, options, began, checkpoint if path else None)
        outcome = run(fit_network if name == "network" else fit_statistical, earlier)
        self._finish(target, *outcome)
        self._remember(args, kwargs)
        self._save_checkpoint()
        self._warn_of_result(options)
        return self

    def calibrate(self, *args: Any, **kwargs: Any) -> Self:
        """Set the mean and width from gradients, starting from what a loop has learnt.

        Takes what `fit` takes, and needs all the data. Returns the guide.
        """
        return self._calibrate(self._source[0], args, kwargs, self.options.check)

    def correct(self, *args: Any, **kwargs: Any) -> CorrectedGuide:
        """A new guide over draws from the exact posterior, by Markov chains that start here.

        Takes what `fit` takes, and leaves this guide unchanged. It runs until the effective
        sample size is 400 and the chains agree, or for 30,000 gradients in each chain, and warns
        if they have not converged. Ctrl-C keeps the draws so far.
        """
        corrected = CorrectedGuide(self._source[0], progress=self.options.progress)
        return corrected.run(self, *args, **kwargs)

    def variant(self, name: str, scale: float = 1.0) -> "AutoSWAG":
        """A new guide that reads the same snapshots as a published estimator, uncalibrated."""
        if self.moments is None:
            raise NotFittedError("There are no snapshots yet. Call fit() first.")
        options = replace(self.options, calibrate=False, variant=name, scale=scale, checkpoint=None)
        twin = copy.deepcopy(self)
        twin.options = options
        report = self.report and FitReport(
            bool(self.report.reached_mode) or self.report.recipe != "statistical",
            self.report.reached_mode,
            num_snapshots=self.num_snapshots,
            steps=self.report.steps,
            seconds=self.report.collection_seconds or self.report.seconds,
            recipe=self.report.recipe,
            epochs=self.report.epochs,
        )
        twin._replace_result(Result(twin.moments, report=report, serving=twin.serving))
        return twin

    def potential(self, *args: Any, **kwargs: Any) -> Callable[[Tensor], Tensor]:
        """The negative log joint on these data, as a function of the flat unconstrained latents."""
        target = self._target(self._source[0], args, kwargs)
        rest = target.start[target.visible.layout.size :]
        return lambda point: target.differentiable(torch.cat([point.to(rest), rest]), target.params)

    @one_at_a_time()
    def _calibrate(self, model: Model, args: tuple, kwargs: dict[str, Any], check: bool) -> Self:
        began, earlier = time.perf_counter(), self.result
        if earlier.is_empty or self.latents is None:
            raise NotFittedError(
                "There is nothing to calibrate yet. Call fit(), or first train the guide with SVI "
                "or SWAGInference."
            )
        start = best_gaussian(earlier.gaussian, earlier.moments)
        target = self._target(model, args, kwargs)
        target.visible.layout.check_same(self.latents.layout)
        check_all_rows_seen(target)
        if self.options.recipe != "statistical" and is_network(target):
            check = False
            warn(
                "The model is a network, and calibrate() sets the width by the ELBO, which is slow "
                "there and can predict badly. fit() chooses a network's width on held-out rows."
            )
        options = replace(self.options, calibrate=True, variant="swag", scale=1.0, check=check)
        steps = self.iterate.steps if self.iterate else earlier.report and earlier.report.steps
        state = FitState(target.start, target.params, steps or 0, gaussian=target.widened(start))
        began -= self.fit_seconds or 0.0
        result, params = Run("statistical", target, options, began)(calibration_from(state))
        assert result.report is not None
        if result.report.interrupted:
            raise KeyboardInterrupt  # The guide is as it was, and there is nothing to resume.
        report = replace(result.report, num_snapshots=earlier.num_snapshots)
        result = replace(earlier, gaussian=result.gaussian, report=report, unfinished=None)
        self._finish(target, result, params)
        self._remember(args, kwargs)
        self._warn_of_result(options)
        return self

    def _target(self, model: Model, args: tuple, kwargs: dict[str, Any]) -> Target:
        """With the other parts of an `AutoGuideList` starting at their medians."""
        if self._is_unchecked:
            self._meet(args, kwargs)  # A loaded guide puts its parameters in the model.
        values: dict[str, Tensor] = {}
        master: Any = self.master
        for part in master() if master is not None else ():
            if part is not self and part.prototype_trace is not None and hasattr(part, "median"):
                with suppress(NotImplementedError, TypeError, SWAGError):
                    values.update(part.median())
        return Target.of(model, init_to_known(values, self._source[1]), args, kwargs)

    def _take(self, target: Target, result: Result, params: Tensor) -> None:
        self._adopt(target.visible)
        self.fitted_params = FittedParams(target.live_params, target.named_params(params))
        self._is_unchecked = False
        self._replace_result(result)

    def _finish(self, target: Target, result: Result, params: Tensor) -> None:
        """Hold the result, and leave the model with what training would have left in it."""
        with uninterrupted():
            self._take(target, result, params)
            self.fitted_params.restore()
            if result.serving is not None:
                result.serving.install(unblocked(self._source[0]))

    def _warn_of_result(self, options: FitOptions) -> None:
        assert self.latents is not None
        if (message := caveat(self._result, options, self.latents.layout)) is not None:
            warn(message)

    def _save_checkpoint(self) -> None:
        if (path := self.options.checkpoint) is None:
            return
        try:
            self.save(path)
        except OSError as error:
            warn(
                f"The checkpoint could not be written ({error}). The fit is not lost: when it has "
                "ended, free some space or choose another path, and call guide.save()."
            )

    def _state(self) -> dict[str, Any]:
        if self.latents is None:
            return {"latents": None}
        return {
            "latents": self.latents.state(),
            "params": self.fitted_params.state(),
            "options": {name: getattr(self.options, name) for name in _SAVED_OPTIONS},
            **self.result.state(),
            **self._loop_state(),
        }

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        if state["latents"] is None:
            return lambda: self._replace_result(Result())
        state = upgraded(state)
        commit_latents = self._load_latents(state, torch.device("cpu"))
        result, options = Result.from_state(state), replace(self.options, **state["options"])
        commit_loop = self._prepare_loop(state, result, options)
        if result.unfinished is not None:
            warn(
                f"This is the checkpoint of an unfinished fit, with {result.num_snapshots} "
                "snapshots, so do not trust its error bars. Call fit() on the same data to finish."
            )

        def commit() -> None:
            commit_latents()
            commit_loop()

        return commit

    def _check_loaded(self, args: tuple, kwargs: dict[str, Any]) -> None:
        super()._check_loaded(args, kwargs)
        if self.serving is not None:
            self.serving.install(unblocked(self._source[0]))

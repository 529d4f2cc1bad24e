"""A guide that holds one result, and that stock SVI or `SWAGInference` can train."""

import itertools
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from ..core.errors import NotFittedError, warn
from ..core.estimators import estimate
from ..core.gaussian import LowRankGaussian
from ..core.moments import RunningMoments
from ..core.threads import one_at_a_time
from ..fitting.options import FitOptions
from ..fitting.result import Result
from ..models.calls import Arguments
from ..models.initialization import init_near_prior, init_near_zero
from ..models.params import FittedParams, live_params
from ..models.sites import Latents, Model, find_latents, trace_model, unblocked
from .flat_guide import FlatGuide
from .iterate import Iterate, stepping
from .learner import Learner
from .refinement import Refinement

_NAMES = itertools.count(1)


def unique_name(stem: str) -> str:
    """Pyro's store is global, and guides with one name would share their parameters in it."""
    return f"{stem}_{next(_NAMES)}"


class TrainableGuide(FlatGuide):
    """The base of `AutoSWAG`.

    Under stock SVI, a `Learner` trains a guide that has no result yet, and a `Refinement` one that
    has. Their parameters are the module's own, and they replace the result when it is next read.

    Attributes:
        iterate: Where a `SWAGInference` loop stands, if there has been one.
    """

    _shared_by_copies = (*FlatGuide._shared_by_copies, "options")

    def __init__(self, model: Model, init_loc_fn: Callable, options: FitOptions) -> None:
        super().__init__(model, init_loc_fn)
        self.options = options
        self.iterate: Iterate | None = None
        self._trainee: Learner | Refinement | None = None
        self._store_name = self._last_doubt = ""
        self._result = Result()
        self._published: Any = None

    @property
    def result(self) -> Result:
        """Everything that the guide has learnt."""
        if self._trainee is not None and (newer := self._trainee.news()) is not None:
            self._hold(newer)
            self.fitted_params.remember()  # SVI moves the model's parameters along with ours.
        return self._result

    @property
    def is_fitted(self) -> bool:
        """Whether the guide has learnt anything of the posterior."""
        return not self.result.is_empty

    @property
    def loc(self) -> Tensor:
        """A copy of the posterior mean of the flat unconstrained latents."""
        return self.get_posterior().mean.clone()

    @property
    def is_stepping(self) -> bool:
        """Whether a step of `SWAGInference` is running, in which the guide is a point mass."""
        return stepping.get() is not None

    def get_posterior(self, *args: Any, **kwargs: Any) -> Any:
        """The distribution of the flat unconstrained latents."""
        latents, result = self._known_latents(args, kwargs), self.result
        posterior = self._unfitted(latents) if result.is_empty else self._estimate()
        if (doubt := self._doubt(result)) is not None and doubt != self._last_doubt:
            warn(doubt)
            self._last_doubt = doubt
        return posterior

    @one_at_a_time()
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if (called := stepping.get()) is not None:
            self.start_stepping(*args, **kwargs)
            called.append(self)
        elif self._result.is_empty:
            self._start_learning(args, kwargs)
        return super().forward(*args, **kwargs)

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        may_refine = self._trainee is None and torch.is_grad_enabled() and not self.is_stepping
        if may_refine and isinstance(posterior := self.get_posterior(), LowRankGaussian):
            self._train_with(Refinement(self._result, posterior))
        if (trainee := self._in_training()) is None:
            distribution = self.get_posterior()
        else:
            distribution = trainee.distribution()
            if not pyro.settings.get("module_local_params"):
                self._store_name = self._store_name or unique_name(type(self).__name__)
                for name, tensor in trainee.parameters.items():
                    pyro.param(f"{self._store_name}.{name}", tensor)
        return pyro.sample(f"_{self._pyro_name}_latent", distribution, infer={"is_auxiliary": True})

    def start_stepping(self, *args: Any, **kwargs: Any) -> None:
        """Give `SWAGInference` an iterate to move: the current one, else the mean or the start."""
        if self.iterate is not None:
            return
        result = self.result
        if result.is_empty:
            self._setup_prototype(*args, **kwargs)  # An earlier call may have left out the data.
        latents = self._meet(args, kwargs)
        has_mean = result.gaussian is not None or result.num_snapshots > 1
        start = self._estimate().mean if has_mean else latents.initial()
        moments = RunningMoments(latents.layout, self.options.rank, sketch=self.options.sketch)
        moments.check_memory(start)
        self._replace_result(Result(moments))
        self.iterate = Iterate(start, moments)

    def collect(self) -> None:
        """Add the iterate of a `SWAGInference` loop as a snapshot."""
        if self.iterate is None:
            raise NotFittedError("There is no iterate to collect. Take a SWAGInference step first.")
        self._published = None  # While it is held, the snapshots must copy what it shares.
        result = self.iterate.collect()
        if self._trainee is not None:
            self._train_with(None)
        self._hold(result)

    def _in_training(self) -> Iterate | Learner | Refinement | None:
        """What an optimiser is moving in this call, if anything."""
        if self.is_stepping:
            return self.iterate
        return self._trainee if torch.is_grad_enabled() and am_i_wrapped() else None

    def _check_params(self) -> None:
        if self._in_training() is None and not self.result.is_empty:
            super()._check_params()

    def _start_learning(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Make the parameters, and remake them if the first call left out the data."""
        learner = self._trainee
        if isinstance(learner, Learner) and (learner.steps or not self._in_training()):
            return
        model, init = self._source
        call = Arguments(model, args, kwargs).first()
        init = init_near_zero if init is init_near_prior else init
        latents = find_latents(model, init, call.args, call.kwargs)
        if isinstance(learner, Learner) and learner.layout.shapes == latents.layout.shapes:
            return
        if self.iterate is None:
            self._adopt(latents)
            trace = trace_model(unblocked(model), init, call.args, call.kwargs)
            self.fitted_params = FittedParams(live_params(trace))
        self._train_with(Learner(latents.layout, latents.initial(), self.options))

    def _train_with(self, trainee: Learner | Refinement | None) -> None:
        store = pyro.get_param_store()
        for name in [key for key in store.keys() if key.startswith(f"{self._store_name}.")]:  # noqa: SIM118
            del store[name]
        self._trainee, self._store_name = trainee, ""
        self._parameters.clear()
        self._parameters.update(trainee.parameters if trainee else {})

    def _hold(self, result: Result) -> None:
        self._result, self._published = result, None

    def _replace_result(self, result: Result) -> None:
        """Hold `result`, and end any training that would go on from the last one."""
        self._train_with(None)
        self._hold(result)
        self._last_doubt = ""

    def _estimate(self) -> Any:
        result, options = self._result, self.options
        if result.gaussian is None and self._published is None:
            assert result.moments is not None
            self._published = estimate(result.moments, options.variant, options.scale)
        return result.gaussian or self._published

    def _unfitted(self, latents: Latents) -> LowRankGaussian:
        loc = latents.initial() if self.iterate is None else self.iterate.point.detach().clone()
        rows = loc.new_zeros(min(self.options.rank, len(loc)), len(loc))
        return LowRankGaussian(loc, rows, torch.full_like(loc, self.options.init_scale**2))

    def _doubt(self, result: Result) -> str | None:
        """What to say of a result that no `fit` or `calibrate` has had the chance to warn of."""
        if result.is_empty:
            return (
                "This AutoSWAG guide is not fitted, so its draws are not from the posterior. Call "
                "guide.fit(*args), or train it with SVI, or with SWAGInference past its start step."
            )
        if result.report is None and result.gaussian is None and self.options.calibrate:
            return (
                "The guide's width is that of the iterates, which depends on the learning rate "
                "and can be far too narrow. Call calibrate() with the data, or make the guide "
                "with calibrate=False to keep the published estimator."
            )
        if result.report and result.report.recipe == "svi" and not result.report.converged:
            return (
                "The SVI loop has not yet fixed the posterior's mean and correlations, so the "
                "guide's error bars may be wrong. Train for longer, or call guide.calibrate() with "
                "all the data. For a network, judge the guide by its held-out predictions."
            )
        return None

    def _follow(self, like: Tensor) -> None:
        self._hold(self.result.to(like))
        if self.iterate is not None:
            self.iterate.follow(like)
        if self._trainee is not None:
            # Where torch can, it moves parameters in place, so that an optimiser still holds them.
            moved = torch.nn.ParameterDict(self._trainee.parameters).to(like.device, like.dtype)
            self._trainee.parameters.update(moved.items())
            self._trainee.follow(like)
        self._train_with(self._trainee)

    def __getstate__(self) -> dict[str, Any]:
        for trained in filter(None, (self._trainee, self.iterate)):
            for tensor in trained.parameters.values():
                # A weak reference, which cannot be pickled. `pyro.param` sets it at every call.
                vars(tensor).pop("unconstrained", None)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_store_name": ""})

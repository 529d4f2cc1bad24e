"""A guide that stock SVI or `SWAGInference` can train, through ordinary named parameters."""

import math
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro import distributions as dist
from pyro.distributions.constraints import real, softplus_positive
from pyro.poutine.runtime import am_i_wrapped, effectful
from torch import Tensor
from torch.nn.functional import softplus

from ..core.errors import NotFittedError, StateError, warn
from ..core.estimators import estimate
from ..core.files import checked
from ..core.gaussian import LowRankGaussian
from ..core.moments import RunningMoments
from ..core.private import handler_stack
from ..core.threads import one_at_a_time
from ..fitting.loop import Groups, Loop
from ..fitting.options import FitOptions
from ..fitting.result import Result
from ..models.calls import OneCall
from ..models.contexts import kept_buffers
from ..models.params import FittedParams, live_params
from ..models.sites import Latents, Model, init_near_prior, init_near_zero, trace_model, unblocked
from .flat_guide import NOT_FITTED, FlatGuide, free_of_data

#: During a step of `SWAGInference`, the guides that have been called in it.
stepping: ContextVar[list[Any] | None] = ContextVar("stepping", default=None)
#: The tensors that guides have put in Pyro's store. Any other was loaded there.
_STORED: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
#: Goes into the store just ahead of those. The store then knows its name until it is cleared.
_MARK = torch.empty(0, device="cpu")


class Iterate:
    """The point that a `SWAGInference` loop moves, and its snapshots."""

    def __init__(self, point: Tensor, moments: RunningMoments, steps: int = 0) -> None:
        self.point, self.moments, self.steps = point.clone().requires_grad_(), moments, steps
        self.parameters = {"point": self.point}


class TrainableGuide(FlatGuide):
    """The base of `AutoSWAG`.

    Under stock SVI a `Loop` trains a new guide, or refines a fitted one. Its parameters are the
    module's own, and what it has learnt replaces the result when that is next read.

    Attributes:
        iterate: Where a `SWAGInference` loop stands, if one is under way.
    """

    _shared_by_copies = (*FlatGuide._shared_by_copies, "options")

    def __init__(self, model: Model, init_loc_fn: Callable, options: FitOptions) -> None:
        super().__init__(model, init_loc_fn)
        self.options = options
        self.iterate: Iterate | None = None
        # The loop outlives a new result, because an optimiser may hold its parameters.
        self._loop: Loop | None = None
        self._is_looping, self._steps_held = False, 0
        self._groups: Groups | None = None
        self._published: Any = None
        self._last_warning = ""

    @property
    def result(self) -> Result:
        """Everything that the guide has learnt."""
        if (loop := self._present_loop()) and loop.steps != self._steps_held:
            with torch.inference_mode(False):
                newer = replace(loop.result(), serving=self._result.serving)
            self._hold(replace(newer, moments=self._result.moments) if loop.base else newer)
            self._steps_held, loop.was_drawn = loop.steps, True
        if loop and loop.steps and loop.was_drawn:
            self.fitted_params.remember()  # The loss that trains us trains the model too.
            loop.was_drawn = False
        return self._result

    @property
    def loc(self) -> Tensor:
        """A copy of the main Gaussian's mean, in the flat unconstrained latents."""
        if (result := self.result).gaussian is None and result.moments and result.num_snapshots:
            return result.moments.mean.clone()
        return self.get_posterior().mean.clone()

    def get_posterior(self, *args: Any, **kwargs: Any) -> Any:
        """The main Gaussian, over the flat unconstrained latents."""
        latents, result = self._known_latents(args, kwargs), self.result
        if result.is_empty:
            self._warn_once(f"{NOT_FITTED} Until then its draws are not from the posterior.")
            loc = self.iterate.point.detach().clone() if self.iterate else latents.initial()
            return LowRankGaussian.diagonal(loc, torch.full_like(loc, self.options.init_scale))
        if result.report and result.report.recipe == "svi" and not result.report.converged:
            self._warn_once(
                "The SVI loop has not yet fixed the posterior's mean and correlations, so the "
                "guide's error bars may be wrong. Train for longer, or call guide.calibrate() with "
                "all the data. For a network, judge the guide by its held-out predictions."
            )
        if result.distribution is None and result.report is None and self.options.calibrate:
            raise NotFittedError(
                "The guide has only the spread of its iterates, which depends on the learning rate "
                "and can be far too narrow. Call calibrate() with all the data. For the published "
                "estimator, use guide.variant('swag') or AutoSWAG(model, calibrate=False)."
            )
        if result.gaussian is None and self._published is None:
            assert result.moments is not None
            self._published = estimate(result.moments, self.options.variant, self.options.scale)
        return result.gaussian or self._published

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        # A centre needs no width, so a loop can be watched from its first step.
        if self.result.distribution is None and self.options.variant != "empirical":
            return self._known_latents(args, kwargs).constrain(self.loc)
        return super().median(*args, **kwargs)

    @one_at_a_time()
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if (called := stepping.get()) is not None:
            self.start_stepping(*args, **kwargs)
            called.append(self)
        elif not ((loop := self._present_loop()) and loop.steps):
            self._start_loop(OneCall(args), kwargs)
        return super().forward(*args, **kwargs)

    def start_stepping(self, *args: Any, **kwargs: Any) -> None:
        """Give `SWAGInference` an iterate to move: the current one, else the mean or the start."""
        if self.iterate is not None:
            return
        if not self.is_fitted:
            self._setup_prototype(*args, **kwargs)  # An earlier call may have left out the data.
        latents = self._meet(OneCall(args), kwargs)
        with torch.no_grad():
            start = self.loc if self.is_fitted else latents.initial()
        moments = RunningMoments(latents.layout, self.options.rank, sketch=self.options.sketch)
        moments.check_memory(start)
        self.iterate = Iterate(start, moments)

    def collect(self) -> None:
        """Add the iterate of a `SWAGInference` loop as a snapshot."""
        if (iterate := self.iterate) is None:
            raise NotFittedError("There is no iterate to collect. Take a SWAGInference step first.")
        self._published = None  # While it is held, the snapshots must copy what it shares.
        iterate.moments.update([*iterate.moments.layout.unflatten(iterate.point.detach()).values()])
        self._hold(Result(iterate.moments, serving=self._result.serving))
        self._is_looping = False

    def _draw_latent(self, plates: dict[str, Any]) -> Tensor:
        if stepping.get() is not None and self.iterate is not None:
            self._read_store(self.iterate)
            return self._sample(dist.Delta(*self._declare(self.iterate), event_dim=1))
        if self._is_training() and self._loop is not None:
            groups = self._groups
            trained = self._loop.distribution(self._declare(self._loop), groups)
            return self._sample(trained, [plates[name] for name in groups.plates] if groups else ())
        if self.result.is_empty:
            return self._sample(self.get_posterior())
        return super()._draw_latent(plates)

    def _is_training(self) -> bool:
        """Whether this call may be part of a loss, and so must draw around the parameters."""
        if not (self._is_looping and self._loop and torch.is_grad_enabled()):
            return False
        if self._result.is_empty and not self._loop.steps:
            return True
        return am_i_wrapped() and (self._loop.steps > 0 or self._may_refine())

    def _may_refine(self) -> bool:
        """A trace of a mixture or of chains gives their draws, unless it is `SVI.step`'s."""
        is_svi = any(getattr(handler, "param_only", False) for handler in handler_stack)
        return is_svi or self._result.source == "gaussian"

    def _present_loop(self) -> Loop | None:
        """The loop that is under way, with any step or loaded store taken into account."""
        if not self._is_looping or (loop := self._loop) is None:
            return None
        loop.notice_step()
        if self._read_store(loop):
            loop.forget()
            loop.add_iterate()
            self._steps_held = 0
        return loop

    def _start_loop(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Make the parameters, and remake them if the first call left out the data."""
        (model, init), is_new = self._source, self._result.is_empty
        may_train = torch.is_grad_enabled() and (am_i_wrapped() if is_new else self._may_refine())
        if not (may_train and is_new if self._is_looping else may_train or is_new):
            return
        with torch.inference_mode(False):
            if is_new and model is not None and self.iterate is None:
                init = init_near_zero if init is init_near_prior else init  # As `AutoNormal` does.
                call = self._find_latents(init, args, kwargs)
                with kept_buffers():
                    trace = trace_model(unblocked(model), init, call.args, call.kwargs)
                self.fitted_params = FittedParams(live_params(trace))
            latents = self._meet(args, kwargs)
            start = latents.initial() if is_new else self.get_posterior()
            loop = self._loop if self._is_looping else None
            is_same = loop and loop.layout.shapes == latents.layout.shapes
            if not is_same and isinstance(start, Tensor | LowRankGaussian):
                self._loop_for(latents).restart(start, self.options.init_scale)
                self._present_loop()

    def _loop_for(self, latents: Latents) -> Loop:
        """Go into a loop, which keeps the tensors of the last one where they fit."""
        loop, like = self._loop, latents.initial()
        shape = len(like), min(self.options.rank, len(like))
        if loop is None or loop.parameters["cov_factor"].shape != shape:
            loop = self._loop = Loop(latents.layout, like, self.options)
            self._register(loop)
        loop.layout = latents.layout
        self._is_looping, self._steps_held = True, 0
        return loop

    def _trained(self) -> list[Loop | Iterate]:
        return [each for each in (self._loop, self.iterate) if each is not None]

    def _named(self, trained: Loop | Iterate) -> dict[str, Tensor]:
        # A refinement's values mean nothing without its fit, so no new guide may take them over.
        stem = f"{self._name}.refined" if getattr(trained, "base", None) else self._name
        return {f"{stem}.{name}": tensor for name, tensor in trained.parameters.items()}

    def _declare(self, trained: Loop | Iterate) -> list[Tensor]:
        """Make a `pyro.param` statement of each parameter, as a `PyroModule` does."""
        named = self._named(trained)
        if not pyro.settings.get("module_local_params"):
            _write_store(named)
        return [_param(name, tensor, name=name) for name, tensor in named.items()]

    def _read_store(self, trained: Loop | Iterate) -> bool:
        """Take over any values that were loaded into the store, and say if they were new.

        Another guide's tensors count as loaded only for a new guide, in a store that was cleared.
        """
        named, stored = self._named(trained), _stored()
        takes_any = not trained.steps and pyro.get_param_store().param_name(_MARK) is None
        others = {n: stored[n] for n, ours in named.items() if stored.get(n, ours) is not ours}
        taken = [name for name, other in others.items() if takes_any or id(other) not in _STORED]
        pairs = [(named[name].data, others[name].detach()) for name in taken]
        if not pairs or pyro.settings.get("module_local_params"):
            return False
        if any(ours.shape != loaded.shape for ours, loaded in pairs):
            self._is_looping = self._is_looping and not self._result.is_empty
            raise StateError(
                f"The parameter store holds '{self._name}' for other latents or another rank. If "
                "the observations were left out of this first call, call the guide once with them. "
                "Otherwise call pyro.clear_param_store()."
            )
        is_new = not all(torch.equal(ours, loaded.to(ours)) for ours, loaded in pairs)
        for ours, loaded in pairs:
            ours.copy_(loaded)
        _write_store(named)
        return is_new

    def _adopt(self, latents: Latents) -> None:
        super()._adopt(latents)
        self._groups = _shared_plates(latents)

    def _hold(self, result: Result) -> None:
        self._result, self._published, self._last_warning = result, None, ""

    def _replace_result(self, result: Result) -> None:
        """Hold `result`, and end any loop that would go on from the last one."""
        self._hold(result)
        self.iterate, self._is_looping = None, False

    def _warn_once(self, message: str) -> None:
        if self._last_warning != message:
            warn(message)
            self._last_warning = message

    def _loop_state(self) -> dict[str, Any]:
        loop, iterate = self._present_loop(), self.iterate
        saved: Any = iterate and {"point": iterate.point.detach(), "steps": iterate.steps}
        if iterate:
            saved["has_snapshots"] = iterate.moments is self._result.moments
        return {"loop": loop.state() if loop and loop.steps else None, "iterate": saved}

    def _prepare_loop(
        self, state: dict[str, Any], result: Result, options: FitOptions
    ) -> Callable[[], None]:
        """Check a saved loop. Returns the step that holds `result`, once the latents are loaded."""
        latents = Latents.from_state(state["latents"], torch.device("cpu"))
        iterate, loop = None, None
        if saved := state["iterate"]:
            empty = RunningMoments(latents.layout, options.rank, sketch=options.sketch)
            moments = result.moments if saved.get("has_snapshots", True) else None
            point = checked(saved["point"], latents.initial())
            iterate = Iterate(point, moments or empty, saved["steps"])
        if state.get("loop") or state.get("learner"):
            loop = Loop(latents.layout, latents.initial(), options)
            loop.load(state.get("loop") or loop.upgraded(state["learner"]))

        def commit() -> None:
            self._replace_result(result)
            self.options, self.iterate = options, iterate
            if loop is not None:
                self._loop_for(latents).load(loop.state())
                self._steps_held = loop.steps
            for named in (self._named(each) for each in self._trained() if loop or each is iterate):
                if named.keys() & _stored().keys():
                    _write_store(named)  # Of a store and a guide, the last loaded counts.

        return commit

    def _follow(self, like: Tensor) -> None:
        super()._follow(like)
        if (iterate := self.iterate) is not None:
            self.iterate = Iterate(iterate.point.detach().to(like), iterate.moments, iterate.steps)
        if self._loop is not None:
            self._loop.follow(like)
            self._register(self._loop)

    def _register(self, loop: Loop) -> None:
        self._parameters.update({f"{n}_unconstrained": t for n, t in loop.parameters.items()})

    def __getstate__(self) -> dict[str, Any]:
        for trained in self._trained():
            for tensor in trained.parameters.values():
                # A weak reference, which cannot be pickled. `pyro.param` sets it at every call.
                vars(tensor).pop("unconstrained", None)
        kept = {name: free_of_data(getattr(self.options, name)) for name in ("optim", "schedule")}
        return {**super().__getstate__(), "options": replace(self.options, validation=None, **kept)}


def _stored() -> Mapping[str, Tensor]:
    return pyro.get_param_store().named_parameters().mapping


def _write_store(named: dict[str, Tensor]) -> None:
    """Put these tensors in the store, in place of any of another guide for the same latents."""
    if any(_stored().get(name) is not tensor for name, tensor in named.items()):
        _STORED.update({id(tensor): tensor for tensor in named.values()})
        constraints = {n: softplus_positive if n.endswith(".scale") else real for n in named}
        for params in (dict.fromkeys(named, _MARK), named):
            pyro.get_param_store().set_state({"params": params, "constraints": constraints})


@effectful(type="param")
def _param(key: str, tensor: Tensor, **_: Any) -> Tensor:
    value = softplus(tensor) if key.endswith(".scale") else tensor
    value.unconstrained = weakref.ref(tensor)  # type: ignore[attr-defined]
    return value


def _shared_plates(latents: Latents) -> Groups | None:
    """The plates that hold every latent, if there are any."""
    sites = list(latents.sites.values())
    frames = [f for f in sites[0].frames if all(f in site.frames for site in sites)]
    sizes: dict[Any, int] = {frame.dim: int(frame.size) for frame in frames}
    if not frames:
        return None
    shape = tuple(sizes.get(dim, 1) for dim in range(min(sizes), 0))
    numbers = torch.arange(math.prod(shape), device=sites[0].value.device)
    parts = []
    for site in sites:
        own = site.unconstrained_shape
        event_dim = len(own) - site.value.dim() + site.event_dim
        parts.append(numbers.reshape(*shape, *[1] * event_dim).expand(own).flatten())
    return Groups([frame.name for frame in frames], shape, torch.cat(parts))

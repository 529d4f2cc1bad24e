"""SWAG as published, behind the interface of SVI, and beside any amortised guide."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoGuide
from pyro.optim import PyroOptim
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..core.errors import DivergenceError, SWAGError, check_count
from ..core.threads import one_at_a_time
from ..core.validation import validated
from ..models.calls import Arguments
from ..models.contexts import kept_buffers
from ..models.params import FittedParams, live_params
from ..models.sites import (
    Message,
    Model,
    check_observations,
    check_static,
    init_near_prior,
    is_enumerated,
    is_local,
    sample_sites,
    trace_model,
)
from .auto_swag import AutoSWAG
from .fast_predictive import schema_of
from .trainable import stepping


class SWAGInference(SVI):
    """`SVI`'s interface, with the guide held at a point that SGD moves and SWAG records.

    After the loop, call `calibrate` with all the data. Any other parts of the guide are trained by
    SVI as usual.

    Args:
        guide: An `AutoSWAG`, or an `AutoGuideList` or a plain function that calls some.
        optim: A Pyro optimiser or scheduler. Hold its rate constant while collecting.
        loss: A Pyro ELBO; `Trace_ELBO` by default.
        start: Steps to take before the first snapshot.
        every: Steps between snapshots.
    """

    def __init__(
        self,
        model: Model,
        guide: Any,
        optim: PyroOptim,
        loss: Any = None,
        loss_and_grads: Any = None,
        *,
        start: int = 1000,
        every: int = 10,
        **kwargs: Any,
    ) -> None:
        modules = list(guide.modules()) if isinstance(guide, torch.nn.Module) else []
        self.parts: list[Any] = [module for module in modules if isinstance(module, AutoSWAG)]
        if isinstance(guide, AutoGuide) and not self.parts:
            raise _no_parts(guide)
        self.start, self.every = check_count("start", start, 0), check_count("every", every)
        super().__init__(model, guide, optim, loss or Trace_ELBO(), loss_and_grads, **kwargs)
        self._has_started = False

    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one optimiser step, collect a snapshot if one is due, and return the loss."""
        with self._stepping(args, kwargs):
            before = [part.iterate.point.detach().clone() for part in self.parts]
            loss = super().step(*args, **kwargs)
        for part, previous in zip(self.parts, before, strict=True):
            _check_finite(part, previous)
        for part in self.parts:
            part.iterate.steps += 1
            if (since := part.iterate.steps - self.start) >= 0 and since % self.every == 0:
                part.collect()
            part.fitted_params.remember()
        return loss

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """The loss at the current iterate, as `step` would report it, without a step."""
        before = [(part, part.iterate, part.fitted_params) for part in self.parts]
        was_started = self._has_started
        try:
            with self._stepping(args, kwargs):
                return super().evaluate_loss(*args, **kwargs)
        finally:
            self._has_started = was_started
            for part, iterate, params in before:
                part.iterate, part.fitted_params = iterate, params

    @one_at_a_time()
    def calibrate(self, *args: Any, **kwargs: Any) -> Any:
        """Calibrate each `AutoSWAG` on all the data, or a loader of it. Returns the guide.

        Local latents, those in a subsampled plate, are drawn from the rest of the guide. That
        part of the guide and the model's own parameters then stay as they are.
        """
        call = Arguments(self.model, args, kwargs, schema_of(self.guide)).first()
        if not self.parts:
            self._inspect(call.args, call.kwargs)
        with kept_buffers():
            trace = trace_model(self.model, init_near_prior, call.args, call.kwargs)
        latents = (s for s in sample_sites(trace) if not s["is_observed"] and not is_enumerated(s))
        local = frozenset(site["name"] for site in latents if is_local(site))
        for part in self.parts:
            if not local:
                part.calibrate(*args, **kwargs)
                continue
            own = list(part._meet(call.args, call.kwargs).sites)
            fitted_params = part.fitted_params
            model = partial(_with_locals, self._point_guide, self.model, local)
            with warnings.catch_warnings():  # The local guide's draws are meant to be random.
                warnings.filterwarnings("ignore", "The model's log density is random")
                part._calibrate(poutine.block(model, expose=own), args, kwargs, check=False)
            part.fitted_params = fitted_params
        return self.guide

    def _point_guide(self, *args: Any, **kwargs: Any) -> list[AutoSWAG]:
        """Run the guide with each `AutoSWAG` at its iterate, and return those."""
        with _as_points() as called:
            self.guide(*args, **kwargs)
        return list(dict.fromkeys(called))

    @contextmanager
    def _stepping(self, args: tuple, kwargs: dict[str, Any]) -> Iterator[None]:
        with one_at_a_time():
            if not self._has_started:
                self._inspect(args, kwargs)
            for part in self.parts:
                part.start_stepping(*args, **kwargs)  # A fit ends the last iterate.
            with _as_points(), validated():
                yield

    def _inspect(self, args: tuple, kwargs: dict[str, Any]) -> None:
        for part in self.parts:
            part.start_stepping(*args, **kwargs)
        # On a stream of its own, so that a resumed loop draws the minibatches it would have.
        with torch.random.fork_rng(devices=[]), kept_buffers():
            with poutine.block():
                self.parts = self._point_guide(*args, **kwargs)
            if not self.parts:
                raise _no_parts(self.guide)
            trace = trace_model(self.model, self.parts[0]._source[1], args, kwargs)
            check_observations(trace)
            for part in self.parts:
                check_static(part._source[0], part._meet(args, kwargs), args, kwargs)
                part.fitted_params = FittedParams(live_params(trace))
        self._has_started = True


@contextmanager
def _as_points() -> Iterator[list[AutoSWAG]]:
    called: list[AutoSWAG] = []
    token = stepping.set(called)
    try:
        yield called
    finally:
        stepping.reset(token)


def _no_parts(guide: Any) -> SWAGError:
    return SWAGError(
        f"SWAGInference needs an AutoSWAG guide, and this {type(guide).__name__} calls none. "
        "Use AutoSWAG(model), or train this guide with SVI."
    )


def _check_finite(part: Any, previous: Tensor) -> None:
    if (bad := ~(iterate := part.iterate).point.isfinite()).any():
        iterate.point.data.copy_(previous)
        part.fitted_params.restore()
        raise DivergenceError(
            f"The fit diverged: '{iterate.moments.layout.name_at(int(bad.nonzero()[0]))}' became "
            f"NaN or infinite. The step was undone, and {part.num_snapshots} snapshots are intact. "
            "Check the batch for NaN, then continue with a new optimiser at a lower learning rate."
        )


def _with_locals(guide: Model, model: Model, names: frozenset, *args: Any, **kwargs: Any) -> Any:
    """Run `model` with the sites `names` drawn from `guide`, and its parameters held fixed.

    Each such site is scored by log p − log q, so the mean log density is the local part of the
    ELBO, as a function of the global latents.
    """
    with poutine.block(hide_types=["param"]), _Locals(partial(guide, *args, **kwargs), names):
        return model(*args, **kwargs)


class _Locals(Messenger):
    """Runs the guide just before a subsampled plate opens, given all that has been sampled."""

    def __init__(self, guide: Model, names: frozenset[str]) -> None:
        super().__init__()
        self.guide, self.names = guide, names
        self.seen: dict[str, Tensor] = {}
        self.drawn: dict[str, Message] = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        self.seen[msg["name"]] = msg["value"]
        if site_is_subsample(msg) and len(msg["value"]) < msg["fn"].size and not self.drawn:
            with poutine.block():
                trace = poutine.trace(poutine.condition(self.guide, self.seen)).get_trace()
            self.drawn = dict(trace.nodes)

    def _pyro_sample(self, msg: Message) -> None:
        if (name := msg["name"]) in self.names:
            msg["value"], msg["is_observed"] = (value := self.drawn[name]["value"]), True
            pyro.factor(f"{name} (guide)", -self.drawn[name]["fn"].log_prob(value))

"""SWAG inside an existing SVI loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.optim import PyroOptim

from ..core.checks import check_count
from ..core.errors import DivergenceError, SWAGError
from ..core.validation import validated
from ..models.params import FittedParams, live_params
from ..models.sites import Model, check_observations, check_static, trace_model
from .auto_swag import AutoSWAG


class SWAGInference(SVI):
    """`SVI`'s interface, with the guide held at a point that SGD moves and SWAG records.

    After the loop, call `calibrate` with all the data. Other parts of an `AutoGuideList` are
    trained by SVI as usual.

    Args:
        guide: An `AutoSWAG`, or a module such as `AutoGuideList` that holds some.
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
        modules = guide.modules() if isinstance(guide, torch.nn.Module) else ()
        self.parts = [module for module in modules if isinstance(module, AutoSWAG)]
        if not self.parts:
            raise SWAGError(
                f"SWAGInference needs an AutoSWAG guide, and {type(guide).__name__} holds none. "
                "Use AutoSWAG(model), or train this guide with SVI."
            )
        self.start, self.every = check_count("start", start, 0), check_count("every", every)
        if isinstance(loss, TraceMeanField_ELBO):
            # Its analytic KL from a point mass would drop the Jacobians of constrained sites.
            loss = Trace_ELBO(
                loss.num_particles,
                loss.max_plate_nesting,
                vectorize_particles=loss.vectorize_particles,
            )
        super().__init__(model, guide, optim, loss or Trace_ELBO(), loss_and_grads, **kwargs)
        self._has_started = False

    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one optimiser step, collect a snapshot if one is due, and return the loss."""
        with self._stepping(args, kwargs):
            before = [_iterate(part).detach().clone() for part in self.parts]
            loss = super().step(*args, **kwargs)
        for part, previous in zip(self.parts, before, strict=True):
            _check_finite(part, previous)
        for part in self.parts:
            part.estimate.steps += 1
            if (
                part.estimate.steps >= self.start
                and (part.estimate.steps - self.start) % self.every == 0
            ):
                part.collect()
            elif not part.num_snapshots:
                part._published = None
            part.fitted_params.remember()
        return loss

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """The loss at the current iterate, as `step` would report it, without a step."""
        with self._stepping(args, kwargs):
            return super().evaluate_loss(*args, **kwargs)

    def calibrate(self, *args: Any, **kwargs: Any) -> Any:
        """Calibrate each `AutoSWAG` on all the data, or a loader of it. Returns the guide."""
        for part in self.parts:
            part.calibrate(*args, **kwargs)
        return self.guide

    @contextmanager
    def _stepping(self, args: tuple, kwargs: dict[str, Any]) -> Iterator[None]:
        for part in self.parts:
            part.start_stepping(*args, **kwargs)
        if not self._has_started:
            self._inspect(args, kwargs)
        try:
            for part in self.parts:
                part.is_stepping = True
            with validated():
                yield
        finally:
            for part in self.parts:
                part.is_stepping = False

    def _inspect(self, args: tuple, kwargs: dict[str, Any]) -> None:
        # On a stream of its own, so that a resumed loop draws the minibatches it would have.
        with torch.random.fork_rng(devices=[]):
            trace = trace_model(self.model, self.parts[0]._source[1], args, kwargs)
            check_observations(trace)
            for part in self.parts:
                check_static(part._source[0], part.prepare(*args, **kwargs), args, kwargs)
                part.fitted_params = FittedParams(live_params(trace))
        self._has_started = True


def _iterate(part: AutoSWAG) -> torch.Tensor:
    assert part.estimate.iterate is not None
    return part.estimate.iterate


def _check_finite(part: AutoSWAG, previous: torch.Tensor) -> None:
    iterate, latents = _iterate(part), part.latents
    assert latents is not None
    bad = ~iterate.isfinite()
    if bad.any():
        iterate.data.copy_(previous)
        part.fitted_params.restore()
        raise DivergenceError(
            f"The fit diverged: '{latents.layout.name_at(int(bad.nonzero()[0]))}' became NaN or "
            f"infinite. The step was undone, and {part.num_snapshots} snapshots are intact. Check "
            "the batch for NaN, then continue with a new optimiser at a lower learning rate."
        )

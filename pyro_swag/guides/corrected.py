"""A guide over draws from Markov chains."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import (
    ModelError,
    NotFittedError,
    StateError,
    SWAGError,
    TooLargeError,
    check_count,
    warn,
)
from ..core.estimators import estimate
from ..core.files import Persistent
from ..core.gaussian import spawn_generator
from ..core.threads import one_at_a_time, uninterrupted
from ..fitting.check import CHAINS
from ..fitting.convergence import CorrectionReport
from ..fitting.correct import EFFECTIVE_SIZE, GRADIENTS, Budget, correct
from ..fitting.monitor import Monitor
from ..fitting.result import ChainDraws, Result
from ..models.contexts import full_precision
from ..models.params import FittedParams
from ..models.sites import Model
from ..models.target import Target
from .flat_guide import FlatGuide

#: The most latents whose draws fit in a few gigabytes.
MOST_LATENTS = 20_000
#: A network with more weights has too many equivalent modes for chains ever to agree.
MOST_NETWORK_WEIGHTS = 500

if TYPE_CHECKING:
    from .auto_swag import AutoSWAG

_FEWEST_CHAINS = 4


class CorrectedGuide(FlatGuide, Persistent):
    """A guide whose draws come from Markov chains that started at a fitted `AutoSWAG`.

    ``guide.correct(*args)`` returns one. Make one yourself to `load` a file, or to `run` it with
    another budget. It is called like any autoguide, but has no density, and so no ELBO.

    Args:
        model: The guide's model.
        num_chains: How many chains move together.
        ess: The effective sample size at which to stop, once the chains agree.
        max_gradients: The budget, in gradients for each chain, warm-up included.
        progress: Whether to show a progress bar.

    Attributes:
        draws: The flat unconstrained latents, as (chains, draws, latents).
        sample_stats: The sampler's statistics, as (chains, draws), under ArviZ's names.
        report: Whether the chains converged, and what they cost.
        fit_seconds: The time of the fit and the correction together.
    """

    _kind = "CorrectedGuide"
    label = "Corrected (HMC)"

    def __init__(
        self,
        model: Model,
        *,
        num_chains: int = CHAINS,
        ess: int = EFFECTIVE_SIZE,
        max_gradients: int = GRADIENTS,
        progress: bool = True,
    ) -> None:
        super().__init__(model)
        self.budget = Budget(
            check_count("num_chains", num_chains, _FEWEST_CHAINS),
            check_count("ess", ess),
            check_count("max_gradients", max_gradients),
        )
        self.progress = progress
        self.draws: Tensor | None = None
        self.sample_stats: dict[str, Tensor] = {}
        self._report: CorrectionReport | None = None
        self.fit_seconds: float | None = None

    @one_at_a_time()
    def run(self, guide: "AutoSWAG", /, *args: Any, **kwargs: Any) -> Self:
        """Run the chains from `guide`, on what its `fit` took. Returns this guide.

        Ctrl-C keeps the draws so far. `guide` is unchanged.
        """
        began, result = time.perf_counter(), getattr(guide, "result", None)
        if result is None:
            raise SWAGError(f"The chains start from an AutoSWAG, not a {type(guide).__name__}.")
        if result.is_empty:
            raise NotFittedError("There is nothing to correct yet. Call fit() first.")
        latents = guide.prepare(*args, **kwargs)
        _check_size(latents.layout.size, result.report and result.report.recipe)
        with guide.fitted_params.applied():
            target = guide._target(self._source[0], args, kwargs)
        target.visible.layout.check_same(latents.layout)
        _check_exact(target)
        gaussian = target.widened(result.gaussian or estimate(result.moments, "swag"))
        with tqdm(disable=not self.progress) as bar, torch.no_grad(), full_precision():
            draws, report = correct(target, gaussian, spawn_generator(), self.budget, Monitor(bar))
        with uninterrupted():
            self._adopt(target.visible)
            self._is_unchecked = False
            self.fitted_params = FittedParams(
                target.live_params, target.named_params(target.params)
            )
            self.draws = draws.points[..., : latents.layout.size].contiguous()
            self.sample_stats = {name: stat.cpu() for name, stat in draws.stats._asdict().items()}
            self._report = replace(report, seconds=time.perf_counter() - began)
            self._remember(args, kwargs)
            self.fit_seconds = self.report.seconds + (guide.fit_seconds or 0.0)
        if (message := report.warning()) is not None:
            warn(message)
        return self

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Tensor]:
        """All the draws of each site, in order and in its own support, as `MCMC` gives them."""
        draws = self._known_draws().clone()
        return self._known_latents((), {}).constrain(
            draws if group_by_chain else draws.flatten(0, 1)
        )

    @property
    def report(self) -> Any:
        return self._report

    @property
    def result(self) -> Result:
        return Result(
            chains=None if self.draws is None else ChainDraws(self.draws, self.sample_stats)
        )

    def _known_draws(self) -> Tensor:
        if self.draws is None:
            raise NotFittedError("There are no draws yet. Call guide.correct(), run() or load().")
        return self.draws

    def _follow(self, like: Tensor) -> None:
        self.draws = None if self.draws is None else self.draws.to(like)

    def _state(self) -> dict[str, Any]:
        if self.latents is None or self.report is None:
            return {"latents": None}
        return {
            "latents": self.latents.state(),
            "params": self.fitted_params.state(),
            "draws": self.draws,
            "sample_stats": self.sample_stats,
            "report": asdict(self.report),
            "fit_seconds": self.fit_seconds,
        }

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        if state["latents"] is None:
            raise StateError("The saved guide had not been run, so there are no draws to load.")
        commit_latents = self._load_latents(state, torch.device("cpu"))
        stats = {name: stat.to("cpu", copy=True) for name, stat in state["sample_stats"].items()}
        draws, report = state["draws"].to("cpu", copy=True), CorrectionReport(**state["report"])
        seconds = state["fit_seconds"]
        if (message := report.warning()) is not None:
            warn(message)

        def commit() -> None:
            commit_latents()
            self.draws, self.sample_stats = draws, stats
            self._report, self.fit_seconds = report, seconds

        return commit


def _check_size(size: int, recipe: str | None) -> None:
    if recipe == "network" and size > MOST_NETWORK_WEIGHTS:
        raise TooLargeError(
            f"A network with {size:,} weights is too large to correct: its posterior has so many "
            "modes that Markov chains would never agree. The limit is "
            f"{MOST_NETWORK_WEIGHTS:,}. Judge the guide by its held-out predictions."
        )
    if size > MOST_LATENTS:
        raise TooLargeError(
            f"A model with {size:,} latents is too large to correct, because the chains' draws "
            f"would take many gigabytes. The limit is {MOST_LATENTS:,}."
        )


def _check_exact(target: Target) -> None:
    if target.data.is_random:
        raise ModelError(
            "The model's log density is random even at fixed latents and data, so Markov chains "
            "cannot be exact on it. Turn off dropout with eval(), or let "
            "pyro.plate(subsample_size=...) draw the rows."
        )
    if not math.isclose(share := target.data.share_seen(), 1):
        raise SWAGError(
            f"correct() was given {share:.1%} of the rows that the model's plates declare, so its "
            "draws would not be exact. Pass all the data, or a loader of it."
        )

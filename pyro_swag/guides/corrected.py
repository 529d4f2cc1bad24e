"""A guide over draws from Markov chains."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import NotFittedError, StateError, SWAGError, check_count, warn
from ..core.files import Persistent
from ..core.gaussian import LowRankGaussian
from ..core.mixture import Mixture
from ..core.randomness import spawn_generator
from ..core.threads import one_at_a_time, uninterrupted
from ..fitting.chains import Budget, refusal, run_chains
from ..fitting.monitor import Monitor
from ..fitting.report import CorrectionReport
from ..fitting.result import ChainDraws, Result
from ..models.contexts import full_precision
from ..models.params import FittedParams
from ..models.sites import Latents, Model, init_to_known
from ..models.target import Target
from .flat_guide import FlatGuide

_DEFAULT = Budget()


class CorrectedGuide(FlatGuide, Persistent):
    """A guide whose draws come from Markov chains that started at a fitted `AutoSWAG`.

    ``guide.correct(*args)`` returns one. Make one yourself to `load` a file, or to `run` it with
    another budget. It is called like any autoguide, but has no density, and so no ELBO.

    Args:
        model: The guide's model.
        num_chains: How many chains move together in each mode.
        ess: The effective sample size at which to stop, once the chains agree.
        max_gradients: The budget, in gradients for each chain, warm-up included.
        progress: Whether to show a progress bar.

    Attributes:
        fit_seconds: The time of the fit and the correction together.
    """

    _kind = "CorrectedGuide"
    label = "Corrected (HMC)"

    def __init__(
        self,
        model: Model,
        *,
        num_chains: int = _DEFAULT.num_chains,
        ess: int = _DEFAULT.ess,
        max_gradients: int = _DEFAULT.max_gradients,
        progress: bool = True,
    ) -> None:
        super().__init__(model)
        num_chains, ess = check_count("num_chains", num_chains, 4), check_count("ess", ess)
        self.budget = Budget(num_chains, ess, check_count("max_gradients", max_gradients))
        self.progress = progress
        self.fit_seconds: float | None = None
        self._report: CorrectionReport | None = None

    @property
    def report(self) -> CorrectionReport | None:
        """Whether the chains converged, and what they cost."""
        return self._report

    @property
    def draws(self) -> Tensor | None:
        """The flat unconstrained latents, as (chains, draws, latents)."""
        return self.result.chains.draws if self.result.chains else None

    @property
    def sample_stats(self) -> dict[str, Tensor]:
        """The sampler's statistics, as (chains, draws), under ArviZ's names."""
        return self.result.chains.stats if self.result.chains else {}

    @one_at_a_time()
    def run(self, guide: FlatGuide, /, *args: Any, **kwargs: Any) -> Self:
        """Run the chains from a fitted `AutoSWAG`, on what its `fit` took. Returns this guide.

        Ctrl-C keeps the draws so far, unless there are finished ones. `guide` is unchanged.
        """
        began = time.perf_counter()
        if not isinstance(guide, FlatGuide):
            raise SWAGError(f"The chains start from an AutoSWAG, not a {type(guide).__name__}.")
        if guide.result.is_empty:
            raise NotFittedError("There is nothing to correct yet. Call fit() first.")
        layout = guide.prepare(*args, **kwargs).layout
        is_network = getattr(guide.report, "recipe", None) == "network"
        with guide.fitted_params.applied():  # The data are judged by comparing runs of the model.
            target = fitted_target(guide, self._source[0], args, kwargs)
            target.visible.layout.check_same(layout)
            if (refused := refusal(target, is_network)) is not None:
                raise refused
            iter(target.data.epoch)
        modes = _modes(target, guide.result, is_network)
        with tqdm(disable=not self.progress) as bar, full_precision():
            chains, report = run_chains(target, modes, spawn_generator(), self.budget, Monitor(bar))
        if report.interrupted and self._report and not self._report.interrupted:
            raise KeyboardInterrupt  # The finished draws stay.
        with uninterrupted():
            self._adopt(target.visible)
            self._remember(args, kwargs)
            self._is_unchecked = False
            params = target.named_params(target.params)
            self.fitted_params = FittedParams(target.live_params, params)
            self._hold(Result(chains=chains.leading(layout.size)))
            self._report = replace(report, seconds=time.perf_counter() - began)
            self.fit_seconds = self._report.seconds + (getattr(guide, "fit_seconds", None) or 0.0)
        if (message := report.warning()) is not None:
            warn(message)
        return self

    def get_samples(self, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws of each site, in its own support, as `MCMC` gives them.

        Where there are several modes, each chain stays in one. The draws are then picked by the
        modes' weights, unless they are grouped by chain.
        """
        if (chains := self.result.chains) is None:
            raise NotFittedError("There are no draws yet. Call guide.correct(), run() or load().")
        draws = chains.draws.clone() if group_by_chain else chains.draws.flatten(0, 1).clone()
        if len(chains.weights) > 1 and not group_by_chain:
            draws = chains.distribution.draw(len(draws), torch.Generator("cpu").manual_seed(0))
        return self._known_latents((), {}).constrain(draws)

    def _state(self) -> dict[str, Any]:
        if self.latents is None or self._report is None or self.result.chains is None:
            return {"latents": None}
        own = {"latents": self.latents.state(), "params": self.fitted_params.state()}
        work = {"report": asdict(self._report), "fit_seconds": self.fit_seconds}
        return {**own, **self.result.chains.state(), **work}

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        if state["latents"] is None:
            raise StateError("The saved guide had not been run, so there are no draws to load.")
        commit_latents = self._load_latents(state, torch.device("cpu"))
        result, seconds = Result(chains=ChainDraws.from_state(state)), state["fit_seconds"]
        result.check_size(Latents.from_state(state["latents"], torch.device("cpu")).layout.size)
        report = CorrectionReport(**state["report"])
        if (message := report.warning()) is not None:
            warn(message)

        def commit() -> None:
            commit_latents()
            self._hold(result)
            self._report, self.fit_seconds = report, seconds

        return commit


def fitted_target(guide: FlatGuide, model: Model, args: tuple, kwargs: dict[str, Any]) -> Target:
    """The target for a guide that has met its model. Its siblings in a list give their medians."""
    if guide._is_unchecked:
        guide._meet(args, kwargs)  # A loaded guide puts its parameters in the model.
    values: dict[str, Tensor] = {}
    master: Any = guide.master
    for part in master() if master is not None else ():
        if part is not guide and part.prototype_trace is not None and hasattr(part, "median"):
            with suppress(NotImplementedError, TypeError, SWAGError):
                values.update(part.median())
    init, schema = init_to_known(values, guide._source[1]), getattr(guide.latents, "schema", None)
    return Target.of(model, init, args, kwargs, schema=schema)


def _modes(target: Target, result: Result, is_network: bool) -> Mixture:
    """A Gaussian over all the target's latents for each mode. A network's restarts are no modes."""
    if result.mixture is not None and not is_network:
        found = result.mixture
    elif result.gaussian or result.moments:
        found = Mixture([result.main_gaussian])
    else:
        found = result.distribution
        found = found if isinstance(found, Mixture) else Mixture([found])
    gaussians = [
        p if isinstance(p, LowRankGaussian) else LowRankGaussian.diagonal(p.mean, p.stddev)
        for p in found.components
    ]
    return Mixture([*map(target.widened, gaussians)], found.weights)

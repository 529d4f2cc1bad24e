"""Choosing among the iterates' Gaussian and its calibrations."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..core.estimators import estimate
from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..models.potential import Potential
from .calibration import Calibrated, calibrate
from .cloud import NEARLY_GAUSSIAN
from .held_out import TEMPERATURES, chosen_temperature, held_out_density
from .importance import effective_share, log_weights, pareto_k
from .mode import Mode
from .options import FitOptions
from .report import FitReport
from .roots import LowRankRoot, Root
from .trajectory import Trajectory

#: Fewer latents than this are a statistical model, whose own posterior is what is wanted.
_FEWEST_FOR_PILOT = 20
_FEWEST_HELD_OUT = 8
_PATIENCE = 12
#: Up to this many latents, all correlations are tried after the low rank, and kept if they help.
_MOST_FOR_FULL_RANK = 768
_FULL_RANK_PATIENCE = 6


@dataclass(frozen=True)
class Candidate(Calibrated):
    """No temperature means the iterates' own Gaussian."""

    name: str
    elbo: float
    temperature: float | None


class Selection:
    """Calibrates from the iterates' Gaussian, and keeps the result only if it is better.

    The ELBO judges. But where the posterior is far from Gaussian, as a network's is, the ELBO
    prefers Gaussians that predict badly. There a pilot fit on four fifths of the observations
    tries each choice on the other fifth, and a narrower one is kept if it predicts measurably
    better.
    """

    def __init__(
        self,
        potential: Potential,
        iterates: LowRankGaussian,
        mode: Mode | None,
        options: FitOptions,
        bar: tqdm,
    ) -> None:
        self.potential, self.mode, self.options, self.bar = potential, mode, options, bar
        self.params = potential.get_params()
        as_found = Calibrated(iterates, lambda: iterates, self.params, False, math.inf, False)
        self.iterates = Candidate(
            **vars(as_found), name="iterates", elbo=self._elbo(iterates), temperature=None
        )
        self.tried = [self.iterates]

    def choose(self, initial_params: Tensor, report: FitReport) -> LowRankGaussian:
        """The Gaussian to keep. Fills in `report`, and leaves the model at matching parameters."""
        best = self._at_posterior(initial_params)
        size = self.potential.size
        if not best.is_dense and size <= _MOST_FOR_FULL_RANK:
            best = self._at_full_rank(best)
        is_network_like = best.nonlinearity > NEARLY_GAUSSIAN and size >= _FEWEST_FOR_PILOT
        if is_network_like and (densities := self._pilot(initial_params)):
            report.held_out = {name: density.mean().item() for name, density in densities.items()}
            temperature = chosen_temperature(*densities.values())
            if temperature != 1:
                best = self.iterates if temperature is None else self._tempered(temperature)
        elif self.iterates.elbo > best.elbo + 1:
            best = self.iterates
        self.potential.set_params(best.params)
        report.candidates = {candidate.name: candidate.elbo for candidate in self.tried}
        if best.temperature is not None:
            report.calibration = "dense" if best.is_dense else "subspace"
            report.temperature, report.converged = best.temperature, best.is_converged
        return best.finished()

    def _at_posterior(self, initial_params: Tensor) -> Candidate:
        is_large = self.potential.size >= _FEWEST_FOR_PILOT
        best = self._from_iterates("calibrated", 1.0, _PATIENCE if is_large else None)
        is_stuck = not best.is_converged and (best.nonlinearity < NEARLY_GAUSSIAN or not is_large)
        if is_stuck and self.mode is not None:
            other = self._calibrated("from the mode", self.mode.point, self.mode.root, self.params)
            best = max(best, other, key=lambda candidate: candidate.elbo)
        # A hierarchical model's iterates can slide down a funnel, far from the posterior's mass.
        has_mode = self.mode is not None and self.mode.is_reached
        if not (has_mode and best.is_converged) or best.nonlinearity > NEARLY_GAUSSIAN / 4:
            start = precise(self.potential.start)
            root = LowRankRoot.diagonal(torch.full_like(start, 0.1))
            other = self._calibrated("from the start", start, root, initial_params)
            is_better = other.elbo > best.elbo + (0.5 if best.is_converged else -0.5)
            best = other if is_better else best
        return best

    def _at_full_rank(self, low_rank: Candidate) -> Candidate:
        mean, root = precise(low_rank.gaussian.loc), LowRankRoot.of(low_rank.gaussian)
        full = self._calibrated(
            "full rank", mean, root, low_rank.params, 1.0, _FULL_RANK_PATIENCE, self.potential.size
        )
        is_better = full.nonlinearity <= NEARLY_GAUSSIAN and full.elbo > low_rank.elbo + 1
        return full if is_better else low_rank

    def _tempered(self, temperature: float) -> Candidate:
        return self._from_iterates(f"temperature {temperature:g}", temperature)

    def _from_iterates(
        self, name: str, temperature: float, patience: int | None = None
    ) -> Candidate:
        gaussian = self.iterates.gaussian
        mean, root = precise(gaussian.loc), LowRankRoot.of(gaussian)
        return self._calibrated(name, mean, root, self.params, temperature, patience)

    def _calibrated(
        self,
        name: str,
        mean: Tensor,
        root: Root,
        params: Tensor,
        temperature: float = 1.0,
        patience: int | None = None,
        rank: int | None = None,
    ) -> Candidate:
        self.bar.set_description("calibrating")
        self.bar.reset(self.options.calibration_passes)
        self.potential.set_params(params)
        result = calibrate(
            self.potential,
            mean,
            root,
            rank=rank or self.options.rank,
            max_passes=self.options.calibration_passes,
            temperature=temperature,
            patience=patience,
            on_pass=self.bar.update,
        )
        elbo = self._elbo(result.gaussian)
        candidate = Candidate(**vars(result), name=name, elbo=elbo, temperature=temperature)
        self.tried.append(candidate)
        return candidate

    def _elbo(self, gaussian: LowRankGaussian) -> float:
        return log_weights(self.potential, gaussian, 64).mean().item()

    def _pilot(self, initial_params: Tensor) -> dict[str, Tensor]:
        """Each choice's held-out log densities, widest first; none if nothing can be held out."""
        split = self.potential.data.split()
        if split is None:
            return {}
        potential, held_out = self.potential.on(split[0]), split[1]
        potential.set_params(initial_params)
        has_mode = self.mode is not None and self.mode.is_reached
        trajectory = Trajectory(
            potential, replace(self.options, checkpoint=None, find_mode=has_mode)
        )
        trajectory.run(self.bar)
        iterates = estimate(trajectory.progress.moments, "swag")
        pilot = Selection(potential, iterates, trajectory.mode, self.options, self.bar)
        candidates = [pilot._at_posterior(initial_params), *map(pilot._tempered, TEMPERATURES[1:])]
        names = [f"temperature {t:g}" for t in TEMPERATURES] + ["iterates"]
        densities = [
            held_out_density(potential, c, held_out) for c in (*candidates, pilot.iterates)
        ]
        return (
            dict(zip(names, densities, strict=True))
            if len(densities[0]) >= _FEWEST_HELD_OUT
            else {}
        )


def assess(potential: Potential, gaussian: LowRankGaussian, report: FitReport) -> None:
    """Fill in the report's ELBO and k̂, with fewer draws where each is costly."""
    is_cheap = len(potential.data.epoch) <= 32 and potential.size <= 10_000
    weights = log_weights(potential, gaussian, 1000 if is_cheap else 200)
    report.elbo, report.pareto_k = weights.mean().item(), pareto_k(weights)
    report.effective_share = effective_share(weights)

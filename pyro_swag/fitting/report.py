"""What a fit did, and how far to trust it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

#: Below the first k̂ an approximation is close, and below the second usable (Yao et al., 2018).
GOOD_PARETO_K, USABLE_PARETO_K = 0.5, 0.7
#: With this effective share the ratios are nearly equal, and k̂ describes only the far tails.
EVEN_WEIGHTS_SHARE = 0.9
#: Divergences hide about their own share of the posterior, all of it in one tail. This share
#: moves a 5% quantile by a tenth of its level.
DIVERGENT_SHARE = 0.005

_NAMED_SITES = 5
_WIDTHS = {
    "none": "that of the iterates, which depends on the learning rate",
    "dense": "calibrated from gradients, with all correlations",
    "subspace": "calibrated from gradients, with the strongest correlations",
    "held_out": "chosen on held-out rows",
}


class _Judged:
    def _judgement(self) -> tuple[Any, ...]:
        """`trusted`, `explanation`, and then each piece of `advice`."""
        raise NotImplementedError

    @property
    def trusted(self) -> bool | None:
        """Whether the error bars can be trusted. None where nothing has checked them."""
        return self._judgement()[0]

    @property
    def explanation(self) -> str:
        """The grounds for `trusted`, in words."""
        return self._judgement()[1]

    @property
    def advice(self) -> tuple[str, ...]:
        """What to do about it."""
        return self._judgement()[2:]

    def warning(self) -> str | None:
        """The explanation and the advice, unless the error bars can be trusted."""
        return None if self.trusted else " ".join(self._judgement()[1:])


@dataclass
class CorrectionReport(_Judged):
    """What the Markov chains did. Print it for a summary in words.

    Attributes:
        converged: Whether the chains ran to their end, reached the effective sample size
            that was asked for with an R-hat of at most 1.05, and diverged too seldom to matter.
        ess: The least effective sample size of any latent, in the bulk or in the tails.
        r_hat: The greatest rank-normalised split R-hat of any latent.
        slowest: The latent with that R-hat.
        divergences: How many of the draws' trajectories diverged.
        num_draws: The number of draws in each chain.
        gradients: The gradients that each chain took, warm-up included.
        non_centred: The sites of which some element was sampled in a non-centred form.
        warmed_up: False if the draws come from the warm-up, because it was cut short.
        seconds: The time that the chains took, without the fit.
        fallback: Why the model ran without tracing, which is slower, if it did.
    """

    converged: bool
    ess: float
    r_hat: float
    slowest: str
    divergences: int
    num_chains: int
    num_draws: int
    gradients: int
    non_centred: list[str] = field(default_factory=list)
    warmed_up: bool = True
    interrupted: bool = False
    seconds: float = 0.0
    fallback: str | None = None

    source = "chains"

    @property
    def verdict(self) -> str:
        """``"converged"``, ``"not converged"`` or ``"interrupted"``."""
        return "interrupted" if self.interrupted else "not " * (not self.converged) + "converged"

    def suspect(self, site: str) -> bool | str:
        """As in `FitReport`. Chains that have not converged leave every site suspect."""
        return not self.converged

    @property
    def divergent_share(self) -> float:
        return self.divergences / (self.num_chains * self.num_draws)

    def _judgement(self) -> tuple[Any, ...]:
        figures = (
            f"the least effective sample size is {self.ess:.0f}, R-hat is {self.r_hat:.3f} for "
            f"{self.slowest}, and {self.divergent_share:.1%} of the trajectories diverged."
        )
        if self.converged:
            return True, f"The {self.num_chains} Markov chains converged: {figures}"
        if self.interrupted:
            kept = f"Interrupted after {self.num_draws} draws in each chain, which are kept."
            return False, f"{kept} The chains may not have converged: {figures}"
        return (
            False,
            f"The chains have not converged after {self.gradients:,} gradients each, so the error "
            f"bars may be wrong: {figures}",
            "Look for a funnel or a hard edge in the model, or use tighter priors on scales."
            if self.warmed_up and self.divergent_share > DIVERGENT_SHARE
            else "Check that the posterior is proper, and that gradients reach the latents: "
            ".item(), NumPy and comparisons cut them off.",
            "For a larger budget, call CorrectedGuide(model, max_gradients=...).run(guide, *args).",
        )

    def rows(self) -> dict[str, Any]:
        draws = f"{self.num_draws} {'draws' if self.warmed_up else 'warm-up draws'}"
        return {
            "chains": f"{self.num_chains} of {draws}, after {self.gradients:,} gradients each",
            "ESS": f"{self.ess:.0f} or more",
            "R-hat": f"{self.r_hat:.3f} or less, for {self.slowest}",
            "divergences": str(self.divergences),
            "non-centred": ", ".join(self.non_centred),
        }

    def __str__(self) -> str:
        return _table(self, {"error bars": _marked(self), **self.rows()}, [])


@dataclass
class FitReport(_Judged):
    """The outcome of `AutoSWAG.fit`, `calibrate` or an SVI loop. Print it for a summary in words.

    Attributes:
        converged: Whether the last stage converged: the chains if they ran, and else calibration.
            Without calibration, whether the warm-up reached a mode. For a network, whether
            held-out rows stopped its training, or its snapshots no longer travel in one direction.
        source: What the guide's draws come from: ``"gaussian"``, ``"mixture"`` or ``"chains"``.
        reached_mode: Whether the warm-up reached a mode. None if it did not look for one.
        calibration: Where the Gaussian's width comes from. It is ``"dense"`` or ``"subspace"`` for
            gradients, ``"held_out"`` for a network's held-out rows, and ``"none"`` for the
            iterates alone.
        calibration_converged: Whether calibration stopped changing the Gaussian.
        mode_weights: The share of the posterior's mass in each mode that is served.
        relabellings: How many modes were left out because they only relabel one that is served.
        has_more_modes: Whether modes with mass were found and are not served.
        elbo: The evidence lower bound of the Gaussian, or of the mixture.
        log_evidence: The log marginal likelihood, estimated by importance sampling from the same.
        pareto_k: The tail shape k̂ of those importance ratios.
        effective_share: Their effective sample size, as a share of the draws.
        candidates: The ELBO of every Gaussian that was considered.
        checked: Whether short Markov chains have checked the Gaussian's error bars.
        suspect_sites: The sites for which the Gaussian failed that check, the worst first.
        site_errors: For each checked site, the worst error of a mean in standard deviations, and
            the worst ratio of the Gaussian's standard deviation to the true one, as estimated.
        chains: What the long Markov chains did, if the draws are theirs.
        no_chains: Why there are no chains, if the Gaussian did not pass its check.
        trajectories: How many trajectories took turns to give the snapshots.
        seconds: The time of the whole fit, chains included.
        collection_seconds: The part of it that went to warm-up and snapshots.
        fallback: Why the model ran without tracing, which is slower, if it did.
        recipe: ``"statistical"`` or ``"network"``; or ``"svi"`` if your own SVI loop did the fit.
        held_out: For a network, the mean log density of a held-out observation under each width.
        scales: For a network, the chosen weights of the diagonal and the low-rank covariance.
        epochs: For a network, the number of passes over the training rows.
        restarts: For a network, how many restarts the mixture holds.
        kick: The size of the noise that they started with, relative to the weights' own.
    """

    converged: bool
    reached_mode: bool | None = None
    calibration: str = "none"
    calibration_converged: bool = True
    source: str = "gaussian"
    mode_weights: list[float] = field(default_factory=list)
    relabellings: int = 0
    has_more_modes: bool = False
    elbo: float | None = None
    log_evidence: float | None = None
    pareto_k: float | None = None
    effective_share: float | None = None
    candidates: dict[str, float] = field(default_factory=dict)
    checked: bool = False
    suspect_sites: list[str] = field(default_factory=list)
    site_errors: dict[str, list[float]] = field(default_factory=dict)
    chains: CorrectionReport | None = None
    no_chains: str | None = None
    num_snapshots: int = 0
    trajectories: int = 1
    steps: int = 0
    interrupted: bool = False
    seconds: float = 0.0
    collection_seconds: float = 0.0
    fallback: str | None = None
    recipe: str = "statistical"
    held_out: dict[str, float] = field(default_factory=dict)
    scales: list[float] | None = None
    epochs: int | None = None
    restarts: int = 0
    kick: float | None = None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "FitReport":
        """The inverse of `dataclasses.asdict`. Formats 1 and 2 had two more fields."""
        fields = {k: v for k, v in state.items() if k not in ("temperature", "compile_seconds")}
        chains = fields.pop("chains", None)
        return cls(**fields, chains=chains and CorrectionReport(**chains))

    def record(self, checks: list[Any]) -> None:
        """Keep each site's worst errors in these checks, one for each mode."""
        found = [item for errors in checks if errors for item in errors.items()]
        for site, errors in sorted(found, key=lambda item: item[1], reverse=True):
            if errors.is_suspect and site not in self.site_errors:
                self.suspect_sites.append(site)
            self.site_errors.setdefault(site, [errors.shift, errors.ratio])
        self.checked = bool(self.suspect_sites) or None not in checks

    @property
    def verdict(self) -> str:
        """What is known of the error bars that the guide serves.

        They are right if this is ``"passed"``, as a Gaussian does its check, or ``"converged"``,
        as chains do. Otherwise it is ``"suspect"``, ``"not converged"``, ``"unchecked"`` or
        ``"interrupted"``.
        """
        if self.interrupted or (self.chains and self.chains.interrupted):
            return "interrupted"
        if self.has_more_modes or (self.suspect_sites and not self.chains):
            return "suspect"
        if self.chains:
            return self.chains.verdict
        return "unchecked" if not self.checked else "passed" if self.converged else "not converged"

    def suspect(self, site: str) -> bool | str:
        """Whether the error bars that the guide serves for `site` are in doubt, or "unchecked"."""
        if self.has_more_modes or self.chains:
            return not self.trusted
        if not self.checked or (self.suspect_sites and site not in self.site_errors):
            return "unchecked"
        return site in self.suspect_sites or not self.converged

    def _judgement(self) -> tuple[Any, ...]:
        correct = self.no_chains or "Call guide.correct() with the model's arguments for chains."
        calibrate = "Call guide.calibrate() with the model's arguments, to set and check the width."
        if self.interrupted:
            said = f"The fit was interrupted after {self.num_snapshots} snapshots, which are kept."
            return False, said, "Call fit() again with the same data to continue."
        if self.has_more_modes:
            said = "The posterior has more modes than the guide keeps, so some mass is missing."
            return False, said, "Use priors or constraints that rule out the modes you do not mean."
        if self.chains:
            return self.chains._judgement()
        if self.recipe == "network":
            said = (
                f"This is a network's guide, whose width is {_WIDTHS[self.calibration]}. The error "
                "bars of single weights are not those of the posterior."
            )
            return None, said, "Score its predictions on held-out rows with compare()."
        if self.suspect_sites:
            found = "; ".join(map(self._finding, self.suspect_sites[:_NAMED_SITES]))
            found += "; and more in report.suspect_sites" * (len(self.suspect_sites) > _NAMED_SITES)
            said = f"Short Markov chains found wrong error bars: {found}."
            return False, f"{said} The true errors may be larger.", correct
        if self.checked and self.converged:
            return True, "Short Markov chains found no site whose mean or width is off."
        if self.recipe == "svi":
            return None, "Your SVI loop did the fit, and nothing has checked it.", calibrate
        if self.calibration == "none":
            return False, f"The width is {_WIDTHS['none']}.", calibrate
        if not self.converged:
            more = "Check that the posterior is proper, or raise calibration_passes."
            return False, "The fit did not converge, so its error bars may be wrong.", more, correct
        return None, "The fit converged, but its error bars were not checked.", correct

    def _finding(self, site: str) -> str:
        shift, ratio = self.site_errors[site]
        mean = f", and a mean about {shift:,.1f} sd off" * (shift > abs(math.log(ratio)) / 2)
        return f"'{site}' has about {ratio:.2g} times its true sd{mean}"

    def __str__(self) -> str:
        weights = ", ".join(f"{weight:.3f}" for weight in self.mode_weights)
        rows: dict[str, Any] = {
            "recipe": self.recipe,
            "source": self.source,
            "error bars": _marked(self),
            "modes": len(self.mode_weights) > 1 and f"{len(self.mode_weights)}, of mass {weights}",
            "relabelled": self.relabellings
            and f"{self.relabellings} more modes differ only in their labels, and are left out",
            "Gaussian": self.suspect_sites and f"wrong for {', '.join(self.suspect_sites)}",
        }
        rows |= self.chains.rows() if self.chains else self._gaussian_rows()
        work = [f"{self.num_snapshots} snapshots", f"{self.steps} steps"]
        return _table(self, rows, work + [f"{self.epochs} epochs"] * bool(self.epochs))

    def _gaussian_rows(self) -> dict[str, Any]:
        mix = "{:.3g} × diagonal + {:.3g} × low-rank, ".format(*self.scales) if self.scales else ""
        scores = ", ".join(f"{name} {score:.3f}" for name, score in self.held_out.items())
        is_unsettled = self.recipe == "svi" and not self.converged
        rows = {
            "converged": "yes" if self.converged else "NO",
            "width": "not yet settled" if is_unsettled else mix + _WIDTHS[self.calibration],
            "restarts": self.kick and f"{self.restarts}, with a kick of {self.kick:.3g}",
            "held out": scores and f"log density of an observation: {scores}",
        }
        if self.elbo is None or self.pareto_k is None:
            return rows
        meaning = "the Gaussian misses part of the joint posterior"
        if self.pareto_k < GOOD_PARETO_K:
            meaning = "the Gaussian is close to the posterior"
        elif (self.effective_share or 0) > EVEN_WEIGHTS_SHARE:
            meaning = "only the far tails differ: the importance ratios are nearly equal"
        elif self.pareto_k < USABLE_PARETO_K:
            meaning = "usable, though the posterior's tails are heavier than the Gaussian's"
        return rows | {"ELBO": f"{self.elbo:.2f}", "Pareto k": f"{self.pareto_k:.2f}: {meaning}"}


def _marked(report: FitReport | CorrectionReport) -> str:
    return report.verdict.upper() if report.trusted is False else report.verdict


def _table(report: FitReport | CorrectionReport, rows: Mapping[str, Any], work: list[str]) -> str:
    work = work + [f"{report.seconds:.1f} s"] * bool(report.seconds)
    rows = {**rows, "work": ", ".join(work), "not traced": report.fallback}
    return "\n".join(f"{name:<12} {text}" for name, text in rows.items() if text)

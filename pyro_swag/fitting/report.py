"""What a fit did, and how far to trust it."""

from dataclasses import dataclass, field

#: Below the first k̂ an approximation is close, and below the second usable (Yao et al., 2018).
GOOD_PARETO_K, USABLE_PARETO_K = 0.5, 0.7
#: With this effective share the ratios are nearly equal, and k̂ describes only the far tails.
EVEN_WEIGHTS_SHARE = 0.9


@dataclass
class FitReport:
    """The outcome of `AutoSWAG.fit`, `calibrate` or an SVI loop. Print it for a summary in words.

    Attributes:
        converged: Whether calibration stopped changing the Gaussian. Without calibration, whether
            the warm-up reached a mode. For a network, whether training ran to its end.
        reached_mode: Whether the warm-up reached a mode. None if it did not look for one.
        calibration: Where the width comes from. It is ``"dense"`` or ``"subspace"`` for gradients,
            ``"held_out"`` for a network's held-out rows, and ``"none"`` for the iterates alone.
        temperature: Always 1, except in a network's guide that was saved by version 0.1.
        elbo: The evidence lower bound of the Gaussian that was kept.
        pareto_k: The tail shape k̂ of the importance ratios of posterior to Gaussian.
        effective_share: The effective sample size of those ratios, as a share of the draws.
        candidates: The ELBO of every Gaussian that was considered.
        held_out: For a network, the mean log density of a held-out observation under each width.
        collection_seconds: The part of `seconds` that went to warm-up and snapshots.
        fallback: Why the model ran without tracing, which is slower, if it did.
        recipe: ``"statistical"`` or ``"network"``; or ``"svi"`` if your own SVI loop did the fit.
        checked: Whether short Markov chains have checked the error bars.
        suspect_sites: The sites whose mean or width failed that check.
        site_errors: For each checked site, the worst error of a mean in standard deviations, and
            the worst ratio of the guide's standard deviation to the true one. Both are estimates.
        scales: For a network, the chosen weights of the diagonal and the low-rank covariance.
        epochs: For a network, the number of passes over the training rows.
    """

    converged: bool
    reached_mode: bool | None = None
    calibration: str = "none"
    temperature: float = 1.0
    elbo: float | None = None
    pareto_k: float | None = None
    effective_share: float | None = None
    candidates: dict[str, float] = field(default_factory=dict)
    held_out: dict[str, float] = field(default_factory=dict)
    num_snapshots: int = 0
    steps: int = 0
    interrupted: bool = False
    seconds: float = 0.0
    collection_seconds: float = 0.0
    compile_seconds: float = 0.0
    fallback: str | None = None
    recipe: str = "statistical"
    checked: bool = False
    suspect_sites: list[str] = field(default_factory=list)
    site_errors: dict[str, list[float]] = field(default_factory=dict)
    scales: list[float] | None = None
    epochs: int | None = None

    @property
    def pareto_k_meaning(self) -> str:
        if self.pareto_k is None:
            return "not measured"
        if self.pareto_k < GOOD_PARETO_K:
            return "the Gaussian is close to the posterior"
        if (self.effective_share or 0) > EVEN_WEIGHTS_SHARE:
            return "only the far tails differ: the importance ratios are nearly equal"
        if self.pareto_k < USABLE_PARETO_K:
            return "usable, though the posterior's tails are heavier than the Gaussian's"
        return "the Gaussian misses part of the joint posterior"

    def __str__(self) -> str:
        rows = {"recipe": self.recipe}
        if self.interrupted:
            rows["status"] = "interrupted; call fit() again to continue"
        rows |= self._network_rows() if self.recipe == "network" else self._statistical_rows()
        rows["work"] = f"{self.num_snapshots} snapshots, {self.steps} steps"
        if self.epochs:
            rows["work"] += f" in {self.epochs} epochs"
        if self.seconds:
            rows["work"] += f", {self.seconds:.1f} s"
        if self.compile_seconds:
            rows["work"] += f", of which {self.compile_seconds:.1f} s compiling"
        if self.fallback:
            rows["not traced"] = self.fallback
        return "\n".join(f"{name:<12} {text}" for name, text in rows.items())

    def _network_rows(self) -> dict[str, str]:
        if self.scales is None:
            return {"width": _WIDTHS[self.calibration]}
        diagonal, low_rank = self.scales
        scores = ", ".join(f"{name} {score:.3f}" for name, score in self.held_out.items())
        return {
            "width": f"{diagonal:.3g} × diagonal + {low_rank:.3g} × low-rank, "
            + _WIDTHS[self.calibration],
            "held out": f"log density of an observation: {scores}",
        }

    def _statistical_rows(self) -> dict[str, str]:
        rows = {"converged": "yes" if self.converged else "NO", "width": _WIDTHS[self.calibration]}
        if self.suspect_sites:
            rows["error bars"] = f"SUSPECT for {', '.join(self.suspect_sites)}; call correct()"
        else:
            rows["error bars"] = "passed the check" if self.checked else "not checked"
        if self.elbo is not None:
            rows["ELBO"] = f"{self.elbo:.2f}"
        if self.pareto_k is not None:
            rows["Pareto k"] = f"{self.pareto_k:.2f}: {self.pareto_k_meaning}"
        return rows


_WIDTHS = {
    "none": "that of the iterates, which depends on the learning rate",
    "dense": "calibrated from gradients, with all correlations",
    "subspace": "calibrated from gradients, with the strongest correlations",
    "held_out": "chosen on held-out rows",
}

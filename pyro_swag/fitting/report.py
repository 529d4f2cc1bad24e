"""What a fit did, and how far to trust it."""

from dataclasses import dataclass, field


@dataclass
class FitReport:
    """The outcome of `AutoSWAG.fit` or `calibrate`. Print it for a summary in words.

    Attributes:
        converged: Whether the calibration that was kept settled; without one, whether the
            warm-up reached a mode.
        reached_mode: Whether the warm-up reached a mode. None if it did not look for one.
        calibration: ``"dense"``, ``"subspace"``, or ``"none"`` for the published estimator.
        temperature: Below 1, held-out observations favoured a narrower Gaussian than the
            posterior's, and it was calibrated to the posterior raised to 1/temperature.
        elbo: The evidence lower bound of the Gaussian that was kept.
        pareto_k: The tail shape k̂ of the importance ratios of posterior to Gaussian.
        effective_share: The effective sample size of those ratios, as a share of the draws.
        candidates: The ELBO of every Gaussian that was considered.
        held_out: The mean held-out log density of each, where that decided among them.
        collection_seconds: The part of `seconds` that went to warm-up and snapshots.
        fallback: Why the model ran without tracing, which is slower, if it did.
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

    @property
    def pareto_k_meaning(self) -> str:
        if self.pareto_k is None:
            return "not measured"
        if self.pareto_k < 0.5:
            return "the Gaussian is close to the posterior"
        if (self.effective_share or 0) > 0.9:
            return "only the far tails differ: the importance ratios are nearly equal"
        if self.pareto_k < 0.7:
            return "usable, though the posterior's tails are heavier than the Gaussian's"
        return (
            "the Gaussian misses part of the joint posterior, as is usual with many latents; "
            "check any interval that matters against MCMC or held-out data"
        )

    def __str__(self) -> str:
        calibration = {
            "none": "none: the width is that of the iterates, and depends on the learning rate",
            "dense": "dense: all correlations, from gradients",
            "subspace": "subspace: scales and leading directions, from gradients",
        }[self.calibration]
        if self.temperature != 1:
            calibration += f", at temperature {self.temperature:g}"
        mode = {True: "reached a mode", False: "reached no mode", None: "sought no mode"}
        status = "interrupted" if self.interrupted else "yes" if self.converged else "NO"
        rows = {"converged": f"{status} (the warm-up {mode[self.reached_mode]})"}
        if self.held_out and not self.converged:
            rows["converged"] = "no: the posterior is far from Gaussian, as a network's is"
        rows["calibration"] = calibration
        if self.held_out:
            rows["held out"] = ", ".join(f"{name} {v:.3f}" for name, v in self.held_out.items())
        if self.elbo is not None:
            rows["ELBO"] = f"{self.elbo:.2f}"
            rows["Pareto k"] = f"{self.pareto_k:.2f}: {self.pareto_k_meaning}"
        rows["work"] = f"{self.num_snapshots} snapshots, {self.steps} steps, {self.seconds:.1f} s"
        if self.compile_seconds:
            rows["work"] += f", of which {self.compile_seconds:.1f} s compiling"
        if self.fallback:
            rows["not traced"] = self.fallback
        return "\n".join(f"{name:<12} {text}" for name, text in rows.items())

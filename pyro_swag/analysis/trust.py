"""Whether a guide can be trusted, read from the report of its fit."""

from dataclasses import dataclass
from typing import Any

from ..fitting.convergence import CorrectionReport
from ..fitting.report import FitReport

#: The most suspect sites that are described one by one.
_SITES_SHOWN = 5
_CORRECT = "Call guide.correct() with the model's arguments, and use the guide that it returns."


@dataclass(frozen=True)
class Trust:
    """A judgement of a guide.

    Attributes:
        trusted: None where nothing has checked the guide's error bars.
        reason: The answer in words, with its grounds.
    """

    trusted: bool | None
    reason: str
    advice: tuple[str, ...] = ()


_UNCALIBRATED = Trust(
    False,
    "Not for its error bars. Its width is that of SGD's iterates, which depends on the learning "
    "rate and the batch size, and is not the width of the posterior.",
    ("Call guide.calibrate() with the model's arguments, to set the width from gradients.",),
)


def uses_iterates(source: Any) -> bool:
    """Whether the width of a guide or collector is that of its iterates, up to a scale."""
    report = getattr(source, "report", None)
    return getattr(report, "calibration", None) not in ("dense", "subspace")


def trust_in_gaussian(report: FitReport | None, num_snapshots: int) -> Trust:
    if report is None and not num_snapshots:
        return Trust(False, "No. It has not been fitted.", ("Call guide.fit() with your data.",))
    if report is None:
        return _UNCALIBRATED
    if report.interrupted:
        advice = "Call guide.fit() again with the same data. It continues where it stopped."
        return Trust(False, "No. Its fit was interrupted.", (advice,))
    if report.recipe == "network":
        return _trust_in_network(report)
    if report.suspect_sites:
        reason = f"No. Short Markov chains found wrong error bars. {_site_errors(report)}"
        return Trust(False, reason, (_CORRECT,))
    if report.checked and report.converged:
        return Trust(
            True,
            "Yes, as far as the check can tell. The fit converged, and short Markov chains found "
            "no site whose mean or width is off. They cannot find a distant second mode.",
        )
    if report.checked:
        reason = (
            "Not for certain. The fit did not converge, although short Markov chains found no "
            "site whose mean or width is off."
        )
        return Trust(None, reason, (_CORRECT,))
    if report.calibration == "none":
        return _UNCALIBRATED
    if report.recipe == "svi":
        reason = "That is not known. Your SVI loop fitted it, and nothing has checked the result."
        advice = (
            "Call guide.calibrate() with the model's arguments, to finish the fit and check it."
        )
        return Trust(None, reason, (advice,))
    if not report.converged:
        return Trust(False, "No. The fit did not converge, and was not checked.", (_CORRECT,))
    reason = "That is not known. The fit converged, but its error bars were not checked."
    if report.pareto_k is not None:
        reason += f" Its Pareto k is {report.pareto_k:.2f}: {report.pareto_k_meaning}."
    advice = "To see how far off they are, compare it with the result of guide.correct()."
    return Trust(None, reason, (advice,))


def trust_in_chains(report: CorrectionReport | None) -> Trust:
    if report is None:
        return Trust(False, "No. It has no draws yet.", (_CORRECT,))
    if not report.converged:
        return Trust(False, f"No. {report.warning()}")
    return Trust(
        True,
        f"Yes. Its {report.num_chains} Markov chains converged: the effective sample size is at "
        f"least {report.ess:.0f}, R-hat is at most {report.r_hat:.3f}, and "
        f"{report.divergent_share:.1%} of the trajectories diverged. The chains cannot find a "
        "mode that all their starts missed.",
    )


def _trust_in_network(report: FitReport) -> Trust:
    weights = "The error bars of single weights are not those of the posterior."
    if report.calibration != "held_out":
        return Trust(
            None,
            "That is not known. It is a network's guide, and its width was not chosen on "
            f"held-out rows. {weights}",
            ("Score its predictions on held-out rows with compare().",),
        )
    return Trust(
        None,
        "Only for predictions on data like the training rows. It is a network's guide, and its "
        f"width was chosen on held-out rows. {weights}",
    )


def _site_errors(report: FitReport) -> str:
    sentences = []
    for site in report.suspect_sites[:_SITES_SHOWN]:
        shift, ratio = report.site_errors[site]
        sentences.append(
            f"In '{site}', the worst mean is off by about {abs(shift):.1f} standard deviations, "
            f"and the worst width is about {ratio:.2g} times the true one."
        )
    if others := report.suspect_sites[_SITES_SHOWN:]:
        sentences.append(f"{len(others)} more sites are in report.suspect_sites.")
    return " ".join(sentences)

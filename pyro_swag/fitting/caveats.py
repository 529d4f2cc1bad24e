"""The one warning that a fit ends with, if there is a reason to doubt it."""

import math

import torch

from ..core.errors import warn
from ..core.gaussian import LowRankGaussian
from ..core.layout import FlatLayout
from ..models.target import Target
from .check import check_warning
from .options import FitOptions
from .report import FitReport
from .result import Result

#: Nats for each latent that matching the marginals may cost before the rank is called too low.
#: Error bars a third too wide cost about that.
WIDENING_COST = 0.1
#: An sd of fewer floating-point steps than this is mostly rounding.
RESOLVED_STEPS = 3


def caveat(result: Result, options: FitOptions, layout: FlatLayout) -> str | None:
    """The reasons to doubt the result's error bars."""
    report = result.report
    assert report is not None
    if report.interrupted:
        return (
            f"Interrupted after {report.num_snapshots} snapshots, which are kept. The fit is not "
            "finished, so do not trust its error bars. Call fit() again to continue."
        )
    if report.recipe == "network":
        return None
    if result.gaussian is None:
        return _not_converged(report) if report.reached_mode is False else None
    doubts = [
        # Chains cannot resolve such a posterior either, so their verdict would mislead.
        _unresolved(result.gaussian, layout) or (check_warning(report) if options.check else None),
        _rank_too_low(report, options.rank, layout.size)
        if report.converged
        else _not_converged(report),
    ]
    return " ".join(filter(None, doubts)) or None


def check_all_rows_seen(target: Target) -> None:
    if not math.isclose(share := target.data.share_seen(), 1):
        warn(
            f"calibrate() was given one minibatch or several, {share:.1%} of the rows. The model "
            "scales them up, so the mean is less sure than the error bars say. Pass all the data, "
            "or a loader of it."
        )


def _not_converged(report: FitReport) -> str:
    rank = " or rank" if report.calibration == "subspace" else ""
    return (
        "The fit did not converge, so its error bars may be wrong. Raise warmup_steps or "
        f"calibration_passes{rank}, and check that the posterior is proper. See guide.report."
    )


def _unresolved(gaussian: LowRankGaussian, layout: FlatLayout) -> str | None:
    loc = gaussian.loc
    lost = gaussian.stddev < RESOLVED_STEPS * torch.finfo(loc.dtype).eps * loc.abs()
    if not lost.any():
        return None
    return (
        f"The posterior of {layout.label(int(lost.nonzero()[0]))} is too narrow for {loc.dtype} "
        "to resolve at its size, so its error bar is rough. Centre the data, or work in float64."
    )


def _rank_too_low(report: FitReport, rank: int, size: int) -> str | None:
    # Widening the diagonal to the marginal variances costs ELBO, and more the more is missing.
    cost = max(report.candidates.values()) - (report.elbo or 0)
    if report.calibration != "subspace" or not cost > WIDENING_COST * size:
        return None
    return (
        f"The latents are more correlated than rank {rank} can hold. Each one's error bar is "
        "matched, but those of their combinations, such as predictions, can be too wide. "
        f"rank={size} keeps every correlation."
    )

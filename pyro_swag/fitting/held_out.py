"""Judging Gaussians by the observations that their fit has not seen."""

import math

import torch
from torch import Tensor

from ..models.calls import Call
from ..models.log_joint import trace_at
from ..models.potential import Potential
from ..models.sites import is_data, sample_sites, scored_shape
from .calibration import Calibrated

TEMPERATURES = (1.0, 0.1)
_DRAWS = 48
#: In nats: the most that one row counts against a choice, and the most that capping may hide.
_MOST_PER_ROW, _MOST_HIDDEN = 3.0, 1.0


def held_out_density(potential: Potential, candidate: Calibrated, calls: list[Call]) -> Tensor:
    """The log predictive density of each observation that `calls` leave unmasked."""
    potential.set_params(candidate.params)
    rows = []
    for draw in candidate.gaussian.draw(_DRAWS):
        values, parts = potential.latents.constrain(draw), []
        for call in calls:
            for site in sample_sites(trace_at(potential.log_joint.model, values, call)):
                if is_data(site) and scored_shape(site) and site["mask"] is not False:
                    log_prob = site["fn"].log_prob(site["value"])
                    parts.append(log_prob[site["mask"].expand(log_prob.shape)])
        rows.append(torch.cat(parts))
    densities = torch.stack(rows).nan_to_num(-1e30, neginf=-1e30).cpu().double()
    return densities.logsumexp(0) - math.log(_DRAWS)


def chosen_temperature(posterior: Tensor, tempered: Tensor, iterates: Tensor) -> float | None:
    """Which of `TEMPERATURES` to keep, or None for the iterates, given held-out log densities.

    The posterior's own Gaussian stays unless another is measurably better, and the tempered one
    must measurably beat the iterates'. Each row's loss is capped: among a few dozen rows, one
    outlier would otherwise make the standard error so large that nothing is measurable.
    """
    plain = torch.stack([posterior, tempered, iterates])
    capped = (plain - plain.amax(0)).clamp_min(-_MOST_PER_ROW)
    means = plain.mean(1)
    narrower = 1 if _beats(capped[1], capped[2]) and means[1] > means[2] else 2
    if not _beats(capped[narrower], capped[0]) or means[0] > means[narrower] + _MOST_HIDDEN:
        return TEMPERATURES[0]
    return TEMPERATURES[1] if narrower == 1 else None


def _beats(scores: Tensor, others: Tensor) -> bool:
    """By more than one standard error."""
    gap = scores - others
    return bool(gap.mean() > gap.std() / math.sqrt(len(gap)))

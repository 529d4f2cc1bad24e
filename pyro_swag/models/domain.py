"""Checking that a fit, which runs without Pyro's validation, ended where the model is defined.

Outside its support a density's formula often stays finite, and can be higher than anywhere inside.
"""

from collections.abc import Iterable
from itertools import cycle

import torch
from torch import Tensor

from ..core.errors import ModelError, warn
from ..core.gaussian import LowRankGaussian
from ..core.validation import validated
from .calls import Call
from .contexts import forked_rng, seeded
from .potential import Potential

_DRAWS = 20
_CURE = (
    "Give the latents priors whose supports keep every argument and observation valid, or "
    "transform them in the model."
)


def check_point(potential: Potential, point: Tensor) -> None:
    """Refuse a mean or mode at which the model fails validation, if that is switched on."""
    if (fault := _fault(potential, point[: potential.size], potential.data.epoch)) is not None:
        raise ModelError(f"The fit ended where the model is not defined. {fault}. {_CURE}")


def check_gaussian(potential: Potential, gaussian: LowRankGaussian) -> None:
    """As `check_point` for the mean, with a warning if some draws fail."""
    check_point(potential, gaussian.loc)
    epoch = potential.data.epoch
    with forked_rng(gaussian.loc.device):
        pairs = zip(gaussian.stream(_DRAWS), cycle(epoch))
        faults = [fault for draw, call in pairs if (fault := _fault(potential, draw, [call]))]
    if faults:
        warn(
            f"The model is not defined at {len(faults)} of {_DRAWS} draws from the guide, so its "
            f"error bars may be wrong. {faults[0]}. {_CURE}"
        )


@torch.no_grad()
@validated()
def _fault(potential: Potential, point: Tensor, calls: Iterable[Call]) -> str | None:
    with forked_rng(point.device):
        for call in calls:
            try:
                with seeded(call.seed, point.device):
                    potential.log_joint(point.to(potential.start), call)
            except ValueError as error:
                return str(error).partition(", but found")[0][:300]
    return None

"""Checking that a fit, which runs without Pyro's validation, ended where the model is defined.

Outside its support a density's formula often stays finite, and can be higher than anywhere inside.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import chain, repeat

import torch
from torch import Tensor

from ..core.errors import ModelError, warn
from ..core.gaussian import LowRankGaussian
from ..core.validation import validated
from .calls import Call
from .contexts import forked_rng, full_precision, seeded
from .target import Target

#: This many draws notice, two times in three, a Gaussian with 5% of its mass outside the model.
DOMAIN_DRAWS = 20

_CURE = (
    "Give the latents priors whose supports keep every argument and observation valid, or "
    "transform them in the model."
)


def check_point(target: Target, point: Tensor, params: Tensor | None = None) -> None:
    """Refuse a mean or mode at which the model fails validation, if that is switched on."""
    if (fault := _fault(target, point[: target.size], params, target.data.epoch)) is not None:
        raise ModelError(f"The fit ended where the model is not defined. {fault}. {_CURE}")


def check_gaussian(
    target: Target,
    gaussian: LowRankGaussian,
    params: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> None:
    """As `check_point` for the mean, with a warning if some draws fail."""
    check_point(target, gaussian.loc, params)
    seed = (
        None
        if generator is None
        else int(torch.randint(2**31, (), generator=generator, device="cpu"))
    )
    calls = chain.from_iterable(repeat(target.data.epoch))
    with forked_rng(gaussian.loc.device), seeded(seed, gaussian.loc.device):
        pairs = zip(gaussian.stream(DOMAIN_DRAWS), calls, strict=False)
        faults = [fault for draw, call in pairs if (fault := _fault(target, draw, params, [call]))]
    if faults:
        warn(
            f"The model is not defined at {len(faults)} of {DOMAIN_DRAWS} draws from the guide, so "
            f"its error bars may be wrong. {faults[0]}. {_CURE}"
        )


@torch.no_grad()
@validated()
def _fault(
    target: Target, point: Tensor, params: Tensor | None, calls: Iterable[Call]
) -> str | None:
    using = nullcontext() if params is None else target.using(params)
    with using, full_precision(), forked_rng(point.device):
        for call in calls:
            try:
                with seeded(call.seed, point.device):
                    target.log_joint(point.to(target.start), call)
            except (ValueError, torch.linalg.LinAlgError) as error:
                return str(error).partition(", but found")[0][:300].rstrip(".")
    return None

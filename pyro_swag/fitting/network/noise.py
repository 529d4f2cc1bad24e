"""Setting a network's noise scales for rows that it has not seen."""

import math
from collections.abc import Mapping
from itertools import islice

import torch
from torch import Tensor

from ...core.gaussian import LowRankGaussian
from .held_out import HeldOut
from .initialise import MOST_HELD_OUT
from .plan import Plan


def with_noise(
    plan: Plan,
    centre: Tensor,
    gaussian: LowRankGaussian,
    unseen: Mapping[str, Tensor],
    generator: torch.Generator,
) -> Tensor:
    """`centre` with its noise scales set, given those that suited the held-out rows, `unseen`.

    Training fits a noise scale to the training residuals, which are too small where the network
    overfits. A few dozen held-out rows give a rough scale, but they measure that optimism well:
    it is how much more noise they needed before the final fit saw them than after.
    """
    if unseen and plan.repeats:
        assert plan.held_out is not None
        data, params = plan.whole.data, centre[plan.whole.size :]
        count = math.ceil(data.num_batches * min(1, MOST_HELD_OUT / data.num_rows))
        calls = [*islice(data.stream(generator), count)]
        training = HeldOut(plan.whole, plan.serving, plan.architecture, calls, generator)
        fitted, seen = (rows.best_noise(gaussian, params) for rows in (training, plan.held_out))
        unseen = {
            name: fitted[name] + value.to(centre) - seen[name] for name, value in unseen.items()
        }
    centre = centre.clone()
    for name, value in unseen.items():
        centre[plan.architecture.noise[name]] = value
    return centre

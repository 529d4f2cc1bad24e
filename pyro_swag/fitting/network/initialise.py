"""The first stage: minibatches, held-out rows, a budget, and weights to start from."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to
from torch.distributions.transforms import IndependentTransform, identity_transform

from ...core.errors import SWAGError
from ...core.gaussian import spawn_generator
from ...models.architecture import Architecture
from ...models.calls import Arguments, Call
from ...models.data import Data
from ...models.evaluation_mode import evaluation_mode
from ...models.serving import Serving
from ...models.sites import is_data, sample_sites
from ...models.target import Target
from ..monitor import Monitor
from ..options import FitOptions
from ..state import FitState, Info
from .held_out import HeldOut
from .plan import Plan
from .windows import BATCH_SIZE, LEAST_BATCHES, Window, budget, ladder, warm_up_and_collect

#: BatchNorm needs several rows, however few there are in all.
LEAST_BATCH_SIZE = 4
#: Weights that are trained already get rates this much lower, as in fine-tuning.
FINE_TUNING = 0.3
#: The typical size of a latent or parameter that no layer gives a size, such as a log noise scale.
OTHER_UNIT = 0.3
#: The share of the rows that choose the window and the width, and the most that are needed. With
#: a thousand, the standard error of a difference in log density is about 0.005.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 1000


def initialise(
    target: Target,
    state: FitState,
    generator: torch.Generator,
    options: FitOptions,
    monitor: Monitor,
) -> tuple[FitState, Info]:
    """Make the `Plan`. Unless the fit is being resumed, also give the weights their start."""
    is_resumed = "seed" in state.memo
    seed = state.memo.get("seed", spawn_generator(generator).initial_seed())
    generator = torch.Generator("cpu").manual_seed(seed)
    whole = trial = target.on(target.data.in_batches(_batch_size(target.data, options)))
    steps = budget(options, whole.data)
    windows, calls = ladder(options, steps), None
    if options.validation is not None:
        calls = _validation_calls(target, options.validation)
    elif options.calibrate or windows:
        split = whole.data.hold_out(HELD_OUT_SHARE, MOST_HELD_OUT, generator)
        if split is not None:
            trial, calls = target.on(split[0]), split[1]
    if not (windows and calls):
        windows = warm_up_and_collect(options, steps, trial is not whole)
    windows = [Window(*window) for window in state.memo.get("windows", windows)]

    architecture, serving = Architecture.of(whole), Serving.of(target, generator)
    held_out = HeldOut(trial, serving, architecture, calls, generator) if calls else None
    units, start = _units_and_start(target, architecture, state.point, generator)
    if architecture.trained:
        units = units * FINE_TUNING
    if not (is_resumed or options.keeps_start):
        state = replace(state, point=start)
    plan = Plan(whole, trial, held_out, serving, architecture, units, windows)
    first = torch.cat([state.point, state.params])
    memo = {"first": first, **state.memo, "seed": seed, "windows": windows}
    state = replace(state, plan=plan, serving=serving, memo=memo)
    monitor.keep(state)
    return state, {"recipe": "network"}


def _batch_size(data: Data, options: FitOptions) -> int:
    small = max(data.num_rows // LEAST_BATCHES, LEAST_BATCH_SIZE)
    return options.batch_size or min(BATCH_SIZE, small)


def _validation_calls(target: Target, validation: Any) -> list[Call]:
    args = validation if isinstance(validation, tuple) else (validation,)
    arguments = Arguments(target.model, args, {})
    if not (isinstance(validation, tuple) or arguments.is_loader):
        raise SWAGError(
            "validation must be a tuple of the model's arguments, such as (x, y), or a loader of "
            f"them, and not a {type(validation).__name__}."
        )
    with evaluation_mode(target.model), torch.no_grad():
        trace = target.trace(target.start, target.params, arguments.first())
        if not any(map(is_data, sample_sites(trace))):
            raise SWAGError(
                "The validation data have no observations to score. Pass the targets too, as in "
                "validation=(x, y), to a model that observes them with pyro.sample."
            )
        return list(Data(target.log_joint, arguments).epoch)


def _units_and_start(
    target: Target, architecture: Architecture, point: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """PyTorch's fan-in initialisation, about the prior's mean and no wider than the prior.

    A prior whose mean differs from weight to weight is centred on weights to start from.
    """
    sizes, centres = architecture.sizes, architecture.centres
    units, start = sizes.where(sizes > 0, OTHER_UNIT), point.clone()
    uniform = torch.rand(target.size, generator=generator, device="cpu").to(point) * 2 - 1
    flats = (units, start, sizes, centres, uniform)
    parts = [target.latents.layout.unflatten(flat[: target.size]) for flat in flats]
    for name, prior in architecture.priors.items():
        unit, value, size, centre, noise = (part[name] for part in parts)
        mean, spread = _mean_and_spread(prior, value)
        unit.clamp_(max=spread)
        if name not in architecture.trained and value.numel():
            offsets = size.minimum(spread) * noise * (mean.min() == mean.max())
            value.copy_(value.where(centre.isnan(), centre.where(mean == 0, mean) + offsets))
    return units, start


def _mean_and_spread(prior: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """Zero and infinity for a prior that is constrained, or has no moments."""
    transform = biject_to(prior.support)
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    try:
        if transform == identity_transform:
            mean, spread = (part.detach().to(like) for part in (prior.mean, prior.stddev))
            return mean.nan_to_num(0, 0, 0), spread.nan_to_num(math.inf, math.inf)
    except NotImplementedError:
        pass
    return torch.zeros_like(like), torch.full_like(like, math.inf)

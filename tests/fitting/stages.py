"""Running one stage by itself."""

from dataclasses import replace

import torch

from pyro_swag.fitting.monitor import Monitor
from pyro_swag.fitting.options import FitOptions
from pyro_swag.fitting.state import FitState
from pyro_swag.models.initialization import init_near_prior
from pyro_swag.models.target import Target


def target_of(model, *args, **kwargs):
    return Target.of(model, init_near_prior, args, kwargs)


def run_stage(stage, target, fields=None, seed=0, **options):
    """The stage's state and info, from the target's start with `fields` replaced."""
    state = replace(FitState(target.start, target.params), **(fields or {}))
    generator = torch.Generator().manual_seed(seed)
    return stage(target, state, generator, FitOptions(**options), Monitor())

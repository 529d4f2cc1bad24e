"""What it takes to run one stage of a fit by itself."""

import torch

from pyro_swag.models.sites import init_near_prior
from pyro_swag.models.target import Target


def target_of(model, *args, **kwargs):
    return Target.of(model, init_near_prior, args, kwargs)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)

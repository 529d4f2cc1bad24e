"""Finding the way in which a model gets its rows: whole, through a plate, or from a loader."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .calls import Arguments
from .contexts import kept_buffers
from .loaded import Loaded
from .log_joint import LogJoint, Unread
from .rows import Probe
from .sites import Model, check_observations
from .sources import Data, Parts, Subsampled, Whole, check_finite


def read_data(log_joint: LogJoint, arguments: Arguments) -> Data:
    """The data of a fit. This runs the model once on every row, with Pyro's validation."""
    start = log_joint.latents.initial()
    probe = Probe(log_joint.model, log_joint.latents.constrain(start), start.device)
    return _read(probe, arguments, check=True)


def all_rows(model: Model, arguments: Arguments, example: Mapping[str, Tensor]) -> Parts:
    """Calls that give every row once, in order, and the axis along which each site's parts join.

    The axis is None where only a site's entries can be joined. Any padding is in `Call.masks`.

    Args:
        example: One draw of the latents. Those that it lacks are drawn from the prior.
    """
    tensors = (*example.values(), *arguments.first().tensors())
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    with kept_buffers():
        data = _read(Probe(model, example, device), arguments, check=False)
        data.check_batches()
        return data.parts()


def _read(probe: Probe, arguments: Arguments, check: bool) -> Data:
    calls = iter(arguments)
    call, second = next(calls), next(calls, None)
    run = probe.run(call, check=check)
    if check:
        check_observations(run.trace)
        check_finite(run)
    # A model that is handed its batch may declare `subsample_size` for the sake of the scale alone.
    drawn = {}
    for name, site in run.trace.nodes.items():
        is_plate = site["type"] == "sample" and site_is_subsample(site)
        if is_plate and (site["fn"].subsample_size or math.inf) < site["fn"].size:
            blind = replace(call, indices={**call.indices, name: None})
            if (blind_run := probe.attempt(blind)) is None:
                drawn[name] = site
            elif isinstance(blind_run.trace.nodes[name]["value"], Unread):
                call = blind
    if second is not None:
        return Loaded(probe, arguments, call, run, itertools.chain([second], calls), drawn, check)
    if not drawn:
        return Whole(probe, arguments, call, run)
    data = Subsampled(probe, arguments, call, run, drawn)
    for part in data.covering() if check else ():
        check_finite(probe.run(part, check=True))
    return data

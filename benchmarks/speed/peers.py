"""Two other libraries' SWAG, on ResNet-18 at rank 20.

They are not dependencies: pip install torch-uncertainty lightning-uq-box
Each is timed on its narrowest call that does the work, once its deviations are all stored.
"""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from itertools import count

import torch
from torch import nn

from .rows import Row
from .subjects import filled, nudge, resnet18
from .timing import fastest

RANK = 20
#: Takes a snapshot, and makes one draw of the weights.
Calls = tuple[Callable[[], object], Callable[[], object]]


def _torch_uncertainty(net: nn.Module) -> Calls:
    from torch_uncertainty.methods import SWAG

    # With its default of 16 estimators, every snapshot would also pay for 16 draws.
    peer = SWAG(net, cycle_start=0, cycle_length=1, max_num_models=RANK, num_estimators=0)
    epochs = count(1)
    return lambda: peer.update_wrapper(next(epochs)), lambda: peer.sample(1.0)


def _lightning_uq_box(net: nn.Module) -> Calls:
    from lightning_uq_box.uq_methods import SWAGClassification

    peer = SWAGClassification(
        net, RANK, snapshot_freq=1, num_mc_samples=1, swag_lr=0.01, loss_fn=nn.CrossEntropyLoss()
    )
    return peer.update_uncertainty_buffers, torch.no_grad()(peer._sample_state_dict)


PEERS = {"torch-uncertainty": _torch_uncertainty, "lightning-uq-box": _lightning_uq_box}


def _compare(name: str, make: Callable[[], nn.Module]) -> Iterator[Row]:
    works = (f"`collect()` against {name}", *(f"`sample({n})` against {name}" for n in (1, 10)))
    net = make()
    try:
        collect, draw = PEERS[name](net)
    except ImportError as error:
        yield from (Row(work, note=f"not run: {error.name} is not installed") for work in works)
        return
    for _ in range(RANK):
        nudge(net)
        collect()
    swag, against = filled(make(), RANK), f"version {version(name)}"
    one, ten, theirs = fastest(swag.sample, lambda: swag.sample(10), draw, repeats=4)
    yield Row(works[0], *fastest(swag.collect, collect, repeats=3), against, speedup=5)
    yield Row(works[1], one, theirs, against, speedup=3)
    yield Row(works[2], ten, 10 * theirs, "10 × its one draw", speedup=3)


def measure(make: Callable[[], nn.Module] = resnet18) -> Iterator[Row]:
    for name in PEERS:
        yield from _compare(name, make)

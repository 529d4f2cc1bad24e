"""The SWA learning-rate schedule, and a ready training loop."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import SWALR
from tqdm.auto import trange

from ..core.errors import DivergenceError, SWAGError, check_count, check_positive, warn
from .batches import Unpack
from .collector import SWAG, group_of
from .descent import check_restarts
from .objective import LossFunction, NetworkLoss
from .weights import copy_network, unwrap

#: The rate of the default optimiser, which is SGD with momentum.
DEFAULT_RATE = 0.01


def swa_schedule(optimizer: Optimizer, swa_start: int, swa_lr: float) -> LambdaLR:
    """The schedule of Izmailov et al. (2018), to be stepped once an epoch.

    The rate holds for the first half of the `swa_start` epochs, falls linearly to `swa_lr` by
    nine tenths of them, and stays there while you collect.
    """
    check_count("swa_start", swa_start)
    check_positive("swa_lr", swa_lr)

    def factor(initial: float) -> Callable[[int], float]:
        def at(epoch: int) -> float:
            progress = min(max((epoch / swa_start - 0.5) / 0.4, 0.0), 1.0)
            return 1 + progress * (swa_lr / initial - 1) if initial else 1.0

        return at

    groups = optimizer.param_groups
    return LambdaLR(optimizer, [factor(group.get("initial_lr", group["lr"])) for group in groups])


@torch.enable_grad()
def fit_swag(
    net: nn.Module,
    loader: Iterable,
    loss_fn: LossFunction,
    epochs: int = 20,
    lr: float | None = None,
    *,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
    anneal_epochs: int = 0,
    every: int | None = None,
    restarts: int | None = None,
    unpack: Unpack | None = None,
    progress: bool = True,
    **collector_options: Any,
) -> SWAG:
    """Train a copy of a network, collect its snapshots, add restarts, and return the collector.

    Args:
        net: The network, usually with its checkpoint loaded. It is not changed.
        loader: Training batches of inputs and targets.
        loss_fn: Maps ``(outputs, targets)`` to a scalar loss. One that calls a loss of torch's,
            such as `cross_entropy` or `mse_loss`, also sets the likelihood.
        epochs: Epochs of collection, after `anneal_epochs`.
        lr: The constant learning rate during collection. By default it is `optimizer`'s own, or
            0.01 without one. Where groups have several rates, it is the largest, and their
            ratios stay.
        optimizer: Makes an optimiser from the copy's parameters. By default, SGD with momentum 0.9.
        anneal_epochs: Epochs before collection, in which the optimiser's rate moves to `lr`.
        every: Collect after this many steps, instead of after each epoch.
        restarts: As for `SWAG.explore`, whose default takes about as long again as the training.
            Zero leaves them out, as does a `variant` by default.
        collector_options: Passed to `SWAG`. Only the weights that it collects are trained.

    Layers with no collected weight keep the mode that you set, so a frozen backbone in eval mode
    keeps its BatchNorm statistics and runs without dropout. The others run in training mode.

    Ctrl-C stops the training, and returns what was collected.
    """
    check_count("epochs", epochs)
    check_count("anneal_epochs", anneal_epochs, 0)
    if every is not None:
        check_count("every", every)
    network = copy_network(unwrap(net))
    swag = SWAG(network, **collector_options)
    check_restarts(restarts, swag.weights.reference(), swag.weights.layout.size)
    network.requires_grad_(False)
    trained: list[Any] = [tensor.requires_grad_() for tensor in swag.weights.tensors()]
    stepper, schedule = _optimiser(optimizer, trained, lr, anneal_epochs)
    loss = NetworkLoss(swag.weights, loader, loss_fn, unpack, group_of(net))
    for module in loss.training:
        module.training = True
    steps = collecting = 0
    try:
        for epoch in trange(-anneal_epochs, epochs, desc="SWAG", disable=not progress):
            for batch in loss.epoch():
                stepper.zero_grad()
                with loss.recurrence():
                    loss(batch).backward()
                for tensor in trained if loss.group is not None else ():
                    own = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                    tensor.grad = loss.averaged(own)
                stepper.step()
                steps, collecting = steps + 1, collecting + (epoch >= 0)
                if every and epoch >= 0 and collecting % every == 0:
                    swag.collect()
            schedule.step()
            if not every and epoch >= 0:
                swag.collect()
    except KeyboardInterrupt:
        warn(f"Interrupted: the collector keeps its {swag.num_snapshots} snapshots.")
        restarts = 0
    except DivergenceError as error:
        vars(error)["collector"] = swag
        error.add_note("The earlier snapshots are in this error's `collector` attribute.")
        raise
    stepper.zero_grad()
    loss.keep_bn_rows()
    if swag.num_snapshots and (restarts or (restarts is None and swag.variant_name == "swag")):
        swag._explore(loss, steps, restarts, progress)
    return swag


def _optimiser(
    make: Callable[[list[nn.Parameter]], Optimizer] | None,
    trained: list[nn.Parameter],
    lr: float | None,
    anneal_epochs: int,
) -> tuple[Optimizer, SWALR]:
    if lr is not None:
        check_positive("lr", lr)
    if isinstance(make, Optimizer):
        raise SWAGError(
            "A copy of the network is trained, so optimizer must be a function that makes one, "
            "such as: lambda parameters: torch.optim.Adam(parameters)"
        )
    optimizer = make(trained) if make else SGD(trained, lr or DEFAULT_RATE, momentum=0.9)
    rates: Any = [float(group["lr"]) for group in optimizer.param_groups]
    if lr is not None:
        rates = [lr * rate / max(rates) if any(rates) else lr for rate in rates]
    return optimizer, SWALR(optimizer, rates, anneal_epochs=anneal_epochs)

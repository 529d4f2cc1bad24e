"""The SWA learning-rate schedule, and a ready collection loop."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import trange

from ..core.errors import (
    DivergenceError,
    SWAGError,
    check_count,
    check_positive,
    check_reiterable,
    warn,
)
from ..core.linalg import working_dtype
from .batches import Batch, BatchParser, Unpack, forward_of
from .batchnorm import batchnorm_layers
from .collector import SWAG
from .modes import differentiable_recurrence, frozen_layers
from .weights import copy_network, unwrap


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
    loss_fn: Callable[[Any, Tensor], Tensor],
    epochs: int = 20,
    lr: float = 0.01,
    *,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
    anneal_epochs: int = 0,
    every: int | None = None,
    unpack: Unpack | None = None,
    progress: bool = True,
    **collector_options: Any,
) -> SWAG:
    """Continue training a copy of a trained network, and return its fitted collector.

    Args:
        net: The network with its checkpoint loaded. It is not changed.
        loader: Training batches of inputs and targets.
        loss_fn: Maps ``(outputs, targets)`` to a scalar loss.
        epochs: Epochs of collection, after `anneal_epochs`.
        lr: The constant learning rate during collection.
        optimizer: Makes an optimiser from the copy's parameters. By default, SGD with momentum
            0.9. Its rate moves to `lr` over `anneal_epochs`, by torch's `SWALR`.
        every: Collect after this many steps, instead of after each epoch.
        collector_options: Passed to `SWAG`. Only the weights that it collects are trained.

    Layers with no collected weight keep the mode that you set, so a frozen backbone in eval mode
    keeps its BatchNorm statistics and runs without dropout. The others run in training mode.

    Ctrl-C stops the training, and returns what was collected.
    """
    check_reiterable("loader", loader)
    check_count("epochs", epochs)
    check_positive("lr", lr)
    check_count("anneal_epochs", anneal_epochs, 0)
    if every is not None:
        check_count("every", every)
    if isinstance(optimizer, Optimizer):
        raise SWAGError(
            "A copy of the network is trained, so optimizer must be a function that makes one, "
            "such as: lambda parameters: torch.optim.Adam(parameters)"
        )
    network = copy_network(unwrap(net))
    swag = SWAG(network, **collector_options)
    network.requires_grad_(False)
    trained: list[Any] = [tensor.requires_grad_() for tensor in swag.weights.tensors()]
    frozen = frozen_layers(network, trained)
    modes = {module: module.training for module in frozen}
    network.train()
    for module, training in modes.items():
        module.training = training
    stepper = optimizer(trained) if optimizer else SGD(trained, lr, momentum=0.9)
    schedule = torch.optim.swa_utils.SWALR(stepper, lr, anneal_epochs=anneal_epochs)
    parser, like = BatchParser(network, True, unpack), swag.weights.reference()
    forward, steps = _training_forward(network), 0
    try:
        for epoch in trange(-anneal_epochs, epochs, desc="SWAG", disable=not progress):
            batch = None
            for batch in map(parser, loader):
                stepper.zero_grad()
                outputs = forward(batch)
                loss_fn(outputs, _fitted_to(batch.targets, outputs, like)).backward()
                stepper.step()
                steps += epoch >= 0
                if every and epoch >= 0 and steps % every == 0:
                    swag.collect()
            if batch is None:
                raise SWAGError("loader is empty: it gave no batches.")
            schedule.step()
            if not every and epoch >= 0:
                swag.collect()
    except KeyboardInterrupt:
        warn(f"Interrupted: the collector keeps its {swag.num_snapshots} snapshots.")
    except DivergenceError as error:
        vars(error)["collector"] = swag
        error.add_note("The earlier snapshots are in this error's `collector` attribute.")
        raise
    return swag


def _training_forward(network: nn.Module) -> Callable[[Batch], Any]:
    """BatchNorm cannot train on a last batch of one row, so that uses the running statistics."""
    forward, layers = forward_of(network), batchnorm_layers(network)
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in network.modules())
    layers = [layer for layer in layers if layer.training]

    def run(batch: Batch) -> Any:
        for layer in layers:
            layer.training = not batch.is_one_row()
        try:
            with differentiable_recurrence(network) if is_recurrent else nullcontext():
                return forward(batch)
        finally:
            for layer in layers:
                layer.training = True

    return run


def _fitted_to(targets: Any, outputs: Any, like: Tensor) -> Any:
    """Targets as torch's losses need them: int64 labels, and no (N,) against (N, 1)."""
    if not isinstance(targets, Tensor):
        return targets
    if targets.dtype == torch.float64 and not like.is_cpu:  # Some devices have no such type.
        targets = targets.to(working_dtype(like.dtype))
    targets = targets.to(like.device)
    if not isinstance(outputs, Tensor):
        return targets
    if targets.squeeze().shape == outputs.squeeze().shape:
        return targets.reshape(outputs.shape).to(outputs.dtype)
    return targets if targets.is_floating_point() else targets.long()

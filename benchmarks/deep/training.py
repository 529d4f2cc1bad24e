"""Training one seed's SWAG and SGD runs, and keeping them on disk."""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from pyro_swag import SWAG, swa_schedule

from .architectures import build
from .datasets import Data
from .settings import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    sgd: nn.Sequential
    swag: SWAG


def trained_run(recipe: Recipe, data: Data, seed: int, folder: Path, device: str = "cpu") -> Run:
    """The run in `folder`, which is trained first if it is not there."""
    sgd_file, swag_file = folder / "sgd.pt", folder / "swag.safetensors"
    if not swag_file.exists():
        run = train(recipe, data, seed, device)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(run.sgd.state_dict(), sgd_file)
        run.swag.save(swag_file)
    sgd = build(recipe.architecture, data.classes, device).eval()
    sgd.load_state_dict(torch.load(sgd_file, map_location=device))
    return Run(sgd, SWAG(copy.deepcopy(sgd), recipe.rank).load(swag_file))


def train(recipe: Recipe, data: Data, seed: int, device: str = "cpu") -> Run:
    torch.manual_seed(seed)
    network = build(recipe.architecture, data.classes, device)
    optimizer = _optimizer(network, recipe)
    schedule = swa_schedule(optimizer, recipe.swa_start, recipe.swa_lr)
    swag = SWAG(network, recipe.rank)
    steps = math.ceil(len(data.train) / recipe.batch_size)
    shares = range(1, recipe.snapshots_per_epoch + 1)
    snapshot_steps = {math.ceil(steps * share / len(shares)) for share in shares}
    for epoch in range(recipe.epochs):
        if epoch == recipe.fork:
            fork = copy.deepcopy(network), copy.deepcopy(optimizer.state_dict())
        for step in _epoch(
            network, optimizer, recipe, data, f"seed {seed}, SWAG epoch {epoch + 1}"
        ):
            if epoch >= recipe.swa_start and step in snapshot_steps:
                swag.collect()
        schedule.step()

    sgd, optimizer = fork[0], _optimizer(fork[0], recipe)
    optimizer.load_state_dict(fork[1])
    start, end = recipe.decay
    for epoch in range(recipe.fork, recipe.epochs):
        for step in _epoch(sgd, optimizer, recipe, data, f"seed {seed}, SGD epoch {epoch + 1}"):
            progress = min(max((epoch + step / steps - start) / (end - start), 0.0), 1.0)
            optimizer.param_groups[0]["lr"] = recipe.lr * (1 - 0.99 * progress)
    return Run(sgd.eval(), swag)


def _optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.SGD:
    return torch.optim.SGD(
        network.parameters(), recipe.lr, momentum=0.9, weight_decay=recipe.weight_decay, fused=True
    )


def _epoch(
    network: nn.Module, optimizer: torch.optim.SGD, recipe: Recipe, data: Data, name: str
) -> Iterator[int]:
    """Train for one epoch, yielding the number of each step after it is taken."""
    device = next(network.parameters()).device
    total = torch.zeros((), device=device)
    for step, rows in enumerate(torch.randperm(len(data.train)).split(recipe.batch_size), 1):
        batch = data.train[rows]
        inputs = data.standardised(batch.pixels.to(device))
        optimizer.zero_grad()
        outputs = network(augmented(inputs) if recipe.augment else inputs)
        loss = cross_entropy(outputs, batch.labels.to(device))
        loss.backward()
        optimizer.step()
        total += loss.detach() * len(rows)
        yield step
    log.info("%s: training loss %.4f", name, total.item() / len(data.train))


def augmented(images: Tensor, margin: int = 4) -> Tensor:
    """Each image shifted by up to `margin` pixels, and mirrored half the time."""
    count, _, height, width = images.shape
    padded = pad(images, [margin] * 4).permute(0, 2, 3, 1)
    top, left = torch.randint(2 * margin + 1, (2, count, 1))
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    columns = columns.where(torch.rand(count, 1) < 0.5, columns.flip(1))
    cropped = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]
    return cropped.permute(0, 3, 1, 2)

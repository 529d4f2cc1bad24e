"""Training one seed's SWAG and SGD runs, and keeping them on disk."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pyro_swag import SWAG

from .architectures import build
from .datasets import Data
from .settings import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """One seed's networks. Each is trained when it is first asked for, and then read from disk.

    The SGD network and the collector, whatever its `rate`, continue from the same first epochs.
    """

    recipe: Recipe
    data: Data
    seed: int
    rate: float
    folder: Path
    device: str = "cpu"

    @cached_property
    def sgd(self) -> nn.Sequential:
        path = self.folder / "sgd.pt"
        if not path.exists():
            training = self._forked()
            for _ in training.steps(self.recipe.epochs, self.recipe.lr / 100, self.recipe.decay):
                pass
            _save(training.network.state_dict(), path)
        network = build(self.recipe.architecture, self.data.classes, self.device)
        network.load_state_dict(torch.load(path, map_location=self.device))
        return network.eval()

    @cached_property
    def swag(self) -> SWAG:
        path = self.folder / f"swag-{self.rate}.safetensors"
        if not path.exists():
            training = self._forked()
            training.collect(self.recipe.epochs, self.rate)
            training.swag.save(path)
        network = build(self.recipe.architecture, self.data.classes, self.device)
        return SWAG(network.eval(), self.recipe.rank).load(path)

    def _forked(self) -> "Training":
        """Training as it stands at the end of the shared epochs."""
        path = self.folder / "fork.pt"
        training = Training(self.recipe, self.data, self.seed, self.device)
        if not path.exists():
            training.collect(self.recipe.fork, self.recipe.lr)
            _save(training.state_dict(), path)
        training.load_state_dict(torch.load(path, weights_only=False))
        return training


class Training:
    """A network under momentum SGD, and its collector."""

    def __init__(self, recipe: Recipe, data: Data, seed: int, device: str = "cpu") -> None:
        torch.manual_seed(seed)
        self.recipe, self.data, self.seed, self.device = recipe, data, seed, device
        self.network = build(recipe.architecture, data.classes, device)
        self.optimizer = torch.optim.SGD(
            self.network.parameters(),
            recipe.lr,
            momentum=0.9,
            weight_decay=recipe.weight_decay,
            fused=True,
        )
        self.swag = SWAG(self.network, recipe.rank)
        self.epoch = 0
        self.steps_per_epoch = math.ceil(len(data.train) / recipe.batch_size)

    def collect(self, until: int, rate: float) -> None:
        """Train until that epoch, with the recipe's snapshots and at its collection rate."""
        count = self.recipe.snapshots_per_epoch
        due = {math.ceil(self.steps_per_epoch * share / count) for share in range(1, count + 1)}
        for step in self.steps(until, rate, self.recipe.swa_decay):
            if self.epoch >= self.recipe.swa_start and step in due:
                self.swag.collect()

    def steps(self, until: int, final_rate: float, decay: tuple[int, int]) -> Iterator[int]:
        """Yield after each step. The rate moves to `final_rate` between the epochs `decay`."""
        while self.epoch < until:
            started, total = time.process_time(), torch.zeros((), device=self.device)
            order = torch.randperm(len(self.data.train))
            for step, rows in enumerate(order.split(self.recipe.batch_size)):
                now = self.epoch + step / self.steps_per_epoch
                rate = float(np.interp(now, decay, (self.recipe.lr, final_rate)))
                total += self._step(rows, rate) * len(rows)
                yield step + 1
            self.epoch += 1
            log.info(
                "Seed %d, epoch %d, rate %.4f: training loss %.4f, %.1f CPU seconds",
                *(self.seed, self.epoch, rate, total / len(order), time.process_time() - started),
            )

    def _step(self, rows: Tensor, rate: float) -> Tensor:
        batch = self.data.train[rows]
        pixels = augmented(batch.pixels) if self.recipe.augment else batch.pixels
        outputs = self.network(self.data.standardised(pixels.to(self.device)))
        loss = cross_entropy(outputs, batch.labels.to(self.device))
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state_dict(self) -> dict:
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "swag": self.swag.state_dict() if self.swag.num_snapshots else None,
            "epoch": self.epoch,
            "random": torch.get_rng_state(),
        }

    def load_state_dict(self, state: dict) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["swag"]:
            self.swag.load_state_dict(state["swag"])
        self.epoch = state["epoch"]
        torch.set_rng_state(state["random"])


def _save(state: dict, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def augmented(pixels: Tensor, margin: int = 4) -> Tensor:
    """Each image shifted by up to `margin` pixels, and mirrored half the time.

    NumPy copies the crops row by row, which is several times faster than torch's indexing.
    """
    count, _, height, width = pixels.shape
    mirrored = torch.rand(count) < 0.5
    pixels = pixels.clone()
    pixels[mirrored] = pixels[mirrored].flip(3)
    sides = (margin, margin)
    padded = np.pad(pixels.permute(0, 2, 3, 1).numpy(), ((0, 0), sides, sides, (0, 0)))
    windows = sliding_window_view(padded, (height, width), (1, 2)).transpose(0, 1, 2, 4, 5, 3)
    top, left = torch.randint(2 * margin + 1, (2, count)).numpy()
    return torch.from_numpy(windows[np.arange(count), top, left]).permute(0, 3, 1, 2)

"""Runs, tunings and predictions of one setting, each computed once and then read from disk."""

import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pyro_swag import predict
from pyro_swag.networks.posterior import Tuning
from pyro_swag.networks.prediction import Prediction

from .datasets import Data, Images
from .methods import METHODS, Batches, Fitted
from .settings import Budget, Recipe
from .training import Run

log = logging.getLogger(__name__)

Seeds = tuple[int, ...]


@dataclass(frozen=True)
class Experiment:
    name: str
    recipe: Recipe
    budget: Budget
    data: Data
    seeds: Sequence[int]
    output: Path
    device: str = "cpu"

    @cached_property
    def folder(self) -> Path:
        """Named after the recipe and the data, so that a change to either trains afresh."""
        source = self.data.validation.pixels.sum().item()
        return self.output / f"{self.name}-{_digest((self.recipe, source))}"

    @cached_property
    def bn_data(self) -> Batches:
        return self.data.batches(self.data.train[: self.budget.batchnorm_rows])

    def run(self, seed: int, rate: float | None = None) -> Run:
        """One seed's networks; by default, with the collection rate that tuned SWAG prefers."""
        rate = rate or self.rate("SWAG, tuned")
        return Run(self.recipe, self.data, seed, rate, self.folder / f"seed{seed}", self.device)

    def rate(self, method: str) -> float:
        """The collection rate with the lowest validation NLL for that method's judge."""
        rates, judge = self.recipe.swa_lrs, METHODS[method].rate_judge
        if len(rates) == 1 or judge is None:
            return rates[0]
        return min(rates, key=lambda rate: self.validation_nll(judge, rate))

    def validation_nll(self, method: str, rate: float) -> float:
        """On the first seed alone, so that the others need to collect at only one rate."""
        return self.tuning(method, (self.seeds[0],), rate).validation_nll

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)

    def cases(self, methods: Iterable[str]) -> Iterator[tuple[str, Seeds]]:
        """Each method with each seed, or with all seeds at once if it pools them."""
        for method in methods:
            if not METHODS[method].pooled:
                yield from ((method, (seed,)) for seed in self.seeds)
            elif len(self.seeds) > 1:
                yield method, tuple(self.seeds)

    def fitted(self, method: str, seeds: Seeds) -> Fitted:
        """The method's posterior, tuned on validation data if it is a tuned one."""
        rate = self.rate(method)
        fitted = self._built(method, seeds, rate)
        if METHODS[method].tuned:
            fitted.posterior.tuning = self.tuning(method, seeds, rate, fitted)
        return fitted

    def tuning(self, method: str, seeds: Seeds, rate: float, built: Fitted | None = None) -> Tuning:
        def tune() -> Tuning:
            fitted = built or self._built(method, seeds, rate)
            rows = self.data.validation[: self.budget.validation_rows]
            tuning = fitted.posterior.tune(
                fitted.inputs(self.data.batches(rows)),
                num_samples=self.budget.tuning_draws,
                bn_data=self.bn_data,
                generator=self.generator(1000 + seeds[0]),
                scales=METHODS[method].tunes_scales,
                antithetic=True,
            )
            log.info("%s", tuning)
            return tuning

        return self.cached(f"{method} tuning at {rate}", seeds, tune)

    def _built(self, method: str, seeds: Seeds, rate: float) -> Fitted:
        runs = [self.run(seed, rate) for seed in seeds]
        return METHODS[method].build(runs, self.data, self.budget)

    def prediction(
        self, method: str, seeds: Seeds, name: str, images: Images, keep_draws: bool = False
    ) -> Prediction:
        """The method's prediction for `images`, which the cache knows by `name`."""

        def compute() -> Prediction:
            fitted = self.fitted(method, seeds)
            return predict(
                fitted.posterior,
                fitted.inputs(self.data.batches(images)),
                num_samples=self.budget.draws,
                bn_data=self.bn_data,
                generator=self.generator(seeds[0]),
                keep_draws=keep_draws,
                antithetic=METHODS[method].tuned,
            )

        return self.cached(f"{method} at {self.rate(method)} on {name}", seeds, compute)

    def cached(self, name: str, seeds: Seeds, compute: Callable[[], Any]) -> Any:
        stem = re.sub(r"\W+", "-", f"{name} seeds {seeds}".lower()).strip("-")
        path = self.folder / f"evaluation-{_digest(self.budget)}" / f"{stem}.pt"
        if not path.exists():
            log.info("%s, seeds %s", name, list(seeds))
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        return torch.load(path, map_location="cpu", weights_only=False)


def _digest(value: Any) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"

"""The methods that are compared, each trained and tuned without a look at the test rows."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR

from examples.bayesian_cnn import BayesianClassifier
from pyro_swag import AutoSWAG, fit_swag, predict
from pyro_swag.baselines import DeepEnsemble, NetworkLaplace, NetworkSVI, PointEstimate

from ..network_runs import cached, shuffled_batches
from .datasets import Data, Rows, augmented
from .settings import Setting

DRAWS = 30
#: IVON's rate, and its effective sample size in training sets. Validation rows choose among them.
IVON_CANDIDATES = ((0.2, 10), (0.2, 100), (0.6, 10))


@dataclass(frozen=True)
class Fitted:
    """A row of the table, and the CPU seconds of all the training behind it."""

    name: str
    predict: Callable[[Rows], Any]
    seconds: float


@dataclass(frozen=True)
class Experiment:
    """A setting and its data. Whatever takes long is kept in `folder`."""

    setting: Setting
    data: Data
    folder: Path

    def cached(self, name: str, compute: Callable[[], Any]) -> Any:
        return cached(self.folder / f"{name}.pt", compute)

    def loader(self) -> Any:
        transform = augmented if self.setting.augment else nn.Identity()
        return shuffled_batches(*self.data.train, self.setting.batch_size, transform)

    def new_network(self, seed: int) -> nn.Sequential:
        torch.manual_seed(seed)
        network = self.setting.network(self.data.classes)
        return network.to(self.data.train[0].device, memory_format=torch.channels_last)

    def plain(self, seed: int) -> tuple[nn.Sequential, float]:
        """An annealed network and its cost. It is also a member of the ensembles of other seeds."""
        setting, network = self.setting, self.new_network(seed)

        def train() -> tuple[dict, float]:
            began, weights = time.process_time(), network.parameters()
            sgd = torch.optim.SGD(weights, setting.lr, 0.9, 0, setting.weight_decay, fused=True)
            self.anneal(sgd, lambda x, y: cross_entropy(network(x), y).backward())
            return network.state_dict(), time.process_time() - began

        state, seconds = self.cached(f"network-{seed}", train)
        network.load_state_dict(state)
        torch.manual_seed(seed)
        return network.eval(), seconds

    def anneal(self, optimizer: torch.optim.Optimizer, backward: Callable) -> None:
        loader = self.loader()
        schedule = CosineAnnealingLR(optimizer, self.setting.epochs * len(loader))
        for _ in range(self.setting.epochs):
            for x, y in loader:
                optimizer.zero_grad()
                backward(x, y)
                optimizer.step()
                schedule.step()

    def tuned(self, posterior: Any, bn_data: Any = None, **options: Any) -> Callable[[Rows], Any]:
        posterior.tune(batched(self.data.validation), "categorical", bn_data=bn_data, **options)
        mirrored = options.get("antithetic", False)
        return lambda rows: predict(posterior, batched(rows), bn_data=bn_data, antithetic=mirrored)


def batched(rows: Rows) -> list[Rows]:
    return list(zip(*(part.split(250) for part in rows), strict=True))


def sgd(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    network, seconds = experiment.plain(seed)
    yield Fitted("SGD", experiment.tuned(PointEstimate(network)), seconds)


def ensembles(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    networks, seconds = zip(*map(experiment.plain, range(seed, seed + 3)), strict=True)
    for size in (2, 3):
        tuned = experiment.tuned(DeepEnsemble(networks[:size]))
        yield Fitted(f"Ensemble of {size}", tuned, sum(seconds[:size]))


def laplace(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    """Kronecker factors over the last layer, which is laplace-torch's default."""
    import laplace  # noqa: F401  (Its import is not part of the training time.)

    (network, seconds), began = experiment.plain(seed), time.process_time()

    @torch.no_grad()
    def features(rows: Rows) -> list[Rows]:
        return [(network[:-1](x), y) for x, y in batched(rows)]

    posterior = NetworkLaplace(network[-1:], features(experiment.data.train), "categorical")
    seconds += time.process_time() - began
    posterior.tune(features(experiment.data.validation), antithetic=True)
    yield Fitted("Laplace", lambda x: predict(posterior, features(x), antithetic=True), seconds)


def svi(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    (network, seconds), began = experiment.plain(seed), time.process_time()
    posterior = NetworkSVI(network, experiment.loader(), "categorical", lr=3e-4, prior_scale=0.1)
    seconds += time.process_time() - began
    yield Fitted("Mean-field SVI", experiment.tuned(posterior, antithetic=True), seconds)


def ivon(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    """Shen et al. (2024), from scratch. The first seed chooses the options for all."""
    from ivon import IVON

    def train(seed: int, lr: float, copies: int) -> tuple[DeepEnsemble, float]:
        network, began = experiment.new_network(seed), time.process_time()
        size, decay = copies * len(experiment.data.train[1]), experiment.setting.weight_decay
        optimizer = IVON(network.parameters(), lr, size, 0.5, beta2=0.9999, weight_decay=decay)

        def backward(x, y) -> None:
            with optimizer.sampled_params(train=True):
                cross_entropy(network(x), y).backward()

        experiment.anneal(optimizer, backward)
        seconds, draws = time.process_time() - began, []
        for _ in range(DRAWS):
            with optimizer.sampled_params():
                draws.append(copy.deepcopy(network))
        return DeepEnsemble(draws), seconds

    def choose() -> tuple[float, int]:
        rows = batched(experiment.data.validation)
        return min(
            IVON_CANDIDATES, key=lambda c: train(0, *c)[0].tune(rows, "categorical").validation_nll
        )

    posterior, seconds = train(seed, *experiment.cached("ivon-options", choose))
    yield Fitted("IVON", experiment.tuned(posterior), seconds)


def collector(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    """`fit_swag` from the plain network, for as many epochs again, and the published estimators."""
    (network, seconds), began = experiment.plain(seed), time.process_time()
    epochs, bn_data = experiment.setting.epochs, experiment.data.train[0][:500].split(250)
    swag = fit_swag(network, experiment.loader(), cross_entropy, epochs, progress=False)
    total, tuned = seconds + time.process_time() - began, partial(experiment.tuned, bn_data=bn_data)
    yield Fitted("SWA", tuned(swag.variant("swa")), 2 * seconds)
    yield Fitted("Published SWAG", tuned(swag.variant("swag"), scales=False), 2 * seconds)
    yield Fitted("`fit_swag`", tuned(swag), total)


def guide(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    """`AutoSWAG` from scratch. It is told only which rows to validate on."""
    model, began = BayesianClassifier(experiment.new_network(seed)), time.process_time()
    fitted = AutoSWAG(model, validation=experiment.data.validation, progress=False)
    fitted.fit(experiment.loader())
    seconds = time.process_time() - began
    yield Fitted("`AutoSWAG`", lambda rows: predict(fitted, batched(rows)), seconds)


METHODS = {run.__name__: run for run in (sgd, laplace, svi, ivon, ensembles, collector, guide)}

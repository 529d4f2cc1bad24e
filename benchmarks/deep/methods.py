"""The methods that are compared, each trained and tuned without a look at the test rows."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR

from examples.bayesian_cnn import BayesianClassifier
from pyro_swag import SWAG, AutoSWAG, fit_swag, lift, predict
from pyro_swag.baselines import DeepEnsemble, NetworkLaplace, NetworkSVI, PointEstimate

from ..network_runs import cached, shuffled_batches
from .datasets import Data, Rows, augmented
from .settings import Setting

#: The rate of collection as a share of the first rate, and about how many snapshots are taken.
COLLECTING_RATE, SNAPSHOTS = 0.4, 20
#: Training rows that give each draw its BatchNorm statistics.
BN_ROWS = 250
#: The weight decays of SGD and IVON, from the SWAG authors' upwards. Validation rows choose one.
DECAYS = (5e-4, 5e-3, 1.5e-2)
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

    @cached_property
    def decay(self) -> float:
        """The weight decay at which the first seed's plain network is best."""

        def nll(decay: float) -> float:
            posterior, rows = PointEstimate(self.plain(0, decay)[0]), batched(self.data.validation)
            return posterior.tune(rows, "categorical").validation_nll

        with torch.random.fork_rng():
            return self.setting.weight_decay or min(DECAYS, key=nll)

    def plain(self, seed: int, decay: float | None = None) -> tuple[nn.Sequential, float]:
        """An annealed network and its cost. It is also a member of the ensembles of other seeds."""
        decay, network = decay or self.decay, self.new_network(seed)

        def train() -> tuple[dict, float]:
            began, sgd = time.process_time(), self.optimizer(network.parameters(), decay)
            self.anneal(sgd, lambda x, y: cross_entropy(network(x), y).backward())
            return network.state_dict(), time.process_time() - began

        state, seconds = self.cached(f"network-{seed}-{decay}", train)
        network.load_state_dict(state)
        torch.manual_seed(seed)
        return network.eval(), seconds

    def optimizer(self, weights: Any, decay: float) -> torch.optim.Optimizer:
        if self.setting.frozen:
            return torch.optim.AdamW(weights, self.setting.lr, weight_decay=decay, fused=True)
        return torch.optim.SGD(weights, self.setting.lr, 0.9, 0, decay, fused=True)

    def anneal(self, optimizer: Any, backward: Callable, collect: Callable = lambda: None) -> None:
        """Train at a cosine rate, and `collect` after each epoch of the second half."""
        loader, epochs = self.loader(), self.setting.epochs
        schedule = CosineAnnealingLR(optimizer, epochs * len(loader))
        for epoch in range(epochs):
            for x, y in loader:
                optimizer.zero_grad()
                backward(x, y)
                optimizer.step()
                schedule.step()
            if epoch >= epochs // 2:
                collect()

    def tuned(self, posterior: Any, **options: Any) -> Callable[[Rows], Any]:
        draws, mirrored = self.setting.draws, options.get("antithetic", False)
        posterior.tune(
            batched(self.data.validation), "categorical", draws, progress=False, **options
        )
        return lambda rows: predict(posterior, batched(rows), None, draws, antithetic=mirrored)


def batched(rows: Rows) -> list[Rows]:
    return list(zip(*(part.split(250) for part in rows), strict=True))


def sgd(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    network, seconds = experiment.plain(seed)
    yield Fitted("One network", experiment.tuned(PointEstimate(network)), seconds)


def ensembles(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    """Each three seeds pool their plain networks."""
    seeds = [seed - seed % 3 + (seed + number) % 3 for number in range(3)]
    networks, seconds = zip(*map(experiment.plain, seeds), strict=True)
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
    posterior.tune(features(experiment.data.validation), antithetic=True, progress=False)
    yield Fitted("Laplace", lambda x: predict(posterior, features(x), antithetic=True), seconds)


def svi(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    (network, seconds), began = experiment.plain(seed), time.process_time()
    posterior = NetworkSVI(network, experiment.loader(), "categorical", lr=3e-4, prior_scale=0.1)
    seconds += time.process_time() - began
    yield Fitted("Mean-field SVI", experiment.tuned(posterior, antithetic=True), seconds)


def ivon(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    """Shen et al. (2024), from scratch. The first seed chooses the options for all."""
    from ivon import IVON

    @cache
    def train(seed: int, lr: float, copies: int) -> tuple[DeepEnsemble, float]:
        size, decay = copies * len(experiment.data.train[1]), experiment.decay
        network, began = experiment.new_network(seed), time.process_time()
        optimizer = IVON(network.parameters(), lr, size, 0.5, beta2=0.9999, weight_decay=decay)

        def backward(x, y) -> None:
            with optimizer.sampled_params(train=True):
                cross_entropy(network(x), y).backward()

        experiment.anneal(optimizer, backward)
        seconds, draws = time.process_time() - began, []
        for _ in range(experiment.setting.draws):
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
    """The plain network's optimiser and epochs, of which the second half collects at a lower rate.

    This is `fit_swag` in two calls, so that the published estimators are timed without restarts.
    """
    optimizer = partial(experiment.optimizer, decay=experiment.decay)
    setting, network, began = experiment.setting, experiment.new_network(seed), time.process_time()
    loader, half = experiment.loader(), setting.epochs // 2
    swag = fit_swag(
        *(network, loader, cross_entropy, setting.epochs - half, COLLECTING_RATE * setting.lr),
        optimizer=optimizer,
        anneal_epochs=half,
        every=max(1, half * len(loader) // SNAPSHOTS),
        restarts=0,
        progress=False,
    )
    seconds = time.process_time() - began
    swag.explore(loader, cross_entropy, setting.epochs, progress=False)
    total, bn_data = time.process_time() - began, experiment.data.train[0][:BN_ROWS].split(250)
    tuned = partial(experiment.tuned, bn_data=bn_data)
    yield Fitted("SWA", tuned(swag.variant("swa")), seconds)
    yield Fitted("Published SWAG", tuned(swag.variant("swag"), scales=False), seconds)
    yield Fitted("`fit_swag`", tuned(swag), total)


def adamw(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    """A run of the most usual kind, with a collector added to it."""
    network, began = experiment.new_network(seed), time.process_time()
    swag, optimizer = SWAG(network), torch.optim.AdamW(network.parameters(), 0.003, fused=True)
    experiment.anneal(optimizer, lambda x, y: cross_entropy(network(x), y).backward(), swag.collect)
    seconds = time.process_time() - began
    swag.explore(experiment.loader(), cross_entropy, experiment.setting.epochs, progress=False)
    total = time.process_time() - began
    yield Fitted("AdamW", experiment.tuned(PointEstimate(network)), seconds)
    yield Fitted("AdamW, then `explore`", experiment.tuned(swag), total)


def guide(experiment: Experiment, seed: int, name="`AutoSWAG`", **options: Any) -> Iterator[Fitted]:
    """`AutoSWAG`, which is told the number of epochs and the rows to validate on."""
    setting, network, began = experiment.setting, experiment.new_network(seed), time.process_time()
    is_pretrained, validation = setting.frozen is not None, experiment.data.validation
    model = (
        lift(PointEstimate(network), "categorical")[0]
        if is_pretrained
        else BayesianClassifier(network)
    )
    options |= {"epochs": setting.epochs, "validation": validation}
    fitted = AutoSWAG(model, progress=False, **options)
    fitted.fit(experiment.loader())
    seconds = time.process_time() - began
    yield Fitted(name, lambda x: predict(fitted, batched(x), None, setting.draws), seconds)


def lone_guide(experiment: Experiment, seed: int) -> Iterator[Fitted]:
    """Shows how much of the guide's gain comes from its optimiser alone."""
    return guide(experiment, seed, "`AutoSWAG`, no restarts", restarts=0)


METHODS = {
    f.__name__: f for f in (sgd, laplace, svi, ivon, ensembles, collector, guide, lone_guide, adamw)
}

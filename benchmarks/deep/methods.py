"""The methods that are compared, each built from trained runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pyro_swag import SWAG, MultiSWAG
from pyro_swag.baselines.network_dropout import MCDropout
from pyro_swag.baselines.network_laplace import NetworkLaplace
from pyro_swag.baselines.network_point import DeepEnsemble, PointEstimate
from pyro_swag.baselines.network_svi import NetworkSVI
from pyro_swag.networks.mixture import Mixture
from pyro_swag.networks.tuning import Tunable

from .datasets import Data
from .settings import Budget
from .training import Run

Batches = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Fitted:
    """A posterior. One over the last layer alone takes the outputs of `body`, computed once."""

    posterior: Tunable
    body: nn.Module | None = None

    def inputs(self, batches: Batches) -> Batches:
        return batches if self.body is None else _features(self.body, batches)


@dataclass(frozen=True)
class Method:
    """`build` gets one run, or the runs of all seeds if the method is `pooled`.

    A `tuned` method draws in antithetic pairs. With few independent draws, their noise costs more
    than averaging gains, and `tune` would shrink the posterior to a point.
    `rate_judge` names the method whose validation NLL chooses this one's collection rate.
    """

    build: Callable[[Sequence[Run], Data, Budget], Fitted]
    tuned: bool = False
    pooled: bool = False
    tunes_scales: bool = True
    rate_judge: str | None = None


@torch.no_grad()
def _features(body: nn.Module, batches: Batches) -> Batches:
    device = next(body.parameters()).device
    return [(body(inputs.to(device)), labels) for inputs, labels in batches]


def _of_runs(make: Callable[[Sequence[Run]], Tunable], **options: Any) -> Method:
    return Method(lambda runs, data, budget: Fitted(make(runs)), **options)


def _variant(name: str, tuned: bool = False) -> Method:
    judge = "SWA + temperature" if name == "swa" else "SWAG, tuned"
    return _of_runs(lambda runs: runs[0].swag.variant(name), tuned=tuned, rate_judge=judge)


def _of_collectors(make: Callable[[list[SWAG]], Tunable], **options: Any) -> Method:
    options = {"tuned": True, "rate_judge": "SWAG, tuned", **options}
    return _of_runs(lambda runs: make([run.swag for run in runs]), **options)


def _laplace(structure: str, last_layer: bool = True, linearised: bool = False) -> Method:
    def build(runs: Sequence[Run], data: Data, budget: Budget) -> Fitted:
        network, body = runs[0].sgd, None
        batches = data.batches(data.train[: budget.curvature_rows])
        if last_layer:
            network, body = network[-1:], network[:-1]
            batches = _features(body, batches)
        torch.manual_seed(runs[0].seed)
        laplace = NetworkLaplace(
            network,
            batches,
            structure=structure,
            num_rows=len(data.train),
            linearised=linearised,
            stochastic=budget.stochastic_curvature and not last_layer,
        )
        return Fitted(laplace, body)

    return Method(build, tuned=True)


def _svi(runs: Sequence[Run], data: Data, budget: Budget) -> Fitted:
    batches = DataLoader(data.batches(data.train, 500), batch_size=None, shuffle=True)
    network = runs[0].sgd
    torch.manual_seed(runs[0].seed)
    return Fitted(NetworkSVI(network, batches, epochs=5, lr=3e-4, prior_scale=0.1))


METHODS = {
    "SGD": _of_runs(lambda runs: PointEstimate(runs[0].sgd)),
    "SGD + temperature": _of_runs(lambda runs: PointEstimate(runs[0].sgd), tuned=True),
    "SWA": _variant("swa"),
    "SWA + temperature": _variant("swa", tuned=True),
    "Empirical SGD": _variant("empirical"),
    "SWAG-Diagonal": _variant("diagonal"),
    "SWAG": _variant("swag"),
    "SWAG + temperature": _of_collectors(lambda swags: swags[0], tunes_scales=False),
    "SWAG, tuned": _variant("swag", tuned=True),
    "Laplace, diagonal": _laplace("diag"),
    "Laplace, Kronecker": _laplace("kron"),
    "Laplace, Kronecker, all layers": _laplace("kron", last_layer=False),
    "Laplace, Kronecker, all layers, linearised": _laplace("kron", False, linearised=True),
    "MC dropout + temperature": _of_runs(lambda runs: MCDropout(runs[0].sgd), tuned=True),
    "Mean-field SVI, tuned": Method(_svi, tuned=True),
    "Deep ensemble": _of_runs(lambda runs: DeepEnsemble([r.sgd for r in runs]), pooled=True),
    "Deep ensemble + temperature": _of_runs(
        lambda runs: DeepEnsemble([r.sgd for r in runs]), tuned=True, pooled=True
    ),
    "SWA ensemble + temperature": _of_collectors(
        lambda swags: Mixture([swag.variant("swa") for swag in swags]),
        pooled=True,
        rate_judge="SWA + temperature",
    ),
    "MultiSWAG + temperature": _of_collectors(MultiSWAG, pooled=True, tunes_scales=False),
    "MultiSWAG, tuned": _of_collectors(MultiSWAG, pooled=True),
}


def compared_methods(architecture: str, classes: int) -> list[str]:
    """The methods in a calibration table."""
    left_out = {"SWAG + temperature", "MultiSWAG + temperature"}
    if architecture != "mlp":  # These need dropout, or cost as much again as training.
        left_out |= {
            "Laplace, Kronecker, all layers",
            "MC dropout + temperature",
            "Mean-field SVI, tuned",
        }
    if classes > 10:  # Its fit builds a Jacobian of classes × weights for every row.
        left_out.add("Laplace, diagonal")
    if architecture == "wider_vgg":  # To save the time of one more search.
        left_out = left_out - {"MultiSWAG + temperature"} | {"MultiSWAG, tuned"}
    return [method for method in METHODS if method not in left_out]

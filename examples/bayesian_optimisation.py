"""Bayesian optimisation with a SWAG network as BoTorch's surrogate, beside simpler searches.

    python -m examples.bayesian_optimisation

Maximises the six-dimensional Hartmann function, which has six local optima. Needs the "examples"
extra. The restarts of `fit_swag` disagree where nothing has been tried, which drives exploration.
"""

import argparse
from functools import partial

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.ensemble import EnsembleModel
from botorch.optim import optimize_acqf_discrete
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import nn

from pyro_swag import fit_swag


class SWAGSurrogate(EnsembleModel):
    """A network fitted to the evaluations so far. Each draw of its weights is one member."""

    _num_outputs = 1

    def __init__(self, x, y, epochs, draws=16):
        super().__init__()
        x, y = x.float(), y.float()
        net = nn.Sequential(nn.Linear(x.shape[1], 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU())
        net.append(nn.Linear(64, 1))
        swag = fit_swag(
            net,
            [(self.scaled(x), y)],
            nn.functional.mse_loss,
            epochs=epochs // 2,
            anneal_epochs=epochs // 2,
            optimizer=lambda weights: torch.optim.Adam(weights, 0.01),
            every=10,
            progress=False,
        )
        self.members = nn.ModuleList(swag.networks(draws)).double()

    @staticmethod
    def scaled(x):
        return 4 * x - 2

    def forward(self, X):  # noqa: N803  (BoTorch's name)
        """From (..., points, features) to (..., members, points, 1)."""
        return torch.stack([member(self.scaled(X)) for member in self.members], dim=-3)


def gaussian_process(x, y):
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def optimise(objective, surrogate, dims, first, rounds, batch):
    """The values found, in order: at `first` random points, and then at `batch` in each round.

    Without a surrogate it picks blindly among the same candidates, some of which lie near the best.
    """
    x = torch.rand(first, dims).double()
    values = objective(x)
    for _ in range(rounds):
        nearby = (x[values.argmax()] + 0.1 * torch.randn(300, dims)).clamp(0, 1)
        candidates = torch.cat([torch.rand(700, dims), nearby])
        if surrogate is None:
            chosen = candidates[torch.randperm(len(candidates))[:batch]]
        else:
            y = ((values - values.mean()) / values.std())[:, None]
            improvement = qLogExpectedImprovement(surrogate(x, y), best_f=y.max())
            chosen, _ = optimize_acqf_discrete(improvement, batch, candidates)
        x, values = torch.cat([x, chosen]), torch.cat([values, objective(chosen)])
    return values


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dims", type=int, default=6, choices=(3, 4, 6))
    parser.add_argument("--first", type=int, default=20, help="random evaluations to start from")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4, help="evaluations in each round")
    parser.add_argument("--epochs", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args(argv)

    objective, sizes = Hartmann(args.dims, negate=True), (args.first, args.rounds, args.batch)
    surrogates = {
        "SWAG": partial(SWAGSurrogate, epochs=args.epochs),
        "Gaussian process": gaussian_process,
        "No surrogate": None,
    }
    for name, surrogate in surrogates.items():
        best = torch.zeros(args.seeds if surrogate else 200)
        for seed in range(len(best)):
            torch.manual_seed(seed)
            best[seed] = optimise(objective, surrogate, args.dims, *sizes).max()
        report(name, best)
    evaluations = args.first + args.rounds * args.batch
    report("Random search", objective(torch.rand(200, evaluations, args.dims).double()).amax(1))
    print(f"The peak is {objective.optimal_value:.2f}.")


def report(name, best):
    error = best.std() / len(best) ** 0.5
    print(f"{name}: {best.mean():.2f} ± {error:.2f}, worst {best.min():.2f}, in {len(best)} runs")


if __name__ == "__main__":
    main()

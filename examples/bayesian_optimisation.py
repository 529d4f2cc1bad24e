"""Bayesian optimisation with a SWAG network as BoTorch's surrogate, beside random search.

    python -m examples.bayesian_optimisation

Maximises the six-dimensional Hartmann function, which has six local optima. Needs the "examples"
extra. The restarts of `fit_swag` disagree where nothing has been tried, which drives exploration.
"""

import argparse

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.models.ensemble import EnsembleModel
from botorch.optim import optimize_acqf_discrete
from botorch.test_functions import Hartmann
from torch import nn

from pyro_swag import fit_swag


class SWAGSurrogate(EnsembleModel):
    """A network fitted to the evaluations so far. Each draw of its weights is one member."""

    _num_outputs = 1

    def __init__(self, x, y, epochs, draws=16):
        super().__init__()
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
        self.members = nn.ModuleList(swag.networks(draws))

    @staticmethod
    def scaled(x):
        return 4 * x - 2

    def forward(self, X):  # noqa: N803  (BoTorch's name)
        """From (..., points, features) to (..., members, points, 1)."""
        return torch.stack([member(self.scaled(X)) for member in self.members], dim=-3)


def optimise(objective, dims, first, rounds, batch, epochs):
    """The values found, in order: at `first` random points, and then at `batch` in each round."""
    x = torch.rand(first, dims)
    values = objective(x)
    for _ in range(rounds):
        y = ((values - values.mean()) / values.std())[:, None]
        improvement = qLogExpectedImprovement(SWAGSurrogate(x, y, epochs), best_f=y.max())
        nearby = (x[values.argmax()] + 0.1 * torch.randn(300, dims)).clamp(0, 1)
        candidates = torch.cat([torch.rand(700, dims), nearby])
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

    objective, found = Hartmann(args.dims, negate=True).float(), []
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        values = optimise(objective, args.dims, args.first, args.rounds, args.batch, args.epochs)
        found.append(values.max().item())
        print(f"Seed {seed}: {found[-1]:.2f} after {len(values)} evaluations", flush=True)
    at_random = objective(torch.rand(1000, len(values), args.dims)).amax(1)
    print(f"SWAG: {sum(found) / len(found):.2f}, of a possible {objective.optimal_value:.2f}")
    print(f"Random search, over 1,000 runs: {at_random.mean():.2f} ± {at_random.std():.2f}")
    return found, at_random


if __name__ == "__main__":
    main()

"""`AutoSWAG` against `AutoNormal` in one stock SVI loop, with nothing else changed."""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from sklearn.datasets import load_diabetes

from benchmarks.markdown import markdown
from benchmarks.posteriordb_models import POSTERIORS, load
from examples.bayesian_network import BayesianNetwork, standardised_split
from pyro_swag import AutoSWAG, FastPredictive, SWAGWarning, compare

GUIDES = {"AutoNormal": AutoNormal, "AutoSWAG": AutoSWAG}


def trained(make, model, args, seed, lr, steps):
    """The guide, and the CPU seconds that its loop took."""
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    guide, began = make(model), time.process_time()
    svi = SVI(model, guide, pyro.optim.Adam({"lr": lr}), Trace_ELBO())
    for _ in range(steps):
        svi.step(*args)
    return guide, time.process_time() - began


def conjugate_row(batch_size, steps, options):
    def model(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(5), 5.0).to_event(1))
        with pyro.plate("rows", len(x), subsample_size=batch_size) as rows:
            pyro.sample("y", dist.Normal(x[rows] @ w, 1.0), obs=y[rows])

    row = {"batch": batch_size or "all 500 rows", "steps": steps}
    for name, make in GUIDES.items():
        shifts, ratios = [], []
        for seed in range(options.seeds):
            pyro.set_rng_seed(seed)
            x = torch.randn(500, 1) + 0.4 * torch.randn(500, 5)
            y = x @ torch.randn(5) + torch.randn(500)
            covariance = torch.linalg.inv(x.T @ x + torch.eye(5) / 25)
            guide, _ = trained(make, model, (x, y), seed, options.lr, steps)
            draws = FastPredictive(model, None, guide, 20_000, ["w"])(x, y)["w"].reshape(-1, 5)
            sd = covariance.diagonal().sqrt()
            shifts += ((draws.mean(0) - covariance @ x.T @ y).abs() / sd).tolist()
            ratios += (draws.std(0) / sd).tolist()
        row[name] = f"{max(shifts):.2f} / {min(ratios):.2f}–{max(ratios):.2f}"
    return row


def held_out_row(name, model, split, options):
    scores, seconds, warned = ({key: [] for key in GUIDES} for _ in range(3))
    for seed in range(options.seeds):
        pyro.set_rng_seed(seed)
        train, test = split()
        for key, make in GUIDES.items():
            guide, spent = trained(make, model, train, seed, options.lr, options.steps)
            seconds[key].append(spent)
            scores[key].append(compare([guide], *test)["log_density"].item())
            warned[key].append(isinstance(guide, AutoSWAG) and not guide.report.converged)
    pairs = zip(scores["AutoSWAG"], scores["AutoNormal"], strict=True)
    return {
        "model": name,
        **{key: f"{statistics.mean(values):.3f}" for key, values in scores.items()},
        "least gain": f"{min(ours - theirs for ours, theirs in pairs):+.3f}",
        "warned": f"{sum(warned['AutoSWAG'])} of {options.seeds}",
        "time ratio": f"{sum(seconds['AutoSWAG']) / sum(seconds['AutoNormal']):.1f}",
    }


def random_split(columns):
    order = torch.randperm(len(columns[0]))
    return [[c[rows] for c in columns] for rows in order.tensor_split([4 * len(order) // 5])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a checkout of posteriordb")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=0.02)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", SWAGWarning)  # They are counted in the table.
    loops = [(None, options.steps), (50, options.steps), (50, 4 * options.steps)]
    print(markdown(conjugate_row(*loop, options) for loop in loops), end="\n\n", flush=True)

    nested = options.data / "posteriordb"
    rows = []
    # Eight schools has a latent for each row, so it has no rows to hold out.
    for name in (name for name in POSTERIORS if "schools" not in name):
        posterior = load(nested if nested.is_dir() else options.data, name)
        split = lambda args=posterior.args: random_split(args)  # noqa: E731
        rows.append(held_out_row(posterior.name, posterior.model, split, options))
    x, y = load_diabetes(return_X_y=True)
    for hidden in (8, 50):
        model = BayesianNetwork(x.shape[1], hidden)
        name = f"10-{hidden}-1 network"
        rows.append(held_out_row(name, model, lambda: standardised_split(x, y), options))
    print(markdown(rows))


if __name__ == "__main__":
    main()

"""`AutoSWAG` against `AutoNormal` in one stock SVI loop, with nothing else changed."""

import argparse
import math
import statistics
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from sklearn.datasets import load_diabetes

from benchmarks.markdown import markdown
from benchmarks.posteriordb_models import POSTERIORS, load
from examples.bayesian_network import BayesianNetwork, standardised_split
from pyro_swag import AutoSWAG, FastPredictive, SWAGWarning

GUIDES = {"AutoNormal": AutoNormal, "AutoSWAG": AutoSWAG}
TURN, ONE_SD = 50, statistics.NormalDist().cdf(1)


def trained(model, args, lr, steps):
    """Both guides, and the CPU seconds of each. They take turns, so they meet the same load."""
    pyro.clear_param_store()
    guides = {name: make(model) for name, make in GUIDES.items()}
    loops = {n: SVI(model, g, pyro.optim.Adam({"lr": lr}), Trace_ELBO()) for n, g in guides.items()}
    seconds = dict.fromkeys(guides, 0.0)
    for done in range(0, steps, TURN):
        for name, loop in loops.items():
            began = time.process_time()
            for _ in range(min(TURN, steps - done)):
                loop.step(*args)
            seconds[name] += time.process_time() - began
    began = time.process_time()
    guides["AutoSWAG"].get_posterior()  # The average and the regression are made on first use.
    seconds["AutoSWAG"] += time.process_time() - began
    return guides, seconds


def five_predictors():
    return torch.randn(500, 1) + 0.4 * torch.randn(500, 5)


def paired_predictors(count):
    """Each is nearly a copy of one other, so half of all directions are wide."""
    first = torch.randn(4 * count, count // 2)
    return torch.cat([first, first + 0.2 * torch.randn_like(first)], 1) / (3 * count) ** 0.5


def conjugate_row(design, batch_size, steps, lr, seeds):
    def model(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(x.shape[1]), 5.0).to_event(1))
        with pyro.plate("rows", len(x), subsample_size=batch_size) as rows:
            x, y = (x[rows], y[rows]) if batch_size else (x, y)
            pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)

    shifts, ratios, seconds = (defaultdict(list) for _ in range(3))
    for seed in range(seeds):
        pyro.set_rng_seed(seed)
        x = design()
        y = x @ torch.randn(x.shape[1]) + torch.randn(len(x))
        covariance = torch.linalg.inv(x.T @ x + torch.eye(x.shape[1]) / 25)
        mean, sd = covariance @ x.T @ y, covariance.diagonal().sqrt()
        guides, spent = trained(model, (x, y), lr, steps)
        for name, guide in guides.items():
            centre, one_sd_up = guide.quantiles([0.5, ONE_SD])["w"]
            shifts[name] += ((centre - mean).abs() / sd).tolist()
            ratios[name] += ((one_sd_up - centre) / sd).tolist()
            seconds[name].append(spent[name])
    cells = {n: f"{max(shifts[n]):.2f} / {min(r):.2f}–{max(r):.2f}" for n, r in ratios.items()}
    row = {"latents": x.shape[1], "batch": batch_size or "all rows", "steps": steps, "seeds": seeds}
    return {**row, **cells, "time ratio": time_ratio(seconds)}


def held_out_row(name, model, split, options):
    scores, seconds, warned = defaultdict(list), defaultdict(list), 0
    for seed in range(options.seeds):
        pyro.set_rng_seed(seed)
        train, test = split()
        guides, spent = trained(model, train, options.lr, options.steps)
        warned += not guides["AutoSWAG"].report.converged
        for key, guide in guides.items():
            seconds[key].append(spent[key])
            scores[key].append(log_density(model, guide, test))
    gains = [a - b for a, b in zip(scores["AutoSWAG"], scores["AutoNormal"], strict=True)]
    return {
        "model": name,
        **{key: f"{statistics.mean(values):.3f}" for key, values in scores.items()},
        "gain": f"{statistics.mean(gains):+.3f}",
        "by seed": f"{min(gains):+.3f} to {max(gains):+.3f}",
        "warned": f"{warned} of {options.seeds}",
        "time ratio": time_ratio(seconds),
    }


def log_density(model, guide, test, draws=1000):
    """The mean log predictive density of the rows of the site "y"."""

    def scored(*args):
        site = poutine.trace(model).get_trace(*args).nodes["y"]
        return site["fn"].log_prob(site["value"])

    predictive = FastPredictive(scored, guide=guide, num_samples=draws, return_sites="_RETURN")
    return (predictive(*test)["_RETURN"].logsumexp(0) - math.log(draws)).mean().item()


def time_ratio(seconds):
    return f"{sum(seconds['AutoSWAG']) / sum(seconds['AutoNormal']):.2f}"


def random_split(columns):
    order = torch.randperm(len(columns[0]))
    return [[c[rows] for c in columns] for rows in order.tensor_split([4 * len(order) // 5])]


def conjugate_rows(options):
    steps, lr, seeds = options.steps, options.lr, options.seeds
    for batch_size, length, count in [(None, steps, seeds), (50, steps, seeds), (50, 4 * steps, 1)]:
        yield conjugate_row(five_predictors, batch_size, length, lr, count)
    for count, length in [(300, steps), (1000, 5 * steps // 2)]:
        yield conjugate_row(partial(paired_predictors, count), None, length, lr, 1)


def held_out_rows(options):
    nested = options.data / "posteriordb"
    # Eight schools has a latent for each row, so it has no rows to hold out.
    for name in (name for name in POSTERIORS if "schools" not in name):
        posterior = load(nested if nested.is_dir() else options.data, name)
        split = partial(random_split, posterior.args)
        yield held_out_row(posterior.name, posterior.model, split, options)
    x, y = load_diabetes(return_X_y=True)
    for hidden in (8, 50):
        model, split = BayesianNetwork(x.shape[1], hidden), partial(standardised_split, x, y)
        yield held_out_row(f"10-{hidden}-1 network", model, split, options)


def main():
    tables = {"widths": conjugate_rows, "held-out": held_out_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a checkout of posteriordb")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=0.02)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", SWAGWarning)  # They are counted in the table.
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports for seconds.
    for name in options.tables:
        for number, row in enumerate(tables[name](options)):
            lines = markdown([row]).splitlines()
            print(*(lines[-1:] if number else ["", *lines]), sep="\n", flush=True)


if __name__ == "__main__":
    main()

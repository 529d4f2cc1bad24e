"""The network recipe with no options: its cost and test NLL, and how it scales.

Times are CPU seconds on one thread.
"""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path

import pyro
import torch
from pyro.infer import Predictive
from torch import nn
from torch.nn.functional import nll_loss
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.markdown import markdown
from examples.bayesian_cnn import BayesianClassifier, small_cnn
from examples.fashion_mnist import load_fashion_mnist
from pyro_swag import AutoSWAG

DRAWS = 30


def mlp(width=128):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


def timed(function, *args, **kwargs):
    began = time.process_time()
    return function(*args, **kwargs), time.process_time() - began


def fashion(options):
    x, y = load_fashion_mnist(options.data, True)
    rows = TensorDataset(x[: options.rows].clone(), y[: options.rows].clone())
    return DataLoader(rows, 128, shuffle=True), load_fashion_mnist(options.data, False)


def scores(probabilities, y):
    accuracy = (probabilities.argmax(-1) == y).float().mean()
    return {"Test NLL": f"{nll_loss(probabilities.log(), y):.3f}", "Accuracy": f"{accuracy:.3f}"}


def stock_predictive(model, guide, x):
    logits = Predictive(model, guide=guide, num_samples=DRAWS, return_sites=["_RETURN"])(x)
    return logits["_RETURN"].softmax(-1).mean(0)


def accuracy(options):
    loader, (x, y) = fashion(options)
    for name, make in {"784-128-10": mlp, "Small CNN": small_cnn}.items():
        for method, restarts in {"Default": None, "`restarts=0`": 0}.items():
            pyro.set_rng_seed(options.seed)
            model = BayesianClassifier(make())
            guide, seconds = timed(AutoSWAG(model, restarts=restarts, progress=False).fit, loader)
            row = {"Network": name, "Options": method, "Seconds": f"{seconds:.0f}"}
            yield row | scores(stock_predictive(model, guide, x), y)


class Generated(Dataset):
    """Rows that are made when they are asked for, so that the data set itself takes no memory."""

    def __init__(self, rows):
        self.rows, self.pool = rows, torch.randn(1000, 784)

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        x = self.pool[row % 1000] + self.pool[row // 1000 % 1000]
        return x, x[:10].argmax()


def cost(width, rows, epochs):
    """Seconds and the rise in peak memory, after a tiny fit has loaded everything."""
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)

    def fit(width, rows):
        guide = AutoSWAG(BayesianClassifier(mlp(width)), epochs=epochs, progress=False)
        return guide.fit(DataLoader(Generated(rows), 128, shuffle=True))

    fit(2, 512)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    guide, seconds = timed(fit, width, rows)
    rise = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    sizes = {"Weights": f"{guide.latent_dim:,}", "Rows": f"{rows:,}", "Epochs": epochs}
    return sizes | {"Seconds": f"{seconds:.1f}", "Memory, MiB": f"{rise:.0f}"}


def scaling(options):
    cases = [(width, 4000, 5) for width in (128, 1280)]
    cases += [(32, rows, 1) for rows in (10_000, 100_000)]
    # A spawned process would inherit this one's peak memory, which would hide its own.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        return pool.starmap(cost, cases, chunksize=1)


def main():
    tables = {table.__name__: table for table in (accuracy, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's IDX files; by default, download")
    parser.add_argument("--tables", nargs="+", choices=[*tables], default=[*tables])
    parser.add_argument("--rows", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.tables:
        print(markdown(tables[name](options)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

"""The cost of a fit to many rows, in bare full-data gradients, and the memory of a large loader.

python -m benchmarks.many_rows [--rows 200000 2000000]
"""

import argparse
import resource
import statistics
import time

import pyro
import pyro.distributions as dist
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import IterableDataset

from benchmarks.markdown import markdown
from pyro_swag import AutoSWAG
from pyro_swag.core.memory import format_bytes
from pyro_swag.models.sites import init_near_prior
from pyro_swag.models.target import Target

WEIGHTS, BATCH_SIZE = 20, 256


def logistic(x, y, subsample_size=None):
    w = pyro.sample("w", dist.Normal(torch.zeros(WEIGHTS), 1.0).to_event(1))
    with pyro.plate("rows", len(x), subsample_size=subsample_size) as rows:
        pyro.sample("y", dist.Bernoulli(logits=x[rows] @ w), obs=y[rows])


def simulate(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, WEIGHTS, generator=generator)
    logits = x @ torch.linspace(-1, 1, WEIGHTS)
    return x, torch.bernoulli(logits.sigmoid(), generator=generator)


def bare_gradient_seconds(x, y):
    """The median of fifty gradients of the same loss, by autograd and without Pyro."""
    w, laps = torch.linspace(-1, 1, WEIGHTS).requires_grad_(), []
    for _ in range(50):
        began = time.process_time()
        loss = binary_cross_entropy_with_logits(x @ w, y, reduction="sum") + w.square().sum() / 2
        torch.autograd.grad(loss, w)
        laps.append(time.process_time() - began)
    return statistics.median(laps)


def reference(x, y):
    """The mode and its sds, by Newton's method. With this many rows the posterior is Gaussian."""
    x, y, w = x.double(), y.double(), torch.zeros(WEIGHTS, dtype=torch.float64)
    for _ in range(8):
        p = (x @ w).sigmoid()
        hessian = (x.T * (p * (1 - p))) @ x + torch.eye(WEIGHTS)
        w -= torch.linalg.solve(hessian, x.T @ (p - y) + w)
    return w, hessian.inverse().diagonal().sqrt()


def fit_row(rows):
    x, y = simulate(rows)
    pyro.set_rng_seed(0)
    began = time.process_time()
    posterior = AutoSWAG(logistic, progress=False).fit(x, y, BATCH_SIZE).get_posterior()
    seconds, bare = time.process_time() - began, bare_gradient_seconds(x, y)
    mean, sd = reference(x, y)
    ratios = posterior.stddev / sd
    return {
        "Rows": f"{rows:,}",
        "Fit (s)": f"{seconds:.1f}",
        "Bare gradient (ms)": f"{1000 * bare:.1f}",
        "Fit, in bare gradients": f"{seconds / bare:,.0f}",
        "Worst mean error (sd)": f"{((posterior.mean - mean).abs() / sd).max():.3f}",
        "sd ratios": f"{ratios.min():.3f} to {ratios.max():.3f}",
    }


class Simulated(IterableDataset):
    """Rows that exist only while they are read."""

    batches, batch_size = 128, 100_000

    def __iter__(self):
        return (simulate(self.batch_size, seed) for seed in range(self.batches))


def streaming_line():
    def peak():
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    before = peak()
    target = Target.of(logistic, init_near_prior, (Simulated(),), {})
    target.value_and_grad(target.start[None], target.params)
    size = 4 * (WEIGHTS + 1) * target.data.num_rows
    return (
        f"An exact gradient over a loader of {format_bytes(size)} raised the peak memory by "
        f"{format_bytes(peak() - before)}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 2_000_000])
    rows = parser.parse_args().rows
    torch.set_num_threads(1)
    AutoSWAG(logistic, progress=False).fit(*simulate(2000), BATCH_SIZE)  # Pays for the imports.
    print(streaming_line(), end="\n\n")
    print(markdown(map(fit_row, rows)))


if __name__ == "__main__":
    main()

"""The time and memory of `compare(train=)` beside those of the fit, on a linear regression.

python -m benchmarks.comparing [--rows 30000 1000000]
"""

import argparse
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch

from benchmarks.markdown import markdown
from pyro_swag import AutoSWAG, compare

FEATURES = 5


def model(x, y):
    w = pyro.sample("w", dist.Normal(torch.zeros(FEATURES), 5.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)


def exact_loo(x, y):
    """The sum of the leave-one-out log densities, from the rows' leverages."""
    x, y = x.double(), y.double()
    covariance = (x.T @ x + torch.eye(FEATURES) / 25).inverse()
    kept = 1 - ((x @ covariance) * x).sum(1)
    residuals = (y - x @ (covariance @ (x.T @ y))) / kept
    return dist.Normal(0.0, kept.rsqrt()).log_prob(residuals).sum().item()


def peak_memory():
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(rows):
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    x = torch.randn(rows, FEATURES)
    y = x.sum(1) + torch.randn(rows)
    small = x[:50], y[:50]
    compare([AutoSWAG(model, progress=False).fit(*small)], train=small)  # Loads the libraries.
    began = time.process_time()
    guide = AutoSWAG(model, progress=False).fit(x, y)
    fitted = time.process_time()
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far.
    before = peak_memory()
    row = compare([guide], train=(x, y)).iloc[0]
    seconds = time.process_time() - fitted
    return {
        "rows": f"{rows:,}",
        "fit (CPU s)": f"{fitted - began:.1f}",
        "compare (CPU s)": f"{seconds:.1f}",
        "ratio": f"{seconds / (fitted - began):.2f}",
        "process before (MiB)": f"{before:.0f}",
        "rise in memory (MiB)": f"{peak_memory() - before:.0f}",
        "error of elpd_loo": f"{row['elpd_loo'] - exact_loo(x, y):.2f}",
        "loo_max_k": f"{row['loo_max_k']:.2f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000, 1_000_000])
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        print(markdown(pool.map(measure, parser.parse_args().rows)))


if __name__ == "__main__":
    main()

"""A healthy run, an unhealthy one and its cure, as `diagnose` sees them.

python examples/diagnose_a_run.py [--output output]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

from pyro_swag import SWAG, diagnose, plots

EVERY = 5


def make_data():
    x = torch.randn(1000, 8)
    return x, x @ torch.linspace(-1, 1, 8)[:, None] + torch.randn(1000, 1)


def mean_squared_error(net, x, y):
    return (net(x) - y).square().mean()


def run_sgd(x, y, *, start, snapshots=120):
    """Train for `start` steps, then take a snapshot every `EVERY` steps."""
    net = nn.Linear(8, 1)
    swag, optimizer = SWAG(net), torch.optim.SGD(net.parameters(), lr=0.08)
    for step in range(start + EVERY * snapshots):
        rows = torch.randint(len(x), (32,))
        optimizer.zero_grad()
        mean_squared_error(net, x[rows], y[rows]).backward()
        optimizer.step()
        if step >= start and step % EVERY == 0:
            swag.collect()
    return swag


def main(output):
    torch.manual_seed(0)
    x, y = make_data()
    healthy = run_sgd(x, y, start=200)
    print("1. Collecting after 200 steps of warm-up\n", diagnose(healthy), sep="\n")

    unhealthy = run_sgd(x, y, start=0)
    diagnosis = diagnose(unhealthy)
    print("\n2. Collecting from the first step\n", diagnosis, sep="\n")

    # Where no part of the run has settled, start after all of it.
    start = EVERY * (diagnosis.settled_from or diagnosis.num_snapshots)
    cured = run_sgd(x, y, start=start)
    print(f"\n3. As advised, collecting from step {start}\n", diagnose(cured), sep="\n")

    runs = {"healthy": healthy, "unhealthy": unhealthy, "cured": cured}
    verdicts = {name: diagnose(swag).verdict for name, swag in runs.items()}
    figure, axes = plt.subplots(
        3, 3, figsize=(12, 8.5), width_ratios=[3, 2, 4], layout="constrained"
    )
    for row, (name, swag) in zip(axes, runs.items(), strict=True):
        plots.plot_traces(swag, "weight[0, 0]", axes=row[0])
        plots.plot_qq(swag, "weight[0, 0]", axes=row[1])
        plots.plot_plane(swag, lambda net: mean_squared_error(net, x, y), resolution=13, ax=row[2])
        row[2].set_title(f"{name} run: {verdicts[name]}", fontsize="medium")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "diagnose_a_run.png", dpi=80)
    plt.close(figure)
    return verdicts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"))
    main(parser.parse_args().output)

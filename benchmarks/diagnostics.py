"""How often `diagnose` is right on simulated runs whose nature is known.

python -m benchmarks.diagnostics [--seeds 100] [--snapshots 400] [--size 60] [--only WORD]
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from scipy import signal, stats

from pyro_swag import SWAG, diagnose


def autoregress(noise, correlation):
    """Columns of unit variance and the given lag-one correlations, stationary from the start."""
    columns = []
    for column, rho in zip(noise.T, np.broadcast_to(correlation, noise.shape[1]), strict=True):
        innovations = np.r_[column[0], column[1:] * (1 - rho**2) ** 0.5]
        columns.append(signal.lfilter([1], [1, -rho], innovations))
    return np.stack(columns, axis=1)


class Simulator:
    """Runs as (snapshots, size) arrays. Distances are in standard deviations of the noise."""

    def __init__(self, seed, snapshots=400, size=60):
        self.rng = np.random.default_rng(seed)
        self.snapshots, self.size = snapshots, size
        self.time = np.linspace(0, 1, snapshots)[:, None]

    def gaussian(self, correlation=0.0):
        return autoregress(self.rng.normal(size=(self.snapshots, self.size)), correlation)

    def rotated(self, run):
        return run @ np.linalg.qr(self.rng.normal(size=(self.size, self.size))).Q

    def stretched(self, run):
        return run * np.geomspace(10, 0.1, self.size)

    def half_frozen(self, run):
        return run * (np.arange(self.size) % 2 == 0)

    def vector(self, along):
        """A unit step in one coordinate, along one random direction, or in all coordinates."""
        if along == "coordinate":
            return np.eye(self.size)[self.rng.integers(self.size)]
        if along == "all":
            return self.rng.choice([-1.0, 1.0], self.size)
        direction = self.rng.normal(size=self.size)
        return direction / np.linalg.norm(direction)

    def modes(self, gap, along, share=0.5, switches=None, correlation=0.0):
        if switches is None:
            side = self.rng.random(self.time.shape) < share
        else:
            times = (np.arange(switches) + self.rng.uniform(0.6, 1.4, switches)) / (switches + 1)
            side = (self.time > times).sum(1, keepdims=True) % 2
        return self.gaussian(correlation) + gap * side * self.vector(along)

    def hops(self, gap, along):
        """Two modes that the run leaves with chance 2% a step, and takes a few steps to reach."""
        side = (self.rng.random(self.time.shape) < 0.02).cumsum(0) % 2
        return self.gaussian(0.7) + gap * signal.lfilter(
            [0.3], [1, -0.7], side, axis=0
        ) * self.vector(along)

    def tails(self, freedom, columns=None, correlation=0.0):
        run = self.gaussian(correlation)
        run[:, :columns] = stats.t.ppf(stats.norm.cdf(run[:, :columns]), freedom)
        return run

    def shared_tails(self, freedom):
        return self.gaussian() / np.sqrt(self.rng.chisquare(freedom, self.time.shape) / freedom)

    def trend(self, distance, along, correlation=0.0):
        return self.gaussian(correlation) + distance * self.time * self.vector(along)

    def transient(self, distance, along):
        return self.gaussian(0.5) + distance * np.exp(-20 * self.time) * self.vector(along)


SCENARIOS = {
    "gaussian": {
        "independent": lambda s: s.gaussian(),
        "lag-one 0.4": lambda s: s.gaussian(0.4),
        "lag-one 0.7": lambda s: s.gaussian(0.7),
        "lag-one 0.7, stretched, rotated": lambda s: s.rotated(s.stretched(s.gaussian(0.7))),
        "lag-one 0 to 0.7, rotated": lambda s: s.rotated(s.gaussian(np.linspace(0, 0.7, s.size))),
        "lag-one 0.7, half frozen": lambda s: s.half_frozen(s.gaussian(0.7)),
    },
    "non_gaussian": {
        "modes 4 apart, one coordinate": lambda s: s.modes(4, "coordinate"),
        "modes 4 apart, one direction": lambda s: s.modes(4, "direction"),
        "modes 1 apart, all coordinates": lambda s: s.modes(1, "all"),
        "modes 6 apart, 10% in one": lambda s: s.modes(6, "direction", share=0.1),
        "modes 6 apart, 3 switches, lag-one 0.7": lambda s: s.modes(6, "direction", 0.5, 3, 0.7),
        "modes 4 apart, 3 switches": lambda s: s.modes(4, "direction", switches=3),
        "modes 4 apart, all coordinates, 1 switch": lambda s: s.modes(4, "all", switches=1),
        "modes 6 apart, stretched, rotated": lambda s: s.rotated(
            s.stretched(s.modes(6, "direction"))
        ),
        "modes 6 apart, all coordinates, gradual hops": lambda s: s.hops(6, "all"),
        "Cauchy tails": lambda s: s.tails(1),
        "t(3) tails, lag-one 0.7": lambda s: s.tails(3, correlation=0.7),
        "t(10) tails": lambda s: s.tails(10),
        "t(3) tails, 3 coordinates": lambda s: s.tails(3, columns=3),
        "multivariate t(5)": lambda s: s.shared_tails(5),
    },
    "drifting": {
        "trend of 0.5, all coordinates": lambda s: s.trend(0.5, "all"),
        "trend of 1, all coordinates, lag-one 0.7": lambda s: s.trend(1, "all", 0.7),
        "trend of 100, all coordinates": lambda s: s.trend(100, "all"),
        "trend of 2, one coordinate": lambda s: s.trend(2, "coordinate"),
        "trend of 3, one direction, stretched, rotated": lambda s: s.rotated(
            s.stretched(s.trend(3, "direction"))
        ),
        "trend of 5, one direction, lag-one 0.7": lambda s: s.trend(5, "direction", 0.7),
        "early transient of 20, one direction": lambda s: s.transient(20, "direction"),
        "random walk": lambda s: s.gaussian().cumsum(0),
        "spread halves": lambda s: s.gaussian() * (1 - s.time / 2),
    },
    "collapsed": {"constant": lambda s: s.gaussian()[:1].repeat(s.snapshots, axis=0)},
    "too_few": {"five snapshots": lambda s: s.gaussian()[:5]},
}


def collect(run, dtype=torch.float32, **options):
    """A collector that has seen each row of `run` as the weights of a network."""
    net = torch.nn.ParameterDict({"w": torch.zeros(run.shape[1], dtype=dtype)})
    swag = SWAG(net, **options)
    for row in torch.as_tensor(run):
        net["w"].data.copy_(row)
        swag.collect()
    return swag


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--snapshots", type=int, default=400)
    parser.add_argument("--size", type=int, default=60)
    parser.add_argument("--only", default="", help="run the scenarios whose line has this text")
    parser.add_argument("--output", type=Path, default=Path("output/diagnostics.json"))
    args = parser.parse_args()

    results = {}
    for truth, scenarios in SCENARIOS.items():
        for name, simulate in scenarios.items():
            line = f"{truth}: {name}"
            if args.only not in line:
                continue
            seeds = range(args.first_seed, args.first_seed + args.seeds)
            runs = (simulate(Simulator(seed, args.snapshots, args.size)) for seed in seeds)
            verdicts = results[line] = Counter(diagnose(collect(run)).verdict for run in runs)
            right, target = verdicts[truth] / args.seeds, 0.95 if truth == "gaussian" else 0.9
            wrong = ", ".join(
                f"{n} {verdict}" for verdict, n in verdicts.items() if verdict != truth
            )
            status = "met" if right >= target else "MISSED"
            print(f"{line:58}{right:5.0%}  {status:7}{wrong}", flush=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

"""Held-out log-likelihood of a Bayesian neural network: the default against the published SWAG."""

import argparse
from pathlib import Path

import numpy as np
import pyro
import torch
from sklearn.datasets import load_diabetes

from benchmarks.markdown import markdown
from examples.bayesian_network import BayesianNetwork, standardised_split
from pyro_swag import AutoSWAG, baselines, compare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with uci/NAME.npz, for two more sets")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    sets = {"diabetes": load_diabetes(return_X_y=True)}
    for name in ("boston", "yacht") if options.data else ():
        arrays = np.load(options.data / "uci" / f"{name}.npz")
        sets[name] = arrays["x"], arrays["y"]

    rows = []
    for name, (x, y) in sets.items():
        for seed in range(options.seeds):
            pyro.set_rng_seed(seed)
            train, test = standardised_split(x, y)
            model = BayesianNetwork(x.shape[1], 50)
            guide = AutoSWAG(model, progress=False).fit(*train)
            guides = {
                "default": guide,
                "published": guide.variant("swag"),
                "mean-field SVI": baselines.fit_normal(model, *train, progress=False),
            }
            scores = {}
            for label, each in guides.items():
                pyro.set_rng_seed(seed)  # So that equal guides get equal scores.
                scores[label] = f"{compare([each], *test)['log_density'].item():.3f}"
            report = guide.report
            kept = (
                "iterates"
                if report.calibration == "none"
                else f"temperature {report.temperature:g}"
            )
            rows.append(
                {
                    "data": name,
                    "seed": seed,
                    **scores,
                    "kept": kept,
                    "seconds": f"{report.seconds:.0f}",
                }
            )
    print(markdown(rows))


if __name__ == "__main__":
    main()

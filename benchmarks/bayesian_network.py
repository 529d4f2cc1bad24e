"""Held-out log densities of a small Bayesian regression network, by SWAG and the baselines."""

import argparse
import time
from pathlib import Path
from statistics import mean

import numpy as np
import pyro
import torch
from sklearn.datasets import load_diabetes

from benchmarks.markdown import markdown
from examples.bayesian_network import BayesianNetwork, standardised_split
from pyro_swag import AutoSWAG, baselines, compare

BASELINES = {"Mean-field SVI": baselines.fit_normal, "Laplace": baselines.fit_laplace}


def one_split(x, y, seed, with_baselines):
    pyro.set_rng_seed(seed)
    train, test = standardised_split(x, y)
    model, began = BayesianNetwork(x.shape[1], 50), time.process_time()
    guide = AutoSWAG(model, progress=False).fit(*train)
    seconds = time.process_time() - began
    guides = {"Default": guide, "Published SWAG": guide.variant("swag")}
    for name, fit in BASELINES.items() if with_baselines else ():
        guides[name] = fit(model, *train, progress=False)
    scores = {}
    for name, each in guides.items():
        pyro.set_rng_seed(seed)  # So that equal guides get equal scores.
        scores[name] = compare([each], *test, num_samples=1000)["log_density"].item()
    return scores | {"Seconds for the default": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with uci/NAME.npz, for two more sets")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--no-baselines", dest="baselines", action="store_false")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sets = {"diabetes": load_diabetes(return_X_y=True)}
    for name in ("boston", "yacht") if options.data else ():
        arrays = np.load(options.data / "uci" / f"{name}.npz")
        sets[name] = arrays["x"], arrays["y"]

    each_split, means = [], []
    for name, (x, y) in sets.items():
        splits = [one_split(x, y, seed, options.baselines) for seed in range(options.seeds)]
        for seed, scores in enumerate(splits):
            each_split.append(
                {"Data": name, "Seed": seed} | {k: f"{v:.3f}" for k, v in scores.items()}
            )
        means.append({"Data": name} | {k: f"{mean(s[k] for s in splits):.3f}" for k in splits[0]})
    print(markdown(each_split), markdown(means), sep="\n\n")


if __name__ == "__main__":
    main()

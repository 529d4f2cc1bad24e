"""Coverage of the 95% confidence intervals, on regressions with five coefficients."""

import argparse
from collections import defaultdict

import pyro
import pyro.distributions as dist
import torch

from benchmarks.markdown import markdown
from pyro_swag import confidence_intervals

TRUTH, ROWS = torch.linspace(0, 1, 5), 1000
LIKELIHOODS = {
    "linear": lambda predictor: dist.Normal(predictor, 1.0),
    "logistic": lambda predictor: dist.Bernoulli(logits=predictor),
}


def regression(likelihood, x, y):
    w = pyro.sample("w", dist.Normal(torch.zeros(5), 100.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", LIKELIHOODS[likelihood](x @ w), obs=y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=150)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    rows = []
    for name, likelihood in LIKELIHOODS.items():
        hits = defaultdict(list)
        for seed in range(repeats):
            pyro.set_rng_seed(seed)
            x = torch.randn(ROWS, 5) + 0.5 * torch.randn(ROWS, 1)
            result = confidence_intervals(
                regression, name, x, likelihood(x @ TRUTH).sample(), progress=False
            )
            for method in result.covariances:
                lower, upper = result.interval(0.95, method)["w"]
                hits[method].append(((lower <= TRUTH) & (upper >= TRUTH)).double().mean())
        shares = {method: 100 * torch.stack(values) for method, values in hits.items()}
        cells = {m: f"{s.mean():.1f}% ± {s.std() / repeats**0.5:.1f}" for m, s in shares.items()}
        rows.append({"regression": name, **cells})
    print(markdown(rows))


if __name__ == "__main__":
    main()

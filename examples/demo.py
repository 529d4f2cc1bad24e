"""The three uses of pyro_swag on real data: drop it in, compare it, and inspect it with ArviZ.

Every fit has its default options. It writes a plot and a netCDF file, and needs no connection.
"""

import argparse
import textwrap
import warnings
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from sklearn.datasets import load_diabetes

from examples.eight_schools import EFFECTS, ERRORS, schools, true_tau_quantiles
from pyro_swag import AutoSWAG, baselines, compare, plots, to_arviz

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz as az  # Version 0.23 announces its successor on import.

NOISE = 0.7


def regression(x, y=None):
    w = pyro.sample("w", dist.Normal(torch.zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("patients", len(x)):
        pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


def say(text, table=None):
    print(f"\n{textwrap.fill(text, 96)}")
    if table is not None:
        print(f"\n{table.to_string()}")


def drop_in():
    say("1. DROP IT IN: one SVI loop on the diabetes data, with AutoNormal and with AutoSWAG")
    data = load_diabetes()
    x, y = (torch.tensor((a - a.mean(0)) / a.std(0)).float() for a in (data.data, data.target))
    exact = torch.linalg.inv(x.T @ x / NOISE**2 + torch.eye(10)).diag().sqrt()
    table = pd.DataFrame({"exact": exact.numpy()}, data.feature_names)
    for kind in (AutoNormal, AutoSWAG):
        guide = kind(regression)
        svi = SVI(regression, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
        for _ in range(1000):
            svi.step(x, y)
        lower, upper = guide.quantiles([0.1587, 0.8413])["w"].detach()  # One sd on each side.
        table[kind.__name__] = (upper - lower).numpy() / 2
    say(
        "Each coefficient's posterior sd. The blood measurements s1 to s5 are correlated, which "
        "makes each of their effects uncertain.",
        table.T.astype(float).round(3),
    )
    return table


def compare_methods(guide):
    say("2. COMPARE IT: the effect of coaching in eight schools, a hierarchical model")
    print(f"\n{guide.report}")
    data, options = (ERRORS, EFFECTS), {"progress": False}
    guides = {
        "pyro_swag": guide,
        "SVI, mean-field": baselines.fit_normal(schools, *data, **options),
        "SVI, full rank": baselines.fit_multivariate_normal(schools, *data, **options),
        "Laplace": baselines.fit_laplace(schools, *data, **options),
    }
    levels = [0.05, 0.5, 0.95]
    rows = {name: each.quantiles(levels)["tau"].tolist() for name, each in guides.items()}
    rows = {"exact, by quadrature": true_tau_quantiles(levels).tolist(), **rows}
    table = pd.DataFrame(rows, ["5%", "median", "95%"]).T
    say("How much do the schools differ? These are quantiles of their scale, tau.", table.round(2))
    scores = compare(guides, train=data, reference=guide)
    say(
        "compare() against our draws: the worst error of a mean, in sds, and the least and "
        "greatest ratio of a method's sd to ours.",
        scores[["source", "mean_error", "sd_ratio_min", "sd_ratio_max", "fit_seconds"]].round(2),
    )
    return table


def inspect(guide, out):
    say("3. INSPECT IT: the same guide in ArviZ")
    data = to_arviz(guide, ERRORS, EFFECTS)
    say(
        "Its draws come from chains, so their R-hat and ESS mean what ArviZ says.",
        az.summary(data, var_names=["mu", "tau"]),
    )
    data.to_netcdf(out / "schools.nc")
    axes = plots.plot_correction(guide.variant("gaussian"), guide)
    axes.flat[0].figure.savefig(out / "schools.png", dpi=130)
    say(f"In {out}, schools.nc holds the export, and schools.png shows what the chains changed.")


def run(out):
    out.mkdir(parents=True, exist_ok=True)
    pyro.set_rng_seed(0)
    sds = drop_in()
    guide = AutoSWAG(schools, progress=False).fit(ERRORS, EFFECTS)
    quantiles = compare_methods(guide)
    inspect(guide, out)
    return sds, quantiles


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/demo"))
    run(parser.parse_args().out)

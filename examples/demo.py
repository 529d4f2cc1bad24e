"""The three uses of pyro_swag on real data: a hierarchical model, a network, and ArviZ.

It prints what it finds, and writes plots and netCDF files. It needs no network connection.
"""

import argparse
import textwrap
import warnings
from pathlib import Path

import arviz as az
import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from sklearn.datasets import load_digits
from torch import nn

from pyro_swag import AutoSWAG, SWAGWarning, baselines, compare, plots, to_arviz

#: The effect of coaching on test scores in eight schools, and its standard error (Rubin, 1981).
EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools(errors, effects=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(errors)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("effect", dist.Normal(theta, errors), obs=effects)


class DigitNetwork(PyroModule):
    def __init__(self, hidden):
        super().__init__()
        self.hidden = PyroModule[nn.Linear](64, hidden)
        self.output = PyroModule[nn.Linear](hidden, 10)
        for layer in (self.hidden, self.output):
            for name in ("weight", "bias"):
                prior = dist.Normal(0.0, 1.0).expand(getattr(layer, name).shape).to_event()
                setattr(layer, name, PyroSample(prior))

    def forward(self, images, labels=None):
        logits = self.output(torch.relu(self.hidden(images)))
        with pyro.plate("images", len(images)):
            pyro.sample("label", dist.Categorical(logits=logits), obs=labels)


def say(text):
    print(f"\n{textwrap.fill(text, 96)}")


def hierarchical_model(out):
    say("1. A HIERARCHICAL MODEL: the effect of coaching in eight schools")
    data = ERRORS, EFFECTS
    guide = AutoSWAG(schools, progress=False).fit(*data)
    print(f"\n{guide.report}")
    exact = guide.correct(*data)
    say("guide.correct() starts Markov chains from the Gaussian:")
    print(f"\n{exact.report}")
    guides = {
        "SWAG": guide,
        "SVI, mean-field": baselines.fit_normal(schools, *data, progress=False),
        "SVI, full rank": baselines.fit_multivariate_normal(schools, *data, progress=False),
        "Laplace": baselines.fit_laplace(schools, *data, progress=False),
    }
    table = compare(guides, train=data, reference=exact).rename({"reference": "SWAG, corrected"})
    say(
        "Against those chains: the worst error of a mean, in sds, and the least and greatest ratio "
        "of a method's sd to theirs, which should be 1."
    )
    shown = ["mean_error", "sd_ratio_min", "sd_ratio_max", "elbo", "fit_seconds"]
    print(f"\n{table[shown].round(2).to_string()}")
    gaussians = table.loc[list(guides)]
    worst_ratio = gaussians["sd_ratio_max"].combine(1 / gaussians["sd_ratio_min"], max)
    say(
        f"Of the Gaussians, the highest ELBO is that of {gaussians['elbo'].idxmax()}, and the "
        f"fastest is {gaussians['fit_seconds'].idxmin()}. Each gets some sd wrong by a factor of "
        f"{worst_ratio.min():.1f} or more."
    )
    plots.plot_correction(guide, exact).flat[0].figure.savefig(out / "schools.png", dpi=130)
    to_arviz(exact, *data).to_netcdf(out / "schools.nc")
    return table


def network(out, hidden, **options):
    say("2. A NETWORK AS A GUIDE: scikit-learn's handwritten digits")
    images, labels = (torch.as_tensor(part) for part in load_digits(return_X_y=True))
    parts = torch.randperm(len(images)).tensor_split([1000])
    train, test = ((images[rows].float() / 16, labels[rows]) for rows in parts)
    model = DigitNetwork(hidden)
    guide = AutoSWAG(model, progress=False, **options).fit(*train)
    print(f"\n{guide.report}")
    guides = {
        "SWAG": guide,
        "SWA, the mean alone": guide.variant("swa"),
        "SVI, mean-field": baselines.fit_normal(model, *train, progress=False),
        "Laplace": baselines.fit_laplace(model, *train, progress=False),
    }
    table = compare(guides, *test)
    say(f"On {len(test[1])} test images. The gap is how far a method's NLL is behind the best.")
    shown = ["accuracy", "nll", "log_density_gap", "log_density_gap_se", "ece", "fit_seconds"]
    short = {"log_density_gap": "gap", "log_density_gap_se": "gap_se"}
    print(f"\n{table[shown].rename(columns=short).round(3).to_string()}")
    behind = table.index[table["log_density_gap"] > 2 * table["log_density_gap_se"]]
    say(
        f"The best NLL is that of {table['nll'].idxmin()}. More than two standard errors behind "
        f"it: {'; '.join(behind) or 'none'}."
    )
    to_arviz(guide, *test, sites="output.bias", num_samples=200).to_netcdf(out / "digits.nc")
    return table


def both_in_arviz(out):
    say("3. BOTH IN ARVIZ, read back from their netCDF files")
    say("The corrected schools are real chains, so their R-hat and ESS mean something:")
    schools_data = az.from_netcdf(out / "schools.nc")
    print(f"\n{az.summary(schools_data, var_names=['mu', 'tau']).to_string()}")
    say("The network's output biases are independent draws from its guide:")
    print(f"\n{az.summary(az.from_netcdf(out / 'digits.nc'), kind='stats').head(3).to_string()}")
    say(f"Wrote schools.png, schools.nc and digits.nc in {out}.")


def run(out, hidden=32, **network_options):
    out.mkdir(parents=True, exist_ok=True)
    pyro.set_rng_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("always", SWAGWarning)
        warnings.showwarning = lambda message, *_: say(f"Warning: {message}")
        tables = hierarchical_model(out), network(out, hidden, **network_options)
    both_in_arviz(out)
    return tables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/demo"))
    run(parser.parse_args().out)

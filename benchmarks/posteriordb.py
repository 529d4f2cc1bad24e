"""Accuracy and time on eight posteriors with reference draws, beside SVI, Laplace and NUTS."""

import argparse
import statistics
from functools import partial
from pathlib import Path

import pyro
import torch
from pyro.infer import MCMC, NUTS

from benchmarks import nuts
from benchmarks.markdown import markdown
from benchmarks.posteriordb_models import POSTERIORS, load
from benchmarks.timed_fit import error_cell, timed
from pyro_swag import AutoSWAG, FastPredictive, baselines

# On kidiq's unstandardised data, plain SGD diverges at 1e-4.
RATES = {"SGD": (1e-7, 1e-6, 1e-5), "Adam": (1e-3, 1e-2, 1e-1)}
DEFAULT = "SWAG"


def fit_swag(model, *args, **options):
    return AutoSWAG(model, progress=False, **options).fit(*args)


def fit_pyro_nuts(model, *args):
    mcmc = MCMC(NUTS(model), 1000, 500, disable_progbar=True)
    mcmc.run(*args)
    return mcmc.get_samples()


SWAGS = {
    DEFAULT: fit_swag,
    "SWAG, uncalibrated": partial(fit_swag, calibrate=False),
}
BASELINES = {
    "`AutoNormal`": partial(baselines.fit_normal, progress=False),
    "`AutoMultivariateNormal`": partial(baselines.fit_multivariate_normal, progress=False),
    "Laplace": partial(baselines.fit_laplace, progress=False),
}


def errors_of(posterior, result):
    """For a guide, or for draws of the latents."""
    sites = list({name.partition("[")[0] for name in posterior.parameters})
    source = (result, None, None) if isinstance(result, dict) else (None, result, 20_000)
    return posterior.errors(FastPredictive(posterior.model, *source, sites)(*posterior.args))


def run_numpyro(posterior):
    from benchmarks import posteriordb_numpyro

    model = getattr(posteriordb_numpyro, posterior.model.__name__)
    draws, seconds = nuts.run_numpyro(model, *posterior.args)
    return posterior.errors(draws), seconds


def measure(posterior, methods, seeds, with_numpyro):
    """A row of errors and a row of times. Methods other than SWAG get one seed."""
    errors, times = {"Posterior": posterior.name}, {"Seconds": posterior.name}
    fits = {name: [] for name in methods}
    for seed in range(seeds):
        for name, fit in (SWAGS if seed else methods).items():
            result = timed(seed, fit, posterior.model, *posterior.args)
            fits[name].append((result, errors_of(posterior, result.guide)))
    seconds = {name: statistics.median(fit.seconds for fit, _ in fits[name]) for name in methods}
    for name in methods:
        errors[name] = error_cell(found for _, found in fits[name])
        times[name] = f"{seconds[name]:.1f}"
    if with_numpyro:
        found, taken = run_numpyro(posterior)
        errors["NumPyro's NUTS"], times["NumPyro's NUTS"] = error_cell([found]), f"{taken:.1f}"
    times["Source"] = ", ".join(sorted({fit.guide.report.source for fit, _ in fits[DEFAULT]}))
    return errors, times


def rate_row(posterior, optimiser, rate, seeds):
    row = {"Optimiser and rate": f"{optimiser}, {rate:g}"}
    for heading, calibrate in (("Calibrated", True), ("Uncalibrated", False)):
        errors = []
        for seed in range(seeds):
            rule = {"lr": rate} if optimiser == "Adam" else {"optim": pyro.optim.SGD({"lr": rate})}
            fit = partial(fit_swag, calibrate=calibrate, check=False, **rule)
            errors.append(
                errors_of(posterior, timed(seed, fit, posterior.model, *posterior.args).guide)
            )
        row[heading] = error_cell(errors)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a checkout of posteriordb")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="posteriors whose name contains this")
    parser.add_argument("--swag-only", action="store_true", help="skip the baselines and NumPyro")
    parser.add_argument("--pyro-nuts", action="store_true", help="add Pyro's NUTS, which is slow")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not options.swag_only:
        nuts.start()
    folder = (
        options.data / "posteriordb" if (options.data / "posteriordb").is_dir() else options.data
    )
    posteriors = [load(folder, name) for name in POSTERIORS if options.only in name]
    methods = dict(SWAGS if options.swag_only else SWAGS | BASELINES)
    if options.pyro_nuts:
        methods["Pyro's NUTS"] = fit_pyro_nuts
    # The first fit in a process imports parts of torch, which is no part of any one fit.
    timed(0, fit_swag, posteriors[0].model, *posteriors[0].args)

    rows = []
    for posterior in posteriors:
        rows.append(measure(posterior, methods, options.seeds, not options.swag_only))
        print(*(cell for row in rows[-1] for cell in row.values()), sep=" | ", flush=True)
    for table in zip(*rows, strict=True):
        print(f"\n{markdown(table)}", flush=True)
    settings = ((optimiser, rate) for optimiser, rates in RATES.items() for rate in rates)
    table = markdown(rate_row(posteriors[0], *setting, options.seeds) for setting in settings)
    print(f"\n{posteriors[0].name}, by learning rate\n\n{table}")


if __name__ == "__main__":
    main()

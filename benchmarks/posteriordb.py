"""Accuracy and time on eight posteriors with reference draws, beside SVI, Laplace and NUTS."""

import argparse
import statistics
import time
import warnings
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import pyro
import torch
from pyro.infer import MCMC, NUTS

from benchmarks.markdown import markdown
from benchmarks.posteriordb_models import POSTERIORS, load
from pyro_swag import AutoSWAG, FastPredictive, baselines

NUTS_CAP_SECONDS = 180
# On kidiq's unstandardised data, plain SGD diverges at 1e-4.
RATES = {"SGD": (1e-7, 1e-6, 1e-5), "Adam": (1e-3, 1e-2, 1e-1)}
METHODS = {
    "SWAG, calibrated": lambda model, *args: AutoSWAG(model, progress=False).fit(*args),
    "SWAG, uncalibrated": lambda model, *args: AutoSWAG(model, calibrate=False, progress=False).fit(
        *args
    ),
    "AutoNormal": lambda *args: baselines.fit_normal(*args, progress=False),
    "AutoMultivariateNormal": lambda *args: baselines.fit_multivariate_normal(
        *args, progress=False
    ),
    "Laplace": lambda *args: baselines.fit_laplace(*args, progress=False),
}


def meets_target(name, error, narrowest, widest):
    most, low, high = (0.25, 0.7, 1.35) if name == "eight_schools" else (0.2, 0.85, 1.15)
    return error <= most and low <= narrowest and widest <= high


def summary(posterior, errors):
    """The worst over seeds and parameters."""
    means, lows, highs = zip(*errors, strict=True)
    worst = max(means), min(lows), max(highs)
    return {
        "worst mean error": f"{worst[0]:.2f}",
        "sd ratios": f"{worst[1]:.2f}–{worst[2]:.2f}",
        "within target": "yes" if meets_target(posterior.name, *worst) else "no",
    }


def measure(posterior, fit, seeds):
    errors, times = [], []
    sites = list({name.partition("[")[0] for name in posterior.parameters})
    for seed in range(seeds):
        pyro.clear_param_store()
        pyro.set_rng_seed(seed)
        began = time.perf_counter()
        guide = fit(posterior.model, *posterior.args)
        times.append(time.perf_counter() - began)
        predictive = FastPredictive(posterior.model, None, guide, 20_000, sites)
        errors.append(posterior.errors(predictive(*posterior.args)))
    return summary(posterior, errors), times


def fit_at_rate(optimiser, rate, calibrate, model, *args):
    choice = {"lr": rate} if optimiser == "Adam" else {"optim": pyro.optim.SGD({"lr": rate})}
    return AutoSWAG(model, calibrate=calibrate, progress=False, **choice).fit(*args)


def run_nuts(posterior):
    """Its summary, or None if it ran into the cap, and its seconds."""

    def watch_clock(*_):
        if time.perf_counter() - began > NUTS_CAP_SECONDS:
            raise TimeoutError

    pyro.set_rng_seed(0)
    mcmc = MCMC(NUTS(posterior.model), 1000, 500, hook_fn=watch_clock, disable_progbar=True)
    began = time.perf_counter()
    with suppress(TimeoutError):
        mcmc.run(*posterior.args)
        seconds = time.perf_counter() - began
        draws = FastPredictive(posterior.model, mcmc.get_samples(), return_sites=None)
        return summary(posterior, [posterior.errors(draws(*posterior.args))]), seconds
    return None, NUTS_CAP_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a checkout of posteriordb")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="posteriors whose name contains this")
    parser.add_argument("--swag-only", action="store_true", help="skip the baselines and NUTS")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("default")
    folder = (
        options.data / "posteriordb" if (options.data / "posteriordb").is_dir() else options.data
    )
    posteriors = [load(folder, name) for name in POSTERIORS if options.only in name]
    methods = dict(list(METHODS.items())[:1]) if options.swag_only else METHODS
    # The first fit in a process imports torch's tracer, which is no part of any one fit.
    METHODS["SWAG, uncalibrated"](posteriors[0].model, *posteriors[0].args)

    rows = []
    for posterior in posteriors:
        nuts, nuts_seconds = (None, float("nan")) if options.swag_only else run_nuts(posterior)
        for name, fit in methods.items():
            scores, times = measure(posterior, fit, options.seeds)
            share = f"{'< ' * (nuts is None)}{max(times) / nuts_seconds:.3f}"
            timing = {"seconds": f"{statistics.median(times):.1f}", "slowest / NUTS": share}
            rows.append({"posterior": posterior.name, "method": name, **scores, **timing})
        if not options.swag_only:
            seconds = f"{'> ' * (nuts is None)}{nuts_seconds:.0f}"
            rows.append(
                {"posterior": posterior.name, "method": "NUTS", **(nuts or {}), "seconds": seconds}
            )
        print(f"finished {posterior.name}", flush=True)
    print(markdown(rows), end="\n\n", flush=True)

    rows = []
    for optimiser, rates in RATES.items():
        for rate, calibrate in product(rates, (True, False)):
            fit = partial(fit_at_rate, optimiser, rate, calibrate)
            scores, _ = measure(posteriors[0], fit, options.seeds)
            setting = {"optimiser": optimiser, "rate": f"{rate:g}"}
            rows.append({**setting, "calibrated": "yes" if calibrate else "no", **scores})
    print(f"{posteriors[0].name}, by learning rate\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()

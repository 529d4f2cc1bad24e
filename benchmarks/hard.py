"""The fit, its check and its correction on fourteen hard posteriors, beside NumPyro's NUTS."""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import numpyro_nuts
from benchmarks.hard_models import CASES, load
from benchmarks.markdown import markdown
from benchmarks.timed_fit import error_cell, is_accurate, timed, worst
from pyro_swag import AutoSWAG, baselines


class Trial(NamedTuple):
    """One seed's fit and correction."""

    errors: tuple
    is_flagged: bool
    elbo: float
    fit_seconds: float
    corrected_errors: tuple
    converged: bool
    seconds: float

    @property
    def is_missed(self):
        shift, low, high = self.errors
        return (shift > 0.35 or low < 0.75 or high > 1.33) and not self.is_flagged


class Peers(NamedTuple):
    normal_elbo: float
    nuts_errors: tuple
    nuts_seconds: float


def run_trial(case, seed):
    fit = timed(seed, AutoSWAG(case.model(), progress=False).fit)
    exact, report = timed(seed, fit.guide.correct), fit.guide.report
    return Trial(
        case.guide_errors(fit.guide),
        bool(report.suspect_sites),
        report.elbo,
        fit.seconds,
        worst(case.errors(case.quantities(exact.guide.get_samples())).values()),
        exact.guide.report.converged,
        fit.seconds + exact.seconds,
    )


def run_peers(case):
    normal = timed(0, baselines.fit_normal, case.model(), progress=False).guide
    draws, seconds = numpyro_nuts.run(case.numpyro_model())
    return Peers(normal.elbo, worst(case.errors(case.quantities(draws)).values()), seconds)


def fit_row(name, trials, peers):
    row = {
        "Case": name,
        "Gaussian": error_cell(trial.errors for trial in trials),
        "Check warned": f"{sum(trial.is_flagged for trial in trials)} of {len(trials)}",
    }
    if peers:
        gap = min(trial.elbo for trial in trials) - peers.normal_elbo
        row["Lowest ELBO − `AutoNormal`'s"] = f"{gap:+.1f}"
    return {**row, "Seconds": f"{statistics.median(trial.fit_seconds for trial in trials):.1f}"}


def correction_row(name, trials, peers):
    row = {
        "Case": name,
        "Corrected": error_cell(trial.corrected_errors for trial in trials),
        "Converged": f"{sum(trial.converged for trial in trials)} of {len(trials)}",
        "Seconds, with the fit": f"{statistics.median(trial.seconds for trial in trials):.1f}",
    }
    if peers:
        row["NumPyro"] = error_cell([peers.nuts_errors])
        row["Its seconds"] = f"{peers.nuts_seconds:.1f}"
        row["Ratio"] = f"{time_ratio(trials, peers):.2f}"
    return row


def time_ratio(trials, peers):
    return statistics.median(trial.seconds for trial in trials) / peers.nuts_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds hard/NAME.json")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="cases whose name contains this")
    parser.add_argument("--swag-only", action="store_true", help="skip AutoNormal and NumPyro")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not options.swag_only:
        numpyro_nuts.start()
    cases = [load(options.data, name) for name in CASES if options.only in name]
    trials, peers = {case.name: [] for case in cases}, {}
    for seed in range(options.seeds):
        for case in cases:
            trials[case.name].append(run_trial(case, seed))
            print(f"{case.name}, seed {seed}: {trials[case.name][-1]}", flush=True)
            if not (seed or options.swag_only):
                peers[case.name] = run_peers(case)
                print(f"{case.name}: {peers[case.name]}", flush=True)
    for row in (fit_row, correction_row):
        print("\n" + markdown(row(name, each, peers.get(name)) for name, each in trials.items()))
    missed = sum(trial.is_missed for each in trials.values() for trial in each)
    right = sum(all(is_accurate(*t.corrected_errors) for t in each) for each in trials.values())
    print(f"\nWrong fits that the check missed: {missed}")
    print(f"Cases that are accurate after correction, at every seed: {right} of {len(cases)}")
    if peers:
        ratio = statistics.median(time_ratio(trials[name], peers[name]) for name in peers)
        print(f"Median time of fit and correct, over NumPyro's: {ratio:.2f}")


if __name__ == "__main__":
    main()

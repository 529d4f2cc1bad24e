"""Accuracy, NLL and ECE of every method; reliability diagrams; the number of draws."""

import matplotlib.pyplot as plt
import pandas as pd

from pyro_swag import metrics
from pyro_swag.analysis.network_scores import score_prediction
from pyro_swag.networks.prediction import Prediction
from pyro_swag.plots import plot_reliability

from ..markdown import markdown
from .experiment import Experiment, Seeds
from .figures import COLOURS, save
from .methods import compared_methods
from .tables import summary

_BY_DRAWS = ("SWAG-Diagonal", "SWAG", "SWAG, tuned")
_RATE_JUDGES = ("SWA + temperature", "SWAG, tuned")
_IN_DIAGRAM = ("SGD", "SWA", "SWAG", "SWAG, tuned")


def report(experiment: Experiment) -> str:
    methods = compared_methods(experiment.recipe.architecture, experiment.data.classes)
    results = pd.DataFrame(
        {"test": test, "method": method, "seeds": seeds}
        | score_prediction(_prediction(experiment, method, seeds, test))
        for test in experiment.data.tests
        for method, seeds in experiment.cases(methods)
    )
    results.to_csv(experiment.output / f"{experiment.name}-calibration.csv", index=False)
    _plot(experiment)
    return "\n\n".join(
        f"{test}\n\n{summary(group, 'method', ['accuracy', 'nll', 'ece', 'brier'])}"
        for test, group in results.groupby("test", sort=False)
    )


def report_rates(experiment: Experiment) -> str:
    """The validation NLL that chooses the collection rate. No test row is read."""
    return markdown(
        {"Collection rate": f"{rate:g}"}
        | {method: f"{experiment.validation_nll(method, rate):.4f}" for method in _RATE_JUDGES}
        for rate in experiment.recipe.swa_lrs
    )


def scores_by_draws(prediction: Prediction, count: int) -> dict[str, float]:
    """Accuracy and NLL of `count` draws, averaged over disjoint groups of the kept draws."""
    groups = [group.mean(0) for group in prediction.draws.split(count) if len(group) == count]
    return {
        name: sum(score(group, prediction.targets) for group in groups) / len(groups)
        for name, score in (("accuracy", metrics.accuracy), ("nll", metrics.nll))
    }


def _prediction(
    experiment: Experiment, method: str, seeds: Seeds, test: str | None = None
) -> Prediction:
    test = test or experiment.recipe.dataset
    images = experiment.data.tests[test]
    return experiment.prediction(method, seeds, test, images, keep_draws=method in _BY_DRAWS)


def _plot(experiment: Experiment) -> None:
    figure, (diagram, *panels) = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    first = (experiment.seeds[0],)
    plot_reliability({m: _prediction(experiment, m, first) for m in _IN_DIAGRAM}, ax=diagram)
    diagram.set_title(f"Reliability, seed {first[0]}")

    most = experiment.budget.draws
    counts = [count for count in (1, 2, 4, 6, 10) if count < most] + [most]
    curves = []
    for method, seeds in experiment.cases(_BY_DRAWS):
        prediction = _prediction(experiment, method, seeds)
        curves += [{"method": method, "draws": n, **scores_by_draws(prediction, n)} for n in counts]
    means = pd.DataFrame(curves).groupby(["method", "draws"]).mean()
    reference = "SWA + temperature"
    level = pd.DataFrame(
        score_prediction(_prediction(experiment, *case)) for case in experiment.cases([reference])
    ).mean()
    for axes, score, label in zip(panels, ("accuracy", "nll"), ("Accuracy", "NLL"), strict=True):
        for method in _BY_DRAWS:
            axes.plot(means.loc[method, score], "o-", ms=4, color=COLOURS[method], label=method)
        axes.axhline(level[score], linestyle="--", color=COLOURS[reference], label=reference)
        axes.set(xscale="log", xlabel="Draws", ylabel=f"Test {label}", title=f"{label} by draws")
        axes.set_xticks(counts, map(str, counts))
        axes.minorticks_off()
    panels[-1].legend()
    save(figure, experiment, "calibration")

"""Training on some classes and testing on all: is entropy higher on the unseen ones?"""

import math

import matplotlib.pyplot as plt
import pandas as pd
import torch

from pyro_swag import metrics
from pyro_swag.networks.prediction import Prediction
from pyro_swag.plots import plot_entropy

from .datasets import Images
from .experiment import Experiment
from .figures import COLOURS, save
from .tables import summary

_IN_HISTOGRAMS = ("SGD", "SWAG + temperature", "MultiSWAG + temperature")
_IN_CURVES = ("SWA + temperature", "Deep ensemble + temperature", *_IN_HISTOGRAMS)
_METHODS = (
    "SGD",
    "SWA + temperature",
    "SWAG + temperature",
    "Deep ensemble + temperature",
    "MultiSWAG + temperature",
)


def report(experiment: Experiment) -> str:
    test, classes = experiment.data.test, experiment.data.classes
    if test.labels.max() < classes:
        raise SystemExit(f"'{experiment.name}' trains on every class. Use a setting like cifar5.")
    predictions = {
        case: experiment.prediction(*case, "all classes", test)
        for case in experiment.cases(_METHODS)
    }
    results = pd.DataFrame(
        {"method": method, "seeds": seeds, **detection_scores(prediction, test, classes)}
        for (method, seeds), prediction in predictions.items()
    )
    results.to_csv(experiment.output / f"{experiment.name}-unseen.csv", index=False)
    first = experiment.seeds[0]
    _plot(
        experiment, {method: p for (method, seeds), p in predictions.items() if seeds[0] == first}
    )
    return summary(results, "method", ["accuracy", "nll", "auroc", "auroc_information"])


def detection_scores(prediction: Prediction, test: Images, classes: int) -> dict[str, float]:
    """Accuracy and NLL on the seen classes, and how well uncertainty tells the unseen apart."""
    seen = test.labels < classes
    entropy, information = prediction.entropy, prediction.mutual_information
    has_draws = bool(prediction.epistemic.any())
    return {
        "accuracy": metrics.accuracy(prediction.mean[seen], test.labels[seen]),
        "nll": metrics.nll(prediction.mean[seen], test.labels[seen]),
        "auroc": metrics.auroc(entropy[seen], entropy[~seen]),
        "auroc_information": (
            metrics.auroc(information[seen], information[~seen]) if has_draws else math.nan
        ),
    }


def _plot(experiment: Experiment, predictions: dict[str, Prediction]) -> None:
    labels, classes = experiment.data.test.labels, experiment.data.classes
    shown = [method for method in _IN_HISTOGRAMS if method in predictions]
    figure, grid = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
    for axes, method in zip(grid.flat, shown, strict=False):
        entropy = predictions[method].entropy
        groups = {"Seen classes": entropy[labels < classes], "Unseen": entropy[labels >= classes]}
        plot_entropy(groups, ax=axes)
        axes.set_title(method)
    thresholds = torch.linspace(0.05, math.log(classes), 40)
    axes = grid[1, 1]
    for method in filter(predictions.__contains__, _IN_CURVES):
        accuracy, _ = metrics.accuracy_by_entropy(predictions[method].mean, labels, thresholds)
        axes.plot(thresholds, accuracy, color=COLOURS[method], label=method)
    axes.set(xlabel="Entropy threshold (nats)", ylabel="Accuracy on the images kept")
    axes.set_title("Rejecting uncertain images")
    axes.legend()
    save(figure, experiment, "unseen")

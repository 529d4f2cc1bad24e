"""What the classification examples do once they have a collector: tune, score and plot."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

from pyro_swag import metrics, predict
from pyro_swag.plots import plot_reliability


def tuned_estimators(swag, validation, draws, bn_data=None):
    """Three readings of one run, as (posterior, draws), each with its own tuned temperature."""
    estimators = {
        "Last iterate": (swag.variant("empirical"), 1),  # Snapshots come newest first.
        "SWA": (swag.variant("swa"), 1),
        "SWAG": (swag, draws),
    }
    for posterior, count in estimators.values():
        posterior.tune(validation, "categorical", count, bn_data)
    return estimators


def evaluate(swag, validation, test, draws, bn_data=None):
    """Print the test scores of the plain network and of each tuned estimator."""
    plain = predict(swag.variant("empirical"), test, "categorical", 1, bn_data)
    predictions = {"Last iterate, untuned": plain}
    estimators = tuned_estimators(swag, validation, draws, bn_data)
    for name, (posterior, count) in estimators.items():
        predictions[name] = predict(posterior, test, num_samples=count, bn_data=bn_data)
    print(f"{'':22} {'accuracy':>8} {'NLL':>7} {'ECE':>7}")
    for name, prediction in predictions.items():
        table = scored_rows(prediction)
        accuracy, ece = metrics.accuracy(*table), metrics.ece(*table)
        print(f"{name:22} {accuracy:8.3f} {prediction.nll:7.3f} {ece:7.3f}")
    return predictions


def scored_rows(prediction):
    return prediction.probabilities[prediction.scored], prediction.targets[prediction.scored]


def plot_calibration(predictions):
    """Reliability, and the accuracy that abstaining on uncertain inputs buys."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(8.6, 3.8), layout="constrained")
    plot_reliability(predictions, bins=6, ax=left)  # Few bins, since the test sets are small.
    left.get_legend().remove()
    for name, prediction in predictions.items():
        thresholds = prediction.entropy.quantile(torch.linspace(0.1, 1, 19))
        accuracy, kept = metrics.accuracy_by_entropy(*scored_rows(prediction), thresholds)
        right.plot(kept, accuracy, label=name)
    right.set(xlabel="Share of inputs kept, lowest entropy first", ylabel="Accuracy on those kept")
    right.legend(fontsize="small", frameon=False)
    return figure


def save_figure(figure, path: Path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    plt.close(figure)
    print(f"Wrote {path}")

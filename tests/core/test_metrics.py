import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics as reference

from pyro_swag import metrics
from pyro_swag.core.errors import SWAGError
from tests.core.scenarios import rng

PROBABILITIES = (2 * torch.randn(60, 4, generator=rng(), dtype=torch.float64)).softmax(-1)
LABELS = torch.randint(4, (60,), generator=rng())


@pytest.mark.parametrize(
    "labels", [LABELS, LABELS.int(), LABELS[:, None], LABELS.numpy(), pd.Series(LABELS.numpy())]
)
def test_scores_agree_with_scikit_learn(labels):
    table = PROBABILITIES.numpy()
    assert metrics.accuracy(table, labels) == reference.accuracy_score(LABELS, table.argmax(1))
    assert metrics.nll(table, labels) == pytest.approx(reference.log_loss(LABELS, table))
    # Old versions score one class against the rest, and the classes' scores add up.
    parts = [reference.brier_score_loss(np.asarray(LABELS) == k, p) for k, p in enumerate(table.T)]
    assert metrics.brier(table, labels) == pytest.approx(sum(parts))


@pytest.mark.parametrize("rows", [1, 7, 1000])
def test_uniform_predictions(rows):
    nll = metrics.nll(torch.full((rows, 10), 0.1), torch.arange(rows) % 10)
    assert nll == pytest.approx(math.log(10))


def test_entropy_agrees_with_scipy_and_takes_zeros():
    assert metrics.entropy(PROBABILITIES).numpy() == pytest.approx(stats.entropy(PROBABILITIES.T))
    assert metrics.entropy(np.array([1.0, 0.0])) == 0


def test_ece_weights_bins_by_their_counts():
    probabilities = [[0.9, 0.1]] * 3 + [[0.45, 0.55], [1.0, 0.0]]
    gaps = 3 * (0.9 - 2 / 3) + (1 - 0.55) + 1.0
    assert metrics.ece(probabilities, [0, 0, 1, 1, 1]) == pytest.approx(gaps / 5)
    assert metrics.reliability(probabilities, [0, 0, 1, 1, 1])[2].tolist() == [1, 3, 1]


def test_accuracy_by_entropy_counts_unseen_classes_as_errors():
    probabilities = [[0.99, 0.01], [0.2, 0.8], [0.5, 0.5]]
    accuracy, kept = metrics.accuracy_by_entropy(probabilities, [0, 1, 7], [0.0, 0.6, 0.7])
    assert accuracy.tolist() == pytest.approx([math.nan, 1, 2 / 3], nan_ok=True)
    assert kept.tolist() == pytest.approx([0, 2 / 3, 1])


def test_auroc_counts_pairs_and_halves_ties():
    assert metrics.auroc(torch.tensor([0.0, 1.0], requires_grad=True), [1.0, 2.0]) == 3.5 / 4
    scores, is_unseen = PROBABILITIES[:, 0].round(decimals=1), LABELS > 0
    expected = reference.roc_auc_score(is_unseen, scores)
    assert metrics.auroc(scores[~is_unseen], scores[is_unseen]) == pytest.approx(expected)
    for unseen in ([], [math.nan]):
        with pytest.raises(SWAGError, match="unseen score, and no NaN"):
            metrics.auroc([0.0], unseen)


def test_regression_scores_never_broadcast():
    mean, targets = torch.tensor([[0.0], [1.0], [2.0]]), np.array([5.0, 1.0, 0.0])[::-1]
    assert metrics.rmse(mean, targets) == pytest.approx(3**0.5)
    assert metrics.coverage(mean - 1, mean + 1, targets) == pytest.approx(2 / 3)
    with pytest.raises(SWAGError, match="do not match"):
        metrics.rmse(mean.expand(3, 3), targets)


@pytest.mark.parametrize(
    ("probabilities", "labels", "message"),
    [
        ([[0.5, 0.5]], [2], "Label 2 is out of range"),
        ([[0.5, 0.5]], [-1], "Label -1"),
        ([[0.5, 0.5]], [0.5], "whole numbers"),
        ([[0.5, 0.5]], np.array(["cat"]), "Expected numbers"),
        ([[2.0, -1.0]], [0], "softmax"),
        (torch.zeros(0, 2), [], "no predictions"),
    ],
)
def test_bad_input(probabilities, labels, message):
    with pytest.raises(SWAGError, match=message):
        metrics.nll(probabilities, labels)

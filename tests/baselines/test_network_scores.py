import math

import pytest
import torch
from torch import nn

from pyro_swag import SWAGError, predict
from pyro_swag.analysis.network_scores import score_prediction
from pyro_swag.baselines.network_point import PointEstimate
from pyro_swag.networks.likelihoods import Gaussian


def scores(outputs, targets, likelihood):
    identity = PointEstimate(nn.PReLU(init=1.0))
    return score_prediction(predict(identity, outputs, likelihood, targets=targets))


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_label_scores_by_hand(likelihood):
    logits, labels = torch.tensor([[0.1, 0.9], [0.7, 0.3], [0.5, 0.5]]).log(), [1, 1, -100]
    if likelihood == "bernoulli":
        logits, labels = logits[:2].diff(), labels[:2]
    nll = -math.log(0.9 * 0.3) / 2
    expected = {"log_density": -nll, "nll": nll, "accuracy": 0.5, "brier": 0.5, "ece": 0.4}
    assert scores(logits, labels, likelihood) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("noise", [1.0, 0.5])
def test_regression_coverage_is_that_of_a_normal(noise):
    targets = torch.special.ndtri((torch.arange(4000) + 0.5) / 4000)
    levels = torch.arange(1, 20) / 20
    covered = 2 * torch.special.ndtr(noise * torch.special.ndtri((1 + levels) / 2)) - 1
    found = scores(torch.zeros(4000, 1), targets, Gaussian(noise))
    assert found["rmse"] == pytest.approx(1, abs=1e-3)
    assert found["coverage"] == pytest.approx(covered[-1].item(), abs=1e-3)
    assert found["calibration_error"] == pytest.approx(
        (covered - levels).abs().mean().item(), abs=1e-3
    )


def test_nothing_to_score_is_an_error():
    with pytest.raises(SWAGError, match="ignore index"):
        scores(torch.zeros(1, 2), [-100], "categorical")

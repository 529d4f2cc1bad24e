"""Files that release 0.2.0 saved open whole, and give the answers that they gave then."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from pyro.infer import Predictive
from safetensors.torch import load_file

from pyro_swag import (
    SWAG,
    AutoMultiSWAG,
    AutoSWAG,
    CorrectedGuide,
    Predictor,
    SWAGWarning,
    predict,
)
from tests.fixtures.subjects import BayesianNetwork, X, Y, plain_network, regression

FIXTURES = Path(__file__).parent / "fixtures"
ANSWERS = json.loads((FIXTURES / "answers-v2.json").read_text())


@pytest.fixture(params=["as released", "saved again"])
def opened(request, tmp_path):
    def open_with(load, name):
        loaded = load(FIXTURES / f"{name}-v2.safetensors")
        if request.param == "saved again":
            loaded.save(tmp_path / name)
            loaded = load(tmp_path / name)
        return loaded, ANSWERS[name]

    return open_with


def assert_near(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual, torch.tensor(expected), rtol=0, atol=atol)


def assert_is_the_regressions_posterior(guide):
    covariance = torch.linalg.inv(X.T @ X / 0.3**2 + torch.eye(3) / 2.0**2)
    sd, posterior = covariance.diag().sqrt(), guide.get_posterior()
    assert ((posterior.mean - covariance @ X.T @ Y / 0.3**2) / sd).abs().max() < 0.1
    assert (posterior.stddev / sd - 1).abs().max() < 0.1


def test_a_corrected_guide_has_its_draws_and_statistics(opened):
    guide, then = opened(lambda path: CorrectedGuide(regression).load(path), "corrected")
    draws = guide.get_samples(group_by_chain=True)["w"]
    assert list(draws.shape) == then["shape"]
    assert_near(draws.mean(1), then["chain_means"])
    assert_near(draws[:, -1], then["last"])
    assert sorted(guide.sample_stats) == then["stats"]
    assert guide.report.converged and guide.fit_seconds == pytest.approx(then["fit_seconds"])
    predicted = Predictive(regression, guide=guide, num_samples=200)(X)["y"].mean(0)
    assert_near(predicted, (X @ draws.mean((0, 1))).tolist(), atol=0.12)


def test_a_tuned_collector_has_its_width_and_temperature(opened):
    swag, then = opened(lambda path: SWAG(plain_network()).load(path), "collector")
    assert swag.num_snapshots == then["num_snapshots"]
    assert swag.tuning.temperature == pytest.approx(then["temperature"])
    assert_near(swag.posterior().mean, then["mean"])
    assert_near(swag.posterior().stddev, then["sd"])
    prediction = predict(swag, X[:6], bn_data=X, num_samples=300)
    assert_near(prediction.mean, then["probabilities"], atol=0.03)


def test_a_predictor_gives_the_same_answers(opened):
    predictor, then = opened(lambda path: Predictor.load(path, plain_network()), "predictor")
    prediction = predictor(X[:6])
    assert_near(prediction.mean, then["mean"])
    assert_near(prediction.mutual_information, then["mutual_information"])


@pytest.mark.filterwarnings("ignore:This guide is from version 0.2")
def test_a_batchnorm_guide_predicts_as_it_did(opened, request):
    guide, then = opened(lambda path: AutoSWAG(BayesianNetwork()).load(path), "guide-batchnorm")
    assert_near(guide.get_posterior().mean, then["mean"])
    assert_near(guide.get_posterior().stddev, then["sd"])
    predictive = Predictive(guide.model, guide=guide, num_samples=300, return_sites=["_RETURN"])
    outputs, sd = predictive(X[:6])["_RETURN"], torch.tensor(then["output_sd"])
    assert ((outputs.mean(0) - torch.tensor(then["output_mean"])) / sd).abs().max() < 0.5
    # Without its rows, the guide has the mean weights' statistics for every draw, and is wider.
    widest = 0.3 if request.node.callspec.params["opened"] == "as released" else 0.8
    log_ratio = (outputs.std(0) / sd).log()
    assert log_ratio.min() > -0.3 and log_ratio.max() < widest


def test_saving_a_batchnorm_guide_again_drops_its_training_rows(tmp_path):
    def holds_a_row(path):
        return any(torch.isin(X[1:], t.float()).all(1).any() for t in load_file(path).values())

    released = FIXTURES / "guide-batchnorm-v2.safetensors"
    with pytest.warns(SWAGWarning, match="can be wider"):
        AutoSWAG(BayesianNetwork()).load(released).save(tmp_path / "again")
    assert holds_a_row(released) and not holds_a_row(tmp_path / "again")


def test_a_mixture_keeps_its_members_at_equal_weights(opened):
    guide, then = opened(lambda path: AutoMultiSWAG(regression).load(path), "guide-mixture")
    assert_near(torch.stack([m.get_posterior().mean for m in guide.members]), then["means"])
    assert guide.distribution().weights == [0.5, 0.5]


def test_an_unfinished_fit_has_its_snapshots_and_can_be_finished(opened):
    with pytest.warns(SWAGWarning, match="unfinished"):
        guide, then = opened(
            lambda path: AutoSWAG(regression, progress=False).load(path), "guide-unfinished"
        )
    assert guide.report.interrupted and guide.report.steps == then["steps"]
    assert guide.num_snapshots == then["num_snapshots"]
    assert_near(guide.moments.mean, then["mean"])
    assert_is_the_regressions_posterior(guide.fit(X, Y))
    assert not guide.report.interrupted


@pytest.mark.filterwarnings("ignore:This guide is from version 0.2")
def test_an_unfinished_network_can_be_finished(opened):
    def load(path):
        return AutoSWAG(BayesianNetwork(), epochs=60, progress=False).load(path)

    with pytest.warns(SWAGWarning, match="unfinished"):
        guide, then = opened(load, "guide-unfinished-network")
    assert guide.report.interrupted and guide.report.steps == then["steps"]
    with warnings.catch_warnings(action="ignore", category=SWAGWarning):
        guide.fit(X, Y)
    predicted = Predictive(guide.model, guide=guide, num_samples=50)(X)["y"].mean(0)
    assert not guide.report.interrupted and (predicted - Y).std() < 0.4 * Y.std()

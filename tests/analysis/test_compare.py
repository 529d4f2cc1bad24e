import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS

from pyro_swag import SWAG, SWAGError, compare, metrics, predict, to_arviz
from tests.guides.test_lift import collected
from tests.scenarios import conjugate, fitted, regression


def test_scores_match_the_exact_predictive():
    train, test = conjugate(), conjugate(500, seed=1)
    exact = train.predictive(test.x)
    guides = {"calibrated": fitted(), "point": fitted().variant("swa")}
    table = compare(guides, test.x, test.y, train=(train.x, train.y))
    row, quantiles = table.loc["calibrated"], exact.cdf(test.y.double())
    assert row["log_density"] == pytest.approx(exact.log_prob(test.y).mean().item(), abs=0.003)
    assert row["rmse"] == pytest.approx(
        (exact.mean - test.y).square().mean().sqrt().item(), abs=0.002
    )
    assert row["coverage"] == pytest.approx(
        ((quantiles - 0.5).abs() < 0.475).double().mean().item(), abs=0.015
    )
    assert row["fit_seconds"] == fitted().report.seconds and row["loo_max_k"] < 0.7
    assert table["estimator"].tolist() == ["SWAG (calibrated)", "SWA (uncalibrated)"]
    assert table["elpd_loo"].isna().tolist() == [False, True]


def test_labels_average_probabilities_and_honour_masks():
    def model(y, mask):
        logit = pyro.sample("logit", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 5), pyro.poutine.mask(mask=mask):
            pyro.sample("y", dist.Bernoulli(logits=logit), obs=y)

    samples = {"logit": torch.tensor([0.5, 0.9]).logit()}
    y, mask = torch.tensor([1.0, 1, 1, 0, 0]), torch.arange(5) < 4
    row = compare({"two draws": samples}, y, mask, model=model).iloc[0]
    assert row["nll"] == pytest.approx(-torch.tensor([0.7, 0.7, 0.7, 0.3]).log().mean().item())
    assert (row["accuracy"], row["ece"]) == pytest.approx((0.75, 0.05), abs=1e-6)


def test_an_mcmc_run_is_a_row_and_the_reference():
    data = conjugate()
    exact = {"w": dist.MultivariateNormal(data.mean, data.covariance).sample([4000]).float()}
    table = compare([fitted(), fitted().variant("swag", 0.01)], data.x, data.y, reference=exact)
    assert table["mean_error"].iloc[0] < 0.1 and table["sd_ratio_min"].iloc[0] > 0.9
    assert table["sd_ratio_max"].iloc[1] < 0.2
    mcmc = MCMC(
        NUTS(regression, max_tree_depth=3), 10, 10, fitted().initial_params(), disable_progbar=True
    )
    mcmc.run(data.x, data.y)
    table = compare({"SWAG": fitted()}, data.x, data.y, reference=mcmc)
    assert table.loc["reference", ["mean_error", "sd_ratio_min"]].tolist() == [0, 1]
    assert table.loc["reference", "rmse"] == pytest.approx(table.loc["SWAG", "rmse"], abs=0.02)


def test_network_posteriors():
    swag, x, y = collected(torch.nn.Linear(3, 4)), torch.randn(30, 3), torch.randint(4, (30,))
    table = compare({"SWAG": swag, "SWA": swag.variant("swa")}, x, y, fit_seconds={"SWAG": 2.0})
    assert table.loc["SWA", "nll"] == pytest.approx(
        metrics.nll(predict(swag.variant("swa"), x).mean, y)
    )
    assert table.loc["SWAG", "fit_seconds"] == 2 and "rmse" not in table


def test_missing_targets_are_refused():
    with pytest.raises(SWAGError, match="held-out y"):
        compare({"SWAG": fitted()}, conjugate().x)


def test_networks_in_a_guides_place_are_told_what_to_do():
    x, y = torch.zeros(4, 2), torch.zeros(4).long()
    with pytest.raises(SWAGError, match="PointEstimate"):
        compare({"net": torch.nn.Linear(2, 2)}, x, y)
    with pytest.raises(SWAGError, match=r"lift\(swag"):
        to_arviz(SWAG(torch.nn.Linear(2, 2)), x, y)

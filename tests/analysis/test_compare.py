import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoDelta

from pyro_swag import (
    SWAG,
    AutoSWAG,
    SWAGError,
    baselines,
    compare,
    lift,
    metrics,
    predict,
    to_arviz,
)
from tests.guides.test_lift import collected
from tests.scenarios import NOISE, QUICK, conjugate, fitted, regression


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


def test_standard_errors_are_those_of_the_exact_predictive():
    train, test = conjugate(), conjugate(500, seed=1)
    exact, wrong = train.predictive(test.x), {"w": train.mean.float()[None] + 0.1}
    table = compare({"right": fitted(), "wrong": wrong}, test.x, test.y, model=regression)
    densities, squares = exact.log_prob(test.y), (exact.mean - test.y).square()
    gaps = densities - dist.Normal(test.x @ wrong["w"][0], NOISE).log_prob(test.y)
    resampled = squares[torch.randint(500, (4000, 500))].mean(1).sqrt().std()
    assert table.loc["right", ["log_density_se", "rmse_se"]].tolist() == pytest.approx(
        [densities.std().item() / 500**0.5, resampled.item()], rel=0.05
    )
    assert table["log_density_gap"].tolist() == pytest.approx([0, gaps.mean().item()], abs=0.005)
    assert table["log_density_gap_se"].tolist() == pytest.approx(
        [0, gaps.std().item() / 500**0.5], rel=0.05
    )


def test_train_alone_gives_the_elbo_of_any_guide_that_has_one():
    def model(y):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(rate.log(), 1.0), obs=y)

    def guide_with(sd):
        return lambda y: pyro.sample("rate", dist.LogNormal(y.sum() / 4, sd))

    y = torch.tensor([1.0, 2.0, 3.0])
    guides = {
        "exact": guide_with(0.5),
        "narrow": guide_with(0.1),
        "SWAG": AutoSWAG(model, **QUICK).fit(y),
        "point": AutoDelta(model),
    }
    table = compare(guides, train=(y,), model=model)
    evidence = dist.MultivariateNormal(torch.zeros(3), torch.eye(3) + 1).log_prob(y).item()
    divergence = math.log(5) + (1 / 25 - 1) / 2
    expected = [evidence, evidence - divergence, evidence]
    assert table["elbo"].tolist()[:3] == pytest.approx(expected, abs=0.06)
    assert table.loc["narrow", "elbo_se"] == pytest.approx(0.96 / 2000**0.5, rel=0.2)
    assert table.loc["exact", "pareto_k"] < 0.3 and table.loc["narrow", "pareto_k"] > 0.5
    assert table.loc["point", ["elbo", "pareto_k"]].isna().all() and "log_density" not in table
    assert table.loc["exact", "elpd_loo_se"] > 0


def test_a_collector_and_its_lifted_guide_share_a_table():
    swag, x, y = collected(torch.nn.Linear(3, 4)), torch.randn(30, 3), torch.randint(4, (30,))
    point = swag.variant("swa")
    methods = {"collector": point, "guide": lift(point, "categorical")[1]}
    table = compare(methods, x, y, likelihood="categorical", num_samples=2)
    assert table.loc["guide", "estimator"] == "SWA"
    scores = table[["nll", "log_density_se", "accuracy", "accuracy_se", "brier", "ece"]]
    assert scores.iloc[0].tolist() == pytest.approx(scores.iloc[1].tolist(), abs=1e-5)
    with pytest.raises(SWAGError, match="held-out data"):
        compare(methods, train=(x, y))


def test_a_large_pyro_network_gets_few_draws():
    net = torch.nn.Sequential(torch.nn.Linear(3, 200), torch.nn.Tanh(), torch.nn.Linear(200, 4))
    x, y = torch.randn(30, 3), torch.randint(4, (30,))
    table = compare([lift(collected(net), "categorical")[1]], x, y, train=(x, y))
    assert table["elbo"].notna().all() and "pareto_k" not in table and "elpd_loo" not in table


def test_a_guide_with_a_discrete_latent_is_scored_without_an_elbo():
    def model(y):
        coin = pyro.sample("coin", dist.Bernoulli(0.5))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(coin, 1.0), obs=y)

    def guide(y):
        pyro.sample("coin", dist.Bernoulli(1.0))

    y = torch.ones(3)
    table = compare([guide], y, train=(y,), model=model)
    assert table["nll"].item() == pytest.approx(math.log(2 * math.pi) / 2) and "elbo" not in table


def test_a_corrected_guide_is_a_row_and_the_reference():
    data = conjugate()
    exact = fitted().correct(data.x, data.y)
    mean_field = baselines.fit_normal(regression, data.x, data.y, progress=False)
    table = compare({"SVI": mean_field}, train=(data.x, data.y), reference=exact)
    narrowest = (data.covariance.inverse().diagonal().rsqrt() / data.sd).min().item()
    assert table["sd_ratio_min"].tolist() == pytest.approx([narrowest, 1], rel=0.15)
    assert table["elbo"].isna().tolist() == [False, True] and table["elpd_loo"].notna().all()

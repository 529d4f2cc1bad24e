import math
import warnings
from contextlib import suppress
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoDelta

from pyro_swag import (
    SWAG,
    AutoSWAG,
    NotFittedError,
    SWAGError,
    TooLargeError,
    baselines,
    compare,
    diagnose,
    fit_swag,
    lift,
    likelihoods,
    metrics,
    predict,
    to_arviz,
)
from tests.analysis.runs import jittered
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
    assert table["check"].tolist() == ["passed", "unchecked"] and row["source"] == "gaussian"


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
    swag, x, y = jittered(torch.nn.Linear(3, 4)), torch.randn(30, 3), torch.randint(4, (30,))
    methods = {"SWAG": swag, "SWA": swag.variant("swa")}
    table = compare(methods, x, y, fit_seconds={"SWAG": 2.0})
    assert table.loc["SWA", "nll"] == pytest.approx(
        metrics.nll(predict(swag.variant("swa"), x).mean, y)
    )
    assert table.loc["SWAG", "fit_seconds"] == 2 and "rmse" not in table


def test_a_collector_with_restarts_is_scored_as_the_mixture_that_it_serves():
    # Training says nothing of the second weight, so only the restarts disagree about it.
    x, net = torch.randn(64, 2) * torch.tensor([1.0, 0.0]), torch.nn.Linear(2, 1, bias=False)
    net.weight.data = torch.tensor([[1.0, 0.0]])
    batches = list(zip(x.split(16), (x[:, :1] + 0.1 * torch.randn(64, 1)).split(16), strict=True))
    swag = fit_swag(net, batches, torch.nn.functional.mse_loss, 30, 0.1, progress=False)
    reach = 4 / swag.distribution().stddev[1].item()
    far, y = torch.tensor([[0.0, reach]]).expand(9, 2), torch.linspace(-6, 6, 9)[:, None]
    noise = likelihoods.Gaussian(1.0)
    methods = {"collector": swag, "guide": lift(swag, noise)[1], "alone": swag.variant("swag")}
    table = compare(methods, far, y, likelihood=noise, num_samples=600)
    means = reach * swag.distribution().sample((600,))[:, 1]
    expected = dist.Normal(means, 1.0).log_prob(y).exp().mean(1).log().mean().item()
    assert table["log_density"].tolist()[:2] == pytest.approx([expected] * 2, abs=0.1)
    assert table.loc["alone", "log_density"] < expected - 1
    assert table["source"].tolist() == ["mixture", "mixture", "gaussian"]
    assert "restarts have" in diagnose(swag).finding and "explore" not in str(diagnose(swag))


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
    swag, x, y = jittered(torch.nn.Linear(3, 4)), torch.randn(30, 3), torch.randint(4, (30,))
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
    table = compare([lift(jittered(net), "categorical")[1]], x, y, train=(x, y))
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
    chains = fitted().correct(data.x, data.y)
    mean_field = baselines.fit_normal(regression, data.x, data.y, progress=False)
    table = compare({"SVI": mean_field}, train=(data.x, data.y), reference=chains)
    narrowest = (data.covariance.inverse().diagonal().rsqrt() / data.sd).min().item()
    assert table["sd_ratio_min"].tolist() == pytest.approx([narrowest, 1], rel=0.15)
    assert table.loc["reference", ["source", "check"]].tolist() == ["chains", "converged"]
    assert table.loc["reference", "fit_seconds"] > fitted().fit_seconds
    assert table["elbo"].isna().tolist() == [False, True] and table["elpd_loo"].notna().all()


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_a_networks_label_scores_by_hand(likelihood):
    logits, labels = torch.tensor([[0.1, 0.9], [0.7, 0.3], [0.5, 0.5]]).log(), [1, 1, -100]
    if likelihood == "bernoulli":
        logits, labels = logits[:2].diff(), [1.0, 1.0]
    identity = baselines.PointEstimate(torch.nn.PReLU(init=1.0))
    row = compare([identity], logits, torch.tensor(labels), likelihood=likelihood).iloc[0]
    expected = {"nll": -math.log(0.9 * 0.3) / 2, "accuracy": 0.5, "brier": 0.5, "ece": 0.4}
    assert row[list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)


def test_a_networks_coverage_is_that_of_a_normal():
    targets = torch.special.ndtri((torch.arange(4000) + 0.5) / 4000)
    levels = torch.arange(1, 20) / 20
    covered = 2 * torch.special.ndtr(0.5 * torch.special.ndtri((1 + levels) / 2)) - 1
    identity = baselines.PointEstimate(torch.nn.PReLU(init=1.0))
    table = compare([identity], torch.zeros(4000, 1), targets, likelihood=likelihoods.Gaussian(0.5))
    expected = [1, covered[-1].item(), (covered - levels).abs().mean().item()]
    found = table.iloc[0][["rmse", "coverage", "calibration_error"]].tolist()
    assert found == pytest.approx(expected, abs=1e-3)


def halves(component):
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), component)


@pytest.mark.parametrize(
    "likelihood, given",
    [
        (lambda at: dist.Poisson(at.exp()), {"rmse", "coverage"}),
        (lambda at: dist.Cauchy(at, 1.0), {"coverage"}),
        (lambda at: dist.FoldedDistribution(dist.Cauchy(at, 1.0)), {"coverage"}),
        (lambda at: dist.VonMises(at, 2.0), set()),
        (lambda at: halves(dist.VonMises(at + torch.arange(2.0), 2.0)), set()),
        (lambda at: dist.OneHotCategorical(logits=at * torch.arange(3.0)), {"accuracy"}),
        (
            lambda at: halves(dist.Categorical(logits=at * torch.eye(2, 3) + torch.arange(3))),
            {"accuracy"},
        ),
    ],
)
def test_scores_follow_the_likelihood(likelihood, given):
    def model(y):
        at = pyro.sample("at", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", likelihood(at), obs=y)

    truth = likelihood(torch.tensor(1.0))
    y = truth.sample([4000])
    row = compare([{"at": torch.ones(9)}], y, model=model).iloc[0]
    assert given == {"rmse", "coverage", "accuracy"} & set(row.index)
    assert row["log_density"] == pytest.approx(truth.log_prob(y).mean().item(), abs=1e-5)
    if "coverage" in given:  # Nine draws are enough, since ranks are spread over their gaps.
        assert row["coverage"] == pytest.approx(0.95, abs=0.015)
    if "accuracy" in given:
        is_last = y[:, 2] if y.dim() == 2 else y == 2
        assert row["accuracy"] == pytest.approx(is_last.double().mean().item())


def test_a_likelihood_that_cannot_be_sampled_has_only_its_densities(monkeypatch):
    def refuse(self, shape=(), draw=dist.Normal.rsample):
        if len(data.y) in self.batch_shape:
            raise NotImplementedError
        return draw(self, shape)

    data = conjugate()
    guide, exact = fitted(), data.predictive(data.x).log_prob(data.y).mean().item()
    monkeypatch.setattr(dist.Normal, "rsample", refuse)
    row = compare([guide], data.x, data.y).iloc[0]
    assert row["log_density"] == pytest.approx(exact, abs=0.005) and "rmse" not in row
    export = to_arviz(guide, data.x, data.y, num_samples=5)
    assert "log_likelihood" in export and "posterior_predictive" not in export


def test_an_unfitted_or_interrupted_guide_is_not_scored():
    def interrupt(step):
        if step == 5:
            raise KeyboardInterrupt
        return 1.0

    data, guide = conjugate(), AutoSWAG(regression, schedule=interrupt, progress=False)
    with pytest.raises(NotFittedError, match="'ours' is not a posterior"):
        compare({"ours": guide}, data.x, data.y)
    with warnings.catch_warnings(action="ignore"), suppress(KeyboardInterrupt):
        guide.fit(data.x, data.y)
    for use in (lambda *args: compare([guide], *args), partial(to_arviz, guide)):
        with pytest.raises(NotFittedError, match="interrupted"):
            use(data.x, data.y)


def test_absurd_numbers_of_draws_are_refused():
    data = conjugate()
    with pytest.raises(TooLargeError, match="num_samples"):
        compare([fitted()], data.x, data.y, num_samples=10**12)
    with pytest.raises(TooLargeError, match="num_samples"):
        to_arviz(fitted(), data.x, data.y, num_samples=10**12, max_bytes=10**20)

"""AutoSWAG.fit against exact posteriors."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import AutoSWAG, FastPredictive, ModelError, SWAGError, SWAGWarning, compare
from pyro_swag.fitting.chains import Budget
from tests.scenarios import NOISE, PRIOR, QUICK, Conjugate, conjugate, fitted, regression


def test_defaults_give_the_exact_conjugate_posterior_and_evidence(capsys):
    data = conjugate()
    guide = AutoSWAG(regression)
    assert guide.fit(data.x, data.y) is guide
    assert "calibrating" in capsys.readouterr().err
    assert isinstance(guide.get_posterior(), dist.LowRankMultivariateNormal)
    data.check(guide.get_posterior())
    marginal = PRIOR**2 * data.x.double() @ data.x.double().T + NOISE**2 * torch.eye(100)
    evidence = dist.MultivariateNormal(torch.zeros(100).double(), marginal).log_prob(data.y)
    report = guide.report
    assert report.elbo == pytest.approx(evidence.item(), abs=0.01)
    assert report.converged and report.reached_mode and report.calibration == "dense"
    assert report.pareto_k < 0.5 and "close to the posterior" in str(report)
    assert (report.source, report.verdict, report.chains) == ("gaussian", "passed", None)
    assert report.fallback is None
    assert not list(pyro.get_param_store().keys())


def test_the_progress_bar_can_be_silenced(capsys):
    data = conjugate()
    AutoSWAG(regression, **QUICK).fit(data.x, data.y)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 1e-4},
        {"lr": 0.3},
        {"optim": pyro.optim.SGD({"lr": 1e-5, "momentum": 0.9})},
        {"optim": lambda parameters: torch.optim.RMSprop(parameters), "schedule": lambda n: 0.1},
        {"precondition": False},
        {"find_mode": False, "warmup_steps": 0},
        {"sketch": True, "rank": 1},
    ],
)
def test_the_width_does_not_depend_on_the_optimiser(options):
    data = conjugate()
    data.check(AutoSWAG(regression, **{**QUICK, **options}).fit(data.x, data.y).get_posterior())


def test_the_published_width_does_depend_on_the_rate_and_never_collapses():
    data = conjugate()
    slow, fast = (
        AutoSWAG(regression, calibrate=False, lr=lr, **QUICK).fit(data.x, data.y)
        for lr in (1e-4, 1e-1)
    )
    assert (fast.get_posterior().stddev > 10 * slow.get_posterior().stddev).all()
    assert slow.label == "SWAG (uncalibrated)" and fitted().label == "SWAG (calibrated)"
    options = {"calibrate": False, "warmup_steps": 0, "num_snapshots": 600, "progress": False}
    automatic = AutoSWAG(regression, variant="diagonal", **options).fit(data.x, data.y)
    # At a whitened rate of 0.2, the stationary variance is the posterior's over 1 − 0.2 / 2.
    assert ((automatic.get_posterior().stddev / data.sd * 0.9**0.5 - 1).abs() < 0.11).all()


def test_published_variants_follow_the_dense_formulas():
    guide = fitted()
    iterates = guide.moments.trace.values().double()
    means = iterates.cumsum(0) / torch.arange(1, 41)[:, None]
    deviations = (iterates - means)[-20:]
    diagonal, low_rank = iterates.var(0, correction=0).diag(), deviations.T @ deviations / 19
    expected = {"swag": (diagonal + low_rank) / 2, "diagonal": diagonal, "low_rank": low_rank}
    for name, covariance in expected.items():
        posterior = guide.variant(name, scale=2.0).get_posterior()
        assert torch.allclose(posterior.covariance_matrix.double(), 2 * covariance, atol=1e-6)
    assert torch.allclose(guide.variant("swa")()["w"].double(), means[-1], atol=1e-6)
    draw = guide.variant("empirical")()["w"].double()
    assert (iterates[-20:] - draw).abs().amax(1).min() < 1e-5


@pytest.mark.parametrize("batch_size", [25, 30])
def test_a_subsampling_plate_is_calibrated_on_every_row_once(batch_size):
    data = conjugate()
    guide = AutoSWAG(regression, **QUICK).fit(data.x, data.y, batch_size=batch_size)
    data.check(guide.get_posterior())


def scaled_by_plate(x, y):
    w = pyro.sample("w", dist.Normal(torch.zeros(3), PRIOR).to_event(1))
    with pyro.plate("rows", 100, subsample_size=len(x)):
        pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


@pytest.mark.parametrize("model", [regression, scaled_by_plate])
def test_a_loader_gives_the_full_data_posterior_whether_or_not_the_model_scales(model):
    data = conjugate()
    loader = DataLoader(TensorDataset(data.x, data.y), batch_size=33, shuffle=True)
    data.check(AutoSWAG(model, **QUICK).fit(loader).get_posterior())


def test_a_list_of_dict_batches_is_a_loader():
    data = conjugate()
    batches = [{"x": x, "y": y} for x, y in zip(data.x.split(50), data.y.split(50), strict=True)]
    data.check(AutoSWAG(regression, **QUICK).fit(batches).get_posterior())


def test_scaling_the_whole_model_does_not_widen_the_posterior():
    data = conjugate()
    model = poutine.scale(regression, scale=1 / 100)
    data.check(AutoSWAG(model, **QUICK).fit(data.x, data.y).get_posterior())


def test_the_jacobian_moves_the_mode_of_gamma_3_from_2_to_3():
    def model():
        pyro.sample("rate", dist.Gamma(3.0, 1.0))

    with pytest.warns(SWAGWarning, match="probably left out"):
        guide = AutoSWAG(model, lr=1e-4, calibrate=False, **QUICK).fit()
    assert guide.median()["rate"].item() == pytest.approx(3, abs=0.02)


def test_unstandardised_float32_data():
    base = torch.randn(400, 1)
    x = torch.cat([torch.ones(400, 1), 1e4 + 1e2 * base, 1e-2 * torch.randn(400, 1)], dim=1)
    y = x @ torch.tensor([50.0, 1e-3, 1e5]) + torch.randn(400)

    def model(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(3), 1e6).to_event(1))
        sigma = pyro.sample("sigma", dist.HalfCauchy(10.0))
        pyro.sample("y", dist.Normal(x @ w, sigma).to_event(1), obs=y)

    guide = AutoSWAG(model, progress=False).fit(x, y)
    exact = torch.linalg.lstsq(x.double(), y.double()[:, None], driver="gels").solution[:, 0]
    covariance = (
        (x.double().T @ x.double()).inverse() * (y - x.double() @ exact).square().sum() / 395
    )
    sd, posterior = covariance.diagonal().sqrt(), guide.get_posterior()
    assert covariance[0, 1] / sd[0] / sd[1] < -0.9999
    assert guide.report.reached_mode
    assert ((posterior.mean[:3] - exact).abs() / sd).max() < 0.05
    assert (posterior.stddev[:3] / sd - 1).abs().max() < 0.03


def test_an_exponential_link_on_a_huge_predictor():
    x = 3e4 * torch.ones(200)
    y = dist.Poisson(5.0).sample([200])

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Poisson((slope * x).exp()).to_event(1), obs=y)

    posterior = AutoSWAG(model, **QUICK).fit().get_posterior()
    assert 3e4 * posterior.mean.item() == pytest.approx(y.mean().log().item(), abs=0.003)
    assert 3e4 * posterior.stddev.item() == pytest.approx(y.sum().rsqrt().item(), rel=0.02)


def test_a_kink_in_the_prior_does_not_stop_convergence():
    y = torch.linspace(-2, 2, 9)

    def lasso():
        with pyro.plate("effects", 9):
            pyro.sample("y", dist.Normal(pyro.sample("w", dist.Laplace(0.0, 0.7)), 1.0), obs=y)

    guide = AutoSWAG(lasso, progress=False).fit()
    grid = torch.linspace(-8, 8, 4001)[:, None]
    weights = (-grid.abs() / 0.7 - (grid - y) ** 2 / 2).softmax(0)
    mean = (weights * grid).sum(0)
    sd = (weights * (grid - mean) ** 2).sum(0).sqrt()
    assert guide.report.calibration_converged
    torch.testing.assert_close(guide.get_posterior().mean, mean, atol=0.05, rtol=0)
    torch.testing.assert_close(guide.get_posterior().stddev, sd, atol=0, rtol=0.1)


@pytest.mark.parametrize("family", [dist.Normal, dist.LogNormal])
def test_missing_observations_under_obs_mask_are_integrated_out(family):
    logs, seen = 2 + torch.randn(30), torch.arange(30) % 3 > 0

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1000.0))
        with pyro.plate("rows", 30):
            pyro.sample("y", family(mu, 1.0), obs=y, obs_mask=seen)

    guide = AutoSWAG(model, **QUICK).fit(logs if family is dist.Normal else logs.exp())
    posterior = guide.get_posterior()
    assert posterior.mean[0].item() == pytest.approx(logs[seen].mean().item(), abs=0.01)
    expected = torch.tensor([1 / 20, 1 + 1 / 20]).sqrt()  # Of mu, and of the first missing value.
    torch.testing.assert_close(posterior.stddev[:2], expected, rtol=0.01, atol=0)


def test_a_sequential_plate_is_traced():
    def coin(flips):
        bias = pyro.sample("bias", dist.Beta(10.0, 10.0))
        for i in pyro.plate("flips", len(flips)):
            pyro.sample(f"flip_{i}", dist.Bernoulli(bias), obs=flips[i])

    guide = AutoSWAG(coin, **QUICK).fit(torch.tensor([1.0, 1.0, 1.0, 0.0]))
    assert guide.report.fallback is None and guide.report.effective_share > 0.9
    expected = stats.beta(13, 11).ppf([0.025, 0.975])
    np.testing.assert_allclose(guide.quantiles([0.025, 0.975])["bias"], expected, atol=0.01)


def test_many_latents_are_calibrated_at_low_rank():
    groups, y = 300, 2 + torch.randn(300) + 0.5 * torch.randn(300)

    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
        with pyro.plate("groups", groups):
            pyro.sample("y", dist.Normal(mu + pyro.sample("z", dist.Normal(0.0, 1.0)), 0.5), obs=y)

    guide = AutoSWAG(model, rank=4, **QUICK).fit()
    design = torch.cat([torch.ones(groups, 1), torch.eye(groups)], dim=1).double()
    covariance = (
        4 * design.T @ design + torch.diag(torch.tensor([0.01] + [1.0] * groups))
    ).inverse()
    posterior, sd = guide.get_posterior(), covariance.diagonal().sqrt()
    assert guide.report.calibration == "subspace" and posterior.cov_factor.shape == (301, 4)
    assert ((posterior.mean - 4 * covariance @ design.T @ y.double()).abs() / sd).max() < 0.1
    # A diagonal alone would give mu less than half its width.
    assert (posterior.stddev / sd - 1).abs().max() < 0.2


def test_enumerated_latents_are_summed_out():
    y = torch.cat([torch.randn(60) * 0.5 - 2, torch.randn(40) * 0.5 + 2])

    def summed(y):
        shift = pyro.sample("shift", dist.LogNormal(0.0, 1.0))
        parts = dist.Normal(torch.stack([-shift, shift]), 0.5)
        with pyro.plate("rows", 100):
            pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts), obs=y)

    @config_enumerate
    def enumerated(y):
        shift = pyro.sample("shift", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", 100, subsample_size=60) as rows:
            side = pyro.sample("side", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(shift * (2 * side - 1), 0.5), obs=y[rows])

    expected = AutoSWAG(summed, **QUICK).fit(y).get_posterior()
    for model in (enumerated, poutine.block(enumerated, hide=["side"])):
        guide = AutoSWAG(model, **QUICK).fit(y)
        posterior = guide.get_posterior()
        assert guide.report.fallback is None
        assert abs(posterior.mean - expected.mean) < 0.05 * expected.stddev
        assert posterior.stddev.item() == pytest.approx(expected.stddev.item(), rel=0.02)


def test_model_parameters_maximise_the_marginal_likelihood():
    y = 2 * torch.randn(30)

    def model():
        tau = pyro.param("tau", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("groups", 30):
            pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(0.0, tau)), 1.0), obs=y)

    AutoSWAG(model, **QUICK).fit()
    assert pyro.param("tau").item() == pytest.approx(math.sqrt(y.square().mean() - 1), rel=0.03)


@pytest.mark.parametrize(
    "convert", [np.asarray, lambda t: np.asarray(t, float), torch.Tensor.double]
)
def test_numpy_and_float64_data(convert):
    data = conjugate()
    guide = AutoSWAG(regression, **QUICK).fit(convert(data.x), convert(data.y))
    data.check(guide.get_posterior())
    assert guide.loc.dtype == (torch.float64 if convert is torch.Tensor.double else torch.float32)


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_model_that_converts_its_own_arrays_gets_arrays(in_batches):
    def model(x, y):
        regression(torch.from_numpy(x), torch.from_numpy(y))

    def batched(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(3), PRIOR).to_event(1))
        with pyro.plate("rows", 100, subsample=torch.from_numpy(y)):
            pyro.sample("y", dist.Normal(torch.from_numpy(x) @ w, NOISE), obs=torch.from_numpy(y))

    data = conjugate()
    x, y = data.x.numpy(), data.y.numpy()
    loader = [(x[:50], y[:50]), (x[50:], y[50:])]
    guide = AutoSWAG(batched if in_batches else model, **QUICK)
    data.check((guide.fit(loader) if in_batches else guide.fit(x, y)).get_posterior())
    means = FastPredictive(model, guide=guide, num_samples=500)(x, y)["mean"]
    assert (means.mean(0) - data.predictive(data.x).mean).abs().max() < 0.05


def test_a_first_call_without_y_does_not_make_y_a_latent():
    data, guide = conjugate(), AutoSWAG(regression, **QUICK)
    with pytest.warns(SWAGWarning, match=r"guide\.fit"), torch.no_grad():
        assert set(guide(data.x)) == {"w", "y"}
    data.check(guide.fit(data.x, data.y).get_posterior())


def test_a_second_fit_forgets_the_first():
    first, second = conjugate(), conjugate(seed=1)
    guide = AutoSWAG(regression, **QUICK).fit(first.x, first.y).fit(second.x, -second.y)
    Conjugate.of(second.x, -second.y).check(guide.get_posterior())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_fit_stays_on_the_gpu():
    data = conjugate()
    guide = AutoSWAG(regression, **QUICK).fit(data.x.cuda(), data.y.cuda())
    assert guide()["w"].is_cuda
    data.check(guide.get_posterior().to(data.x))


@pytest.mark.parametrize("seed", range(3))
def test_calibration_settles_between_a_flat_side_and_a_steep_wall(seed):
    """Separable data: the likelihood is flat for large slopes, and falls steeply below zero."""
    x = torch.linspace(-2, 2, 14)

    def log_joint(slope):
        return torch.nn.functional.logsigmoid(slope[..., None] * x.abs()).sum(-1) - slope**2 / 200

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Bernoulli(logits=slope * x).to_event(1), obs=(x > 0).float())

    noise = dist.Normal(0.0, 1.0).icdf(torch.linspace(0.0005, 0.9995, 1000))
    grid = torch.cartesian_prod(torch.linspace(8, 14, 31), torch.linspace(2, 6, 21))
    elbos = log_joint(grid[:, :1] + grid[:, 1:] * noise).mean(1) + grid[:, 1].log()
    mean, sd = grid[elbos.argmax()].tolist()
    pyro.set_rng_seed(seed)
    guide = AutoSWAG(model, check=False, **QUICK).fit()
    assert guide.report.converged
    assert guide.loc.item() == pytest.approx(mean, abs=0.15 * sd)
    assert guide.get_posterior().stddev.item() == pytest.approx(sd, rel=0.1)


def test_a_part_of_the_rows_does_not_pass_for_all_of_them():
    data = conjugate()
    with pytest.raises(SWAGError, match="20.0% of the rows"):
        AutoSWAG(scaled_by_plate, **QUICK).fit(data.x[:20], data.y[:20])
    guide = AutoSWAG(scaled_by_plate, **QUICK).fit(data.x, data.y)
    with pytest.raises(SWAGError, match="20.0% of the rows"):
        guide.calibrate(data.x[:20], data.y[:20])
    data.check(guide.get_posterior())


def test_an_improper_posterior_is_reported():
    def separable(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).mask(False))
        pyro.sample("y", dist.Bernoulli(logits=w * x).to_event(1), obs=y)

    guide = AutoSWAG(separable, check=False, **QUICK)
    with pytest.warns(SWAGWarning, match="proper"):
        guide.fit(torch.tensor([-1.0, 1]), torch.tensor([0.0, 1]))
    assert not guide.report.converged and "NO" in str(guide.report)


ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])


def schools(effects=None):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, ERRORS), obs=effects)


@pytest.fixture(scope="module")
def funnel():
    pyro.set_rng_seed(0)
    return AutoSWAG(schools, progress=False).fit(EFFECTS)


def test_a_default_fit_of_a_funnel_serves_its_chains_everywhere(funnel, tmp_path):
    grid = torch.linspace(1e-3, 100, 20_000)
    covariance = 25 + torch.diag_embed(ERRORS**2 + grid[:, None] ** 2)
    density = dist.MultivariateNormal(torch.zeros(8), covariance).log_prob(EFFECTS)
    masses = (density - (grid**2 / 25).log1p()).softmax(0)
    mean = (masses @ grid).item()
    sd, levels = (masses @ (grid - mean) ** 2).sqrt().item(), masses.cumsum(0)
    report = funnel.report
    assert (report.source, report.verdict) == ("chains", "converged") and report.trusted
    assert "tau" in report.suspect_sites and report.seconds > report.chains.seconds > 0
    funnel.save(tmp_path / "guide")
    loaded = AutoSWAG(schools).load(tmp_path / "guide")
    assert loaded.report == report
    for draws in (
        funnel.sample(3000)["tau"],
        loaded.sample(3000)["tau"],
        pyro.infer.Predictive(schools, guide=funnel, num_samples=3000, parallel=True)()["tau"],
    ):
        assert draws.mean().item() == pytest.approx(mean, abs=0.12 * sd)
        assert draws.std().item() == pytest.approx(sd, rel=0.15)
    found = levels[torch.searchsorted(grid, funnel.quantiles([0.05, 0.5])["tau"])]
    assert found[0].item() == pytest.approx(0.05, abs=0.025) and abs(found[1] - 0.5) < 0.05
    row = funnel.summary("tau").loc["tau"]
    assert row["sd"] == pytest.approx(sd, rel=0.15) and not row["suspect"]


def test_the_gaussian_of_a_funnel_stays_available_and_suspect(funnel):
    gaussian = funnel.variant("gaussian")
    assert isinstance(funnel.get_posterior(), dist.LowRankMultivariateNormal)
    assert torch.equal(gaussian.distribution().mean, funnel.get_posterior().mean)
    assert gaussian.report.source == "gaussian" and gaussian.summary().loc["tau", "suspect"]
    assert gaussian.fit_seconds < funnel.fit_seconds and funnel.report.source == "chains"
    # The evidence is −31.3, and no Gaussian comes within a nat of it.
    assert gaussian.report.elbo == pytest.approx(-32.7, abs=0.2)
    table = compare({"chains": funnel, "gaussian": gaussian}, EFFECTS)
    assert table["estimator"].tolist() == ["SWAG (chains)", "SWAG (calibrated)"]


def test_chains_that_spend_their_budget_give_one_warning_and_mark_the_summary(monkeypatch):
    monkeypatch.setattr(
        "pyro_swag.fitting.statistical.Budget", lambda n: Budget(n, max_gradients=100)
    )
    with pytest.warns(SWAGWarning, match="not converged") as caught:
        guide = AutoSWAG(schools, **QUICK).fit(EFFECTS)
    assert len(caught) == 1 and not guide.report.converged and guide.summary()["suspect"].all()


def test_a_model_too_large_for_chains_keeps_its_gaussian_as_suspect(monkeypatch):
    monkeypatch.setattr("pyro_swag.fitting.chains.MOST_LATENTS", 9)
    with pytest.warns(SWAGWarning, match="'tau' has about.*too large for Markov chains"):
        guide = AutoSWAG(schools, **QUICK).fit(EFFECTS)
    assert guide.report.source == "gaussian" and guide.report.suspect("tau") is True


def test_correlations_beyond_the_rank_keep_their_marginals_and_fail_the_check():
    pair = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 0.9], [0.9, 1.0]]))

    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(400, 2), 1.0).to_event(2).mask(False))
        pyro.factor("pairs", pair.log_prob(z).sum())

    with pytest.warns(SWAGWarning, match="sums of latents"):
        guide = AutoSWAG(model, rank=4, correct=False, **QUICK).fit()
    sd = guide.get_posterior().stddev
    assert guide.report.calibration == "subspace"
    assert sd.median().item() == pytest.approx(1.0, abs=0.07)  # Mean-field gives 0.44.


def test_huge_counts_are_evaluated_in_float64():
    counts = torch.tensor([1.0, 6e7])

    def model():
        with pyro.plate("groups", 2):
            rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
            pyro.sample("y", dist.Poisson(rate * counts), obs=counts)

    guide = AutoSWAG(model, **QUICK).fit()
    draws = guide.sample(3000)["rate"]
    assert guide.report.verdict == "converged" and draws.dtype == torch.float32
    torch.testing.assert_close(draws.std(0), (1 + counts) ** -0.5, rtol=0.12, atol=0)


def test_a_posterior_too_narrow_for_float32_is_refused_and_found_in_float64():
    def model(y):
        centre = pyro.sample("centre", dist.Normal(y.new_zeros(()), 1e7))
        pyro.sample("y", dist.Normal(centre, 1.0).expand(y.shape).to_event(1), obs=y)

    y = 1e6 + torch.randn(10_000)
    with pytest.raises(ModelError, match="too narrow for torch.float32.*float64"):
        AutoSWAG(model, **QUICK).fit(y)
    posterior = AutoSWAG(model, **QUICK).fit(y.double()).get_posterior()
    assert posterior.stddev.item() == pytest.approx(0.01, rel=0.01)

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

from pyro_swag import AutoSWAG, FastPredictive, SWAGWarning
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
    automatic = AutoSWAG(regression, calibrate=False, progress=False).fit(data.x, data.y)
    assert ((automatic.get_posterior().stddev / data.sd - 1).abs() < 0.4).all()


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


def test_a_given_subsample_uses_those_rows_at_scale_five():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 10, subsample=torch.tensor([1, 3])) as rows:
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])

    posterior = AutoSWAG(model, **QUICK).fit(torch.arange(10.0)).get_posterior()
    assert posterior.mean.item() == pytest.approx(5 * (1 + 3) / 11, abs=1e-3)
    assert posterior.variance.item() == pytest.approx(1 / 11, rel=1e-3)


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


def test_a_missing_mode_is_reported():
    def separable(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).mask(False))
        pyro.sample("y", dist.Bernoulli(logits=w * x).to_event(1), obs=y)

    with pytest.warns(SWAGWarning, match="proper"):
        guide = AutoSWAG(separable, **QUICK).fit(torch.tensor([-1.0, 1]), torch.tensor([0.0, 1]))
    assert not guide.report.converged and "NO" in str(guide.report)


def test_a_funnel_does_not_trap_the_fit():
    sigma = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
    y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])

    def centred():
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("schools", 8):
            pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)

    with pytest.warns(SWAGWarning, match="'tau' has about 0.[1-4]"):
        guide = AutoSWAG(centred, progress=False).fit()
    assert guide.report.converged and not guide.report.reached_mode
    # Long MCMC runs give tau a median of 2.7, and mu a mean of 4.4 and an sd of 3.3.
    # The ELBO is nearly flat along tau, so the Gaussian's median is the less precise of the two.
    assert guide.median()["tau"].item() == pytest.approx(2.7, rel=0.25)
    assert guide.correct().median()["tau"].item() == pytest.approx(2.7, abs=0.3)
    assert guide.get_posterior().mean[0].item() == pytest.approx(4.4, abs=0.7)
    assert guide.get_posterior().stddev[0].item() == pytest.approx(3.3, rel=0.25)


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
    assert guide.report.converged and len(guide.report.candidates) <= 3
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


def test_correlations_beyond_the_rank_still_widen_the_marginals():
    pair = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 0.9], [0.9, 1.0]]))

    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(400, 2), 1.0).to_event(2).mask(False))
        pyro.factor("pairs", pair.log_prob(z).sum())

    with pytest.warns(SWAGWarning, match="more correlated than rank 4"):
        guide = AutoSWAG(model, rank=4, check=False, **QUICK).fit()
    sd = guide.get_posterior().stddev
    assert guide.report.calibration == "subspace"
    assert sd.median().item() == pytest.approx(1.0, abs=0.07)  # Mean-field gives 0.44.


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
    with pytest.warns(SWAGWarning, match=r"guide\.fit"):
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


def test_a_latent_that_no_gradient_reaches_gets_a_warning():
    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(w.detach(), 0.07), obs=y)

    with pytest.warns(SWAGWarning, match="error bars are wrong.*gradients reach"):
        AutoSWAG(model, **QUICK).fit(torch.tensor(2.0))


@pytest.mark.parametrize("seed", range(4))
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


def test_a_posterior_too_narrow_for_float32_is_found_and_reported():
    def model(y):
        centre = pyro.sample("centre", dist.Normal(0.0, 1e7))
        pyro.sample("y", dist.Normal(centre, 1.0).expand([400]).to_event(1), obs=y)

    with pytest.warns(SWAGWarning, match="too narrow for torch.float32"):
        guide = AutoSWAG(model, **QUICK).fit(1e6 + torch.randn(400))
    assert guide.loc.item() == pytest.approx(1e6, abs=0.5)

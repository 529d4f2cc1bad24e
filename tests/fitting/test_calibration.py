import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import AutoSWAG
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.fitting.calibration import calibrate
from pyro_swag.fitting.importance import bridged_log_mass, elbo_of, pareto_k
from pyro_swag.fitting.monitor import Monitor
from pyro_swag.fitting.options import FitOptions
from tests.fitting.stages import seeded, target_of
from tests.scenarios import NOISE, PRIOR, conjugate, regression


@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e4])
def test_any_first_width_ends_at_the_exact_posterior(scale):
    data = conjugate()
    start = LowRankGaussian.diagonal(torch.ones(3), torch.full((3,), scale))
    target = target_of(regression, data.x, data.y)
    summit = calibrate(target, start, target.params, FitOptions(), seeded(), Monitor())
    data.check(summit.gaussian)
    assert summit.is_converged


def pairs(y):
    """Each pair's sum is observed, which correlates its two latents by -0.8."""
    with pyro.plate("pairs", len(y)):
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z.sum(-1), 0.5), obs=y)


def test_a_few_hundred_latents_get_all_their_correlations_where_that_helps():
    posterior = AutoSWAG(pairs, progress=False).fit(torch.randn(140)).get_posterior()
    exact = torch.block_diag(*[torch.tensor([[5.0, -4.0], [-4.0, 5.0]]) / 9] * 140)
    torch.testing.assert_close(posterior.covariance_matrix, exact, atol=0.01, rtol=0)


def test_the_elbo_is_the_evidence_less_the_divergence():
    data = conjugate()
    wide = LowRankGaussian.from_root(data.mean, 1.5 * torch.linalg.cholesky(data.covariance))
    target = target_of(regression, data.x, data.y)
    marginal = PRIOR**2 * data.x.double() @ data.x.double().T + NOISE**2 * torch.eye(100)
    evidence = dist.MultivariateNormal(torch.zeros(100).double(), marginal).log_prob(data.y)
    divergence = 3 * ((1.5**2 - 1) / 2 - torch.tensor(1.5).log())
    found = elbo_of(target, wide, target.params, 2000)
    assert found == pytest.approx((evidence - divergence).item(), abs=0.12)


def test_the_bridge_finds_mass_that_a_narrow_gaussian_misses():
    heavy = dist.StudentT(2.0, torch.zeros(3), 1.0).to_event(1)

    def model():
        pyro.sample("x", heavy)
        pyro.factor("mass", torch.tensor(5.0))

    target, narrow = target_of(model), LowRankGaussian.diagonal(torch.zeros(3), 0.6 * torch.ones(3))
    found = bridged_log_mass(target, narrow, heavy.sample([2000]), seeded())
    assert found == pytest.approx(5, abs=0.12)


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    assert pareto_k(-shape * torch.rand(40_000).double().log()) == pytest.approx(shape, abs=0.12)


@pytest.mark.parametrize("is_centred", [True, False])
def test_a_horseshoe_finds_its_signals_and_no_others(is_centred):
    x = torch.randn(100, 50)
    y = x[:, :3] @ torch.tensor([3.0, -2.0, 1.5]) + torch.randn(100)

    def model():
        tau, sigma = (pyro.sample(name, dist.HalfCauchy(1.0)) for name in ("tau", "sigma"))
        with pyro.plate("predictors", 50):
            scale = tau * pyro.sample("local", dist.HalfCauchy(1.0))
            raw = pyro.sample("raw", dist.Normal(0.0, scale if is_centred else 1.0))
        pyro.sample(
            "y", dist.Normal(x @ (raw if is_centred else raw * scale), sigma).to_event(1), obs=y
        )

    guide = AutoSWAG(model, progress=False, check=False, calibration_passes=240).fit()
    low, high = guide.quantiles([0.005, 0.995])["raw"]
    assert (low * high > 0).nonzero().flatten().tolist() == [0, 1, 2]
    assert guide.report.recipe == "statistical"

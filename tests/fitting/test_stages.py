"""The stages of the statistical recipe, each by itself."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import AutoSWAG
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.fitting.assess import assess
from pyro_swag.fitting.collect import collect
from pyro_swag.fitting.mode import find_mode
from pyro_swag.fitting.optimise import optimise
from tests.fitting.stages import run_stage, target_of
from tests.scenarios import NOISE, PRIOR, QUICK, conjugate, regression

DATA = conjugate()


def test_the_warm_up_takes_the_users_steps_and_leaves_the_target_as_it_was():
    target = target_of(regression, DATA.x, DATA.y)
    start = target.start.clone()
    state, _ = run_stage(optimise, target, optim=pyro.optim.SGD({"lr": 1e-4}), warmup_steps=7)
    contraction = (torch.eye(3) - 1e-4 * DATA.covariance.inverse()).matrix_power(7)
    expected = DATA.mean + contraction @ (start - DATA.mean)
    assert state.step == 7 and torch.allclose(state.point.double(), expected, atol=1e-4)
    assert torch.equal(target.start, start)


def test_the_search_finds_the_mode():
    state, _ = run_stage(find_mode, target_of(regression, DATA.x, DATA.y))
    assert state.reached_mode and ((state.point - DATA.mean).abs() / DATA.sd).max() < 0.01


def test_collection_draws_only_from_its_generator_and_adds_to_a_copy():
    target, at_mode = target_of(regression, DATA.x, DATA.y), {"point": DATA.mean.float()}
    before = torch.get_rng_state()
    first, again, other = (
        run_stage(collect, target, at_mode, s, num_snapshots=5)[0] for s in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first.point, again.point) and not torch.equal(first.point, other.point)
    longer, _ = run_stage(collect, target, vars(first), num_snapshots=8)
    assert (first.moments.count, longer.moments.count) == (5, 8)


def test_the_elbo_is_the_evidence_less_the_divergence():
    wide = LowRankGaussian.from_root(DATA.mean, 1.5 * torch.linalg.cholesky(DATA.covariance))
    _, info = run_stage(assess, target_of(regression, DATA.x, DATA.y), {"gaussian": wide})
    marginal = PRIOR**2 * DATA.x.double() @ DATA.x.double().T + NOISE**2 * torch.eye(100)
    evidence = dist.MultivariateNormal(torch.zeros(100).double(), marginal).log_prob(DATA.y)
    divergence = 3 * ((1.5**2 - 1) / 2 - torch.tensor(1.5).log())
    assert info["elbo"] == pytest.approx((evidence - divergence).item(), abs=0.15)


def test_the_global_seed_repeats_a_fit():
    def fit(seed):
        pyro.set_rng_seed(seed)
        return AutoSWAG(regression, **QUICK).fit(DATA.x, DATA.y, batch_size=50).moments.mean

    assert torch.equal(fit(3), fit(3)) and not torch.equal(fit(3), fit(4))


@pytest.mark.filterwarnings("ignore:The model is not defined at")
def test_points_where_a_cholesky_factor_fails_are_rejected():
    y = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.98], [0.98, 1]])).sample([400])

    def model():
        r = pyro.sample("r", dist.Normal(0.0, 0.3))
        root = torch.linalg.cholesky(torch.eye(2) + r * (1 - torch.eye(2)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), scale_tril=root), obs=y)

    grid = torch.linspace(0.96, 0.995, 2000).double()[:, None]
    squares = y.square().sum(1) - 2 * grid * y.prod(1)
    log_density = -0.5 * ((1 - grid**2).log() + squares / (1 - grid**2)).sum(1, keepdim=True)
    weights = (log_density - grid**2 / 0.18).softmax(0)
    mean = (weights * grid).sum()
    sd = (weights * (grid - mean) ** 2).sum().sqrt()
    posterior = AutoSWAG(model, **QUICK).fit().get_posterior()
    assert abs(posterior.mean - mean) < 0.1 * sd and abs(posterior.stddev / sd - 1) < 0.05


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

    guide = AutoSWAG(model, progress=False, check=False).fit()
    low, high = guide.quantiles([0.005, 0.995])["raw"]
    assert (low * high > 0).nonzero().flatten().tolist() == [0, 1, 2]
    assert guide.report.recipe == "statistical"

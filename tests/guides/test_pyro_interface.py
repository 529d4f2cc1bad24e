"""The guide wherever Pyro's own guides go."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, WeighedPredictive
from pyro.infer.autoguide import AutoContinuous, AutoGuideList, AutoNormal, init_to_value
from pyro.infer.reparam import NeuTraReparam
from pyro.nn import PyroModule, PyroSample
from scipy import stats

from pyro_swag import AutoSWAG, FastPredictive, SWAGError, SWAGWarning
from tests.scenarios import (
    NOISE,
    PRIOR,
    QUICK,
    conjugate,
    fitted,
    gaussian_target,
    regression,
)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_recomputes_deterministic_sites_for_new_rows(parallel):
    x = conjugate(7, seed=3).x
    assert isinstance(fitted(), AutoContinuous)
    draws = Predictive(regression, guide=fitted(), num_samples=400, parallel=parallel)(x)
    exact = conjugate().predictive(x)
    assert draws["y"].shape == draws["mean"].shape == (400, 7)
    assert torch.allclose(draws["mean"], draws["w"].reshape(400, 3) @ x.T, atol=1e-5)
    assert torch.allclose(draws["y"].mean(0).double(), exact.mean, atol=0.1)
    assert torch.allclose(draws["y"].std(0).double(), exact.stddev, rtol=0.15)


@pytest.mark.parametrize("parallel", [False, True])
def test_importance_weights_of_an_exact_guide_are_all_the_evidence(parallel):
    def model():
        pyro.sample(
            "y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 3.0)), 4.0), obs=torch.ones(())
        )

    guide = AutoSWAG(model, **QUICK).fit()
    weights = WeighedPredictive(model, guide=guide, num_samples=20, parallel=parallel)().log_weights
    assert (weights - dist.Normal(0.0, 5.0).log_prob(torch.ones(()))).abs().max() < 1e-3


@pytest.mark.parametrize("parallel", [False, True])
def test_seven_draws_of_a_matrix_site_differ(parallel):
    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(3, 2), 1.0).to_event(2))
        pyro.sample("y", dist.Normal(z, 1.0).to_event(2), obs=torch.ones(3, 2))

    guide = AutoSWAG(model, **QUICK).fit()
    draws = Predictive(model, guide=guide, num_samples=7, parallel=parallel)()["z"]
    assert draws.shape == (7, 3, 2) and len(draws.unique()) == 42


def test_quantiles_are_marginal():
    model = gaussian_target(torch.zeros(2), torch.tensor([[1.0, 0.8], [0.8, 1.0]]))
    quantiles = AutoSWAG(model, **QUICK).fit().quantiles([0.025, 0.975])["z"]
    assert torch.allclose(quantiles, torch.tensor([[-1.96], [1.96]]), atol=0.01)


def test_constrained_supports():
    counts = torch.tensor([40.0, 100, 60])
    points = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.6], [0.6, 1]])).sample(
        [300]
    )
    negative = dist.ImproperUniform(dist.constraints.less_than(0.0), (), ())

    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        chance = pyro.sample("chance", dist.Uniform(0.0, 1.0))
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        root = pyro.sample("root", dist.LKJCholesky(2, torch.tensor(1.0)))
        pyro.factor("below", dist.Gamma(50.0, 1.0).log_prob(-pyro.sample("negative", negative)))
        pyro.sample("events", dist.Poisson(rate), obs=torch.tensor(98.0))
        pyro.sample("wins", dist.Binomial(100, chance), obs=torch.tensor(30.0))
        pyro.sample("counts", dist.Multinomial(200, shares), obs=counts)
        with pyro.plate("rows", 300):
            pyro.sample(
                "points", dist.MultivariateNormal(torch.zeros(2), scale_tril=root), obs=points
            )

    guide = AutoSWAG(model, **QUICK).fit()
    levels = [0.05, 0.5, 0.95]
    found = guide.quantiles(levels)
    for values, exact in [
        (found["rate"], stats.gamma(100, scale=0.5).ppf(levels)),
        (found["chance"], stats.beta(31, 71).ppf(levels)),
        (found["shares"][:, 1], stats.beta(101, 102).ppf(levels)),
        (-found["negative"].flip(0), stats.gamma(50).ppf(levels)),
    ]:
        assert values.tolist() == pytest.approx(exact, rel=0.02)
    assert found["root"][0, 1, 0] < 0.6 < found["root"][2, 1, 0]
    draw = guide()
    assert dist.constraints.corr_cholesky.check(draw["root"])
    assert dist.constraints.simplex.check(guide.median()["shares"])


def test_median_is_a_copy():
    guide = fitted()
    guide.median()["w"].zero_()
    conjugate().check(guide.get_posterior())


def test_init_loc_fn_sets_the_start():
    data, start = conjugate(), torch.tensor([7.0, 8.0, 9.0])
    guide = AutoSWAG(regression, init_loc_fn=init_to_value(values={"w": start}))
    with pytest.warns(SWAGWarning, match="not fitted"):
        assert torch.equal(guide.median(data.x, data.y)["w"], start)


class Linear(PyroModule):
    def __init__(self):
        super().__init__()
        self.layer = PyroModule[torch.nn.Linear](3, 1)
        self.layer.weight = PyroSample(dist.Normal(torch.zeros(1, 3), PRIOR).to_event(2))

    def forward(self, x, y=None):
        mean = self.layer(x).squeeze(-1)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)


def test_a_pyro_module_with_a_plain_bias():
    data, model = conjugate(), Linear()
    guide = AutoSWAG(model, **QUICK).fit(data.x, data.y + 5)
    residual = data.y + 5 - data.x @ guide.median()["layer.weight"][0]
    assert model.layer.bias.item() == pytest.approx(residual.mean().item(), abs=0.01)
    assert model.layer.bias.item() == pytest.approx(5, abs=0.2)
    assert torch.allclose(guide.get_posterior().stddev.double(), data.sd, rtol=0.02)
    assert model.layer.bias.grad is None and guide.report.fallback is None


def with_offset(x, y=None):
    w = pyro.sample("w", dist.Normal(torch.zeros(3), PRIOR).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w + pyro.param("offset", torch.tensor(0.0)), NOISE), obs=y)


def test_model_parameters_survive_a_cleared_store_and_a_second_fit():
    data, origin = conjugate(), torch.zeros(1, 3)
    first = AutoSWAG(with_offset, **QUICK).fit(data.x, data.y + 5)
    pyro.clear_param_store()
    assert abs(Predictive(with_offset, guide=first, num_samples=50)(origin)["y"].mean() - 5) < 0.4
    AutoSWAG(with_offset, **QUICK).fit(data.x, data.y - 5)
    assert (
        abs(FastPredictive(with_offset, guide=first, num_samples=99)(origin)["y"].mean() - 5) < 0.4
    )
    assert pyro.param("offset").item() == pytest.approx(-5, abs=0.2)
    with pytest.raises(SWAGError, match="restore"):
        first(origin)
    first.fitted_params.restore()
    assert pyro.param("offset").item() == pytest.approx(5, abs=0.2)


def test_svi_refines_one_guide_and_leaves_its_twin_alone():
    data = conjugate()
    narrow = fitted().variant("swag", scale=0.04)
    twin, before = copy.deepcopy(narrow), narrow.get_posterior()
    optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.985})
    svi = SVI(regression, narrow, optim, Trace_ELBO(8, 1, vectorize_particles=True))
    twin_svi = SVI(regression, twin, pyro.optim.SGD({"lr": 0.0}), Trace_ELBO())
    for _ in range(200):
        svi.step(data.x, data.y)
    twin_svi.step(data.x, data.y)
    pyro.clear_param_store()
    data.check(narrow.get_posterior(), tolerance=0.25)
    assert torch.equal(twin.get_posterior().stddev, before.stddev)
    restored = AutoSWAG(regression)
    restored.load_state_dict(narrow.state_dict())
    assert torch.equal(restored.get_posterior().stddev, narrow.get_posterior().stddev)


def two_blocks(x, y=None):
    a = pyro.sample("a", dist.Normal(0.0, PRIOR))
    rest = pyro.sample("rest", dist.Normal(torch.zeros(2), PRIOR).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(a * x[:, 0] + x[:, 1:] @ rest, NOISE), obs=y)


def test_a_blocked_part_of_a_guide_list_gets_its_marginal_posterior():
    data = conjugate()
    guide = AutoGuideList(two_blocks)
    guide.append(AutoSWAG(poutine.block(two_blocks, expose=["rest"]), **QUICK))
    guide.append(AutoNormal(poutine.block(two_blocks, hide=["rest"])))
    posterior = guide[0].fit(data.x, data.y).get_posterior()
    assert torch.allclose(posterior.covariance_matrix.double(), data.covariance[1:, 1:], atol=1e-4)
    assert guide[0].moments.layout.size == 2
    assert set(guide(data.x, data.y)) == set(guide.median()) == {"a", "rest"}


def test_nuts_starts_from_the_guide_and_runs_in_its_whitened_space():
    data, guide = conjugate(), fitted()
    start = guide.initial_params()
    assert ((start["w"] - data.mean).abs() < 5 * data.sd).all()
    plain = MCMC(NUTS(regression, max_tree_depth=2), 2, 0, start, disable_progbar=True)
    plain.run(data.x, data.y)
    assert ((plain.get_samples()["w"] - data.mean).abs() < 5 * data.sd).all()

    neutra = NeuTraReparam(guide)
    model = poutine.reparam(regression, lambda site: neutra if site["name"] == "w" else None)
    mcmc = MCMC(NUTS(model, adapt_mass_matrix=False), 100, 10, disable_progbar=True)
    mcmc.run(data.x, data.y)
    (whitened,) = mcmc.get_samples().values()
    assert torch.allclose(whitened.T.cov(), torch.eye(3), atol=0.5)
    draws = neutra.transform_sample(whitened)["w"].reshape(-1, 3)
    assert ((draws.mean(0) - data.mean).abs() < 0.4 * data.sd).all()
    transform = guide.get_transform()
    assert torch.allclose(transform.inv(transform(whitened)), whitened, atol=1e-4)
    log_det = transform.log_abs_det_jacobian(whitened[0], draws[0])
    assert log_det.item() == pytest.approx(data.covariance.logdet().item() / 2, abs=0.01)

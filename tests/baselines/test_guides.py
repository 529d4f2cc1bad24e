import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import FastPredictive, ModelError, SWAGError, SWAGWarning, baselines
from pyro_swag.baselines.variational import Training
from tests.scenarios import NOISE, PRIOR, Conjugate, conjugate, regression


def draws_of(guide, x):
    return FastPredictive(regression, guide=guide, num_samples=4000)(x[:1])["w"][:, 0].double()


def evidence(data):
    x = data.x.double()
    covariance = PRIOR**2 * x @ x.T + NOISE**2 * torch.eye(len(x))
    return dist.MultivariateNormal(0 * x[:, 0], covariance).log_prob(data.y).item()


def test_mean_field_finds_the_conditional_widths_and_shares_nothing():
    data = conjugate()
    loader = DataLoader(TensorDataset(data.x, data.y), batch_size=50, shuffle=True)
    guide = baselines.fit_normal(regression, loader, progress=False)
    other = baselines.fit_normal(regression, data.x, -data.y, progress=False)
    assert isinstance(guide, autoguide.AutoNormal) and guide.fit_seconds > 0
    for _ in range(2):
        draws = draws_of(guide, data.x)
        assert ((draws.mean(0) - data.mean).abs() < 0.1 * data.sd).all()
        assert torch.allclose(draws.std(0), data.covariance.inverse().diagonal().rsqrt(), rtol=0.1)
        assert torch.allclose(other.median()["w"].double(), -data.mean, atol=0.1)
        pyro.clear_param_store()


@pytest.mark.parametrize("fit", [baselines.fit_low_rank, baselines.fit_multivariate_normal])
def test_correlated_guides_find_the_correlation(fit):
    data = conjugate()
    guide = fit(regression, data.x, data.y, progress=False)
    data.check(guide.get_posterior(), tolerance=0.05)
    assert guide.converged and guide.elbo == pytest.approx(evidence(data), abs=0.02)


SCALES = torch.logspace(-1, 1, 8)
FACTOR = torch.stack([torch.linspace(5, 30, 8), torch.arange(8.0).cos() * 9], 1) * SCALES[:, None]
TWO_FACTORS = dist.LowRankMultivariateNormal(100 * SCALES, FACTOR, SCALES.square())


def two_factors():
    pyro.sample("z", TWO_FACTORS)
    pyro.sample("y", dist.Normal(0.0, 1.0), obs=torch.zeros(()))


def test_a_low_rank_guide_finds_a_posterior_in_its_family():
    guide = baselines.fit_low_rank(two_factors, rank=2, progress=False)
    assert guide.converged
    assert torch.distributions.kl_divergence(guide.get_posterior(), TWO_FACTORS) < 0.05


def test_map_is_the_constrained_mode():
    def model():
        pyro.sample(
            "y", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=torch.tensor(4.0)
        )

    guide = baselines.fit_map(model, steps=200, progress=False)
    assert guide.median()["rate"].item() == pytest.approx(5 / 2, abs=0.01)


def test_laplace_uses_all_the_data_and_matches_pyros():
    data = conjugate()
    guide = baselines.fit_laplace(regression, data.x, data.y, batch_size=30, progress=False)
    pyro.clear_param_store()
    data.check(guide.get_posterior())
    assert guide.damping == 0 and guide.reached_mode
    start = autoguide.init_to_value(values=guide.median())
    stock = autoguide.AutoLaplaceApproximation(regression, init_loc_fn=start)
    expected = stock.laplace_approximation(data.x, data.y).get_posterior()
    assert torch.allclose(guide.get_posterior().scale_tril, expected.scale_tril, atol=1e-5)


def test_laplace_damps_an_indefinite_hessian_and_says_so(monkeypatch):
    def saddle():
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z[0] * z[1], 0.5), obs=torch.tensor(1.0))

    at_saddle, options = (torch.zeros(2), torch.zeros(0), True), {"progress": False}
    assert baselines.fit_laplace(saddle, **options).damping == 0  # The search leaves the saddle.
    monkeypatch.setattr("pyro_swag.baselines.pyro_guides.highest_mode", lambda *_: at_saddle)
    with pytest.warns(SWAGWarning, match="damped"):
        guide = baselines.fit_laplace(saddle, **options)
    hessian = torch.tensor([[1.0, -4.0], [-4.0, 1.0]])
    assert guide.damping > 3
    assert torch.allclose(
        guide.get_posterior().precision_matrix, hessian + guide.damping * torch.eye(2), atol=1e-3
    )
    with pytest.raises(SWAGError, match="more than 3"):
        baselines.fit_laplace(saddle, damping=0, **options)


def test_a_huge_hessian_is_refused_at_once():
    with pytest.raises(MemoryError, match="100,000 latents needs 74.5 GiB"):
        baselines.fit_laplace(regression, torch.zeros(2, 100_000), torch.zeros(2))


def centred(y):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(0.0, spread)), 1.0), obs=y)


GROUPS = 1.2 * torch.special.ndtri((torch.arange(12) + 0.5) / 12)
MANY = Trace_ELBO(num_particles=20_000, vectorize_particles=True, max_plate_nesting=1)


@pytest.mark.parametrize(
    ("fit", "kind"),
    [
        (baselines.fit_normal, autoguide.AutoNormal),
        (baselines.fit_multivariate_normal, autoguide.AutoMultivariateNormal),
    ],
)
def test_a_centred_hierarchy_reaches_the_elbo_of_a_stock_loop(fit, kind):
    stock = kind(centred)
    optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.992})
    svi = SVI(centred, stock, optimiser, Trace_ELBO(16, 1, vectorize_particles=True))
    for _ in range(400):
        svi.step(GROUPS)
    guide = fit(centred, GROUPS, progress=False)
    elbo = -MANY.loss(centred, guide, GROUPS)
    assert type(guide) is kind and elbo > -MANY.loss(centred, stock, GROUPS) - 0.05
    assert guide.elbo == pytest.approx(elbo, abs=0.2)
    assert guide.median()["spread"].item() == pytest.approx(
        stock.median()["spread"].item(), rel=0.2
    )


def test_a_funnel_has_no_mode_and_laplace_stays_out_of_it():
    with pytest.warns(SWAGWarning, match="no mode"):
        assert not baselines.fit_map(centred, GROUPS, progress=False).converged
    with pytest.warns(SWAGWarning, match="want of a mode"):
        guide = baselines.fit_laplace(centred, GROUPS, progress=False)
    assert not guide.reached_mode and 0.3 < guide.median()["spread"] < 1


@pytest.mark.parametrize("batch_size", [None, 10])
def test_unstandardised_data_whole_or_subsampled(batch_size):
    x = torch.stack([torch.ones(100), 1990 + 10 * torch.randn(100), 1e-3 * torch.randn(100)], 1)
    data = Conjugate.of(x, 0.3 * x[:, 1] + NOISE * torch.randn(100))
    guide = baselines.fit_multivariate_normal(regression, x, data.y, batch_size, progress=False)
    data.check(guide.get_posterior(), tolerance=0.1)


@pytest.mark.parametrize("options", [{"steps": 2}, {"steps": 30, "lr": 1e-4}])
def test_steps_and_rate_are_honoured_and_too_little_warns(options):
    with pytest.warns(SWAGWarning, match=f"not converged in {options['steps']} steps"):
        assert not baselines.fit_low_rank(two_factors, rank=2, **options, progress=False).converged


@pytest.mark.parametrize(
    ("fit", "options", "message"),
    [
        (baselines.fit_map, {"recipe_options": {"epoch": 2}}, "has no epoch"),
        (baselines.fit_low_rank, {"recipe_options": {"epochs": 2}}, "needs recipe='network'"),
        (baselines.fit_multivariate_normal, {"recipe": "network"}, "cannot fit AutoMulti"),
        (baselines.fit_laplace, {"recipe": "network", "damping": 1}, "cannot fit damping=1"),
        (baselines.fit_normal, {"recipe": "netwrok"}, "recipe must be one of"),
        (baselines.fit_low_rank, {"rank": 10**8}, "rank=100,000,000"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(fit, options, message):
    with pytest.raises(SWAGError, match=message):
        fit(centred, GROUPS, **options)


def guide_list(model, init_loc_fn):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(model, init_loc_fn=init_loc_fn))
    return guide


def measured(x, y):
    """The prior holds a column of the data."""
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("true", dist.Normal(x, 1.0)), 1.0), obs=y)


@pytest.mark.parametrize(
    "kind", ["MultivariateNormal", "Delta", "Gaussian", "Structured", "NormalMessenger"]
)
def test_a_pickle_holds_no_data_and_draws_as_the_guide_does(kind, monkeypatch):
    monkeypatch.setattr(Training, "run", lambda *_, **__: True)  # It starts at the right mean.
    make = getattr(autoguide, f"Auto{kind}")
    x, y = torch.randn(2, 4)
    guide = baselines.fit_guide(make, measured, x, y, progress=False)
    pickled = pickle.dumps(guide)
    assert not any(value.numpy().tobytes() in pickled for value in [*x, *y])
    twin = pickle.loads(pickled)
    assert twin(x, y)["true"].shape == (4,)
    assert torch.allclose(twin.median(x, y)["true"], (x + y) / 2, atol=0.25)


def test_a_second_fit_does_not_change_the_first_guides_predictions():
    def model(y=None):
        shift = pyro.param("shift", torch.zeros(()))
        pyro.sample("y", dist.Normal(shift + pyro.sample("z", dist.Normal(0.0, 1.0)), 0.1), obs=y)

    first, _ = (baselines.fit_multivariate_normal(model, y * ONE, progress=False) for y in (3, 9))
    draws = FastPredictive(model, guide=first, num_samples=200)()["y"]
    assert draws.mean().item() == pytest.approx(3, abs=0.1)


def test_any_other_autoguide_is_trained_by_svi():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1e3)), 0.2), obs=y)

    y = 500.123 * ONE
    guide = baselines.fit_guide(guide_list, model, y, progress=False)
    assert guide.converged and guide.median()["z"].item() == pytest.approx(500.123, abs=0.05)
    assert guide[0].scales.z.item() == pytest.approx(0.2, rel=0.2)
    assert y.numpy().tobytes() not in pickle.dumps(guide)


ONE = torch.ones(())


@pytest.mark.parametrize("is_local", [False, True])
def test_the_models_own_parameters_maximise_the_evidence(is_local):
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.noise, self.inner = PyroParam(ONE.clone(), dist.constraints.positive), PyroModule()
            self.inner.effect = PyroSample(dist.Normal(0.0, 1.0).expand([12]).to_event())

        def forward(self, y):
            pyro.sample("y", dist.Normal(self.inner.effect, self.noise).to_event(1), obs=y)

    with pyro.settings.context(module_local_params=is_local):
        model, y = Model(), 2 * GROUPS
        guide = baselines.fit_normal(model, y, progress=False)
        variance = y.square().mean().item() - 1
        assert model.noise.item() == pytest.approx(variance**0.5, rel=0.03)
        expected = torch.full((12,), (1 + 1 / variance) ** -0.5)
        assert torch.allclose(guide.scales.inner.effect, expected, rtol=0.03)


@pytest.mark.parametrize("fit", [baselines.fit_normal, baselines.fit_map, baselines.fit_laplace])
def test_latents_in_a_sequential_plate_are_refused_with_the_cure(fit):
    def model():
        for group in pyro.plate("groups", 2):
            effect = pyro.sample(f"effect {group}", dist.Normal(0.0, 1.0))
            pyro.sample(f"y {group}", dist.Normal(effect, 1.0), obs=torch.tensor(1.0))

    with pytest.raises(ModelError, match="plain range"):
        fit(model, progress=False)

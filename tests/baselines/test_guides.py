import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import FastPredictive, SWAGWarning, baselines
from tests.scenarios import conjugate, regression


def draws_of(guide, x):
    return FastPredictive(regression, guide=guide, num_samples=4000)(x[:1])["w"][:, 0].double()


def test_mean_field_finds_the_conditional_widths_and_shares_nothing():
    data = conjugate()
    loader = DataLoader(TensorDataset(data.x, data.y), batch_size=50, shuffle=True)
    guide = baselines.fit_normal(regression, loader, steps=500, lr=0.05, progress=False)
    other = baselines.fit_normal(regression, data.x, -data.y, steps=1, progress=False)
    assert isinstance(guide, autoguide.AutoNormal) and guide.fit_seconds > 0
    for _ in range(2):
        draws = draws_of(guide, data.x)
        assert ((draws.mean(0) - data.mean).abs() < 0.4 * data.sd).all()
        assert torch.allclose(draws.std(0), data.covariance.inverse().diagonal().rsqrt(), rtol=0.25)
        assert torch.allclose(other.median()["w"].double(), -data.mean, atol=0.1)
        pyro.clear_param_store()


@pytest.mark.parametrize("fit", [baselines.fit_low_rank, baselines.fit_multivariate_normal])
def test_correlated_guides_find_the_correlation(fit):
    data = conjugate()
    guide = fit(regression, data.x, data.y, steps=600, lr=0.1, progress=False)
    data.check(guide.get_posterior(), tolerance=0.5)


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


def test_laplace_damps_an_indefinite_hessian_and_says_so():
    def saddle():
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z[0] * z[1], 0.5), obs=torch.tensor(1.0))

    options = {"init_loc_fn": autoguide.init_to_feasible, "progress": False}
    with pytest.warns(SWAGWarning, match="damped"):
        guide = baselines.fit_laplace(saddle, **options)
    hessian = torch.tensor([[1.0, -4.0], [-4.0, 1.0]])
    assert guide.damping > 3
    assert torch.allclose(
        guide.get_posterior().precision_matrix, hessian + guide.damping * torch.eye(2), atol=1e-3
    )
    with pytest.raises(ValueError, match="more than 3"):
        baselines.fit_laplace(saddle, damping=0, **options)


def test_a_huge_hessian_is_refused_at_once():
    with pytest.raises(MemoryError, match="100,000 latents needs 74.5 GiB"):
        baselines.fit_laplace(regression, torch.zeros(2, 100_000), torch.zeros(2))

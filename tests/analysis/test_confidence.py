import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import SWAGError, confidence_intervals
from tests.scenarios import Conjugate, regression


@pytest.mark.parametrize("batch_size", [None, 150])
def test_both_estimators_match_whites_sandwich_under_unequal_noise(batch_size):
    x = torch.randn(500, 2)
    y = x.sum(1) + 2 * x[:, 0].abs() * torch.randn(500)
    result = confidence_intervals(
        regression, x, y, batch_size=batch_size, num_batches=80, progress=False
    )
    data = Conjugate.of(x, y)
    bread, scores = (x.T @ x).inverse().double(), x * (y - x.double() @ data.mean)[:, None]
    sd = (bread @ scores.T @ scores @ bread).diagonal().sqrt()
    assert sd[0] > 5 * data.sd[0]  # The posterior, which trusts the likelihood, is far narrower.
    assert ((result.estimate["w"] - data.mean).abs() < 0.2 * sd).all()
    for method, tolerance in [("plug_in", 0.02), ("batch_means", 0.25)]:
        lower, upper = result.interval(0.95, method)["w"]
        assert torch.allclose((upper - lower).double() / 2, 1.96 * sd, rtol=tolerance)


def test_a_loader_is_refused():
    batches = [(torch.randn(5, 2), torch.randn(5))] * 2
    with pytest.raises(SWAGError, match="independently"):
        confidence_intervals(regression, batches)


def test_censored_rows_count_in_the_sandwich():
    def model(seen, limits):
        mu = pyro.sample("mu", dist.Normal(0.0, 100.0))
        pyro.factor("penalty", -mu.square() / 100)
        with pyro.plate("seen", len(seen)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=seen)
        with pyro.plate("censored", len(limits)):
            pyro.factor("above", torch.special.log_ndtr(mu - limits))

    data = torch.special.ndtri((torch.arange(200) + 0.5) / 400), torch.zeros(200)
    with pytest.raises(SWAGError, match="prior_factors"):
        confidence_intervals(model, *data)
    result = confidence_intervals(model, *data, prior_factors=["penalty"], progress=False)
    # A standard normal that is censored at its mean has a Fisher information of 1/2 + 1/π.
    variance = 1 / (400 * (0.5 + 1 / torch.pi))
    assert result.covariances["plug_in"].item() == pytest.approx(variance, rel=0.03)
    assert result.covariances["batch_means"].item() == pytest.approx(variance, rel=0.6)

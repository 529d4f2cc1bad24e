import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

from pyro_swag.models.noncentring import NonCentred
from tests.fitting.stages import target_of

ROOT = torch.tensor([[1.0, 0.0], [0.6, 0.5]], dtype=torch.float64)
PRIORS = {
    "normal": dist.Normal,
    "student": lambda loc, scale: dist.StudentT(3.0 + scale, loc, scale),
    "laplace": dist.Laplace,
    "gumbel": dist.Gumbel,
    "log-normal": dist.LogNormal,
    "vector": lambda loc, scale: dist.Normal(loc, scale).expand([2]).to_event(1),
    "multivariate": lambda loc, scale: dist.MultivariateNormal(loc, scale_tril=scale * ROOT),
}


def hierarchy(prior, y):
    loc = pyro.sample("loc", dist.Normal(y.new_zeros(()), 1.0))
    scale = pyro.sample("scale", dist.HalfNormal(y.new_ones(())))
    middle = pyro.sample("middle", dist.Normal(loc, scale))
    with pyro.plate("groups", 3):
        x = pyro.sample("x", prior(middle, scale))
        pyro.sample("y", dist.Normal(x.reshape(3, -1).sum(1), 1.0), obs=y)


def form_of(model, *args):
    target = target_of(model, *args)
    return target, NonCentred(target, next(target.data.stream()))


@pytest.mark.parametrize("name", PRIORS)
def test_every_centring_is_the_same_posterior(name):
    prior = PRIORS[name]
    if name == "multivariate":
        prior = lambda loc, scale: PRIORS[name](loc.expand(2), scale)  # noqa: E731
    model = poutine.scale(lambda y: hierarchy(prior, y), 0.25)
    target, form = form_of(model, torch.randn(3, dtype=torch.float64))
    assert form.sites == ["middle", "x"]
    for _ in range(2):  # The second change must reach a graph that has already been recorded.
        form.recentre(torch.rand(target.size, dtype=torch.float64))
        z = 0.5 * torch.randn(4, target.size, dtype=torch.float64)
        x, nudges = form.values(z), 1e-6 * torch.eye(target.size, dtype=torch.float64)
        jacobians = (form.values(z[:, None] + nudges) - form.values(z[:, None] - nudges)) / 2e-6
        expected = target.value(x, target.params) - jacobians.slogdet().logabsdet
        assert torch.allclose(form.target.value(z, target.params), expected, atol=1e-6)
        assert torch.allclose(form.elements(x).centred(form.centring), z)
        assert not torch.allclose(x, z)
    assert form.target.fallback is None


def test_sites_whose_density_is_not_plain_stay_centred():
    class Tilted(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value) + value

    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        pyro.sample("flat", dist.Normal(0.0, scale).mask(False))
        pyro.sample("tilted", Tilted(0.0, scale))
        with poutine.scale(scale=2.0):
            pyro.sample("scaled", dist.Normal(0.0, scale))
        with poutine.mask(mask=torch.tensor([True, False])):
            pyro.sample("masked", dist.Normal(torch.zeros(2), scale))
        plain = pyro.sample("plain", dist.Normal(0.0, scale))
        pyro.sample("y", dist.Normal(plain, 1.0), obs=torch.tensor(0.0))

    assert form_of(model)[1].sites == ["plain"]

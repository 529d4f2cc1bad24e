"""The effect of coaching on test scores in eight schools (Rubin, 1981), with its exact answer."""

import pyro
import pyro.distributions as dist
import torch

EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
LOG_TAU = torch.linspace(-10, 5, 1500)


def schools(errors, effects=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(errors)):
        # Non-centred, since the centred form has no mode for Laplace to stand on.
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("effect", dist.Normal(mu + tau * z, errors), obs=effects)


def true_masses():
    """The posterior mass at each point of `LOG_TAU`. Given tau, the effects are jointly normal."""
    tau = LOG_TAU.exp()
    covariance = torch.diag_embed(ERRORS**2 + tau[:, None] ** 2) + 5.0**2
    likelihood = dist.MultivariateNormal(torch.zeros(8), covariance).log_prob(EFFECTS)
    return (likelihood + dist.HalfCauchy(5.0).log_prob(tau) + LOG_TAU).softmax(0)


def true_tau_quantiles(levels):
    return LOG_TAU[torch.searchsorted(true_masses().cumsum(0), torch.tensor(levels))].exp()

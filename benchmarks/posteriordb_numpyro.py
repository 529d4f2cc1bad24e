"""The posteriordb models again, for NumPyro. They take the Pyro models' arguments."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints


def flat(name, support, *shape):
    return sample(name, dist.ImproperUniform(support, (), shape))


def normals(name, scale, x):
    return sample(name, dist.Normal(0.0, scale).expand([x.shape[1]]))


def flat_regression(x, y):
    mean = x @ flat("beta", constraints.real, x.shape[1])
    sample("y", dist.Normal(mean, flat("sigma", constraints.positive)), obs=y)


def kidiq(x, y):
    mean = x @ flat("beta", constraints.real, 3)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def sblrc(x, y):
    mean = x @ normals("beta", 10.0, x)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(10.0))), obs=y)


def ar_k(x, y):
    mean = sample("alpha", dist.Normal(0.0, 10.0)) + x @ normals("beta", 10.0, x)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def gauss_mix(y):
    mu = flat("mu", constraints.ordered_vector, 2)
    factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2.0).expand([2]))
    theta = sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def diamonds(x, y):
    mean = x @ normals("b", 1.0, x) + sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    sample("y", dist.Normal(mean, sigma), obs=y)


def eight_schools(sigma, y):
    mu, tau = sample("mu", dist.Normal(0.0, 5.0)), sample("tau", dist.HalfCauchy(5.0))
    theta = deterministic("theta", mu + tau * sample("z", dist.Normal(0.0, 1.0).expand([len(y)])))
    sample("y", dist.Normal(theta, sigma), obs=y)

"""Hierarchical, skewed and recurrent posteriors, written once for Pyro and for NumPyro.

A builder takes a backend `b` and the data, and returns a model of no arguments. The model returns
the quantities to score. `centred` changes the parameterisation, never the posterior.

Each model reads `hard/NAME.json` or `loops/NAME.json`, which holds `data`, and under `reference`
the `mean` and `sd` of each quantity.

The data of `horseshoe` (diabetes; Efron et al., 2004) and `separation` (Wisconsin
breast cancer; Wolberg et al., 1995) come from scikit-learn, and the rest from posteriordb.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyro
import torch

from benchmarks.timed_fit import worst


class Backend:
    """A probabilistic language `ppl`, with its array library `xp` and its maker of arrays."""

    def __init__(self, ppl, xp, array, centred):
        self.ppl, self.xp, self.array, self.centred = ppl, xp, array, centred
        self.dist, self.sample = ppl.distributions, ppl.sample

    def vector(self, name, prior, size):
        return self.sample(name, prior.expand([size]).to_event(1))

    def effects(self, name, size, loc, scale):
        with self.ppl.plate(f"{name}_plate", size):
            if self.centred:
                return self.sample(name, self.dist.Normal(loc, scale))
            return loc + scale * self.sample(f"{name}_raw", self.dist.Normal(0.0, 1.0))

    def observe(self, likelihood, y, name="y"):
        with self.ppl.plate(f"{name}_rows", len(y)):
            self.sample(name, likelihood, obs=y)

    def scan(self, step, state, rows):
        """The states that `step(state, row)` goes through: a Python loop, or JAX's own."""
        if self.xp is torch:
            return torch.stack([state := step(state, row) for row in rows])
        import jax

        return jax.lax.scan(lambda state, row: (step(state, row),) * 2, state, rows)[1]

    def floats(self, d, *keys):
        return [self.array(d[key], float) for key in keys]

    def indices(self, d, *keys):
        return [self.array(d[key], int) - 1 for key in keys]


def eight_schools(b, d):
    y, sigma = b.floats(d, "y", "sigma")

    def model():
        mu, tau = b.sample("mu", b.dist.Normal(0.0, 5.0)), b.sample("tau", b.dist.HalfCauchy(5.0))
        theta = b.effects("theta", 8, mu, tau)
        b.observe(b.dist.Normal(theta, sigma), y)
        return {"mu": mu, "tau": tau, "theta": theta}

    return model


def radon(b, d):
    (floor, y), (county,) = b.floats(d, "floor_measure", "log_radon"), b.indices(d, "county_idx")

    def model():
        z = {
            k: b.sample(k, b.dist.HalfNormal(1.0)) for k in ("sigma_y", "sigma_alpha", "sigma_beta")
        }
        z |= {k: b.sample(k, b.dist.Normal(0.0, 10.0)) for k in ("mu_alpha", "mu_beta")}
        z |= {k: b.effects(k, d["J"], z[f"mu_{k}"], z[f"sigma_{k}"]) for k in ("alpha", "beta")}
        b.observe(b.dist.Normal(z["alpha"][county] + floor * z["beta"][county], z["sigma_y"]), y)
        return z

    return model


def seeds(b, d):
    n, total, x1, x2 = b.floats(d, "n", "N", "x1", "x2")

    def model():
        alpha = b.vector("alpha", b.dist.Normal(0.0, 10.0), 4)
        sigma = b.sample("sigma", b.dist.HalfCauchy(1.0))
        plate = b.effects("b", d["I"], 0.0, sigma)
        logits = alpha[0] + alpha[1] * x1 + alpha[2] * x2 + alpha[3] * x1 * x2 + plate
        b.observe(b.dist.Binomial(total_count=total, logits=logits), n)
        return {"alpha": alpha, "sigma": sigma, "b": plate}

    return model


def irt(b, d):
    (y,) = b.floats(d, "y")

    def model():
        z = {k: b.sample(k, b.dist.HalfCauchy(2.0)) for k in ("sigma_theta", "sigma_a", "sigma_b")}
        z["mu_b"] = b.sample("mu_b", b.dist.Normal(0.0, 5.0))
        z["theta"] = b.effects("theta", d["J"], 0.0, z["sigma_theta"])
        z["log_a"] = b.effects("log_a", d["I"], 0.0, z["sigma_a"])
        z["b"] = b.effects("b", d["I"], z["mu_b"], z["sigma_b"])
        logits = b.xp.exp(z["log_a"])[:, None] * (z["theta"] - z["b"][:, None])
        b.observe(b.dist.Bernoulli(logits=logits.reshape(-1)), y.reshape(-1))
        return z

    return model


def rats(b, d):
    (x, y), (rat,) = b.floats(d, "x", "y"), b.indices(d, "rat")

    def model():
        z = {
            k: b.sample(k, b.dist.HalfNormal(50.0))
            for k in ("sigma_y", "sigma_alpha", "sigma_beta")
        }
        z |= {k: b.sample(k, b.dist.Normal(0.0, 100.0)) for k in ("mu_alpha", "mu_beta")}
        z |= {k: b.effects(k, d["N"], z[f"mu_{k}"], z[f"sigma_{k}"]) for k in ("alpha", "beta")}
        b.observe(
            b.dist.Normal(z["alpha"][rat] + z["beta"][rat] * (x - d["xbar"]), z["sigma_y"]), y
        )
        return z

    return model


def horseshoe(b, d):
    x, y = b.floats(d, "x", "y")

    def model():
        tau, sigma = (
            b.sample("tau", b.dist.HalfCauchy(0.1)),
            b.sample("sigma", b.dist.HalfNormal(1.0)),
        )
        local = b.vector("local", b.dist.HalfCauchy(1.0), x.shape[1])
        beta = b.effects("beta", x.shape[1], 0.0, tau * local)
        b.observe(b.dist.Normal(x @ beta, sigma), y)
        return {"log_tau": b.xp.log(tau), "sigma": sigma, "beta": beta}

    return model


def separation(b, d):
    x, y = b.floats(d, "x", "y")

    def model():
        beta = b.vector("beta", b.dist.Normal(0.0, 5.0), x.shape[1])
        b.observe(b.dist.Bernoulli(logits=x @ beta), y)
        return {"beta": beta}

    return model


def gp_poisson(b, d):
    x, y = b.floats(d, "x", "k")
    eye = b.array([[i == j for j in range(len(y))] for i in range(len(y))], float)

    def model():
        rho, alpha = (
            b.sample("rho", b.dist.Gamma(25.0, 4.0)),
            b.sample("alpha", b.dist.HalfNormal(2.0)),
        )
        kernel = b.xp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-4 * eye
        f = (
            alpha
            * b.xp.linalg.cholesky(kernel)
            @ b.vector("white", b.dist.Normal(0.0, 1.0), len(y))
        )
        b.observe(b.dist.Poisson(b.xp.exp(f)), y)
        return {"rho": rho, "alpha": alpha, "f": f}

    return model


def arma(b, d):
    (y,) = b.floats(d, "y")

    def model():
        mu = b.sample("mu", b.dist.Normal(0.0, 10.0))
        sigma = b.sample("sigma", b.dist.HalfCauchy(2.5))
        phi, theta = (b.sample(name, b.dist.Normal(0.0, 2.0)) for name in ("phi", "theta"))
        first = mu + phi * mu
        later = b.scan(lambda mean, seen: mu + phi * seen + theta * (seen - mean), first, y[:-1])
        b.observe(b.dist.Normal(b.xp.concatenate([first[None], later]), sigma), y)
        return {"mu": mu, "phi": phi, "theta": theta, "sigma": sigma}

    return model


def lotka_volterra(b, d):
    (y,), h = b.floats(d, "y"), 0.5
    prior = b.dist.Normal(b.array([1.0, 0.05] * 2, float), b.array([0.5, 0.05] * 2, float))

    def model():
        theta = b.sample("theta", b.dist.FoldedDistribution(prior).to_event(1))
        start = b.vector("z_init", b.dist.LogNormal(math.log(10), 1.0), 2)
        sigma = b.vector("sigma", b.dist.LogNormal(-1.0, 1.0), 2)

        def slope(z):
            prey, predators = theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]
            return b.xp.stack([prey * z[0], predators * z[1]])

        def year(z, _):
            for _ in range(2):
                k1 = slope(z)
                k2 = slope(z + h / 2 * k1)
                k3 = slope(z + h / 2 * k2)
                z = z + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(z + h * k3))
            return z

        path = b.xp.concatenate([start[None], b.scan(year, start, y[1:])])
        b.observe(b.dist.LogNormal(b.xp.log(path), sigma).to_event(1), y)
        return {"theta": theta, "z_init": start, "sigma": sigma}

    return model


LOOPS = (arma, lotka_volterra)
HIERARCHIES = (eight_schools, radon, seeds, irt, rats, horseshoe)
#: Each case's builder, and whether its effects are centred.
CASES = {
    **{
        f"{builder.__name__}, {form}": (builder, form == "centred")
        for builder in HIERARCHIES
        for form in ("centred", "non-centred")
    },
    **{builder.__name__: (builder, False) for builder in (separation, gp_poisson, *LOOPS)},
}


@dataclass(frozen=True)
class Case:
    name: str
    builder: Callable
    centred: bool
    data: dict
    reference: dict

    def model(self, dtype=torch.float32):
        """The Pyro model, which takes no arguments."""

        def array(values, kind):
            return torch.tensor(values, dtype=dtype if kind is float else torch.long)

        return self.builder(Backend(pyro, torch, array, self.centred), self.data)

    def numpyro_model(self):
        import jax.numpy as jnp
        import numpyro

        return self.builder(Backend(numpyro, jnp, jnp.array, self.centred), self.data)

    def quantities(self, draws):
        """What the model returns at each draw of its latents."""
        model = self.model()
        with pyro.validation_enabled(False):
            return torch.vmap(lambda one: pyro.condition(model, one)())(draws)

    def errors(self, quantities):
        """By quantity: the worst error of a mean in reference sds, the least and most sd ratio."""
        errors = {}
        for name, reference in self.reference.items():
            mean, sd = (torch.tensor(reference[key], dtype=torch.float64) for key in ("mean", "sd"))
            values = quantities[name].reshape(-1, len(sd)).double()
            shifts, ratios = (values.mean(0) - mean).abs() / sd, values.std(0) / sd
            errors[name] = shifts.max().item(), ratios.min().item(), ratios.max().item()
        return errors

    def guide_errors(self, guide, count=10_000):
        """The worst of `errors` over all quantities, for draws from any guide."""
        return worst(self.errors(self.quantities(guide.sample(count))).values())


def load(folder: Path, name: str) -> Case:
    """The case `name`, from a `--data` folder that holds `hard` and `loops`."""
    builder, centred = CASES[name]
    folder = folder / ("loops" if builder in LOOPS else "hard")
    content = json.loads((folder / f"{builder.__name__}.json").read_text())
    return Case(name, builder, centred, content["data"], content["reference"])

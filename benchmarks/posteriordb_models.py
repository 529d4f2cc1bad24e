"""Eight posteriors from posteriordb (github.com/stan-dev/posteriordb), as Pyro models."""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints


def flat(name, support, *shape):
    """A latent with a flat prior. The masked stand-in lets every method draw a starting value."""
    base = dist.Normal(0.0, 1.0) if support is constraints.real else dist.LogNormal(0.0, 1.0)
    return pyro.sample(name, base.expand(shape).to_event().mask(False))


def observe(mean, sigma, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def design(*columns):
    return torch.stack([torch.ones_like(columns[0]), *columns], dim=1)


def flat_regression(x, y):
    observe(x @ flat("beta", constraints.real, x.shape[1]), flat("sigma", constraints.positive), y)


def kidiq(x, y):
    beta = flat("beta", constraints.real, 3)
    observe(x @ beta, pyro.sample("sigma", dist.HalfCauchy(2.5)), y)


def sblrc(x, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    observe(x @ beta, pyro.sample("sigma", dist.HalfNormal(10.0)), y)


def ar_k(x, y):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    observe(alpha + x @ beta, pyro.sample("sigma", dist.HalfCauchy(2.5)), y)


def gauss_mix(y):
    ordered = dist.TransformedDistribution(
        dist.Normal(0.0, 1.0).expand([2]).to_event(1), dist.transforms.OrderedTransform()
    )
    mu = pyro.sample("mu", ordered.mask(False))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(torch.stack([theta, 1 - theta]))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def diamonds(x, y):
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    observe(intercept + x @ b, sigma, y)


def eight_schools(sigma, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def _lags(d):
    order, y = int(d["K"]), d["y"]
    return torch.stack([y[order - k : -k] for k in range(1, order + 1)], dim=1), y[order:]


_MESQUITE = ("diam1", "diam2", "canopy_height", "total_height", "density")
POSTERIORS = {
    "kidiq-kidscore_momhsiq": (kidiq, lambda d: (design(d["mom_hs"], d["mom_iq"]), d["kid_score"])),
    "earnings-logearn_interaction": (
        flat_regression,
        lambda d: (design(d["height"], d["male"], d["height"] * d["male"]), d["earn"].log()),
    ),
    "mesquite-logmesquite": (
        flat_regression,
        lambda d: (design(*(d[name].log() for name in _MESQUITE), d["group"]), d["weight"].log()),
    ),
    "sblrc-blr": (sblrc, lambda d: (d["X"], d["y"])),
    "arK-arK": (ar_k, _lags),
    "low_dim_gauss_mix-low_dim_gauss_mix": (gauss_mix, lambda d: (d["y"],)),
    "diamonds-diamonds": (diamonds, lambda d: (d["X"][:, 1:] - d["X"][:, 1:].mean(0), d["Y"])),
    "eight_schools-eight_schools_noncentered": (eight_schools, lambda d: (d["sigma"], d["y"])),
}


@dataclass(frozen=True)
class Posterior:
    name: str
    model: Callable
    args: tuple
    parameters: list[str]
    mean: torch.Tensor
    sd: torch.Tensor

    def errors(self, draws):
        """The worst error of a mean in reference sds, and the least and greatest ratio of sds."""
        sites = dict.fromkeys(name.partition("[")[0] for name in self.parameters)
        table = torch.cat(
            [
                draws[site].flatten(1) if draws[site].dim() > 1 else draws[site][:, None]
                for site in sites
            ],
            dim=1,
        ).double()
        ratios = table.std(0) / self.sd
        return (
            ((table.mean(0) - self.mean).abs() / self.sd).max().item(),
            ratios.min().item(),
            ratios.max().item(),
        )


def load(folder: Path, name: str) -> Posterior:
    """From `NAME.json` with keys data and reference, or from a checkout of posteriordb."""
    if (folder / f"{name}.json").exists():
        content = json.loads((folder / f"{name}.json").read_text())
        data, reference = content["data"], content["reference"]
    else:
        data, reference = _from_checkout(folder / "posterior_database", name)
    model, arguments = POSTERIORS[name]
    args = arguments({key: torch.tensor(value, dtype=torch.float32) for key, value in data.items()})
    mean, sd = (torch.tensor(reference[key], dtype=torch.float64) for key in ("mean", "sd"))
    return Posterior(name.partition("-")[0], model, args, reference["parameters"], mean, sd)


def _from_checkout(database: Path, name: str):
    def unzipped(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(archive.namelist()[0]))

    data = unzipped(database / "data" / "data" / f"{name.partition('-')[0]}.json.zip")
    chains = unzipped(database / "reference_posteriors" / "draws" / "draws" / f"{name}.json.zip")
    draws = torch.cat([torch.tensor(list(c.values()), dtype=torch.float64) for c in chains], dim=1)
    moments = {"mean": draws.mean(1).tolist(), "sd": draws.std(1).tolist()}
    return data, {"parameters": list(chains[0]), **moments}

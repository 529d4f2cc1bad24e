"""Hierarchical models with 1,000 or more latents, against their exact posteriors."""

import argparse
from functools import partial

import pyro
import pyro.distributions as dist
import torch

from benchmarks.markdown import markdown
from benchmarks.timed_fit import timed
from pyro_swag import AutoSWAG, FastPredictive

GROUPS = 1000


def varying_intercepts(centred, group, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau, sigma = (pyro.sample(name, dist.HalfNormal(2.0)) for name in ("tau", "sigma"))
    with pyro.plate("groups", GROUPS):
        if centred:
            theta = pyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(theta[group], sigma), obs=y)


def intercepts_problem(centred):
    """Given the two scales all is Gaussian, so quadrature over them gives the exact posterior."""
    sizes = torch.randint(1, 9, (GROUPS,))
    group = torch.arange(GROUPS).repeat_interleave(sizes)
    y = (2 + 0.8 * torch.randn(GROUPS))[group] + torch.randn(len(group))
    means = group.bincount(y.double()) / sizes
    within = (y - means[group]).square().sum()
    tau, sigma = (
        torch.cartesian_prod(torch.linspace(0.6, 1.0, 60), torch.linspace(0.9, 1.1, 40))
        .double()
        .T[..., None]
    )
    spread = tau**2 + sigma**2 / sizes
    precision = (1 / spread).sum(1, keepdim=True) + 1 / 25
    mu = (means / spread).sum(1, keepdim=True) / precision
    log_weights = (
        -0.5 * (spread.log() + means**2 / spread).sum(1, keepdim=True)
        + 0.5 * (mu**2 * precision - precision.log())
        - (len(y) - GROUPS) * sigma.log()
        - within / (2 * sigma**2)
        - (tau**2 + sigma**2) / 8
    )
    weights, pooling = log_weights.softmax(0), 1 - tau**2 / spread
    conditional = {
        "mu": (mu, 1 / precision),
        "tau": (tau, 0.0),
        "sigma": (sigma, 0.0),
        "theta": (means + pooling * (mu - means), pooling * tau**2 + pooling**2 / precision),
    }
    exact = {}
    for name, (mean, variance) in conditional.items():
        overall = (weights * mean).sum(0)
        exact[name] = overall, (weights * (variance + (mean - overall) ** 2)).sum(0).sqrt()
    return partial(varying_intercepts, centred), (group, y), exact


def varying_slopes(x, y):
    mu = pyro.sample("mu", dist.Normal(torch.zeros(2), 5.0).to_event(1))
    with pyro.plate("groups", len(x)):
        theta = pyro.sample("theta", dist.Normal(mu, 1.0).to_event(1))
        pyro.sample("y", dist.Normal(theta[:, :1] + theta[:, 1:] * x, 1.0).to_event(1), obs=y)


def slopes_problem():
    """Uncentred inputs correlate each group's two latents, in 600 ways that rank 20 cannot hold."""
    groups = 600
    x = 1.5 + torch.randn(groups, 6)
    y = (1 + torch.randn(groups, 1)) + (torch.randn(groups, 1) - 1) * x + torch.randn(groups, 6)
    design = torch.stack([torch.ones_like(x), x], dim=-1).double()
    differences = torch.cat(
        [-torch.eye(2).repeat(groups, 1), torch.eye(2 * groups)], dim=1
    ).double()
    precision = differences.T @ differences + torch.block_diag(
        torch.eye(2) / 25, *(design.mT @ design)
    )
    covariance = precision.inverse()
    mean = covariance[:, 2:] @ (design.mT @ y.double()[..., None]).reshape(-1)
    sd = covariance.diagonal().sqrt()
    return varying_slopes, (x, y), {"mu": (mean[:2], sd[:2]), "theta": (mean[2:], sd[2:])}


PROBLEMS = {
    "intercepts, centred": partial(intercepts_problem, True),
    "intercepts, non-centred": partial(intercepts_problem, False),
    "intercepts and slopes": slopes_problem,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    torch.set_num_threads(1)
    rows = []
    for name, make in PROBLEMS.items():
        for seed in range(parser.parse_args().seeds):
            pyro.set_rng_seed(seed)
            model, args, exact = make()
            guide, seconds, _ = timed(seed, AutoSWAG(model, progress=False).fit, *args)
            draws = FastPredictive(model, None, guide, 4000, list(exact))(*args)
            draws = {site: values.reshape(4000, -1) for site, values in draws.items()}
            ratios = {site: draws[site].std(0) / sd for site, (_, sd) in exact.items()}
            errors = [(draws[site].mean(0) - mean).abs() / sd for site, (mean, sd) in exact.items()]
            shared = torch.cat([ratio for site, ratio in ratios.items() if site != "theta"])
            rows.append(
                {
                    "model": name,
                    "latents": guide.latent_dim,
                    "seed": seed,
                    "median sd ratio": f"{torch.cat([*ratios.values()]).median():.2f}",
                    "groups' sd ratios": f"{ratios['theta'].min():.2f}–{ratios['theta'].max():.2f}",
                    "hyperparameters'": f"{shared.min():.2f}–{shared.max():.2f}",
                    "worst mean error": f"{torch.cat(errors).max():.2f}",
                    "source": guide.report.source,
                    "verdict": guide.report.verdict,
                    "seconds": f"{seconds:.0f}",
                }
            )
            print(*rows[-1].values(), sep=" | ", flush=True)
    print(markdown(rows))


if __name__ == "__main__":
    main()

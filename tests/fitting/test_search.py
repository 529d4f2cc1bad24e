"""The search for modes, and what a fit makes of those that it finds."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_value

from pyro_swag import AutoSWAG, SWAGWarning
from pyro_swag.fitting.curvature import minimise
from pyro_swag.fitting.monitor import Monitor
from pyro_swag.fitting.search import search
from pyro_swag.fitting.statistical import highest_mode
from tests.fitting.stages import seeded, target_of
from tests.scenarios import QUICK, conjugate, regression

DATA = conjugate()


def test_each_row_of_lbfgs_finds_its_own_minimum_and_backs_away_from_nan():
    centres = torch.tensor([[1.0], [-2.0], [0.5]], dtype=torch.float64)

    def valleys(points):
        x, y = points.requires_grad_().split(1, 1)
        losses = ((x - centres) ** 2 + 20 * (y - x**2) ** 2 + 0 * (3 - x.abs()).log()).sum(1)
        return losses.detach(), torch.autograd.grad(losses.sum(), points)[0]

    found, gains = minimise(lambda p: valleys(p.clone()), 0 * centres.expand(3, 2), 100, 1e-12)
    torch.testing.assert_close(found, torch.cat([centres, centres**2], 1), atol=1e-4, rtol=0)
    torch.testing.assert_close(gains, centres[:, 0] ** 2)


def test_the_highest_mode_of_a_regression_is_its_mean():
    mode, _, is_reached = highest_mode(target_of(regression, DATA.x, DATA.y), seeded(), Monitor())
    assert is_reached and ((mode - DATA.mean).abs() / DATA.sd).max() < 0.01


def test_no_trajectory_sinks_into_a_funnel():
    def model():
        log_scale = pyro.sample("log scale", dist.Normal(0.0, 2.0))
        with pyro.plate("groups", 12):
            effects = pyro.sample("effects", dist.Normal(0.0, log_scale.exp()))
            pyro.sample("y", dist.Normal(effects, 1.0), obs=torch.linspace(-2, 2, 12))

    # The density is highest at a log scale of −48, and the mass lies around −0.7.
    ends, _ = search(target_of(model), seeded(), Monitor())
    assert len(ends.rows) == 1 and -1.5 < ends.rows[0, 0] < 0.5


def chirp(t, y):
    rate = pyro.sample("rate", dist.LogNormal(0.0, 0.6))
    with pyro.plate("rows", len(t)):
        pyro.sample("y", dist.Normal(torch.cos(rate * t), 0.3), obs=y)


def test_a_mode_of_no_mass_is_left_even_if_the_fit_starts_there():
    t = torch.linspace(0, 8, 50)
    data, start = (t, torch.cos(2.1 * t)), init_to_value(values={"rate": torch.tensor(1.15)})
    guide = AutoSWAG(chirp, init_loc_fn=start, **QUICK).fit(*data)
    assert guide.median()["rate"].item() == pytest.approx(2.1, abs=0.005)
    assert guide.report.source == "gaussian" and guide.report.verdict == "passed"
    alone = AutoSWAG(chirp, init_loc_fn=start, restarts=0, check=False, **QUICK).fit(*data)
    assert alone.median()["rate"] < 1.5
    assert alone.calibrate(*data).median()["rate"] < 1.5  # It keeps to one trajectory too.


@pytest.mark.parametrize("seed", range(2))
def test_a_peak_too_sharp_for_any_trajectory_is_found_by_leaps(seed):
    t = 100 * torch.rand(100)
    y = torch.sin(3.1 * t - 0.5) + 0.3 * torch.randn(100)

    def model():
        size, noise = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("size", "noise"))
        rate = pyro.sample("rate", dist.Uniform(0.5, 4.0))
        wave = size * torch.sin(rate * t + pyro.sample("phase", dist.Normal(0.0, 1.0)))
        pyro.sample("y", dist.Normal(wave, noise).to_event(1), obs=y)

    target = target_of(model)
    ends, _ = search(target, seeded(seed), Monitor())
    best = target.latents.constrain(ends.rows[0].float())
    assert best["rate"].item() == pytest.approx(3.1, abs=0.01)


def test_a_model_with_a_parameter_keeps_both_of_its_modes():
    def model():
        noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        z = pyro.sample("z", dist.Normal(1.0, 2.0))
        with pyro.plate("rows", 20):
            pyro.sample("y", dist.Normal(z**2, noise), obs=torch.linspace(3, 5, 20))

    guide = AutoSWAG(model, **QUICK).fit()
    assert guide.report.mode_weights == pytest.approx([0.731, 0.269], abs=0.01)


def mixed(parts, weights):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 4.0))
        mixture = dist.MixtureSameFamily(dist.Categorical(torch.tensor(weights)), parts)
        pyro.factor("shape", mixture.log_prob(x) - dist.Normal(0.0, 4.0).log_prob(x))

    return model


def test_modes_are_weighted_by_mass_and_not_by_height():
    parts = dist.Normal(torch.tensor([-3.0, 2.0]), torch.tensor([0.1, 0.5]))
    guide = AutoSWAG(mixed(parts, [0.2, 0.8]), **QUICK).fit()
    report = guide.report
    assert report.source == "mixture" and report.verdict == "passed"
    assert report.mode_weights == pytest.approx([0.8, 0.2], abs=0.01)
    assert report.log_evidence == pytest.approx(0, abs=0.02)
    assert (guide.sample(4000)["x"] < 0).float().mean().item() == pytest.approx(0.2, abs=0.01)
    main = guide.variant("gaussian")
    assert main.sample(500)["x"].min() > -1 and main.report.trusted is False
    assert guide.get_posterior().stddev.item() == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize("gap, num_modes", [(12.0, 2), (1.8, 1)])
def test_chains_run_in_each_mode_unless_they_can_pass_between(gap, num_modes):
    parts = dist.Gumbel(torch.tensor([-gap / 2, gap / 2]), torch.tensor(0.3), validate_args=False)
    guide = AutoSWAG(mixed(parts, [0.3, 0.7]), **QUICK).fit()
    assert guide.report.verdict == "converged" and len(guide.report.mode_weights) == num_modes
    draws = guide.sample(4000)["x"]
    assert (draws > 0.2).float().mean().item() == pytest.approx(0.7, abs=0.06 / num_modes)
    if num_modes == 2:
        assert draws[draws > 0].std().item() == pytest.approx(0.3 * math.pi / 6**0.5, rel=0.15)


def test_modes_that_relabel_a_mixture_are_served_once():
    y = torch.cat([torch.randn(80) - 4, torch.randn(160) + 3])

    def model():
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        means = pyro.sample("means", dist.Normal(torch.zeros(2), 5.0).to_event(1))
        kinds = dist.Categorical(torch.stack([share, 1 - share]))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MixtureSameFamily(kinds, dist.Normal(means, 1.0)), obs=y)

    guide = AutoSWAG(model, **QUICK).fit()
    assert guide.report.relabellings == 1 and "labels" in str(guide.report)
    means = guide.sample(2000)["means"]
    expected = torch.stack([y[:80].mean(), y[80:].mean()])
    torch.testing.assert_close(means.mean(0).sort().values, expected, atol=0.02, rtol=0)
    assert means.std(0).max().item() == pytest.approx(80**-0.5, rel=0.1)


def test_more_modes_than_a_guide_keeps_are_not_vouched_for():
    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(5), 2.0).to_event(1))
        pyro.sample("y", dist.Normal(x**2, 0.1).to_event(1), obs=torch.arange(2.0, 7.0))

    with pytest.warns(SWAGWarning, match="more modes"):
        guide = AutoSWAG(model, check=False, **QUICK).fit()
    assert guide.report.verdict == "suspect" and guide.report.suspect("x") is True


def test_trajectories_that_explode_are_dropped():
    y = torch.randn(40)

    def model():
        """Beyond ±1 the recurrence grows without bound, and overflows from about ±9."""
        weight, error, errors = pyro.sample("weight", dist.Normal(0.0, 20.0)), 0.0, []
        for value in y:
            errors.append(error := value - weight * error)
        pyro.factor("y", -torch.stack(errors).square().sum() / 2)

    grid, error, total = torch.linspace(-1, 1, 2001), 0.0, 0.0
    for value in y:
        error = value - grid * error
        total = total + error**2
    masses = (-total / 2).softmax(0)
    sd = (masses @ grid**2 - (masses @ grid) ** 2).sqrt()
    draws = AutoSWAG(model, **QUICK).fit().sample(4000)["weight"]
    assert abs(draws.mean() - masses @ grid) < 0.2 * sd and abs(draws.std() / sd - 1) < 0.15


def test_the_global_seed_repeats_a_fit():
    def fit(seed):
        pyro.set_rng_seed(seed)
        return AutoSWAG(regression, **QUICK).fit(DATA.x, DATA.y, batch_size=50).moments.mean

    assert torch.equal(fit(3), fit(3)) and not torch.equal(fit(3), fit(4))


@pytest.mark.filterwarnings("ignore:The model is not defined at")
def test_points_where_a_cholesky_factor_fails_are_rejected():
    y = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.98], [0.98, 1]])).sample([400])

    def model():
        r = pyro.sample("r", dist.Normal(0.0, 0.3))
        root = torch.linalg.cholesky(torch.eye(2) + r * (1 - torch.eye(2)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), scale_tril=root), obs=y)

    grid = torch.linspace(0.96, 0.995, 2000).double()[:, None]
    squares = y.square().sum(1) - 2 * grid * y.prod(1)
    log_density = -0.5 * ((1 - grid**2).log() + squares / (1 - grid**2)).sum(1, keepdim=True)
    weights = (log_density - grid**2 / 0.18).softmax(0)
    mean = (weights * grid).sum()
    sd = (weights * (grid - mean) ** 2).sum().sqrt()
    posterior = AutoSWAG(model, **QUICK).fit().get_posterior()
    assert abs(posterior.mean - mean) < 0.1 * sd and abs(posterior.stddev / sd - 1) < 0.05

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

from pyro_swag import AutoSWAG, SWAGWarning
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.fitting.check import SUMS, check, needs_float64
from pyro_swag.fitting.monitor import Monitor
from pyro_swag.models.target import Target
from tests.fitting.stages import seeded, target_of


def two_sites(y):
    """Every element's posterior is N(y / 2, 1/2)."""
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    b = pyro.sample("b", dist.Normal(torch.zeros(len(y) - 1), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(torch.cat([a[None], b]), 1.0).to_event(1), obs=y)


def checked(target, loc, scale):
    gaussian = LowRankGaussian.diagonal(torch.as_tensor(loc), torch.as_tensor(scale))
    return check(target, gaussian, target.params, seeded(), Monitor())


def suspects(errors):
    return [name for name, found in errors.items() if found.is_suspect and name != SUMS]


def with_error(size, shift, ratio, model=two_sites):
    """The check of a Gaussian that is exact but for the last element of b."""
    y = torch.randn(size)
    loc, scale = y / 2, torch.full_like(y, 0.5**0.5)
    loc[-1] += shift * scale[-1]
    scale[-1] *= ratio
    return checked(target_of(model, y), loc, scale)


@pytest.mark.parametrize("size", [3, 3000])
def test_an_exact_gaussian_passes_after_a_few_gradients(size, monkeypatch):
    calls, original = [], Target.value_and_grad
    monkeypatch.setattr(Target, "value_and_grad", lambda *a: calls.append(1) or original(*a))
    info = with_error(size, 0.0, 1.0)
    assert not any(found.is_suspect for found in info.values()) and len(calls) < 80
    assert [info["b"].shift, info["b"].ratio] == pytest.approx([0, 1], abs=0.01)


@pytest.mark.parametrize(
    "size, shift, ratio", [(3, 0.22, 1), (3, 0, 0.83), (3, 0, 1.18), (3, 2, 1), (500, 0, 0.8)]
)
def test_an_error_is_found_and_measured(size, shift, ratio):
    info = with_error(size, shift, ratio)
    assert suspects(info) == ["b"]
    assert [info["b"].shift, info["b"].ratio] == pytest.approx([shift, ratio], rel=0.1, abs=0.05)


def test_a_small_error_passes():
    assert not any(found.is_suspect for found in with_error(3, 0.1, 0.92).values())


def test_a_hidden_site_is_not_judged():
    info = with_error(3, 2.0, 1.0, poutine.block(two_sites, hide=["b"]))
    assert suspects(info) == [] and list(info) == ["a"]


def test_the_constrained_values_are_judged():
    def model():
        pyro.sample("rate", dist.Exponential(1.0))
        pyro.sample("factor", dist.LKJCholesky(2, 10.0))  # Two of its entries are constants.
        pyro.factor("none", torch.zeros(()))

    # The logarithm's own mean and sd, with which the rate has an sd of 2.6 and not 1.
    info = checked(target_of(model), [-0.5772, 0.0], [math.pi / 6**0.5, 0.22])
    assert info["rate"].is_suspect and info["factor"].severity < 3 and info["rate"].ratio > 1.6


def test_sums_are_judged_where_every_marginal_is_right():
    pair = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, -0.8], [-0.8, 1.0]]))

    def model():
        pyro.sample("z", pair.expand([30]).to_event(1))
        pyro.factor("none", torch.zeros(()))

    errors = checked(target_of(model), [0.0] * 60, [1.0] * 60)
    assert errors[SUMS].is_suspect and errors[SUMS].ratio == pytest.approx(0.2**-0.5, rel=0.25)


def test_a_deterministic_site_is_judged():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.deterministic("cube", z**3)
        pyro.factor("none", torch.zeros(()))

    errors = checked(target_of(model), [0.0], [0.9])
    assert suspects(errors) == ["cube"] and errors["cube"].ratio == pytest.approx(0.9**3, abs=0.06)


def test_chains_that_cannot_move_pass_nothing():
    def ridge():
        x = pyro.sample("x", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.factor("wall", torch.where(x.sum() > 100, 0.0, -1e4 * (1e4 * x).sin().square().sum()))

    assert checked(target_of(ridge), [0.0, 0.0], [1.0, 1.0]) is None


@pytest.mark.parametrize("count, is_rough", [(50.0, False), (3e6, True), (4e7, True)])
def test_rounding_that_would_mislead_the_chains_is_noticed(count, is_rough):
    def model():
        rate = pyro.sample("rate", dist.LogNormal(0.0, 10.0))
        pyro.sample("y", dist.Poisson(count * rate), obs=torch.tensor(count))

    target = target_of(model)
    gaussian = LowRankGaussian.diagonal(torch.zeros(1), torch.full((1,), count**-0.5))
    assert needs_float64(target, gaussian, target.params, seeded()) == is_rough


@pytest.mark.filterwarnings("ignore:The model's log density is random")
def test_a_random_model_is_marked_unchecked_and_so_is_any_on_request():
    def noisy(y):
        two_sites(torch.nn.functional.dropout(y, 0.1))

    for model, options in ((noisy, {}), (two_sites, {"check": False})):
        guide = AutoSWAG(model, progress=False, num_snapshots=5, **options).fit(torch.randn(8))
        assert guide.report.verdict == guide.report.suspect("a") == "unchecked"


def test_a_latent_that_no_gradient_reaches_is_found_with_one_warning():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean.detach(), 1.0).expand([100]).to_event(1), obs=y)

    with pytest.warns(SWAGWarning, match=r"'mean' has about .* true sd.*guide.correct") as caught:
        report = AutoSWAG(model, correct=False, progress=False).fit(1 + torch.randn(100)).report
    assert len(caught) == 1 and report.suspect_sites == ["mean"] and report.source == "gaussian"

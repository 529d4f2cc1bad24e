import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

from pyro_swag import AutoSWAG, SWAGWarning
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.fitting.check import check, check_warning
from pyro_swag.fitting.report import FitReport
from pyro_swag.models.target import Target
from tests.fitting.stages import run_stage, target_of


def two_sites(y):
    """Every element's posterior is N(y / 2, 1/2)."""
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    b = pyro.sample("b", dist.Normal(torch.zeros(len(y) - 1), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(torch.cat([a[None], b]), 1.0).to_event(1), obs=y)


def checked(target, loc, scale, **options):
    gaussian = LowRankGaussian.diagonal(torch.as_tensor(loc), torch.as_tensor(scale))
    return run_stage(check, target, {"gaussian": gaussian}, **options)[1]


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
    assert info["checked"] and not info["suspect_sites"] and len(calls) < 80
    assert info["site_errors"]["b"] == pytest.approx([0, 1], abs=0.01)


@pytest.mark.parametrize(
    "size, shift, ratio", [(3, 0.36, 1), (3, 0, 0.74), (3, 0, 1.34), (3, 8, 1), (500, 0, 0.74)]
)
def test_an_error_is_found_and_measured(size, shift, ratio):
    info = with_error(size, shift, ratio)
    assert info["suspect_sites"] == ["b"]
    assert info["site_errors"]["b"] == pytest.approx([shift, ratio], rel=0.08, abs=0.05)


def test_a_small_error_passes():
    assert with_error(3, 0.1, 0.92)["suspect_sites"] == []


def test_a_hidden_site_is_not_judged():
    info = with_error(3, 2.0, 1.0, poutine.block(two_sites, hide=["b"]))
    assert info["suspect_sites"] == [] and list(info["site_errors"]) == ["a"]


def test_the_constrained_values_are_judged():
    def model():
        pyro.sample("rate", dist.Exponential(1.0))
        pyro.sample("factor", dist.LKJCholesky(2, 10.0))  # Two of its entries are constants.
        pyro.factor("none", torch.zeros(()))

    # The logarithm's own mean and sd, with which the rate has an sd of 2.6 and not 1.
    info = checked(target_of(model), [-0.5772, 0.0], [math.pi / 6**0.5, 0.22])
    assert info["suspect_sites"] == ["rate"] and info["site_errors"]["rate"][1] > 1.6


def test_chains_that_cannot_move_pass_nothing():
    def ridge():
        x = pyro.sample("x", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.factor("wall", torch.where(x.sum() > 100, 0.0, -1e4 * (1e4 * x).sin().square().sum()))

    info = checked(target_of(ridge), [0.0, 0.0], [1.0, 1.0])
    assert info == {"checked": False}
    assert "could not be checked" in check_warning(FitReport(True, **info))


def test_a_random_model_is_not_checked_and_neither_is_any_on_request():
    def noisy(y):
        two_sites(torch.nn.functional.dropout(y))

    assert not checked(target_of(noisy, torch.randn(50)), [0.0] * 50, [1.0] * 50)["checked"]
    target = target_of(two_sites, torch.zeros(2))
    assert not checked(target, [0.0, 0.0], [1.0, 1.0], check=False)["checked"]


def test_a_fit_warns_once_of_a_latent_that_no_gradient_reaches():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean.detach(), 1.0).expand([100]).to_event(1), obs=y)

    with pytest.warns(SWAGWarning, match=r"'mean' has about .* true sd.*guide.correct") as caught:
        report = AutoSWAG(model, progress=False).fit(1 + torch.randn(100)).report
    assert len(caught) == 1 and report.suspect_sites == ["mean"]

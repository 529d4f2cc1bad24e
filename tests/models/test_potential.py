"""A traced model must equal the eager one, and freeze nothing."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model

from pyro_swag import AutoSWAG, SWAGWarning
from pyro_swag.fitting.problem import Problem
from pyro_swag.models.calls import Call
from pyro_swag.models.initialization import init_near_prior
from tests.scenarios import QUICK


def potential_of(model, *args):
    return Problem.of(model, init_near_prior, args, {}).potential


@torch.no_grad()
def gradients_at_zero(potential, count=30):
    calls = potential.data.stream()
    return torch.cat([potential.gradient(torch.zeros(1), next(calls)) for _ in range(count)])


def mean_of(values):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(z, 1.0).expand(values.shape).to_event(), obs=values)


def test_the_potential_equals_that_of_pyros_mcmc():
    def model(y):
        scale = pyro.sample("scale", dist.HalfCauchy(2.0))
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        loc = torch.zeros(3)
        loc[1:] += shares[:2]  # In-place writes to a constant must not be folded away.
        loc.mul_(2)
        with pyro.plate("rows", 3), pyro.poutine.mask(mask=torch.tensor([True, True, False])):
            pyro.sample("y", dist.StudentT(4.0, loc, scale), obs=y)

    y, points = torch.randn(3), torch.randn(6, 3)
    reference = initialize_model(model, (y,))[1]
    potential = potential_of(model, y)
    for rows in (points, points[:1], points[1:2], points[2:3]):
        losses, gradients = potential.full(rows)
        variables = rows.clone().requires_grad_()
        expected = torch.stack([reference({"scale": v[0], "shares": v[1:]}) for v in variables])
        assert torch.allclose(losses.float(), expected, atol=1e-4)
        assert torch.allclose(
            gradients.float(), torch.autograd.grad(expected.sum(), variables)[0], atol=1e-4
        )
    assert potential.fallback is None


def test_vectorised_gradients_equal_single_ones():
    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("counts", dist.Multinomial(3, shares), obs=torch.tensor([0.0, 1, 2]))
        pyro.sample("wait", dist.NegativeBinomial(3.0, logits=shares[0]), obs=torch.tensor(2.0))

    potential, points = potential_of(model), torch.randn(5, 2)
    singles = torch.cat([potential.full(point[None])[1] for point in points])
    assert torch.allclose(potential.full(points)[1], singles, atol=1e-5)


def test_subsample_indices_are_not_frozen():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 10_000, subsample_size=5000) as rows:
            pyro.sample("y", dist.Normal(z, 1.0), obs=rows.float())

    potential = potential_of(model)
    assert len(gradients_at_zero(potential).unique()) == 30 and potential.fallback is None


def test_dropout_masks_are_not_frozen():
    values = torch.randn(50)
    with pytest.warns(SWAGWarning, match="random"):
        potential = potential_of(lambda: mean_of(torch.nn.functional.dropout(values)))
    assert len(gradients_at_zero(potential).unique()) == 30 and potential.fallback is None


def test_randomness_from_outside_torch_stops_the_tracing():
    generator = np.random.default_rng(0)
    with pytest.warns(SWAGWarning, match="random"):
        potential = potential_of(lambda: mean_of(torch.tensor(generator.normal(size=3)).float()))
    assert len(gradients_at_zero(potential).unique()) == 30 and "freeze" in potential.fallback


@torch.no_grad()
def test_data_are_not_frozen_whether_passed_or_closed_over():
    offset = torch.zeros(2)
    potential = potential_of(lambda y, gain: mean_of(gain * y + offset), torch.zeros(2), 1)
    for step in range(8):
        offset.fill_(step)
        call = Call((torch.full((2,), 10.0 * step), 1 + step % 2), {})
        expected = -2 * (10 * step * (1 + step % 2) + step)
        assert potential.gradient(torch.zeros(1), call).item() == expected
    assert potential.fallback is None


def test_control_flow_falls_back_visibly_and_is_still_right():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z if z > 0 else z * 1.0, 1.0), obs=torch.tensor(1.0))

    guide = AutoSWAG(model, **QUICK).fit()
    assert "cannot be traced" in guide.report.fallback and "not traced" in str(guide.report)
    assert guide.loc.item() == pytest.approx(0.5, abs=1e-3)
    assert guide.get_posterior().variance.item() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(
    "prior",
    [dist.Normal(0.0, 1e6), dist.Gamma(1e-3, 1e-3), dist.HalfCauchy(1e4), dist.Beta(0.1, 0.1)],
)
def test_vague_priors_start_at_a_moderate_value(prior):
    starts = torch.stack([init_near_prior({"fn": prior, "infer": {}}) for _ in range(20)])
    assert prior.log_prob(starts).isfinite().all()
    assert torch.distributions.biject_to(prior.support).inv(starts).abs().median() < 12


def test_operations_that_vmap_loops_over_print_nothing(capfd):
    def hidden_markov(y):
        rows = pyro.sample("rows", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        emissions = dist.Normal(torch.tensor([-1.0, 1.0]), 1.0)
        pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), rows.log(), emissions), obs=y)

    potential, points = potential_of(hidden_markov, torch.randn(4)), torch.randn(5, 2)
    expected = torch.stack([potential.value(point) for point in points])
    torch.testing.assert_close(potential.full(points)[0].float(), expected)
    assert capfd.readouterr().err == ""

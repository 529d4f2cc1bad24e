import pyro
import pytest
import torch
from scipy.linalg import solve_discrete_lyapunov

from pyro_swag import AutoSWAG
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.core.moments import RunningMoments
from pyro_swag.fitting.monitor import Monitor
from pyro_swag.fitting.options import FitOptions
from pyro_swag.fitting.snapshots import ConstantRate, Descent, Walk, automatic_rule, mandt_rates
from tests.fitting.stages import seeded, target_of
from tests.scenarios import NOISE, conjugate, regression

DATA = conjugate()


def descent(target, seed=0, **options):
    return Descent(target, FitOptions(**options), seeded(seed), Monitor())


def walk_from(target, points):
    return Walk(points.float(), target.params, moments=RunningMoments(target.latents.layout, 20))


def exact(data):
    return LowRankGaussian.from_root(data.mean, torch.linalg.cholesky(data.covariance))


def test_the_warm_up_takes_the_users_steps_and_leaves_the_target_as_it_was():
    target = target_of(regression, DATA.x, DATA.y)
    start = target.start.clone()
    steered = descent(target, optim=pyro.optim.SGD({"lr": 1e-4}), warmup_steps=7)
    walk = steered.warm_up(Walk(target.start[None], target.params))
    contraction = (torch.eye(3) - 1e-4 * DATA.covariance.inverse()).matrix_power(7)
    expected = DATA.mean + contraction @ (start - DATA.mean)
    assert walk.step == 7 and torch.allclose(walk.points.double(), expected, atol=1e-4)
    assert torch.equal(target.start, start)


def test_a_scheduler_runs_on_through_both_phases():
    rates = []

    class Recording(torch.optim.SGD):
        def step(self, closure=None):
            rates.append(self.param_groups[0]["lr"])
            return super().step(closure)

    settings = {"optimizer": Recording, "optim_args": {"lr": 1e-4}, "step_size": 10, "gamma": 0.5}
    options = {"warmup_steps": 25, "num_snapshots": 3, "calibrate": False, "progress": False}
    AutoSWAG(regression, optim=pyro.optim.StepLR(settings), **options).fit(DATA.x, DATA.y)
    assert len(rates) > 40
    assert rates == pytest.approx([1e-4 / 2 ** (step // 10) for step in range(len(rates))])


def test_collection_draws_only_from_its_generator_and_adds_to_a_copy():
    target = target_of(regression, DATA.x, DATA.y)
    at_mode, before = walk_from(target, DATA.mean.expand(2, -1)), torch.get_rng_state()
    first, again, other = (
        descent(target, seed, num_snapshots=5).collect(at_mode, exact(DATA)) for seed in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first.points, again.points) and not torch.equal(first.points, other.points)
    longer = descent(target, num_snapshots=8).collect(first, exact(DATA))
    assert (first.moments.count, longer.moments.count) == (5, 8)


def test_rates_are_the_papers_on_the_mean_loss():
    rows, batch, per_example = 1000, 10, torch.tensor([1.0, 3.0])
    variances = rows**2 * per_example / batch
    assert torch.allclose(rows * mandt_rates(variances, True), 2 * batch / (rows * per_example))
    assert torch.allclose(
        rows * mandt_rates(variances, False), torch.tensor(2 * batch * 2 / (rows * 4))
    )


@pytest.mark.parametrize("precondition", [True, False])
def test_iterates_of_a_quadratic_have_the_stationary_covariance(precondition):
    hessian, variances = torch.tensor([[2.0, 1.0], [1.0, 4.0]]), torch.tensor([15.0, 40.0])
    rates = mandt_rates(variances, precondition)
    rule, point = ConstantRate(torch.ones(2), rates, variances.sqrt(), None), torch.zeros(4000, 2)
    for _ in range(100):
        rule.step(point, point @ hessian, 1.0)
    transition = torch.eye(2) - rates[:, None] * hessian
    expected = torch.tensor(solve_discrete_lyapunov(transition, torch.diag(rates**2 * variances)))
    assert torch.allclose(point.T.cov(), expected.float(), rtol=0.07, atol=0.02)


@pytest.mark.parametrize("beyond", [1e6, torch.nan])
def test_a_step_into_a_wall_is_taken_back_and_the_next_is_shorter(beyond):
    rule, point = (
        ConstantRate(torch.ones(1), torch.ones(1), torch.zeros(1), None),
        torch.zeros(2, 1),
    )
    path = []
    for _ in range(3):
        rule.step(point, torch.tensor([[beyond if point[0] > 0.7 else -1.0], [1.0]]), 1.0)
        path.append(point[:, 0].tolist())
    assert path == [[1.0, -1.0], [0.0, -2.0], [0.5, -3.0]]


def test_minibatch_iterates_at_the_automatic_rate_have_the_stationary_covariance():
    data = conjugate(400)
    target = target_of(regression, data.x, data.y, batch_size=25)
    start = walk_from(target, data.mean[None])
    state = descent(target, num_snapshots=1000, every=6).collect(start, exact(data))
    target.data.stream(generator := seeded())  # As the descent did first.
    root, rates, _ = automatic_rule(target, exact(data), target.params, True, generator)
    x, y = data.x.double(), data.y.double()
    scores = x * (x @ data.mean - y)[:, None] / NOISE**2
    noise = (400 / 25 - 1) * 400 * scores.T.cov()
    assert torch.allclose(rates, 2 / (root.T @ noise @ root).diagonal(), rtol=0.5)
    gain = root * rates @ root.T
    transition = torch.eye(3) - gain @ data.covariance.inverse()
    expected = torch.tensor(solve_discrete_lyapunov(transition, gain @ noise @ gain))
    found = state.moments.trace.values().double().T.cov()
    assert ((found - expected) / torch.outer(data.sd, data.sd)).abs().max() < 0.25

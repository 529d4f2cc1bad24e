import pytest
import torch
from scipy.linalg import solve_discrete_lyapunov

from pyro_swag.fitting.collect import collect
from pyro_swag.fitting.importance import pareto_k
from pyro_swag.fitting.rates import mandt_rates
from pyro_swag.fitting.steppers import ConstantRate
from tests.fitting.stages import run_stage, target_of
from tests.scenarios import NOISE, conjugate, regression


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
    chains = 4000  # Side by side in one vector, so a few steps give many stationary draws.
    rule = ConstantRate(
        torch.ones(2 * chains), rates.repeat(chains), variances.sqrt().repeat(chains), None
    )
    point = torch.zeros(2 * chains)
    for _ in range(100):
        rule.step(point, (point.reshape(-1, 2) @ hessian).reshape(-1), 1.0)
    transition = torch.eye(2) - rates[:, None] * hessian
    expected = torch.tensor(solve_discrete_lyapunov(transition, torch.diag(rates**2 * variances)))
    assert torch.allclose(point.reshape(-1, 2).T.cov(), expected.float(), rtol=0.07, atol=0.02)


@pytest.mark.parametrize("beyond", [1e6, torch.nan])
def test_a_step_into_a_wall_is_taken_back_and_the_next_is_shorter(beyond):
    rule, point = ConstantRate(torch.ones(1), torch.ones(1), torch.zeros(1), None), torch.zeros(1)
    path = []
    for _ in range(3):
        rule.step(point, torch.tensor([beyond if point > 0.7 else -1.0]), 1.0)
        path.append(point.item())
    assert path == [1.0, 0.0, 0.5]


def test_minibatch_iterates_at_the_automatic_rate_have_the_stationary_covariance():
    data = conjugate(400)
    target = target_of(regression, data.x, data.y, batch_size=25)
    state, _ = run_stage(collect, target, {"point": data.mean.float()}, num_snapshots=1000, every=6)
    root, rates, _ = (tensor.double() for tensor in state.memo["rule"])
    x, y = data.x.double(), data.y.double()
    scores = x * (x @ data.mean - y)[:, None] / NOISE**2
    noise = (400 / 25 - 1) * 400 * scores.T.cov()
    assert torch.allclose(rates, 2 / (root.T @ noise @ root).diagonal(), rtol=0.5)
    gain = root * rates @ root.T
    transition = torch.eye(3) - gain @ data.covariance.inverse()
    expected = torch.tensor(solve_discrete_lyapunov(transition, gain @ noise @ gain))
    found = state.moments.trace.values().double().T.cov()
    assert ((found - expected) / torch.outer(data.sd, data.sd)).abs().max() < 0.2


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    assert pareto_k(-shape * torch.rand(40_000).double().log()) == pytest.approx(shape, abs=0.12)

"""A target equals the model's own log joint, freezes nothing, and changes nothing."""

import math
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

from pyro_swag import AutoSWAG, SWAGError
from pyro_swag.models.calls import Call
from pyro_swag.models.evaluator import CALLS_UNDER_VMAP, Replay
from pyro_swag.models.params import FittedParams
from pyro_swag.models.sites import init_near_prior
from pyro_swag.models.target import Target
from tests.scenarios import QUICK

NONE = torch.zeros(0)


def target_of(model, *args):
    return Target.of(model, init_near_prior, args, {})


def gradients_at_zero(target, count=30):
    calls = target.data.stream()
    return torch.cat([target.gradient(torch.zeros(1), NONE, next(calls)) for _ in range(count)])


def mean_of(values):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(z, 1.0).expand(values.shape).to_event(), obs=values)


def test_the_loss_equals_that_of_pyros_mcmc():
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
    target = target_of(model, y)
    for rows in (points, points[:1], points[1:2], points[2:3]):
        losses, gradients = target.value_and_grad(rows, NONE)
        variables = rows.clone().requires_grad_()
        expected = torch.stack([reference({"scale": v[0], "shares": v[1:]}) for v in variables])
        assert torch.allclose(losses.float(), expected, atol=1e-4)
        assert torch.allclose(
            gradients.float(), torch.autograd.grad(expected.sum(), variables)[0], atol=1e-4
        )
    assert target.fallback is None


def test_vectorised_gradients_equal_single_ones():
    def model():
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("counts", dist.Multinomial(3, shares), obs=torch.tensor([0.0, 1, 2]))
        pyro.sample("wait", dist.NegativeBinomial(3.0, logits=shares[0]), obs=torch.tensor(2.0))

    target, points = target_of(model), torch.randn(5, 2)
    singles = torch.cat([target.value_and_grad(point[None], NONE)[1] for point in points])
    assert torch.allclose(target.value_and_grad(points, NONE)[1], singles, atol=1e-5)


def ordinal(z):
    grades = dist.OrderedLogistic(z[0] * torch.ones(2), z[1:].exp().cumsum(0))
    pyro.sample("y", grades.to_event(1), obs=torch.tensor([0, 2]))


def recursion(z):
    state = torch.zeros(4)
    for t in range(1, 4):
        state[t] = state[t - 1].clone() * z[0] + z[t - 1]
    pyro.sample("y", dist.Normal(state, 1.0).to_event(1), obs=torch.arange(4.0))


def filled_matrix(z):
    matrix = torch.eye(3).T
    matrix[:, 2] += z
    matrix.diagonal().copy_(z.exp())
    matrix[torch.tensor([1]), torch.tensor([0])] = z[1]
    pyro.sample("y", dist.Normal(matrix @ z, 1.0).to_event(1), obs=torch.ones(3))


@pytest.mark.parametrize("likelihood", [ordinal, recursion, filled_matrix])
def test_a_model_that_fills_a_tensor_in_place_is_vectorised(likelihood, monkeypatch):
    def model():
        likelihood(pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1)))

    monkeypatch.setattr(Replay, "one", lambda *_: pytest.fail("It ran one point at a time."))
    target, points = target_of(model), torch.randn(5, 3, requires_grad=True)
    expected = torch.stack([target.differentiable(point, NONE) for point in points])
    for _ in range(CALLS_UNDER_VMAP):  # Later calls replay what vmap did at these other points.
        target.value_and_grad(-points.detach(), NONE)
    losses, gradients = target.value_and_grad(points.detach(), NONE)
    torch.testing.assert_close(losses.float(), expected)
    torch.testing.assert_close(gradients.float(), torch.autograd.grad(expected.sum(), points)[0])


def test_subsample_indices_are_not_frozen():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 10_000, subsample_size=5000) as rows:
            pyro.sample("y", dist.Normal(z, 1.0), obs=rows.float())

    target = target_of(model)
    assert len(gradients_at_zero(target).unique()) == 30 and target.fallback is None


def test_dropout_masks_are_not_frozen():
    values = torch.randn(50)
    target = target_of(lambda: mean_of(torch.nn.functional.dropout(values)))
    assert len(gradients_at_zero(target).unique()) == 30 and target.fallback is None


def test_randomness_from_outside_torch_stops_the_tracing():
    generator = np.random.default_rng(0)
    target = target_of(lambda: mean_of(torch.tensor(generator.normal(size=3)).float()))
    assert len(gradients_at_zero(target).unique()) == 30 and "freeze" in target.fallback


def test_data_are_not_frozen_whether_passed_or_closed_over():
    offset = torch.zeros(2)
    target = target_of(lambda y, gain: mean_of(gain * y + offset), torch.zeros(2), 1)
    for step in range(8):
        offset.fill_(step)
        call = Call((torch.full((2,), 10.0 * step), 1 + step % 2), {})
        expected = -2 * (10 * step * (1 + step % 2) + step)
        assert target.gradient(torch.zeros(1), NONE, call).item() == expected
    assert target.fallback is None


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

    target, points = target_of(hidden_markov, torch.randn(4)), torch.randn(5, 2)
    expected = torch.stack([target.differentiable(point, NONE) for point in points])
    torch.testing.assert_close(target.value_and_grad(points, NONE)[0].float(), expected)
    assert capfd.readouterr().err == ""


def evaluate_at(target, *values):
    return target.value_and_grad(torch.tensor(values)[:, None], target.params)


@pytest.mark.parametrize(
    "read",
    [
        lambda flag: torch.from_numpy(flag.numpy().copy()),
        lambda flag: torch.as_tensor(np.asarray(flag) * 1),
        lambda flag: torch.tensor(flag.tolist()),
        lambda flag: torch.tensor([flag[0], flag[1]]),
        lambda flag: torch.Tensor([flag[0], flag[1]]),
        lambda flag: torch.full((2,), flag.max().item()),
        lambda flag: torch.full((2,), flag.max()),
        lambda flag: torch.ones(2) * len(flag[flag > 0]) / 2,
        lambda flag: torch.ones(2) * len(flag.nonzero()) / 2,
        lambda flag: torch.ones(2) * (not torch.equal(flag, torch.zeros(2))),
        lambda flag: torch.ones(2) * len(torch.ones(1).tensor_split(flag[:1].long())[0]),
    ],
)
def test_a_value_that_reaches_python_in_one_late_batch_is_not_frozen(read):
    target = target_of(lambda flag: mean_of(read(flag)), torch.zeros(2))
    for number in range(5):  # The graph's spot checks are over before the flag is first set.
        call = Call((torch.full((2,), float(number == 4)),), {})
        assert target.gradient(torch.zeros(1), NONE, call).item() == -2 * (number == 4)
    assert "cannot be traced" in target.fallback


def test_reading_data_that_never_change_keeps_the_graph():
    def model(y):
        mean_of(y[~y.isnan()] * int(y.nansum()) + torch.from_numpy(np.isnan(y.numpy())).sum())

    target = target_of(model, torch.tensor([1.0, math.nan, 2.0]))
    assert evaluate_at(target, 0.0, 1.0, 2.0)[1].flatten().tolist() == [-11, -8, -5]
    assert target.fallback is None


def test_a_latent_read_through_numpy_is_not_frozen():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.factor("wall", torch.tensor(-7.0 * (z.detach().numpy() > 5)))

    target = target_of(model)
    losses = torch.cat([evaluate_at(target, z)[0] for z in (0.0, 0.0, 0.0, 6.0)])
    assert (losses[3] - losses[0]).item() == pytest.approx(18 + 7)


GENERATOR = np.random.default_rng(0)


class Holder:
    generator = random.Random(0)

    def draw(self):
        return self.generator.random()


@pytest.mark.parametrize(
    "uniform", [random.random, np.random.rand, lambda: GENERATOR.random(), Holder().draw]
)
def test_a_rare_event_from_outside_torch_is_not_frozen(uniform):
    def model():
        mean_of(torch.tensor([float(uniform() < 0.05)]))

    assert 0.02 < -gradients_at_zero(target_of(model), 300).mean() < 0.1


def test_plain_python_state_is_noticed():
    runs = []

    def model():
        runs.append(1)
        mean_of(torch.tensor([float(len(runs))]))

    target = target_of(model)
    assert len(gradients_at_zero(target, 5).unique()) == 5 and "Python state" in target.fallback


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("count", [2, 5], ids=["loop", "vmap"])
def test_a_failed_cholesky_spoils_only_its_own_point(is_traced, count):
    def model():
        r = pyro.sample("r", dist.Normal(0.0, 0.1))
        r = r if is_traced or r < 100 else -r
        covariance = torch.eye(2) * (1 - r) + r
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), covariance), obs=torch.zeros(2))

    target, values = target_of(model), [3.0, 0.5, 0.0, -0.2, 0.1][:count]
    for _ in range(2):
        losses, gradients = evaluate_at(target, *values)
        assert losses[0] == math.inf and gradients[0].isnan().all()
        expected = [100 * r - r / (1 - r**2) for r in values[1:]]
        assert gradients[1:, 0].tolist() == pytest.approx(expected, abs=1e-4)
    assert (target.fallback is None) == is_traced
    assert target.gradient(torch.tensor([3.0]), NONE, Call((), {})).isnan().all()


def test_an_error_inside_a_kernel_spoils_only_its_own_point():
    def model():
        p = pyro.sample("p", dist.Normal(0.5, 0.1))
        pyro.factor("y", -nn.functional.binary_cross_entropy(p, torch.ones(())))

    losses = evaluate_at(target_of(model), 0.5, 2.0, 1.0)[0]
    assert losses[1] == math.inf
    assert (losses[2] - losses[0]).item() == pytest.approx(12.5 - math.log(2))


def test_faults_of_the_model_or_the_data_still_raise():
    def growing():
        if pyro.sample("z", dist.Normal(0.0, 1.0)) > 5:
            pyro.sample("extra", dist.Normal(0.0, 1.0))
        pyro.factor("y", torch.zeros(()))

    with pytest.raises(SWAGError, match="structure changes"):
        evaluate_at(target_of(growing), 6.0)
    target = target_of(lambda index: mean_of(torch.zeros(2)[index]), torch.tensor([0]))
    with pytest.raises(IndexError):
        target.gradient(torch.zeros(1), NONE, Call((torch.tensor([9]),), {}))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        context.save_for_backward(value)
        return value.square()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


class WithParameters(PyroModule):
    """Its loss is z² / 2 + z · (exp(a) + b² + c), for the unconstrained a."""

    def __init__(self, is_traced):
        super().__init__()
        self.a = PyroParam(torch.tensor(1.0), dist.constraints.positive)
        self.b = nn.Parameter(torch.tensor(2.0))
        self.layer = nn.Linear(1, 1, bias=False)
        self.z, self.is_traced = PyroSample(dist.Normal(0.0, 1.0).expand([1]).to_event()), is_traced

    def forward(self):
        z = self.z if self.is_traced or self.z < 100 else -self.z
        pyro.factor("y", -(z * (self.a + Doubled.apply(self.b)) + self.layer(z)).sum())


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("is_local", [True, False])
def test_parameters_are_inputs_and_are_written_only_on_request(is_traced, is_local):
    with pyro.settings.context(module_local_params=is_local):
        model = WithParameters(is_traced)
        target, before = target_of(model), [p.detach().clone() for p in model.parameters()]
        z, params = torch.randn(4, 1), torch.randn(4, 3)
        a, b, c = params.T[..., None]
        expected = torch.cat([z + a.exp() + b**2 + c, z * a.exp(), 2 * z * b, z], dim=1)
        torch.testing.assert_close(target.value_and_grad(z, params)[1].float(), expected)
        torch.testing.assert_close(target.gradient(z[1], params[1], Call((), {})), expected[1])
        point = z[2].clone().requires_grad_()
        slope = torch.autograd.grad(target.differentiable(point, params[2]), point)[0]
        torch.testing.assert_close(slope, expected[2, :1])
        assert all(map(torch.equal, model.parameters(), before))
        assert (target.fallback is None) == is_traced
        FittedParams(target.live_params, target.named_params(params[0])).restore()
        assert model.a.item() == pytest.approx(a[0].exp().item()) and model.b == b[0]
        assert bool(pyro.get_param_store()) != is_local


def test_a_constrained_parameter_in_the_store_and_a_registered_module():
    layer = nn.Linear(1, 1, bias=False)

    def model():
        noise = pyro.param("noise", torch.tensor(1.0), dist.constraints.positive)
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        mean = pyro.module("layer", layer)(z[None])[0]
        pyro.sample("y", dist.Normal(mean, noise), obs=torch.tensor(0.0))

    target, params = target_of(model), torch.tensor([math.log(2), 4.0])
    assert target.hessian(torch.zeros(1), params).item() == pytest.approx(1 + (4 / 2) ** 2)
    assert target.trace(torch.ones(1), params, Call((), {})).nodes["y"]["fn"].mean == 4
    assert pyro.param("noise") == 1


@pytest.mark.parametrize("momentum", [0.1, None], ids=["traced", "eager"])
def test_batchnorm_statistics_are_left_alone(momentum):
    layer, x = nn.BatchNorm1d(1, momentum=momentum, affine=False), torch.tensor([[3.0], [7.0]])
    target = target_of(lambda x: mean_of(layer(x) + 1), x)
    assert gradients_at_zero(target, 4).tolist() == pytest.approx([-2] * 4)
    assert evaluate_at(target, 0.0, 1.0, 2.0)[1].flatten().tolist() == pytest.approx([-2, 1, 4])
    target.trace(target.start, NONE, Call((x,), {}))
    assert layer.running_mean == 0 and layer.running_var == 1 and layer.num_batches_tracked == 0


def test_autocast_and_tf32_are_off_inside_and_restored_after():
    x, seen = torch.randn(50, 1), set()

    def precision():
        if hasattr(torch.backends, "fp32_precision"):
            return torch.backends.cuda.matmul.fp32_precision
        return torch.get_float32_matmul_precision()

    def model(x):
        seen.add(precision())
        mean_of(x @ torch.full((1, 1), 1.001))

    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            gradient = evaluate_at(target_of(model, x), 0.0)[1].item()
            assert torch.is_autocast_enabled("cpu")
        assert seen in ({"highest"}, {"ieee"}) and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert gradient == pytest.approx(-1.001 * x.sum().item(), abs=1e-4)


@pytest.mark.parametrize("is_training", [True, False])
def test_a_recurrent_layer_in_eval_mode_runs_without_cudnn(is_training):
    layer, seen = nn.GRU(1, 1).train(is_training), []

    def model():
        seen.append(torch.backends.cudnn.enabled)
        mean_of(layer(torch.ones(2, 1))[0])

    evaluate_at(target_of(model), 0.0)
    assert seen[-1] == is_training and torch.backends.cudnn.enabled


def test_a_gradient_may_be_overwritten():
    def model():
        pyro.factor("y", pyro.sample("z", dist.Normal(0.0, 1.0).mask(False)))

    target, call = target_of(model), Call((), {})
    assert [target.gradient(torch.zeros(1), NONE, call).mul_(2).item() for _ in range(4)] == [
        -2
    ] * 4


def test_a_modules_mode_is_not_frozen():
    layer = nn.Dropout().eval()
    target = target_of(lambda: mean_of(layer(torch.ones(40))))
    assert gradients_at_zero(target).unique().tolist() == [-40]
    layer.train()
    assert len(gradients_at_zero(target).unique()) > 5 and target.fallback is None


def test_vectorised_group_effects_equal_the_eager_models():
    def model(group, y):
        effects = pyro.sample("effects", dist.Normal(torch.zeros(3, 2), 1.0).to_event(2))
        noise = pyro.sample("noise", dist.HalfNormal(torch.ones(2)).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.StudentT(3 + noise[0], effects[group], noise).to_event(1), obs=y)

    target = target_of(model, torch.tensor([0, -1, 2, 0, -2]), torch.randn(5, 2))
    points = torch.randn(6, 8, requires_grad=True)
    expected = torch.stack([target.differentiable(point, NONE) for point in points])
    losses, gradients = target.value_and_grad(points, NONE)
    torch.testing.assert_close(losses.float(), expected)
    torch.testing.assert_close(gradients.float(), torch.autograd.grad(expected.sum(), points)[0])


@pytest.mark.parametrize("is_traced", [True, False])
def test_float64_resolves_a_density_that_float32_cannot(is_traced):
    counts, design = torch.tensor([3e7, 3.001e7]), torch.ones(2, 1)

    def model(counts):
        z = pyro.sample("z", dist.Normal(torch.tensor([17.0]), 1.0).to_event(1))
        rates = torch.zeros(2)
        rates[:] = (design @ (z if is_traced or z > 0 else -z)).float().exp()
        pyro.sample("y", dist.Poisson(rates).to_event(1), obs=counts)

    target = target_of(model, counts).in_float64().wrapped(lambda model: model)
    z = math.log(3.0005e7) + 1e-4 * torch.arange(4.0, dtype=torch.float64)[:, None]
    expected = (2 * z.exp() - counts.double().sum() * z + (z - 17) ** 2 / 2).flatten()
    losses, gradients = target.value_and_grad(z, target.params)
    torch.testing.assert_close(losses - losses[0], expected - expected[0], rtol=0, atol=1e-5)
    torch.testing.assert_close(gradients, 2 * z.exp() - counts.double().sum() + z - 17)
    assert (target.fallback is None) == is_traced


def test_deterministic_sites_at_many_points():
    def model():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        pyro.deterministic("variance", scale**2)
        pyro.deterministic("is_large", scale > 1)
        pyro.sample("y", dist.Normal(0.0, scale), obs=torch.ones(()))

    points = torch.randn(5, 1)
    found = target_of(model).deterministic(points, NONE)
    torch.testing.assert_close(found, {"variance": (2 * points[:, 0]).exp()})

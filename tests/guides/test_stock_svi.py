"""What the guide learns under stock SVI beyond what Pyro's own guides do, and what it claims."""

import copy
import math
import pickle
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.forecast import Forecaster, ForecastingModel
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.nn import PyroModule, PyroParam
from torch.nn.functional import softplus

from pyro_swag import AutoSWAG, SWAGError, SWAGWarning
from pyro_swag.core.layout import FlatLayout
from pyro_swag.fitting.loop import MOST_LATENTS, Groups, Loop
from pyro_swag.fitting.options import FitOptions
from tests.scenarios import NOISE, PRIOR, Conjugate, conjugate, fitted, regression

FIXTURES = Path(__file__).parents[1] / "fixtures"


def train(model, guide, steps, *args, loss=None, lr=0.05, **kwargs):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": lr}), loss or Trace_ELBO())
    for _ in range(steps):
        svi.step(*args, **kwargs)
    return guide


def check(guide, data, shift=0.3, width=0.15):
    posterior = guide.get_posterior()
    assert ((posterior.mean - data.mean).abs() / data.sd).max() < shift
    assert (posterior.stddev / data.sd - 1).abs().max() < width


@pytest.fixture(scope="module")
def looped():
    pyro.set_rng_seed(0)
    data = conjugate()
    return train(regression, AutoSWAG(regression), 150, data.x, data.y, lr=0.1)


def test_full_batches_give_the_exact_correlated_posterior(looped):
    data, guide = conjugate(), looped
    data.check(guide.get_posterior())
    assert guide.report.recipe == "svi" and guide.report.converged and guide.num_snapshots > 15
    assert isinstance(guide.get_posterior(), dist.LowRankMultivariateNormal)


def test_minibatches_give_it_within_their_noise():
    data = conjugate()
    check(
        train(regression, AutoSWAG(regression), 600, data.x, data.y, batch_size=25, lr=0.15), data
    )


def test_draws_come_from_the_result_and_not_from_the_last_iterate(looped):
    data, guide = conjugate(), looped
    predicted = Predictive(regression, guide=guide, num_samples=500, parallel=True)(data.x)["w"][
        :, 0
    ]
    called = torch.stack([guide(data.x)["w"].detach() for _ in range(400)])
    for draws in (predicted, called, guide.sample(500)["w"]):
        assert ((draws.mean(0) - data.mean).abs() / data.sd).max() < 0.2
        assert (draws.std(0) / data.sd - 1).abs().max() < 0.15


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_copy_and_its_original_train_on_separately(looped, duplicate):
    data, guide = conjugate(), copy.deepcopy(looped)
    train(regression, guide, 1, data.x, data.y)
    twin = train(regression, duplicate(guide), 5, data.x, data.y)
    train(regression, guide, 1, data.x, data.y)
    assert (guide.report.steps, twin.report.steps) == (152, 156)
    data.check(twin.get_posterior())


def test_a_second_guide_of_one_model_starts_afresh(looped):
    data = conjugate()
    train(regression, copy.deepcopy(looped), 1, data.x, data.y)
    names = set(pyro.get_param_store().keys())
    train(regression, AutoSWAG(regression), 1, data.x, data.y, lr=0.01)
    assert pyro.param("AutoSWAG.w.loc").abs().max() < 0.011
    assert names == set(pyro.get_param_store().keys())
    assert names == {f"AutoSWAG.w.{name}" for name in ("loc", "scale", "cov_factor")}


def test_a_saved_loop_goes_on_as_if_it_had_not_stopped(tmp_path):
    data = conjugate()

    def run(guide, optim, steps):
        pyro.set_rng_seed(steps)
        svi = SVI(regression, guide, optim, Trace_ELBO(max_plate_nesting=1))
        for _ in range(steps):
            svi.step(data.x, data.y)

    guide, optim = AutoSWAG(regression), pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.99})
    run(guide, optim, 70)
    guide.save(tmp_path / "guide")
    state = copy.deepcopy(optim.get_state())
    run(guide, optim, 30)
    pyro.clear_param_store()
    resumed, optim = AutoSWAG(regression).load(tmp_path / "guide"), pyro.optim.ClippedAdam({})
    resumed.prepare(data.x, data.y)
    optim.set_state(state)
    run(resumed, optim, 30)
    for ours, theirs in zip(resumed.parameters(), guide.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    assert resumed.report == guide.report and resumed.report.steps == 100
    assert torch.allclose(resumed.result.gaussian.loc, guide.result.gaussian.loc, atol=1e-4)


def test_a_loop_of_release_0_2_goes_on():
    data, guide = conjugate(), AutoSWAG(regression).load(FIXTURES / "guide-svi-v2.safetensors")
    steps = guide.report.steps
    train(regression, guide, 40, data.x, data.y, lr=0.01)
    assert guide.report.steps == steps + 40
    data.check(guide.get_posterior())


@pytest.mark.parametrize("field", ["parameters.scale", "iterates", "gradients"])
def test_a_damaged_loop_is_refused_and_changes_nothing(looped, field):
    guide, state = copy.deepcopy(looped), looped.state_dict()
    del state["pyro_swag_crc32"]
    key = next(key for key in state if field in key.replace("/", "."))
    with pytest.raises(SWAGError, match="damaged"):
        guide.load_state_dict({**state, key: state[key][1:]})
    conjugate().check(guide.get_posterior())


def test_without_gradients_the_answer_is_the_average_of_the_settled_iterates():
    layout, noise = FlatLayout({"z": (2,)}), torch.randn(600, 2)
    loop = Loop(layout, torch.zeros(2), FitOptions())
    loop.restart(torch.zeros(2), 1.0)
    for step, jitter in enumerate(0.3 * noise):
        loop.parameters["loc"].data.copy_(min(step, 100) / 10 + jitter)
        loop.notice_step()
        if step == 90:  # On a trend, an average would lag.
            assert torch.allclose(loop.result().gaussian.loc, loop.parameters["loc"], atol=0.7)
    assert (loop.result().gaussian.loc - 10).abs().max() < 0.05


@pytest.mark.filterwarnings("ignore::pyro_swag.SWAGWarning")
@pytest.mark.parametrize("centre", [1.0, 0.0], ids=["another mean", "only another width"])
def test_gradients_that_the_optimiser_does_not_follow_are_not_believed(centre):
    def model():
        pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))

    loss = Trace_ELBO(4, 0, vectorize_particles=True)(model, AutoSWAG(model))
    loss()
    optimiser = torch.optim.Adam(loss.parameters(), lr=0.1)
    for _ in range(250):
        optimiser.zero_grad()
        loc, scale, _ = loss.parameters()
        # A penalty that adds a precision of 8, in closed form.
        (loss() + 4 * ((loc - centre).square() + softplus(scale).square()).sum()).backward()
        optimiser.step()
    posterior = loss.guide.get_posterior()
    assert posterior.mean.tolist() == pytest.approx([centre * 8 / 9] * 2, abs=0.05)
    assert posterior.stddev.tolist() == pytest.approx([1 / 3] * 2, rel=0.15)
    assert not loss.guide.report.converged


@pytest.mark.filterwarnings("ignore:The SVI loop has not yet")
def test_replicas_in_one_process_agree_although_their_rows_differ_only_in_weight():
    def model(sd):
        z = pyro.sample("z", dist.Normal(0.0, 1e3))
        pyro.sample("y", dist.Normal(z, sd), obs=torch.tensor(1.0))

    sds = [1.8**-0.5, 0.2**-0.5]  # Their precisions average one.
    with pyro.settings.context(module_local_params=True):
        losses = [Trace_ELBO(32, 0, None, True)(model, AutoSWAG(model)) for _ in sds]
        for loss in losses:
            loss(1.0)
        optimiser = torch.optim.Adam(torch.nn.ModuleList(losses).parameters(), lr=0.15)
        for _ in range(120):
            optimiser.zero_grad()
            sum(loss(sd) for loss, sd in zip(losses, sds, strict=True)).backward()
            for first, second in zip(*(loss.parameters() for loss in losses), strict=True):
                second.grad.copy_(first.grad.lerp_(second.grad, 0.5))
            optimiser.step()
    first, second = (loss.guide.get_posterior() for loss in losses)
    assert first.stddev == second.stddev and first.stddev.item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("shape", [(), (3,)], ids=["alone", "in a plate"])
def test_a_draws_density_and_two_derivatives_are_those_of_torchs_gaussian(shape):
    loop = Loop(FlatLayout({"z": (3,)}), torch.zeros(3).double(), FitOptions(rank=2))
    values = [torch.rand_like(p).add(0.5).requires_grad_() for p in loop.parameters.values()]
    groups = Groups(["rows"], shape, torch.arange(3)) if shape else None

    def drawn(*values):
        torch.manual_seed(0)
        trained = loop.distribution(values, groups).expand((4, *shape))
        draws = trained.rsample()
        return draws, trained.log_prob(draws), trained.log_prob(draws.clone())

    (loc, sds, factor), (draws, own, other) = values, drawn(*values)
    shaped = torch.eye(3) + (4 / 3) ** 2 * factor @ factor.T
    scale = sds / shaped.diagonal().sqrt()
    exact = dist.MultivariateNormal(loc, shaped * scale.outer(scale)).log_prob(draws)
    assert torch.allclose(own, other) and torch.allclose(own.reshape(4, -1).sum(1), exact.flatten())
    assert torch.autograd.gradcheck(drawn, values, fast_mode=True)
    assert torch.autograd.gradgradcheck(drawn, values, fast_mode=True)


@pytest.mark.filterwarnings("ignore:The SVI loop has not yet")
def test_the_models_parameters_may_be_trained_while_the_guide_stands_still():
    data, model = conjugate(), Offset()
    guide = train(model, AutoSWAG(model), 3, data.x, data.y)
    only_offset = pyro.optim.SGD(lambda name: {"lr": 0.3 * (name == "offset")})
    svi = SVI(model, guide, only_offset, Trace_ELBO())
    for _ in range(8):
        svi.evaluate_loss(data.x, data.y)
        svi.step(data.x, data.y)
    guide.sample(1)
    assert guide.fitted_params.values["offset"].exp().item() == pytest.approx(2, abs=0.01)
    assert guide.report.steps == 3


def test_hundreds_of_correlated_latents_get_their_widths():
    y = torch.randn(140)

    def model():
        a = pyro.sample("a", dist.Normal(torch.zeros(140), 1.0).to_event(1))
        b = pyro.sample("b", dist.Normal(torch.zeros(140), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(a + b, 0.3).to_event(1), obs=y)

    loss = Trace_ELBO(4, 0, vectorize_particles=True)
    posterior = train(model, AutoSWAG(model), 250, loss=loss).get_posterior()
    exact = (1 - 1 / 2.09) ** 0.5  # A mean-field guide gives 0.4 of this.
    assert (posterior.stddev / exact - 1).abs().max() < 0.02
    assert (posterior.mean - y.repeat(2) / 2.09).abs().max() < 0.02


def test_init_scale_is_the_first_width():
    data = conjugate()
    guide = AutoSWAG(regression, init_scale=0.5)
    draws = [poutine.trace(guide).get_trace(data.x, data.y).nodes["w"]["value"] for _ in range(150)]
    assert torch.stack(draws).std().item() == pytest.approx(0.5, rel=0.1)


def test_a_loop_that_stops_short_says_so_and_calibrate_finishes_it():
    data = conjugate()
    guide = train(regression, AutoSWAG(regression, progress=False), 8, data.x, data.y, lr=1e-3)
    with pytest.warns(SWAGWarning, match="Train for longer"):
        guide.median()
    assert set(guide.summary()["suspect"]) == {"not converged"}
    assert "calibrated" not in str(guide.report) and guide.report.steps == 8
    data.check(guide.calibrate(data.x, data.y).get_posterior())


def test_a_loop_that_has_converged_is_still_unchecked(looped):
    assert set(looped.summary()["suspect"]) == {"unchecked"}


@pytest.mark.filterwarnings("ignore:Failed to verify mean field")
def test_the_mean_field_elbo_keeps_the_jacobian():
    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        pyro.sample("y", dist.Poisson(rate), obs=torch.tensor(4.0))

    guide = train(model, AutoSWAG(model), 200, loss=TraceMeanField_ELBO(8, 0, None, True))
    # The best Gaussian for the log of a Gamma(6, 2). Without the Jacobian it would be 0.2 lower.
    assert guide.loc.item() == pytest.approx(math.log(3) - 1 / 12, abs=0.05)


class Offset(PyroModule):
    def __init__(self):
        super().__init__()
        self.offset = PyroParam(torch.tensor(1.0), dist.constraints.positive)

    def forward(self, x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(3), PRIOR).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)
        pyro.sample("side", dist.Normal(self.offset, 1.0), obs=torch.tensor(2.0))


@pytest.mark.parametrize("is_local", [False, True])
def test_a_torch_optimiser_on_a_scaled_loss_resumes_from_a_state_dict(is_local):
    data = conjugate()

    def made():
        model = Offset()
        loss = Trace_ELBO()(model, AutoSWAG(model))
        loss(data.x, data.y)
        return loss, torch.optim.Adam(loss.parameters(), lr=0.1)

    def run(loss, optimiser, steps):
        for _ in range(steps):
            optimiser.zero_grad()
            (loss(data.x, data.y) / 100).backward()
            optimiser.step()

    with pyro.settings.context(module_local_params=is_local):
        first = made()
        run(*first, 60)
        states = copy.deepcopy([part.state_dict() for part in first])
        pyro.clear_param_store()
        second = made()
        for part, state in zip(second, states, strict=True):
            part.load_state_dict(state)
        run(*second, 90)
        data.check(second[0].guide.get_posterior())
        assert second[0].guide.report.steps == 150
        assert second[0].model.offset.item() == pytest.approx(2, abs=0.02)
        assert bool(list(pyro.get_param_store().keys())) != is_local


def test_a_refinement_keeps_the_tensors_that_an_optimiser_holds():
    data, loss = conjugate(), Trace_ELBO()(regression, AutoSWAG(regression))
    loss(data.x, data.y)
    optimiser = torch.optim.Adam(loss.parameters(), lr=0.1)
    loss.guide.load_state_dict(fitted().state_dict())
    moved = Conjugate.of(
        data.x, data.y + data.x @ (3 * data.sd.float() * torch.tensor([1, -0.4, 0]))
    )
    for step in range(150):
        optimiser.zero_grad()
        loss(moved.x, moved.y).backward()
        optimiser.step()
        if step == 5:
            loss.load_state_dict(copy.deepcopy(loss.state_dict()))
    moved.check(loss.guide.get_posterior())


def test_a_forecaster_with_a_latent_for_each_time():
    class Trend(ForecastingModel):
        def model(self, zero_data, covariates):
            w = pyro.sample("w", dist.Normal(torch.zeros(3), PRIOR).to_event(1))
            with self.time_plate:
                pyro.sample("unused", dist.Normal(0.0, 1.0))
            mean = (w * covariates).sum(-1, keepdim=True)
            self.predict(dist.Normal(0.0, NOISE), mean)

    data, model = conjugate(20), Trend()
    past = Conjugate.of(data.x[:12], data.y[:12])
    guide = AutoSWAG(model)
    options = {"num_steps": 250, "learning_rate": 0.1, "log_every": 0}
    forecaster = Forecaster(model, past.y[:, None], past.x, guide=guide, **options)
    draws = forecaster(past.y[:, None], data.x, num_samples=2000).reshape(2000, 8)
    exact = past.predictive(data.x[12:])
    assert ((draws.mean(0) - exact.mean).abs() / exact.stddev).max() < 0.1
    assert (draws.std(0) / exact.stddev - 1).abs().max() < 0.07


@pytest.mark.filterwarnings("ignore::pyro_swag.SWAGWarning")
def test_a_model_too_large_for_the_regression_is_averaged_and_says_so():
    y = torch.randn(MOST_LATENTS + 1)

    def model():
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 0.5), obs=y)

    guide = train(model, AutoSWAG(model, rank=2), 400, lr=0.1)
    posterior, sd = guide.get_posterior(), 0.2**0.5
    assert (posterior.mean - 0.8 * y).std() < 0.12 * sd  # The last iterate is 0.3 sd off.
    assert posterior.stddev.median().item() == pytest.approx(sd, rel=0.1)
    assert not guide.report.converged

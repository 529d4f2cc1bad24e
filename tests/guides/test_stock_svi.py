"""An unfitted guide in `AutoNormal`'s place."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.forecast import Forecaster, ForecastingModel
from pyro.infer import SVI, Predictive, RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from pyro.nn import PyroModule, PyroParam
from scipy import special

from pyro_swag import AutoSWAG, SWAGWarning
from tests.scenarios import NOISE, PRIOR, Conjugate, conjugate, regression


def train(model, guide, steps, *args, loss=None, lr=0.05, **kwargs):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": lr}), loss or Trace_ELBO())
    for _ in range(steps):
        svi.step(*args, **kwargs)
    return guide


def check(guide, data, shift=0.2, width=0.15):
    posterior = guide.get_posterior()
    assert ((posterior.mean - data.mean).abs() / data.sd).max() < shift
    assert (posterior.stddev / data.sd - 1).abs().max() < width


@pytest.mark.parametrize(
    "loss",
    [Trace_ELBO(), TraceMeanField_ELBO(3), RenyiELBO(0.5, 3, 1, vectorize_particles=True)],
    ids=["trace", "mean field", "renyi"],
)
@pytest.mark.filterwarnings("ignore:Failed to verify mean field")
def test_full_batches_give_the_exact_correlated_posterior(loss):
    data = conjugate()
    guide = train(regression, AutoSWAG(regression), 250, data.x, data.y, loss=loss)
    data.check(guide.get_posterior())
    assert guide.report.recipe == "svi" and guide.report.converged and guide.num_snapshots > 15
    assert isinstance(guide.get_posterior(), dist.LowRankMultivariateNormal)


def test_minibatches_give_it_within_their_noise():
    data = conjugate()
    check(train(regression, AutoSWAG(regression), 800, data.x, data.y, batch_size=25), data)


def test_draws_come_from_the_result_and_not_from_the_last_iterate():
    data = conjugate()
    guide = train(regression, AutoSWAG(regression), 200, data.x, data.y, lr=0.3)
    predicted = Predictive(regression, guide=guide, num_samples=500)(data.x)["w"][:, 0]
    called = torch.stack([guide(data.x)["w"].detach() for _ in range(500)])
    for draws in (predicted, called, guide.sample(500)["w"]):
        assert ((draws.mean(0) - data.mean).abs() / data.sd).max() < 0.2
        assert (draws.std(0) / data.sd - 1).abs().max() < 0.15


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_copy_and_its_original_train_on_separately(duplicate):
    data = conjugate()
    guide = train(regression, AutoSWAG(regression), 60, data.x, data.y)
    twin = train(regression, duplicate(guide), 60, data.x, data.y)
    train(regression, guide, 1, data.x, data.y)
    assert (guide.report.steps, twin.report.steps) == (61, 120)
    data.check(twin.get_posterior())


def test_init_scale_is_the_first_width():
    data = conjugate()
    guide = AutoSWAG(regression, init_scale=0.5)
    draws = [poutine.trace(guide).get_trace(data.x, data.y).nodes["w"]["value"] for _ in range(200)]
    assert torch.stack(draws).std().item() == pytest.approx(0.5, rel=0.1)


def test_a_loop_that_stops_short_says_so_and_calibrate_finishes_it():
    data = conjugate()
    guide = train(regression, AutoSWAG(regression, progress=False), 8, data.x, data.y, lr=1e-3)
    with pytest.warns(SWAGWarning, match="Train for longer"):
        guide.median()
    data.check(guide.calibrate(data.x, data.y).get_posterior())


@pytest.mark.filterwarnings("ignore:Failed to verify mean field")
def test_the_mean_field_elbo_keeps_the_jacobian():
    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        pyro.sample("y", dist.Poisson(rate), obs=torch.tensor(4.0))

    guide = train(model, AutoSWAG(model), 500, loss=TraceMeanField_ELBO())
    # The log of a Gamma(6, 2) has this mean. Without the Jacobian it would be 0.2 lower.
    expected = special.digamma(6) - torch.tensor(2.0).log().item()
    assert guide.loc.item() == pytest.approx(expected, abs=0.05)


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
        return loss, torch.optim.Adam(loss.parameters(), lr=0.05)

    def run(loss, optimiser, steps):
        for _ in range(steps):
            optimiser.zero_grad()
            (loss(data.x, data.y) / 100).backward()
            optimiser.step()

    with pyro.settings.context(module_local_params=is_local):
        first = made()
        run(*first, 120)
        states = copy.deepcopy([part.state_dict() for part in first])
        pyro.clear_param_store()
        second = made()
        for part, state in zip(second, states, strict=True):
            part.load_state_dict(state)
        run(*second, 120)
        data.check(second[0].guide.get_posterior())
        assert second[0].guide.report.steps == 240
        assert second[0].model.offset.item() == pytest.approx(2, abs=0.02)
        assert bool(list(pyro.get_param_store().keys())) != is_local


def test_lightning():
    lightning = pytest.importorskip("lightning")
    data = conjugate()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.loss = Trace_ELBO()(Offset(), AutoSWAG(Offset()))
            self.loss(data.x, data.y)

        def training_step(self, batch, _):
            return self.loss(*batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.loss.parameters(), lr=0.05)

    with pyro.settings.context(module_local_params=True):
        module = Module()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader([(data.x, data.y)] * 250, batch_size=None))
        data.check(module.loss.guide.get_posterior())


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
    options = {"num_steps": 400, "learning_rate": 0.1, "log_every": 0}
    forecaster = Forecaster(model, past.y[:, None], past.x, guide=guide, **options)
    draws = forecaster(past.y[:, None], data.x, num_samples=2000).reshape(2000, 8)
    exact = past.predictive(data.x[12:])
    assert ((draws.mean(0) - exact.mean).abs() / exact.stddev).max() < 0.1
    assert (draws.std(0) / exact.stddev - 1).abs().max() < 0.07


def test_a_large_model_is_widened_along_the_iterates_own_directions():
    groups, y = 300, 2 + torch.randn(300)

    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
        with pyro.plate("groups", groups):
            pyro.sample("y", dist.Normal(mu + pyro.sample("z", dist.Normal(0.0, 1.0)), 0.5), obs=y)

    posterior = train(model, AutoSWAG(model), 1100).get_posterior()
    exact = (1.25 / groups) ** 0.5  # Mean-field SVI gives 0.45 of this.
    assert posterior.mean[0].item() == pytest.approx(y.mean().item(), abs=0.3 * exact)
    assert posterior.stddev[0].item() == pytest.approx(exact, rel=0.3)
    assert posterior.stddev[1:].median().item() == pytest.approx(0.2**0.5, rel=0.1)

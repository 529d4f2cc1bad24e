import math

import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer.autoguide import init_to_feasible
from pyro.nn import PyroModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import SWAG, AutoSWAG, SWAGError, SWAGWarning, compare, diagnose, lift, predict
from pyro_swag.likelihoods import Gaussian
from tests.network_models import Regression, best_log_density, curve, mlp, with_priors

SHORT = {"epochs": 40, "restarts": 0, "progress": False}


def scores(guide, *test):
    return compare([guide], *test, num_samples=50).iloc[0]


def test_a_fit_finds_the_curve_and_the_noise():
    guide = AutoSWAG(Regression(scale=0.7), progress=False).fit(*curve(400))
    report = guide.report
    assert (report.recipe, report.calibration, report.converged) == ("network", "held_out", True)
    assert report.held_out["chosen"] == pytest.approx(best_log_density(0.2), abs=0.3)
    assert "held out" in str(report) and "Pareto" not in str(report)
    assert scores(guide, *curve(1000))["log_density"] > best_log_density(0.2) - 0.12
    noise = guide.sample(2000)["noise"]
    assert noise.mean() == pytest.approx(0.2, rel=0.2)
    assert abs(noise.mean() - 0.2) < 2 * noise.std()
    assert 0.7 < noise.log().std() * math.sqrt(2 * 80) < 2.5  # Only 80 rows were held out.
    assert guide.get_posterior().mean.dtype == torch.float32
    assert diagnose(guide).num_snapshots == report.num_snapshots == 40


def test_restarts_make_the_error_bars_grow_in_a_gap():
    x = torch.randn(200, 1).sign() * (1 + 1.5 * torch.rand(200, 1))
    y = torch.sin(2 * x[:, 0]) + 0.1 * torch.randn(200)
    net = nn.Sequential(nn.Linear(1, 24), nn.ReLU(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))
    guide = AutoSWAG(Regression(net), epochs=150, progress=False).fit(x, y)
    assert guide.report.source == "mixture" and guide.report.restarts > 5
    gap = torch.linspace(-0.4, 0.4, 20)[:, None]
    near, between, alone = (
        predict(used, rows, num_samples=60).epistemic.sqrt().mean()
        for used, rows in ((guide, x), (guide, gap), (guide.variant("gaussian"), gap))
    )
    assert between > 3 * near and between > 2 * alone


@pytest.mark.parametrize("hidden", [20, 1500], ids=["side by side", "in turn"])
def test_the_prior_does_not_undo_a_kick_that_the_data_leave_free(hidden):
    x = torch.randn(200, 2) * torch.tensor([1.0, 0.0])
    y = x[:, 0].abs() + 0.1 * torch.randn(200)
    net = nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, 1))
    guide = AutoSWAG(Regression(net), epochs=120, batch_size=40, progress=False).fit(x, y)
    familiar, unseen = (
        predict(guide, rows).epistemic.sqrt().mean() for rows in (x, x + torch.tensor([0.0, 2.0]))
    )
    assert unseen > 4 * familiar


def classifier(features, hidden, classes, scale):
    layers = nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes)
    net = with_priors(nn.Sequential(*layers), scale)

    def model(x, y=None):
        logits = net(x)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    return model


def test_a_classifier_that_has_memorised_its_rows_gets_a_temperature():
    model = classifier(20, 40, 2, 10.0)
    x = torch.randn(1500, 20)
    y = (x[:, 0] + torch.randn(1500) > 0).long()
    options = {"warmup_steps": 1000, "every": 2, "validation": (x[200:500], y[200:500])}
    guide = AutoSWAG(model, restarts=0, progress=False, **options).fit(x[:200], y[:200])
    chosen, published = (scores(g, x[500:], y[500:]) for g in (guide, guide.variant("swag")))
    assert published["log_density"] < -1 and chosen["log_density"] > -0.66  # A coin gives −0.69.


def test_weight_decay_gives_way_where_labels_need_large_weights():
    sources, turn = torch.randn(3000, 12), torch.linalg.qr(torch.randn(12, 12)).Q
    x, y = (sources * torch.logspace(0.3, -1.2, 12)) @ turn, sources[:, -4:].argmax(1)
    guide = AutoSWAG(classifier(12, 128, 4, 1.0), **SHORT).fit(x[:2000], y[:2000])
    assert predict(guide, (x[2000:], y[2000:])).nll < 0.25  # The labels have no noise.


def test_a_fit_that_is_still_on_its_way_has_not_converged():
    assert (
        not AutoSWAG(Regression(), **SHORT | {"epochs": 8, "lr": 1e-4})
        .fit(*curve())
        .report.converged
    )


def test_held_out_rows_stop_a_wide_prior_from_fitting_the_noise():
    net = nn.Sequential(nn.Linear(20, 50), nn.ReLU(), nn.Linear(50, 1))
    x = torch.randn(1200, 20)
    y = x[:, 0] + torch.randn(1200)
    guide = AutoSWAG(Regression(net, scale=10.0), **SHORT | {"epochs": 100}).fit(x[:200], y[:200])
    assert scores(guide, x[200:], y[200:])["log_density"] > best_log_density(1.0) - 0.25


@pytest.mark.parametrize("scale", [0.3, 100.0])
def test_a_small_fixed_noise_and_raw_inputs_need_no_options(scale):
    x, y = curve(1000, noise=0.01)
    guide = AutoSWAG(Regression(noise=0.01, scale=scale), **SHORT | {"epochs": 120})
    assert scores(guide.fit(100 * x[:500], y[:500]), 100 * x[500:], y[500:])["rmse"] < 0.25


@pytest.mark.parametrize("options", [{}, {"lr": 0.01}, {"optim": pyro.optim.Adam({"lr": 0.01})}])
def test_targets_in_the_thousands_work_with_any_optimiser(options):
    def model(x, y=None):
        first = pyro.sample("first", dist.Normal(0.0, 1.0).expand([3, 30]).to_event())
        last = pyro.sample("last", dist.Normal(0.0, 100.0).expand([30]).to_event())
        level = pyro.sample("level", dist.Normal(0.0, 1000.0))
        noise = pyro.sample("noise", dist.HalfNormal(100.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(torch.tanh(x @ first) @ last + level, noise), obs=y)

    x = torch.randn(1000, 3)
    y = 1500 + 1000 * torch.tanh(x[:, 0]) + 50 * torch.randn(1000)
    guide = AutoSWAG(model, **SHORT | options | {"epochs": 150}).fit(x[:500], y[:500])
    assert scores(guide, x[500:], y[500:])["log_density"] > best_log_density(50.0) - 0.25


def test_a_priors_scale_ends_at_the_size_of_its_weights():
    def model(x, y=None):
        spread = pyro.sample("spread", dist.HalfCauchy(1.0))
        first = pyro.sample("first", dist.Normal(0.0, spread).expand([3, 100]).to_event())
        last = pyro.sample("last", dist.Normal(0.0, 1.0).expand([100]).to_event())
        noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(torch.tanh(x @ first) @ last, noise), obs=y)

    guide = AutoSWAG(model, **SHORT | {"epochs": 100}).fit(*curve())
    draws = guide.sample(500)
    assert draws["spread"].mean() == pytest.approx(
        draws["first"].square().mean().item() ** 0.5, rel=0.1
    )
    assert draws["spread"].log().std() == pytest.approx(1 / math.sqrt(2 * 300), rel=0.2)
    assert pyro.param("noise").item() == pytest.approx(0.25, abs=0.1)


def test_plain_hidden_layers_are_trained_with_a_bayesian_last_one():
    guide = AutoSWAG(Regression(prefix="2"), **SHORT | {"epochs": 100}).fit(*curve())
    assert guide.report.recipe == "network" and guide.latent_dim == 26
    assert scores(guide, *curve())["rmse"] < 0.3


def test_validation_data_choose_the_noise_and_leave_all_rows_to_train():
    loader = DataLoader(TensorDataset(*curve(400, noise=2.0)), 100)
    guide = AutoSWAG(Regression(), validation=loader, **SHORT).fit(*curve())
    assert guide.median()["noise"] == pytest.approx(2.0, rel=0.15)
    with pytest.raises(SWAGError, match="tuple of the model's arguments"):
        AutoSWAG(Regression(), validation=torch.zeros(5, 3), **SHORT).fit(*curve())
    with pytest.raises(SWAGError, match="no observations"):
        AutoSWAG(Regression(), validation=(torch.zeros(5, 3),), **SHORT).fit(*curve())


def test_the_held_out_rows_are_in_the_final_fit():
    x, y = curve(200)

    def model(x, y):
        # Each row has an offset of its own, which only that row can move.
        rows, inputs = x[:, 0].long(), x[:, 1:]
        offset = pyro.sample("offset", dist.Normal(0.0, 10.0).expand([200]).to_event())
        first = pyro.sample("first", dist.Normal(0.0, 0.01).expand([3, 4]).to_event())
        last = pyro.sample("last", dist.Normal(0.0, 0.01).expand([4]).to_event())
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal((inputs @ first).tanh() @ last + offset[rows], 0.1), obs=y)

    x = torch.cat([torch.arange(200.0)[:, None], x], dim=1)
    options = {"warmup_steps": 0, "every": 10, "num_snapshots": 30, "lr": 0.1, "restarts": 0}
    guide = AutoSWAG(model, init_loc_fn=init_to_feasible, progress=False, **options)
    assert guide.fit(x, torch.full_like(y, 3.0)).median()["offset"].min() > 0.8


def test_a_start_of_the_users_or_of_a_lifted_network_is_kept():
    still = {"lr": 1e-6, "warmup_steps": 0, "every": 1, "num_snapshots": 5, **SHORT, "epochs": 1}
    guide = AutoSWAG(Regression(), init_loc_fn=init_to_feasible, **still).fit(*curve())
    assert guide.median()["net.0.weight"].abs().max() < 1e-4
    fresh = AutoSWAG(Regression(), **still).fit(*curve()).median()["net.2.weight"]
    assert 0.5 < fresh.abs().max() * math.sqrt(24) < 1.5  # The size is the targets', roughly.
    swag = SWAG(net := mlp())
    for _ in range(2):
        nn.init.normal_(net[0].weight)
        swag.collect()
    model = lift(swag, Gaussian(0.2))[0]
    with pytest.raises(SWAGError, match="memorised"):
        AutoSWAG(model, **still).fit(*curve(100))
    with pytest.warns(SWAGWarning, match="perhaps on these rows"):
        assert AutoSWAG(model, **still).fit(*curve()).report.calibration == "none"
    guide = AutoSWAG(model, validation=curve(), **still).fit(*curve())
    assert torch.allclose(guide.get_posterior().mean, swag.posterior().mean, atol=1e-4)


def test_the_optimiser_options_and_counts_are_honoured():
    rates = []

    class Spy(torch.optim.SGD):
        def step(self):
            rates.append(self.param_groups[0]["lr"])
            super().step()

    options = {"warmup_steps": 20, "every": 3, "num_snapshots": 10, "calibrate": False, "rank": 4}
    guide = AutoSWAG(
        Regression(),
        optim=lambda parameters: Spy(parameters, lr=0.02),
        schedule=lambda step: 1 / (1 + step),
        variant="low_rank",
        progress=False,
        **options,
    ).fit(*curve())
    assert rates == pytest.approx([0.02 / (1 + step) for step in range(50)])
    assert (guide.num_snapshots, guide.report.steps, guide.report.scales) == (10, 50, None)
    assert guide.get_posterior().cov_factor.shape[1] == 4


@pytest.mark.parametrize("stop", [90, 200])
def test_an_interrupted_fit_resumes_from_its_checkpoint(tmp_path, stop):
    data, calls = curve(), []

    def schedule(step):
        calls.append(step)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return 3.0

    options = {"schedule": schedule, "checkpoint": tmp_path / "fit.safetensors", **SHORT}
    with pytest.warns(SWAGWarning, match="(?i)interrupted"):
        guide = AutoSWAG(Regression(), **options).fit(*data)
    assert guide.report.interrupted and bool(guide.num_snapshots) == (stop > 160)
    guide = AutoSWAG(Regression(), **options).fit(*data)
    assert guide.report.calibration == "held_out" and not guide.report.interrupted
    assert 0 < len(calls) - len(set(calls)) <= 25 and calls.count(0) == 1
    assert scores(guide, *curve())["rmse"] < 0.5


def test_a_model_that_closes_over_its_data_is_fitted():
    (x, y), inner = curve(), Regression()
    guide = AutoSWAG(lambda: inner(x, y), **SHORT | {"epochs": 400}).fit()
    assert guide.report.recipe == "network"
    assert compare([guide], *curve(), model=inner, num_samples=20)["rmse"].item() < 0.35


def test_a_likelihood_without_rows_to_score_is_fitted_with_a_warning():
    net = with_priors(mlp())

    def model(x, y):
        pyro.factor("fit", -(net(x).squeeze(-1) - y).square().sum() / 0.1)

    with pytest.warns(SWAGWarning, match="No rows could be held out"):
        guide = AutoSWAG(model, **SHORT).fit(*curve())
    assert (guide.report.recipe, guide.report.calibration) == ("network", "none")


def test_an_embedding_and_a_recurrent_layer_learn_a_sequences_first_token():
    class Reader(PyroModule):
        def __init__(self):
            super().__init__()
            self.table, self.cell = nn.Embedding(4, 6), nn.GRU(6, 8, batch_first=True)
            self.head = with_priors(nn.Linear(8, 4))

        def forward(self, x, y=None):
            logits = self.head(self.cell(self.table(x))[0][:, -1])
            with pyro.plate("rows", len(x)):
                pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    x = torch.randint(4, (300, 3))
    guide = AutoSWAG(Reader(), **SHORT).fit(x[:200], x[:200, 0])
    assert guide.report.recipe == "network" and scores(guide, x[200:], x[200:, 0])["accuracy"] > 0.9

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import (
    AutoSWAG,
    CorrectedGuide,
    FastPredictive,
    ModelError,
    NotFittedError,
    StateError,
    SWAGError,
    SWAGWarning,
    TooLargeError,
    to_arviz,
)

COUNTS, RATE = torch.tensor([0.0, 1.0, 0.0]), stats.gamma(2, scale=1 / 4)


def poisson(y=None, progress=None):
    rate = pyro.sample("rate", dist.Exponential(1.0))
    with pyro.plate("rows", 3):
        pyro.sample("spare", dist.Normal(rate, 1.0))
        pyro.sample("y", dist.Poisson(rate), obs=y)


def fitted(model, *args, **options):
    return AutoSWAG(model, progress=False, check=False, num_snapshots=30, **options).fit(*args)


def assert_moments(draws, mean, sd):
    assert draws.mean().item() == pytest.approx(float(mean), abs=0.1 * sd)
    assert draws.std().item() == pytest.approx(float(sd), rel=0.1)


@pytest.fixture(scope="module")
def guides():
    pyro.set_rng_seed(0)
    guide = fitted(poisson, COUNTS)
    before = guide.loc
    exact = guide.correct(COUNTS, progress="the model's own keyword")
    assert torch.equal(guide.loc, before) and exact.report.converged
    return guide, exact


def test_it_serves_like_any_autoguide(guides):
    _, exact = guides
    assert exact(COUNTS)["spare"].shape == (3,)
    for predictive in (
        Predictive(poisson, guide=exact, num_samples=2000, parallel=True),
        FastPredictive(poisson, guide=exact, num_samples=2000),
    ):
        draws = predictive()
        assert_moments(draws["rate"], RATE.mean(), RATE.std())
        assert_moments(draws["y"], RATE.mean(), (RATE.mean() + RATE.var()) ** 0.5)
    assert Predictive(poisson, guide=exact, num_samples=20)()["rate"].unique().numel() > 15
    assert_moments(exact.sample(10_000)["rate"], RATE.mean(), RATE.std())
    # With an effective size of 400, a probability's standard error is at most 0.025.
    assert RATE.cdf(exact.median()["rate"]) == pytest.approx(0.5, abs=0.06)
    assert RATE.cdf(exact.quantiles([0.1, 0.9])["rate"]) == pytest.approx([0.1, 0.9], abs=0.04)
    table = exact.summary()
    assert table.loc["rate", "sd"] == pytest.approx(RATE.std(), rel=0.1)
    assert not table["suspect"].any() and "32 of" in str(exact.report)
    with pytest.raises(SWAGError, match="no density"):
        Trace_ELBO().loss(poisson, exact, COUNTS)


def test_arviz_gets_the_chains_and_their_statistics(guides):
    _, exact = guides
    data, chains = to_arviz(exact, COUNTS), exact.get_samples(group_by_chain=True)
    assert (data.posterior["rate"].values == chains["rate"].numpy()).all()
    assert data.sample_stats["diverging"].shape == chains["rate"].shape
    assert float(data.sample_stats["acceptance_rate"].mean()) == pytest.approx(0.88, abs=0.11)


def test_it_survives_saving_pickling_and_copying(guides, tmp_path):
    _, exact = guides
    exact.save(path := tmp_path / "exact.safetensors")
    loaded = CorrectedGuide(poisson).load(path)
    for twin in (loaded, pickle.loads(pickle.dumps(exact)), copy.deepcopy(exact)):
        assert twin(COUNTS)["rate"] in exact.get_samples()["rate"]
        assert torch.equal(twin.draws, exact.draws) and twin.report == exact.report
        assert torch.equal(twin.sample_stats["energy"], exact.sample_stats["energy"])
    assert loaded.double().sample(1)["rate"].dtype == torch.float64
    with pytest.raises(StateError, match="Load it with CorrectedGuide"):
        AutoSWAG(poisson).load(path)


def test_a_spent_budget_warns_and_so_does_its_file(guides, tmp_path, capsys):
    with pytest.warns(SWAGWarning, match="not converged after 60 gradients"):
        short = CorrectedGuide(poisson, max_gradients=60, num_chains=4).run(guides[0], COUNTS)
    assert len(short.draws) == 4 and "warming up" in capsys.readouterr().err
    short.save(tmp_path / "short")
    with pytest.warns(SWAGWarning, match="not converged"):
        assert not CorrectedGuide(poisson).load(tmp_path / "short").report.converged


@pytest.mark.parametrize("subsamples", ["plate", "loader"])
def test_a_subsampled_model_is_summed_over_all_its_rows(subsamples):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y), 7 if subsamples == "plate" else None) as rows:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    y = 3 * torch.randn(24)
    data = y if subsamples == "plate" else DataLoader(TensorDataset(y), 7, shuffle=True)
    assert_moments(fitted(model, data).correct(data).sample(3000)["mean"], y.sum() / 25, 0.2)


def test_enumerated_sites_are_summed_out():
    def model(y):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        pyro.sample("spare", dist.Normal(0.0, share))
        with pyro.plate("rows", len(y)):
            kind = pyro.sample("kind", dist.Bernoulli(share), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(20 * kind, 1.0), obs=y)

    y, exact = torch.tensor([0.0, 0.0, 0.0, 20.0]), stats.beta(2, 4)
    assert_moments(fitted(model, y).correct(y).sample(3000)["share"], exact.mean(), exact.std())


def test_parameters_stay_as_the_guide_fitted_them():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1.0))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    y = torch.tensor(4.0)
    guide = fitted(model, y)
    centre = pyro.param("centre").item()
    pyro.param("centre").data.fill_(-10.0)
    exact = guide.correct(y)
    assert_moments(exact.sample(3000)["mean"], (4 + centre) / 2, 0.5**0.5)
    assert pyro.param("centre").item() == -10
    assert exact.fitted_params.values["centre"].item() == centre


def test_a_blocked_guide_gives_the_marginal_of_its_own_sites():
    exact = fitted(poutine.block(poisson, hide=["rate"]), COUNTS).correct(COUNTS)
    assert list(draws := exact.get_samples()) == ["spare"]
    assert_moments(draws["spare"], RATE.mean(), (1 + RATE.var()) ** 0.5)


def test_what_chains_cannot_sample_is_refused(monkeypatch):
    layer = torch.nn.Dropout().eval()

    def model(y, size=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", size or len(y), subsample=torch.arange(len(y))):
            pyro.sample("y", dist.Normal(layer(mean.expand(len(y))), 1.0), obs=y)

    y = torch.randn(20)
    with pytest.raises(NotFittedError, match="fit"):
        AutoSWAG(model).correct(y)
    with pytest.raises(NotFittedError, match="no draws"):
        CorrectedGuide(model).get_samples()
    guide = fitted(model, y)
    with pytest.raises(SWAGError, match="25.0% of the rows"):
        guide.correct(y[:5], size=20)
    layer.train()
    with pytest.raises(ModelError, match="dropout"):
        guide.correct(y)
    monkeypatch.setattr("pyro_swag.fitting.chains.MOST_LATENTS", 0)
    with pytest.raises(TooLargeError, match="too large"):
        guide.correct(y)


def test_a_large_network_is_refused():
    def network(x, y):
        first = pyro.sample("first", dist.Normal(torch.zeros(20, 30), 1.0).to_event(2))
        second = pyro.sample("second", dist.Normal(torch.zeros(30), 1.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal((x @ first).tanh() @ second, 1.0), obs=y)

    x, y = torch.randn(50, 20), torch.randn(50)
    guide = AutoSWAG(network, progress=False, calibrate=False, epochs=40).fit(x, y)
    with pytest.raises(TooLargeError, match="network with 630 weights"):
        guide.correct(x, y)


def test_absurd_numbers_of_chains_are_refused(guides):
    with pytest.raises(TooLargeError, match="num_chains"):
        CorrectedGuide(poisson, num_chains=10**12, progress=False).run(guides[0], COUNTS)


@pytest.mark.parametrize(
    "damage", [lambda d: d[..., 1:], lambda d: d[1:], lambda d: d[0], lambda d: d / 0]
)
def test_damaged_draws_are_refused(guides, damage):
    state = guides[1].state_dict()
    with pytest.raises(StateError, match="damaged"):
        CorrectedGuide(poisson).load_state_dict({**state, "draws": damage(state["draws"])})

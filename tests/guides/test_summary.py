"""What `sample`, `summary` and `quantiles` say, and what a pickled guide keeps."""

import pickle
from functools import partial
from statistics import NormalDist

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from pyro.nn import PyroModule

from pyro_swag import AutoSWAG, SWAGError
from pyro_swag.core.errors import NotFittedError, TooLargeError, import_arviz
from pyro_swag.fitting.result import ChainDraws, Result
from pyro_swag.guides.flat_guide import FlatGuide
from tests.scenarios import NOISE, PRIOR, QUICK, conjugate, fitted, regression


def with_derived(x, y=None):
    w = pyro.sample("w", dist.Normal(torch.zeros(3), PRIOR).to_event(1))
    pyro.deterministic("total", w.sum())
    mean = pyro.deterministic("mean", x @ w)
    with pyro.plate("rows", len(x)):
        y = pyro.sample("y", dist.Normal(mean, NOISE), obs=y)
    pyro.deterministic("largest", y.max())


@pytest.fixture(scope="module")
def guide():
    pyro.set_rng_seed(0)
    return AutoSWAG(with_derived, **QUICK).fit(conjugate().x, conjugate().y)


def test_a_deterministic_site_has_its_exact_mean_sd_and_chosen_interval(guide):
    data = conjugate()
    exact = NormalDist(data.mean.sum().item(), data.covariance.sum().sqrt().item())
    mean, sd, low, high, suspect = guide.summary("total", prob=0.8).loc["total"]
    expected = [exact.mean, exact.stdev, exact.inv_cdf(0.1), exact.inv_cdf(0.9)]
    assert [mean, sd, low, high] == pytest.approx(expected, abs=0.12 * exact.stdev)
    assert not suspect


def test_default_draws_hold_no_site_that_other_rows_would_change(guide):
    draws, x = guide.sample(20), conjugate(7, seed=3).x
    assert list(draws) == ["w", "total"] and torch.allclose(draws["total"], draws["w"].sum(1))
    predicted = Predictive(with_derived, draws)(x)["mean"]
    assert torch.allclose(predicted.reshape(20, 7), draws["w"] @ x.T, atol=1e-5)


def test_a_site_of_the_rows_is_given_by_name_for_the_fits_rows_or_others(guide):
    new = conjugate(7, seed=3).x
    for args, x in [((), conjugate().x), ((new,), new)]:
        draws = guide.sample(5, *args, sites=["w", "mean"])
        assert torch.allclose(draws["mean"], draws["w"] @ x.T, atol=1e-5)


def test_a_site_of_an_array_that_the_model_converts_is_no_default(guide):
    def model(x):
        with_derived(torch.from_numpy(x))

    other, x = AutoSWAG(model), conjugate().x.numpy()
    other.load_state_dict(guide.state_dict())
    assert "mean" not in other.sample(2, x) and other.sample(2, x, sites="mean")["mean"].shape == (
        2,
        100,
    )


def test_the_model_runs_no_further_than_the_sites_that_are_read(guide):
    runs = []

    def model(x, y):
        with_derived(x, y)
        runs.append(None)

    other = AutoSWAG(model)
    other.load_state_dict(guide.state_dict())
    other.prepare(conjugate().x, conjugate().y)
    runs.clear()
    other.summary("total")
    assert len(runs) == 1  # To list the sites.


def test_a_loaded_guide_asks_for_the_arguments(guide):
    loaded = pickle.loads(pickle.dumps(guide))
    with pytest.raises(SWAGError, match="Pass the model's arguments"):
        loaded.summary("total")
    assert loaded.summary("total", conjugate().x).equals(guide.summary("total"))


def test_a_site_that_the_guide_does_not_fix_is_refused(guide):
    with pytest.raises(SWAGError, match="'largest' depends on 'y'"):
        guide.summary("largest", conjugate().x)
    with pytest.raises(SWAGError, match="'mean' depends on 'rows'"):
        fitted().sample(5, conjugate().x, conjugate().y, sites="mean", batch_size=10)


def test_bad_requests(guide):
    with pytest.raises(SWAGError, match="no site 'typo'.*total"):
        guide.summary("typo")
    with pytest.raises(SWAGError, match="prob"):
        guide.summary(prob=90)
    with pytest.raises(TooLargeError, match="num_samples"):
        guide.sample(10**12)


def test_an_unfitted_guide_has_no_summary():
    guide = AutoSWAG(regression)
    guide(conjugate().x, conjugate().y)
    for read in (guide.sample, guide.summary, partial(guide.quantiles, [0.1]), guide.distribution):
        with pytest.raises(NotFittedError, match="not fitted"):
            read()


def holding(draws, weights=(1.0,)):
    def model():
        pyro.deterministic("twice", 2 * pyro.sample("z", dist.Normal(0.0, 1.0)))

    guide = FlatGuide(model)
    guide.prepare()
    guide._hold(Result(chains=ChainDraws(draws[..., None], {}, weights)))
    return guide


def test_chains_are_summarised_by_all_their_draws_with_arvizs_diagnostics():
    draws = torch.randn(4, 300).cumsum(1)
    guide, arviz = holding(draws), import_arviz()
    row = guide.summary().loc["twice"]
    assert [row["mean"], row["sd"]] == pytest.approx(
        [2 * draws.mean().item(), 2 * draws.std().item()], rel=1e-3
    )
    assert row["r_hat"] == pytest.approx(float(arviz.rhat(draws.numpy())), rel=0.01)
    assert row["ess_bulk"] == pytest.approx(float(arviz.ess(draws.numpy())), rel=0.01)
    assert row["suspect"] == "unchecked"
    assert guide.median()["z"] == draws.median()


def test_modes_count_by_their_mass_and_their_chains_are_compared_within_each():
    draws = torch.randn(8, 500) + torch.tensor([0.0] * 4 + [100.0] * 4)[:, None]
    guide = holding(draws, (0.9, 0.1))
    row = guide.summary().loc["z"]
    assert row["mean"] == pytest.approx(10, abs=0.2) and row["r_hat"] < 1.02
    assert row["ess_bulk"] == pytest.approx(2000 / 0.82, rel=0.25)
    assert guide.quantiles([0.45, 0.95])["z"].tolist() == pytest.approx([0, 100], abs=0.25)


class Holder(PyroModule):
    def __init__(self, x, y):
        super().__init__()
        self.register_buffer("x", x)
        self.y = y

    def forward(self):
        return regression(self.x, self.y)


@pytest.mark.parametrize(
    "bind",
    [
        lambda x, y: (regression, x, y),
        lambda x, y: (partial(regression, x, y),),
        lambda x, y: (poutine.condition(regression, {"y": y}), x),
        lambda x, y: (Holder(x, y),),
    ],
    ids=["arguments", "partial", "condition", "module"],
)
def test_a_pickle_holds_no_rows_however_the_model_got_them(bind):
    data = conjugate()
    model, *args = bind(data.x, data.y)
    guide = AutoSWAG(model)
    guide.load_state_dict(fitted().state_dict())
    guide(*args)
    blob = pickle.dumps(guide)
    assert data.x[5].numpy().tobytes() not in blob and data.y[5:9].numpy().tobytes() not in blob
    copied = pickle.loads(blob)
    data.check(copied.get_posterior())
    assert Predictive(model, guide=copied, num_samples=3)(*args)["y"].shape == (3, 100)
    assert copied.summary().equals(guide.summary("w"))

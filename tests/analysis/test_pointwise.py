"""Pointwise likelihoods and leave-one-out, against densities that are worked out by hand."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import SWAGError, SWAGWarning, compare, to_arviz
from pyro_swag.analysis import pointwise, site_draws

GENERATOR = torch.Generator().manual_seed(0)
Y = torch.randn(20, generator=GENERATOR)
DRAWS = {"mu": Y.mean() + torch.randn(200, generator=GENERATOR) / 20**0.5}
MU = DRAWS["mu"][:, None]
PARALLEL = {"enumerate": "parallel"}


def mean():
    return pyro.sample("mu", dist.Normal(0.0, 100.0))


def vectorised(y, batch_size=None):
    mu = mean()
    with pyro.plate("rows", len(y), subsample_size=batch_size) as chosen:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[chosen])


def looped(y):
    mu = mean()
    for row in pyro.plate("rows", len(y)):
        pyro.sample(f"y_{row}", dist.Normal(mu, 1.0), obs=y[row])


def as_factor(y, batch_size=None):
    mu = mean()
    with pyro.plate("rows", len(y), subsample_size=batch_size) as chosen:
        pyro.factor("y", dist.Normal(mu, 1.0).log_prob(y[chosen]))


def in_two_factors(y):
    mu = mean()
    with pyro.plate("rows", len(y)):
        pyro.factor("cross", y * mu)
        pyro.factor("rest", dist.Normal(mu, 1.0).log_prob(y) - y * mu)


def half_masked(y):
    normal = dist.Normal(mean(), 1.0)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", normal.mask(y > 0), obs=y)
        with poutine.mask(mask=y <= 0):
            pyro.factor("others", normal.log_prob(y))


def check_scores(model, given, terms, **options):
    """`terms` are the log-likelihoods of `DRAWS`, as (draws, rows)."""
    row = compare([DRAWS], *given, train=given, model=model, **options).iloc[0]
    held_out, left_out = terms.exp().mean(0).log(), -(-terms).exp().mean(0).log()
    assert row["log_density"] == pytest.approx(held_out.mean().item(), abs=1e-5)
    assert row["elpd_loo"] == pytest.approx(left_out.sum().item(), abs=0.05)
    assert row["elpd_loo_se"] == pytest.approx(
        left_out.std().item() * len(left_out) ** 0.5, rel=0.02
    )
    return row


BATCHES = ([(part,) for part in Y.split(7)],)


@pytest.mark.parametrize(
    "model, given",
    [
        (vectorised, (Y,)),
        (looped, (Y,)),
        (looped, BATCHES),
        (as_factor, (Y,)),
        (as_factor, (Y, 6)),
        (as_factor, BATCHES),
        (in_two_factors, (Y,)),
        (half_masked, (Y,)),
    ],
)
def test_every_way_to_write_the_rows_scores_alike(model, given):
    terms = dist.Normal(MU, 1.0).log_prob(Y)
    row = check_scores(model, given, terms)
    assert ("rmse" in row) == (model in (vectorised, looped))
    exported = to_arviz(DRAWS, *given, model=model)["log_likelihood"]
    total = sum(exported[name].values[0].reshape(200, -1).sum(1) for name in exported.data_vars)
    np.testing.assert_allclose(total, terms.sum(1), rtol=1e-5)


def test_one_site_for_each_row_is_one_variable_for_arviz():
    result = to_arviz(DRAWS, Y, model=looped)
    found = result["log_likelihood"]["y"].sel(y_site="y_11")[0]
    np.testing.assert_allclose(found, stats.norm.logpdf(Y[11], DRAWS["mu"]), rtol=1e-5)
    assert az.loo(result).n_data_points == 20


def penalised(y):
    mu = mean()
    pyro.factor("penalty", -mu.abs())
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def joint(y):
    pyro.sample("y", dist.Normal(mean().expand(y.shape), 1.0).to_event(1), obs=y)


def switching(y):
    shift = mean() + pyro.sample("switch", dist.Bernoulli(0.3), infer=PARALLEL) / 2
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(shift, 1.0), obs=y)


@pytest.mark.parametrize("model", [penalised, joint, switching])
def test_rows_that_cannot_be_separated_get_no_number(model):
    with pytest.warns(SWAGWarning, match="cannot be separated"):
        table = compare([DRAWS], Y, train=(Y,), model=model)
    assert "elpd_loo" not in table and ("log_density" in table) == (model is joint)
    with pytest.warns(SWAGWarning, match="cannot be separated"):
        assert "log_likelihood" not in to_arviz(DRAWS, Y, model=model)


def test_a_factor_can_be_named_as_part_of_the_prior():
    terms = dist.Normal(MU, 1.0).log_prob(Y)
    assert "rmse" in check_scores(penalised, (Y,), terms, prior_factors=["penalty"])


def mixture(y, batch_size=None):
    mu = mean()
    with pyro.plate("rows", len(y), subsample_size=batch_size) as chosen:
        z = pyro.sample("z", dist.Bernoulli(0.3), infer=PARALLEL)
        centre = pyro.deterministic("centre", mu + 2 * z, event_dim=0)
        pyro.sample("y", dist.Normal(centre, 1.0), obs=y[chosen])


@pytest.mark.parametrize("given", [(Y,), (Y, 6), BATCHES])
def test_an_enumerated_mixture_is_summed_out_and_inferred_row_by_row(given):
    low, high = (p * dist.Normal(MU + c, 1.0).log_prob(Y).exp() for p, c in [(0.7, 0), (0.3, 2)])
    check_scores(mixture, given, (low + high).log())
    result = to_arviz(DRAWS, *given, model=mixture)
    np.testing.assert_allclose(result["log_likelihood"]["y"][0], (low + high).log(), rtol=1e-4)
    z = result["posterior"]["z"]
    assert z.dims == ("chain", "draw", "rows")
    np.testing.assert_allclose(z[0].mean("draw"), (high / (low + high)).mean(0), atol=0.12)
    np.testing.assert_allclose(result["posterior"]["centre"][0], MU.numpy() + 2 * z[0], atol=1e-5)


def test_a_hidden_markov_model_has_one_row_for_each_sequence():
    moves, y = torch.tensor([[0.9, 0.1], [0.4, 0.6]]), Y.view(5, 4)

    def model(y):
        mu, state = mean(), 0
        with pyro.plate("sequences", len(y)):
            for t in pyro.markov(range(y.shape[1])):
                state = pyro.sample(f"z_{t}", dist.Categorical(moves[state]), infer=PARALLEL)
                pyro.sample(f"y_{t}", dist.Normal(mu + state, 1.0), obs=y[:, t])

    emissions = dist.Normal((MU + torch.arange(2))[:, None, None], 1.0)
    hmm = dist.DiscreteHMM(torch.tensor([0.0, -1e9]), moves.log(), emissions)
    check_scores(model, (y,), hmm.log_prob(y))


def test_a_prior_that_depends_on_a_discrete_latent_is_not_part_of_the_likelihood():
    def model(y):
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(0.5), infer=PARALLEL)
            effect = pyro.sample("effect", dist.Normal(z, 1.0))
            pyro.sample("y", dist.Normal(effect, 1 + z), obs=y)

    effect = torch.linspace(-1, 2, 20)
    share = (effect - 0.5).sigmoid()
    densities = [dist.Normal(effect, sd).log_prob(Y).exp() for sd in (1.0, 2.0)]
    found = to_arviz({"effect": effect[None]}, Y, model=model)["log_likelihood"]["y"][0, 0]
    np.testing.assert_allclose(found, torch.lerp(*densities, share).log(), rtol=1e-4)


def test_a_global_discrete_latent_has_a_posterior_that_predictions_share():
    with pytest.warns(SWAGWarning, match="cannot be separated"):
        result = to_arviz(DRAWS, Y + 0.4, model=switching, predictions=(torch.zeros(2000),))
    off, on = (dist.Normal(MU + shift, 1.0).log_prob(Y + 0.4).sum(1) for shift in (0, 0.5))
    switch = result["posterior"]["switch"].values[0]
    expected = (on - off + np.log(0.3 / 0.7)).sigmoid().mean().item()
    assert expected > 0.5 and switch.mean() == pytest.approx(expected, abs=0.1)
    predicted = result["predictions"]["y"].values[0].mean(1)
    np.testing.assert_allclose(predicted, DRAWS["mu"].numpy() + switch / 2, atol=0.1)
    with pytest.raises(SWAGError, match="all the rows in one call"):
        to_arviz(DRAWS, [(torch.zeros(1 << 18),)] * 2, model=switching)


def posterior_of(y, prior_sd):
    """A guide for a normal mean, and its exact leave-one-out densities."""
    precision = len(y) + prior_sd**-2
    without = dist.Normal((y.sum() - y) / (precision - 1), (1 + 1 / (precision - 1)) ** 0.5)
    posterior = dist.Normal(y.sum() / precision, precision**-0.5)
    return lambda *_: pyro.sample("mu", posterior), without.log_prob(y).double()


def test_leave_one_out_differences_are_paired_even_from_a_shuffled_loader():
    y = Y + 0.8
    (wide, best), (tight, worse) = posterior_of(y, 100.0), posterior_of(y, 0.1)
    loader = DataLoader(TensorDataset(y), 6, shuffle=True)
    table = compare(
        {"tight": tight, "wide": wide}, train=loader, model=vectorised, num_samples=4000
    )
    gap = best - worse
    held_out = compare({"one": DRAWS, "same": DRAWS}, loader, model=vectorised)
    assert held_out["log_density_gap_se"].tolist() == [0, 0]
    assert table["elpd_loo_gap"].tolist() == pytest.approx([gap.sum().item(), 0], abs=0.2)
    expected = [gap.std().item() * 20**0.5, 0]
    assert table["elpd_loo_gap_se"].tolist() == pytest.approx(expected, rel=0.05)
    shares = torch.linspace(0, 1, 201, dtype=torch.float64)[:, None]
    share = shares[torch.lerp(worse.exp(), best.exp(), shares).log().sum(1).argmax()].item()
    assert table["stacking_weight"].tolist() == pytest.approx([1 - share, share], abs=0.05)


def test_streamed_leave_one_out_agrees_with_arviz_and_finds_the_outlier(monkeypatch):
    monkeypatch.setattr(pointwise, "FEWEST_SMOOTHED", 3)
    monkeypatch.setattr(site_draws, "DRAW_BYTES", 10_000)
    y = torch.cat([Y, torch.tensor([20.0]), Y * 2])
    row = compare([DRAWS], train=(y,), model=vectorised).iloc[0]
    densities, pareto_k = pointwise.pointwise_loo(stats.norm.logpdf(y, MU))
    assert row["elpd_loo"] == pytest.approx(densities.sum(), abs=0.03)
    assert row["loo_max_k"] == pytest.approx(pareto_k[20], abs=1e-3) and pareto_k[20] > 0.7

    guide, exact = posterior_of(Y.repeat(10), 100.0)
    row = compare([guide], train=(Y.repeat(10),), model=vectorised, num_samples=500).iloc[0]
    assert row["elpd_loo"] == pytest.approx(exact.sum().item(), abs=0.2)


def test_rows_beyond_those_that_are_smoothed_cannot_overflow(monkeypatch):
    monkeypatch.setattr(pointwise, "FEWEST_SMOOTHED", 1)
    monkeypatch.setattr(pointwise, "SMOOTHED_ELEMENTS", 1)
    y = torch.tensor([900.0, 800.0, -850.0])
    row = compare([DRAWS], train=(y,), model=vectorised).iloc[0]
    worst = dist.Normal(MU, 1.0).log_prob(y).amin(0).sum().item()
    assert row["elpd_loo"] == pytest.approx(worst, rel=1e-3) and row["loo_max_k"] > 0.7

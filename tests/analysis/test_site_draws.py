"""Masks, axes and priors in exports and held-out scores."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from pyro_swag import AutoSWAG, SWAGError, compare, to_arviz

Y = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
SEEN = torch.arange(36).view(12, 3) % 5 > 0
SEEN[4] = False


def centre():
    return pyro.sample("centre", dist.Normal(0.0, 2.0))


def guide(*args):
    pyro.sample("centre", dist.Delta(torch.tensor(0.5)))


def masked_by(way):
    def model(y, seen):
        normal = dist.Normal(centre(), 1.0).expand(y.shape)
        if "inside" in way:
            row = normal.mask(seen).to_event(1).mask(True)
            if "NaN" in way:
                row = dist.NanMaskedMultivariateNormal(normal.loc, torch.eye(3))
            with pyro.plate("rows", len(y)):
                pyro.sample("y", row, obs=y)
            return
        with pyro.plate("rows", len(y), dim=-2), pyro.plate("visits", 3, dim=-1):
            if way == "obs_mask":
                with poutine.block(hide=["y_unobserved"]):
                    pyro.sample("y", normal, obs=y, obs_mask=seen)
            elif way == "NaN":
                pyro.sample("y", dist.NanMaskedNormal(normal.loc, 1.0), obs=y)
            elif way == "twice":
                pyro.sample("y", normal.mask(seen).mask(torch.tensor(True)), obs=y)
            else:
                with poutine.mask(mask=seen):
                    pyro.sample("y", normal, obs=y)

    return model


@pytest.mark.parametrize(
    "way", ["handler", "twice", "obs_mask", "inside to_event", "NaN", "NaN inside a row"]
)
def test_masked_entries_are_never_scored(way):
    model, y = masked_by(way), Y.where(SEEN, torch.nan if "NaN" in way else -99.0)
    terms = dist.Normal(0.5, 1.0).log_prob(Y) * SEEN
    expected = terms.sum(1)[SEEN.any(1)] if "inside" in way else terms[SEEN]
    name = "y_observed" if way == "obs_mask" else "y"
    for given in [(y, SEEN), (list(zip(y.split(5), SEEN.split(5), strict=True)),)]:
        row = compare({"fixed": guide}, *given, model=model, num_samples=3).iloc[0]
        assert row.log_density == pytest.approx(expected.mean().item(), rel=1e-5)
        assert row.rmse == pytest.approx((Y[SEEN] - 0.5).square().mean().sqrt().item(), rel=1e-5)
        export = to_arviz(guide, *given, model=model, num_samples=3)
        np.testing.assert_allclose(export["log_likelihood"][name][0, 0], expected, rtol=1e-5)
        np.testing.assert_array_equal(export["observed_data"][name], Y.where(SEEN, torch.nan))


def test_compare_refuses_a_sampler_that_repeats_rows():
    sampler = WeightedRandomSampler(torch.ones(12), 30)
    batches = DataLoader(TensorDataset(Y, SEEN | True), 10, sampler=sampler)
    with pytest.raises(SWAGError, match="repeats rows"):
        compare({"fixed": guide}, batches, model=masked_by("handler"), num_samples=2)


def test_time_major_batches_join_along_their_subjects():
    def model(times, y):
        mean = centre() * times[:, None]
        with pyro.plate("visits", len(times), dim=-2), pyro.plate("subjects", y.shape[1], dim=-1):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    batches = [(torch.arange(3.0), part) for part in Y.T.split(3, dim=1)]
    observed = to_arviz(guide, batches, model=model, num_samples=2)["observed_data"]["y"]
    assert observed.dims == ("visits", "subjects")
    np.testing.assert_array_equal(observed, Y.T)


def test_ragged_batches_are_exported_entry_by_entry():
    def model(y):
        pyro.sample("y", dist.Normal(centre(), 1.0), obs=y)

    export = to_arviz(guide, [(Y[:5],), (Y[5:, :2],)], model=model, num_samples=2)
    entries = torch.cat([Y[:5].flatten(), Y[5:, :2].flatten()])
    np.testing.assert_array_equal(export["observed_data"]["y"], entries)
    expected = dist.Normal(0.5, 1.0).log_prob(entries)
    np.testing.assert_allclose(export["log_likelihood"]["y"][0, 1], expected, rtol=1e-5)


def precise_rows(y, batch_size=None):
    mean = centre()
    with pyro.plate("rows", len(y), subsample_size=batch_size) as chosen:
        pyro.sample("y", dist.Normal(mean, 1e-3), obs=y[chosen])


@pytest.mark.parametrize("given", [(Y[:, 0],), (Y[:, 0], 5), ([(y,) for y in Y[:, 0].split(5)],)])
@pytest.mark.parametrize("make", [lambda model: model, AutoSWAG])
def test_a_prior_predictive_check_needs_no_fit(make, given, monkeypatch):
    monkeypatch.setattr("pyro_swag.models.rows.MERGED_BYTES", 1)
    export = to_arviz(make(precise_rows), *given, num_samples=600)
    assert "observed_data" in export and "posterior" not in export
    draws = export["prior"]["centre"].values[0]
    assert draws.std() == pytest.approx(2, rel=0.1)
    # Every batch of one draw shares its latents.
    expected = np.broadcast_to(draws[:, None], (600, 12))
    np.testing.assert_allclose(export["prior_predictive"]["y"].values[0], expected, atol=0.01)

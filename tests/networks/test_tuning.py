import copy
import pickle
import statistics
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributions import Normal

from pyro_swag import (
    SWAG,
    MultiSWAG,
    Predictor,
    SWAGError,
    SWAGWarning,
    Tuning,
    compare,
    metrics,
    predict,
)
from pyro_swag.networks.likelihoods import Gaussian, as_likelihood
from tests.core.scenarios import rng
from tests.networks.scenarios import collected, mlp, rows, wander

X = rows(2000, 4)
LABELLED = (X[:50], torch.arange(50) % 3)


@torch.no_grad()
def test_temperature_undoes_threefold_overconfidence():
    swag = collected(nn.Linear(4, 3))
    labels = torch.multinomial((swag.swa_network()(3 * X) / 3).softmax(-1), 1, generator=rng(1))
    swa = swag.variant("swa")
    tuning = swa.tune((3 * X, labels))
    assert tuning.temperature == pytest.approx(3, rel=0.15)
    assert predict(swa, (3 * X, labels)).nll == pytest.approx(tuning.validation_nll)
    assert swag.tuning == Tuning()


@torch.no_grad()
@pytest.mark.parametrize("noise", [[0.1], [0.1, 5.0]])
def test_each_outputs_noise_is_recovered_and_covers(noise):
    swag = collected(nn.Linear(4, len(noise)), step=0.005)
    y = swag.swa_network()(X) + torch.tensor(noise) * rows(2000, len(noise), seed=1)
    tuning = swag.tune((X[:1000], y[:1000].squeeze()), "gaussian", 6)
    assert tuning.noise == pytest.approx(noise[0] if len(noise) == 1 else noise, rel=0.08)
    lower, upper = predict(swag, X[1000:], "gaussian").interval()
    for columns in zip(lower.T, upper.T, y[1000:].T, strict=True):
        assert metrics.coverage(*columns) == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("factor", [1 / 16, 16])
def test_the_scale_that_made_the_data_is_found(factor):
    net = nn.Linear(1, 1, bias=False)
    swag = SWAG(net, variant="diagonal")
    for value in (-1.0, 1.0):
        nn.init.constant_(net.weight, value)
        swag.collect()
    x, y = torch.ones(300, 1), factor**0.5 * rows(300)
    # With one weight, a dozen draws can all be small, so one seed's answer can be far off.
    tunings = [
        swag.tune((x, y), Gaussian(0.4 * factor**0.5), 60, generator=rng(n)) for n in range(5)
    ]
    assert statistics.median(each.diagonal_scale for each in tunings) == factor
    tuning = tunings[-1]
    assert tuning.low_rank_scale == 0
    assert swag.posterior().variance.item() == pytest.approx(tuning.diagonal_scale)


def test_tuning_never_loses_to_the_defaults_and_is_repeatable():
    swag = collected(mlp(), step=1.0)
    options = {"num_samples": 4, "batches": LABELLED}
    untuned = swag.tune(generator=rng(), scales=False, spread=False, **options)
    assert (untuned.diagonal_scale, untuned.low_rank_scale) == (0.5, 0.5)
    tuned = swag.tune(generator=rng(), **options)
    assert tuned.validation_nll < untuned.validation_nll
    assert swag.tune(generator=rng(), **options) == tuned == swag.tuning


def test_new_snapshots_reset_a_tuning_with_a_warning():
    swag = collected(mlp())
    swag.tune(LABELLED, num_samples=2, scales=False)
    with pytest.warns(SWAGWarning, match="Tune again"):
        swag.collect()
    assert swag.tuning == Tuning()
    mixture = MultiSWAG([swag, collected(mlp())])
    assert mixture.tune(LABELLED, num_samples=2, scales=False) == mixture.tuning != Tuning()
    wander(swag)
    with pytest.warns(SWAGWarning, match="Tune again"):
        assert mixture.tuning == Tuning()


def test_a_tuning_can_be_set_by_hand():
    swag = collected(mlp(), variant="swa")
    swag.tuning = Tuning(temperature=2)
    expected = (swag.swa_network()(X[:3]) / 2).softmax(-1)
    torch.testing.assert_close(predict(swag, X[:3]).mean, expected)
    with pytest.raises(SWAGError, match="temperature"):
        Tuning(temperature=-1)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (X, "no targets"),
        ([], "empty"),
        (iter([LABELLED]), "one-shot"),
        ((X[:2], torch.tensor([0, 3])), "Label 3"),
        ((X[:2], torch.tensor([-100, -100])), "ignore index"),
        ((X[:2] * torch.nan, torch.tensor([0, 1])), "not finite"),
    ],
)
def test_a_failed_tune_keeps_the_previous_choice(batches, message):
    swag = collected(mlp())
    swag.tuning = previous = Tuning(1.0, 2.0)
    with pytest.raises(SWAGError, match=message):
        swag.tune(batches, num_samples=2)
    assert swag.tuning == previous


@torch.no_grad()
def test_sequences_of_different_lengths_share_one_noise():
    swag = collected(nn.Sequential(nn.Linear(4, 1), nn.Flatten()), variant="swa")
    inputs = [rows(100, length, 4) for length in (3, 5)]
    batches = [(x, swag.swa_network()(x) + 0.3 * rows(*x.shape[:2], seed=1)) for x in inputs]
    assert swag.tune(batches, "gaussian").noise == pytest.approx(0.3, rel=0.08)


def test_a_custom_likelihood_tunes_its_scales_alone():
    swag, batch = collected(mlp(1)), (X[:50], X[:50, 0])
    options = {"batches": batch, "num_samples": 3}
    custom = swag.tune(likelihood=lambda out: Normal(out, 0.5), generator=rng(), **options)
    known = swag.tune(likelihood=Gaussian(0.5), generator=rng(), **options)
    assert custom == replace(known, likelihood="custom") and custom.noise is None


@pytest.mark.parametrize(
    "likelihood", ["gaussian", "multilabel", Gaussian([0.5, 2.0]), Gaussian("log_scale")]
)
def test_the_tuned_likelihood_is_the_default_everywhere(likelihood, tmp_path):
    swag, width = collected(mlp(2)), 1 if likelihood == Gaussian("log_scale") else 2
    batch = (X[:50], (X[:50, :width] > 0).float())
    swag.tune(batch, likelihood, 2, scales=False)
    swag.tune(batch, num_samples=2, scales=False)
    swag.save(tmp_path / "swag")
    loaded, unpickled = SWAG(mlp(2)).load(tmp_path / "swag"), pickle.loads(pickle.dumps(swag))
    mixture = MultiSWAG([collected(mlp(2), likelihood=None), swag])
    for posterior in (swag, loaded, unpickled, swag.variant("swa"), mixture, Predictor(swag)):
        assert predict(posterior, X[:2], num_samples=2).likelihood == as_likelihood(likelihood)
    assert "nll" in compare([swag], batch, num_samples=2)
    assert predict(swag, X[:2], "categorical").task == "categorical"


def test_a_likelihood_that_cannot_be_known_is_asked_for():
    swag, other, batch = collected(mlp(1)), collected(mlp()), (X[:50], X[:50, 0])
    swag.tune(batch, lambda out: Normal(out, 0.5), 2, scales=False)
    swag.tuning = replace(swag.tuning, diagonal_scale=1.0)
    assert predict(copy.deepcopy(swag), batch).aleatoric.unique().tolist() == [0.25]
    other.tune(LABELLED, num_samples=2, scales=False)
    with pytest.raises(SWAGError, match="different likelihoods"):
        predict(MultiSWAG([swag, other]), X)
    swag.load_state_dict(pickle.loads(pickle.dumps(swag)).state_dict())
    other.tuning = Tuning(temperature=2, likelihood="gaussian")  # As in a file of format 1.
    for posterior in (swag, other):
        with pytest.raises(SWAGError, match="Pass the same likelihood"):
            predict(posterior, X)


@torch.no_grad()
@pytest.mark.parametrize("seed", range(4))
def test_a_width_that_the_data_cannot_see_is_not_erased(seed):
    swag = collected(nn.Linear(4, 1), step=0.004)
    y = swag.swa_network()(X[:600]) + 0.3 * rows(600, seed=seed + 1)[:, None]
    tuning = swag.tune((X[:600], y), "gaussian", 6, generator=rng(seed))
    assert min(tuning.diagonal_scale, tuning.low_rank_scale) >= 0.5


@torch.no_grad()
def test_data_that_want_no_width_get_a_warning():
    swag = collected(nn.Linear(4, 1), step=0.3)
    y = swag.swa_network()(X) + 0.1 * rows(2000, 1, seed=1)
    with pytest.warns(SWAGWarning, match="scales=False"):
        assert swag.tune((X, y), Gaussian(0.1), 6, generator=rng()).diagonal_scale < 0.01

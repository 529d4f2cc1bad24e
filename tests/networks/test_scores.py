import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.serving import token_scores
from pyro_swag import MultiSWAG, Predictor, SWAGError, Tuning, predict
from pyro_swag.core.errors import DivergenceError
from pyro_swag.networks.likelihoods import Categorical
from tests.core.scenarios import rng
from tests.networks.scenarios import Tokens, collected, mlp, normalised, rows

X, Y = rows(7, 4), torch.arange(7) % 3
TEXTS = [torch.randint(5, (2, length), generator=rng()) for length in (3, 6, 4)]


def tempered_mixture():
    members = [collected(normalised()), collected(mlp())]
    members[0].tuning = Tuning(temperature=2)
    return MultiSWAG(members)


@pytest.mark.parametrize("window", [1, 150, 10**6])
@pytest.mark.parametrize(
    ("make", "inputs", "options"),
    [
        (
            lambda: collected(Tokens()),
            [{"input_ids": text, "labels": text} for text in TEXTS],
            {"likelihood": Categorical(shift=True), "antithetic": True},
        ),
        (tempered_mixture, X, {"targets": Y, "batch_size": 2, "bn_data": X + 1}),
        (lambda: Predictor(collected(mlp())), DataLoader(TensorDataset(X, Y), 3), {}),
        (lambda: collected(nn.Conv2d(2, 3, 1)), (rows(1, 2, 7, 1), Y), {}),
    ],
)
def test_the_scores_are_those_of_a_full_prediction(make, inputs, options, window, monkeypatch):
    monkeypatch.setattr("pyro_swag.networks.averaging.SCORE_WINDOW_BYTES", window)
    monkeypatch.setattr("pyro_swag.networks.averaging.SCORE_BLOCK", 12)
    posterior = make()
    found, expected = (
        predict(posterior, inputs, num_samples=5, generator=rng(), scores_only=only, **options)
        for only in (True, False)
    )
    for name in ("log_density", "entropy", "mutual_information", "targets", "scored"):
        assert_close(getattr(found, name), getattr(expected, name), equal_nan=True)
    assert found.nll == pytest.approx(expected.nll)


def test_every_batch_meets_the_same_draws_without_a_generator(monkeypatch):
    monkeypatch.setattr("pyro_swag.networks.averaging.SCORE_WINDOW_BYTES", 1)
    entropy = predict(collected(mlp()), [X, X], num_samples=2, scores_only=True).entropy
    assert torch.equal(entropy[:7], entropy[7:])


def test_memory_does_not_grow_with_the_tokens(monkeypatch):
    monkeypatch.setattr("pyro_swag.networks.averaging.SCORE_WINDOW_BYTES", 1 << 20)
    kept, peak, growth = token_scores(2000, 100, 4)
    assert kept.ratio < 0.05 and peak.ratio < 0.5 and growth.ratio < 1.05


def test_bad_requests():
    swag = collected(mlp())
    for options in ({"likelihood": "gaussian"}, {"keep_draws": True}):
        with pytest.raises(SWAGError, match="scores_only needs"):
            predict(swag, X, scores_only=True, **options)
    with pytest.raises(DivergenceError, match="Check the inputs"):
        predict(swag, X * torch.nan, scores_only=True)
    with pytest.raises(SWAGError, match="2 more targets"):
        predict(swag, X[:5], targets=Y, scores_only=True)

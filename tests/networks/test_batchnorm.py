import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from pyro_swag import Predictor, SWAGError, SWAGWarning, predict
from tests.core.scenarios import rng
from tests.networks.scenarios import (
    collected,
    fingerprint,
    flat_draws,
    loaded_copies,
    normalised,
    plain_outputs,
    rows,
)

X, TRAINING = rows(5, 4), 2 + rows(9, 4, seed=1)


@torch.no_grad()
def with_exact_statistics(swag, count, make=None):
    outputs = []
    for twin in loaded_copies(swag, count, make):
        hidden = twin[0](TRAINING)
        twin[1].running_mean, twin[1].running_var = hidden.mean(0), hidden.var(0)
        outputs.append(twin(X))
    return torch.stack(outputs).softmax(-1).mean(0)


def test_inputs_one_and_three_give_each_draw_a_running_mean_of_2w_plus_b():
    net = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    swag, seen = collected(net), []
    net.register_forward_hook(
        lambda module, inputs, output: seen.append((module[1].running_mean.item(), output.grad_fn))
    )
    bn_data = torch.tensor([[1.0], [3.0]], requires_grad=True)
    predict(swag, torch.zeros(1, 1), "gaussian", 3, bn_data, rng(), differentiable=True)
    expected = [(2 * flat[0] + flat[1]).item() for flat in flat_draws(swag, 3)]
    assert [mean for mean, _ in seen[1::2]] == pytest.approx(expected)
    assert [graph for _, graph in seen[::2]] == [None] * 3


@pytest.mark.parametrize("batch_size", [9, 5, 4, 1])
def test_statistics_are_those_of_all_rows_however_they_are_batched(batch_size):
    net = normalised()
    swag = collected(net)
    before = fingerprint(net)
    loader = DataLoader(TRAINING, batch_size=batch_size, shuffle=True)
    found = predict(swag, X, num_samples=3, bn_data=loader, generator=rng()).mean
    assert_close(found, with_exact_statistics(swag, 3))
    assert fingerprint(net) == before


def test_deeper_layers_match_torchs_update_bn():
    layers = [nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 2, 2)]
    swag = collected(nn.Sequential(*layers, nn.BatchNorm2d(2)))
    images = rows(6, 2, 5, 5)
    expected = swag.swa_network(bn_data=False)
    torch.optim.swa_utils.update_bn([images], expected)
    assert_close(swag.swa_network(images)(images), expected(images))


def test_synchronised_and_compiled_layers():
    synchronised = collected(nn.SyncBatchNorm.convert_sync_batchnorm(normalised()))
    compiled = collected(normalised())
    compiled.weights.network.compile(backend="eager")
    predict(compiled, TRAINING, num_samples=1, bn_data=False)
    for swag in (synchronised, compiled):
        found = predict(swag, X, num_samples=3, bn_data=TRAINING, generator=rng()).mean
        assert_close(found, with_exact_statistics(swag, 3, normalised))


def test_without_bn_data_there_is_one_warning_unless_declined():
    swag = collected(normalised())
    with pytest.warns(SWAGWarning, match="bn_data") as caught:
        warned = predict(swag, X, num_samples=3, generator=rng()).mean
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(warned, plain_outputs(swag, 3, X).softmax(-1).mean(0))
    assert_close(predict(swag, X, num_samples=3, bn_data=False, generator=rng()).mean, warned)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_scripted_layers_are_not_silently_left_stale():
    swag = collected(torch.jit.script(normalised()))
    with pytest.warns(SWAGWarning, match="bn_data"):
        predict(swag, X, num_samples=1)
    with pytest.raises(SWAGError, match="before scripting"):
        predict(swag, X, bn_data=TRAINING)


@pytest.mark.parametrize(
    ("bn_data", "message"), [([], "empty"), (iter([X]), "one-shot"), (X[:1], "single row")]
)
def test_bad_bn_data(bn_data, message):
    net = normalised()
    swag = collected(net)
    before = fingerprint(net)
    with pytest.raises(SWAGError, match=message):
        predict(swag, X, bn_data=bn_data)
    assert fingerprint(net) == before


def test_a_predictor_keeps_its_draws_and_their_statistics():
    net = normalised()
    swag = collected(net)
    expected = with_exact_statistics(swag, 3)
    predictor = Predictor(swag, num_samples=3, bn_data=TRAINING, generator=rng())
    net(TRAINING)
    swag.collect()
    calls = []
    net.register_forward_hook(lambda *_: calls.append(1))
    assert_close(predictor(X).mean, expected)
    assert_close(predictor(X[:1]).mean, expected[:1])
    assert len(calls) == 6


def test_a_bfloat16_network_refreshes_from_float32_data():
    net = normalised()
    swag = collected(net)
    expected = with_exact_statistics(swag, 3)
    net.bfloat16()
    found = predict(swag, X, num_samples=3, bn_data=list(TRAINING.split(3)), generator=rng()).mean
    assert_close(found, expected, atol=0.02, rtol=0)

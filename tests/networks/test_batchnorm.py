import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from pyro_swag import SWAG, MultiSWAG, Predictor, SWAGError, lift, predict
from pyro_swag.networks.batches import Batch
from pyro_swag.networks.batchnorm import BatchNormRows
from tests.core.scenarios import rng
from tests.networks.scenarios import (
    collected,
    fingerprint,
    flat_draws,
    loaded_copies,
    normalised,
    plain_outputs,
    rows,
    wander,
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


def test_bn_data_is_needed_once_and_again_after_loading():
    swag = collected(normalised())
    for call in (lambda: predict(swag, X), lambda: Predictor(swag), lambda: lift(swag)):
        with pytest.raises(SWAGError, match="Pass bn_data"):
            call()
    kept = predict(swag, X, num_samples=3, bn_data=False, generator=rng()).mean
    assert_close(kept, plain_outputs(swag, 3, X).softmax(-1).mean(0))
    predict(swag.variant("swa"), X, bn_data=TRAINING)
    for posterior in (swag, copy.deepcopy(swag)):
        found = predict(posterior, X, num_samples=3, generator=rng()).mean
        assert_close(found, with_exact_statistics(swag, 3))
    loaded = SWAG(normalised())
    loaded.load_state_dict(swag.state_dict())
    for posterior in (loaded, pickle.loads(pickle.dumps(swag))):
        with pytest.raises(SWAGError, match="again after loading"):
            predict(posterior, X, "categorical")


def test_nothing_that_is_saved_holds_a_row(tmp_path):
    table = rows(40, 4, seed=2)
    swag = collected(normalised())
    predictor = Predictor(
        MultiSWAG([swag, collected(normalised())]), None, 4, table[:20].split(5)[0]
    )
    predictor(table[20:])
    blobs = [pickle.dumps(each) for each in (swag, swag.state_dict(), predictor, lift(swag))]
    for each in (swag, predictor):
        each.save(tmp_path / "file")
        blobs.append((tmp_path / "file").read_bytes())
    assert table[3].numpy().tobytes() in pickle.dumps(table[:1])  # A view holds its whole table.
    assert not any(row.numpy().tobytes() in blob for row in table for blob in blobs)
    assert_close(pickle.loads(blobs[2])(X).mean, predictor(X).mean)


@pytest.mark.parametrize(("size", "batch_size"), [(1, None), (25, None), (300, 16)])
def test_the_order_of_bn_data_does_not_matter(size, batch_size):
    net = nn.Sequential(*normalised()[:3], nn.Linear(6, 4), normalised())
    swag, sizes, seen = collected(net).variant("swa"), [], []
    by_class = rows(300, 4) + 4 * torch.eye(3, 4).repeat_interleave(100, 0)
    right = swag.swa_network(by_class)[4][1]
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    net.register_forward_hook(
        lambda *_: seen.append((net[4][1].running_mean, net[4][1].running_var))
    )
    predict(swag, X, bn_data=list(by_class.split(size)), batch_size=batch_size)
    assert ((seen[-1][0] - right.running_mean) / right.running_var.sqrt()).abs().max() < 0.2
    assert (seen[-1][1] / right.running_var).log().abs().max() < 0.15
    assert max(sizes[:-1]) == (batch_size or size)


def test_a_sample_of_sorted_rows_is_uniform_and_keeps_rows_together():
    numbers = torch.arange(5000.0)[:, None]
    batches = [Batch((part,), {"other": -part}) for part in numbers.split(64)]
    kept = list(BatchNormRows(batches, limit=500).batches())
    values = torch.cat([batch.args[0] for batch in kept])
    assert len(values.unique()) == 500 and abs(values.mean() - 2500) < 200
    assert all(torch.equal(b.args[0], -b.kwargs["other"]) and b.args[0].std() > 1000 for b in kept)


@pytest.mark.parametrize("trains_between", [False, True])
def test_statistics_are_kept_only_if_training_never_updated_them(trains_between):
    net = normalised().eval()
    net[1].running_var.fill_(9.0)
    swag = collected(net)
    if trains_between:
        net.train()(X)
    net.eval()  # As for validation.
    found = wander(swag, 1).swa_network(TRAINING)[1].running_var
    assert (found == 9).all() != trains_between


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_scripted_layers_are_not_silently_left_stale():
    swag = collected(torch.jit.script(normalised()))
    with pytest.raises(SWAGError, match="Pass bn_data"):
        predict(swag, X, num_samples=1)
    with pytest.raises(SWAGError, match="before scripting"):
        predict(swag, X, bn_data=TRAINING)


def test_a_layer_that_normalises_by_itself_is_refused_unless_it_is_unused():
    class Fused(nn.BatchNorm1d):
        def forward(self, x):
            return (x - self.running_mean) / self.running_var.sqrt()

    with pytest.raises(SWAGError, match="functional.batch_norm"):
        predict(collected(nn.Sequential(nn.Linear(4, 3), Fused(3))), X, bn_data=TRAINING)
    net = normalised()
    net[3].auxiliary = Fused(3)
    swag = collected(net)
    found = predict(swag, X, num_samples=3, bn_data=TRAINING, generator=rng()).mean
    assert_close(found, with_exact_statistics(swag, 3))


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

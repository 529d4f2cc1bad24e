import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import SWAGError, SWAGWarning, predict
from pyro_swag.settings import networks as settings
from tests.core.scenarios import rng
from tests.networks.scenarios import Masked, Tokens, collected, mlp, plain_outputs, rows

X, Y = rows(7, 4), torch.arange(7) % 3
MASK = rows(7, 4, seed=1) > 0
DATASET = TensorDataset(X, Y)


def run(swag, inputs, *args, **options):
    return predict(swag, inputs, *args, num_samples=4, generator=rng(), **options)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (X, {"targets": Y}),
        (X, {"targets": Y.int()[:, None], "batch_size": 3}),
        (X.double().numpy()[::-1].copy()[::-1], {"targets": Y.numpy()}),
        (pd.DataFrame(X.numpy()), {"targets": pd.Series(Y.numpy(), index=range(7, 0, -1))}),
        ((X, Y), {}),
        ([X, Y], {}),
        (list(X.split(4)), {"targets": Y.tolist()}),
        (DataLoader(DATASET, batch_size=3), {}),
        ({"input": X, "label": Y, "name": np.array(list("abcdefg"))}, {}),
        ([{"image": X, "label": Y}], {}),
        ([(Y, "notes", X)], {"unpack": lambda batch: (batch[2], batch[0])}),
    ],
)
def test_every_form_of_the_same_rows_gives_the_same_result(inputs, options):
    swag = collected(mlp())
    expected = plain_outputs(swag, 4, X).softmax(-1).mean(0)
    prediction = run(swag, inputs, **options)
    assert_close(prediction.mean, expected)
    assert_close(prediction.log_density, expected[range(7), Y].log())


@pytest.mark.parametrize(
    "batch",
    [
        (X, MASK, Y),
        [X, MASK, Y],
        ((X, MASK), Y),
        {"mask": MASK, "x": X, "labels": Y},
        ({"x": X, "mask": MASK}, Y),
    ],
)
def test_two_inputs_serve_refreshing_predicting_and_tuning(batch):
    swag = collected(Masked())
    plain = collected(swag.weights.network.body)
    plain.collection = swag.collection
    expected = run(plain, (X * MASK, Y), bn_data=X * MASK)
    for inputs in (batch, [batch]):
        assert_close(run(swag, inputs, bn_data=inputs).log_density, expected.log_density)
    assert_close(run(swag, (X, MASK), bn_data=(X, MASK)).mean, expected.mean)
    tuned = swag.tune([batch], num_samples=2, bn_data=[batch], generator=rng(), scales=False)
    assert tuned == plain.tune(
        (X * MASK, Y), num_samples=2, bn_data=X * MASK, generator=rng(), scales=False
    )


def test_an_optional_mask_is_told_from_token_labels():
    swag = collected(Tokens())
    tokens, labels = torch.randint(5, (2, 3, 4), generator=rng())
    mask = (tokens > 1).long()
    masked = plain_outputs(swag, 4, tokens, mask).softmax(-1).mean(0)
    assert_close(run(swag, [(tokens, mask)]).mean, masked)
    with pytest.warns(SWAGWarning, match="taken as the targets"):
        prediction = run(swag, [(tokens, labels)])
    assert_close(prediction.log_density, run(swag, tokens, targets=labels).log_density)


def test_token_batches_of_different_lengths_are_padded():
    swag = collected(Tokens())
    short, long = (torch.randint(5, (2, length), generator=rng()) for length in (3, 5))
    parts = [run(swag, tokens, targets=4 - tokens) for tokens in (short, long)]
    assert_close(run(swag, [short, long]).mean[2:], parts[1].mean)
    joined = run(swag, [{"input_ids": tokens, "labels": 4 - tokens} for tokens in (short, long)])
    assert_close(joined.mean[:2, :3], parts[0].mean)
    assert joined.mean[:2, 3:].isnan().all()
    assert joined.nll == pytest.approx((6 * parts[0].nll + 10 * parts[1].nll) / 16)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(("outputs", "likelihood"), [(3, "categorical"), (1, "bernoulli")])
def test_one_row_batches_of_a_network_that_squeezes(batch_size, outputs, likelihood):
    net = mlp(outputs)
    net.register_forward_hook(lambda module, inputs, output: output.squeeze())
    swag = collected(net)
    whole, split = (
        run(swag, X, likelihood, targets=Y % 2, batch_size=size) for size in (None, batch_size)
    )
    assert_close(split.mean, whole.mean)
    assert_close(split.log_density, whole.log_density)


def test_a_forward_that_takes_the_dict_itself():
    class Named(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["features"])

    swag = collected(Named(4, 3))
    expected = plain_outputs(swag, 4, {"features": X}).softmax(-1).mean(0)
    assert_close(run(swag, {"features": X, "label": Y}).mean, expected)


def test_a_shuffled_loader_is_read_once_or_refused(monkeypatch):
    swag, shuffled = collected(mlp()), DataLoader(DATASET, batch_size=3, shuffle=True)
    expected = run(swag, (X, Y)).log_density
    assert_close(run(swag, shuffled).log_density.sort().values, expected.sort().values)
    with pytest.raises(SWAGError, match="would not line up"):
        run(swag, shuffled, targets=Y)
    monkeypatch.setattr(settings, "CACHE_BYTES", 50)
    assert_close(run(swag, DataLoader(DATASET, batch_size=3)).log_density, expected)
    with pytest.raises(SWAGError, match="Turn off shuffling"):
        run(swag, shuffled)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "empty"),
        (X[:0], {}, "empty"),
        (DataLoader([]), {}, "empty"),
        (iter([X]), {}, "one-shot"),
        (DATASET, {}, "DataLoader"),
        ([(X, X, Y)], {}, "unpack="),
        (X, {"targets": Y[:5]}, "do not match"),
        (X[:5], {"targets": Y}, "2 more targets"),
        (X, {"targets": Y + 1}, "Label 3 is out of range"),
        (X, {"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_batches(inputs, options, message):
    with pytest.raises(SWAGError, match=message):
        run(collected(mlp()), inputs, **options)


def test_labels_of_unseen_classes_fail_only_when_scored():
    swag = collected(mlp())
    prediction = run(swag, [(X, Y + 5)])
    assert_close(prediction.entropy, run(swag, X).entropy)
    with pytest.raises(SWAGError, match="Label 5 is out of range"):
        _ = prediction.nll

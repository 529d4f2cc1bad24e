"""Minibatches, held-out rows and fingerprints, for every way of passing the data."""

import copy
import json
from itertools import islice

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pyro_swag import SWAGError, SWAGWarning
from pyro_swag.models.log_joint import trace_at
from pyro_swag.models.observations import counted, held_out_terms
from tests.models.potentials import (
    POINTS,
    assert_close,
    batches_of,
    declared,
    linear,
    linear_losses,
    loader,
    losses,
    rows,
    target_of,
    weights,
)

X, Y = rows()


def subsampled(x, y):
    w = weights()
    with pyro.plate("rows", len(x), subsample_size=16) as chosen:
        pyro.sample("y", dist.Normal(x[chosen] @ w, 1.0), obs=y[chosen])


def through_subsample(x, y):
    w = weights()
    with pyro.plate("rows", len(x), subsample_size=16):
        x, y = pyro.subsample(x, event_dim=1), pyro.subsample(y, event_dim=0)
        pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)


def full_blocks_only(x, y):
    w = weights()
    with pyro.plate("rows", len(x), subsample_size=16) as chosen:
        pyro.sample("y", dist.Normal(x[chosen].view(16, 2) @ w, 1.0), obs=y[chosen])


class Augmented(Dataset):
    """Adds a column of noise that the model ignores."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return torch.cat([self.x[row], torch.rand(1)]), self.y[row]


class Stream(IterableDataset):
    def __init__(self, x, y, shuffles):
        self.x, self.y, self.shuffles = x, y, shuffles
        self.generator = torch.Generator().manual_seed(1)

    def __iter__(self):
        order = torch.randperm(60, generator=self.generator) if self.shuffles else torch.arange(60)
        return ((self.x[part], self.y[part]) for part in order.split(16))


def ignoring_noise(x, y):
    linear(x[:, :2], y)


def with_names(x, y, names):
    linear(x, y)


WAYS = {
    "tensors": lambda x, y: (linear, x, y),
    "declared": lambda x, y: (declared, x, y),
    "closed over": lambda x, y: (lambda: linear(x, y),),
    "plate": lambda x, y: (subsampled, x, y),
    "plate with pyro.subsample": lambda x, y: (through_subsample, x, y),
    "padded plate": lambda x, y: (full_blocks_only, x, y),
    "shuffling": lambda x, y: (linear, loader(x, y, shuffle=True)),
    "declared loader": lambda x, y: (declared, loader(x, y, shuffle=True)),
    "augmenting": lambda x, y: (ignoring_noise, DataLoader(Augmented(x, y), 16, shuffle=True)),
    "list": lambda x, y: (linear, list(loader(x, y))),
    "whole batches": lambda x, y: (
        with_names,
        [(*batch, f"file {n}") for n, batch in enumerate(loader(x, y, size=12))],
    ),
    "stream": lambda x, y: (linear, Stream(x, y, shuffles=False)),
    "shuffling stream": lambda x, y: (linear, Stream(x, y, shuffles=True)),
}


def observed(target, calls):
    """Which of the rows some calls score."""
    traces = (trace_at(target.model, {"w": POINTS[0]}, call) for call in calls)
    values = [t.nodes["y"]["value"][counted(t.nodes["y"])] for t in traces]
    return torch.isin(Y, torch.cat(values))


@pytest.mark.parametrize("way", WAYS)
def test_held_out_rows_stay_out_and_the_rest_stand_for_themselves(way):
    target = target_of(*WAYS[way](X, Y))
    assert_close(losses(target), linear_losses(X, Y))
    whole = target.data.in_batches(16)
    rest, calls = whole.hold_out(0.5, 12, torch.Generator().manual_seed(3))
    training, is_held = target.on(rest), observed(target, calls)
    assert (whole.num_rows, is_held.sum(), rest.num_rows) == (60, 12, 48)
    expected = linear_losses(X[~is_held], Y[~is_held])
    assert_close(losses(training), expected)
    batches = batches_of(training, 20 * rest.num_batches)
    assert observed(target, batches).equal(~is_held)
    assert torch.allclose(
        losses(training, batches), expected, rtol=0.08 if "plate" in way else 1e-5
    )
    assert rest.num_batches == {"closed over": 1, "whole batches": 4}.get(way, 3)
    terms = torch.cat([held_out_terms(trace_at(target.model, {"w": POINTS[0]}, c)) for c in calls])
    assert_close(terms.sum(), dist.Normal(X @ POINTS[0], 1.0).log_prob(Y)[is_held].sum())
    if way != "shuffling stream":
        _, again = whole.hold_out(0.5, 12, torch.Generator().manual_seed(3))
        assert observed(target, again).equal(is_held)


def test_a_model_that_needs_full_batches_gets_them_beside_held_out_rows():
    def model(x, y):
        linear(x.view(8, 2), y)

    target = target_of(model, loader(X, Y, size=8, shuffle=True, drop_last=True))
    rest, calls = target.data.hold_out(0.2, 100)
    is_held = observed(target, calls)
    assert is_held.sum() == 8
    assert observed(target, batches_of(target.on(rest), 60)).equal(~is_held)


def test_rows_that_cannot_be_recognised_are_not_held_out():
    class Jittered(IterableDataset):
        def __iter__(self):
            return ((X[p] + torch.randn(()), Y[p]) for p in torch.randperm(60).split(16))

    assert target_of(linear, Jittered()).data.hold_out(0.2, 100) is None


@pytest.mark.parametrize("way", WAYS)
def test_a_fingerprint_tells_other_data_of_the_same_length(way):
    def fingerprint(x, y):
        return json.loads(json.dumps(target_of(*WAYS[way](x, y)).data.fingerprint()))

    nudged = X.clone()
    nudged[37, 1] += 1e-3
    found = [fingerprint(x, y) for x, y in [(X, Y), (X, Y), (X, -Y), (X, Y.flip(0)), (nudged, Y)]]
    assert found[0] == found[1] and found[0] not in found[2 : 4 if way == "closed over" else 5]


def test_a_fingerprint_ignores_the_order_of_the_rows():
    loaders = loader(X, Y), loader(X, Y, shuffle=True, generator=torch.Generator().manual_seed(5))
    first, second = (target_of(linear, each).data.fingerprint() for each in loaders)
    assert first == second


def test_a_table_that_is_as_long_as_the_rows_by_chance_is_not_cut():
    codes = torch.randint(3, (60,))
    target = target_of(lambda table, codes, y: linear(table[codes], y), X, codes, Y)
    assert target.data.in_batches(20) is target.data


def test_rows_that_are_indexed_never_meet_an_index_out_of_range():
    neighbours, lengths = torch.randperm(60), set()

    def model(x, y):
        lengths.add(len(x))
        linear(x + x[neighbours], y)

    target = target_of(model, X, Y)
    assert target.data.in_batches(20) is target.data and lengths == {60}


def test_rows_along_the_last_axis_are_cut_there():
    target = target_of(lambda x, y: linear(x.T, y), X.T, Y)
    target = target.on(target.data.in_batches(25))
    assert batches_of(target, 1)[0].args[0].shape == (2, 25)
    assert_close(losses(target), linear_losses(X, Y))


def test_rows_that_depend_on_each_other_are_not_cut():
    target = target_of(lambda x, y: linear(x.cumsum(0), y), X, Y)
    assert target.data.in_batches(20) is target.data


@pytest.mark.parametrize("merged_bytes", [1, 1500, 1 << 22])
def test_an_exact_pass_takes_as_many_rows_at_a_time_as_it_can_afford(merged_bytes, monkeypatch):
    monkeypatch.setattr("pyro_swag.models.rows.MERGED_BYTES", merged_bytes)
    for given in [(subsampled, X, Y), (linear, loader(X, Y, size=4))]:
        target = target_of(*given)
        assert_close(losses(target), linear_losses(X, Y))
        assert (len(target.data.epoch) == 1) == (merged_bytes > 1500)
        assert (len(target.data.epoch) == target.data.num_batches) == (merged_bytes == 1)


@pytest.mark.parametrize("merged_bytes", [1, 1 << 22])
def test_nested_and_sequential_subsampled_plates(merged_bytes, monkeypatch):
    def nested(x, y):
        w = weights()
        with pyro.plate("a", 6, 4, dim=-2) as a, pyro.plate("b", 10, 3, dim=-1) as b:
            chosen = 10 * a[:, None] + b
            pyro.sample("y", dist.Normal(x[chosen] @ w, 1.0), obs=y[chosen])

    def sequential(x, y):
        w = weights()
        for group in pyro.plate("groups", 5, subsample_size=2):
            part = slice(12 * group, 12 * group + 12)
            pyro.sample(f"y{group}", dist.Normal(x[part] @ w, 1.0).to_event(1), obs=y[part])

    monkeypatch.setattr("pyro_swag.models.rows.MERGED_BYTES", merged_bytes)
    for model in (nested, sequential):
        assert_close(losses(target_of(model, X, Y)), linear_losses(X, Y))


def test_a_second_plate_that_insists_on_its_size_is_refused():
    def model(x, y):
        full_blocks_only(x, y)
        with pyro.plate("others", 20, subsample_size=5) as chosen:
            pyro.sample("z", dist.Normal(torch.zeros(5), 1.0), obs=y[chosen])

    with pytest.raises(SWAGError, match="other than 'rows'.*any number of rows"):
        target_of(model, X, Y)


@pytest.mark.parametrize("given", [(X, Y), (loader(X, Y, shuffle=True),)])
def test_dropout_and_batchnorm_are_batched_quietly_and_left_as_they_were(given):
    net = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    before = copy.deepcopy(net.state_dict())
    data = target_of(lambda x, y: linear(net(x), y), *given).data.in_batches(16)
    training, _ = data.hold_out(0.2, 11)
    assert min(len(call.args[0]) for call in islice(training.stream(), 8)) >= 16
    assert training.is_random and net.training
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_the_exact_pass_of_a_random_model_averages_fixed_runs():
    target = target_of(lambda x, y: linear(x, y + torch.randn_like(y)), X, Y)
    with pytest.warns(SWAGWarning, match="random"):
        found = target.value(POINTS, target.params)
    assert found.equal(target.value(POINTS, target.params))
    # Each of the 60 noises adds a half on average, and one run is off by about 15.
    torch.testing.assert_close(found, linear_losses(X, Y) + 30, rtol=0, atol=9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_logistic_loss_at_many_points_is_that_at_each(dtype):
    def model(x, y):
        w = pyro.sample("w", dist.Normal(x.new_zeros(2), 2.0).to_event(1))
        with pyro.plate("rows", len(x), subsample_size=16) as chosen:
            pyro.sample("y", dist.Bernoulli(logits=x[chosen] @ w), obs=y[chosen])

    x, y = X.to(dtype), (Y > 0).to(dtype)
    points = torch.cat([POINTS, 15 * POINTS, 200 * POINTS]).to(dtype)
    target = target_of(model, x, y)
    expected = dist.Bernoulli(logits=points @ x.T).log_prob(y).sum(1)
    expected = expected + dist.Normal(x.new_zeros(2), 2.0).log_prob(points).sum(1)
    torch.testing.assert_close(-target.value(points, target.params).to(dtype), expected)

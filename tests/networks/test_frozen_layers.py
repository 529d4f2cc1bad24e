"""Frozen layers that no draw affects run once, and the results are those of running them all."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyro_swag import predict
from tests.core.scenarios import rng
from tests.networks.scenarios import collected, loaded_copies, plain_outputs, rows

X, Y = rows(8, 4), torch.arange(8) % 3


class Headed(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))
        self.head, self.last = nn.Linear(3, 3), nn.Linear(3, 3)
        self.finish, self.calls = finish, []

    def forward(self, x):
        self.calls.append(len(x))
        return self.finish(self, self.body(x).flatten(1))


def added_in_place(net, hidden):
    hidden += net.head(hidden)
    return hidden


def written_into(net, hidden):
    outputs = torch.zeros(len(hidden), 3)
    outputs[:, :2] = net.head(hidden)[:, :2]
    return outputs + net.head(hidden)


def through_numpy(net, hidden):
    return net.head(hidden) + torch.from_numpy(net.head(hidden).numpy() ** 2)


def branching(net, hidden):
    outputs = net.head(hidden)
    return outputs if outputs.sum().mul(1e3).sin() > 0 else -outputs


@pytest.mark.parametrize(
    ("finish", "is_skipped"),
    [
        (lambda net, hidden: net.head(hidden), True),
        (lambda net, hidden: net.last(net.head(hidden).relu_()).view(len(hidden), -1), True),
        (lambda net, hidden: {"logits": hidden + net.head(hidden), "hidden": hidden}, True),
        (added_in_place, True),
        (written_into, False),
        (through_numpy, False),
        (branching, False),
    ],
)
@torch.no_grad()
def test_a_head_is_replayed_or_else_run_in_full(finish, is_skipped):
    swag = collected(net := Headed(finish).eval(), params="head")
    found = predict(swag, X, num_samples=12, generator=rng(), batch_size=5, keep_draws=True)
    assert (len(net.calls) == 3) == is_skipped  # Each batch once, and one check of the replay.
    each = [[twin(part) for part in X.split(5)] for twin in loaded_copies(swag, 12)]
    logits = [torch.cat([p["logits"] if isinstance(p, dict) else p for p in ps]) for ps in each]
    assert_close(found.draws, torch.stack(logits).softmax(-1))


@pytest.mark.parametrize(("params", "passes"), [("head", 4), ("body.0", 24)])
@torch.no_grad()
def test_statistics_are_measured_once_unless_a_draw_changes_them(params, passes):
    swag = collected(net := Headed(lambda net, hidden: net.head(hidden)), params=params)
    found = predict(swag, X, num_samples=12, bn_data=X + 2, generator=rng(), keep_draws=True)
    assert len(net.calls) == passes + (params != "head")
    for twin, draw in zip(loaded_copies(swag, 12), found.draws, strict=True):
        hidden = twin.body[0](X + 2)
        twin.body[1].running_mean, twin.body[1].running_var = hidden.mean(0), hidden.var(0)
        assert_close(draw, twin(X).softmax(-1))


def test_tune_runs_the_backbone_a_few_times_in_all():
    swag = collected(net := Headed(lambda net, hidden: net.head(hidden)).eval(), params="head")
    swag.tune((X, Y), num_samples=6)
    assert len(net.calls) <= 3
    expected = (plain_outputs(swag, 3, X) / swag.tuning.temperature).softmax(-1).mean(0)
    assert_close(predict(swag, X, num_samples=3, generator=rng()).mean, expected)

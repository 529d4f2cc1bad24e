"""predict() against separate copies of each kind of network."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from pyro_swag import SWAG, predict
from tests.core.scenarios import rng
from tests.networks.scenarios import Tokens, collected, fingerprint, mlp, plain_outputs, rows

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(4, 3, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0][:, -1]


class Pruned(nn.Linear):
    def forward(self, x):
        self.weight.data[:, 0] = 0
        return super().forward(x)


class Shifting(nn.Linear):
    def forward(self, x):
        return super().forward(x.sub_(1))


class TwoInputs(nn.Linear):
    def forward(self, x, shift):
        return nn.functional.linear(x + shift, self.weight, self.bias)


def twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer)


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def convolution():
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 3))
    return net.to(memory_format=torch.channels_last)


def partly_frozen():
    net = mlp()
    net[0].requires_grad_(False)
    return net


TOKENS = torch.randint(5, (3, 4), generator=rng())
CASES = {
    "dropout": (lambda: nn.Sequential(nn.Dropout(), mlp()), rows(5, 4)),
    "lstm": (lambda: Recurrent(nn.LSTM), rows(5, 2, 4)),
    "gru": (lambda: Recurrent(nn.GRU), rows(5, 2, 4)),
    "attention": (attention, rows(5, 2, 4)),
    "tied": (Tokens, TOKENS),
    "registered twice": (twice, rows(5, 4)),
    "frozen": (partly_frozen, rows(5, 4)),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)), rows(5, 4)),
    "spectral norm hook": (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), rows(5, 4)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(4, 3)), rows(5, 4)),
    "weight norm hook": (lambda: nn.utils.weight_norm(nn.Linear(4, 3)), rows(5, 4)),
    "channels last": (convolution, rows(5, 2, 3, 3)),
    "float64": (lambda: mlp().double(), rows(5, 4).double()),
    "bfloat16": (lambda: mlp().bfloat16(), rows(5, 4).bfloat16()),
    "rewrites its weights": (lambda: Pruned(4, 3), rows(5, 4)),
    "frozen, renormalising embedding": (
        lambda: nn.Sequential(nn.Embedding(5, 4, max_norm=0.5).requires_grad_(False), mlp()),
        TOKENS,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_separate_copies_and_leaves_everything_alone(case):
    make, x = CASES[case]
    net = make()
    swag = collected(net)
    before, mean = fingerprint(net), swag.posterior().mean
    prediction = predict(swag, x, num_samples=4, generator=rng())
    expected = plain_outputs(swag, 4, x, make=make).to(prediction.mean).softmax(-1).mean(0)
    assert_close(prediction.mean, expected)
    averaged = predict(swag.variant("swa"), x).mean
    assert_close(swag.swa_network()(x).to(averaged).softmax(-1), averaged)
    assert fingerprint(net) == before
    assert torch.equal(swag.posterior().mean, mean)


def compiled_inside(net):
    return nn.Sequential(torch.compile(net[0], backend="eager"), *net[1:])


@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        lambda net: torch.jit.trace(net, rows(2, 4)),
        lambda net: torch.compile(net, backend="eager"),
        compiled_inside,
    ],
    ids=["scripted", "traced", "compiled", "compiled inside"],
)
def test_wrapped_networks_predict_and_save_as_the_bare_one(wrap):
    net, x = mlp(), rows(5, 4)
    bare, wrapped = collected(net), wrap(net)
    output = wrapped(x)
    swag, back = SWAG(wrapped), SWAG(mlp())
    swag.load_state_dict(bare.state_dict())
    back.load_state_dict(swag.state_dict())
    expected = plain_outputs(bare, 3, x).softmax(-1).mean(0)
    for collector in (swag, back):
        assert_close(predict(collector, x, "categorical", 3, generator=rng()).mean, expected)
    assert torch.equal(wrapped(x), output) and wrapped.training


def test_a_scripted_network_keeps_its_second_input():
    net, batch = TwoInputs(4, 3), (rows(5, 4), rows(5, 4, seed=1))
    swag = collected(torch.jit.script(net))
    expected = plain_outputs(swag, 3, *batch, make=lambda: TwoInputs(4, 3)).softmax(-1).mean(0)
    assert_close(predict(swag, [batch], num_samples=3, generator=rng()).mean, expected)


def test_a_forward_that_changes_its_inputs_sees_the_originals_in_every_draw():
    swag, x = collected(Shifting(4, 3)), rows(5, 4)
    expected = plain_outputs(swag, 3, x - 1, make=lambda: nn.Linear(4, 3)).softmax(-1).mean(0)
    assert_close(predict(swag, x, num_samples=3, generator=rng()).mean, expected)
    assert torch.equal(x, rows(5, 4))


def test_a_float32_head_on_a_bfloat16_body():
    net = mlp()
    net[0].bfloat16()
    net[1].register_forward_hook(lambda module, inputs, output: output.float())
    swag, x = collected(net, params="2"), rows(5, 4).bfloat16()
    expected = plain_outputs(swag, 3, x).softmax(-1).mean(0)
    assert_close(predict(swag, x, num_samples=3, generator=rng()).mean, expected)


def test_autocast_does_not_reuse_one_draws_weights():
    swag, x = collected(mlp()), rows(5, 4)
    with torch.autocast("cpu"):
        mixed = predict(swag, x, num_samples=4, generator=rng(), keep_draws=True).draws
    assert_close(mixed, plain_outputs(swag, 4, x).softmax(-1), atol=0.01, rtol=0)


def test_packed_sequences():
    x = rows(3, 4, 4)
    swag = collected(nn.GRU(4, 2, batch_first=True))
    packed = pack_padded_sequence(x, [2, 4, 3], batch_first=True, enforce_sorted=False)
    found, padded = (
        predict(swag, inputs, "gaussian", 3, generator=rng()) for inputs in (packed, x)
    )
    assert_close(found.mean[:, :2], padded.mean[:, :2])


def test_a_failing_forward_leaves_the_network_alone():
    net = twice()
    swag = collected(net)
    before = fingerprint(net)
    with pytest.raises(RuntimeError, match="shapes"):
        predict(swag, rows(5, 9))
    assert fingerprint(net) == before

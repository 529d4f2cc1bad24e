from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from pyro_swag import MultiSWAG, Predictor, SWAGError, predict
from pyro_swag.baselines import DeepEnsemble, MCDropout
from tests.core.scenarios import rng
from tests.networks.scenarios import Tokens, collected, fingerprint, mlp, normalised, rows

X, TRAINING = rows(5, 4), 2 + rows(9, 4, seed=1)


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.run = lambda x: self.body(x)

    def forward(self, x):
        return self.run(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: collected(normalised()),
        lambda: collected(Closing()),
        lambda: collected(normalised()).variant("swa"),
        lambda: collected(mlp(), rank=4).variant("empirical"),
        lambda: MultiSWAG([collected(normalised()), collected(mlp())]),
        lambda: Predictor(collected(normalised()), num_samples=4, bn_data=TRAINING),
        lambda: DeepEnsemble([mlp(), mlp()]),
        lambda: MCDropout(nn.Sequential(nn.Dropout(), mlp())),
    ],
)
@torch.no_grad()
def test_the_networks_average_to_the_prediction_and_are_separate(make):
    posterior = make()
    before = fingerprint(posterior.weights.network)
    drawn = list(posterior.networks(4, TRAINING, rng()))
    expected = predict(posterior, X, "categorical", 4, TRAINING, rng()).mean
    outputs = []
    for network in drawn:
        outputs.append(network(X).softmax(-1))
        for tensor in network.state_dict().values():
            tensor.zero_()
    assert len(drawn) == 4
    assert_close(torch.stack(outputs).mean(0), expected)
    assert fingerprint(posterior.weights.network) == before


def test_a_drawn_network_is_an_ordinary_module():
    swag = collected(Tokens())
    with torch.inference_mode():
        (drawn,) = swag.networks(1, generator=rng())
    assert drawn.head.weight is drawn.embedding.weight and not drawn.training
    assert_close(parameters_to_vector(drawn.parameters()), swag.sample(1, rng())[0])
    drawn(torch.tensor([1])).sum().backward()
    assert drawn.head.bias.grad.tolist() == [1] * 5
    with pytest.raises(SWAGError, match="bn_data"):
        next(collected(normalised()).networks())
    with pytest.raises(SWAGError, match="n must be"):
        swag.networks(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DeepEnsemble([nn.Linear(1, 1) for _ in range(3)]),
        lambda: Predictor(collected(nn.Linear(1, 1)), num_samples=3),
    ],
)
def test_one_network_at_a_time_favours_no_member(make):
    posterior, generator = make(), rng()
    counts = Counter(next(posterior.networks(1, None, generator)).bias.item() for _ in range(150))
    assert len(counts) == 3 and min(counts.values()) > 33


@torch.no_grad()
def test_one_empirical_draw_is_the_last_snapshot():
    swag = collected(net := nn.Linear(1, 1))
    for seed in range(5):
        drawn = next(swag.variant("empirical").networks(1, None, rng(seed)))
        torch.testing.assert_close(drawn.bias, net.bias)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda out: out.argmax(-1),
        lambda out: [{"boxes": row, "scores": row} for row in out],
        lambda out: ["text"],
        lambda out: [],
        lambda out: out[: int(out[0, 0] * 1e4) % 4 + 1],
    ],
)
def test_outputs_that_cannot_be_averaged_point_to_networks(wrap):
    net = mlp()
    net.register_forward_hook(lambda module, inputs, output: wrap(output))
    with pytest.raises(SWAGError, match=r"swag\.networks"):
        predict(collected(net), X)


def test_other_threads_wait_until_the_network_is_itself_again():
    inside, release = Event(), Event()
    swag = collected(net := normalised(), params="3")
    weights, state = swag.weights.tensors(), swag.state_dict()

    def hold():
        with swag.weights.substituted(torch.zeros(21), {"1.running_mean": torch.ones(6)}):
            inside.set()
            release.wait(5)

    with ThreadPoolExecutor(4) as pool:
        pool.submit(hold)
        inside.wait(5)
        reads = [pool.submit(read) for read in (swag.weights.tensors, swag.state_dict)]
        release.wait(0.1)
        release.set()
    assert reads[0].result()[0] is weights[0] is net[3].weight
    assert_close(reads[1].result(), state)

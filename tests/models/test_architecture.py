import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.nn import PyroSample
from pyro.nn.module import to_pyro_module_
from torch import nn

from pyro_swag import SWAG, lift
from pyro_swag.likelihoods import Gaussian
from pyro_swag.models.architecture import Architecture, is_network
from pyro_swag.models.sites import init_near_prior
from pyro_swag.models.target import Target

ROWS = 24


def normal(name, *shape, scale=1.0):
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def positive(name, *shape):
    return pyro.sample(name, dist.HalfCauchy(1.0).expand(shape).to_event(len(shape)))


def target_of(mean, x=None):
    def model(x, y):
        loc, noise = mean(x).reshape(-1), positive("noise")
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(loc, noise), obs=y)

    x = torch.randn(ROWS, 4) if x is None else x
    return Target.of(model, init_near_prior, (x, torch.randn(ROWS)), {})


def bayesian(net, prefix=""):
    to_pyro_module_(net)
    for name, module in net.named_modules():
        for key, value in [*module.named_parameters(recurse=False)] * name.startswith(prefix):
            setattr(module, key, PyroSample(dist.Normal(0.0, 1.0).expand(value.shape).to_event()))
    return net


def mlp():
    return nn.Sequential(nn.Linear(4, 9), nn.GELU(), nn.Linear(9, 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(1, 5, batch_first=True), nn.Linear(5, 1)

    def forward(self, x):
        return self.head(self.cell(x[..., None])[0][:, -1])


def lifted(net, **options):
    swag = SWAG(net, **options)
    for _ in range(2):
        nn.init.normal_([*net.parameters()][-1])
        swag.collect()
    data = (torch.randn(ROWS, 4), torch.randn(ROWS))
    return Target.of(lift(swag, Gaussian(1.0))[0], init_near_prior, data, {})


def gaussian_process(x):
    projected = x @ normal("projection", 4, 2)
    kernel = (projected[:, None] - projected).pow(2).sum(-1).neg().exp() + torch.eye(ROWS)
    return torch.linalg.cholesky(kernel) @ normal("z", ROWS)


def bounded(x):
    first = pyro.sample("a", dist.Uniform(-1.0, 1.0).expand([4, 3]).to_event())
    return (x @ first).relu() @ pyro.sample("b", dist.Uniform(-1.0, 1.0).expand([3]).to_event())


def pairs():
    return torch.randint(5, (ROWS, 2))


def convolutional():
    layers = nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4, 1)
    return nn.Sequential(*layers)


NETWORKS = {
    "module": lambda: target_of(bayesian(mlp())),
    "last layer": lambda: target_of(bayesian(mlp(), "2")),
    "convolution": lambda: target_of(bayesian(convolutional())),
    "recurrent": lambda: target_of(bayesian(Recurrent(), "head")),
    "function": lambda: target_of(lambda x: torch.tanh(x @ normal("a", 4, 2)) @ normal("b", 2)),
    "einsum": lambda: target_of(
        lambda x: (torch.einsum("ni,hi->nh", x, normal("a", 3, 4)).sin() * normal("b", 3)).sum(-1)
    ),
    "one input": lambda: target_of(
        lambda x: torch.tanh(x[:, :1] * normal("a", 6) + normal("b", 6)) @ normal("c", 6)
    ),
    "embedding": lambda: target_of(
        lambda x: normal("table", 5, 3)[x].mean(1).tanh() @ normal("w", 3), pairs()
    ),
    "bounded": lambda: target_of(bounded),
    "lifted": lambda: lifted(mlp()),
    "lifted last layer": lambda: lifted(mlp(), params="2"),
}
OTHERS = {
    "linear module": lambda: target_of(bayesian(nn.Linear(4, 1))),
    "two linear maps": lambda: target_of(lambda x: x @ normal("a", 4, 3) @ normal("b", 3)),
    "logistic": lambda: target_of(lambda x: torch.sigmoid(x @ normal("w", 4) + normal("b"))),
    "lifted layer": lambda: lifted(nn.Linear(4, 1)),
    "horseshoe": lambda: target_of(
        lambda x: x @ (normal("z", 4) * positive("local", 4) * positive("global"))
    ),
    "item response": lambda: target_of(
        lambda x: torch.sigmoid(normal("ability", 5)[x[:, 0]] * positive("slope", 5)[x[:, 1]]),
        pairs(),
    ),
    "hierarchy": lambda: target_of(
        lambda x: (normal("mean") + positive("sd") * normal("z", 3000))[x[:, 0]], pairs()
    ),
    "factorisation": lambda: target_of(
        lambda x: (nn.functional.softplus(normal("u", 5, 3)[x[:, 0]]) @ normal("v", 3, 5)).gather(
            1, x[:, 1:]
        ),
        pairs(),
    ),
    "gaussian process": lambda: target_of(gaussian_process),
    "sinusoids": lambda: target_of(lambda x: (x[:, :1] * normal("f", 3)).sin() @ normal("a", 3)),
    "mixture of logits": lambda: target_of(
        lambda x: (
            (x @ normal("w", 4, 2)).sigmoid() @ pyro.sample("p", dist.Dirichlet(torch.ones(2)))
        )
    ),
}


@pytest.mark.parametrize("name", [*NETWORKS, *OTHERS])
def test_networks_are_told_from_other_models_by_their_computation(name):
    target = {**NETWORKS, **OTHERS}[name]()
    before = torch.get_rng_state()
    assert is_network(target) == (name in NETWORKS)
    assert torch.equal(torch.get_rng_state(), before)


def test_sizes_follow_the_fan_in_through_slices_and_factors():
    def mean(x):
        flat = normal("flat", 4 * 16 + 16)
        hidden = torch.relu(x @ (2 * flat[:64].reshape(4, 16)) + flat[64:])
        return hidden @ normal("out", 16, scale=positive("spread")) / 2

    target = target_of(mean)
    found = Architecture.of(target)
    sizes, spread = (
        found.layout.unflatten(found.units),
        target.latents.constrain(target.start)["spread"],
    )
    assert sizes["flat"][:64].tolist() == pytest.approx([1 / 2 / 2] * 64, rel=0.25)
    targets = next(target.data.stream()).args[1]
    assert sizes["out"].tolist() == pytest.approx(
        [min(targets.std() / 2, spread).item()] * 16, rel=0.3
    )
    assert {*found.outside} == {"noise", "spread"}
    assert ([*found.noise], [*found.of_priors]) == (["noise"], ["spread"])


def test_a_normalisation_gain_is_centred_on_one():
    net = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.ReLU(), nn.Linear(3, 1))
    target = target_of(bayesian(net))
    centres = target.latents.layout.unflatten(Architecture.of(target).means)
    assert centres["1.weight"].tolist() == [1, 1, 1] and centres["1.bias"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("link", ["logits", "log_softmax", "softmax"])
def test_the_layer_that_gives_the_logits_is_found_behind_a_link(link):
    net = bayesian(nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)))

    def model(x, y):
        outputs = net(x) if link == "logits" else getattr(net(x), link)(-1)
        with pyro.plate("rows", len(y)):
            argument = {"probs" if link == "softmax" else "logits": outputs}
            pyro.sample("y", dist.Categorical(**argument), obs=y)

    target = Target.of(model, init_near_prior, (torch.randn(ROWS, 4), torch.arange(ROWS) % 3), {})
    assert Architecture.of(target).logits == {"2.weight", "2.bias"}

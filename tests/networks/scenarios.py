"""Collectors with made-up trajectories, and model averaging done the slow, plain way."""

import copy

import torch
from torch import nn

from pyro_swag import SWAG
from pyro_swag.networks.likelihoods import as_likelihood
from tests.core.scenarios import rng


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))


def normalised():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def rows(*shape, seed=0):
    return torch.randn(shape, generator=rng(seed))


@torch.no_grad()
def wander(swag, count=5, step=0.1, seed=0):
    """Move the collected weights at random, taking a snapshot after each move."""
    generator = rng(seed)
    for _ in range(count):
        for weight in swag.weights.tensors():
            weight += step * torch.randn(weight.shape, generator=generator).to(weight)
        swag.collect()
    return swag


def collected(net, step=0.1, likelihood="categorical", **options):
    swag = SWAG(net, **{"rank": 3, **options})
    swag.weights.likelihood = likelihood and as_likelihood(likelihood)
    return wander(swag, step=step)


def flat_draws(swag, count, seed=0):
    """The draws that predict() makes with ``generator=rng(seed)``."""
    generator = rng(seed)
    return [swag.sample(1, generator)[0] for _ in range(count)]


@torch.no_grad()
def loaded_copies(swag, count, make=None):
    """For each draw, a separate network in eval mode with that draw copied into it."""
    for flat in flat_draws(swag, count):
        twin = make() if make else copy.deepcopy(swag.weights.network)
        if make:
            twin.load_state_dict(swag.weights.network.state_dict())
        weights = [w for name, w in twin.named_parameters() if name in swag.weights.layout.shapes]
        for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.copy_(part.reshape(weight.shape))
        yield twin.eval()


@torch.no_grad()
def plain_outputs(swag, count, *args, make=None, **kwargs):
    """Each draw's outputs, draws first."""
    return torch.stack([twin(*args, **kwargs) for twin in loaded_copies(swag, count, make)])


def fingerprint(net):
    """Everything about a network that prediction must leave alone."""
    tensors = [*net.named_parameters(remove_duplicate=False), *net.named_buffers()]
    return (
        [(name, id(t), t.requires_grad, t.grad is None, t.tolist()) for name, t in tensors],
        [(module.training, getattr(module, "momentum", None)) for module in net.modules()],
        [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in net.modules()],
    )


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = normalised()

    def forward(self, x, mask):
        return self.body(x * mask)


class Tokens(nn.Module):
    """Logits for each token, from an output layer that is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, attention_mask=None):
        hidden = self.embedding(input_ids)
        return self.head(hidden if attention_mask is None else hidden * attention_mask[..., None])

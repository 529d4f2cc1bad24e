"""A model average as one ordinary module, for export."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.private import tree_map_only
from ..core.validation import unvalidated
from .evaluation import DrawRunner
from .likelihoods import UNKNOWN_NOISE, Likelihood, mean_and_variance
from .stack import DrawStack
from .weights import copy_network, named_tensors


class ModelAverage(nn.Module):
    """Takes the network's inputs, and returns the predictive mean and variance.

    It holds one network for each draw. They share the tensors in which the draws do not differ.
    """

    def __init__(self, stacks: Sequence[DrawStack], likelihood: Likelihood) -> None:
        super().__init__()
        self.likelihood = likelihood
        self.shares = [stack.share for stack in stacks for _ in range(len(stack))]
        self.spreads = [s.tuning.spread(likelihood) for s in stacks for _ in range(len(s))]
        if likelihood.spread_name == "noise" and None in self.spreads:
            raise SWAGError(f"The module would have no variance to return. {UNKNOWN_NOISE}")
        self.drawn = nn.ModuleList(network for stack in stacks for network in _networks(stack))
        self.requires_grad_(False).eval()

    def forward(self, x: Any = None, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        inputs = ((x, *more) if x is not None or more else (), named)
        moments = []
        for network, spread in zip(self.drawn, self.spreads, strict=True):
            # Copies, because a forward that works in place would change the next draw's inputs.
            args, kwargs = tree_map_only(Tensor, torch.clone, inputs)
            moments.append(self._moments(self.likelihood.select(network(*args, **kwargs)), spread))
        pairs = list(zip(self.shares, moments, strict=True))
        mean: Any = sum(share * own for share, (own, _) in pairs)
        variance: Any = sum(
            share * (noise + (own - mean).square()) for share, (own, noise) in pairs
        )
        return self.likelihood.restore_layout(mean), self.likelihood.restore_layout(variance)

    def _moments(self, selected: Any, spread: Any) -> tuple[Tensor, Tensor]:
        if self.likelihood.name != "custom":
            return mean_and_variance(self.likelihood.distribution(selected, spread))
        with unvalidated():  # Checks branch on values, which an exported graph cannot do.
            return mean_and_variance(self.likelihood.distribution(selected, spread))


@torch.no_grad()
def _networks(stack: DrawStack) -> list[nn.Module]:
    stack.check_portable("made into a module")
    first = DrawRunner(stack.weights.network, bn_data=False).copy(stack.draw(0))
    # Not BatchNorm's counters: some versions of torch cannot export a shared tensor that is unused.
    shared = [
        tensor
        for name, tensor in named_tensors(first).items()
        if name not in stack.stacked and tensor.dim()
    ]
    networks = [first]
    for number in range(1, len(stack)):
        networks.append(copy_network(first, shared))
        tensors = named_tensors(networks[-1])
        for name, value in stack.own_values(number).items():
            tensors[name].copy_(value)
    return networks

"""Baselines that keep the trained weights: SGD, temperature scaling and deep ensembles."""

from collections.abc import Iterator, Sequence

import torch
from pyro import distributions as dist
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.linalg import working_dtype
from ..networks.mixture import Mixture
from ..networks.posterior import Draw, Tuning
from ..networks.tuning import Tunable
from ..networks.weights import NetworkWeights, copy_network


def copied_weights(net: nn.Module, params: str | Sequence[str] | None) -> NetworkWeights:
    """The chosen weights of a private copy of `net`, which further training leaves alone."""
    live = NetworkWeights(net, params)
    network = copy_network(live.network).eval()
    network.zero_grad()
    return NetworkWeights(network, list(live.layout.shapes))


def flat_values(weights: NetworkWeights) -> Tensor:
    """The weights as one vector, in float32 at least."""
    like = weights.reference()
    out = like.new_empty(weights.layout.size, dtype=working_dtype(like.dtype))
    return weights.layout.flatten(weights.tensors(), out)


class PointEstimate(Tunable):
    """A copy of the network as it is now. Once tuned, this is temperature scaling."""

    def __init__(self, net: nn.Module) -> None:
        self.weights = copied_weights(net, None if _has_trainable(net) else "*")
        self.tuning = Tuning()

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        flat = flat_values(self.weights)
        yield Draw(self.weights, flat, 1.0, tuning or self.tuning, needs_refresh=False)

    def posterior(self, *, tuning: Tuning | None = None) -> dist.Distribution:
        return dist.Delta(flat_values(self.weights), event_dim=1)


class DeepEnsemble(Mixture):
    """Independently trained networks, equally weighted (Lakshminarayanan et al., 2017).

    Every member is used, whatever `num_samples` is. `tune` gives them one temperature.
    The members are copied to the first one's device, where the predictions are averaged.
    """

    def __init__(self, nets: Sequence[nn.Module]) -> None:
        if isinstance(nets, nn.Module) and not isinstance(nets, nn.ModuleList):
            raise SWAGError("DeepEnsemble takes a list of networks. For one, use PointEstimate.")
        super().__init__([PointEstimate(net) for net in nets])
        for member in self.members:
            member.weights.network.to(self.weights.reference().device)


def _has_trainable(net: nn.Module) -> bool:
    return isinstance(net, nn.Module) and any(p.requires_grad for p in net.parameters())

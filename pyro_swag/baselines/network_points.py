"""Baselines that keep the trained weights: a temperature, deep ensembles and MC dropout."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from pyro import distributions as dist
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.linalg import working_dtype
from ..core.private import Dropout
from ..models.contexts import seeded
from ..networks.checkpoints import trained_weights
from ..networks.draws import Draw, Tuning
from ..networks.posterior import NetworkPosterior, PosteriorMixture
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


class PointEstimate(NetworkPosterior):
    """A copy of the network as it is now. Once tuned, this is temperature scaling."""

    def __init__(self, net: nn.Module) -> None:
        self.weights = copied_weights(net, trained_weights(net))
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


class DeepEnsemble(PosteriorMixture):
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


# In eval mode the transformer classes take a fast path that skips their dropout layers.
_DROPPING: tuple[Any, ...] = (
    Dropout,
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerEncoder,
)
_SEED_BUFFER = "mc_dropout_seed"


class MCDropout(PointEstimate):
    """A copy of a network that was trained with dropout, run with its dropout on.

    BatchNorm keeps its statistics. The masks follow `predict`'s generator.

    Args:
        layers: More module classes to run in training mode: those of yours that call
            ``F.dropout(x, p, self.training)``.
    """

    def __init__(self, net: nn.Module, layers: Sequence[type[nn.Module]] = ()) -> None:
        super().__init__(net)
        network = self.weights.network
        if not any(_drops(m) or isinstance(m, tuple(layers)) for m in network.modules()):
            raise SWAGError(
                "The network has no dropout with a rate above zero, so every draw would be the "
                "same. Train it with dropout; if it calls F.dropout, name the class in layers=."
            )
        self._layers = (*_DROPPING, *layers)
        network.register_buffer(_SEED_BUFFER, torch.zeros((), dtype=torch.long), persistent=False)
        stream = _MaskStream()
        network.register_forward_pre_hook(stream.enter, prepend=True)
        network.register_forward_hook(stream.leave, always_call=True)

    def draws(
        self,
        num_samples: int,
        generator: torch.Generator | None = None,
        antithetic: bool = False,
        tuning: Tuning | None = None,
    ) -> Iterator[Draw]:
        flat, share = flat_values(self.weights), 1 / num_samples
        device = "cpu" if generator is None else generator.device
        for seed in torch.randint(2**31, (num_samples,), generator=generator, device=device):
            buffers = {_SEED_BUFFER: seed}
            yield Draw(
                self.weights, flat, share, tuning or self.tuning, False, buffers, self._layers
            )

    def posterior(self, *, tuning: Tuning | None = None) -> dist.Distribution:
        raise SWAGError(
            "MC dropout draws masks for each input, not weights, so it has no distribution over "
            "weights. Use it with predict() or compare()."
        )


def _drops(module: Any) -> bool:
    if isinstance(module, Dropout):
        return vars(module)["p"] > 0
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return isinstance(module, nn.MultiheadAttention) and module.dropout > 0


class _MaskStream(ExitStack):
    """Dropout takes no generator, so each forward pass borrows the global one and returns it.

    The seed is a buffer, so it belongs to the draw: a `Predictor` repeats its masks.
    """

    def enter(self, network: nn.Module, _: Any) -> None:
        seed = network.get_buffer(_SEED_BUFFER)
        self.enter_context(seeded(int(seed), next(network.parameters()).device))
        seed += 1

    def leave(self, *_: Any) -> None:
        self.close()

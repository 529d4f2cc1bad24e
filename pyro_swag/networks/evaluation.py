"""Running a network over batches, once for each draw of its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import warn
from ..core.private import tree_leaves, tree_map_only
from .batches import Batch, Batches, BatchParser, Unpack, forward_of
from .batchnorm import batchnorm_layers, refresh_batchnorm_
from .draws import Draw
from .likelihoods import Likelihood
from .misuse import warn_of_misuse
from .modes import differentiable_recurrence
from .weights import NetworkWeights, copy_network, named_tensors


class DrawRunner:
    """Readies the network for one draw after another.

    Args:
        network: Tells how batches are parsed.
        bn_data: Batches for BatchNorm statistics. False keeps the network's own, silently.
    """

    def __init__(self, network: nn.Module, bn_data: Any, unpack: Unpack | None = None) -> None:
        self.warn_if_stale = bn_data is None
        self.bn_batches = None
        self._has_checked_outputs = False
        self._device: torch.device | None = None
        # Finding these walks the network, which is slow beside a small forward pass.
        self._stale: dict[NetworkWeights, list[nn.Module]] = {}
        self._forwards: dict[nn.Module, Callable[[Batch], Any]] = {}
        if bn_data is not None and bn_data is not False and batchnorm_layers(network):
            parser = BatchParser(network, labelled=False, unpack=unpack)
            self.bn_batches = Batches("bn_data", bn_data, parser, ordered=False)

    @contextmanager
    def network(self, draw: Draw) -> Iterator[nn.Module]:
        with draw.weights.substituted(draw.flat, draw.buffers) as network:
            if draw.needs_refresh:
                self._refresh(network, draw)
            if draw.train_modules:
                for module in network.modules():
                    module.training = isinstance(module, draw.train_modules)
            with differentiable_recurrence(network) if torch.is_grad_enabled() else nullcontext():
                yield network

    def copy(self, draw: Draw) -> nn.Module:
        """The readied network as a module of its own."""
        with torch.inference_mode(False), torch.no_grad():
            twin = copy_network(draw.weights.network).eval()
            with self.network(draw) as network:
                values = named_tensors(network)
                for name, tensor in named_tensors(twin).items():
                    if tensor.is_floating_point() or not isinstance(tensor, nn.Parameter):
                        tensor.copy_(values[name])
        for module in twin.modules():
            module.training = isinstance(module, draw.train_modules)
        return twin

    def outputs(
        self, network: nn.Module, batches: Batches, likelihood: Likelihood
    ) -> Iterator[tuple[Batch, Any]]:
        """Each batch, with the part of the readied network's outputs that `likelihood` reads."""
        return ((batch, self.output(network, batch, likelihood)) for batch in batches)

    def output(self, network: nn.Module, batch: Batch, likelihood: Likelihood) -> Any:
        if network not in self._forwards:
            self._forwards[network] = forward_of(network)
        selected = select(self._forwards[network](batch), batch, likelihood)
        self.check_outputs(selected, network, batch, likelihood)
        return self.gathered(selected)

    def check_outputs(
        self, selected: Any, network: nn.Module, batch: Batch, likelihood: Likelihood
    ) -> None:
        if not self._has_checked_outputs:
            self._has_checked_outputs = True
            warn_of_misuse(likelihood, network, batch, selected)

    def gathered(self, selected: Any) -> Any:
        """`selected` on the device of the first outputs, since members may live on several."""
        leaves = [selected] if isinstance(selected, Tensor) else tree_leaves(selected)
        device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), self._device)
        self._device = self._device or device
        if device == self._device:
            return selected
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._device), selected)

    def _refresh(self, network: nn.Module, draw: Draw) -> None:
        if self.bn_batches is None and not self.warn_if_stale:
            return
        if draw.weights not in self._stale:
            self._stale[draw.weights] = draw.weights.stale_layers()
        layers = self._stale[draw.weights]
        if layers and self.bn_batches is not None:
            refresh_batchnorm_(network, self.bn_batches, layers)
        elif layers:
            self.warn_if_stale = False
            warn(
                "The network has BatchNorm layers, whose statistics belong to other weights than "
                "those drawn, so predictions may be poor. Pass bn_data= (some training batches) "
                "to refresh them, or bn_data=False to keep them."
            )


def select(outputs: Any, batch: Batch, likelihood: Likelihood) -> Any:
    """The part of a batch's outputs that `likelihood` reads."""
    selected = likelihood.select(outputs)
    return selected if likelihood.name == "custom" else _with_rows(selected, batch)


def _with_rows(outputs: Any, batch: Batch) -> Any:
    """A `forward` that ends in squeeze() drops the row dimension of a one-row batch."""
    if isinstance(outputs, tuple):
        return tuple(_with_rows(part, batch) for part in outputs)
    is_vector = isinstance(outputs, Tensor) and outputs.dim() == 1 and len(outputs) > 1
    return outputs[None] if is_vector and batch.is_one_row() else outputs

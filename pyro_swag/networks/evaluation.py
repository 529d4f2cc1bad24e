"""Running a network over batches, once for each draw of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..core.errors import warn
from .batches import Batch, Batches, BatchParser, Unpack, forward_of
from .batchnorm import batchnorm_layers, refresh_batchnorm_
from .likelihoods import Likelihood
from .misuse import warn_of_misuse
from .posterior import Draw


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
        if bn_data is not None and bn_data is not False and batchnorm_layers(network):
            parser = BatchParser(network, labelled=False, unpack=unpack)
            self.bn_batches = Batches("bn_data", bn_data, parser, ordered=False)

    @contextmanager
    def network(self, draw: Draw) -> Iterator[nn.Module]:
        with draw.weights.substituted(draw.flat, draw.buffers) as network:
            if draw.needs_refresh and self.bn_batches is not None:
                refresh_batchnorm_(network, self.bn_batches)
            elif draw.needs_refresh and self.warn_if_stale:
                self.warn_if_stale = False
                if batchnorm_layers(network):
                    warn(
                        "The network has BatchNorm layers, whose statistics belong to other "
                        "weights than those drawn, so predictions may be poor. Pass bn_data= "
                        "(some training batches) to refresh them, or bn_data=False to keep them."
                    )
            if draw.train_modules:
                for module in network.modules():
                    module.training = isinstance(module, draw.train_modules)
            yield network

    def outputs(
        self, network: nn.Module, batches: Batches, likelihood: Likelihood
    ) -> Iterator[tuple[Batch, Any]]:
        """Each batch, with the part of the readied network's outputs that `likelihood` reads."""
        forward = forward_of(network)
        for batch in batches:
            selected = likelihood.select(forward(batch))
            if likelihood.name != "custom":
                selected = _with_rows(selected, batch)
            if not self._has_checked_outputs:
                self._has_checked_outputs = True
                warn_of_misuse(likelihood, network, batch, selected)
            yield batch, selected


def _with_rows(outputs: Any, batch: Batch) -> Any:
    """A `forward` that ends in squeeze() drops the row dimension of a one-row batch."""
    if isinstance(outputs, tuple):
        return tuple(_with_rows(part, batch) for part in outputs)
    is_vector = isinstance(outputs, Tensor) and outputs.dim() == 1 and len(outputs) > 1
    return outputs[None] if is_vector and batch.is_one_row() else outputs

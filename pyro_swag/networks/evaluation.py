"""Running a network over batches, once for each draw of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..core.errors import warn
from .batches import Batches, BatchParser, Unpack
from .batchnorm import batchnorm_layers, refresh_batchnorm_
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
        if bn_data is not None and bn_data is not False and batchnorm_layers(network):
            parser = BatchParser(network, labelled=False, unpack=unpack)
            self.bn_batches = Batches("bn_data", bn_data, parser, ordered=False)

    @contextmanager
    def network(self, draw: Draw) -> Iterator[nn.Module]:
        with draw.weights.substituted(draw.flat, draw.buffers) as network:
            if draw.needs_refresh and self.bn_batches is not None:
                refresh_batchnorm_(network, self.bn_batches, draw.weights.reference())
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

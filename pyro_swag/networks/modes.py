"""Which layers run in training mode while some of a network's weights are trained."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

_RECURRENT_FORWARDS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


def frozen_layers(network: nn.Module, trained: Collection[Tensor]) -> set[nn.Module]:
    """The modules that are not being trained, and so keep the mode that the user gave them.

    A module is frozen if it has weights and none is in `trained`. One without weights, such as
    dropout, goes with the module before it in the same parent. A single layer is also frozen if
    it is in eval mode while its parent is in training mode, since only the user can have done that.
    """
    chosen, frozen = set(map(id, trained)), set[nn.Module]()

    def visit(parent: nn.Module) -> None:
        is_frozen = False
        for child in parent.children():
            if weights := set(map(id, child.parameters())):
                is_frozen = chosen.isdisjoint(weights)
            is_singled_out = parent.training and not child.training and not child._modules
            if is_frozen or is_singled_out:
                frozen.update(child.modules())
            else:
                visit(child)

    visit(network)
    return frozen


@contextmanager
def differentiable_recurrence(network: nn.Module) -> Iterator[None]:
    """Run recurrent layers that are in eval mode in training mode, without their dropout.

    The outputs are the same, but cuDNN has a backward pass only for training mode.
    """
    with ExitStack() as stack:
        for layer in network.modules():
            is_stock = isinstance(layer, nn.RNNBase) and type(layer).forward in _RECURRENT_FORWARDS
            if is_stock and not layer.training:
                stack.callback(vars(layer).update, training=False, dropout=layer.dropout)
                vars(layer).update(training=True, dropout=0.0)
        yield

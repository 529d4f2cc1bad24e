"""Running a network as its first-order expansion in the weights."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.private import tree_flatten, tree_unflatten
from ..networks.weights import NetworkWeights


def linearise_(weights: NetworkWeights, centre: Tensor) -> None:
    """Make the network compute f(x; centre) + J(x) (θ − centre) for its current weights θ.

    Only its `forward` is replaced, so whatever can run a draw can run a linearised one.
    """
    vars(weights.network)["forward"] = _LinearisedForward(weights, centre)
    weights.is_plain = False


class _LinearisedForward:
    """One Jacobian-vector product for each call, so no Jacobian is ever held."""

    def __init__(self, weights: NetworkWeights, centre: Tensor) -> None:
        self._weights, self._centre = weights, centre
        self._forward = weights.network.forward
        self.__signature__ = inspect.signature(self._forward)  # Batches are parsed by it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        drawn = torch.cat([tensor.reshape(-1) for tensor in self._weights.tensors()])
        leaves: list[Any] = []
        structure: Any = None

        def real_outputs(flat: Tensor) -> dict[int, Tensor]:
            nonlocal leaves, structure
            with self._weights.substituted(flat):
                leaves, structure = tree_flatten(self._forward(*args, **kwargs))
            return {
                place: leaf
                for place, leaf in enumerate(leaves)
                if isinstance(leaf, Tensor) and leaf.is_floating_point()
            }

        with _differentiable_kernels(self._weights.network):
            step = drawn - self._centre
            values, changes, *_ = torch.func.jvp(real_outputs, (self._centre,), (step,))
        for place, value in values.items():
            leaves[place] = value + changes[place]
        return tree_unflatten(leaves, structure)


@contextmanager
def _differentiable_kernels(network: nn.Module) -> Iterator[None]:
    """The fused attention and recurrent kernels have no forward-mode derivative."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        if any(isinstance(module, nn.RNNBase) for module in network.modules()):
            backends: list[Any] = [torch.backends.cudnn, torch.backends.mkldnn]
            for backend in backends:
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False
        yield

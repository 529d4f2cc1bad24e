"""The part of a forward pass that depends on the drawn weights, recorded to be run again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..core.private import tree_flatten, tree_leaves, tree_unflatten
from .batches import CACHE_BYTES
from .weights import NetworkWeights, named_tensors

_PLAIN = (bool, int, float, str, torch.Size, torch.dtype, torch.device, torch.layout, type(None))


@dataclass(frozen=True)
class _Slot:
    """One of the network's tensors, by name, or an earlier step's result, by number."""

    key: str | int


class Tape(TorchFunctionMode):
    """Runs a function of the network once, and keeps the steps that the chosen weights reach.

    Whatever frozen layers computed before those steps is kept as a constant. So a head on a frozen
    backbone is replayed alone, however the network's `forward` is written.

    Attributes:
        result: What the function returned.
        is_whole: Whether the result was seen to come from the weights, by steps that can be rerun.
        skips_weights: Whether a replay leaves out any work with frozen weights.
        feeds_batchnorm: Whether the inputs of any BatchNorm layer depend on the chosen weights.
        nbytes: The size of the constants.
        largest: The bytes of the largest tensor made without the chosen weights, and with them.
    """

    def __init__(self, weights: NetworkWeights, function: Callable[[], Any]) -> None:
        super().__init__()
        self.is_whole, self.skips_weights, self.feeds_batchnorm = True, False, False
        self.nbytes, self.largest = 0, [1, 1]
        self._steps: list[tuple[Callable, list, Any, list]] = []
        self._last_uses: dict[str | int, int] = {}
        self._statistics: dict[str, Tensor] = {}  # The buffers that the constants were made with.
        self._buffers, named = weights.buffers(), named_tensors(weights.network)
        self._names = {id(tensor): name for name, tensor in named.items()}
        self._dependent = WeakIdKeyDictionary((named[n], n) for n in weights.layout.shapes)
        self._count = 0
        with self:
            self.result = function()
        leaves, self._layout = tree_flatten(self.result)
        self.is_whole &= all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves)
        self.is_whole &= any(map(self._depends, leaves))
        self._results = [self._reference(leaf) for leaf in leaves]
        del self._dependent, self._buffers

    def replay(self, weights: NetworkWeights) -> Any:
        """The result for the weights now in place, or None if the pass would take another way."""
        values: dict[Any, Any] = dict(named_tensors(weights.network))
        if not all(torch.equal(values[name], then) for name, then in self._statistics.items()):
            return None

        def resolved(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return values[leaf.key]
            return leaf.clone() if isinstance(leaf, Tensor) else leaf  # A step may work in place.

        for number, (func, inputs, layout, outputs) in enumerate(self._steps):
            args, kwargs = tree_unflatten(list(map(resolved, inputs)), layout)
            results = tree_leaves(func(*args, **kwargs))
            if len(results) != len(outputs):
                return None
            for expected, result in zip(outputs, results, strict=True):
                if isinstance(expected, _Slot):
                    if expected.key in self._last_uses:
                        values[expected.key] = result
                elif result != expected:  # A size or a truth value, on which Python may branch.
                    return None
            for leaf in inputs:
                if isinstance(leaf, _Slot) and self._last_uses[leaf.key] == number:
                    values.pop(leaf.key, None)
        return tree_unflatten(list(map(resolved, self._results)), self._layout)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves, layout = tree_flatten((args, kwargs))
        is_dependent = any(map(self._depends, leaves))
        inputs = [self._reference(leaf) for leaf in leaves] if is_dependent else []
        self.feeds_batchnorm |= func is functional.batch_norm and self._depends(args[0])
        result = func(*args, **kwargs)
        outputs = tree_leaves(result)
        made = [x for x in outputs if isinstance(x, Tensor)]
        sizes = [x.numel() * x.element_size() for x in made if x._base is None]
        self.largest[is_dependent] = max([self.largest[is_dependent], *sizes])
        if is_dependent:
            self.is_whole &= all(isinstance(x, (Tensor, *_PLAIN)) for x in outputs)
            for tensor in made:
                self._dependent[tensor] = self._count = self._count + 1
            slots = [_Slot(self._dependent[x]) if isinstance(x, Tensor) else x for x in outputs]
            self._steps.append((func, inputs, layout, slots))
            return result
        for leaf in leaves:
            name = self._names.get(id(leaf))
            if name in self._buffers and leaf.layout == torch.strided:
                self._statistics[name] = leaf
            self.skips_weights |= bool(made) and name is not None
        return result

    def _depends(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf in self._dependent

    def _reference(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        key = self._dependent.get(leaf, self._names.get(id(leaf)))
        if key is None:
            self.nbytes += leaf.numel() * leaf.element_size()
            return leaf.clone()
        self._last_uses[key] = len(self._steps)
        return _Slot(key)


class Replays:
    """Tapes of one network on some batches, in at most `CACHE_BYTES`, if they save any work."""

    def __init__(self, weights: NetworkWeights) -> None:
        self._weights, self._room, self._is_verified = weights, CACHE_BYTES, False
        self._tapes: dict[int, Tape] = {}
        self._is_on = weights.is_plain and has_frozen_weights(weights)

    def run(self, number: int, in_full: Callable[[], Any]) -> Any:
        """What `in_full`, which runs the network on batch `number`, would return."""
        if self._is_on and number not in self._tapes and self._room > 0:
            tape = Tape(self._weights, in_full)
            self._is_on, self._room = tape.is_whole and tape.skips_weights, self._room - tape.nbytes
            self._tapes[number] = tape
            return vars(tape).pop("result")
        is_taped = self._is_on and number in self._tapes
        if not is_taped or (replayed := self._tapes[number].replay(self._weights)) is None:
            return in_full()
        if self._is_verified:
            return replayed
        # A tape misses what happens outside torch's functions, as in a custom kernel.
        real = in_full()
        self._is_on = self._is_verified = all(
            one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-5)
            for one, other in zip(tree_leaves(replayed), tree_leaves(real), strict=True)
            if isinstance(one, Tensor)
        )
        return real


def has_frozen_weights(weights: NetworkWeights) -> bool:
    return sum(1 for _ in weights.network.parameters()) > len(weights.layout.shapes)

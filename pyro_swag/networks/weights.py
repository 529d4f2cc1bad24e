"""Choosing a network's weights, and running it with other values in their place."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.interrupts import uninterrupted
from ..core.layout import FlatLayout

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")
# Substitution edits the modules for a moment, so two threads must not overlap in it.
_SUBSTITUTION_LOCK = threading.RLock()


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and data-parallel wrappers."""
    if isinstance(module, _PARALLEL_WRAPPERS):
        return unwrap(module.module)
    if "_orig_mod" in module._modules:
        return unwrap(module.get_submodule("_orig_mod"))
    return module


def copy_network(network: nn.Module) -> nn.Module:
    """A deep copy, also where hooks such as `weight_norm`'s leave computed tensors on a layer."""
    computed = {
        id(value): value.detach().clone()
        for module in network.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(network, computed)


def _named_tensors(module: nn.Module, store: str, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Like `named_parameters` with duplicates kept, but without the wrappers' prefixes."""
    for name, tensor in getattr(module, store).items():
        if tensor is not None:
            yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None:
            is_wrapper = name in _WRAPPER_CHILDREN or isinstance(module, _PARALLEL_WRAPPERS)
            yield from _named_tensors(child, store, prefix if is_wrapper else f"{prefix}{name}.")


def _unique(named: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _select(network: nn.Module, patterns: str | Sequence[str] | None) -> dict[str, Tensor]:
    named = list(_named_tensors(network, "_parameters"))
    aliases = [
        *named,
        *network.named_parameters(remove_duplicate=False),
    ]  # With wrappers' prefixes.
    if isinstance(patterns, str) or not isinstance(patterns, Iterable | None):
        patterns = [patterns]
    if any(isinstance(tensor, nn.UninitializedParameter) for _, tensor in named):
        raise SWAGError("The network has lazy layers. Run one forward pass to give them weights.")
    chosen = {id(tensor) for _, tensor in named if tensor.requires_grad and patterns is None}
    for pattern in patterns or ():
        if not isinstance(pattern, str):
            raise SWAGError(f"params takes names or glob patterns, not {type(pattern).__name__}.")
        matches = {
            id(tensor)
            for name, tensor in aliases
            if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not matches:
            names = [name for name, _ in named]
            shown = names if len(names) <= 12 else [*names[:6], "...", *names[-6:]]
            raise SWAGError(
                f"The pattern '{pattern}' matches no weight. The weights are: {', '.join(shown)}."
            )
        chosen |= matches
    selected = {name: t for name, t in _unique(iter(named)).items() if id(t) in chosen}
    if not any(tensor.numel() for tensor in selected.values()):
        raise SWAGError("No weights to collect: none requires grad, and params names none.")
    for name, tensor in selected.items():
        if not tensor.is_floating_point():
            raise SWAGError(f"'{name}' is {tensor.dtype}. Leave it out with params=[...].")
    return selected


class NetworkWeights:
    """The chosen weights of a live network. Tied weights count once, under their first name.

    Attributes:
        overrides: Values, by name, that stand in for the network's other weights and buffers.
            Loading a saved collector puts them here, since it must not change the network.
    """

    def __init__(self, network: nn.Module, params: str | Sequence[str] | None = None) -> None:
        if not isinstance(network, nn.Module):
            raise SWAGError(
                f"Expected a torch.nn.Module, not {type(network).__name__}. "
                "For a Pyro model, use AutoSWAG."
            )
        self.network = unwrap(network)
        selected = _select(network, params)
        self.layout = FlatLayout({name: tensor.shape for name, tensor in selected.items()})
        self.overrides: dict[str, Tensor] = {}

    def tensors(self) -> list[Tensor]:
        """The network's current tensors, in layout order."""
        named = dict(_named_tensors(self.network, "_parameters"))
        for name in self.layout.shapes:
            if name not in named:
                raise SWAGError(f"The network no longer has '{name}'. Make a new collector.")
        return [named[name] for name in self.layout.shapes]

    def reference(self) -> Tensor:
        """A weight of the widest dtype, to take the device and dtype from."""
        return max(self.tensors(), key=lambda tensor: tensor.element_size()).detach()

    def fixed(self) -> dict[str, Tensor]:
        """The live weights that were not chosen, and the persistent buffers, by name."""
        # Not from state_dict(), which would recurse where the network holds its own collector.
        transient = {
            id(module._buffers[name])
            for module in self.network.modules()
            for name in module._non_persistent_buffers_set
            if name in module._buffers
        }
        return {
            name: tensor
            for name, tensor in self._all().items()
            if name not in self.layout.shapes
            and id(tensor) not in transient
            and tensor.layout == torch.strided
        }

    @contextmanager
    def substituted(
        self, flat: Tensor, buffers: Mapping[str, Tensor] | None = None
    ) -> Iterator[nn.Module]:
        """The network in eval mode, with `flat` as its chosen weights and copies of its buffers.

        Nothing done to it inside the block outlasts the block, and gradients reach `flat` but
        none of the network's own tensors.
        """
        values = {**self.overrides, **(buffers or {}), **self.layout.unflatten(flat)}
        with _SUBSTITUTION_LOCK:
            self.layout.check_shapes(self.tensors())
            stand_ins = {
                id(live): _stand_in(live, values.get(name)) for name, live in self._all().items()
            }
            attributes = [(module, dict(vars(module))) for module in self.network.modules()]
            for module, _ in attributes:
                # These rewrite their own weights as they run.
                if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:
                    for weight in module.parameters():
                        stand_ins[id(weight)] = stand_ins[id(weight)].clone()
            slots = [
                (store, key, tensor)
                for module, _ in attributes
                for store in (module._parameters, module._buffers)
                for key, tensor in store.items()
            ]
            modes = [module.training for module, _ in attributes]
            try:
                for store, key, tensor in slots:
                    if tensor is not None:
                        store[key] = stand_ins[id(tensor)]  # type: ignore[assignment]
                for module, _ in attributes:
                    module.training = False
                yield self.network
            finally:
                with uninterrupted():
                    for store, key, tensor in slots:
                        store[key] = tensor  # type: ignore[assignment]
                    for (module, saved), training in zip(attributes, modes, strict=True):
                        module.training = training  # Scripted modules keep it outside __dict__.
                        vars(module).clear()
                        vars(module).update(saved)

    def buffers(self) -> dict[str, Tensor]:
        """The network's buffers by name; inside `substituted`, their stand-ins."""
        return _unique(_named_tensors(self.network, "_buffers"))

    def _all(self) -> dict[str, Tensor]:
        return {**_unique(_named_tensors(self.network, "_parameters")), **self.buffers()}


def _stand_in(live: Tensor, value: Tensor | None) -> Tensor:
    source = live.detach() if value is None else value.to(live)
    if not isinstance(live, nn.Parameter):
        return source.clone()
    if (
        live.dim() == 4
        and not live.is_contiguous()
        and not torch._C._are_functorch_transforms_active()
    ):
        return source.contiguous(memory_format=torch.channels_last)
    return source

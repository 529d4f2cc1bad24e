"""Choosing a network's weights, and running it with other values in their place."""

import copy
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.layout import FlatLayout
from ..core.private import transforms_active
from ..core.tables import Schema
from .batches import Batches, BatchForms, BatchParser, Unpack
from .batchnorm import BatchNormRows, batchnorm_layers
from .likelihoods import Likelihood, likelihood_from, options_of

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")
# Substitution edits the modules for a moment, so no other thread may read them meanwhile.
_SUBSTITUTION_LOCK = threading.RLock()


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and data-parallel wrappers."""
    if isinstance(module, _PARALLEL_WRAPPERS):
        return unwrap(module.module)
    if "_orig_mod" in module._modules:
        return unwrap(module.get_submodule("_orig_mod"))
    return module


def copy_network(network: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy, but for the tensors in `shared`.

    It also serves layers on which hooks such as `weight_norm`'s leave computed tensors, and
    layers that hold a function, such as a lambda, which refers to a part of the network.
    """
    with _SUBSTITUTION_LOCK:
        values = (value for module in network.modules() for value in vars(module).values())
        computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
        copies: dict[int, Any] = {id(value): value.detach().clone() for value in computed}
        copies.update((id(tensor), tensor) for tensor in shared)
        twin = copy.deepcopy(network, copies)
    for module in twin.modules():
        for name, value in vars(module).items():
            if isinstance(value, FunctionType) and value.__closure__:
                vars(module)[name] = _rebound(value, copies)
    return twin


def _rebound(function: FunctionType, copies: Mapping[int, Any]) -> FunctionType:
    """`deepcopy` keeps a function as it is, so it would go on running the original's layers."""

    def rebound(cell: CellType) -> CellType:
        with suppress(ValueError, KeyError):  # An empty cell, or not a part of the network.
            return CellType(copies[id(cell.cell_contents)])
        return cell

    cells = tuple(map(rebound, function.__closure__ or ()))
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """The weights and then the buffers. One that is tied appears under its first name alone."""
    with _SUBSTITUTION_LOCK:
        weights = _unique(_named_tensors(network, "_parameters"))
        return weights | _unique(_named_tensors(network, "_buffers"))


def _prefixed(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """Like `named_modules` with duplicates kept, but without the wrappers' prefixes."""
    found, is_parallel = [(prefix, module)], isinstance(module, _PARALLEL_WRAPPERS)
    for name, child in module._modules.items():
        if child is not None:
            is_wrapper = is_parallel or name in _WRAPPER_CHILDREN
            found += _prefixed(child, prefix if is_wrapper else f"{prefix}{name}.")
    return found


def _named_tensors(network: nn.Module, store: str) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in _prefixed(network):
        for name, tensor in getattr(module, store).items():
            if tensor is not None:
                yield prefix + name, tensor


def _unique(named: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _select(network: nn.Module, patterns: str | Sequence[str] | None) -> dict[str, Tensor]:
    named = list(_named_tensors(network, "_parameters"))
    aliases = [*named, *network.named_parameters(remove_duplicate=False)]  # With wrappers' names.
    if isinstance(patterns, str) or not isinstance(patterns, Iterable | None):
        patterns = [patterns]
    if any(isinstance(tensor, nn.UninitializedParameter) for _, tensor in named):
        raise SWAGError("The network has lazy layers. Run one forward pass to give them weights.")
    chosen = {id(tensor) for _, tensor in named if tensor.requires_grad and patterns is None}
    for pattern in patterns or ():
        if not isinstance(pattern, str):
            raise SWAGError(f"params takes names or glob patterns, not {type(pattern).__name__}.")
        inside = f"{pattern}.*"
        exact = (t for name, t in aliases if name == pattern or fnmatchcase(name, pattern))
        matches = {*map(id, exact), *(id(t) for name, t in aliases if fnmatchcase(name, inside))}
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


class NetworkWeights:
    """The chosen weights of a live network, and what is known about running it.

    Tied weights count once, under their first name. A collector and all its variants share one of
    these, and a new snapshot leaves it as it is.

    Attributes:
        overrides: Values, by name, that stand in for the network's other weights and buffers.
            Loading a saved collector puts them here, since it must not change the network.
        likelihood: What the outputs mean, once a loss, `tune` or class labels have shown it.
        forms: The columns, categories and forms of the batches of training and tuning.
        bn_rows: The `bn_data` that was last given. It is neither saved nor pickled.
        held_statistics: The BatchNorm layers whose statistics training has not updated, as the
            name and the value of each one's batch counter. None before the first snapshot.
        is_plain: False if running a draw takes more than putting its values into a freshly made
            network, as it does for sharded weights or a linearised network.
    """

    likelihood: Likelihood | None = None
    bn_rows: BatchNormRows | None = None
    held_statistics: dict[str, int] | None = None
    is_plain = True

    def __init__(self, network: nn.Module, params: str | Sequence[str] | None = None) -> None:
        if not isinstance(network, nn.Module):
            raise SWAGError(
                f"Expected a torch.nn.Module, not {type(network).__name__}. "
                "For a Pyro model, use AutoSWAG."
            )
        self.network = unwrap(network)
        with _SUBSTITUTION_LOCK:
            selected = _select(network, params)
        self.layout = FlatLayout({name: tensor.shape for name, tensor in selected.items()})
        self.overrides: dict[str, Tensor] = {}
        self.forms = BatchForms()

    def parser(self, labelled: bool = False, unpack: Unpack | None = None) -> BatchParser:
        """Turns batches into calls to the network. A labelled one insists on targets."""
        return BatchParser(self.network, labelled, unpack, self.forms)

    def batches(
        self,
        name: str,
        data: Any,
        *,
        labelled: bool = False,
        unpack: Unpack | None = None,
        batch_size: int | None = None,
    ) -> Batches:
        """The user's argument `name` as batches that come in the same order on every pass."""
        return Batches(name, data, self.parser(labelled, unpack), batch_size=batch_size)

    def keep_bn_rows(
        self, data: Any, unpack: Unpack | None = None, limit: int | None = None
    ) -> None:
        """Remember rows of `data` for BatchNorm's statistics, if the network has any."""
        if batchnorm_layers(self.network):
            batches = Batches("bn_data", data, self.parser(unpack=unpack), ordered=False)
            self.bn_rows = BatchNormRows(batches.once(), limit)

    def notes(self) -> dict[str, Any]:
        """What is known about the network, as JSON values, to be saved under ``"network"``."""
        known = self.likelihood
        return {
            "likelihood": known and [known.name, options_of(known)],
            "held_statistics": self.held_statistics,
            "labelled_sizes": sorted(self.forms.sizes),
            "schema": self.forms.schema.state(),
        }

    def prepare_notes(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """Check the notes in a saved state, and return the step that takes them over."""
        # Format 2 saved only the held statistics, and format 1 refreshed every layer.
        notes = state.get("network") or {"held_statistics": state.get("held_statistics", {})}
        schema, held = Schema.from_state(notes.get("schema")), notes["held_statistics"]
        forms, likelihood = BatchForms({*notes.get("labelled_sizes", ())}, schema), None
        if notes.get("likelihood"):
            name, options = notes["likelihood"]
            likelihood = likelihood_from(name, options, deferred=True)

        def commit() -> None:
            self.likelihood, self.held_statistics, self.forms = likelihood, held, forms

        return commit

    def tensors(self) -> list[Tensor]:
        """The network's current tensors, in layout order."""
        with _SUBSTITUTION_LOCK:
            return self._chosen(dict(_named_tensors(self.network, "_parameters")))

    def _chosen(self, named: Mapping[str, Tensor]) -> list[Tensor]:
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
        with _SUBSTITUTION_LOCK:
            buffers = ((m._buffers, m._non_persistent_buffers_set) for m in self.network.modules())
            transient = {id(own[name]) for own, names in buffers for name in names if name in own}
            return {
                name: tensor
                for name, tensor in named_tensors(self.network).items()
                if name not in self.layout.shapes
                and id(tensor) not in transient
                and tensor.layout == torch.strided
            }

    def differing(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies of those saved `fixed` tensors that the live network does not already hold."""
        live = self.fixed()
        here, there = (
            FlatLayout({name: tensors[name].shape for name in sorted(tensors)})
            for tensors in (live, saved)
        )
        here.check_same(there)
        changed = [n for n, tensor in saved.items() if not torch.equal(tensor.to(live[n]), live[n])]
        return {name: saved[name].to(live[name].device, copy=True) for name in changed}

    def note_snapshot(self) -> None:
        """Update `held_statistics`. A collector calls this at each snapshot.

        A layer is held while it is in eval mode at every snapshot and its counter stands still.
        Eval mode alone proves nothing, since a snapshot often follows validation.
        """
        if self.held_statistics == {}:
            return
        layers = self._batchnorm_layers().items()
        now = {name: int(bn.num_batches_tracked) for name, bn in layers if not bn.training}
        before = now if self.held_statistics is None else self.held_statistics
        self.held_statistics = dict(sorted(now.items() & before.items()))

    def stale_layers(self) -> list[Any]:
        """The BatchNorm layers whose statistics a new draw outdates: all but the held ones."""
        held = self.held_statistics or {}
        return [layer for name, layer in self._batchnorm_layers().items() if name not in held]

    def substituted(
        self, flat: Tensor, buffers: Mapping[str, Tensor] | None = None
    ) -> AbstractContextManager[nn.Module]:
        """The network in eval mode, with `flat` as its chosen weights and copies of its buffers.

        Nothing done to it inside the block outlasts the block, and gradients reach `flat` but
        none of the network's own tensors.
        """
        return self.holding({**(buffers or {}), **self.layout.unflatten(flat)})

    @contextmanager
    def holding(self, values: Mapping[str, Tensor]) -> Iterator[nn.Module]:
        """As `substituted`, with the chosen weights and any buffers given by name."""
        values = {**self.overrides, **values}
        with _SUBSTITUTION_LOCK:
            modules = _prefixed(self.network)
            slots: list[tuple[str, nn.Module, Any, str, Any]] = [
                (prefix + key, module, store, key, live)
                for prefix, module in modules
                for store in (module._parameters, module._buffers)
                for key, live in store.items()
            ]
            named = {name: live for name, _, _, _, live in slots if live is not None}
            self.layout.check_shapes(self._chosen(named))
            stand_ins: dict[int, Tensor] = {}
            for name, live in named.items():
                if id(live) not in stand_ins:
                    stand_ins[id(live)] = _stand_in(live, values.get(name))
            for _, module, _, _, live in slots:
                # These rewrite their own weights as they run.
                if isinstance(module, _EMBEDDINGS) and module.max_norm and live is not None:
                    stand_ins[id(live)] = stand_ins[id(live)].clone()
            saved = [(module, module.training, dict(vars(module))) for _, module in modules]

            def restore() -> None:
                for _, _, store, key, live in slots:
                    store[key] = live
                for module, training, attributes in saved:
                    # Never cleared, as another thread may be looking up a submodule.
                    for added in vars(module).keys() - attributes.keys():
                        del vars(module)[added]
                    vars(module).update(attributes)
                    if module.training != training:  # A scripted module's is not in __dict__.
                        module.training = training

            try:
                for _, _, store, key, live in slots:
                    store[key] = stand_ins.get(id(live))
                for module, training, _ in saved:
                    if training:
                        module.training = False
                yield self.network
            finally:
                try:
                    restore()
                except KeyboardInterrupt:  # Holding the signal back would slow every small call.
                    restore()
                    raise

    def buffers(self) -> dict[str, Tensor]:
        """The network's buffers by name; inside `substituted`, their stand-ins."""
        with _SUBSTITUTION_LOCK:
            return _unique(_named_tensors(self.network, "_buffers"))

    def _batchnorm_layers(self) -> dict[str, Any]:
        """By the name of each one's batch counter, which no wrapper's prefix changes."""
        with _SUBSTITUTION_LOCK:
            layers = batchnorm_layers(self.network)
            names = {id(buffer): name for name, buffer in self.buffers().items()} if layers else {}
            return {names[id(layer.num_batches_tracked)]: layer for layer in layers}


def _stand_in(live: Tensor, value: Tensor | None) -> Tensor:
    source = live.detach() if value is None else value
    if source.dtype != live.dtype or source.device != live.device:
        source = source.to(live)
    if not isinstance(live, nn.Parameter):
        return source.clone()
    if live.dim() == 4 and not live.is_contiguous() and not transforms_active():
        return source.contiguous(memory_format=torch.channels_last)
    return source

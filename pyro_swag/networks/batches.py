"""Turning tensors, tables, tuples, dicts and loaders into calls to a network."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..core.errors import SWAGError, check_count, check_reiterable
from ..core.hashes import checksum
from ..core.loaders import check_sampler, is_loader, sampled_rows, shuffles
from ..core.private import tree_leaves, tree_map, tree_map_only
from ..core.tables import Schema, as_tensor, empty_cells, is_array, is_labelled, is_table

#: Maps a batch to ``(inputs, targets)``; inputs are a tensor, a tuple or a dict of keywords.
Unpack = Callable[[Any], tuple[Any, Any]]

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
#: A loader that gives no more bytes than this is read once and kept for the other draws.
CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class Batch:
    args: tuple
    kwargs: dict[str, Any]
    targets: Any = None

    def run(self, network: nn.Module) -> Any:
        return network(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        """The input tensors."""
        inputs = (*self.args, *self.kwargs.values())
        return [leaf for value in inputs for leaf in leaves_of(value) if isinstance(leaf, Tensor)]

    def is_one_row(self) -> bool:
        return any(first.dim() > 1 and len(first) == 1 for first in self.tensors()[:1])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        parts = (self.args, self.kwargs, self.targets)
        return Batch(*tree_map_only(Tensor, function, parts))

    def rows(self, chosen: slice | Tensor) -> "Batch":
        """Some of the rows. Tensors of another length, such as a shared mask, stay whole."""
        length = self.tensors()[0].shape[:1]
        return self.map(lambda tensor: tensor[chosen] if tensor.shape[:1] == length else tensor)

    def split(self, size: int | None) -> Iterator["Batch"]:
        if size is None:
            return iter([self])
        starts = range(0, len(self.tensors()[0]), size)
        return (self.rows(slice(start, start + size)) for start in starts)

    def to(self, like: Tensor, keep: Collection[torch.dtype] = ()) -> "Batch":
        """A copy on the device of `like`, with floating-point inputs in its dtype or in `keep`.

        A copy, because a `forward` that works in place would change the next draw's inputs.
        """
        moved = partial(_moved, like, keep)
        kwargs = {name: moved(value) for name, value in self.kwargs.items()}
        return Batch(tuple(map(moved, self.args)), kwargs, self.targets)


def _moved(like: Tensor, keep: Collection[torch.dtype], value: Any) -> Any:
    if isinstance(value, Tensor):
        is_cast = value.is_floating_point() and value.dtype not in keep
        return value.to(like.device, like.dtype if is_cast else value.dtype, copy=True)
    moved = partial(_moved, like, keep)
    if _is_packed(value):  # Its batch sizes must stay on the CPU.
        return PackedSequence(moved(value[0]), value[1], *map(moved, value[2:]))
    return tree_map_only((Tensor, PackedSequence), moved, value, is_leaf=_is_packed)


def leaves_of(value: Any) -> list:
    """`tree_leaves` alone takes as long as a small layer, and most values are one tensor."""
    return [value] if isinstance(value, Tensor) else tree_leaves(value)


def _is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)


def forward_of(network: nn.Module) -> Callable[[Batch], Any]:
    """A function that runs `network` on a batch of any device and precision."""
    weights = [weight for weight in network.parameters() if weight.is_floating_point()]
    dtypes = {weight.dtype for weight in weights}
    # Where the layers differ in precision, only the user knows which the inputs should have.

    def forward(batch: Batch) -> Any:
        moved = batch.to(weights[0], dtypes)
        if weights[0].is_cpu or not any(t.is_cpu and t.dim() == 1 for t in batch.tensors()):
            return moved.run(network)
        with _LengthsOnCpu():
            return moved.run(network)

    return forward


class _LengthsOnCpu(TorchFunctionMode):
    """Gives `pack_padded_sequence` its lengths on the CPU, where it needs them.

    Inputs cannot simply stay behind, since the same lengths often make a mask on the device.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith("pack_padded_sequence"):
            args = (args[0], args[1].cpu(), *args[2:])
        return func(*args, **(kwargs or {}))


@dataclass
class BatchForms:
    """What the labelled batches of training and tuning have shown, for reading later ones.

    Attributes:
        sizes: How many items such batches have had, of which the last was the targets.
        schema: The columns and categories of their tables, by the name of each input.
    """

    sizes: set[int] = field(default_factory=set)
    schema: Schema = field(default_factory=Schema)


class BatchParser:
    """Tells inputs from targets by the signature of the network's `forward`.

    Args:
        labelled: Whether every batch must hold targets. Such batches add to `forms`.
    """

    #: The name of the targets in the schema.
    targets_name = "targets"

    def __init__(
        self,
        network: nn.Module,
        labelled: bool,
        unpack: Unpack | None = None,
        forms: BatchForms | None = None,
    ) -> None:
        self.network, self.labelled, self.unpack = network, labelled, unpack
        self.forms = forms or BatchForms()
        parameters = _forward_parameters(network)
        kinds = {p.kind for p in parameters}
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.flags = [p.name for p in named if isinstance(p.default, bool | int | float | str)]
        self.takes_tensor = any(
            p.name in ("x", "input") or p.annotation is Tensor for p in named[:1]
        )
        self.takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self.most_positional: float = sum(p.kind != p.KEYWORD_ONLY for p in named)
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            self.most_positional = float("inf")

    def is_one_batch(self, data: Any) -> bool:
        """Whether `data` is a batch itself, rather than a collection of batches."""
        return isinstance(data, Iterable) and not is_loader(data, lambda x: not self._is_batch(x))

    def _is_batch(self, data: Any) -> bool:
        if not isinstance(data, list | tuple) or not data:
            return False
        if isinstance(data, tuple):
            return not all(isinstance(item, list | tuple | Mapping) for item in data)
        if not all(_is_numeric(item) for item in data):
            return False
        forms = {(x.ndim, "table" if is_table(x) else x.dtype) for x in data}
        if self.labelled or len(self.required) > 1 or len(forms) > 1:
            return True
        # A regression's [features, targets]. Other lists of like tensors are batches, perhaps of
        # sequences that differ in length.
        first, last = data[0], data[-1]
        return (
            len(data) == first.ndim == 2
            and "float" in str(getattr(first, "dtype", "float"))
            and len(first) == len(last)
            and first.shape[1] != last.shape[1]
        )

    def __call__(self, batch: Any) -> Batch:
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        has_arrays = any(map(is_array, leaves_of(batch)))
        if self.unpack is not None:
            parsed = (self._unpacked if has_arrays else unpacked)(self.unpack, batch)
        elif isinstance(batch, dict):
            parsed = self._parse_dict(batch)
        elif _is_sequence(batch):
            parsed = self._parse_sequence(tuple(batch))
        else:
            parsed = Batch((batch,), {})
        if self.labelled and parsed.targets is None:
            raise SWAGError(
                "These batches have no targets. Give (inputs, targets) pairs, or dicts with one "
                f"of the keys {', '.join(TARGET_KEYS)}, or pass unpack=."
            )
        return self._converted(parsed) if has_arrays else parsed

    def given_targets(self, targets: Any, inputs: Any) -> Tensor:
        """Targets that came apart from their `inputs`, with the codes that the fit gave classes."""
        named = {"the inputs": inputs if is_labelled(inputs) else None, self.targets_name: targets}
        return as_tensor(self.forms.schema.matched(named)[self.targets_name])

    def _matched(self, named: dict[str, Any]) -> dict[str, Any]:
        if empty := empty_cells(named):
            raise SWAGError(" ".join(empty.values()))
        schema = self.forms.schema
        if self.labelled:
            new = Schema.of(named)
            schema.columns.update(new.columns | schema.columns)
            schema.categories.update(new.categories | schema.categories)
        return schema.matched(named)

    def _unpacked(self, unpack: Unpack, batch: Any) -> Batch:
        """`unpack` works on tensors. Those that it only hands on get their names back."""
        batch = self._matched({"batch": batch})["batch"]
        tensors = tree_map(_as_tensor, batch)
        sources = dict(zip(map(id, tree_leaves(tensors)), tree_leaves(batch), strict=True))
        return unpacked(unpack, tensors).map(lambda tensor: sources.get(id(tensor), tensor))

    def _converted(self, batch: Batch) -> Batch:
        """With tables matched to the fit by name, and every array made a tensor."""
        places = range(len(batch.args))
        names = [self.names[n] if n < len(self.names) else f"input {n}" for n in places]
        inputs = dict(zip(names, batch.args, strict=True)) | batch.kwargs
        *values, targets = self._matched({**inputs, self.targets_name: batch.targets}).values()
        first = next((x for x in tree_leaves(values) if isinstance(x, Tensor) or is_array(x)), None)

        def converted(value: Any) -> Any:
            tensor = _as_tensor(value)
            # Whole numbers, as from `get_dummies`, are features unless the network looks them up.
            is_flags = isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype == bool
            if value is first and (is_table(value) or is_flags) and not tensor.is_floating_point():
                layers = self.network.modules()
                if not any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in layers):
                    return tensor.float()
            return tensor

        values, targets = tree_map(converted, (values, targets))
        kwargs = dict(zip(batch.kwargs, values[len(names) :], strict=True))
        return Batch(tuple(values[: len(names)]), kwargs, targets)

    def _parse_dict(self, batch: dict[str, Any], targets: Any = None) -> Batch:
        key = next((k for k in TARGET_KEYS if k in batch and k not in self.required), None)
        targets = batch[key] if key is not None and targets is None else targets
        if len(self.required) == 1 and self.required[0] not in batch:
            tensors = [v for k, v in batch.items() if k != key and _is_numeric(v)]
            is_whole = len(tensors) != 1 or not self.takes_tensor
            return Batch((batch if is_whole else tensors[0],), {}, targets)
        accepted = batch if self.takes_any_keyword else self.names
        inputs = {k: v for k, v in batch.items() if k != key and k in accepted}
        if targets is not None and self._decodes_from_labels(inputs):
            inputs["labels"] = targets
            if _is_encoder_decoder(self.network):  # A tuple of outputs would begin with the loss.
                inputs["return_dict"] = True
        return Batch((), inputs, batch.get("labels") if targets is None else targets)

    def _decodes_from_labels(self, inputs: dict[str, Any]) -> bool:
        """A Hugging Face encoder-decoder makes its decoder's inputs by shifting the labels."""
        return (
            ("labels" in self.names or self.takes_any_keyword)
            and not inputs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}
            and any(map(_is_encoder_decoder, self.network.modules()))
        )

    def _parse_sequence(self, items: tuple) -> Batch:
        if len(items) > self.most_positional + 1:
            raise SWAGError(
                f"A batch has {len(items)} items, but forward() takes {self.most_positional}, "
                "and one more can be the targets. Pass unpack=, a function from a batch to "
                "(inputs, targets)."
            )
        if len(items) == 2 and isinstance(items[0], Mapping):
            return self._parse_dict(dict(items[0]), items[1])
        if len(items) == 2 and _is_sequence(items[0]) and self.most_positional > 1:
            return Batch(tuple(items[0]), {}, items[1])
        has_targets = len(items) > max(len(self.required), 1) and self._ends_in_targets(items)
        return Batch(items[:-1], {}, items[-1]) if has_targets else Batch(items, {})

    def _ends_in_targets(self, items: tuple) -> bool:
        """Whether an item beyond the required inputs is the targets, or an optional input."""
        size, last, sizes = len(items), _as_tensor(items[-1]), self.forms.sizes
        if self.labelled:
            sizes.add(size)
        name = self.names[size - 1] if size <= len(self.names) else "*args"
        if self.labelled or size > self.most_positional or name in TARGET_KEYS:
            return True
        if not isinstance(last, Tensor) or name in self.flags:
            return isinstance(last, Tensor) and last.dim() > 0
        if size in sizes or size + 1 in sizes:
            return size in sizes
        if "mask" in name and (last.dtype == torch.bool or not _could_be_mask(last)):
            return not _could_be_mask(last)
        raise SWAGError(
            f"The last item of each batch could be the targets or forward()'s '{name}'. Name the "
            "items in a dict, or pass unpack=, a function from a batch to (inputs, targets): "
            "unpack=tuple for the targets of a pair, or unpack=lambda batch: (batch, None) for "
            "an input."
        )


@lru_cache
def _method_parameters(method: Callable) -> list[inspect.Parameter]:
    """Cached, because reading a signature takes longer than a small network's forward pass."""
    return list(inspect.signature(partial(method, None)).parameters.values())


def _forward_parameters(network: nn.Module) -> list[inspect.Parameter]:
    """Scripted and traced modules have a schema in place of a signature."""
    if inspect.ismethod(forward := network.forward):
        return _method_parameters(forward.__func__)
    if (schema := getattr(forward, "schema", None)) is None:
        return list(inspect.signature(forward).parameters.values())
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    defaults = {a.name: None if a.has_default_value() else empty for a in schema.arguments[1:]}
    return [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]


def _is_encoder_decoder(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get("config"), "is_encoder_decoder", False))


def _could_be_mask(value: Tensor) -> bool:
    """Anything but one number for each row, or integers other than 0 and 1."""
    if value.dim() and value.numel() == len(value):
        return False
    return value.is_floating_point() or bool(((value == 0) | (value == 1)).all())


def unpacked(unpack: Unpack, batch: Any) -> Batch:
    inputs, targets = unpack(batch)
    if isinstance(inputs, Mapping):
        return Batch((), dict(inputs), targets)
    return Batch(tuple(inputs) if _is_sequence(inputs) else (inputs,), {}, targets)


def _is_numeric(value: Any) -> bool:
    is_text = isinstance(value, np.ndarray) and value.dtype.kind in "OSU"
    return isinstance(value, Tensor) or (is_array(value) and not is_text)


def _as_tensor(value: Any) -> Any:
    return as_tensor(value) if is_array(value) and _is_numeric(value) else value


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not _is_packed(value)


class Batches:
    """Parsed batches that come in the same order on every pass.

    A loader is read once and remembered if it is small. A large one is read on every pass, and
    must then repeat itself if `ordered`, since rows are matched across passes by position.
    """

    def __init__(
        self,
        name: str,
        data: Any,
        parser: BatchParser,
        *,
        ordered: bool = True,
        batch_size: int | None = None,
    ) -> None:
        check_reiterable(name, data)
        is_map_dataset = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
        if is_map_dataset or not isinstance(data, Iterable):
            raise SWAGError(
                f"{name} must be a tensor, a tuple, a dict or a loader of those, not a "
                f"{type(data).__name__}. Wrap a Dataset in a DataLoader."
            )
        # Statistics may come from the training loader, whatever its sampler.
        if ordered:
            check_sampler(name, data)
        self.name, self.data, self.parser, self.ordered = name, data, parser, ordered
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self._cache: list[Batch] | None = None
        self._checksums: list[int] = []
        if parser.is_one_batch(data):
            self._cache = list(parser(data).split(self.batch_size))
            if all(map(_has_no_rows, self._cache)):
                raise SWAGError(f"{name} is empty: it has no rows.")
        elif isinstance(data, list | tuple) and data:
            self._cache = list(self._read())

    def __iter__(self) -> Iterator[Batch]:
        return self._remembering() if self._cache is None else iter(self._cache)

    def once(self) -> Iterator[Batch]:
        """One pass, of which nothing is kept."""
        if self._cache is not None:
            return iter(self._cache)
        # Copies, since a loader may fill the same tensors again for its next batch.
        return (batch.map(torch.clone) for batch in self._read())

    def lined_up(self, targets: Any) -> Tensor:
        """Targets that were given apart from the batches, for all their rows in order."""
        data = self.data
        if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
            keys = [] if shuffles(data) else list(sampled_rows(data))
            if shuffles(data) or keys != sorted(keys):
                raise SWAGError(
                    "The loader shuffles or reorders its rows, so they would not line up with "
                    "targets=. Turn off shuffling, or put the targets in the batches."
                )
        return torch.atleast_1d(self.parser.given_targets(targets, data))

    def _read(self) -> Iterator[Batch]:
        return (part for batch in self.data for part in self.parser(batch).split(self.batch_size))

    def _remembering(self) -> Iterator[Batch]:
        changed = SWAGError(
            f"{self.name} gave different batches on a later pass, so rows cannot be matched "
            "across draws. Turn off shuffling and random augmentation."
        )
        earlier, cache, checksums, size = self._checksums, [], [], 0
        for number, batch in enumerate(self.once()):
            checksums.append(checksum(batch.tensors(), most=256))
            if earlier and checksums[number:] != earlier[number : number + 1]:
                raise changed
            size += sum(tensor.nbytes for tensor in batch.tensors())
            cache.append(batch)
            if earlier or size > CACHE_BYTES:
                cache.clear()
            yield batch
        if len(checksums) < len(earlier):
            raise changed
        if not checksums:
            raise SWAGError(f"{self.name} is empty: it gave no batches. Check the loader.")
        self._cache, self._checksums = cache or None, checksums if self.ordered else []


def _has_no_rows(batch: Batch) -> bool:
    return any(tensor.shape[:1] == (0,) for tensor in batch.tensors()[:1])

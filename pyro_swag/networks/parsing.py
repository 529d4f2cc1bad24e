"""Telling a batch's inputs from its targets."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..core.errors import SWAGError, warn
from ..core.loaders import is_loader
from ..core.private import tree_map
from ..core.targets import as_tensor, is_array, is_table
from .batch import Batch

#: Maps a batch to ``(inputs, targets)``; inputs are a tensor, a tuple or a dict of keywords.
Unpack = Callable[[Any], tuple[Any, Any]]

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class BatchParser:
    """Tells inputs from targets by the signature of the network's `forward`."""

    def __init__(self, network: nn.Module, labelled: bool, unpack: Unpack | None = None) -> None:
        self.network, self.labelled = network, labelled
        self.unpack = unpack
        self._last_is_targets: dict[int, bool] = {}
        parameters = _forward_parameters(network)
        kinds = {p.kind for p in parameters}
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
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
        if not all(isinstance(item, Tensor | np.ndarray) for item in data):
            return False
        if self.labelled or len(self.required) > 1 or len({(x.ndim, x.dtype) for x in data}) > 1:
            return True
        # A regression's [features, targets]. Other lists of like tensors are batches, perhaps of
        # sequences that differ in length.
        first, last = data[0], data[-1]
        return (
            len(data) == first.ndim == 2
            and "float" in str(first.dtype)
            and len(first) == len(last)
            and first.shape[1] != last.shape[1]
        )

    def __call__(self, batch: Any, from_loader: bool = True) -> Batch:
        features: list[Tensor] = []

        def converted(value: Any) -> Any:
            tensor = _as_tensor(value)
            if tensor is not value and _holds_features(value):
                features.append(tensor)
            return tensor

        if not isinstance(batch, Tensor):
            batch = tree_map(converted, dict(batch) if isinstance(batch, Mapping) else batch)
        if self.unpack is not None:
            inputs, targets = self.unpack(batch)
            if isinstance(inputs, Mapping):
                parsed = Batch((), dict(inputs), targets)
            else:
                parsed = Batch(tuple(inputs) if _is_sequence(inputs) else (inputs,), {}, targets)
        elif isinstance(batch, dict):
            parsed = self._parse_dict(batch)
        elif _is_sequence(batch):
            parsed = self._parse_sequence(tuple(batch), from_loader)
        else:
            parsed = Batch((batch,), {})
        if self.labelled and parsed.targets is None:
            raise SWAGError(
                "These batches have no targets. Give (inputs, targets) pairs, or dicts with one "
                f"of the keys {', '.join(TARGET_KEYS)}, or pass unpack=."
            )
        return self._with_float_features(parsed, features) if features else parsed

    def _with_float_features(self, batch: Batch, features: list[Tensor]) -> Batch:
        """Whole numbers, as from `get_dummies`, are features unless the network looks them up."""
        first = next(iter(batch.tensors()), None)
        if first is None or first.is_floating_point() or all(first is not f for f in features):
            return batch
        if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in self.network.modules()):
            return batch
        return batch.map(lambda tensor: tensor.float() if tensor is first else tensor)

    def _parse_dict(self, batch: dict[str, Any], targets: Any = None) -> Batch:
        key = next((k for k in TARGET_KEYS if k in batch and k not in self.required), None)
        targets = batch[key] if key is not None and targets is None else targets
        if len(self.required) == 1 and self.required[0] not in batch:
            tensors = [v for k, v in batch.items() if k != key and isinstance(v, Tensor)]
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

    def _parse_sequence(self, items: tuple, from_loader: bool) -> Batch:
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
        if len(items) <= max(len(self.required), 1):
            has_targets = False
        elif self.labelled or len(items) > self.most_positional:
            has_targets = True
        elif from_loader:
            if len(items) not in self._last_is_targets:  # Guess once, and hold to it.
                self._last_is_targets[len(items)] = self._looks_like_targets(items)
            has_targets = self._last_is_targets[len(items)]
        else:
            has_targets = False
        return Batch(items[:-1], {}, items[-1]) if has_targets else Batch(items, {})

    def _looks_like_targets(self, items: tuple) -> bool:
        """The last item may be the targets or an optional input: only a guess can tell."""
        last, slot = items[-1], len(items) - 1
        name = self.names[slot] if slot < len(self.names) else "*args"
        one_per_row = isinstance(last, Tensor) and last.dim() > 0 and last.numel() == len(last)
        if name in TARGET_KEYS:
            return True
        if "mask" in name and not one_per_row and _could_be_mask(last):
            return False
        is_targets = one_per_row or "mask" in name
        warn(
            f"The last item of each batch could be the targets or forward()'s '{name}'; it is "
            f"taken as {'the targets' if is_targets else repr(name)}. To say which, pass "
            "unpack=, a function from a batch to (inputs, targets)."
        )
        return is_targets


def _forward_parameters(network: nn.Module) -> list[inspect.Parameter]:
    schema = getattr(network.forward, "schema", None)
    if schema is None:
        method = getattr(network.forward, "__func__", None)
        if method is not None:
            return _method_parameters(method)
        return list(inspect.signature(network.forward).parameters.values())
    return [  # Scripted and traced modules have a schema in place of a signature.
        inspect.Parameter(
            argument.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=None if argument.has_default_value() else inspect.Parameter.empty,
        )
        for argument in schema.arguments[1:]
    ]


@lru_cache
def _method_parameters(method: Callable) -> list[inspect.Parameter]:
    """Cached, because reading a signature takes longer than a small network's forward pass."""
    return list(inspect.signature(MethodType(method, object())).parameters.values())


def _is_encoder_decoder(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get("config"), "is_encoder_decoder", False))


def _could_be_mask(value: Any) -> bool:
    """Anything but integers other than 0 and 1, which are labels."""
    if not isinstance(value, Tensor) or value.is_floating_point():
        return True
    return bool(((value == 0) | (value == 1)).all())


def _as_tensor(value: Any) -> Any:
    is_text = isinstance(value, np.ndarray) and value.dtype.kind in "OSU"
    return as_tensor(value) if is_array(value) and not is_text else value


def _holds_features(array: Any) -> bool:
    """Whether it is a table, or the matrix that a table of flags becomes."""
    return is_table(array) or (array.ndim == 2 and array.dtype == bool)


def _is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not _is_packed(value)

"""Turning the checkpoints of a finished run into snapshots of a network's weights."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..core.errors import DivergenceError, StateError, SWAGError, import_extra, warn
from ..core.moments import RunningMoments
from .checkpoint_files import Checkpoint, read_checkpoints
from .checkpoint_runs import RunCheck
from .modes import frozen_layers
from .weights import NetworkWeights, unwrap

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def absorb_checkpoints(paths: Any, weights: NetworkWeights, moments: RunningMoments) -> None:
    """Add each checkpoint to `moments`, and give `weights` the other tensors of the last."""
    names, run = _Names(weights), RunCheck(weights.layout)
    frozen = frozen_layers(weights.network, weights.tensors())
    counters = [name for name, layer in weights._batchnorm_layers().items() if layer in frozen]
    values, counts = None, []
    for checkpoint in read_checkpoints(paths):
        values, unknown = names.match(checkpoint)
        snapshot = [values[name] for name in weights.layout.shapes]
        counts.append({(name, int(values[name])) for name in counters if name in values})
        if run.add(checkpoint.label, checkpoint.progress, snapshot):
            try:
                moments.update(snapshot)
            except DivergenceError as error:
                raise DivergenceError(
                    f"{checkpoint.label} holds NaN, infinite or overflowing weights, so training "
                    "had probably diverged by then. Pass only the checkpoints before it."
                ) from error
    if values is None:
        raise SWAGError(
            "No checkpoints were found. Pass a list of them, or the folder that holds their "
            "files or a Trainer's checkpoint-N folders."
        )
    if unknown:
        warn(
            f"The checkpoints hold {len(unknown)} tensors that the network lacks, such as "
            f"'{unknown[0]}'. They were ignored. Check that it has the same architecture."
        )
    run.warn_of_other_runs()
    last = {name: values.get(name, tensor) for name, tensor in weights.fixed().items()}
    weights.overrides = weights.differing(last)
    # A BatchNorm layer whose batch counter never moved was frozen, and is not to be refreshed.
    weights.held_statistics = dict(sorted(set.intersection(*counts))) if counts[1:] else {}


def trained_weights(network: nn.Module) -> list[str] | None:
    """The default choice of weights, also for a network that was frozen for inference."""
    if not isinstance(network, nn.Module):
        return None  # The collector refuses it.
    adapters = {id(tensor) for tensor in _adapters(unwrap(network)).values()}
    named = dict(network.named_parameters())
    trained = [name for name, t in named.items() if t.requires_grad or id(t) in adapters]
    if not trained:
        return ["*"]
    return trained if adapters else None


class _Names:
    """Finds the network's tensors in a checkpoint, under whatever names it was saved with."""

    def __init__(self, weights: NetworkWeights) -> None:
        self.collected = list(weights.layout.shapes)
        self.own = {**dict(zip(self.collected, weights.tensors(), strict=True)), **weights.fixed()}
        self.spellings = list(_spellings(weights.network, self.own))

    def match(self, checkpoint: Checkpoint) -> tuple[dict[str, Tensor], list[str]]:
        """Its tensors by the network's names, and the keys of those that the network lacks."""
        saved = {_WRAPPERS.sub("", key): tensor for key, tensor in checkpoint.tensors.items()}
        readings = [
            (prefix, spelling, _found(saved, prefix, spelling))
            for spelling in self.spellings
            for prefix in self._prefixes(saved, spelling)
        ]
        # Fullest first. The sort is stable, so of equals the network's own names come first.
        readings.sort(key=lambda reading: -len(reading[2]))
        prefix, spelling, values = readings[0]
        self._check(checkpoint, values)
        rivals = {other for other, _, found in readings if len(found) == len(values)}
        if prefix and len(rivals) > 1:
            raise StateError(
                f"{checkpoint.label} holds the network more than once, under "
                f"{' and '.join(map(repr, sorted(rivals)))}. Pass the module that contains them "
                "and choose one with params=, or pass state dicts of the one that you mean."
            )
        inside = (key for key in saved if key.startswith(prefix))
        return values, [key for key in inside if key.removeprefix(prefix) not in spelling]

    def _prefixes(
        self, saved: Mapping[str, Tensor], spelling: Mapping[str, str | None]
    ) -> list[str]:
        """Where the network may lie: under DDP's "module.", say, or in a LightningModule."""
        endings = [key for key, name in spelling.items() if name == self.collected[0]]
        found = [key[: -len(end)] for end in endings for key in saved if key.endswith(f".{end}")]
        return ["", *found]

    def _check(self, checkpoint: Checkpoint, values: Mapping[str, Tensor]) -> None:
        missing = [name for name in self.collected if name not in values]
        if missing:
            raise StateError(
                f"{checkpoint.label} lacks {len(missing)} of the {len(self.collected)} weights to "
                f"collect, such as '{missing[0]}'. It holds {list(checkpoint.tensors)[:3]} among "
                "others. Pass the network that was trained, with its adapters if it had any, or "
                "name the weights that were saved with params=."
            )
        for name, tensor in values.items():
            if tensor.shape != self.own[name].shape:
                raise StateError(
                    f"'{name}' has shape {tuple(tensor.shape)} in {checkpoint.label}, and "
                    f"{tuple(self.own[name].shape)} in the network. Pass a network with the "
                    "architecture that was trained."
                )


def _found(
    saved: Mapping[str, Tensor], prefix: str, spelling: Mapping[str, str | None]
) -> dict[str, Tensor]:
    return {name: saved[prefix + k] for k, name in spelling.items() if name and prefix + k in saved}


def _spellings(network: nn.Module, own: Mapping[str, Tensor]) -> Iterator[dict[str, str | None]]:
    """For each way of saving the network, the name in `own` that each saved key stands for.

    Tied weights have several keys, of which safetensors keeps one.
    """
    names = {id(tensor): name for name, tensor in own.items()}
    state = network.state_dict(keep_vars=True)
    states = [state]
    # From version 5, transformers saves some models under the names that they used to have.
    loading = sys.modules.get("transformers.core_model_loading")
    if adapters := _adapters(network):
        states.append({**state, **adapters})
    elif loading and isinstance(network, sys.modules["transformers"].PreTrainedModel):
        states.append(loading.revert_weight_conversion(network, dict(state)))
    for each in states:
        yield {_WRAPPERS.sub("", key): names.get(id(tensor)) for key, tensor in each.items()}


def _adapters(network: nn.Module) -> dict[str, Tensor]:
    """The tensors that peft saves for the network's first adapter, under its names for them."""
    config: Any = getattr(network, "peft_config", None)
    if not config:
        return {}
    state = network.state_dict(keep_vars=True)
    return import_extra("peft", "huggingface").get_peft_model_state_dict(
        network, state, next(iter(config)), save_embedding_layers=False
    )

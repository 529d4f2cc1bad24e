"""Reading the checkpoints of a finished run as snapshots of a network's weights.

Each file is first surveyed: whether it holds the network, what step it records, and a digest of
its weights. That settles which files count and in what order. They are then read one at a time.
"""

import glob
import json
import os
import pickle
import re
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cmp_to_key
from itertools import chain, pairwise
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from natsort import natsort_key, natsorted
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..core.errors import DivergenceError, StateError, SWAGError, import_extra, warn
from ..core.hashes import checksum
from ..core.moments import RunningMoments
from .weights import NetworkWeights, unwrap


def absorb_checkpoints(paths: Any, weights: NetworkWeights, moments: RunningMoments) -> None:
    """Add each checkpoint to `moments`, and give `weights` the other tensors of the last."""
    reader = _Reader(weights)
    counters = list(weights._batchnorm_layers())
    sources, unevenness = _sources(paths, reader)
    taken: dict[int, _Checkpoint] = {}
    last, counts = {}, []
    for number, source in enumerate(sources, 1):
        checkpoint, values = reader.read(source, f"state dict {number}")
        if checkpoint.digest in taken:
            continue
        try:
            moments.update([values[name] for name in weights.layout.shapes])
        except DivergenceError as error:
            raise DivergenceError(
                f"{checkpoint.label} holds NaN, infinite or overflowing weights, so training had "
                "probably diverged by then. Pass only the checkpoints before it."
            ) from error
        taken[checkpoint.digest] = checkpoint
        last = {name: values.get(name, tensor) for name, tensor in weights.fixed().items()}
        counts.append({(name, int(values[name])) for name in counters if name in values})
    if not taken:
        raise SWAGError(
            "No checkpoints were found. Pass a list of them, or the folder that holds their "
            "files or a Trainer's checkpoint-N folders."
        )
    _check_one_run(list(taken.values()), reader.in_matrix, unevenness)
    weights.overrides = weights.differing(last)
    # A BatchNorm layer whose batch counter never moved was frozen, and is not to be refreshed.
    weights.held_statistics = dict(sorted(set.intersection(*counts))) if counts[1:] else {}


def trained_weights(network: nn.Module) -> list[str] | None:
    """The default choice of weights, also for a network that was frozen for inference."""
    if not isinstance(network, nn.Module):
        return None  # The collector refuses it.
    adapters = {id(tensor) for tensor in _adapter_tensors(unwrap(network)).values()}
    named = dict(network.named_parameters())
    trained = [name for name, t in named.items() if t.requires_grad or id(t) in adapters]
    if not trained:
        return ["*"]
    return trained if adapters else None


@dataclass(frozen=True, eq=False)
class _Checkpoint:
    """The `counters` that place it in the run; a `digest` and a `sample` of its chosen weights."""

    label: str
    counters: dict[str, tuple]
    digest: int
    sample: np.ndarray


class _NoNetworkError(StateError):
    """A file holds nothing of the network, as an optimiser's state or a list of losses does."""


def _listed(checkpoints: Iterable[_Checkpoint]) -> str:
    labels = [checkpoint.label for checkpoint in checkpoints]
    return ", ".join(labels[:6]) + (f" and {len(labels) - 6} more" if labels[6:] else "")


# Which files count, and in what order

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_NUMBER = re.compile(r"((?:epoch|step|iter|iteration)s?[-_= ]?)?(\d+(?:\.\d+)?)")
_CHOOSE = "Pass a pattern for one run, such as 'run/step*.pt', or state dicts, oldest first."


def _sources(paths: Any, reader: "_Reader") -> tuple[Iterable[Any], float]:
    """Paths or state dicts in training order, and their longest interval over the usual one."""
    if isinstance(paths, str | os.PathLike):
        return _in_order(_find(Path(paths), reader.adapter), reader, is_users_order=False)
    if isinstance(paths, Mapping) or not isinstance(paths, Iterable):
        raise SWAGError(
            "paths must be a folder, a glob pattern, or a list of files or state dicts, "
            f"not one {type(paths).__name__}."
        )
    sources = iter(paths)
    first = next(sources, None)
    if not isinstance(first, str | os.PathLike):
        # A generator stays lazy, and a spent iterator lets go of the first state dict.
        return chain(iter([] if first is None else [first]), sources), 1.0
    listed = [first, *sources]
    if not all(isinstance(source, str | os.PathLike) for source in listed):
        return listed, 1.0
    files = [Path(source) for source in listed]
    # The order of a set, of Path.glob() or of sorted() numbers says nothing about training.
    is_numbered = len({tuple(_NUMBER.findall(str(file))) for file in files}) > 1
    is_alphabetical = is_numbered and (files == sorted(files) or listed == sorted(map(str, listed)))
    return _in_order(files, reader, isinstance(paths, Sequence) and not is_alphabetical)


def _find(path: Path, adapter: str) -> list[Path]:
    if not path.is_dir():
        found = [path] if path.exists() else [*map(Path, glob.glob(str(path)))]
        if not found:
            raise FileNotFoundError(f"There is no checkpoint at {path}.")
        return found
    own = _weight_files(path, adapter)  # A Trainer's folder may hold the final model too.
    return [path] * bool(own) + [
        entry
        for entry in path.iterdir()
        if not entry.name.startswith(".") and entry not in own
        if (_weight_files(entry, adapter) if entry.is_dir() else entry.suffix.lower() in _SUFFIXES)
    ]


def _in_order(
    files: list[Path], reader: "_Reader", is_users_order: bool
) -> tuple[list[str], float]:
    series, strays = defaultdict(list), {}
    for place, file in enumerate(files if is_users_order else natsorted(files, key=str)):
        # What the names of one series share: all but their numbers, letter case and suffix.
        stem = file.with_suffix("") if file.suffix.lower() in _SUFFIXES else file
        pattern = _NUMBER.sub(r"\1#", str(stem).lower())
        try:
            checkpoint = reader.read(file)[0]
        except _NoNetworkError as error:
            strays[pattern] = error.with_traceback(None)
        else:
            checkpoint.counters.update({"the list": (place,)} if is_users_order else {})
            series[pattern].append(checkpoint)
    for pattern, stray in strays.items():
        if is_users_order or pattern in series or not series:
            raise stray
    # Of several copies, the one that counts is the one in the longest series of names.
    originals: dict[int, _Checkpoint] = {}
    for pattern in sorted(series, key=lambda pattern: -len(series[pattern])):
        _count_by_names(series[pattern], pattern)
        for checkpoint in series[pattern]:
            originals.setdefault(checkpoint.digest, checkpoint)
    found = list(originals.values())
    uses = Counter(key for each in found for key in each.counters)
    placed = [each for each in found if any(uses[key] > 1 for key in each.counters)] or found
    ordered = sorted(placed, key=cmp_to_key(_comparison))
    if unplaced := [each for each in found if each not in placed]:
        warn(f"{_listed(unplaced)} cannot be placed in the run, and will be left out. {_CHOOSE}")
    key = min(uses, key=lambda key: (key == "the list", -uses[key]), default="")
    intervals = np.diff([each.counters[key][0] for each in ordered if key in each.counters]).clip(1)
    unevenness = intervals.max() / np.median(intervals) if len(intervals) else 1.0
    return [each.label for each in ordered], float(unevenness)


def _comparison(*pair: _Checkpoint) -> int:
    """The rule of order: a counter that both have says which is later, and none contradicts it."""
    first, second = (each.counters for each in pair)
    signs = {k: (v > second[k]) - (v < second[k]) for k, v in first.items() if k in second}
    reasons = {sign: key for key, sign in signs.items() if sign}
    if len(reasons) > 1:
        cause = f"they come in one order by {reasons[1]}, and in the other by {reasons[-1]}"
    elif 0 in (signs.get("global_step"), signs.get("step")) or (signs and not reasons):
        cause = "they differ at the same step or epoch, as two runs or a moving average would"
    elif not reasons:
        cause = "they record no steps, and are not one series of numbered names"
    else:
        return sum(reasons)
    raise SWAGError(f"The order of {_listed(pair)} is in doubt: {cause}. {_CHOOSE}")


def _count_by_names(series: list[_Checkpoint], pattern: str) -> None:
    """Make a counter of the whole numbers in the names that are called epochs or steps.

    If none is called so, it is made of all that vary, provided that they agree about the order.
    """
    columns = zip(*(_NUMBER.findall(each.label.lower()) for each in series), strict=True)
    varying = [c for c in columns if len(set(c)) > 1 and all(n.isdigit() for _, n in c)]
    labelled = sorted((c for c in varying if c[0][0]), key=lambda c: "epoch" not in c[0][0])
    rows = [*zip(*([int(n) for _, n in column] for column in labelled or varying), strict=True)]
    if labelled or all([*column] == sorted(column) for column in zip(*sorted(rows), strict=True)):
        for each, row in zip(series, rows, strict=False):
            each.counters[f"their names ({pattern})"] = row
            each.counters[f"their folders ({pattern})"] = natsort_key(Path(each.label).parent.parts)


# Finding the network in a checkpoint

_COUNTERS = ("global_step", "epoch", "step")
#: Where a trainer keeps the network. Under Lightning's `WeightAveraging`, the first holds the
#: weights that were trained, and the second their average.
_NETWORK_KEYS = ("current_model_state", "state_dict", "model_state_dict", "model")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
#: Distances between samples of this many weights are within a few percent of the true ones.
_SAMPLED_WEIGHTS = 8192


class _Reader:
    """Finds a network's tensors in a checkpoint, under whatever names they were saved.

    Attributes:
        in_matrix: Which entries of a checkpoint's sample come from weight matrices.
    """

    def __init__(self, weights: NetworkWeights) -> None:
        layout, self.network = weights.layout, weights.network
        self.collected, self.adapter = list(layout.shapes), _adapter_name(self.network)
        self.own = {**dict(zip(self.collected, weights.tensors(), strict=True)), **weights.fixed()}
        self.spellings = list(_spellings(self.network, self.own))
        count = min(layout.size, _SAMPLED_WEIGHTS)
        chosen = np.sort(np.random.default_rng(0).choice(layout.size, count, replace=False))
        parts = np.split(chosen, np.searchsorted(chosen, layout.offsets[1:-1]))
        self.sampled = [part - start for part, start in zip(parts, layout.offsets, strict=False)]
        is_matrix = [len(shape) > 1 for shape in layout.shapes.values()]
        self.in_matrix = np.repeat(is_matrix, [len(part) for part in parts])

    def read(self, source: Any, label: str = "") -> tuple[_Checkpoint, dict[str, Tensor]]:
        """A state dict or a path, with its tensors under the network's names."""
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            label, source = str(path), self._folder(path) if path.is_dir() else _load(path)
        elif not isinstance(source, Mapping):
            raise SWAGError(
                f"A checkpoint is a path or a state dict, not {type(source).__name__}. For a "
                "network, pass its state_dict()."
            )
        nested = (source[key] for key in _NETWORK_KEYS if isinstance(source.get(key), Mapping))
        values = self._match(label, dict(_flat(next(nested, source))))
        chosen = [values[name].detach() for name in self.collected]
        pairs = zip(chosen, self.sampled, strict=True)
        parts = (tensor.reshape(-1)[at].float().cpu() for tensor, at in pairs)
        counters: dict = {k: (source[k],) for k in _COUNTERS if isinstance(source.get(k), int)}
        if "step" in counters:  # It may start again in each epoch.
            counters["step"] = counters.get("epoch", ()) + counters["step"]
        return _Checkpoint(label, counters, checksum(chosen), torch.cat([*parts]).numpy()), values

    def _folder(self, folder: Path) -> Mapping[str, Any]:
        files = _weight_files(folder, self.adapter)
        if not files:
            raise _NoNetworkError(f"{folder} holds none of {_FOLDER_FILES}. Name the file itself.")
        if self.adapter:
            config: Any = self.network.peft_config
            _check_settings(files[0].parent / "adapter_config.json", config[self.adapter])
        elif hasattr(self.network, "save_pretrained"):
            _check_settings(folder / "config.json", getattr(self.network, "config", None))
        state = folder / "trainer_state.json"
        step = _load(state).get("global_step") if state.is_file() else None
        return {"model": {k: t for file in files for k, t in _load(file).items()}, "step": step}

    def _match(self, label: str, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # The network may lie under a prefix, such as DDP's "module." or a LightningModule's.
        readings = []
        for spelling in self.spellings:
            ends = [f".{key}" for key, name in spelling.items() if name == self.collected[0]]
            prefixes = [key[: 1 - len(end)] for end in ends for key in saved if key.endswith(end)]
            for prefix in ["", *prefixes]:
                known = {n: saved[prefix + k] for k, n in spelling.items() if prefix + k in saved}
                readings.append((prefix, spelling, {n: t for n, t in known.items() if n}))
        # The fullest comes first, and a moving average after the weights that it averages.
        readings.sort(key=lambda reading: (-len(reading[2]), bool(_AVERAGE.search(reading[0]))))
        prefix, spelling, values = readings[0]
        if missing := [name for name in self.collected if name not in values]:
            raise (StateError if values else _NoNetworkError)(
                f"{label} lacks {len(missing)} of the {len(self.collected)} weights to collect, "
                f"such as '{missing[0]}'. It holds {list(saved)[:3]} among others. Pass a network "
                "with the architecture that was trained, with its adapters if it had any, or name "
                "the weights that were saved with params=."
            )
        copies = {other for other, _, found in readings if len(found) == len(values)} - {prefix}
        if rivals := [other for other in copies if prefix and not _AVERAGE.search(other)]:
            raise StateError(
                f"{label} holds the network more than once, under "
                f"{' and '.join(map(repr, sorted([prefix, *rivals])))}. Pass the module that "
                "contains them and choose one with params=, or pass state dicts of the right one."
            )
        for name, tensor in values.items():
            if tensor.shape != self.own[name].shape:
                raise StateError(
                    f"'{name}' has shape {tuple(tensor.shape)} in {label}, and "
                    f"{tuple(self.own[name].shape)} in the network. Pass a network with the "
                    "architecture that was trained."
                )
        for key, tensor in saved.items():
            is_inside = key.startswith(prefix) and not key.startswith(tuple(copies))
            # A loss, a counter or a mask beside the weights is no part of an architecture.
            could_be_weight = tensor.dim() > 0 and tensor.is_floating_point()
            if is_inside and could_be_weight and key.removeprefix(prefix) not in spelling:
                raise StateError(
                    f"{label} holds '{key}', which the network lacks. Pass a network with the "
                    "architecture that was trained, or state dicts without what it does not need."
                )
        return values


def _flat(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield _WRAPPERS.sub("", f"{prefix}{key}"), value
        elif isinstance(value, Mapping) and "param_groups" not in value:  # Not an optimiser.
            yield from _flat(value, f"{prefix}{key}.")


def _spellings(network: nn.Module, own: Mapping[str, Tensor]) -> Iterator[dict[str, str | None]]:
    """For each way of saving the network, the name in `own` that each saved key stands for.

    Tied weights have several keys, of which safetensors keeps one.
    """
    names = {id(tensor): name for name, tensor in own.items()}
    state = network.state_dict(keep_vars=True)
    states = [state]
    # From version 5, transformers saves some models under the names that they used to have.
    loading = sys.modules.get("transformers.core_model_loading")
    if adapters := _adapter_tensors(network):
        states.append({**state, **adapters})
    elif loading and isinstance(network, sys.modules["transformers"].PreTrainedModel):
        states.append(loading.revert_weight_conversion(network, dict(state)))
    for each in states:
        tensors = {**dict(network.named_buffers()), **each}  # Also those that are no longer saved.
        yield {_WRAPPERS.sub("", key): names.get(id(tensor)) for key, tensor in tensors.items()}


def _adapter_name(network: nn.Module) -> str:
    """The peft adapter that the network runs, if it has one."""
    names, active = list(getattr(network, "peft_config", ())), getattr(network, "active_adapter", 0)
    return str(active) if active in names else next(iter(names), "")


def _adapter_tensors(network: Any) -> dict[str, Tensor]:
    """The tensors that peft saves for that adapter, under its names for them."""
    if not (name := _adapter_name(network)):
        return {}
    tensors = import_extra("peft", "huggingface").get_peft_model_state_dict(
        network, network.state_dict(keep_vars=True), name, save_embedding_layers=False
    )
    if "prompt_embeddings" in tensors:  # A copy, which peft loads into this weight.
        tensors["prompt_embeddings"] = network.prompt_encoder[name].embedding.weight
    return tensors


#: Hugging Face's settings that change what a network computes, which its tensors may not show.
_SETTINGS = re.compile(
    r"peft_type|r|\w*alpha|\w*(alpha|rank)_pattern|use_\w+ra|scal(e|ing)|projection_prng_key"
    r"|model_type|\w+_heads?|hidden_act|activation(_function)?"
)
#: These ways to start LoRA change the base model's weights too.
_REWRITES_BASE = re.compile(r"(pissa|olora|corda|loftq|lora_ga).*")


def _check_settings(file: Path, config: Any) -> None:
    for key, saved in _load(file).items() if file.is_file() else ():
        own = getattr(config, key, saved)
        matters = _SETTINGS.fullmatch(key) or (
            key == "init_lora_weights" and any(_REWRITES_BASE.match(str(v)) for v in (own, saved))
        )
        if matters and own != saved and (own or saved):
            raise StateError(
                f"{file} was trained with {key}={saved!r}, and the network has {key}={own!r}. "
                "Build the network from one of the checkpoints, with from_pretrained()."
            )


# Opening files

_FOLDER_FILES = [  # What save_pretrained() writes.
    *("adapter_model.safetensors", "model.safetensors", "model.safetensors.index.json"),
    *("adapter_model.bin", "pytorch_model.bin", "pytorch_model.bin.index.json"),
]
#: The modules whose values are pickled as calls, though they are only data.
_DATA_MODULES = ("datetime", "functools", "numpy", "pathlib")
#: What to expect in torch's oldest format, whose classes cannot be listed beforehand.
_USUAL_CLASSES = (
    "argparse.Namespace numpy.dtype numpy.core.multiarray.scalar numpy._core.multiarray.scalar"
)


class _Skipped:
    """Stands in for a pickled value beside the weights, so that its own code is never imported."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _Settings:
    """Stands in for any class. It may be a dictionary's, and torch fills only real ones."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _stand_in(name: str) -> Any:
    """Any object can be skipped, but a file that calls a function is not trusted."""

    def refuse(*_: Any) -> None:
        raise pickle.UnpicklingError(f"The file calls {name}.")

    if name.partition(".")[0] in _DATA_MODULES:
        return _Skipped
    return _Settings if re.search(r"\.(_?[A-Z]\w*|defaultdict)$", name) else refuse


def _weight_files(folder: Path, adapter: str) -> list[Path]:
    """Those of a model that save_pretrained() wrote. A named adapter has a folder of its own."""
    places = [folder / adapter / name for name in _FOLDER_FILES if name.startswith("adapter")]
    file = next(filter(Path.is_file, [*places, *(folder / name for name in _FOLDER_FILES)]), None)
    if file is None or file.suffix != ".json":
        return [file] if file else []
    return [folder / name for name in sorted(set(_load(file)["weight_map"].values()))]


def _load(path: Path) -> Mapping[str, Any]:
    """A file's content. Tensors are mapped into memory, so those never used are never read."""
    with path.open("rb") as file:
        start, suffix = file.read(2), path.suffix.lower()
    try:
        if suffix in (".safetensors", ".json"):
            return json.loads(path.read_text()) if suffix == ".json" else load_file(path)
        content = _unpickled(path, start == b"PK") if start in (b"PK", b"\x80\x02") else None
    except (pickle.UnpicklingError, TypeError) as error:
        raise StateError(
            f"{path} holds more than tensors and data, and loading it could run pickled code. If "
            "you trust it, allow its classes with torch.serialization.safe_globals, or load the "
            "checkpoints yourself and pass their state dicts."
        ) from error
    except (SafetensorError, BadZipFile, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise StateError(f"{path} is damaged ({error}). Leave it out.") from error
    if not isinstance(content, Mapping):
        raise _NoNetworkError(f"{path} is damaged, or is not a checkpoint: it holds no state dict.")
    return content


def _unpickled(path: Path, is_zip: bool) -> Any:
    classes = _USUAL_CLASSES.split()
    if is_zip:
        with ZipFile(path) as archive:
            parts = {name.split("/")[1] for name in archive.namelist() if "/" in name}
        if "data" not in parts or "code" in parts:  # It has no tensors, or is TorchScript.
            return None
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in classes]):
        return torch.load(path, "cpu", weights_only=True, mmap=is_zip)


# Whether the checkpoints come from one run

#: The weight matrices of independently initialised networks are nearly orthogonal, and those of
#: neighbouring checkpoints nearly parallel. This cosine lies halfway between the two.
_LEAST_COSINE = 0.5
#: Checkpoints of one run form a chain whose links change in length gradually, as the learning
#: rate does. A link this many times longer than every shorter one is a break.
_GAP_RATIO = 4.0


def _check_one_run(taken: list[_Checkpoint], in_matrix: np.ndarray, unevenness: float) -> None:
    from scipy.cluster.hierarchy import fcluster, fclusterdata, linkage

    def apart(groups: np.ndarray) -> list[_Checkpoint]:
        """Those outside the largest group, which of equals is the one that was saved last."""
        sizes = np.bincount(groups)[groups]
        return [taken[n] for n in np.flatnonzero(groups != groups[sizes == sizes.max()][-1])]

    if len(taken) < 2:
        return
    samples, strays = np.stack([each.sample for each in taken]).astype(np.float64), []
    # Biases and normalisation scales start alike in every run, so they tell nothing.
    if samples[:, in_matrix].any(axis=1).all():
        strays = apart(fclusterdata(samples[:, in_matrix], 1 - _LEAST_COSINE, "distance", "cosine"))
    tree = linkage(samples, "single")
    links = tree[(len(tree) - 1) // 2 :, 2]  # The shorter half are taken to lie within runs.
    breaks = [a for a, b in pairwise(links) if b > _GAP_RATIO * unevenness * a > 0]
    if breaks and not strays:
        groups = fcluster(tree, breaks[0], "distance")
        strays = apart(groups)
        # Long strides that lead up to the rest are a run's own, from before its rate fell.
        if strays == taken[: len(strays)] and groups.max() == len(strays) + 1:
            warn(
                f"The weights of {_listed(strays)} lie far from the later ones, as they do before "
                "training settles, and will dominate the error bars. Consider leaving them out."
            )
            return
    if strays:
        raise SWAGError(
            f"The weights of {_listed(strays)} lie far from those of the other checkpoints, so "
            "they come from another run, or from long before training settled. An average across "
            "runs predicts badly. Leave them out, or make one collector for each run and combine "
            "those with MultiSWAG."
        )

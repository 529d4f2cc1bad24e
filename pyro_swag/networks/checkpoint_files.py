"""Finding checkpoints, putting them in training order, and reading their tensors safely."""

import glob
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..core.errors import StateError, SWAGError, warn

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
# What save_pretrained() writes into a folder.
_FOLDER_FILES = (
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_model.bin",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Where Lightning and PyTorch's tutorials keep the network, beside the optimiser.
_NETWORK_KEYS = ("state_dict", "model_state_dict", "model")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_LABELLED_NUMBER = re.compile(r"(?:epoch|step|iter|iteration)s?[-_= ]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of one checkpoint by name, and how far training had come if it says so."""

    label: str
    tensors: dict[str, Tensor]
    progress: tuple[int, ...] = ()


def read_checkpoints(paths: Any) -> Iterator[Checkpoint]:
    """The checkpoints in training order, each read only when it is asked for."""
    for number, source in enumerate(_in_order(paths), 1):
        if isinstance(source, Mapping):
            yield _from_mapping(f"state dict {number}", source)
        elif isinstance(source, str | os.PathLike):
            yield _read(Path(source))
        else:
            raise SWAGError(
                f"A checkpoint is a path or a state dict, not {type(source).__name__}. For a "
                "network, pass its state_dict()."
            )


def _in_order(paths: Any) -> Iterable[Any]:
    if isinstance(paths, str | os.PathLike):
        return _sorted(_find(Path(paths)))
    if isinstance(paths, Mapping) or not isinstance(paths, Iterable):
        raise SWAGError(
            "paths must be a folder, a glob pattern, or a list of files or state dicts, "
            f"not one {type(paths).__name__}."
        )
    sources = iter(paths)
    first = next(sources, None)
    if not isinstance(first, str | os.PathLike):
        # A generator stays lazy, and a spent iterator lets go of the first state dict.
        return chain(iter([] if first is None else [first]), sources)
    listed = [first, *sources]
    if not all(isinstance(source, str | os.PathLike) for source in listed):
        return listed
    files = [Path(source) for source in listed]
    by_progress = _by_progress(files)
    if by_progress in (None, files):
        return files
    # The order of a set, of Path.glob() or of sorted() says nothing about training.
    if not isinstance(paths, Sequence) or files == sorted(files):
        return by_progress
    warn(
        "The checkpoints are read in the order given, which is not the order of their steps. "
        "The last ones shape the covariance and give the buffers, so list the oldest first, or "
        "pass their folder."
    )
    return files


def _find(path: Path) -> list[Path]:
    if path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        # A Trainer's folder may hold the final model and its arguments too.
        folders = [entry for entry in entries if _weights_in(entry)]
        if not folders and (path / "trainer_state.json").is_file() and _weights_in(path):
            return [path]
        return folders or [e for e in entries if e.is_file() and e.suffix in _SUFFIXES]
    found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
    if not found:
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    return found


def _sorted(files: list[Path]) -> list[Path]:
    """What a folder or a pattern holds, in training order."""
    ordered = _by_progress(files) if len(files) > 1 else files
    if ordered is not None:
        return ordered
    numbered = [file for file in files if _NUMBER.search(file.name)]
    ordered = _by_progress(numbered) if len(numbered) > 1 else None
    if ordered is None:
        raise SWAGError(
            f"The order of training cannot be told from {', '.join(f.name for f in files[:6])}. "
            "Pass a list of the checkpoints, oldest first, or a pattern such as 'run/step*.pt'."
        )
    warn(
        f"{', '.join(file.name for file in files if file not in numbered)} cannot be placed among "
        "the numbered checkpoints, and will be left out. To choose the checkpoints yourself, "
        "pass a list, or a pattern such as 'run/step*.pt'."
    )
    return ordered


def _by_progress(files: list[Path]) -> list[Path] | None:
    """Sorted by the steps that they record or that their names give; None if neither tells."""
    numbers = _numbers_in(files)
    keys = [_progress(file) for file in files]
    if len(set(map(len, keys))) > 1 or len(set(keys)) < 2:
        keys = numbers
    elif numbers:
        keys = [key + number for key, number in zip(keys, numbers, strict=True)]
    return [file for _, file in sorted(zip(keys, files, strict=True))] if keys else None


def _numbers_in(files: list[Path]) -> list[tuple[int, ...]]:
    """The numbers that count epochs or steps in each name, or nothing if they are in doubt."""
    labelled = [tuple(map(int, _LABELLED_NUMBER.findall(str(file)))) for file in files]
    if all(labelled) and len(set(labelled)) == len(files):
        return labelled
    if len({_NUMBER.sub("#", str(file)) for file in files}) == 1:
        columns = zip(*(_NUMBER.findall(str(file)) for file in files), strict=True)
        varying = [column for column in columns if len(set(column)) > 1]
        if len(varying) == 1 and all(map(str.isdigit, varying[0])):
            return [(int(number),) for number in varying[0]]
    return []


def _progress(path: Path) -> tuple[int, ...]:
    if path.is_dir():
        state = path / "trainer_state.json"
        return _recorded_progress(_load(state)) if state.is_file() else ()
    return () if path.suffix == ".safetensors" else _recorded_progress(_load(path))


def _recorded_progress(content: Mapping[str, Any]) -> tuple[int, ...]:
    keys = ("global_step",) if "global_step" in content else ("epoch", "step")
    return tuple(content[key] for key in keys if isinstance(content.get(key), int))


def _weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in _FOLDER_FILES if (folder / name).is_file()), None)


def _read(path: Path) -> Checkpoint:
    if not path.is_dir():
        return _from_mapping(str(path), _load(path))
    weights = _weights_in(path)
    if weights is None:
        raise StateError(f"{path} holds none of {', '.join(_FOLDER_FILES)}. Name the file itself.")
    files = [weights]
    if weights.suffix == ".json":
        files = [path / name for name in sorted(set(_load(weights)["weight_map"].values()))]
    tensors = {name: tensor for file in files for name, tensor in _flat(_load(file))}
    return Checkpoint(str(path), tensors, _progress(path))


def _load(path: Path) -> Mapping[str, Any]:
    """A file's content. Tensors are mapped into memory, so those never used are never read."""
    path.stat()  # Every reader has its own way of saying that a file is missing.
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if path.suffix == ".json":
            return json.loads(path.read_text())
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise StateError(
            f"{path} holds more than tensors and plain values, and loading it could run pickled "
            "code. If you trust it, allow its classes with torch.serialization.safe_globals, or "
            "load the checkpoints yourself and pass their state dicts."
        ) from error
    except (SafetensorError, RuntimeError, EOFError, ValueError, LookupError, OSError) as error:
        raise StateError(
            f"{path} is damaged, or is not a checkpoint ({error}). Leave it out."
        ) from error
    if not isinstance(content, Mapping):
        raise StateError(f"{path} holds a {type(content).__name__}, not a state dict.")
    return content


def _from_mapping(label: str, content: Mapping[str, Any]) -> Checkpoint:
    nested = (content[key] for key in _NETWORK_KEYS if isinstance(content.get(key), Mapping))
    return Checkpoint(label, dict(_flat(next(nested, content))), _recorded_progress(content))


def _flat(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")

"""Atomic, checked reading and writing of safetensors files."""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from . import records
from .errors import StateError

PathLike = str | os.PathLike[str]
_FORMAT = "pyro_swag"
_MAX_INDEX_BYTES = 100_000_000  # safetensors' own limit.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def write_state(path: PathLike, kind: str, state: Mapping[str, Any]) -> None:
    """Write `state` to `path`. If anything fails, whatever was at `path` is still whole."""
    header, tensors = records.split(kind, state)
    tensors = _unshared({key: tensor.cpu().contiguous() for key, tensor in tensors.items()})
    metadata = {"format": _FORMAT, "header": header, "crc32": _checksum(header, tensors)}
    target, partial = _paths(path)
    try:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(tensors, partial, metadata)
        partial.chmod(mode)  # safetensors ignores the umask.
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except SafetensorError as error:
        raise OSError(f"Could not save {path}; any earlier file is untouched. {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: PathLike) -> None:
    """Raise now the `OSError` that saving to `path` would meet, unless the disk fills up."""
    partial = _paths(path)[1]
    try:
        partial.touch()
    except OSError as error:
        raise type(error)(
            f"Cannot save {path} ({error.strerror}). Choose another folder."
        ) from None
    partial.unlink()


def _paths(path: PathLike) -> tuple[Path, Path]:
    """The file to replace, and a new one beside it to write first."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: create the folder {target.parent} first.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save {path}: it is a folder or a device. Give the path of a file.")
    return target, target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")


def read_state(path: PathLike, kind: str) -> dict[str, Any]:
    """Read what `write_state` wrote. Every claim of the header is checked before any tensor."""
    metadata = _read_metadata(Path(path))
    header = str(metadata.get("header"))
    records.check_header(header, kind)
    try:
        tensors = load_file(path)
    except (SafetensorError, *_MALFORMED) as error:
        raise StateError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if _checksum(header, tensors) != metadata.get("crc32"):
        raise StateError(f"{path} is damaged: its checksum is wrong. Restore it from a copy.")
    return records.join(header, tensors)


def _read_metadata(path: Path) -> dict[str, Any]:
    foreign = StateError(
        f"{path} is not a SWAG file. Pass a file written by save(). A network's own checkpoint, "
        "like anything from torch.save(), belongs in torch.load() and load_state_dict()."
    )
    size = path.stat().st_size

    def check_holds(claimed: int) -> None:
        if claimed > size:
            raise StateError(
                f"{path} is truncated: its header claims at least {claimed:,} bytes, and it "
                f"holds {size:,}. Restore it from a copy."
            )

    with path.open("rb") as file:
        opening = file.read(9)
        if len(opening) < 9:
            raise StateError(f"{path} is truncated, or is not a SWAG file: it holds {size} bytes.")
        if opening[8:] != b"{":
            raise foreign
        index_bytes = int.from_bytes(opening[:8], "little")
        if index_bytes < 2 or all(opening):  # Text has no zero bytes, and any real length has.
            raise foreign
        check_holds(8 + index_bytes)
        try:
            index = json.loads(b"{" + file.read(min(index_bytes, _MAX_INDEX_BYTES) - 1))
            metadata = index.pop("__metadata__", None) or {}
            data_bytes = max((int(entry["data_offsets"][1]) for entry in index.values()), default=0)
            is_ours = metadata.get("format") == _FORMAT
        except _MALFORMED as error:
            raise StateError(f"{path} is damaged, or is not a SWAG file ({error}).") from error
    if not is_ours:
        raise foreign
    check_holds(8 + index_bytes + data_bytes)
    return metadata


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(header.encode(errors="replace"))
    for key, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{key}{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses two tensors on one storage, so repeats are copied."""
    seen = set()
    for key, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        if address in seen:
            tensors[key] = tensor.clone()
        seen.add(address)
    return tensors

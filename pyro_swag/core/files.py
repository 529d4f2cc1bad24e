"""Saved state: a JSON header with named tensors, as an atomic safetensors file or a state dict."""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from .errors import StateError
from .linalg import converted
from .threads import uninterrupted

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 3
_FORMAT = "pyro_swag"
_TENSOR = "$tensor"
_HEADER_KEY, _CHECKSUM_KEY = "pyro_swag_header", "pyro_swag_crc32"


def split_state(kind: str, state: Mapping[str, Any]) -> tuple[str, dict[str, Tensor]]:
    """The header, and the tensors that it refers to by key."""
    tensors: dict[str, Tensor] = {}

    def visit(value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, Tensor):
            key = "/".join(path)
            tensors[key] = value.detach()
            return {_TENSOR: key}
        if isinstance(value, Mapping):
            return {name: visit(item, (*path, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, (*path, str(i))) for i, item in enumerate(value)]
        return value

    header = {"version": FORMAT_VERSION, "kind": kind, "state": visit(state, ())}
    return json.dumps(header), tensors


def check_header(header: str, kind: str) -> None:
    """Raise `StateError` unless this release can load `header` into an object of `kind`."""
    try:
        parsed = json.loads(header)
        is_newer, saved_kind = parsed["version"] > FORMAT_VERSION, parsed.get("kind")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise StateError("The saved state is damaged: its header cannot be read.") from error
    if is_newer:
        raise StateError(
            f"The state was saved by a newer pyro_swag, in format version {parsed['version']}; "
            f"this release reads up to version {FORMAT_VERSION}. Upgrade pyro_swag."
        )
    if saved_kind != kind:
        raise StateError(
            f"The state was saved by {saved_kind}, and cannot be loaded into {kind}. "
            f"Load it with {saved_kind}."
        )


def join_state(header: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    def resolve(node: dict[str, Any]) -> Any:
        if set(node) != {_TENSOR}:
            return node
        if str(node[_TENSOR]) not in tensors:
            raise StateError(f"The saved state is damaged: tensor '{node[_TENSOR]}' is missing.")
        return tensors[node[_TENSOR]]

    return json.loads(header, object_hook=resolve).get("state", {})


def write_state(path: PathLike, kind: str, state: Mapping[str, Any]) -> None:
    """Write `state` to `path`. If anything fails, whatever was at `path` is still whole."""
    header, tensors = split_state(kind, state)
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
        raise type(error)(f"Cannot save {path} ({error.strerror}). Try another folder.") from None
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
    """Read what `write_state` wrote. The header is checked before any tensor is read."""
    cure = "A network's own checkpoint belongs in torch.load() and load_state_dict()."
    Path(path).open("rb").close()  # safetensors does not say why a path cannot be read.
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise StateError(f"{path} is not a SWAG file, which save() writes. {cure}")
            header = metadata.get("header", "")
            check_header(header, kind)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise StateError(
            f"{path} is truncated or damaged, or is not a SWAG file ({error}). If save() wrote it, "
            f"restore it from a copy. {cure}"
        ) from error
    if _checksum(header, tensors) != metadata.get("crc32"):
        raise StateError(f"{path} is damaged: its checksum is wrong. Restore it from a copy.")
    return join_state(header, tensors)


def checked(saved: Tensor, like: Tensor) -> Tensor:
    """A copy of a saved tensor, which must be finite and have the shape of `like`."""
    if saved.shape != like.shape or not saved.isfinite().all():
        raise StateError("The saved state is damaged: it holds NaN, or sizes that differ.")
    return converted(saved, like).clone()


@contextmanager
def reading() -> Iterator[None]:
    """A block in which a missing or ill-typed field means that a saved state is damaged."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise StateError(f"The saved state is damaged: {error!r}.") from error


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(header.encode(errors="replace"))
    for key, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{key}{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            flat = tensor.cpu().contiguous().view(-1)
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _text(encoded: Tensor) -> str:
    return encoded.cpu().numpy().tobytes().decode(errors="replace")


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses two tensors on one storage, so repeats are copied."""
    seen = set()
    for key, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        if address in seen:
            tensors[key] = tensor.clone()
        seen.add(address)
    return tensors


class Persistent(nn.Module):
    """A module whose whole state goes through `save`, `load` and torch's `state_dict`.

    A subclass describes itself in `_state`, as JSON values and tensors. Its `_prepare_load`
    checks and copies such a state without changing anything, and returns the step that commits
    it. So a failed load leaves the object as it was.
    """

    _kind: ClassVar[str]

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Write everything to one safetensors file, atomically."""
        write_state(path, self._kind, self._state())

    def load(self, path: PathLike) -> Self:
        """Replace this object's state with a file's, and return the object."""
        self._load(read_state(path, self._kind))
        return self

    def _load(self, state: dict[str, Any]) -> None:
        with reading():
            commit = self._prepare_load(state)
        with uninterrupted():
            commit()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        header, tensors = split_state(self._kind, self._state())
        for key, text in {_HEADER_KEY: header, _CHECKSUM_KEY: _checksum(header, tensors)}.items():
            encoded = bytearray(text, "utf-8")
            destination[prefix + key] = torch.frombuffer(encoded, dtype=torch.uint8)
        # Copies: live tensors would drift away from the snapshot count in the header.
        for key, tensor in tensors.items():
            destination[prefix + key] = tensor.clone(memory_format=torch.contiguous_format)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing_keys: list, *_: Any
    ) -> None:
        own = {key[len(prefix) :]: t for key, t in state_dict.items() if key.startswith(prefix)}
        if _HEADER_KEY in own:
            header = _text(own[_HEADER_KEY])
            check_header(header, self._kind)
            state = join_state(header, own)
            if _CHECKSUM_KEY in own:  # State dicts have had one since version 3.
                tensors = split_state(self._kind, state)[1]
                if _checksum(header, tensors) != _text(own[_CHECKSUM_KEY]):
                    raise StateError(
                        "The state_dict is damaged: its checksum is wrong. Load it unchanged, "
                        "and convert the result with .to() if you need another dtype."
                    )
            self._load(state)
        elif prefix:
            missing_keys.append(prefix + _HEADER_KEY)
        else:
            raise StateError(
                "This state is not a SWAG file or state_dict. A network's own checkpoint belongs "
                "in the network's load_state_dict()."
            )

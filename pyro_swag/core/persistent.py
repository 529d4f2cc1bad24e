"""Saving and loading, shared by guides, collectors and mixtures."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from . import records
from .errors import StateError, SWAGError
from .files import PathLike, read_state, write_state
from .interrupts import uninterrupted

_HEADER_KEY = "pyro_swag_header"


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
        try:
            with torch.inference_mode(False), torch.no_grad():
                commit = self._prepare_load(state)
        except SWAGError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise StateError(f"The saved state is damaged: {error!r}.") from error
        with uninterrupted():
            commit()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        header, tensors = records.split(self._kind, self._state())
        encoded = torch.frombuffer(bytearray(header.encode()), dtype=torch.uint8)
        # Copies: live tensors would drift away from the snapshot count in the header.
        for key, tensor in {_HEADER_KEY: encoded, **tensors}.items():
            destination[prefix + key] = tensor.clone(memory_format=torch.contiguous_format)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {key[len(prefix) :]: t for key, t in state_dict.items() if key.startswith(prefix)}
        if _HEADER_KEY in own:
            header = own[_HEADER_KEY].cpu().numpy().tobytes().decode(errors="replace")
            records.check_header(header, self._kind)
            self._load(records.join(header, own))
        elif prefix:
            missing_keys.append(prefix + _HEADER_KEY)
        else:
            raise StateError(
                "This state is not a SWAG file or state_dict. A network's own checkpoint belongs "
                "in the network's load_state_dict()."
            )

"""Running a model's `nn.Module`s without leaving a mark on them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook


@dataclass
class ModulesRun:
    """The modules that ran in a block, and the buffers that they wrote to, by module and name."""

    modules: dict[int, nn.Module] = field(default_factory=dict)
    updated: list[tuple[nn.Module, str]] = field(default_factory=list)


@contextmanager
def kept_buffers() -> Iterator[ModulesRun]:
    """Undo what the block does to the buffers of any module that it calls, such as BatchNorm."""
    run, thread = ModulesRun(), threading.get_ident()
    saved: list[tuple[nn.Module, str, Tensor, Tensor]] = []

    def notice(called: nn.Module, _: Any) -> None:
        if threading.get_ident() != thread or id(called) in run.modules:
            return
        for module in called.modules():
            if id(module) not in run.modules:
                run.modules[id(module)] = module
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
                        saved.append((module, name, buffer, buffer.detach().clone()))

    try:
        with register_module_forward_pre_hook(notice):
            yield run
    finally:
        for module, name, buffer, value in saved:
            is_written = not torch.allclose(buffer, value, rtol=0, atol=0, equal_nan=True)
            if is_written:
                buffer.data.copy_(value)
            if is_written or getattr(module, name) is not buffer:
                setattr(module, name, buffer)
                run.updated.append((module, name))


class ScratchBuffers(Messenger):
    """Gives each run of a model fresh copies of the buffers that it writes to."""

    def __init__(self, buffers: Sequence[tuple[nn.Module, str]]) -> None:
        super().__init__()
        self.buffers = buffers

    def __enter__(self) -> Any:
        self.originals = [getattr(module, name) for module, name in self.buffers]
        self._assign([buffer.clone() for buffer in self.originals])
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        self._assign(self.originals)
        super().__exit__(*details)

    def _assign(self, values: Sequence[Tensor]) -> None:
        for (module, name), value in zip(self.buffers, values, strict=True):
            setattr(module, name, value)

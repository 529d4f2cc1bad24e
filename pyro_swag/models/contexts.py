"""Running a model without leaving a mark on torch's settings, random streams or buffers."""

import gc
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ..core.threads import one_at_a_time

_NOTHING = nullcontext()
_AUTOCASTING = [
    kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.amp.is_autocast_available(kind)
]


def full_precision() -> AbstractContextManager:
    """Switch off autocast and TF32, whose rounding is coarser than a posterior's error bars.

    Where both are off already this costs a few microseconds.
    """
    casting = [kind for kind in _AUTOCASTING if torch.is_autocast_enabled(kind)]
    return _precise(casting) if casting or any(_rounding_settings()) else _NOTHING


def _rounding_settings() -> Iterator[tuple[Callable[[Any], None], Any, Any]]:
    """For each setting that lowers float32's precision: its setter, its value and the exact one.

    From torch 2.9 a setting can follow the one above it, and then reads as that one does. So each
    is read only once those above it have been changed, and a follower is never written to.
    """
    backends: Any = torch.backends
    cudnn, has_cuda = backends.cudnn, torch.cuda.is_initialized()
    if hasattr(backends, "fp32_precision"):
        convolutions = [cudnn.conv, cudnn.rnn] if has_cuda else []
        for part in (backends, cudnn, backends.cuda.matmul, backends.mkldnn.matmul, *convolutions):
            if part.fp32_precision not in ("ieee", "none"):
                yield partial(setattr, part, "fp32_precision"), part.fp32_precision, "ieee"
        return
    if (precision := torch.get_float32_matmul_precision()) != "highest":
        yield torch.set_float32_matmul_precision, precision, "highest"
    if has_cuda and cudnn.allow_tf32:
        yield partial(setattr, cudnn, "allow_tf32"), True, False


@contextmanager
def _precise(casting: list[str]) -> Iterator[None]:
    with one_at_a_time(), ExitStack() as stack:
        for kind in casting:
            stack.enter_context(torch.autocast(kind, enabled=False))
        for setter, value, exact in _rounding_settings():
            stack.callback(setter, value)
            setter(exact)
        yield


@contextmanager
def without_cudnn(is_needed: bool) -> Iterator[None]:
    if not (is_needed and torch.backends.cudnn.enabled):
        yield
        return
    try:
        torch.backends.cudnn.enabled = False
        yield
    finally:
        torch.backends.cudnn.enabled = True


class InFloat64(TorchFunctionMode):
    """Makes every float32 operation a float64 one, whatever tensors it is given."""

    def __init__(self) -> None:
        super().__init__()
        # One copy of each tensor, so that what the block writes to it can be read back.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__set__"):
            return func(*args)
        func = Tensor.double if func is Tensor.float else func
        result = func(*self._wide(args), **{k: self._wide(v) for k, v in (kwargs or {}).items()})
        return self._wide(result) if isinstance(result, Tensor) else result

    def _wide(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._wide, value))
        if isinstance(value, Tensor) and value.dtype == torch.float32:
            if id(value) not in self._copies:
                self._copies[id(value)] = value, value.double()
            return self._copies[id(value)][1]
        return torch.float64 if value is torch.float32 else value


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


_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
# Code that keeps no generator of its own, and is too large to search.
_LIBRARIES = {"torch", "pyro", "pyro_swag", "numpy", "pandas", *sys.stdlib_module_names}


def watch_generators(function: Callable) -> Callable[[], bool]:
    """Gives a test of whether a global generator, or one that `function` holds, has drawn since.

    Neither a graph nor `vmap` redraws what Python or NumPy draws, and comparing two runs would
    miss a rare event. A generator's state moves whatever it drew.
    """
    own, seen, waiting = [], {}, [function]
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), _GENERATORS):
                own.append(value)
            else:
                waiting.extend(filter(gc.is_tracked, _held_by(value)))
    if any(isinstance(each, random.SystemRandom) for each in own):  # It has no state to watch.
        return lambda: True

    def states() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), own))

    before = states()
    return lambda: states() != before


def _held_by(value: Any) -> list[Any]:
    """What an object refers to. Of a function's globals, only those that it names count."""
    kind = type(value)
    is_library_class = issubclass(kind, type) and _is_library(value.__module__)
    if is_library_class or issubclass(kind, ModuleType | FrameType):
        return []
    if kind is not FunctionType:
        return gc.get_referents(value)
    held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if _is_library(value.__globals__.get("__name__")):
        return held
    return [*held, *map(value.__globals__.get, _names(value.__code__))]


def _names(code: CodeType) -> set[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES

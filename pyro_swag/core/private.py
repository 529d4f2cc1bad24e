"""Every private name of torch and Pyro that the package uses, each with a way to do without.

Private names can move in any release. When one does, its stand-in here is slower or says what is
missing, and the package still imports.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyro
from torch import Tensor, nn

from . import trees
from .errors import ModelError


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return otherwise


# Nested containers. torch's functions also open the classes that other libraries register.
tree_flatten = _find("torch.utils._pytree:tree_flatten")
tree_unflatten = _find("torch.utils._pytree:tree_unflatten")
if tree_flatten is None or tree_unflatten is None:
    tree_flatten, tree_unflatten = trees.flatten, trees.unflatten


def tree_leaves(tree: Any) -> list[Any]:
    return tree_flatten(tree)[0]


def tree_map(function: Callable, tree: Any, *others: Any) -> Any:
    leaves, layout = tree_flatten(tree)
    groups = zip(leaves, *map(tree_leaves, others), strict=True)
    return tree_unflatten([function(*group) for group in groups], layout)


def tree_map_only(kind: Any, function: Callable, tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


#: Copies each of a list of tensors from its partner in another.
foreach_copy_ = _find("torch:_foreach_copy_", _copy_each)

#: Whether `vmap` or its kin is running. If that cannot be told, callers take their careful path.
transforms_active = _find("torch._C:_are_functorch_transforms_active", lambda: True)


def _layers(word: str) -> tuple[type, ...]:
    return tuple(kind for name, kind in vars(nn).items() if word in name)


#: For `isinstance`: every kind of batch normalisation, and of dropout.
BatchNorm: Any = _find("torch.nn.modules.batchnorm:_BatchNorm") or _layers("BatchNorm")
Dropout: Any = _find("torch.nn.modules.dropout:_DropoutNd") or _layers("Dropout")


def _cannot_enumerate(*_: Any) -> Any:
    raise ModelError(
        "This version of Pyro has moved the function that sums out enumerated latents. Install "
        "pyro-ppl 1.9, or sum the latent out in the model, for example with MixtureSameFamily."
    )


compute_model_factors = _find("pyro.infer.traceenum_elbo:_compute_model_factors", _cannot_enumerate)


def resize_plate(indices: Tensor) -> None:
    """Make the plate that is being constructed use `indices`, however many there are.

    A plate insists on its own `subsample_size`, and shows itself to no handler, so it is found on
    the call stack. Only that one object changes. Callers verify the result through the model,
    and do without it if this fails.
    """
    frame: Any = sys._getframe()
    while type(plate := frame.f_locals.get("self")) is not pyro.plate:
        frame = frame.f_back
    plate.__class__, plate.given = _ResizedPlate, indices


class _ResizedPlate(pyro.plate):
    subsample_size = property(lambda self: len(self.given), lambda self, _: None)
    _indices = property(lambda self: self.given, lambda self, _: None)


#: The handlers that are in force, outermost first.
handler_stack = _find("pyro.poutine.runtime:_PYRO_STACK", [])


def mask_of(masked: Any) -> Tensor | bool:
    """The mask of a distribution that `mask()` made."""
    return masked._mask


def set_up_autoguide(guide: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> None:
    """Name one of Pyro's autoguides, and have it make its parameters, as its first call would."""
    guide._pyro_name = name
    getattr(guide, "_setup_prototype", guide)(*args, **kwargs)


#: The attribute in which a distribution keeps its `validate_args`.
OWN_VALIDATION_SWITCH = "_validate_args"

_set_vmap_warning = _find(
    "torch._C:_functorch._set_vmap_fallback_warning_enabled", lambda enabled: None
)


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Silence the notice, printed from C++ at every call, that `vmap` loops over an operation."""
    _set_vmap_warning(False)
    try:
        yield
    finally:
        _set_vmap_warning(True)  # torch's default; the flag cannot be read.


# Recording graphs. If anything below is missing, recording fails and the model runs eagerly.
class _NoDispatchMode:
    def __enter__(self) -> None:
        raise NotImplementedError("this version of torch has moved TorchDispatchMode")

    def __exit__(self, *_: Any) -> None: ...


_TorchDispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", _NoDispatchMode)


class DispatchMode(_TorchDispatchMode):
    """Sees each tensor operation, below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping the compiler would first import it, which takes seconds.


def schema(operation: Any) -> Any:
    """The signature of a tensor operation, or None for a plain Python function."""
    return operation._schema if hasattr(operation, "overloadpacket") else None


def version(tensor: Tensor) -> int:
    """A count that rises with each write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def decomposition(name: str) -> Callable | None:
    """torch's own definition of an operation in terms of simpler ones."""
    return _find(f"torch._decomp.decompositions:{name}")


def runs_as_written(network: nn.Module) -> bool:
    """Whether calling it runs each class's own `forward`: no hook, compiler or stand-in."""
    extras = ("_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl", "forward", "_c")
    return not any(any(map(vars(module).get, extras)) for module in network.modules())

"""Private names of torch and Pyro that the package uses, so that one file follows them."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.infer import traceenum_elbo
from pyro.poutine import runtime
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

#: Walking nested lists, tuples and dicts.
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_flatten_with_path, keystr = _pytree.tree_flatten_with_path, _pytree.keystr
#: Pyro's active handlers, and the terms of a model that has enumerated latents.
handler_stack, compute_model_factors = runtime._PYRO_STACK, traceenum_elbo._compute_model_factors
#: Copies each of a list of tensors from its partner in another.
foreach_copy_ = torch._foreach_copy_
#: Whether a tensor shares the memory of another.
is_view = Tensor._is_view
#: Whether `vmap` or its kin is running.
transforms_active = torch._C._are_functorch_transforms_active
#: The base classes of every kind of batch normalisation, and of dropout.
BatchNorm: Any = _BatchNorm
Dropout: Any = _DropoutNd
#: The attribute in which a distribution keeps its `validate_args`.
OWN_VALIDATION_SWITCH = "_validate_args"


@contextmanager
def plates_of_any_size(names: Container[str]) -> Iterator[None]:
    """Let these plates take as many indices as a handler gives, whatever their `subsample_size`."""
    original = vars(SubsampleMessenger)["_subsample"]

    def subsample(name: str, size: Any = None, count: Any = None, given: Any = None, *rest: Any):  # type: ignore[no-untyped-def]
        return original(name, size, None if name in names else count, given, *rest)

    SubsampleMessenger._subsample = staticmethod(subsample)
    try:
        yield
    finally:
        SubsampleMessenger._subsample = original


def mask_of(masked: Any) -> Tensor | bool:
    """The mask of a distribution that `mask()` made."""
    return masked._mask


def set_up_autoguide(guide: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> None:
    """Name one of Pyro's autoguides, and have it make its parameters, as its first call would."""
    guide._pyro_name = name
    getattr(guide, "_setup_prototype", guide)(*args, **kwargs)  # An `AutoMessenger` has none.


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Silence the notice, printed from C++ at every call, that `vmap` loops over an operation."""
    switch = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    switch(False)
    try:
        yield
    finally:
        switch(True)  # torch's default; the flag cannot be read.


class DispatchMode(TorchDispatchMode):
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


def decomposition(name: str) -> Any:
    """torch's own definition of an operation in terms of simpler ones."""
    from torch._decomp import decompositions

    return getattr(decompositions, name)


def runs_as_written(network: nn.Module) -> bool:
    """Whether calling it runs each class's own `forward`: no hook, compiler or stand-in."""
    extras = ("_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl", "forward", "_c")
    return not any(any(map(vars(module).get, extras)) for module in network.modules())

"""Recording a function as a graph of tensor operations, if a graph can stand for it.

A graph repeats the operations of one run. That is right for all inputs if Python never saw
anything that varies between runs. So the recorder follows which tensors vary, being computed from
the inputs or from random numbers, and refuses the function if one of them gives Python a value or
a shape, or if Python or NumPy draws a random number.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ..core import private
from .contexts import watch_generators

aten = torch.ops.aten
# These read a tensor's memory without any operation that a dispatch mode would see.
_READS_FIRST = {
    *("numpy", "tolist", "item", "data_ptr", "untyped_storage", "storage", "apply_", "map_"),
    *("__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__"),
    *("__bool__", "__int__", "__index__", "__float__", "__complex__"),
}
_READS_OTHERS = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}
_READS_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_READS_VALUE = "it branches on a tensor's value, or reads it into Python or NumPy"


class UnsafeGraph(Exception):
    """A graph would not equal the function. The message says why."""


@dataclass(frozen=True)
class Form:
    """What is kept of a node's result, in ``node.meta["form"]``."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Recording:
    """A graph, whose `get_attr` nodes name `constants`: what the function closes over."""

    graph: fx.Graph
    constants: dict[str, Any]
    closed_over: list[Tensor]


def record(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """Record `function`, with a placeholder for each of the tensors `inputs` that it uses.

    Raises:
        UnsafeGraph: If other values of the inputs could take the function another way.
    """
    recorder, has_drawn = _Recorder(inputs), watch_generators(function)
    with _Reads(recorder), recorder:
        results = function()
    if has_drawn():
        recorder.refuse("it draws random numbers outside torch, which a graph would freeze")
    outputs = tuple(map(recorder.node, results))
    if recorder.refusal:
        raise UnsafeGraph(recorder.refusal)
    recorder.graph.output(outputs)
    return Recording(recorder.graph, recorder.constants, recorder.closed_over)


def is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())


def written(operation: Any, args: Sequence[Any], kwargs: Any) -> list[Any]:
    """The arguments that an operation writes to."""
    schema = private.schema(operation)
    if schema is None or not schema.is_mutable:
        return []
    given = {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs}
    names = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    return _leaves([given.get(name) for name in names])


class _Recorder(private.DispatchMode):
    """Tensors and their memory are known by identity, so all are kept alive until the end.

    A refusal is only noted, since the model might catch an exception and carry on.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants: dict[str, Any] = {}
        self.closed_over: list[Tensor] = []
        self.refusal: str | None = None
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._varying: set[Any] = set()
        self._foreign: set[Any] = set()
        for number, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"input_{number}"))
            self._varying.add(_memory(tensor))
            self._foreign.add(_memory(tensor))

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def varies(self, tree: Any) -> bool:
        return any(_memory(tensor) in self._varying for tensor in _tensors(tree))

    def node(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return self._constant(value)
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            if self.varies(value):
                self.refuse("it reaches a tensor's memory by a way that cannot be followed")
            self._bind(value, self._constant(value))
            self._foreign.add(_memory(value))
            self.closed_over.append(value)
        return self._nodes[id(value)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.refusal or func.namespace == "profiler":
            return result
        if func is aten.lift_fresh.default:  # A literal, as from torch.tensor, is new in each run.
            literal = self._constant(result.clone())
            self._bind(result, self.graph.call_function(aten.clone.default, (literal,)))
            return result
        arguments: Any = fx.node.map_aggregate((args, kwargs), self.node)
        varies = is_random(func) or self.varies((args, kwargs))
        if any(isinstance(leaf, bool | int | float | complex) for leaf in _leaves(result)):
            if varies and func is not aten.is_same_size.default:
                self.refuse(_READS_VALUE)
            return result
        if self.varies(_shaping(func, args)):
            self.refuse("the shape of a tensor depends on values, as when a mask selects rows")
        targets = _tensors(written(func, args, kwargs))
        if any(_memory(tensor) in self._foreign for tensor in targets):
            self.refuse("it writes to a tensor that outlives the call")
        self._bind(result, self.graph.call_function(func, *arguments))
        if varies:
            self._varying.update(map(_memory, targets + _tensors(result)))
        return result

    def _constant(self, value: Any) -> fx.Node:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = value
        return self.graph.get_attr(name)

    def _bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = result, node
            node.meta["form"] = Form(result.shape, result.dtype, result.device)
        elif isinstance(result, list | tuple):
            for number, part in enumerate(result):
                self._bind(part, self.graph.call_function(operator.getitem, (node, number)))


class _Reads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        read: Sequence[Any] = ()
        if name in _READS_FIRST:
            read = args[:1]
        elif name in _READS_OTHERS:
            read = (args[1:], kwargs)
        elif name in _READS_LISTS:
            read = [given for given in (*args, *kwargs.values()) if isinstance(given, list | tuple)]
        if read and self.recorder.varies(read):
            self.recorder.refuse(_READS_VALUE)
        for tensor in _tensors(read):
            self.recorder.node(tensor)  # A later write to it makes the graph stale.
        return func(*args, **kwargs)


def _shaping(operation: Any, args: Sequence[Any]) -> Any:
    """The arguments whose values decide the shape of the result."""
    if operation is aten.index.Tensor:
        return [index for index in _tensors(args[1]) if index.dtype in (torch.bool, torch.uint8)]
    if operation is aten.masked_select.default:
        return args[1]
    return args if torch.Tag.dynamic_output_shape in operation.tags else ()


def _memory(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for child in tree for leaf in _leaves(child)]
    return [tree]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(tree) if isinstance(leaf, Tensor)]

"""Shortening a traced graph without changing a bit of its results.

On a small model each operation costs more to dispatch than to compute, so time follows their
number. Most of a log density's operations only rebuild its priors' constants.
"""

import copy
import operator
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.expand.default, aten._unsafe_view.default)
_NEUTRAL = {aten.mul: 1, aten.div: 1, aten.pow: 1, aten.add: 0, aten.sub: 0}
_WRITERS = ("masked_fill_", "index_put_", "scatter_", "scatter_add_", "index_add_")
_FILLED_LIKE = (aten.ones_like.default, aten.zeros_like.default, aten.full_like.default)
# Python's own bindings of these parse their arguments twice as fast as torch.ops does.
_FUNCTIONS = "add addmm cat div exp log log1p mm mul mv neg pow relu sigmoid sub sum t tanh where"
_METHODS = "expand permute select squeeze transpose unsqueeze view"


def simplify(module: GraphModule) -> GraphModule:
    """Fold constants, and drop repeated and neutral operations, in place."""
    graph = module.graph
    for node in graph.nodes:
        node.target = _out_of_place(node) or node.target
    mutable = _mutable_nodes(module)
    constants: dict[Node, Tensor] = {}
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        is_operation = isinstance(node.target, torch._ops.OpOverload)
        if not is_operation or node.is_impure() or mutable & {node, *node.all_input_nodes}:
            continue
        same = _unchanged_input(node) or seen.setdefault(
            f"{node.target}{node.args}{node.kwargs}", node
        )
        if same is node and (value := _constant_value(module, node, constants)) is not None:
            same = seen[f"{node.target}{node.args}{node.kwargs}"] = _attribute(module, node, value)
            constants[same] = value
        if same is not node:
            node.replace_all_uses_with(same)
            graph.erase_node(node)
    return _finished(module)


def keep_last_output(module: GraphModule) -> GraphModule:
    """A copy that computes only the last of the results."""
    module = GraphModule(module, copy.deepcopy(module.graph))
    output: Any = module.graph.output_node()
    output.args = (tuple(output.args[0][-1:]),)
    return _finished(module)


def with_direct_calls(module: GraphModule) -> GraphModule:
    """A copy for eager replay, with cheaper calls to the same kernels."""
    module = GraphModule(module, copy.deepcopy(module.graph))
    for node in list(module.graph.nodes):
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        name, result = node.target.overloadpacket.__name__, node.meta.get("val")
        if name in ("add", "sub", "mul") and isinstance(node.args[1], float | int):
            dtype = getattr(result, "dtype", None)
            if dtype in (torch.float32, torch.float64) and dtype == _value(node.args[0]).dtype:
                number = torch.tensor(node.args[1], dtype=dtype, device="cpu")
                node.update_arg(1, _attribute(module, node, number))
        if name in _FUNCTIONS.split():
            node.target = getattr(torch, name)
        elif name in _METHODS.split():
            node.op, node.target = "call_method", name
    module.recompile()
    return module


def for_vmap(module: GraphModule) -> GraphModule:
    """A copy without the operations that `vmap` handles badly."""
    module = GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.nodes:
        if node.target in (aten.log_sigmoid_forward.default, aten.log_sigmoid_backward.default):
            node.target = getattr(decompositions, node.target.overloadpacket.__name__)
        elif node.target is aten.index_put.default and len(node.args) == 3:
            source, (mask, *others), value = node.args
            is_mask = not others and _value(mask).dtype == torch.bool
            if is_mask and _value(mask).shape == _value(source).shape and not _value(value).dim():
                node.target, node.args = aten.where.self, (mask, value, source)
    return with_direct_calls(module)


def bytes_computed(module: GraphModule) -> int:
    """The size of all results that depend on the first input."""
    dependent = {next(iter(module.graph.nodes))}
    for node in module.graph.nodes:
        if dependent.intersection(node.all_input_nodes):
            dependent.add(node)
    values = (_value(node) for node in dependent)
    return sum(v.numel() * v.element_size() for v in values if isinstance(v, Tensor))


def _value(node: Any) -> Any:
    return node.meta.get("val")


def _finished(module: GraphModule) -> GraphModule:
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _attribute(module: GraphModule, user: Node, value: Tensor) -> Node:
    name = f"constant_{user.name}"
    setattr(module, name, value)
    with module.graph.inserting_before(user):
        node = module.graph.create_node("get_attr", name)
    node.meta.update(user.meta)
    return node


def _is_alias(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.target in (operator.getitem, aten._unsafe_view.default) or (
        schema is not None and any(result.alias_info for result in schema.returns)
    )


def _out_of_place(node: Any) -> Any:
    """The pure twin of an in-place operation whose write nothing else can see.

    `vmap` cannot write a batch of values into one tensor.
    """
    if not (isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable):
        return None
    name, source = node.target.overloadpacket.__name__, node.args[0]
    if not isinstance(source, Node) or source.op != "call_function" or _is_alias(source):
        return None
    is_private = all(user is node or (user < node and not _is_alias(user)) for user in source.users)
    inputs = [value for value in map(_value, node.all_input_nodes) if isinstance(value, Tensor)]
    keeps_dtype = name in _WRITERS or len({value.dtype for value in inputs}) == 1
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    if not (name.endswith("_") and is_private and keeps_dtype) or is_random:
        return None
    return getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)


def _mutable_nodes(module: GraphModule) -> set[Node]:
    """Every node whose memory some operation writes to, under any alias."""
    base: dict[Node, Node] = {}
    written: set[Node] = set()
    for node in module.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        base[node] = base[node.all_input_nodes[0]] if _is_alias(node) else node
        if schema is not None and schema.is_mutable:
            written.update(base[source] for source in node.all_input_nodes)
    return {node for node, origin in base.items() if origin in written}


def _unchanged_input(node: Any) -> Node | None:
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    before, after = _value(source), _value(node)
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return None
    neutral = _NEUTRAL.get(node.target.overloadpacket)
    is_neutral = len(node.args) == 2 and not node.kwargs and node.args[1] == neutral
    is_copy = node.target in (aten.detach.default, aten.alias.default, *_RESHAPES)
    is_same = before.shape == after.shape and before.dtype == after.dtype
    return source if is_same and (is_copy or (neutral is not None and is_neutral)) else None


def _constant_value(module: GraphModule, node: Any, constants: dict[Node, Tensor]) -> Tensor | None:
    """The result of an operation on literals alone. Tensors that the function closes over can
    change between calls, so they do not count as literals."""
    result = _value(node)
    if not isinstance(result, Tensor) or "empty" in str(node.target):
        return None
    if node.target is aten.lift_fresh_copy.default:
        return getattr(module, node.args[0].target).clone()
    if node.target in _FILLED_LIKE:
        like = torch.empty(result.shape, dtype=result.dtype, device=result.device)
        return node.target(like, *node.args[1:], **node.kwargs)
    if all(source in constants for source in node.all_input_nodes):
        args, kwargs = map_arg((node.args, node.kwargs), constants.__getitem__)
        return node.target(*args, **kwargs)
    return None

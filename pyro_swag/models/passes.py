"""Shortening a recorded graph without changing its results.

On a small model each operation costs more to dispatch than to compute, so time follows their
number. Most of a log density's operations only rebuild its priors' constants.
"""

import copy
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..core import private
from .recording import Recording, is_random, written

aten = torch.ops.aten
_COPIES = ("detach", "alias", "view", "expand", "_unsafe_view")
_NEUTRAL = {"mul": 1, "div": 1, "pow": 1, "add": 0, "sub": 0}
_WRITERS = ("masked_fill_", "index_put_", "scatter_", "scatter_add_", "index_add_")
_FILLED_LIKE = ("ones_like", "zeros_like", "full_like", "new_zeros", "new_ones", "new_full")
# Python's own bindings of these parse their arguments twice as fast as torch.ops does.
_FUNCTIONS = "add addmm cat div exp log log1p mm mul mv neg pow relu sigmoid sub sum t tanh where"
_METHODS = "expand permute reshape select squeeze transpose unsqueeze view"


def simplify(recording: Recording) -> None:
    """Fold constants, and drop repeated and neutral operations, in place."""
    graph = recording.graph
    _drop_unused(recording)
    for node in graph.nodes:
        node.target = _out_of_place(node) or node.target
    mutable = _mutable_nodes(recording)
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or _has_effect(node):
            continue
        if mutable & {node, *node.all_input_nodes}:
            continue
        key = f"{node.target}{node.args}{node.kwargs}"
        same = _unchanged_input(node) or seen.setdefault(key, node)
        if same is node and (value := _constant_value(recording, node)) is not None:
            same = seen[key] = _attribute(recording, node, value)
        if same is not node:
            node.replace_all_uses_with(same)
            graph.erase_node(node)
    _fail_quietly(recording)
    _own_outputs(recording)
    _drop_unused(recording)


def keeping(recording: Recording, outputs: Sequence[int]) -> Recording:
    """A copy that computes only some of the results."""
    recording = _copy(recording)
    output: Any = recording.graph.output_node()
    output.args = (tuple(output.args[0][number] for number in outputs),)
    _drop_unused(recording)
    return recording


def for_vmap(recording: Recording) -> Recording:
    """A copy without the operations that `vmap` handles badly."""
    recording = _copy(recording)
    mutable = _mutable_nodes(recording)
    for node in recording.graph.nodes:
        if node.target is aten.view.default and node not in mutable:
            node.target = aten.reshape.default  # A batch need not be laid out as one point was.
        elif _name(node) in ("log_sigmoid_forward", "log_sigmoid_backward"):
            node.target = private.decomposition(_name(node))
        elif _name(node) == "binary_cross_entropy_with_logits" and node.args[2:] == (None, None, 0):
            node.target, node.args = _bernoulli_loss, node.args[:2]
        elif node.target is aten.index_put.default and len(node.args) == 3:
            source, (mask, *others), value = node.args
            is_mask = not others and _form(mask).dtype == torch.bool
            if is_mask and _form(mask).shape == _form(source).shape and not _form(value).shape:
                node.target, node.args = aten.where.self, (mask, value, source)
    if not any("strided" in _name(node) for node in recording.graph.nodes):
        for node in list(recording.graph.nodes):
            if _name(node) and not mutable & {node, *node.all_input_nodes}:
                _select_rows(recording, node)
                _expand_last(recording, node)
    _own_buffers(recording)
    _drop_unused(recording)
    return recording


def _own_buffers(recording: Recording) -> None:
    """Give each point its own copy of a tensor that is filled in place, as in ``state[t] = x``.

    `vmap` cannot write a batch of values into one tensor. Random fills stay shared by all points.
    """
    graph, origins = recording.graph, _origins(recording)
    point = next(iter(graph.nodes))
    shared = {origins[node] for node in origins if is_random(node.target)}
    for origin in filter(_form, _mutable_nodes(recording) & set(origins.values()) - shared):
        with graph.inserting_after(origin):
            own = graph.call_function(_copy_for, (point, origin))
        origin.replace_all_uses_with(own)
        own.update_arg(1, origin)


def _copy_for(point: Tensor, tensor: Tensor) -> Tensor:
    shape, strides = tensor.shape, tensor.stride()
    own = point.new_empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    return own.copy_(tensor)


def _select_rows(recording: Recording, node: Any) -> None:
    """Turn ``effects[group]`` and its gradient into kernels that are several times quicker."""
    is_gradient = node.target is aten.index_put.default and node.args[3:] == (True,)
    if not (is_gradient or node.target is aten.index.Tensor) or len(node.args[1]) != 1:
        return
    source, (index,) = node.args[:2]
    if _form(index) is None or _form(index).dtype != torch.long or len(_form(index).shape) != 1:
        return
    if index.op != "get_attr":
        if not is_gradient:
            node.target, node.args = _gathered, (source, index)
        return
    shape, rows = _form(source).shape, recording.constants[index.target]
    if is_gradient and _form(node.args[2]).shape != (len(rows), *shape[1:]):
        return
    index = _attribute(recording, node, rows.to(_form(source).device) % shape[0])
    node.target = aten.index_add.default if is_gradient else aten.index_select.default
    node.args = (source, 0, index, *node.args[2:3])


def _expand_last(recording: Recording, node: Any) -> None:
    """Take ``log(scale.expand(rows))`` once, and not for every row. Distributions expand first."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not is_pointwise or len(node.all_input_nodes) != 1:
        return
    expanded, form = node.all_input_nodes[0], _form(node)
    is_copy = _name(node) == "clone"  # Its point is to have memory of its own.
    if _name(expanded) != "expand" or is_copy or _has_effect(node) or form is None:
        return
    with recording.graph.inserting_after(node):
        result = recording.graph.call_function(aten.expand.default, (node, list(form.shape)))
    node.replace_all_uses_with(result, lambda user: user is not result)
    node.replace_input_with(expanded, expanded.args[0])
    result.meta["form"] = form


def _gathered(source: Tensor, rows: Tensor) -> Tensor:
    """``source[rows]`` for rows that change from call to call, as a subsample's do."""
    rows = rows.to(source.device)
    return source.index_select(0, rows.where(rows >= 0, rows + len(source)))


def _bernoulli_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """A third of the cost of `vmap`'s own rule. Past 40, softplus is linear even in float64."""
    return torch.nn.functional.softplus(logits, threshold=40) - logits * labels


def as_function(recording: Recording) -> Callable[..., Sequence[Tensor]]:
    """A function for eager replay, with cheaper calls to the same kernels."""
    recording = _copy(recording)
    for node in list(recording.graph.nodes):
        name = _name(node)
        if name in ("add", "sub", "mul") and isinstance(node.args[1], float | int):
            dtype = _form(node).dtype
            if dtype in (torch.float32, torch.float64) and dtype == _form(node.args[0]).dtype:
                number = torch.tensor(node.args[1], dtype=dtype, device="cpu")
                node.update_arg(1, _attribute(recording, node, number))
        if name in _FUNCTIONS.split():
            node.target = getattr(torch, name)
        elif name in _METHODS.split():
            node.op, node.target = "call_method", name
    module = GraphModule(recording.constants, recording.graph)
    # A module finds its attributes much more slowly than a plain object does.
    return partial(type(module).forward, SimpleNamespace(**recording.constants))


def bytes_computed(recording: Recording) -> int:
    """The size of all results that depend on the first input."""
    dependent = {next(iter(recording.graph.nodes))}
    for node in recording.graph.nodes:
        if dependent.intersection(node.all_input_nodes):
            dependent.add(node)
    forms = (_form(node) for node in dependent if not _is_view(node))
    return sum(form.shape.numel() * form.dtype.itemsize for form in forms if form)


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _form(node: Any) -> Any:
    return node.meta.get("form") if isinstance(node, Node) else None


def _copy(recording: Recording) -> Recording:
    graph = copy.deepcopy(recording.graph)
    return replace(recording, graph=graph, constants=dict(recording.constants))


def _has_effect(node: Node) -> bool:
    """Random operations count, so that a replay leaves the stream where the function would."""
    schema = private.schema(node.target)
    return schema is not None and (
        schema.is_mutable or not schema.returns or is_random(node.target)
    )


def _drop_unused(recording: Recording) -> None:
    graph = recording.graph
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not _has_effect(node):
            graph.erase_node(node)
    for name in recording.constants.keys() - {n.target for n in graph.find_nodes(op="get_attr")}:
        del recording.constants[name]


def _attribute(recording: Recording, user: Node, value: Any) -> Node:
    name = f"value_of_{user.name}"
    recording.constants[name] = value
    with recording.graph.inserting_before(user):
        node = recording.graph.create_node("get_attr", name)
    node.meta.update(user.meta)
    return node


def _fail_quietly(recording: Recording) -> None:
    """Let a failed factorisation make the results NaN. An error would end a whole `vmap`."""
    graph = recording.graph
    output: Any = graph.output_node()
    for check in [node for node in graph.nodes if _name(node) == "_linalg_check_errors"]:
        with graph.inserting_before(output):
            failed = graph.call_function(aten.any.default, (check.args[0],))
            fill = partial(graph.call_function, aten.masked_fill.Scalar)
            output.args = (tuple(fill((part, failed, math.nan)) for part in output.args[0]),)
        graph.erase_node(check)


def _own_outputs(recording: Recording) -> None:
    """Copy any result that is an input or a constant, since the caller may write to it."""
    graph, origins = recording.graph, _origins(recording)
    output: Any = graph.output_node()
    with graph.inserting_before(output):
        for part in output.all_input_nodes:
            if origins[part].op != "call_function":
                output.replace_input_with(part, graph.call_function(aten.clone.default, (part,)))


def _is_view(node: Node) -> bool:
    schema = private.schema(node.target)
    is_declared = schema is not None and any(result.alias_info for result in schema.returns)
    return is_declared or _name(node) in ("_unsafe_view", "unsafe_split")


def _is_alias(node: Node) -> bool:
    return node.target is operator.getitem or _is_view(node)


def _origins(recording: Recording) -> dict[Node, Node]:
    """For each node, the one that made its memory."""
    origins: dict[Node, Node] = {}
    for node in recording.graph.nodes:
        sources = written(node.target, node.args, node.kwargs) or node.all_input_nodes
        origins[node] = origins[sources[0]] if _is_alias(node) else node
    return origins


def _out_of_place(node: Any) -> Any:
    """The pure twin of an in-place operation whose write nothing else can see.

    `vmap` cannot write a batch of values into one tensor.
    """
    name = _name(node)
    if not name.endswith("_") or is_random(node.target):
        return None
    source = node.args[0]
    if not isinstance(source, Node) or source.op != "call_function" or _is_alias(source):
        return None
    is_private = all(user is node or (user < node and not _is_alias(user)) for user in source.users)
    dtypes = {form.dtype for form in map(_form, node.all_input_nodes) if form}
    if not is_private or not (name in _WRITERS or len(dtypes) == 1):
        return None
    overload = private.schema(node.target).overload_name or "default"
    twin = getattr(getattr(aten, name[:-1], None), overload, None)
    # The twin of a comparison returns booleans, and that of `t_` or `squeeze_` is a view.
    is_alike = name in _WRITERS or name[:-1] in (*_NEUTRAL, "clamp", "copy", "fill", "neg")
    return twin if is_alike else None


def _mutable_nodes(recording: Recording) -> set[Node]:
    """Every node whose memory some operation writes to, under any alias."""
    origins = _origins(recording)
    targets = (t for node in origins for t in written(node.target, node.args, node.kwargs))
    changed = {origins[target] for target in targets if isinstance(target, Node)}
    return {node for node, origin in origins.items() if origin in changed}


def _unchanged_input(node: Any) -> Node | None:
    source, name = node.args[0] if node.args else None, _name(node)
    is_neutral = name in _NEUTRAL and not node.kwargs and node.args[1:] == (_NEUTRAL[name],)
    is_same = _form(node) is not None and _form(node) == _form(source)
    return source if is_same and (is_neutral or name in _COPIES) else None


def _constant_value(recording: Recording, node: Any) -> Any:
    """The result of an operation that no input and no random number reaches."""
    if "empty" in _name(node):
        return None
    if _name(node) in _FILLED_LIKE:
        form = _form(node.args[0])
        like = torch.empty(form.shape, dtype=form.dtype, device=form.device)
        return node.target(like, *node.args[1:], **node.kwargs)
    if all(source.op == "get_attr" for source in node.all_input_nodes):
        known = recording.constants
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: known[str(source.target)])
        return node.target(*args, **kwargs)
    return None

"""Following one run of a model, to see which tensors are weights and how data pass through them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operations, by the name that torch gives them, less any underscores at either end.
_PRODUCTS = _names("matmul rmatmul mm bmm mv dot inner einsum tensordot")
_PRODUCTS_WITH_BIAS = _names("addmm addmv baddbmm")
_LAYERS = _names(
    "linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
_LOOKUPS = _names("embedding embedding_bag getitem index_select")
#: These hold several layers, and the nonlinearities between them.
_BLOCKS = _names(
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell "
    "multi_head_attention_forward"
)
_TAKE_WEIGHTS = _LAYERS | _names("embedding lstm gru rnn_tanh rnn_relu")
_NORMS = _names("batch_norm layer_norm group_norm instance_norm rms_norm")
_ACTIVATIONS = _names(
    "relu relu6 leaky_relu prelu rrelu tanh hardtanh gelu silu mish elu selu celu glu hardswish "
    "hardsigmoid softsign tanhshrink softshrink threshold"
)
#: Statistical models apply these to a looked-up or a scaled value, as in a sum of sinusoids, so
#: they count only after a full layer. exp, log and softmax are links, and never count.
_CURVES = _names(
    "sigmoid log_sigmoid softplus sin cos erf abs pow square clamp clamp_min clip maximum max where"
)
#: What these return is a scale or a probability, and so is no weight.
_POSITIVE = _names("exp softplus sigmoid softmax abs square")
#: A Gaussian process multiplies its latents by a factor of its kernel, which is no hidden layer.
_FACTORISATIONS = _names("cholesky linalg_cholesky linalg_cholesky_ex linalg_eigh linalg_svd")
#: These take only a shape or a type from their other arguments.
_FIRST_ONLY = _names("to type_as expand_as view_as reshape_as")


class Depth(IntEnum):
    """How far data have come through a network."""

    INPUT = 0
    WEIGHTED = 1
    ACTIVATED = 2
    NETWORK = 3


@dataclass
class Layer:
    """One use of weights on data.

    Attributes:
        weights: Each tensor, with the number of inputs that it sums for one output.
        is_full: False for a lookup or an outer product, which sum over nothing.
        input_size: The root mean square of the inputs, if those are the data themselves.
        factor: A constant that the model shrinks the outputs by, such as 1/√fan-in.
    """

    weights: list[tuple[Tensor, float]]
    biases: list[Tensor]
    is_full: bool = True
    input_size: float = 1.0
    factor: float = 1.0


@dataclass(frozen=True)
class Flow:
    """Where a tensor comes from.

    Attributes:
        sources: The latents and parameters that it depends on.
        signed: Those of them that reach it without being made positive.
        layer: The layer whose output it is, until a nonlinearity is applied.
        factors: The data and the weights whose elementwise product it is.
    """

    sources: frozenset[str] = frozenset()
    signed: frozenset[str] = frozenset()
    has_data: bool = False
    depth: Depth = Depth.INPUT
    layer: Layer | None = None
    factors: tuple[Tensor, Tensor] | None = None

    @property
    def is_weight(self) -> bool:
        return bool(self.signed) and not self.has_data

    @classmethod
    def of_source(cls, name: str) -> "Flow":
        return cls(frozenset([name]), frozenset([name]))


@dataclass
class Findings:
    """The layers of one run.

    Attributes:
        gains: The multipliers of normalisation layers.
        shifts: Their biases.
        inside: Every latent and parameter that some layer depends on.
    """

    layers: list[Layer] = field(default_factory=list)
    gains: list[Tensor] = field(default_factory=list)
    shifts: list[Tensor] = field(default_factory=list)
    inside: set[str] = field(default_factory=set)


class Dataflow(TorchFunctionMode):
    """Gives every tensor that is computed inside the block a `Flow`."""

    def __init__(self) -> None:
        super().__init__()
        self.found = Findings()
        self._flows = WeakIdKeyDictionary()

    def mark(self, tensor: Tensor, flow: Flow) -> None:
        self._flows[tensor] = flow

    def flow(self, tensor: Tensor) -> Flow:
        """A frozen parameter is a weight without a name. Other unknown tensors are constants."""
        return self._flows.get(tensor, _FROZEN if isinstance(tensor, nn.Parameter) else _CONSTANT)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        outputs = tensors_in([args[0] if name == "setitem" else result])
        if not outputs or name.startswith("new_") or name.endswith("_like"):
            return result
        inputs = tensors_in([*args, *(kwargs or {}).values()])
        if name == "broadcast_tensors":
            flows = [self.flow(tensor) for tensor in inputs]
        else:
            inputs = inputs[:1] if name in _FIRST_ONLY else inputs
            flows = [self._after(name, args, inputs, outputs[0])] * len(outputs)
        for tensor, flow in zip(outputs, flows, strict=True):
            self._flows[tensor] = flow
        return result

    def _after(self, name: str, args: tuple, inputs: list[Tensor], output: Tensor) -> Flow:
        if name in _TAKE_WEIGHTS and self.flow(inputs[0]).has_data:
            for tensor in inputs[1:]:  # As in a lifted network, whose fixed layers are constants.
                if self.flow(tensor) is _CONSTANT:
                    self.mark(tensor, _FROZEN)
        flow = _merged([self.flow(tensor) for tensor in inputs])
        if not flow.sources:
            return flow
        weights = [tensor for tensor in inputs if self.flow(tensor).is_weight]
        if (layer := self._layer(name, inputs, weights, output)) is not None:
            self.found.layers.append(layer)
            self.found.inside |= flow.sources
            is_deep = name in _BLOCKS or (flow.depth >= Depth.ACTIVATED and layer.is_full)
            depth = Depth.NETWORK if is_deep else max(flow.depth, Depth.WEIGHTED)
            return replace(flow, has_data=True, depth=depth, layer=layer)
        if flow.layer is not None:
            flow = self._after_layer(name, args, weights, flow, flow.layer)
        if name in _NORMS and weights and weights[0] is not inputs[0]:
            self.found.gains.append(weights[0])
            self.found.shifts += weights[1:]
            self.found.inside |= flow.sources
        elif name in _FACTORISATIONS and flow.depth < Depth.NETWORK:
            return replace(flow, depth=Depth.INPUT, layer=None)
        elif name in ("mul", "rmul") and len(inputs) == 2 and len(weights) == 1 and flow.has_data:
            return replace(flow, factors=(inputs[inputs[0] is weights[0]], weights[0]))
        return replace(flow, signed=frozenset()) if name in _POSITIVE else flow

    def _after_layer(
        self, name: str, args: tuple, weights: list[Tensor], flow: Flow, layer: Layer
    ) -> Flow:
        if name in _ACTIVATIONS or (name in _CURVES and layer.is_full):
            return replace(flow, depth=max(flow.depth, Depth.ACTIVATED), layer=None)
        if name in ("add", "radd", "iadd") and weights:
            layer.biases += weights
            self.found.inside |= self.flow(weights[0]).sources
        elif name in ("mul", "rmul", "div", "truediv") and isinstance(args[-1], int | float):
            size = abs(args[-1]) or 1.0
            layer.factor *= min(1.0, size if "mul" in name else 1 / size)
        return flow

    def _layer(
        self, name: str, inputs: list[Tensor], weights: list[Tensor], output: Tensor
    ) -> Layer | None:
        """The layer that this operation is, if it is one."""
        if name in ("sum", "mean") and (factors := self.flow(inputs[0]).factors):
            fan_in = inputs[0].numel() / max(output.numel(), 1)
            return Layer([(factors[1], fan_in)], [], input_size=self._size(factors[0]))
        biases = []
        if name in _PRODUCTS_WITH_BIAS:
            biases, inputs = [w for w in weights if w is inputs[0]], inputs[1:]
            weights = weights[len(biases) :]
        data = [tensor for tensor in inputs if not self.flow(tensor).is_weight]
        if not (weights and data and output.numel()):
            return None
        weight = weights[0]
        if name in _PRODUCTS | _PRODUCTS_WITH_BIAS:
            # (rows × fan-in) by (fan-in × width) gives (rows × width).
            fan_in = math.sqrt(data[0].numel() * weight.numel() / output.numel())
            return Layer([(weight, fan_in)], biases, input_size=self._size(data[0]))
        if name in _LAYERS | _BLOCKS and data[0] is inputs[0]:
            matrices = [(w, float(math.prod(w.shape[1:]))) for w in weights if w.dim() > 1]
            biases = [w for w in weights if w.dim() <= 1]
            return Layer(matrices, biases, input_size=self._size(data[0])) if matrices else None
        is_row_wise = self.flow(data[0]).has_data or name.startswith("embedding")
        if name in _LOOKUPS and is_row_wise and weight.dim() > 1:
            return Layer([(weight, 1.0)], [], is_full=False)
        is_outer = 1 < weight.numel() < output.numel() == data[0].numel() * weight.numel()
        if name in ("mul", "rmul", "outer") and is_row_wise and is_outer:
            return Layer([(weight, 1.0)], [], False, self._size(data[0]))
        return None

    @torch.no_grad()
    def _size(self, inputs: Tensor) -> float:
        if self.flow(inputs).sources or inputs.layout != torch.strided:
            return 1.0
        return torch.linalg.vector_norm(inputs.float()).item() / math.sqrt(inputs.numel())


_CONSTANT, _FROZEN = Flow(), Flow.of_source("")


def _merged(flows: list[Flow]) -> Flow:
    flows = [flow for flow in flows if flow is not _CONSTANT]
    if not flows:
        return _CONSTANT
    if len(flows) == 1 and flows[0].factors is None:
        return flows[0]
    layers = [flow.layer for flow in flows if flow.layer is not None]
    return Flow(
        frozenset().union(*(flow.sources for flow in flows)),
        frozenset().union(*(flow.signed for flow in flows)),
        any(flow.has_data for flow in flows),
        max(flow.depth for flow in flows),
        max(layers, key=lambda layer: layer.is_full, default=None),
    )


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, and in any lists, tuples and distributions there."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
        elif isinstance(value, torch.distributions.Distribution):
            found += tensors_in(vars(value).values())
        elif isinstance(value, torch.distributions.AffineTransform):
            found += tensors_in([value.loc, value.scale])
    return found

"""Running a network over batches, once for each draw of its weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.private import tree_leaves, tree_map_only
from ..core.tables import as_tensor
from .batches import CACHE_BYTES, Batch, Batches, Unpack, forward_of
from .batchnorm import BatchNormRows, Statistics, measure
from .likelihoods import (
    Bernoulli,
    Calls,
    Categorical,
    Likelihood,
    LikelihoodLike,
    Unsaved,
    as_likelihood,
)
from .tape import Tape
from .weights import NetworkWeights, copy_network, named_tensors

if TYPE_CHECKING:
    from .draws import Draw

#: Outputs whose sum over classes is this close to one may be probabilities. It allows for bfloat16.
PROBABILITY_SUM_TOLERANCE = 1e-2
_SQUASHERS = ("softmax", "sigmoid", "sigmoid_", "special_expit")
_RECURRENT_FORWARDS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


class DrawRunner:
    """Readies the network for one draw after another, and runs it.

    Args:
        bn_data: Batches for BatchNorm statistics, which the weights then remember. None takes
            those that they remember, and False keeps the network's own statistics.
        batch_size: The most rows of `bn_data` in one forward pass.
    """

    def __init__(
        self,
        network: nn.Module,
        bn_data: Any,
        unpack: Unpack | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._bn_data, self._unpack, self._batch_size = bn_data, unpack, batch_size
        self._given_rows: BatchNormRows | None = None
        self._has_checked_outputs = False
        self._device: torch.device | None = None
        # Finding these walks the network, which is slow beside a small forward pass.
        self._refreshers: dict[NetworkWeights, Callable[[], None]] = {}
        self._forwards: dict[nn.Module, Callable[[Batch], Any]] = {}
        self._replays: dict[tuple[NetworkWeights, Batches], _Replays] = {}

    def __reduce__(self) -> tuple:
        """A copy starts afresh, without the rows that this one has read."""
        bn_data = False if self._bn_data is False else None
        return DrawRunner, (None, bn_data, None, self._batch_size)

    @contextmanager
    def network(self, draw: "Draw") -> Iterator[nn.Module]:
        """The network under `draw`, in eval mode and with statistics of its own."""
        with draw.weights.substituted(draw.flat, draw.buffers) as network:
            self._draw = draw
            if draw.needs_refresh and self._bn_data is not False:
                if draw.weights not in self._refreshers:
                    self._refreshers[draw.weights] = self._refresher(draw.weights)
                self._refreshers[draw.weights]()
            if draw.train_modules:
                for module in network.modules():
                    module.training = isinstance(module, draw.train_modules)
            try:
                with (
                    differentiable_recurrence(network) if torch.is_grad_enabled() else nullcontext()
                ):
                    yield network
            finally:
                del self._draw

    def copy(self, draw: "Draw") -> nn.Module:
        """The readied network as a module of its own."""
        with torch.inference_mode(False), torch.no_grad():
            twin = copy_network(draw.weights.network).eval()
            with self.network(draw) as network:
                values = named_tensors(network)
                for name, tensor in named_tensors(twin).items():
                    if tensor.is_floating_point() or not isinstance(tensor, nn.Parameter):
                        tensor.copy_(values[name])
        for module in twin.modules():
            module.training = isinstance(module, draw.train_modules)
        return twin

    def outputs(
        self, network: nn.Module, batches: Batches, likelihood: Likelihood
    ) -> Iterator[tuple[Batch, Any]]:
        """Each batch, with the part of the readied network's outputs that `likelihood` reads.

        Over all the calls with these `batches`, frozen layers that no draw affects run only once.
        """
        draw = self._draw
        if (draw.weights, batches) not in self._replays:
            self._replays[draw.weights, batches] = _Replays(draw.weights)
        replays = self._replays[draw.weights, batches]
        if torch.is_grad_enabled() or draw.train_modules or not replays.is_on:
            return ((batch, self.output(network, batch, likelihood)) for batch in batches)
        return (
            (
                batch,
                self._checked(replays.run(number, batch, likelihood), network, batch, likelihood),
            )
            for number, batch in enumerate(batches)
        )

    def output(self, network: nn.Module, batch: Batch, likelihood: Likelihood) -> Any:
        if network not in self._forwards:
            self._forwards[network] = forward_of(network)
        selected = select(self._forwards[network](batch), batch, likelihood)
        return self._checked(selected, network, batch, likelihood)

    def gathered(self, selected: Any) -> Any:
        """`selected` on the device of the first outputs, since members may live on several."""
        leaves = [selected] if isinstance(selected, Tensor) else tree_leaves(selected)
        device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), self._device)
        self._device = self._device or device
        if device == self._device:
            return selected
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._device), selected)

    def bn_rows(self, weights: NetworkWeights) -> BatchNormRows | None:
        """The rows that were given to this runner, or else earlier; read once for all members."""
        if self._bn_data is not None and self._bn_data is not False:
            if self._given_rows is None:
                weights.keep_bn_rows(self._bn_data, self._unpack)
                self._given_rows = weights.bn_rows
            weights.bn_rows = self._given_rows
        return weights.bn_rows

    def _checked(
        self, selected: Any, network: nn.Module, batch: Batch, likelihood: Likelihood
    ) -> Any:
        if not self._has_checked_outputs:
            check_outputs(selected, network, batch, likelihood)
            self._has_checked_outputs = True
        return self.gathered(selected)

    def _refresher(self, weights: NetworkWeights) -> Callable[[], None]:
        """A function that gives the stale layers the statistics of the weights in place."""
        network, layers = weights.network, weights.stale_layers()
        if not layers:
            return lambda: None
        if (rows := self.bn_rows(weights)) is None:
            raise SWAGError(
                "The network has BatchNorm layers, whose statistics belong to other weights than "
                "those drawn. Pass bn_data= (some training batches) once, and again after loading, "
                "since no file holds rows. If every collected weight comes after the last "
                "BatchNorm layer, pass bn_data=False."
            )
        batches = rows.batches(self._batch_size)
        shared: list[Statistics] = []
        if _has_frozen_weights(weights):
            with torch.no_grad():
                tape = Tape(weights, lambda: forward_of(network)(batches[0]))
            if tape.is_whole and not tape.feeds_batchnorm:
                shared = measure(network, batches, layers)

        def refresh() -> None:
            for layer, found in zip(
                layers, shared or measure(network, batches, layers), strict=True
            ):
                if found.count is None:
                    layer.running_mean = found.mean.to(layer.running_mean)
                    layer.running_var = found.variance.to(layer.running_var)

        return refresh


class _Replays:
    """The tapes of one network on some batches, in at most `CACHE_BYTES`."""

    def __init__(self, weights: NetworkWeights) -> None:
        self._weights, self._forward = weights, forward_of(weights.network)
        self._tapes: dict[int, Tape] = {}
        self._room, self._is_verified = CACHE_BYTES, False
        self.is_on = weights.is_plain and _has_frozen_weights(weights)

    def run(self, number: int, batch: Batch, likelihood: Likelihood) -> Any:
        def in_full() -> Any:
            return select(self._forward(batch), batch, likelihood)

        if self.is_on and number in self._tapes:
            replayed = self._tapes[number].replay(self._weights)
            if replayed is None or self._is_verified:
                return in_full() if replayed is None else replayed
            # A tape misses what happens outside torch's functions, as in a custom kernel.
            real = in_full()
            self.is_on = self._is_verified = _agree(replayed, real)
            return real
        if not self.is_on or self._room <= 0:
            return in_full()
        tape = Tape(self._weights, in_full)
        self.is_on, self._room = tape.is_whole and tape.skips_weights, self._room - tape.nbytes
        if self.is_on:
            self._tapes[number] = tape
        return vars(tape).pop("result")


def _has_frozen_weights(weights: NetworkWeights) -> bool:
    return sum(1 for _ in weights.network.parameters()) > len(weights.layout.shapes)


def _agree(first: Any, second: Any) -> bool:
    pairs = zip(tree_leaves(first), tree_leaves(second), strict=True)
    return all(
        one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-5)
        for one, other in pairs
        if isinstance(one, Tensor)
    )


@contextmanager
def differentiable_recurrence(network: nn.Module) -> Iterator[None]:
    """Run recurrent layers that are in eval mode in training mode, without their dropout.

    The outputs are the same, but cuDNN has a backward pass only for training mode.
    """
    with ExitStack() as stack:
        for layer in network.modules():
            is_stock = isinstance(layer, nn.RNNBase) and type(layer).forward in _RECURRENT_FORWARDS
            if is_stock and not layer.training:
                stack.callback(vars(layer).update, training=False, dropout=layer.dropout)
                vars(layer).update(training=True, dropout=0.0)
        yield


def select(outputs: Any, batch: Batch, likelihood: Likelihood) -> Any:
    """The part of a batch's outputs that `likelihood` reads."""
    selected = likelihood.select(outputs)
    return selected if likelihood.name == "custom" else _with_rows(selected, batch)


def _with_rows(outputs: Any, batch: Batch) -> Any:
    """A `forward` that ends in squeeze() drops the row dimension of a one-row batch."""
    if isinstance(outputs, tuple):
        return tuple(_with_rows(part, batch) for part in outputs)
    is_vector = isinstance(outputs, Tensor) and outputs.dim() == 1 and len(outputs) > 1
    return outputs[None] if is_vector and batch.is_one_row() else outputs


def likelihood_for(
    posterior: Any, given: LikelihoodLike | None, *evidence: Iterable[Batch], targets: Any = None
) -> Likelihood:
    """The likelihood that was given, tuned or trained with, or that class labels imply.

    Args:
        evidence: Batches, of which the first may hold labels.
        targets: The targets of the first `evidence`, if they were given apart from it.
    """
    if given is not None:
        return as_likelihood(given)
    weights = posterior.weights
    known = posterior._known_likelihood() or weights.likelihood
    if isinstance(known, Unsaved):
        raise known.error()
    if known is not None:
        return known
    if posterior.tuning.temperature is not None:  # Set by hand, as in temperature scaling.
        return Categorical()
    for batches in evidence:
        batch = next(iter(batches), None)
        if batch is not None and _are_classes(weights, batch, targets):
            weights.likelihood = Categorical()
            return weights.likelihood
        targets = None
    raise SWAGError(
        "The likelihood is unknown: nothing says what the network's outputs mean. Pass "
        "likelihood='categorical' for logits of classes, 'bernoulli' for logits of yes or no, or "
        "'gaussian' for a regression. If you give it to tune(), it is kept."
    )


@torch.no_grad()
def _are_classes(weights: NetworkWeights, batch: Batch, targets: Any) -> bool:
    """Whether each target is an integer for a whole vector of outputs, as only a class is."""
    labels = batch.targets if targets is None else as_tensor(targets)
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return False
    with weights.holding({}) as network:
        logits = select(forward_of(network)(batch), batch, Categorical())
    if logits.dim() < 2:
        return False
    *shape, classes = logits.movedim(Categorical().class_dim(logits.dim()), -1).shape
    each, expected = ([size for size in sizes[1:] if size > 1] for sizes in (labels.shape, shape))
    return classes > 1 and each == expected


@torch.no_grad()
def check_outputs(selected: Any, network: nn.Module, batch: Batch, likelihood: Likelihood) -> None:
    """Refuse outputs that `likelihood` would turn into plausible, wrong numbers."""
    if not isinstance(likelihood, Categorical | Bernoulli) or not selected.numel():
        return
    could_be_squashed = not likelihood.probabilities and 0 <= selected.min() <= selected.max() <= 1
    if could_be_squashed and isinstance(likelihood, Categorical):
        totals = selected.sum(likelihood.class_dim(selected.dim()))
        could_be_squashed = (totals - 1).abs().max() < PROBABILITY_SUM_TOLERANCE
    if could_be_squashed and _ends_squashed(network, batch, likelihood):
        raise SWAGError(
            "The network ends in a softmax or a sigmoid, so its outputs are probabilities, and "
            f"not logits. Pass likelihood={type(likelihood).__name__}(probabilities=True)."
        )
    if isinstance(likelihood, Categorical) and likelihood.shift is None:
        tokens, labels = batch.kwargs.get("input_ids"), batch.targets
        if not (isinstance(tokens, Tensor) and isinstance(labels, Tensor)):
            return
        if labels.shape != tokens.shape or batch.kwargs.keys() & {"labels", "decoder_input_ids"}:
            return
        scored = labels != likelihood.ignore_index
        if scored.any() and torch.equal(labels[scored].long(), tokens.to(labels)[scored].long()):
            raise SWAGError(
                "The labels equal input_ids, as for a causal language model, whose outputs "
                "predict the next token. Pass likelihood=Categorical(shift=True), or shift=False "
                "if each position predicts its own token."
            )


def _ends_squashed(network: nn.Module, batch: Batch, likelihood: Likelihood) -> bool:
    """Logits can lie where probabilities do, so this looks at how the outputs were made."""
    with Calls(lambda func: getattr(func, "__name__", "") in _SQUASHERS) as calls:
        values = likelihood.select(forward_of(network)(batch))
    *_, last = network.modules()
    return getattr(last, "original_name", None) in ("Softmax", "Sigmoid") or any(
        torch.isin(values.flatten()[:8], made.to(values)).all() for *_, made in calls.seen
    )

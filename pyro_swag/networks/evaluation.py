"""Running a network over batches, once for each draw of its weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import SWAGError
from ..core.private import tree_map_only
from ..core.tables import as_tensor
from . import likelihoods
from .batches import Batch, Batches, Unpack, forward_of, leaves_of
from .batchnorm import BatchNormRows, Statistics, measure
from .draws import Draw
from .likelihoods import Bernoulli, Categorical, Likelihood, LikelihoodLike
from .tape import Replays, Tape, has_frozen_weights
from .weights import NetworkWeights, copy_network, named_tensors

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
        self, bn_data: Any, unpack: Unpack | None = None, batch_size: int | None = None
    ) -> None:
        self._bn_data, self._unpack, self._batch_size = bn_data, unpack, batch_size
        self._given_rows: BatchNormRows | None = None
        self._has_checked_outputs = False
        self._device: torch.device | None = None
        self._refreshers: dict[NetworkWeights, Callable[[], None]] = {}
        self._replays: dict[tuple[NetworkWeights, Batches], Replays] = {}

    def __reduce__(self) -> tuple:
        """A copy starts afresh, without the rows that this one has read."""
        return DrawRunner, (False if self._bn_data is False else None, None, self._batch_size)

    @contextmanager
    def network(self, draw: Draw) -> Iterator[nn.Module]:
        """The network under `draw`, in eval mode and with statistics of its own."""
        with draw.weights.substituted(draw.flat, draw.buffers) as network:
            if draw.needs_refresh and self._bn_data is not False:
                if draw.weights not in self._refreshers:
                    self._refreshers[draw.weights] = self._refresher(draw.weights)
                self._refreshers[draw.weights]()
            for module in network.modules() if draw.train_modules else ():
                module.training = isinstance(module, draw.train_modules)
            self._weights, self._is_random = draw.weights, bool(draw.train_modules)
            with differentiable_recurrence(network) if torch.is_grad_enabled() else nullcontext():
                yield network

    def copy(self, draw: Draw) -> nn.Module:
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
        if (key := (self._weights, batches)) not in self._replays:
            self._replays[key] = Replays(self._weights)
        forward, may_replay = forward_of(network), not (torch.is_grad_enabled() or self._is_random)
        for number, batch in enumerate(batches):
            run = partial(select, forward, batch, likelihood)
            selected = self._replays[key].run(number, run) if may_replay else run()
            yield batch, self._checked(selected, network, batch, likelihood)

    def output(self, network: nn.Module, batch: Batch, likelihood: Likelihood) -> Any:
        """For one batch, of which nothing is kept."""
        selected = select(forward_of(network), batch, likelihood)
        return self._checked(selected, network, batch, likelihood)

    def gathered(self, selected: Any) -> Any:
        """`selected` on the device of the first outputs, since members may live on several."""
        leaves = leaves_of(selected)
        device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), self._device)
        self._device = self._device or device
        if device == self._device:
            return selected
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._device), selected)

    def rows(self, weights: NetworkWeights) -> Iterable[Batch]:
        """Those of `bn_data`, given to this runner or else earlier; read once for all members."""
        if self._bn_data is not None and self._bn_data is not False:
            if self._given_rows is None:
                weights.keep_bn_rows(self._bn_data, self._unpack)
                self._given_rows = weights.bn_rows
            weights.bn_rows = self._given_rows
        return weights.bn_rows.batches(self._batch_size) if weights.bn_rows else ()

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
        if not (batches := list(self.rows(weights))):
            raise SWAGError(
                "The network has BatchNorm layers, whose statistics belong to other weights than "
                "those drawn. Pass bn_data= (some training batches) once, and again after loading, "
                "since no file holds rows. If every collected weight comes after the last "
                "BatchNorm layer, pass bn_data=False."
            )
        shared: list[Statistics] = []
        if has_frozen_weights(weights):
            with torch.no_grad():
                tape = Tape(weights, lambda: forward_of(network)(batches[0]))
            if tape.is_whole and not tape.feeds_batchnorm:
                shared = measure(network, batches, layers)

        def refresh() -> None:
            measured = shared or measure(network, batches, layers)
            for layer, found in zip(layers, measured, strict=True):
                if found.count is None:
                    layer.running_mean = found.mean.to(layer.running_mean)
                    layer.running_var = found.variance.to(layer.running_var)

        return refresh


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


def select(forward: Callable[[Batch], Any], batch: Batch, likelihood: Likelihood) -> Any:
    """The part of a batch's outputs that `likelihood` reads."""
    selected = likelihood.select(forward(batch))
    first = selected[0] if isinstance(selected, tuple) else selected
    # A `forward` that ends in squeeze() drops the row dimension of a one-row batch.
    if likelihood.name != "custom" and first.dim() == 1 and len(first) > 1 and batch.is_one_row():
        return tree_map_only(Tensor, lambda part: part[None], selected)
    return selected


def likelihood_for(
    posterior: Any, given: LikelihoodLike | None, *evidence: Iterable[Batch], targets: Any = None
) -> Likelihood:
    """The likelihood that was given, tuned or trained with, or that class labels imply.

    Args:
        evidence: Batches, of which the first may hold labels.
        targets: The targets of the first `evidence`, if they were given apart from it.
    """
    if given is not None:
        return likelihoods.as_likelihood(given)
    weights = posterior.weights
    known = posterior._known_likelihood() or weights.likelihood
    if isinstance(known, likelihoods.Unsaved):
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
    """Whether each target is the index of one among a vector of outputs, as only a class is."""
    labels = batch.targets if targets is None else as_tensor(targets)
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return False
    with weights.holding({}) as network:
        shape = select(forward_of(network), batch, Categorical()).shape
    each, expected = ([n for n in sizes[1:] if n > 1] for sizes in (labels.shape, shape[:-1]))
    labels = labels[labels != Categorical.ignore_index].long()
    is_shaped = len(shape) > 1 and shape[-1] > 1 and each == expected
    return is_shaped and bool(((labels >= 0) & (labels < shape[-1])).all())


@torch.no_grad()
def check_outputs(selected: Any, network: nn.Module, batch: Batch, likelihood: Likelihood) -> None:
    """Refuse outputs that `likelihood` would turn into plausible, wrong numbers."""
    if not isinstance(likelihood, Categorical | Bernoulli) or not selected.numel():
        return
    could_be_squashed = not likelihood.probabilities and 0 <= selected.min() <= selected.max() <= 1
    if could_be_squashed and isinstance(likelihood, Categorical):
        could_be_squashed = (selected.sum(-1) - 1).abs().max() < PROBABILITY_SUM_TOLERANCE
    if could_be_squashed and _ends_squashed(network, batch, likelihood):
        raise SWAGError(
            "The network ends in a softmax or a sigmoid, so its outputs are probabilities, and "
            f"not logits. Pass likelihood={type(likelihood).__name__}(probabilities=True)."
        )
    if isinstance(likelihood, Categorical) and likelihood.shift is None:
        tokens, labels = batch.kwargs.get("input_ids", (*batch.args, None)[0]), batch.targets
        if not (isinstance(tokens, Tensor) and isinstance(labels, Tensor)):
            return
        if labels.shape != tokens.shape or batch.kwargs.keys() & {"labels", "decoder_input_ids"}:
            return
        scored = labels != likelihood.ignore_index
        if scored.any() and torch.equal(labels[scored].long(), tokens.to(labels)[scored].long()):
            raise SWAGError(
                "The labels equal the inputs, as for a causal language model, whose outputs "
                "predict the next token. Pass likelihood=Categorical(shift=True), or shift=False "
                "if each position predicts its own token."
            )


def _ends_squashed(network: nn.Module, batch: Batch, likelihood: Likelihood) -> bool:
    """Logits can lie where probabilities do, so this looks at how the outputs were made."""
    with likelihoods.Calls(lambda func: getattr(func, "__name__", "") in _SQUASHERS) as calls:
        values = likelihood.select(forward_of(network)(batch))
    *_, last = network.modules()
    return getattr(last, "original_name", None) in ("Softmax", "Sigmoid") or any(
        torch.isin(values.flatten()[:8], made.to(values)).all() for *_, made in calls.seen
    )

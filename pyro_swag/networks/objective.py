"""A plain network's training loss, on its own weights or on any others."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..core.errors import SWAGError, check_reiterable
from ..core.linalg import working_dtype
from ..core.private import quiet_vmap, runs_as_written
from ..core.validation import unvalidated
from .batches import Batch, Unpack, forward_of
from .batchnorm import TRAINING_ROWS, batchnorm_layers
from .descent import counted_operations
from .evaluation import differentiable_recurrence
from .likelihoods import Bernoulli, Categorical, Unsaved, likelihood_of_loss
from .weights import NetworkWeights, frozen_layers

LossFunction = Callable[[Any, Any], Tensor]

#: Minibatches on which trained weights are compared. They share them, so few are enough.
COMPARED_BATCHES = 6


class NetworkLoss:
    """The `Objective` of a loader and a loss function. It never changes the network's tensors.

    Args:
        group: Processes that each have a part of the rows, and average their gradients.

    Attributes:
        training: The modules that run in training mode.
    """

    def __init__(
        self,
        weights: NetworkWeights,
        loader: Iterable,
        loss_fn: LossFunction,
        unpack: Unpack | None = None,
        group: Any = None,
    ) -> None:
        check_reiterable("loader", loader)
        network = weights.network
        self.weights, self.loader, self.loss_fn, self.group = weights, loader, loss_fn, group
        self._parser, self._like = weights.parser(True, unpack), weights.reference()
        frozen = frozen_layers(network, weights.tensors())
        held = {*batchnorm_layers(network)} - {*weights.stale_layers()}
        free = (module for module in network.modules() if module not in held)
        self.training = [module for module in free if module.training or module not in frozen]
        self._normalising = [layer for layer in batchnorm_layers(network) if layer in self.training]
        self._is_recurrent = any(isinstance(module, nn.RNNBase) for module in network.modules())
        self._forward, self._epochs = forward_of(network), count()
        self._stream = (batch for _ in count() for batch in self.epoch())
        self._buffers: dict[str, Tensor] = {}
        self._unpack, self._has_read_loss = unpack, False

    def keep_bn_rows(self) -> None:
        """Let later predictions refresh BatchNorm statistics without being given rows."""
        if self.weights.bn_rows is None and self.weights.stale_layers():
            self.weights.keep_bn_rows(self.loader, self._unpack, TRAINING_ROWS)

    def epoch(self) -> Iterator[Batch]:
        """One pass over the loader."""
        sampler = getattr(self.loader, "sampler", None)
        if isinstance(sampler, torch.utils.data.DistributedSampler):
            sampler.set_epoch(next(self._epochs))
        batch = None
        for batch in map(self._parser, self.loader):
            yield batch
        if batch is None:
            raise SWAGError("loader is empty: it gave no batches.")

    def __call__(self, batch: Batch) -> Tensor:
        """The loss of the network as it is now."""
        # BatchNorm cannot train on a last batch of one row, so that uses the running statistics.
        for layer in self._normalising:
            layer.training = not batch.is_one_row()
        try:
            outputs = self._forward(batch)
        finally:
            for layer in self._normalising:
                layer.training = True
        targets = _fitted_to(batch.targets, outputs, self._like)
        if not self._has_read_loss:
            self._has_read_loss, known = True, self.weights.likelihood
            with torch.no_grad():
                found = likelihood_of_loss(self.loss_fn, outputs, targets)
            if found is not None and isinstance(known, Unsaved | None):
                self.weights.likelihood = found
        return self.loss_fn(outputs, targets)

    def recurrence(self) -> Any:
        """A block in which recurrent layers in eval mode can be differentiated."""
        network = self.weights.network
        return differentiable_recurrence(network) if self._is_recurrent else nullcontext()

    @torch.enable_grad()
    def gradients(self, points: Tensor, progress: float) -> Tensor:
        batch, is_single = next(self._stream), len(points) == 1
        leaves = self.weights.layout.unflatten(points[0] if is_single else points)
        leaves = {name: part.detach().requires_grad_() for name, part in leaves.items()}
        if is_single:
            with self._holding(leaves):  # Checkpointed layers run again in the backward pass.
                self(batch).backward()
                if self._normalising:
                    self._buffers = self.weights.buffers()
        else:
            self._together(leaves, batch).sum().backward()
        gradients = ((leaf, leaf.grad) for leaf in leaves.values())
        parts = (torch.zeros_like(leaf) if g is None else g.to_dense() for leaf, g in gradients)
        return self.averaged(torch.cat([part.reshape(len(points), -1) for part in parts], dim=1))

    @torch.no_grad()
    def losses(self, points: Tensor) -> Tensor:
        totals = []
        for point in points:
            with self._holding(self.weights.layout.unflatten(point)):
                totals.append(torch.stack([self(batch) for batch in self._compared]).mean())
        return self.averaged(torch.stack(totals).to(points))

    def statistics(self) -> dict[str, Tensor]:
        buffers, self._buffers, own = self._buffers, {}, self.weights.fixed()
        return {
            name: self.averaged(value.detach()) if value.is_floating_point() else value
            for name, value in buffers.items()
            if name in own and not torch.equal(value, own[name])
        }

    def has_labels(self, point: Tensor) -> bool:
        """Whether the likelihood, which one call of the loss may show, is a classifier's."""
        if not self._has_read_loss:
            self.losses(point[None])
        return isinstance(self.weights.likelihood, Categorical | Bernoulli)

    def operations(self, point: Tensor) -> float:
        network, batch = self.weights.network, self._compared[0]
        if self._normalising or self._is_recurrent or not runs_as_written(network):
            return math.inf
        with self._holding(self.weights.layout.unflatten(point)):
            found = counted_operations(lambda: self(batch), len(point))
        try:
            leaves = self.weights.layout.unflatten(point[None].clone().requires_grad_())
            with torch.enable_grad(), unvalidated():  # As the restarts themselves will run.
                self._together(leaves, batch).sum().backward()
        except (RuntimeError, ValueError, TypeError):  # It has just run alone, so vmap is at fault.
            found = math.inf
        return float(self.averaged(point.new_tensor(found)))

    def averaged(self, values: Tensor) -> Tensor:
        """The mean over the processes, in place."""
        if self.group is not None:
            distributed.all_reduce(values, group=self.group)
            values /= distributed.get_world_size(self.group)
        return values

    def agreed(self, values: list) -> list:
        """The first process's values, in place."""
        if self.group is not None:
            first = distributed.get_global_rank(self.group, 0)
            distributed.broadcast_object_list(values, first, self.group)
        return values

    @cached_property
    def _compared(self) -> list[Batch]:
        return [batch.map(torch.clone) for batch in islice(self.epoch(), COMPARED_BATCHES)]

    @contextmanager
    def _holding(self, values: dict[str, Tensor]) -> Iterator[None]:
        with self.weights.holding({**self._buffers, **values}):
            for module in self.training:
                module.training = True
            with self.recurrence():
                yield

    def _together(self, stacked: dict[str, Tensor], batch: Batch) -> Tensor:
        def loss(*values: Tensor) -> Tensor:
            with self._holding(dict(zip(stacked, values, strict=True))):
                return self(batch)

        with quiet_vmap():
            return torch.vmap(loss, randomness="different")(*stacked.values())


def _fitted_to(targets: Any, outputs: Any, like: Tensor) -> Any:
    """Targets as torch's losses need them: int64 labels, and no (N,) against (N, 1)."""
    if not isinstance(targets, Tensor):
        return targets
    if targets.dtype == torch.float64 and not like.is_cpu:  # Some devices have no such type.
        targets = targets.to(working_dtype(like.dtype))
    targets = targets.to(like.device)
    if not isinstance(outputs, Tensor):
        return targets
    if targets.squeeze().shape == outputs.squeeze().shape:
        return targets.reshape(outputs.shape).to(outputs.dtype)
    return targets if targets.is_floating_point() else targets.long()

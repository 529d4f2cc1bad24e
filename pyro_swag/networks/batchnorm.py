"""BatchNorm statistics that belong to a given set of weights, for collectors and guides alike."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..core.errors import SWAGError
from ..core.linalg import working_dtype
from ..core.private import BatchNorm, tree_map, tree_map_only
from .batches import CACHE_BYTES, Batch, forward_of

#: How many rows of a training set are kept for statistics, if the user has chosen none. Their
#: means are then within about 3% of a standard deviation, and much closer for images.
TRAINING_ROWS = 1024


def batchnorm_layers(network: nn.Module) -> list[Any]:
    """The BatchNorm layers that keep running statistics, scripted ones included."""
    return [
        module
        for module in network.modules()
        if (isinstance(module, BatchNorm) or "BatchNorm" in getattr(module, "original_name", ""))
        and getattr(module, "num_batches_tracked", None) is not None
    ]


@dataclass
class Statistics:
    """The mean and variance of each channel of one layer's inputs.

    Attributes:
        count: While they are being measured, the number of values so far. None once they are fixed.
    """

    mean: Any = 0.0
    variance: Any = 0.0
    count: int | None = 0

    def add(self, inputs: Tensor) -> None:
        """Pool one more batch (Chan, Golub and LeVeque, 1983)."""
        assert self.count is not None
        count = inputs.numel() // inputs.shape[1]
        if not count:  # As for an expert that no row was routed to.
            return
        inputs, dtype = inputs.detach(), working_dtype(inputs.dtype)
        mean, variance = (inputs.new_zeros(inputs.shape[1], dtype=dtype) for _ in range(2))
        if count == 1:
            mean = inputs.reshape(-1).to(dtype)
        else:  # The fused kernel is several times quicker than `var_mean`.
            ones = torch.ones_like(mean)
            functional.batch_norm(inputs, mean, variance, ones, training=True, momentum=1.0)
        self.count += count
        step, gap = count / self.count, mean - self.mean
        self.mean = self.mean + step * gap
        own = variance * ((count - 1) / count)
        self.variance = (1 - step) * (self.variance + step * gap.square()) + step * own

    def fix(self) -> None:
        """End the measuring, with the unbiased variance that torch's layers keep."""
        if self.count == 1:
            raise SWAGError("bn_data has a single row, which gives no variance. Pass more rows.")
        if self.count:
            self.variance, self.count = self.variance * (self.count / (self.count - 1)), None


class Normalising(TorchFunctionMode):
    """Makes BatchNorm layers use `Statistics` in place of their own, in either mode.

    Statistics that are still being measured first take in the layer's inputs, so each batch is
    normalised by all the rows so far. No buffer is written to.

    Args:
        find: Gives the statistics for a layer's running mean, or None to leave the layer alone.
            It is asked once for each layer, in the order of their first use.
        batch_share: For training, the share of each output that the batch's own statistics give.

    Attributes:
        layers: The running mean, the running variance and the statistics of each layer so far.
        others: The ids of the arguments of every other function.
    """

    def __init__(self, find: Callable[[Tensor], Statistics | None], batch_share: float = 0) -> None:
        super().__init__()
        self._find, self._batch_share = find, batch_share
        self.layers: dict[int, tuple[Tensor, Tensor, Statistics | None]] = {}
        self.others: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm or args[1] is None:
            self.others.update(map(id, args))
            return func(*args, **(kwargs or {}))
        inputs, mean, variance = args
        if id(mean) not in self.layers:
            self.layers[id(mean)] = mean, variance, self._find(mean)
        statistics = self.layers[id(mean)][2]
        if statistics is not None and statistics.count is not None:
            statistics.add(inputs)
        if statistics is None or statistics.count == 0:
            return func(*args, **kwargs)
        own = statistics.mean.to(mean), statistics.variance.to(variance)
        fixed = func(inputs, *own, **{**kwargs, "training": False})
        if not self._batch_share:
            return fixed
        by_batch = func(inputs, None, None, **{**kwargs, "training": True})
        return fixed.lerp(by_batch, self._batch_share)


@torch.no_grad()
def measure(network: nn.Module, batches: Iterable[Batch], layers: list[Any]) -> list[Statistics]:
    """The statistics of `layers` over `batches`. Dropout stays off, as it will when predicting."""
    found = {id(layer.running_mean): Statistics() for layer in layers}
    forward, may_compile = forward_of(network), "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
    with eager, Normalising(lambda mean: found.get(id(mean))) as mode:
        for batch in batches:
            forward(batch)
    for layer, (key, statistics) in zip(layers, found.items(), strict=True):
        if statistics.count == 0 and (key in mode.others or not isinstance(layer, BatchNorm)):
            raise SWAGError(
                "A BatchNorm layer that is scripted or traced, or that does not call torch's "
                "functional.batch_norm, cannot be refreshed. Collect from the network as it was "
                "before scripting, with torch's own layers, or pass bn_data=False to keep the "
                "statistics."
            )
        statistics.fix()
    return list(found.values())


class BatchNormRows:
    """Rows to measure statistics on, shuffled so that the order in which they came is lost.

    Deeper layers see inputs that earlier ones normalised by the rows so far. That would be wrong
    for rows that came class by class, as a folder of images gives them.

    The rows live in memory alone: in a pickle this object becomes None.

    Args:
        limit: Keep a uniform sample of this many rows. None keeps all that fit in `CACHE_BYTES`.
    """

    def __init__(self, batches: Iterable[Batch], limit: int | None = None) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        held: list[tuple[Tensor, Batch]] = []  # Each row has a random key; the lowest are kept.
        self._size, count, most = 1, 0, math.inf if limit is None else limit
        for batch in batches:
            length = len(batch.tensors()[0]) if _is_rows(batch) else 1
            size = sum(tensor.numel() * tensor.element_size() for tensor in batch.tensors())
            most = min(most, max(2, CACHE_BYTES * length // max(size, 1)) if length else most)
            self._size, count = max(self._size, length), count + length
            held.append((torch.rand(length, generator=generator, device="cpu"), batch))
            if count > 2 * most:
                held, count = _lowest(held, int(most)), int(most)
        if not count:
            raise SWAGError("bn_data is empty: it has no rows.")
        self._groups = list(_joined(_lowest(held, int(most))))

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Batches of `size` rows; by default as large as those that were given.

        Within a batch the rows keep their order, since they may be the nodes of a graph.
        """
        return (
            batch if len(rows) == len(keys) else batch.rows(rows.sort().values)
            for keys, batch in self._groups
            for rows in keys.argsort().split(size or self._size)
        )

    def __reduce__(self) -> tuple:
        return type(None), ()

    def __deepcopy__(self, memo: dict) -> "BatchNormRows":
        return self


def _is_rows(batch: Batch) -> bool:
    """Whether all its inputs have the rows first, so that it can be cut and joined."""
    lengths = {t.shape[:1] if t.layout == torch.strided else () for t in batch.tensors()}
    return len(lengths) == 1 and () not in lengths


def _lowest(held: list[tuple[Tensor, Batch]], count: int) -> list[tuple[Tensor, Batch]]:
    keys = torch.cat([own for own, _ in held])
    if len(keys) <= count:
        return held
    cutoff = keys.kthvalue(count).values
    parts = ((own, batch, own <= cutoff) for own, batch in held)
    return [(own[kept], b if kept.all() else b.rows(kept)) for own, b, kept in parts if kept.any()]


def _joined(held: list[tuple[Tensor, Batch]]) -> Iterator[tuple[Tensor, Batch]]:
    """Copies, in which batches that differ only in their rows are one."""
    groups: dict[Any, list[tuple]] = {}
    for keys, batch in sorted(held, key=lambda pair: pair[0][:1].tolist()):
        if not _is_rows(batch):
            yield keys, batch
            continue
        targets = batch.targets if getattr(batch.targets, "shape", ())[:1] == keys.shape else None
        parts = batch.args, batch.kwargs, targets
        form = repr(tree_map_only(Tensor, lambda x: (x.shape[1:], x.dtype), parts))
        groups.setdefault(form, []).append((keys, parts))
    for group in groups.values():
        keys, parts = tree_map(lambda *x: torch.cat(x) if torch.is_tensor(x[0]) else x[0], *group)
        yield keys, Batch(*parts)

"""The streaming accumulator behind every guide and collector, with its record of the path."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .errors import DivergenceError, StateError, SWAGError, check_count
from .layout import FlatLayout
from .linalg import column_blocks, has_float64, precise, precise_gram, working_dtype
from .memory import check_memory
from .threads import uninterrupted

_CACHE_BLOCK = 1 << 17
_DEVIATION_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)


class RunningMoments:
    """Welford's mean and variance of snapshots, and their last `rank` deviations.

    With mᵢ the mean of the first i snapshots, deviation i is θᵢ − mᵢ. Nothing is allocated until
    the first update, and the statistics follow the snapshots' device until `convert` moves them.

    Args:
        layout: Names and shapes of the tensors in a snapshot.
        rank: How many deviations to keep.
        sketch: Keep a Frequent Directions sketch of all deviations, in ``2 * rank`` rows.
        deviation_dtype: Storage type of the deviations, if not that of the mean.
        deviation_device: Where to keep them, if not beside the mean.
        device: Where to keep the statistics, if not beside the snapshots.
        dtype: Their type, if not the widest that a snapshot has had.
    """

    def __init__(
        self,
        layout: FlatLayout,
        rank: int,
        *,
        sketch: bool = False,
        deviation_dtype: torch.dtype | None = None,
        deviation_device: torch.device | str | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if deviation_dtype not in _DEVIATION_DTYPES:
            raise SWAGError(
                "deviation_dtype must be torch.bfloat16, torch.float16, torch.float32 or "
                f"torch.float64, not {deviation_dtype!r}."
            )
        self.layout = layout
        self.rank = check_count("rank", rank)
        self.sketch = bool(sketch)
        self.deviation_dtype = deviation_dtype
        self.deviation_device = deviation_device
        self.device, self.dtype = device, dtype
        self.count = 0
        self.filled = 0
        self.mean = self.squares = torch.empty(0)
        self.storage = torch.empty(0, 0)
        self.trace = IterateTrace(layout)
        self._loans: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    @property
    def capacity(self) -> int:
        return 2 * self.rank if self.sketch else self.rank

    @property
    def variance(self) -> Tensor:
        """The population variance of all snapshots."""
        return self.squares / self.count

    @property
    def rows(self) -> Tensor:
        """The stored deviations or sketch rows, in storage order. Not a copy."""
        return self.storage[: self.filled]

    @property
    def row_weight(self) -> float:
        """The number w for which ``w * rows.T @ rows`` is the low-rank covariance."""
        return 1 / self.count if self.sketch else 1 / max(self.filled - 1, 1)

    def check_memory(self, like: Tensor) -> None:
        """Refuse now what the first update, with tensors such as `like`, could not allocate."""
        like = self._placed(like)
        size, kept = self.layout.size, self._of_deviations(like)
        each = self.capacity * kept.itemsize + 2 * like.itemsize * (kept.device == like.device)
        cure = "Lower the rank, collect fewer weights, or store the deviations in bfloat16."
        check_memory(size * each, kept.device, f"Rank {self.rank:,} over {size:,} weights", cure)

    @torch.no_grad()
    def update(self, tensors: Sequence[Tensor]) -> None:
        """Add one snapshot, given in layout order. A refused snapshot changes nothing."""
        self.layout.check_shapes(tensors)
        self._check_finite(tensors)
        # Tensors made in inference mode could never be updated outside it.
        with uninterrupted(), torch.inference_mode(False), torch.no_grad():
            self._prepare_storage(max(tensors, key=Tensor.element_size))
            if self.count == 0:
                # Claims the memory now: a shortage shows at once, and not many epochs later.
                self.storage.zero_()
            if self.sketch and self.filled == self.capacity:
                _shrink_(self.storage, self.rank)
                self.filled = self.rank
            slot = self.storage[self.filled if self.sketch else self.count % self.rank]
            in_place = slot.dtype == self.mean.dtype and slot.device == self.mean.device
            work = self.layout.flatten(tensors, slot if in_place else torch.empty_like(self.mean))
            self.trace.record(work, self.count)
            self._absorb_(work)
            if not in_place:
                slot.copy_(work)
            self.filled = min(self.filled + 1, self.capacity)

    def snapshots(self) -> Iterator[Tensor]:
        """The last `rank` snapshots, newest first, recovered from their deviations."""
        if self.sketch:
            raise SWAGError("A sketch keeps no snapshots. Collect with sketch=False to get them.")
        mean = self.mean.clone()
        for number in range(self.count, self.count - self.filled, -1):
            deviation = self.storage[(number - 1) % self.rank].to(mean)
            yield mean + deviation
            mean.sub_(deviation, alpha=1 / max(number - 1, 1))

    def lend_rows(self) -> Tensor:
        """`rows`, which later updates leave unchanged for as long as the result is held."""
        rows = self.rows
        self._loans[id(rows)] = rows
        return rows

    def move_to(self, like: Tensor) -> None:
        """Follow `like` to its device and widen to its dtype, unless `convert` chose others."""
        self._store_as(self._placed(like))

    def convert(self, conversion: Callable[[Tensor], Tensor], like: Tensor) -> None:
        """Apply the `conversion` that `nn.Module.to` and its relatives pass to `_apply`.

        The statistics stay in float32 at least. If they end up on another device or in another
        type than snapshots such as `like`, they stay so; otherwise they go on following those.
        """
        before = self._placed(like)
        after = conversion(before)
        after = after.to(working_dtype(after.dtype))
        if after.device != before.device:
            self.device = None if after.device == like.device else after.device
        if after.dtype != before.dtype:
            self.dtype = None if after.dtype == working_dtype(like.dtype) else after.dtype
        self._store_as(after)
        self.trace.move_to(after)

    def state(self) -> dict[str, Any]:
        kept = {n: getattr(self, n) for n in ("rank", "sketch", "count", "mean", "squares", "rows")}
        return {"layout": self.layout.state(), **kept, "trace": self.trace.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any], **storage_options: Any) -> "RunningMoments":
        layout = FlatLayout.from_state(state["layout"])
        rank, count, rows = state["rank"], state["count"], state["rows"]
        if not (type(rank) is type(count) is int and rank >= 1 and count >= 0):
            raise StateError(f"The saved state is damaged: it has rank {rank} and count {count}.")
        moments = cls(layout, rank, sketch=state["sketch"], **storage_options)
        if count == 0:
            return moments
        fewest = min(count, moments.rank)
        if not (
            state["mean"].shape == state["squares"].shape == rows.shape[1:] == (layout.size,)
            and fewest <= len(rows) <= min(count, moments.capacity)
        ):
            raise StateError("The saved state is damaged: its tensors do not match its header.")
        vectors = (state["mean"], state["squares"], *rows)
        if not all(vector.isfinite().all() for vector in vectors) or (state["squares"] < 0).any():
            raise StateError("The saved state is damaged: it holds NaN or impossible values.")
        moments._prepare_storage(state["mean"])
        moments.count, moments.filled = count, len(rows)
        moments.mean.copy_(state["mean"])
        moments.squares.copy_(state["squares"])
        moments.rows.copy_(rows)
        moments.trace.load(state["trace"])
        return moments

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loans": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loans=WeakValueDictionary())

    def _placed(self, like: Tensor) -> Tensor:
        """An empty tensor with the device and dtype of the statistics of snapshots like `like`."""
        device, dtype = self.device or like.device, like.dtype
        if self.count and has_float64(device):
            dtype = torch.promote_types(self.mean.dtype, dtype)
        return torch.empty(0, dtype=self.dtype or working_dtype(dtype), device=device)

    def _store_as(self, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.mean, self.squares = self.mean.to(like), self.squares.to(like)
            self.storage = self.storage.to(self._of_deviations(like))

    def _of_deviations(self, like: Tensor) -> Tensor:
        device, dtype = self.deviation_device or like.device, self.deviation_dtype or like.dtype
        return torch.empty(0, dtype=dtype, device=device)

    def _absorb_(self, work: Tensor) -> None:
        """Fold the snapshot in `work` into the moments, and leave its deviation there."""
        self.count += 1
        gain = self.count / max(self.count - 1, 1)
        # On a CPU, three passes over a block that stays in cache cost little more than one.
        block = _CACHE_BLOCK if work.device.type == "cpu" else len(work)
        blocks = (tensor.split(block) for tensor in (work, self.mean, self.squares))
        for snapshot, mean, squares in zip(*blocks, strict=True):
            mean.lerp_(snapshot, 1 / self.count)
            deviation = snapshot.sub_(mean)
            squares.addcmul_(deviation, deviation, value=gain)
        if self.sketch:
            work.mul_(gain**0.5)

    def _prepare_storage(self, like: Tensor) -> None:
        like = self._placed(like)
        if self.count == 0:
            self.check_memory(like)
            self.mean = like.new_zeros(self.layout.size)
            self.squares = torch.zeros_like(self.mean)
            self.storage = self._of_deviations(like).new_empty(self.capacity, self.layout.size)
        self._store_as(like)
        if self._loans:
            self.storage = self.storage.clone()
            self._loans.clear()

    def _check_finite(self, tensors: Sequence[Tensor]) -> None:
        dtype = self.dtype or working_dtype(max(tensors, key=Tensor.element_size).dtype)
        limit = torch.finfo(dtype).max ** 0.5 / 1e3  # Sums of squares must stay finite too.
        if self.deviation_dtype is not None:
            limit = min(limit, torch.finfo(self.deviation_dtype).max / 2)
        if torch.nn.utils.get_total_norm(tensors) < limit:
            return
        for name, tensor in zip(self.layout.shapes, tensors, strict=True):
            if not (tensor.to(dtype).abs() < limit).all():
                raise DivergenceError(
                    f"'{name}' holds NaN, infinite or overflowing values, so this snapshot was "
                    f"refused; the {self.count} before it are intact. Training has probably "
                    "diverged: lower the learning rate or clip the gradients."
                )


def _shrink_(rows: Tensor, keep: int) -> None:
    """Compress `rows` into its first `keep` rows by Frequent Directions (Ghashami et al., 2016).

    Every squared singular value is lowered by the largest one that is dropped, so the sketch
    never overstates the scatter in any direction.
    """
    squares, vectors = torch.linalg.eigh(precise_gram(rows))
    squares, vectors = squares.flip(0).clamp_min(0), vectors.flip(1)
    kept = squares[:keep]
    shrinkage = ((kept - squares[keep]) / kept.clamp_min(torch.finfo(kept.dtype).tiny)).sqrt()
    mixing = shrinkage[:, None] * vectors[:, :keep].T
    for block in column_blocks(rows):
        rows[:keep, block] = (mixing @ precise(rows[:, block])).to(rows)


MAX_COORDINATES = 512
MAX_PROJECTIONS = 64
PROJECTION_WIDTH = 128
MAX_SNAPSHOTS = 1024


class IterateTrace:
    """Whole iterates of a small model; chosen coordinates and projections of a large one.

    Each projection is a signed sum of weights from one tensor, so recording costs the same at
    any model size. When `MAX_SNAPSHOTS` rows are held, every other one is dropped and `stride`
    doubles: the rows always span the whole run at equal spacing.
    """

    def __init__(self, layout: FlatLayout) -> None:
        self.layout = layout
        self.stride = 1
        self.rows: list[Tensor] = []
        self.coordinates, self.projection_index, self.projection_weights = _choose_probes(layout)

    @property
    def is_whole(self) -> bool:
        """Whether the rows are complete iterates."""
        return len(self.coordinates) == self.layout.size

    def record(self, iterate: Tensor, position: int) -> None:
        """Offer snapshot number `position`, counted from zero."""
        if position % self.stride:
            return
        if len(self.rows) == MAX_SNAPSHOTS:
            self.rows, self.stride = self.rows[::2], self.stride * 2
        self.rows.append(self.probe(iterate))

    def probe(self, flat: Tensor) -> Tensor:
        """The traced coordinates of `flat`, then its projections. Leading dimensions are kept."""
        self._move_probes(flat.device)
        projections = (flat[..., self.projection_index] * self.projection_weights).sum(-1)
        return torch.cat([flat[..., self.coordinates], projections.to(flat.dtype)], dim=-1)

    def move_to(self, like: Tensor) -> None:
        """Take the device and the dtype of `like`."""
        self.rows = [row.to(like) for row in self.rows]
        self._move_probes(like.device)

    def values(self) -> Tensor:
        """The trace on the CPU, as (snapshots, coordinates + projections)."""
        if not self.rows:
            return torch.empty(0, len(self.coordinates) + len(self.projection_index))
        return torch.stack([row.cpu() for row in self.rows])

    def state(self) -> dict[str, Any]:
        kept = ("stride", "coordinates", "projection_index", "projection_weights")
        return {"values": self.values(), **{name: getattr(self, name) for name in kept}}

    def load(self, state: dict[str, Any]) -> None:
        self.stride = state["stride"]
        self.rows = list(state["values"].clone())
        self.coordinates = state["coordinates"].clone()
        self.projection_index = state["projection_index"].clone()
        self.projection_weights = state["projection_weights"].clone()

    def _move_probes(self, device: torch.device) -> None:
        self.coordinates = self.coordinates.to(device)
        self.projection_index = self.projection_index.to(device)
        self.projection_weights = self.projection_weights.to(device)


def _choose_probes(layout: FlatLayout) -> tuple[Tensor, Tensor, Tensor]:
    with torch.device("cpu"):
        if layout.size <= MAX_COORDINATES:
            no_projections = torch.zeros(0, PROJECTION_WIDTH)
            return torch.arange(layout.size), no_projections.long(), no_projections.float()
        # A private generator: the same probes in every run, and the user's stream left alone.
        generator = torch.Generator().manual_seed(0)
        spans = [span for span in zip(layout.offsets, layout.sizes, strict=False) if span[1]]
        chosen = (spans[i * len(spans) // MAX_PROJECTIONS] for i in range(MAX_PROJECTIONS))
        rows = [at + torch.randint(n, (PROJECTION_WIDTH,), generator=generator) for at, n in chosen]
        index = torch.stack(rows)
        signs = torch.randint(2, index.shape, generator=generator).float() * 2 - 1
        return _choose_coordinates(spans, generator), index, signs / PROJECTION_WIDTH**0.5


def _choose_coordinates(spans: list[tuple[int, int]], generator: torch.Generator) -> Tensor:
    """Distinct coordinates, shared equally among tensors as far as their sizes allow."""
    if len(spans) > MAX_COORDINATES:
        spans = [spans[i * len(spans) // MAX_COORDINATES] for i in range(MAX_COORDINATES)]
    chosen: list[int] = []
    for done, (start, size) in enumerate(sorted(spans, key=lambda span: span[1])):
        count = min(size, (MAX_COORDINATES - len(chosen)) // (len(spans) - done))
        # One from each of `count` equal parts: distinct, with no permutation of a huge tensor.
        edges = start + torch.arange(count + 1) * size // count
        offsets = torch.randint(1 << 62, (count,), generator=generator) % edges.diff()
        chosen += (edges[:-1] + offsets).tolist()
    return torch.tensor(sorted(chosen))

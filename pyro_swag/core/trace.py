"""A bounded record of the trajectory, for diagnostics."""

from typing import Any

import torch
from torch import Tensor

from .layout import FlatLayout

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
        return {
            "stride": self.stride,
            "values": self.values(),
            "coordinates": self.coordinates,
            "projection_index": self.projection_index,
            "projection_weights": self.projection_weights,
        }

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
        index = torch.stack(
            [
                start + torch.randint(size, (PROJECTION_WIDTH,), generator=generator)
                for start, size in chosen
            ]
        )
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

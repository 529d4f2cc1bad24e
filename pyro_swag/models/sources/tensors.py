"""Data that are passed all at once."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..calls import Call
from ..cuts import Cut, find_cut
from ..probing import Probe, Run
from ..sites import is_data, scored_shape
from .source import (
    Reread,
    Source,
    Split,
    call_fingerprint,
    declared_share,
    fits_in_cache,
)


class Tensors(Source):
    """One call, which can be cut into batches if the model shows which arguments hold its rows."""

    def __init__(self, probe: Probe, call: Call, run: Run, keeps_batch: bool) -> None:
        self.probe, self.call, self._run, self._keeps_batch = probe, call, run, keeps_batch
        self.num_batches, self.share_seen = 1, declared_share(run)
        #: The rows in use, if the call has been cut.
        self._rows: Tensor | None = None
        self._batch_size = 0

    @cached_property
    def _cut(self) -> Cut | None:
        return None if self.call.masks else find_cut(self.probe, self.call)

    @cached_property
    def num_rows(self) -> int:  # type: ignore[override]
        if self._cut is not None:
            return self._cut.length(self.call)
        shapes = [term.shape for term in self._run.terms.values() if term.site["is_observed"]]
        shape = max(shapes, key=torch.Size.numel, default=())
        return next((size for size in shape if size > 1), 1)

    def exact(self) -> Sequence[Call]:
        if self._rows is None:
            return [self.call]
        blocks = self._blocks(self._rows)
        if len(blocks) > 1 and not self.probe.is_at_rest(self._part(blocks[0])):
            blocks = self._rows.tensor_split(self.num_batches)

        def make() -> Iterator[Call]:
            return (replace(self._part(rows), weight=len(rows) / self.num_rows) for rows in blocks)

        is_kept = len(blocks) == 1 or fits_in_cache(self.call.nbytes)
        return list(make()) if is_kept else Reread(make, len(blocks))

    def stream(self, random: np.random.Generator) -> Iterator[Call]:
        if self._rows is None or self.num_batches == 1:
            yield from itertools.repeat(self.exact()[0])
            return
        while True:
            # The last batch is filled up from the first, so that all have one shape.
            order = np.resize(
                random.permutation(self.num_rows), (self.num_batches, self._batch_size)
            )
            yield from map(self._part, self._rows[torch.from_numpy(order)])

    def fingerprint(self) -> list[float]:
        return [call_fingerprint(self.probe, self.call, self.call)]

    def in_batches(self, size: int) -> Source:
        if self._keeps_batch or self._cut is None or size >= self.num_rows:
            return self
        return self._with(self._all_rows(), size)

    def hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        if self._cut is None:
            return self._masked(count / self.num_rows, random)
        rows = self._all_rows()[torch.from_numpy(random.permutation(self.num_rows))]
        held = [self._cut.take(self.call, block) for block in self._blocks(rows[:count])]
        training = self._with(rows[count:], self._batch_size or self.num_rows)
        return training, [self._scoring_only(call, self._run, self._cut.sites) for call in held]

    def _all_rows(self) -> Tensor:
        return torch.arange(self.num_rows, device="cpu") if self._rows is None else self._rows

    def _with(self, rows: Tensor, size: int) -> "Tensors":
        other = copy.copy(self)
        other._rows, other.num_rows, other._batch_size = rows, len(rows), min(size, len(rows))
        other.num_batches = math.ceil(len(rows) / size)
        return other

    def _blocks(self, rows: Tensor) -> Sequence[Tensor]:
        assert self._cut is not None
        size = max(self._cut.most_rows, self._batch_size or self.num_rows)
        return rows.tensor_split(math.ceil(len(rows) / size))

    def _part(self, rows: Tensor) -> Call:
        """Some rows, scaled to stand for all those in use."""
        cut = self._cut
        assert cut is not None
        scales = {
            name: self.num_rows / (cut.length(self.call) if name in cut.self_scaled else len(rows))
            for name in cut.sites
            if name in self._run.terms
        }
        return replace(cut.take(self.call, rows), scales=scales)

    def _masked(self, share: float, random: np.random.Generator) -> Split | None:
        """Where rows cannot be cut out, single observations are masked instead."""
        sites = [site for site in self._run.sites.values() if is_data(site) and scored_shape(site)]
        if not sites or self.call.masks:
            return None
        held = {}
        for site in sites:
            shape = scored_shape(site)
            chosen = random.permutation(shape.numel()) < round(share * shape.numel())
            held[site["name"]] = torch.from_numpy(chosen).reshape(shape).to(site["value"].device)
        training = copy.copy(self)
        training.call = replace(self.call, masks={name: ~mask for name, mask in held.items()})
        training.num_rows = round(self.num_rows * (1 - share))
        return training, [self._scoring_only(replace(self.call, masks=held), self._run, held)]

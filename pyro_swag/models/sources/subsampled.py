"""Data that are passed all at once, to a model whose plates draw the minibatches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from ..calls import Call
from ..plates import Plate, covering_calls, enlarged
from ..probing import Probe, Run
from .source import Source, Split, call_fingerprint, declared_share


class Subsampled(Source):
    """The rows are those of the largest plate."""

    def __init__(self, probe: Probe, call: Call, run: Run, plates: Sequence[Plate]) -> None:
        self.probe, self.call, self._run = probe, call, run
        self._plates = sorted(plates, key=lambda plate: -plate.size)
        self.num_rows = len(self._plates[0].rows)
        self.num_batches = math.prod(math.ceil(len(p.rows) / p.batch_size) for p in plates)
        self.share_seen = declared_share(run, math.prod(p.size / p.batch_size for p in plates))

    @cached_property
    def _enlarged(self) -> list[Plate]:
        return enlarged(self.probe, self.call, self._plates)

    def exact(self) -> Sequence[Call]:
        plates = self._enlarged
        if not self.probe.is_at_rest(self.example()):
            # Batch statistics need the user's batch size, and rows that are not sorted.
            random = np.random.default_rng(0)
            plates = [_shuffled(plate, random) for plate in self._plates]
        return list(covering_calls(self.call, plates, self.probe.device))

    def stream(self, random: np.random.Generator) -> Iterator[Call]:
        """Independent batches, as Pyro's are, but without its permutation of all the rows."""
        scales = {p.name: len(p.rows) / p.size for p in self._plates if len(p.rows) < p.size}
        while True:
            indices = dict(self.call.indices)
            for plate in self._plates:
                count, size = len(plate.rows), plate.batch_size
                chosen = random.choice(count, size, replace=count < size, shuffle=False)
                indices[plate.name] = plate.rows[torch.from_numpy(chosen)]
            yield Call(self.call.args, self.call.kwargs, indices, scales=scales)

    def fingerprint(self) -> list[float]:
        return [call_fingerprint(self.probe, self.example(), self.call)]

    def hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        main, *others = self._plates
        rows = _shuffled(main, random).rows
        plates = [replace(main, rows=rows[count:].sort().values), *others]
        held = [replace(self._enlarged[0], rows=rows[:count]), *self._enlarged[1:]]
        calls = []
        for call in covering_calls(self.call, held, self.probe.device):
            run = self._run if self._is_vectorised else self.probe.run(call)
            inside = [
                name
                for name, site in run.sites.items()
                if any(frame.name == main.name for frame in site["cond_indep_stack"])
            ]
            calls.append(self._scoring_only(call, run, inside))
        return Subsampled(self.probe, self.call, self._run, plates), calls

    @property
    def _is_vectorised(self) -> bool:
        """In a sequential plate, the sites' names change with the rows."""
        return all(f.vectorized for s in self._run.sites.values() for f in s["cond_indep_stack"])


def _shuffled(plate: Plate, random: np.random.Generator) -> Plate:
    return replace(plate, rows=plate.rows[torch.from_numpy(random.permutation(len(plate.rows)))])

"""Plates that draw their own subsample, and the calls that cover all their rows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .calls import Call
from .log_joint import Unread
from .probing import Probe, Run, affordable_rows, agree


@dataclass(frozen=True)
class Plate:
    """A plate of `size` rows that draws `batch_size` at a time.

    Attributes:
        rows: The rows in use, in the order of an exact pass.
        most_rows: How many one call of an exact pass takes, if the model accepts any number.
    """

    name: str
    size: int
    batch_size: int
    rows: Tensor
    most_rows: int | None = None

    def blocks(self) -> Sequence[Tensor]:
        if self.most_rows is None:
            return self.rows.split(self.batch_size)
        return self.rows.tensor_split(math.ceil(len(self.rows) / self.most_rows))


def drawn_plates(probe: Probe, call: Call, trace: Any) -> tuple[dict[str, Plate], Call]:
    """The plates whose subsample Pyro draws and the model reads; and `call` without other draws.

    A model that is handed its batch may declare `subsample_size` for the sake of the scale alone.
    """
    plates = {}
    unread: dict[str, None] = {}
    for name, site in trace.nodes.items():
        if site["type"] != "sample" or not site_is_subsample(site):
            continue
        size, batch_size = site["fn"].size, site["fn"].subsample_size
        if not batch_size or batch_size >= size:
            continue
        blind = probe.attempt(replace(call, indices={**call.indices, name: None}))
        if blind is None:
            rows = torch.arange(size, device=site["value"].device)
            plates[name] = Plate(name, int(size), int(batch_size), rows)
        elif isinstance(blind.trace.nodes[name]["value"], Unread):
            unread[name] = None
    return plates, replace(call, indices={**call.indices, **unread}) if unread else call


def covering_calls(call: Call, plates: Sequence[Plate], device: torch.device) -> Iterator[Call]:
    """Calls whose weighted log densities sum to that of the plates' rows.

    A plate that insists on full blocks has its last one padded, with a mask on `device`.
    """
    for blocks in itertools.product(*(plate.blocks() for plate in plates)):
        indices, masks, scales = dict(call.indices), dict(call.masks), dict(call.scales)
        weight = 1.0
        for plate, rows in zip(plates, blocks, strict=True):
            missing = 0 if plate.most_rows else plate.batch_size - len(rows)
            indices[plate.name] = rows
            if missing:
                padding = torch.arange(missing, device=rows.device) % len(plate.rows)
                indices[plate.name] = torch.cat([rows, plate.rows[padding]])
                masks[plate.name] = torch.arange(plate.batch_size, device=device) < len(rows)
            if missing or len(plate.rows) < plate.size:
                scales[plate.name] = len(plate.rows) / plate.size * (1 + missing / len(rows))
            weight *= len(rows) / len(plate.rows)
        yield replace(call, indices=indices, masks=masks, scales=scales, weight=weight)


def enlarged(probe: Probe, call: Call, plates: Sequence[Plate]) -> list[Plate]:
    """The plates with larger blocks, wherever the model scores those as it does small ones."""
    plates = list(plates)
    for number, plate in enumerate(plates):
        others = [replace(p, rows=p.blocks()[0]) for p in plates if p is not plate]
        rows = plate.rows[: plate.batch_size + plate.batch_size // 2 + 1]
        small, large = (replace(plate, rows=rows, most_rows=most) for most in (None, len(rows)))
        calls = list(covering_calls(call, [small, *others], probe.device))
        (joined,) = covering_calls(call, [large, *others], probe.device)
        if len(calls) == 1 or (run := probe.attempt(joined)) is None:
            continue
        runs = [probe.run(part) for part in calls]
        expected, found = _totals(zip(calls, runs, strict=True)), _totals([(joined, run)])
        if found.keys() == expected.keys() and all(agree(found[n], expected[n]) for n in found):
            most = affordable_rows(run, runs[0], len(rows) - plate.batch_size)
            plates[number] = replace(plate, most_rows=max(most, plate.batch_size))
    return plates


def _totals(runs: Iterable[tuple[Call, Run]]) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = defaultdict(float)  # type: ignore[arg-type]
    for call, run in runs:
        for name, term in run.terms.items():
            totals[name] = totals[name] + call.weight * term.weighted.abs().sum()
    return totals

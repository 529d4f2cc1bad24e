"""The data as a stream of minibatches, and as one exact pass."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..core.errors import SWAGError, warn
from ..core.memory import check_memory
from ..core.validation import validated
from .calls import Arguments, Call
from .log_joint import LogJoint, declared_scale, trace_at
from .row_sites import row_sites
from .sites import (
    Message,
    check_observations,
    is_data,
    is_derived,
    sample_sites,
    scored_shape,
)

_HELD_OUT_SHARE = 0.2


class Data:
    """Minibatches for SGD, and calls whose weighted log densities sum to the full-data one.

    Attributes:
        epoch: The calls of one exact pass. A loader's batches are held in memory for it.
        is_minibatch: Whether calls in `stream` differ from one another.
        is_random: Whether the model has randomness of its own, so that `epoch` is approximate.
    """

    def __init__(self, log_joint: LogJoint, arguments: Arguments) -> None:
        self.log_joint, self.arguments = log_joint, arguments
        self._start = log_joint.latents.initial()
        self._row_sites: list[str] = []
        self._replays_epoch = False
        self._first = first = arguments.first()
        check_observations(self._trace(first))
        self.epoch = self._loader_epoch() if arguments.is_loader else self._plate_epoch(first)
        self.is_random = self._check_densities()
        if self.is_random:
            self.epoch = self._seeded_epoch()
        self.is_minibatch = len(self.epoch) > 1

    def stream(self) -> Iterator[Call]:
        """Endless minibatches, each scaled to stand for all the data."""
        while True:
            if self._replays_epoch:
                yield from _shuffled(self.epoch)
            elif self.arguments.is_loader:
                # In a fixed order SGD settles into a cycle, which snapshots can hit in step.
                yield from _shuffled([*map(self._scaled_up, self.arguments)])
            else:
                yield from itertools.repeat(self._first)

    def fingerprint(self) -> list[float]:
        """Tells a resumed fit whether these are the data that it began with."""
        if self.arguments.is_loader:
            return [sum(call.rows for call in self.epoch)]
        tensors = self._first.tensors()
        return [float(f"{t.detach().cpu().double().nansum().item():.6g}") for t in tensors]

    def share_seen(self) -> float:
        """The share that `epoch` holds of the rows that the model's plates declare."""
        sites = (filter(is_data, sample_sites(self._trace(call))) for call in self.epoch)
        return min(sum(1 / max(map(declared_scale, each), default=1.0) for each in sites), 1.0)

    def split(self) -> tuple["Data", list[Call]] | None:
        """These data with a fifth of the observations masked, and calls that mask the rest.

        None if the model does not score its observations one by one.
        """
        if self.log_joint.is_enumerated:
            return None
        training, held_out = [], []
        for call in self.epoch:
            sites = [s for s in sample_sites(self._trace(call)) if is_data(s) and scored_shape(s)]
            held, kept = dict(call.masks), dict(call.masks)
            for site in sites:
                chosen = torch.rand(scored_shape(site), device=self._start.device) < _HELD_OUT_SHARE
                valid = call.masks.get(site["name"], torch.ones_like(chosen))
                held[site["name"]], kept[site["name"]] = valid & chosen, valid & ~chosen
            if not sites:
                return None
            training.append(replace(call, masks=kept))
            held_out.append(replace(call, masks=held))
        part = object.__new__(Data)
        vars(part).update(vars(self), epoch=training, _replays_epoch=True)
        return part, held_out

    def _trace(self, call: Call) -> Any:
        with torch.no_grad():
            values = self.log_joint.latents.constrain(self._start)
            return trace_at(self.log_joint.model, values, call)

    def _plate_epoch(self, call: Call) -> list[Call]:
        """Every block of rows in turn. A plate insists on full blocks, so the last is padded."""
        plates = {site["name"]: row_blocks(site, True) for site in drawn_plates(self._trace, call)}
        if not plates:
            return [call]
        epoch = []
        for blocks in itertools.product(*plates.values()):
            chosen = dict(zip(plates, blocks, strict=True))
            part = replace(call, indices={name: indices for name, (indices, _) in chosen.items()})
            masks: dict[str, Tensor] = {}
            scales: dict[str, float] = {}
            for site in sample_sites(self._trace(part)):
                for frame in site["cond_indep_stack"]:
                    if frame.name in plates and frame.full_size % frame.size:
                        name, valid = site["name"], chosen[frame.name][1]
                        if frame.vectorized:
                            valid = valid.reshape(-1, *[1] * (-frame.dim - 1))
                        else:
                            valid = valid[frame.counter - 1]
                        masks[name] = valid & masks.get(name, True)
                        padding = len(plates[frame.name]) * frame.size / frame.full_size
                        scales[name] = scales.get(name, 1.0) * padding
            epoch.append(replace(part, masks=masks, scales=scales))
        return [replace(part, weight=1 / len(epoch)) for part in epoch]

    def _loader_epoch(self) -> list[Call]:
        calls, size = [], 0
        for call in self.arguments:
            size += sum(tensor.nbytes for tensor in call.tensors())
            advice = "Train with SWAGInference, which streams, and a guide with calibrate=False."
            check_memory(2 * size, "cpu", "Holding one pass of the loader", advice)
            calls.append(call)
        if dropped := self.arguments.dropped_rows():
            warn(
                f"The loader drops its last {dropped:,} rows, so the fit is to the others alone. "
                "Make it with drop_last=False."
            )
        if len(calls) == 1:
            return calls
        self._total_rows = sum(call.rows for call in calls)
        scales = [self._likelihood_scale(call) for call in calls]
        if all(math.isclose(scale, 1) for scale in scales):
            # The model treats each batch as all the data, so its likelihood is scaled up here.
            self._row_sites = row_sites(self._trace(calls[0]), self._trace(calls[1]), calls[0].rows)
            scales = [self._total_rows / call.rows for call in calls]
        total = sum(1 / scale for scale in scales)
        pairs = zip(calls, scales, strict=True)
        return [replace(self._scaled_up(call), weight=1 / (scale * total)) for call, scale in pairs]

    def _likelihood_scale(self, call: Call) -> float:
        scales = [
            float(torch.as_tensor(site["scale"], dtype=torch.float64).max())
            for site in sample_sites(self._trace(call))
            if site["is_observed"] and not is_derived(site)
        ]
        return max(scales, default=1.0) / self.log_joint.overall_scale

    def _scaled_up(self, call: Call) -> Call:
        return replace(call, scales=dict.fromkeys(self._row_sites, self._total_rows / call.rows))

    @torch.no_grad()
    @validated()
    def _check_densities(self) -> bool:
        """Score every call once with Pyro's validation, and see whether one repeats itself."""
        densities = torch.stack([self.log_joint(self._start, call) for call in self.epoch])
        if not densities.isfinite().all():
            raise SWAGError(
                "The model's log density is NaN or infinite at the starting point. Check the data "
                "for NaN and for values outside the likelihood's support, or pass init_loc_fn."
            )
        again = torch.stack([self.log_joint(self._start, self.epoch[0]) for _ in range(2)])
        return not torch.allclose(again, densities[0], rtol=1e-6)

    def _seeded_epoch(self) -> list[Call]:
        warn(
            "The model's log density is random even at fixed latents and data, so full-data "
            "gradients are averaged over a few dozen runs, and the posterior is less exact. Turn "
            "off dropout with eval(), or let pyro.plate(subsample_size=...) draw the rows."
        )
        runs = min(max(25 * self._likelihood_scale(self._first), 32), 256)
        repeats = math.ceil(runs / len(self.epoch))
        first_seed = int(torch.randint(2**30, ()))
        return [
            replace(call, weight=call.weight / repeats, seed=first_seed + number)
            for number, call in enumerate(self.epoch * repeats)
        ]


def drawn_plates(trace: Callable[[Call], Any], call: Call) -> list[Message]:
    """The plates whose subsample Pyro draws, as opposed to those whose model gives its own."""
    plates = [
        site
        for site in trace(call).nodes.values()
        if site["type"] == "sample" and site_is_subsample(site)
        if (site["fn"].subsample_size or math.inf) < site["fn"].size
    ]
    offered = {site["name"]: torch.as_tensor(site["value"]).clone() for site in plates}
    taken = trace(replace(call, indices=offered)).nodes if plates else {}
    return [site for site in plates if taken[site["name"]]["value"] is offered[site["name"]]]


def row_blocks(plate: Message, shuffle: bool) -> list[tuple[Tensor, Tensor]]:
    """Indices that cover a plate in full blocks, each with a mask of those that are not padding."""
    size, block = plate["fn"].size, plate["fn"].subsample_size
    positions = torch.arange(math.ceil(size / block) * block, device=plate["value"].device)
    order = torch.randperm(size, device=positions.device) if shuffle else positions
    return [(order[part % size], part < size) for part in positions.split(block)]


def _shuffled(calls: list[Call]) -> list[Call]:
    return [calls[number] for number in torch.randperm(len(calls)).tolist()]

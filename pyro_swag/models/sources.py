"""Data that are passed all at once: whole, cut into batches, or drawn by a subsampled plate."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ModelError
from ..core.hashes import checksum
from ..core.memory import installed_memory
from .calls import Call
from .log_joint import declared_scale
from .observations import full_shape, plate_axes
from .rows import FEW, Cut, Probe, Rows, Run, read_rows
from .sites import Message, is_data, is_derived, is_factor, scored_shape

#: An exact pass up to this size is kept in memory. A larger one is read again each time.
CACHE_BYTES = 256 << 20

#: The source of the training rows, and calls for the rows that were held out.
Split = tuple["Source", list[Call]]
#: Calls that give every row once, in order, and the axis along which each site's parts join.
Parts = tuple[list[Call], dict[str, int | None]]


class Source(ABC):
    """One way in which data reach a model. `Data` describes the methods.

    Attributes:
        call, run: One batch, or all the rows, and the model's run on it.
        misstatement: Why the batches do not add up to all the data, if they do not.
    """

    probe: Probe
    call: Call
    run: Run
    num_rows: int
    num_batches: int
    share_seen: float
    misstatement: str | None = None

    @abstractmethod
    def exact(self) -> Sequence[Call]: ...

    @abstractmethod
    def parts(self, cuts_whole: bool) -> Parts: ...

    @abstractmethod
    def stream(self, random: np.random.Generator) -> Iterator[Call]: ...

    @abstractmethod
    def hold_out(self, count: int, random: np.random.Generator) -> Split | None: ...

    def in_batches(self, size: int) -> "Source":
        return self

    def fingerprint(self) -> int:
        """Covers the observations too, since a model may close over its data."""
        sites = () if self.is_noisy else filter(is_data, self.run.sites.values())
        return checksum([*self.call.leaves(), *(site["value"] for site in sites)])

    @cached_property
    def is_noisy(self) -> bool:
        return bool(self.probe.noisy_sites(self.call, self.run))

    def _scoring_only(self, call: Call, run: Run, names: Container[str]) -> Call:
        """`call` with every observed site masked but those in `names`."""
        nothing = torch.zeros((), dtype=torch.bool, device=self.probe.device)
        others = [name for name, site in run.sites.items() if is_data(site) and name not in names]
        return replace(call, masks={**call.masks, **dict.fromkeys(others, nothing)})

    def _scores_each_row(self, rows: Rows) -> bool:
        """Whether regrouping leaves the pointwise scores alone, which `to_event` would not."""
        observed = ((self.run.sites[name], axis) for name, axis in rows.axes.items())
        return rows.is_steady and all(
            axis is not None and axis < len(scored_shape(site))
            for site, axis in observed
            if is_data(site)
        )


class Reread(Sequence):
    """Calls that are made again for each pass, so that they never fill the memory."""

    def __init__(self, make: Callable[[], Iterator[Call]], length: int | None = None) -> None:
        self._make, self._length = make, length

    def __iter__(self) -> Iterator[Call]:
        return self._make()

    def __len__(self) -> int:
        if self._length is None:
            self._length = sum(1 for _ in self)
        return self._length

    def __getitem__(self, number: Any) -> Any:
        return next(itertools.islice(self, number if number >= 0 else len(self) + number, None))


def fits_in_cache(nbytes: int) -> bool:
    """Joining the batches of a pass briefly takes twice its size, and the fit needs room too."""
    return nbytes <= min(CACHE_BYTES, installed_memory(torch.device("cpu")) / 8)


def _declared_share(run: Run, covered: float = 1.0) -> float:
    """The share that a call holds of its plates' rows, given the scale that a pass makes up for."""
    scales = [declared_scale(site) for site in run.sites.values() if _is_evidence(site)]
    return min(covered / max(scales, default=1.0), 1.0)


def _is_evidence(site: Message) -> bool:
    return is_data(site) or is_factor(site)


class Tensors(Source):
    """One call, which can be cut into batches if the model scores each of its rows on its own."""

    def __init__(self, probe: Probe, call: Call, run: Run, keeps_batch: bool) -> None:
        self.probe, self.call, self.run, self._keeps_batch = probe, call, run, keeps_batch
        self.num_batches, self.share_seen = 1, _declared_share(run)
        observed = [s for s in run.sites.values() if s["is_observed"] and not is_derived(s)]
        largest = max(observed, key=lambda site: full_shape(site).numel(), default=None)
        shape = full_shape(largest) if largest else ()
        plates = sorted(plate_axes(largest).values()) if largest else []
        #: Where the rows can be: along a plate of the largest observed site, or its first axis.
        self._axes = {
            axis: shape[axis] for axis in plates or range(len(shape))[:1] if shape[axis] > 1
        }
        self.num_rows = next(iter([*self._axes.values(), *(n for n in shape if n > 1)]), 1)
        #: The rows in use, if the call has been cut.
        self._chosen: Tensor | None = None
        self._batch_size = 0

    @cached_property
    def _reading(self) -> tuple[Cut, Rows] | None:
        shapes = {n: a.shape for n, a in enumerate(self.call.arrays()) if isinstance(a, Tensor)}
        for axis, length in () if self.call.masks else self._axes.items():
            cut = Cut.along(shapes, length, axis)
            if cut.axes:
                take = partial(cut.take, self.call)
                rows = read_rows(self.probe, self.call, self.run, take, length)
                latents = (self.probe.is_latent(self.run.sites[name]) for name in rows.axes)
                if rows.most_rows and not any(latents):
                    self.num_rows = length
                    return cut, rows
        return None

    def exact(self) -> Sequence[Call]:
        if self._chosen is None or self._reading is None:
            return [self.call]
        is_steady = self._reading[1].is_steady
        blocks = (
            self._blocks(self._chosen) if is_steady else self._chosen.tensor_split(self.num_batches)
        )

        def make() -> Iterator[Call]:
            return (replace(self._part(rows), weight=len(rows) / self.num_rows) for rows in blocks)

        is_kept = len(blocks) == 1 or fits_in_cache(self.call.nbytes)
        return list(make()) if is_kept else Reread(make, len(blocks))

    def parts(self, cuts_whole: bool) -> Parts:
        if cuts_whole and self._reading and self._scores_each_row(self._reading[1]):
            cut, rows = self._reading
            return list(cut.regroup([self.call], rows.most_rows or self.num_rows)), rows.axes
        return [self.call], {}

    def stream(self, random: np.random.Generator) -> Iterator[Call]:
        if self._chosen is None or self.num_batches == 1:
            yield from itertools.repeat(self.exact()[0])
            return
        shape = self.num_batches, self._batch_size
        while True:
            # The last batch is filled up from the first, so that all have one shape.
            order = np.resize(random.permutation(self.num_rows), shape)
            yield from map(self._part, self._chosen[torch.from_numpy(order)])

    def in_batches(self, size: int) -> Source:
        if self._keeps_batch or self._reading is None or size >= self.num_rows:
            return self
        return self._with(self._all_rows(), size)

    def hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        if self._reading is None:
            return self._masked(count / self.num_rows, random)
        cut, rows = self._reading
        order = self._all_rows()[torch.from_numpy(random.permutation(self.num_rows))]
        held = [cut.take(self.call, block) for block in self._blocks(order[:count])]
        training = self._with(order[count:], self._batch_size or self.num_rows)
        return training, [self._scoring_only(call, self.run, rows.axes) for call in held]

    def _all_rows(self) -> Tensor:
        return torch.arange(self.num_rows, device="cpu") if self._chosen is None else self._chosen

    def _with(self, chosen: Tensor, size: int) -> "Tensors":
        other = copy.copy(self)
        other._chosen, other.num_rows = chosen, len(chosen)
        other._batch_size, other.num_batches = min(size, len(chosen)), math.ceil(len(chosen) / size)
        return other

    def _blocks(self, chosen: Tensor) -> Sequence[Tensor]:
        assert self._reading is not None
        size = max(self._reading[1].most_rows or 0, self._batch_size or self.num_rows)
        return chosen.tensor_split(math.ceil(len(chosen) / size))

    def _part(self, chosen: Tensor) -> Call:
        """Some rows, scaled to stand for all those in use."""
        assert self._reading is not None
        cut, rows = self._reading
        shares = {name: 1 / declared_scale(self.run.sites[name]) for name in rows.axes}
        kept, weights = self.num_rows / cut.length(self.call), rows.plate_weights(self.run, shares)
        return rows.scaled(cut.take(self.call, chosen), len(chosen), self.num_rows, kept, weights)

    def _masked(self, share: float, random: np.random.Generator) -> Split | None:
        """Where rows cannot be cut out, single observations are masked instead."""
        sites = [site for site in self.run.sites.values() if is_data(site) and scored_shape(site)]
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
        return training, [self._scoring_only(replace(self.call, masks=held), self.run, held)]


@dataclass(frozen=True)
class _Plate:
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

    def shuffled(self, random: np.random.Generator) -> "_Plate":
        return replace(self, rows=self.rows[torch.from_numpy(random.permutation(len(self.rows)))])


class Subsampled(Source):
    """A model whose plates draw the minibatches. The rows are those of the largest plate."""

    def __init__(self, probe: Probe, call: Call, drawn: Mapping[str, Message]) -> None:
        self.probe, self._base = probe, call
        plates = []
        for name, site in drawn.items():
            size, count = int(site["fn"].size), int(site["fn"].subsample_size)
            plates.append(
                _Plate(name, size, count, torch.arange(size, device=site["value"].device))
            )
        self._use(sorted(plates, key=lambda plate: -plate.size))
        self.call = next(self.stream(np.random.default_rng(0)))
        self.run = probe.run(self.call)
        self.share_seen = _declared_share(
            self.run, math.prod(p.size / p.batch_size for p in plates)
        )
        frames = [frame for site in self.run.sites.values() for frame in site["cond_indep_stack"]]
        #: In a sequential plate, the sites' names change with the rows.
        self._loops = {frame.name for frame in frames if not frame.vectorized} & drawn.keys()
        self._is_steady = not (self.run.has_dropout or self.run.has_batchnorm)
        self._plates = [p if p.name in self._loops else self._enlarged(p) for p in self._plates]

    def _use(self, plates: list[_Plate]) -> None:
        self._plates, self.num_rows = plates, len(plates[0].rows)
        self.num_batches = math.prod(math.ceil(len(p.rows) / p.batch_size) for p in plates)

    def _enlarged(self, plate: _Plate) -> _Plate:
        """The plate with larger blocks, if the model scores those as it does small ones."""
        batch: Any = self.call.indices[plate.name]

        def take(places: Tensor) -> Call:
            return replace(self.call, indices={**self.call.indices, plate.name: batch[places]})

        may_resize = plate.size > 2 * FEW  # `pyro.subsample` ignores a full plate's indices.
        rows = read_rows(self.probe, self.call, self.run, take, len(batch), (), may_resize)
        self.misstatement = self.misstatement or rows.misstatement
        self._is_steady &= rows.is_steady
        scaled_once = (
            (plate.name in plate_axes(self.run.sites[name])) != (name in rows.self_scaled)
            for name in rows.axes
            if not is_derived(self.run.sites[name])
        )
        if rows.most_rows is None or not all(scaled_once):
            return plate
        return replace(plate, most_rows=max(rows.most_rows, plate.batch_size))

    def exact(self) -> Sequence[Call]:
        plates = self._plates
        if not self._is_steady:
            # Batch statistics need the user's batch size, and rows that are not sorted.
            random = np.random.default_rng(0)
            plates = [replace(plate.shuffled(random), most_rows=None) for plate in plates]
        return list(self._covering(plates))

    def parts(self, cuts_whole: bool) -> Parts:
        """A plate that can be resized is taken whole if another has to be taken in blocks."""
        main, *others = sorted(self._plates, key=lambda p: (p.most_rows is not None, -p.size))
        if any(plate.most_rows is None for plate in others):
            raise ModelError(
                "The model subsamples in more than one way, so its rows cannot be lined up. Pass "
                "model=, with a version of it that does not subsample."
            )
        for name, site in self.run.sites.items():
            inside = [plate.name for plate in self._plates if plate.name in plate_axes(site)]
            if inside and self.probe.is_latent(site):
                raise ModelError(
                    f"'{name}' is a latent inside the subsampled plate '{inside[0]}', so the guide "
                    "has draws of it for only some rows. Call the model without subsampling."
                )
        calls = self._covering([main, *(replace(plate, most_rows=plate.size) for plate in others)])
        along = {name: plate_axes(site).get(main.name) for name, site in self.run.sites.items()}
        return list(calls), {name: axis for name, axis in along.items() if axis is not None}

    def stream(self, random: np.random.Generator) -> Iterator[Call]:
        """Independent batches, as Pyro's are, but without its permutation of all the rows."""
        scales = {p.name: len(p.rows) / p.size for p in self._plates if len(p.rows) < p.size}
        while True:
            indices = dict(self._base.indices)
            for plate in self._plates:
                count, size = len(plate.rows), plate.batch_size
                chosen = random.choice(count, size, replace=count < size, shuffle=False)
                indices[plate.name] = plate.rows[torch.from_numpy(chosen)]
            yield Call(self._base.args, self._base.kwargs, indices, scales=scales)

    def hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        main, *others = self._plates
        order, calls = main.shuffled(random).rows, []
        for call in self._covering([replace(main, rows=order[:count]), *others]):
            run = self.probe.run(call) if self._loops else self.run
            inside = [
                name
                for name, site in run.sites.items()
                if any(frame.name == main.name for frame in site["cond_indep_stack"])
            ]
            calls.append(self._scoring_only(call, run, inside))
        training = copy.copy(self)
        training._use([replace(main, rows=order[count:].sort().values), *others])
        return training, calls

    def _covering(self, plates: Sequence[_Plate]) -> Iterator[Call]:
        """A plate that insists on full blocks has its last one padded, under a mask."""
        for blocks in itertools.product(*(plate.blocks() for plate in plates)):
            indices, masks, scales, weight = dict(self._base.indices), {}, {}, 1.0
            for plate, rows in zip(plates, blocks, strict=True):
                missing = 0 if plate.most_rows else plate.batch_size - len(rows)
                indices[plate.name] = rows
                if missing:
                    padding = torch.arange(missing, device=rows.device) % len(plate.rows)
                    indices[plate.name] = torch.cat([rows, plate.rows[padding]])
                    places = torch.arange(plate.batch_size, device=self.probe.device)
                    masks[plate.name] = places < len(rows)
                if missing or len(plate.rows) < plate.size:
                    scales[plate.name] = len(plate.rows) / plate.size * (1 + missing / len(rows))
                weight *= len(rows) / len(plate.rows)
            yield replace(self._base, indices=indices, masks=masks, scales=scales, weight=weight)

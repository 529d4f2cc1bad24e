"""A model's data as minibatches, as one exact pass, and with some rows held out.

Here are the data that are passed all at once: whole, cut into batches, or drawn by a plate.
"""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ModelError, SWAGError, check_count, warn
from ..core.hashes import digest, summarised
from ..core.loaders import misstatement
from ..core.memory import installed_memory
from ..core.randomness import draw_seed
from .calls import Arguments, Call
from .log_joint import declared_scale
from .observations import declared_plates, plate_axes
from .rows import FEW, ROUNDING, Cut, Probe, Rows, Run, largest_axes, read_rows
from .sites import Message, is_data, is_derived, is_enumerated, scored_shape

#: An exact pass up to this size is kept in memory. A larger one is read again each time.
CACHE_BYTES = 256 << 20
#: An exact pass over a random model averages this many runs for each minibatch that it takes to
#: cover the rows, which leaves an error of about a fifth of a posterior sd.
RUNS_PER_BATCH = 25
#: The fewest and the most of those runs, for the sake of the error and of the cost.
FEWEST_RUNS, MOST_RUNS = 32, 256

#: The data of the training rows, and calls for the rows that were held out.
Split = tuple["Data", list[Call]]
#: Calls that give every row once, in order, and the axis along which each site's parts join.
Parts = tuple[list[Call], dict[str, int | None]]


class Data(ABC):
    """One way in which rows reach a model. `read_data` chooses it.

    Attributes:
        call, run: One batch, or all the rows, and the model's run on it.
        num_batches: How many calls of `stream` it takes to cover the rows.
        coupled: The sites in which a row's score depends on the other rows of its batch.
    """

    def __init__(self, probe: Probe, arguments: Arguments, call: Call, run: Run) -> None:
        self.probe, self.arguments, self.call, self.run = probe, arguments, call, run
        self.num_rows = self.num_batches = 1
        self.coupled: set[str] = set()

    @cached_property
    def is_random(self) -> bool:
        """Whether the model has randomness of its own, so that `epoch` is approximate."""
        return self.run.has_dropout or bool(self.probe.noisy_sites(self.call, self.run))

    @property
    def is_minibatch(self) -> bool:
        """Whether the calls in `stream` give different gradients at one point."""
        return self.num_batches > 1 or self.is_random

    @abstractmethod
    def covering(self) -> Iterable[Call]:
        """Weighted calls that cover the rows once, whether or not they misstate the data."""

    @cached_property
    def epoch(self) -> Iterable[Call]:
        """Calls whose weighted log densities sum to that of all the data.

        Raises:
            ModelError: If the batches misstate the data, so that no posterior could be right.
        """
        self.check_batches()
        calls = self.covering()
        self._check_pass(calls)
        return self._averaged(calls) if self.is_random else calls

    def parts(self) -> Parts:
        """See `all_rows`."""
        return [self.call], {}

    def stream(self, generator: torch.Generator | None = None) -> Iterator[Call]:
        """Endless minibatches, each scaled to stand for all the data.

        A loader's own shuffling and augmentation still draw from the global generators.
        """
        return self._stream(np.random.default_rng(draw_seed(generator)))

    def example(self) -> Call:
        """One minibatch, the same each time unless a loader shuffles."""
        return next(self._stream(np.random.default_rng(0)))

    def in_batches(self, size: int) -> "Data":
        """Whole tensors in minibatches, if they can be cut. A plate or a loader keeps its own."""
        return self

    def hold_out(
        self, share: float, most_rows: int, generator: torch.Generator | None = None
    ) -> Split | None:
        """The data of the other rows alone, and calls in which only the held-out rows count.

        None if the rows are too few, are not scored one by one, or cannot be recognised from one
        pass to the next.
        """
        count = min(round(share * self.num_rows), most_rows)
        if any(map(is_enumerated, self.run.sites.values())) or not 0 < count < self.num_rows:
            return None
        return self._hold_out(count, np.random.default_rng(draw_seed(generator)))

    def fingerprint(self) -> list[float]:
        """Tells a resumed fit whether these are its data, which the model may close over."""
        sites = () if self.is_random else filter(is_data, self.run.sites.values())
        parts = self.call.leaves(), [site["value"] for site in sites]
        return [float(summarised([digest([leaves], {}) for leaves in parts]))]

    def check_batches(self) -> None:
        """Refuse batches that do not add up to all the rows at once."""
        if fault := misstatement(self.arguments.loader):
            raise ModelError(f"The loader {fault}")
        if self.coupled:
            raise ModelError(
                f"In '{min(self.coupled)}', the score of a row depends on the other rows in its "
                f"batch, {_NO_SUM} If each batch is a series of its own, pass the list of them by "
                "keyword and loop over it."
            )

    @abstractmethod
    def _stream(self, random: np.random.Generator) -> Iterator[Call]: ...

    @abstractmethod
    def _hold_out(self, count: int, random: np.random.Generator) -> Split | None: ...

    def _shares(self) -> dict[str, float]:
        """For each subsampled plate, the share of its rows that a pass gives, unless it draws."""
        sites = (s for s in self.run.sites.values() if s["is_observed"] and not is_derived(s))
        shares = {plate: share for site in sites for plate, share in declared_plates(site).items()}
        return {} if shares and self.is_random else shares

    def _check_pass(self, calls: Iterable[Call]) -> None:
        if self.run.has_batchnorm and self.num_batches > 1:
            raise ModelError(f"BatchNorm in train mode uses statistics of the batch, {_NO_SUM}")
        for plate, share in self._shares().items():
            if not math.isclose(share, 1, rel_tol=ROUNDING):
                raise ModelError(
                    f"These data hold {share:.1%} of the rows that the plate '{plate}' declares, "
                    "so the error bars would be for rows that are not there. Pass all the rows or "
                    "all the batches, or give the plate the number of rows that there are."
                )

    def _averaged(self, calls: Iterable[Call]) -> Iterable[Call]:
        warn(
            "The model's log density is random even at fixed latents and data, so full-data "
            "gradients are averaged over a few dozen runs, and the posterior is less exact. Turn "
            "off dropout with eval(), or let pyro.plate(subsample_size=...) draw the rows."
        )
        scales = (_fixed_scale(site) for site in self.run.sites.values())
        runs = min(max(RUNS_PER_BATCH * max(self.num_batches, *scales), FEWEST_RUNS), MOST_RUNS)
        repeats = math.ceil(runs / self.num_batches)

        def make() -> Iterator[Call]:
            passes = itertools.chain.from_iterable(itertools.repeat(calls, repeats))
            return (replace(c, weight=c.weight / repeats, seed=n) for n, c in enumerate(passes))

        return Reread(make)

    def _changed(self, **attributes: Any) -> Self:
        other = copy.copy(self)
        vars(other).pop("epoch", None)
        vars(other).update(attributes)
        return other

    def _scoring_only(self, call: Call, run: Run, names: Container[str]) -> Call:
        """`call` with every observed site masked but those in `names`."""
        nothing = torch.zeros((), dtype=torch.bool, device=self.probe.device)
        others = [name for name, site in run.sites.items() if is_data(site) and name not in names]
        return replace(call, masks={**call.masks, **dict.fromkeys(others, nothing)})


_NO_SUM = (
    "so the batches do not add up to all the data. Compute any means or other statistics over all "
    "the rows beforehand, or pass all the rows at once, without subsampling."
)


@dataclass(frozen=True)
class Reread:
    """Calls that are made again for each pass, so that they never fill the memory."""

    make: Callable[[], Iterator[Call]]

    def __iter__(self) -> Iterator[Call]:
        return self.make()


def kept_if_small(make: Callable[[], Iterator[Call]], nbytes: int) -> Iterable[Call]:
    """Joining the batches of a pass briefly takes twice its size, and the fit needs room too."""
    room = min(CACHE_BYTES, installed_memory(torch.device("cpu")) / 8)
    return list(make()) if nbytes <= room else Reread(make)


def check_finite(run: Run) -> None:
    """An enumerated latent is tried at one value only, which the data may well rule out."""
    is_summed = any(map(is_enumerated, run.sites.values()))
    for name, terms in run.terms.items():
        if terms.isnan().any() or not (is_summed or terms.isfinite().all()):
            raise SWAGError(
                f"The model's log density is NaN or infinite at the starting point, in '{name}'. "
                "Check the data for NaN and for values outside the likelihood's support, or pass "
                "init_loc_fn."
            )


class Whole(Data):
    """One call, which can be cut into batches if the model scores each of its rows on its own."""

    def __init__(self, probe: Probe, arguments: Arguments, call: Call, run: Run) -> None:
        super().__init__(probe, arguments, call, run)
        axes = largest_axes(s for s in run.sites.values() if s["is_observed"] and not is_derived(s))
        self._axes = {axis: length for axis, length in axes.items() if length > 1}
        self.num_rows = next(iter(self._axes.values()), 1)

    @cached_property
    def _in_rows(self) -> "_Tensors | None":
        call, run = self.call, self.run
        places = [n for n, array in enumerate(call.arrays()) if isinstance(array, Tensor)]
        for axis, length in () if call.masks else self._axes.items():
            if (cut := Cut.along(call, places, axis, length)).axes:
                rows = read_rows(self.probe, call, run, partial(cut.take, call), length)
                if rows.most_rows and not any(
                    self.probe.is_latent(run.sites[n]) for n in rows.axes
                ):
                    return _Tensors(self, cut, rows)
        return None

    def covering(self) -> Iterable[Call]:
        return [self.call]

    def in_batches(self, size: int) -> Data:
        is_wanted = check_count("batch_size", size) < self.num_rows and not self.arguments.is_loader
        return self._in_rows.in_batches(size) if is_wanted and self._in_rows else self

    def _stream(self, random: np.random.Generator) -> Iterator[Call]:
        return itertools.repeat(self.call)

    def _hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        """Where rows cannot be cut out, single observations are masked instead."""
        if self._in_rows:
            return self._in_rows._hold_out(count, random)
        held = {}
        for name, site in self.run.sites.items():
            if is_data(site) and (shape := scored_shape(site)):
                chosen = random.permutation(shape.numel()) * self.num_rows < count * shape.numel()
                held[name] = torch.from_numpy(chosen).reshape(shape).to(site["value"].device)
        if not held:
            return None
        rest = replace(self.call, masks={name: ~mask for name, mask in held.items()})
        scored = self._scoring_only(replace(self.call, masks=held), self.run, held)
        return self._changed(call=rest, num_rows=self.num_rows - count), [scored]


class _Numbered(Data):
    """Rows that can be asked for by their numbers.

    Attributes:
        _numbers: The rows in use.
        _block_size: How many of them one call of an exact pass takes.
    """

    _numbers: Tensor
    _batch_size: int
    _block_size: int

    @abstractmethod
    def _part(self, numbers: Tensor) -> Call:
        """Some rows, scaled to stand for all those in use."""

    @abstractmethod
    def _held(self, numbers: Tensor) -> Call:
        """Some rows, of which alone the observations count."""

    def _using(self, numbers: Tensor, batch_size: int) -> Self:
        count = len(numbers)
        sizes = {"num_rows": count, "num_batches": math.ceil(count / batch_size)}
        return self._changed(_numbers=numbers, _batch_size=batch_size, **sizes)

    def _blocks(self, numbers: Tensor) -> Sequence[Tensor]:
        size = max(self._block_size, self._batch_size)
        return numbers.tensor_split(math.ceil(len(numbers) / size))

    def _pass(self) -> Iterator[Call]:
        for numbers in self._blocks(self._numbers):
            yield replace(self._part(numbers), weight=len(numbers) / self.num_rows)

    def _hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        order = self._numbers[torch.from_numpy(random.permutation(self.num_rows))]
        held = [*map(self._held, self._blocks(order[:count]))]
        return self._using(order[count:], self._batch_size), held


class _Tensors(_Numbered):
    """Whole tensors, cut along their rows."""

    def __init__(self, whole: Whole, cut: Cut, rows: Rows) -> None:
        super().__init__(whole.probe, whole.arguments, whole.call, whole.run)
        self._cut, self._rows, self._block_size = cut, rows, rows.most_rows * rows.is_steady
        self.num_rows = self._batch_size = self._total = cut.length(self.call)
        self._numbers = torch.arange(self._total, device="cpu")

    def covering(self) -> Iterable[Call]:
        return kept_if_small(self._pass, self.call.nbytes)

    def in_batches(self, size: int) -> Data:
        return self._using(self._numbers, size)

    def _stream(self, random: np.random.Generator) -> Iterator[Call]:
        shape = self.num_batches, min(self._batch_size, self.num_rows)
        while self.num_batches > 1:
            # The last batch is filled up from the first, so that all have one shape.
            order = np.resize(random.permutation(self.num_rows), shape)
            yield from map(self._part, self._numbers[torch.from_numpy(order)])
        yield from itertools.repeat(self._part(self._numbers))

    def _part(self, numbers: Tensor) -> Call:
        call, kept = self._cut.take(self.call, numbers), self.num_rows / self._total
        return self._rows.scaled(call, len(numbers), self.num_rows, kept)

    def _held(self, numbers: Tensor) -> Call:
        return self._scoring_only(self._cut.take(self.call, numbers), self.run, self._rows.axes)


class Subsampled(_Numbered):
    """A model whose plates draw the minibatches.

    The rows are those of the largest plate. An exact pass takes any other plate whole.
    """

    def __init__(
        self, probe: Probe, arguments: Arguments, call: Call, run: Run, drawn: Mapping[str, Message]
    ) -> None:
        super().__init__(probe, arguments, call, run)
        self._sizes = {name: (int(s["fn"].size), len(s["value"])) for name, s in drawn.items()}
        every = {n: torch.arange(s["fn"].size, device=s["value"].device) for n, s in drawn.items()}
        self._plate = max(every, key=lambda name: len(every[name]))
        self._whole = replace(call, indices={**call.indices, **every})
        self._numbers = every[self._plate]
        self.num_rows, self._batch_size = self._sizes[self._plate]
        self.num_batches = math.ceil(self.num_rows / self._batch_size)
        self.call = self.example()
        self.run = probe.run(self.call)
        frames = [frame for site in self.run.sites.values() for frame in site["cond_indep_stack"]]
        #: In a sequential plate, the sites' names change with the rows.
        self._loops = {frame.name for frame in frames if not frame.vectorized}
        sizes = {name: self._most_rows(name) for name in drawn if name not in self._loops}
        self._block_size = sizes.get(self._plate, 0)
        if len(drawn) > 1 and probe.attempt(next(self._pass())) is None:
            raise ModelError(
                f"The model fails unless its plates other than '{self._plate}' give exactly their "
                "subsample_size. Let it take any number of rows from them, or subsample one plate."
            )

    def _most_rows(self, plate: str) -> int:
        """Zero unless the model scores a block of any size as it does a batch."""
        batch: Any = self.call.indices[plate]

        def take(places: Tensor) -> Call:
            return replace(self.call, indices={**self.call.indices, plate: batch[places]})

        may_resize = self._sizes[plate][0] > 2 * FEW  # `pyro.subsample` ignores a full plate.
        rows = read_rows(self.probe, self.call, self.run, take, len(batch), (), may_resize)
        self.coupled |= rows.coupled
        axes = {n: plate_axes(s) for n in rows.axes if not is_derived(s := self.run.sites[n])}
        scaled_once = ((plate in axes[name]) != (name in rows.self_scaled) for name in axes)
        return rows.most_rows if rows.is_steady and all(scaled_once) else 0

    def covering(self) -> Iterable[Call]:
        return list(self._pass())

    def parts(self) -> Parts:
        for name, site in self.run.sites.items():
            if self.probe.is_latent(site) and (inside := plate_axes(site).keys() & self._sizes):
                raise ModelError(
                    f"'{name}' is a latent inside the subsampled plate '{min(inside)}', so the "
                    "guide has draws of it for only some rows. Call the model without subsampling."
                )
        along = {name: plate_axes(site).get(self._plate) for name, site in self.run.sites.items()}
        return list(self._pass()), {name: axis for name, axis in along.items() if axis is not None}

    def _shares(self) -> dict[str, float]:
        return {name: share for name, share in super()._shares().items() if name not in self._sizes}

    def _stream(self, random: np.random.Generator) -> Iterator[Call]:
        """Independent batches, as Pyro's are, but without its permutation of all the rows."""
        every: Any = {**self._whole.indices, self._plate: self._numbers}
        while True:
            indices = dict(every)
            for name, (_, size) in self._sizes.items():
                count = len(every[name])
                chosen = random.choice(count, size, replace=count < size, shuffle=False)
                indices[name] = every[name][torch.from_numpy(chosen)]
            yield self._call(indices)

    def _blocks(self, numbers: Tensor) -> Sequence[Tensor]:
        return super()._blocks(numbers) if self._block_size else numbers.split(self._batch_size)

    def _part(self, numbers: Tensor) -> Call:
        """A model that insists on full batches has its last one padded, under a mask."""
        if self._block_size or len(numbers) == self._batch_size:
            return self._call({**self._whole.indices, self._plate: numbers})
        places = torch.arange(self._batch_size, device=numbers.device)
        padded = torch.cat([numbers, self._numbers[places[len(numbers) :] % self.num_rows]])
        call = self._call({**self._whole.indices, self._plate: padded}, len(padded) / len(numbers))
        return replace(call, masks={self._plate: (places < len(numbers)).to(self.probe.device)})

    def _call(self, indices: dict[str, Tensor | None], factor: float = 1.0) -> Call:
        factor *= self.num_rows / self._sizes[self._plate][0]
        scales = {} if factor == 1 else {self._plate: factor}
        return Call(self._whole.args, self._whole.kwargs, indices, scales=scales)

    def _held(self, numbers: Tensor) -> Call:
        call = self._part(numbers)
        run = self.probe.run(call) if self._loops else self.run
        inside = [name for name, site in run.sites.items() if self._plate in declared_plates(site)]
        return self._scoring_only(call, run, inside)


def _fixed_scale(site: Message) -> float:
    return declared_scale(site) if getattr(site["scale"], "ndim", 0) else float(site["scale"])

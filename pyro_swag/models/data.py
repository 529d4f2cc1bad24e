"""A model's data: as a stream of minibatches, as one exact pass, and with some rows held out."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from ..core.errors import check_count, warn
from .calls import Arguments, Call
from .log_joint import LogJoint
from .plates import drawn_plates
from .probing import Probe
from .sites import check_observations
from .sources.loaded import Loaded
from .sources.source import Reread, Source, check_finite
from .sources.subsampled import Subsampled
from .sources.tensors import Tensors

#: An exact pass over a random model averages this many runs for each minibatch that it takes to
#: cover the rows, which leaves an error of about a fifth of a posterior sd.
RUNS_PER_BATCH = 25
#: The fewest and the most of those runs, for the sake of the error and of the cost.
FEWEST_RUNS, MOST_RUNS = 32, 256


class Data:
    """Making one runs the model once on every row, with Pyro's validation."""

    def __init__(self, log_joint: LogJoint, arguments: Arguments) -> None:
        self.log_joint, self.arguments = log_joint, arguments
        start = log_joint.latents.initial()
        probe = Probe(log_joint.model, log_joint.latents.constrain(start), start.device)
        self._source = _source(probe, arguments)

    @property
    def num_rows(self) -> int:
        return self._source.num_rows

    @property
    def num_batches(self) -> int:
        """How many calls of `stream` it takes to cover the rows."""
        return self._source.num_batches

    @property
    def is_minibatch(self) -> bool:
        """Whether the calls in `stream` give different gradients at one point."""
        return self.num_batches > 1 or self.is_random

    @cached_property
    def is_random(self) -> bool:
        """Whether the model has randomness of its own, so that `epoch` is approximate."""
        return bool(self._source.probe.noisy_sites(self._source.example(), at_rest=False))

    @cached_property
    def epoch(self) -> Sequence[Call]:
        """Calls whose weighted log densities sum to that of all the data.

        Small batches are joined where the model allows it, and a large loader is read each time.
        """
        calls = self._source.exact()
        return self._seeded(calls) if self.is_random else calls

    def stream(self, generator: torch.Generator | None = None) -> Iterator[Call]:
        """Endless minibatches, each scaled to stand for all the data.

        A loader's own shuffling and augmentation still draw from the global generators.
        """
        return self._source.stream(_numpy_generator(generator))

    def fingerprint(self) -> list[float]:
        """Tells a resumed fit whether these are the data that it began with."""
        return self._source.fingerprint()

    def share_seen(self) -> float:
        """The share that `epoch` holds of the rows that the model's plates declare."""
        return 1.0 if self.is_random and self.num_batches == 1 else self._source.share_seen

    def in_batches(self, size: int) -> "Data":
        """Whole tensors in minibatches, if the model shows which arguments hold the rows.

        A plate's or a loader's own batches are kept.
        """
        return self._on(self._source.in_batches(check_count("batch_size", size)))

    def hold_out(
        self, share: float, most_rows: int, generator: torch.Generator | None = None
    ) -> tuple["Data", list[Call]] | None:
        """The data of the other rows alone, and calls in which only the held-out rows count.

        None if the rows are too few, are not scored one by one, or cannot be recognised from one
        pass to the next.
        """
        count = min(round(share * self.num_rows), most_rows)
        if self.log_joint.is_enumerated or not 0 < count < self.num_rows:
            return None
        split = self._source.hold_out(count, _numpy_generator(generator))
        return None if split is None else (self._on(split[0]), split[1])

    def _on(self, source: Source) -> "Data":
        if source is self._source:
            return self
        other = copy.copy(self)
        other._source = source
        vars(other).pop("epoch", None)
        return other

    def _seeded(self, calls: Sequence[Call]) -> Sequence[Call]:
        warn(
            "The model's log density is random even at fixed latents and data, so full-data "
            "gradients are averaged over a few dozen runs, and the posterior is less exact. Turn "
            "off dropout with eval(), or let pyro.plate(subsample_size=...) draw the rows."
        )
        batches = max(term.factor for term in self._source.probe.run(calls[0]).terms.values())
        runs = min(max(RUNS_PER_BATCH * batches, FEWEST_RUNS), MOST_RUNS)
        repeats = math.ceil(runs / len(calls))

        def make() -> Iterator[Call]:
            passes = itertools.chain.from_iterable(itertools.repeat(calls, repeats))
            return (replace(c, weight=c.weight / repeats, seed=n) for n, c in enumerate(passes))

        return Reread(make, repeats * len(calls)) if isinstance(calls, Reread) else list(make())


def _source(probe: Probe, arguments: Arguments) -> Source:
    calls = iter(arguments)
    leading = list(itertools.islice(calls, 2))
    run = probe.run(leading[0], at_rest=False, check=True)
    check_observations(run.trace)
    check_finite(run)
    if len(leading) > 1:
        return Loaded(probe, arguments, itertools.chain(leading, calls))
    plates, call = drawn_plates(probe, leading[0], run.trace)
    if not plates:
        return Tensors(probe, call, run, keeps_batch=arguments.is_loader)
    source = Subsampled(probe, call, run, list(plates.values()))
    for part in source.exact():
        check_finite(probe.run(part, at_rest=False, check=True))
    return source


def _numpy_generator(generator: torch.Generator | None) -> np.random.Generator:
    """NumPy can draw a few of many rows without permuting them all."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device="cpu")))

"""A model's data: as a stream of minibatches, as one exact pass, and with some rows held out."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ModelError, check_count, warn
from ..core.loaders import misstatement
from .calls import Arguments, Call
from .contexts import kept_buffers
from .loaded import Loaded
from .log_joint import LogJoint, declared_scale
from .rows import Probe
from .sites import Model, check_observations
from .sources import Parts, Reread, Source, Subsampled, Tensors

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
        self._source = _source(probe, arguments, check=True)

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
        return self._source.run.has_dropout or self._source.is_noisy

    @property
    def epoch(self) -> Sequence[Call]:
        """Calls whose weighted log densities sum to that of all the data.

        Raises:
            ModelError: If the batches misstate the data, so that no posterior could be right.
        """
        if self._source.misstatement:
            raise ModelError(self._source.misstatement)
        return self.covering

    @cached_property
    def covering(self) -> Sequence[Call]:
        """Weighted calls that cover the batches once, whether or not those misstate the data.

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
        return [float(self._source.fingerprint())]

    def share_seen(self) -> float:
        """The share that `epoch` holds of the rows that the model's plates declare."""
        return 1.0 if self.is_random and self.num_batches == 1 else self._source.share_seen

    def in_batches(self, size: int) -> "Data":
        """Whole tensors in minibatches, if the model scores each row on its own.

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
        vars(other).pop("covering", None)
        return other

    def _seeded(self, calls: Sequence[Call]) -> Sequence[Call]:
        warn(
            "The model's log density is random even at fixed latents and data, so full-data "
            "gradients are averaged over a few dozen runs, and the posterior is less exact. Turn "
            "off dropout with eval(), or let pyro.plate(subsample_size=...) draw the rows."
        )
        batches = max(
            _largest_factor(site) for site in self._source.probe.run(calls[0]).sites.values()
        )
        runs = min(max(RUNS_PER_BATCH * batches, FEWEST_RUNS), MOST_RUNS)
        repeats = math.ceil(runs / len(calls))

        def make() -> Iterator[Call]:
            passes = itertools.chain.from_iterable(itertools.repeat(calls, repeats))
            return (replace(c, weight=c.weight / repeats, seed=n) for n, c in enumerate(passes))

        return Reread(make, repeats * len(calls)) if isinstance(calls, Reread) else list(make())


def all_rows(
    model: Model, arguments: Arguments, example: Mapping[str, Tensor], cuts_whole: bool = False
) -> Parts:
    """Calls that give every row once, in order, and the axis along which each site's parts join.

    The axis is None where only a site's entries can be joined. Any padding is in `Call.masks`.

    Args:
        example: One draw of the latents. Those that it lacks are drawn from the prior.
        cuts_whole: Also cut tensors that were passed all at once, if that changes no score.
            Deterministic sites are not checked.
    """
    tensors = (*example.values(), *arguments.first().tensors())
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    with kept_buffers():
        source = _source(Probe(model, example, device), arguments, check=False)
        if source.misstatement:
            raise ModelError(source.misstatement)
        return source.parts(cuts_whole)


def _source(probe: Probe, arguments: Arguments, check: bool) -> Source:
    calls = iter(arguments)
    first, second = next(calls), next(calls, None)
    run = probe.run(first, check=check)
    if check:
        check_observations(run.trace)
        run.check_finite()
    if second is not None:
        source: Source = Loaded(
            probe, arguments, first, run, itertools.chain([second], calls), check
        )
    else:
        drawn, call = probe.drawn_plates(first, run)
        source = (
            Subsampled(probe, call, drawn)
            if drawn
            else Tensors(probe, call, run, arguments.is_loader)
        )
    if fault := misstatement(arguments.loader):
        source.misstatement = f"The loader {fault}"
    for part in source.exact() if check and isinstance(source, Subsampled) else ():
        probe.run(part, check=True).check_finite()
    return source


def _largest_factor(site: dict) -> float:
    return declared_scale(site) if getattr(site["scale"], "ndim", 0) else float(site["scale"])


def _numpy_generator(generator: torch.Generator | None) -> np.random.Generator:
    """NumPy can draw a few of many rows without permuting them all."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device="cpu")))

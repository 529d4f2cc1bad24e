"""What every source of data offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from ...core.errors import SWAGError
from ...core.memory import installed_memory
from ..calls import Call
from ..fingerprints import Digest, summarised
from ..log_joint import declared_scale
from ..probing import Probe, Run
from ..sites import is_data, is_enumerated

#: An exact pass up to this size is kept in memory. A larger one is read again each time.
CACHE_BYTES = 256 << 20

Split = tuple["Source", list[Call]]


class Source(ABC):
    """See `Data`, which adds what all sources share."""

    probe: Probe
    #: A call for one batch, or for all the rows.
    call: Call
    num_rows: int
    num_batches: int
    share_seen: float

    @abstractmethod
    def exact(self) -> Sequence[Call]:
        """Weighted calls that cover every row once."""

    @abstractmethod
    def stream(self, random: np.random.Generator) -> Iterator[Call]: ...

    @abstractmethod
    def fingerprint(self) -> list[float]: ...

    @abstractmethod
    def hold_out(self, count: int, random: np.random.Generator) -> Split | None: ...

    def in_batches(self, size: int) -> "Source":
        return self

    def example(self) -> Call:
        """One batch, found without reading a loader."""
        return next(self.stream(np.random.default_rng(0)))

    def _scoring_only(self, call: Call, run: Run, names: Container[str]) -> Call:
        """`call` with every observed site masked but those in `names`."""
        nothing = torch.zeros((), dtype=torch.bool, device=self.probe.device)
        others = [name for name, site in run.sites.items() if is_data(site) and name not in names]
        return replace(call, masks={**call.masks, **dict.fromkeys(others, nothing)})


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
        return next(islice(self, number if number >= 0 else len(self) + number, None))


def fits_in_cache(nbytes: int) -> bool:
    """Joining the batches of a pass briefly takes twice its size, and the fit needs room too."""
    return nbytes <= min(CACHE_BYTES, installed_memory(torch.device("cpu")) / 8)


def check_finite(run: Run) -> None:
    """An enumerated latent is tried at one value only, which the data may well rule out."""
    is_summed = any(map(is_enumerated, run.sites.values()))
    for name, term in run.terms.items():
        if term.weighted.isnan().any() or not (is_summed or term.weighted.isfinite().all()):
            raise SWAGError(
                "The model's log density is NaN or infinite at the starting point, in "
                f"'{name}'. Check the data for NaN and for values outside the likelihood's "
                "support, or pass init_loc_fn."
            )


def declared_share(run: Run, covered: float = 1.0) -> float:
    """The share that a call holds of its plates' rows, given the scale that a pass makes up for."""
    scales = [declared_scale(site) for site in run.sites.values() if is_data(site)]
    return min(covered / max(scales, default=1.0), 1.0)


def call_fingerprint(probe: Probe, call: Call, whole: Call) -> float:
    """Covers the observations too, since a model may close over its data."""
    sites = probe.run(call).sites.values() if not probe.noisy_sites(call) else ()
    observed = Call(tuple(site["value"] for site in sites if is_data(site)), {})
    return summarised([Digest([each], {}).content for each in (whole, observed)])

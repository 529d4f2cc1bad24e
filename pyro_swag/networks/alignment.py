"""Lining up the targets of a prediction with its batches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils import data

from ..core.errors import SWAGError
from ..core.loaders import sampled_rows
from ..core.targets import as_tensor
from .batches import Batch, Batches
from .likelihoods import Categorical, Likelihood
from .prediction import Labels, join_rows

_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Targets:
    """Each batch's targets, from the batch itself or else from those given for all the rows."""

    def __init__(self, batches: Batches, likelihood: Likelihood, given: Any = None) -> None:
        self.likelihood = likelihood
        self._unused = None if given is None else torch.atleast_1d(as_tensor(given))
        if self._unused is not None and _reorders(batches.data, len(self._unused)):
            raise SWAGError(
                "The loader shuffles or reorders its rows, so they would not line up with "
                "targets=. Turn off shuffling, or put the targets in the batches."
            )
        self._aligned: list[tuple[Tensor | None, Tensor | None]] = []
        self._found: list[Tensor] = []
        self._unscorable: str | None = None

    def of(
        self, number: int, batch: Batch | None, distribution: Callable[[], Distribution]
    ) -> Tensor | None:
        """The targets of batch `number`, lined up with one draw's distribution at first."""
        if number == len(self._aligned):
            assert batch is not None
            exist = self._unused is not None or isinstance(batch.targets, Tensor)
            self._aligned.append(self._align(batch, distribution()) if exist else (None, None))
        return self._aligned[number][0]

    def check_all_used(self) -> None:
        if self._unused is not None and len(self._unused):
            raise SWAGError(f"There are {len(self._unused)} more targets than inputs.")

    def joined(self, densities: Sequence[Tensor | None]) -> Labels:
        """All the targets, with each batch's log densities of them."""
        self.check_all_used()
        if not self._found:
            return Labels()
        if self._unscorable:
            return Labels(join_rows(self._found, 0), unscorable=self._unscorable)
        if len(self._found) < len(densities):
            return Labels(unscorable="Only some of the batches hold targets. Give them to all.")
        known = [density for density in densities if density is not None]
        targets = join_rows([values for values, _ in self._aligned if values is not None], 0)
        masks = [
            torch.ones_like(density, dtype=torch.bool) if mask is None else mask
            for density, (_, mask) in zip(known, self._aligned, strict=True)
        ]
        scored = join_rows(masks, False)
        if isinstance(self.likelihood, Categorical):
            targets = targets.masked_fill(~scored, self.likelihood.ignore_index)
        return Labels(targets, scored, join_rows(known))

    def _align(
        self, batch: Batch, distribution: Distribution
    ) -> tuple[Tensor | None, Tensor | None]:
        if self._unused is not None:
            rows = (distribution.batch_shape + distribution.event_shape + (1,))[0]
            targets, self._unused = self._unused[:rows], self._unused[rows:]
            self._found.append(targets)
            return self.likelihood.align(targets, distribution)
        self._found.append(batch.targets)
        try:
            return self.likelihood.align(batch.targets, distribution)
        except SWAGError as error:
            # Labels that merely came along, as of unseen classes, fail only if a score is read.
            self._unscorable = str(error)
            return None, None


def _reorders(loader: Any, num_targets: int) -> bool:
    """Whether a loader's rows come in another order than its data set's."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = getattr(sampler, "sampler", sampler)
    if isinstance(sampler, data.SequentialSampler):
        return False
    if isinstance(sampler, _SHUFFLERS):
        return True
    if isinstance(sampler, Sequence | Tensor) and num_targets != len(loader.dataset):  # type: ignore[arg-type]
        return False  # A list of chosen rows: the targets can only be theirs, in its order.
    keys = list(sampled_rows(loader))
    return keys != sorted(keys)

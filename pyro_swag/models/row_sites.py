"""Which sites of a model hold a loader's rows, and along which axis."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..core.errors import ModelError
from ..core.tables import is_array
from .calls import Arguments, Call, is_collated
from .cuts import MOST_TRIALS, Axes, Cut, axis_of, try_cut
from .observations import full_shape, plate_axes
from .plates import drawn_plates
from .probing import Probe, differing
from .sites import Message, is_data, is_derived

Shapes = tuple[torch.Size, ...]


class Changes:
    """What differs between the batches of a loader, noted in constant memory as they go by.

    Attributes:
        tensors: The positions in `Call.tensors()` whose tensor is not always the same.
        has_others: Whether anything but those tensors differs.
        witnesses: A few batches that between them show each difference from the first.
        shapes: How many batches have each combination of shapes.
    """

    def __init__(self, first: Call) -> None:
        self.first = first
        self.tensors: set[int] = set()
        self.has_others = False
        self.witnesses: list[Call] = []
        self.shapes: Counter[Shapes] = Counter()

    def note(self, call: Call) -> None:
        before = len(self.tensors), self.has_others, min(len(self.shapes), 2)
        self.shapes[shapes_of(call)] += 1
        pairs = enumerate(zip(self.first.tensors(), call.tensors(), strict=False))
        self.tensors |= {n for n, pair in pairs if n not in self.tensors and not _same(*pair)}
        ours, theirs = self.first.leaves(), call.leaves()
        self.has_others = (
            self.has_others
            or len(ours) != len(theirs)
            or not all(
                isinstance(a, Tensor) or _same(a, b) for a, b in zip(ours, theirs, strict=True)
            )
        )
        after = len(self.tensors), self.has_others, min(len(self.shapes), 2)
        if call is not self.first and after != before:
            self.witnesses.append(call)


class RowSites:
    """The sites whose terms differ from batch to batch. All the others count once.

    Attributes:
        run: The model's run on the first batch.
        cut: The arguments that hold the rows, if the model accepts a batch of another length.
        axes: For each site that belongs to the batch, the axis of its rows, or None if unknown.
        unexplained: The sites that depend on the batch, but not through rows of their own.
        is_separable: Whether rows can be moved from one batch to another.
        indices: `Call.indices` for every batch.
    """

    def __init__(self, probe: Probe, changes: Changes, arguments: Arguments) -> None:
        self.probe, self.changes, loader = probe, changes, arguments.loader
        self.run = probe.run(changes.first)
        # A collated tensor was stacked from rows, even if they are all alike.
        if is_collated(loader) or not changes.witnesses:
            changes.tensors = set(arguments.batch_tensors(changes.first))
        cuts = (try_cut(probe, changes.first, self.run, axes) for axes in self._candidates(loader))
        self.cut = cut = next(filter(self._is_plausible, itertools.islice(cuts, MOST_TRIALS)), None)
        self.axes: dict[str, int | None] = dict(cut.sites) if cut else {}
        self.unexplained: list[str] = []
        self._add_changing_sites()
        self._check_no_local_latents()
        drawn, call = drawn_plates(probe, changes.first, self.run.trace)
        self._check_not_within(drawn)
        self.indices = call.indices
        self.is_separable = (
            cut is not None
            and cut.is_clean
            and not changes.has_others
            and changes.tensors <= cut.axes.keys()
            and self.axes.keys() & self.run.terms.keys() <= cut.sites.keys()
        )

    def length(self, shapes: Shapes) -> int:
        """The rows in a batch. With no cut it is a stand-in, which only sets a batch's weight."""
        if self.cut is not None:
            position, axis = next(iter(self.cut.axes.items()))
            return shapes[position][axis]
        changing = (shapes[n] for n in sorted(self.changes.tensors) if n < len(shapes))
        return next((shape[0] for shape in changing if shape), 1)

    def is_subsampled(self, name: str) -> bool:
        """Whether a plate declares the site's rows to be a subsample."""
        site, axis = self.run.sites[name], self.axes.get(name)
        return any(axis in (None, plate_axes(site).get(f.name)) for f in _subsampled(site))

    def _candidates(self, loader: Any) -> Iterator[Axes]:
        """Tensors that change together in length, with as few constant ones as will do."""
        batches = list(self.changes.shapes)
        if len({tuple(map(len, shapes)) for shapes in batches}) > 1:
            return
        # For each tensor and axis, its size in every kind of batch.
        sizes = [list(zip(*shapes, strict=True)) for shapes in zip(*batches, strict=True)]
        changing = sorted(self.changes.tensors)
        batch_size = loader.batch_size if isinstance(loader, DataLoader) else None

        def rank(anchor: tuple[int, tuple[int, ...]]) -> tuple[bool, bool, int]:
            axis, lengths = anchor
            others_vary = any(len(set(s)) > 1 and s != lengths for n in changing for s in sizes[n])
            return (max(lengths) != batch_size, others_vary and not batch_size, axis)

        anchors = {(axis, lengths) for n in changing for axis, lengths in enumerate(sizes[n])}
        groups = []
        for preferred, lengths in sorted(sorted(anchors), key=rank):
            found = {n: axis_of(each, lengths, preferred) for n, each in enumerate(sizes)}
            groups.append({n: axis for n, axis in found.items() if axis is not None})
        for extra in range(len(sizes)):
            for group in groups[:1] if is_collated(loader) else groups:
                constant = [n for n in group if n not in changing]
                for chosen in itertools.combinations(constant, extra):
                    yield {n: axis for n, axis in group.items() if n in changing or n in chosen}

    def _is_plausible(self, cut: Cut | None) -> bool:
        """A plate that declares a subsample says where the rows are."""
        if cut is None:
            return False
        declared = [
            (name, plate_axes(site).get(frame.name))
            for name, site in self.run.sites.items()
            for frame in _subsampled(site)
            if name in cut.sites and is_data(site)
        ]
        return not declared or any(cut.sites[name] == axis for name, axis in declared)

    def _add_changing_sites(self) -> None:
        """Add the sites that the cut does not reach, but that differ between batches."""
        disturbed, reshaped = (self.cut.disturbed, self.cut.reshaped) if self.cut else ((), ())
        others = [run for call in self.changes.witnesses if (run := self.probe.attempt(call))]
        noisy = self.probe.noisy_sites(self.changes.first)
        changed = {name for other in others for name in differing(self.run, other)} - noisy
        for name, site in self.run.sites.items():
            twins = [other.sites[name] for other in others if name in other.sites]
            is_latent = name in self.probe.values and not site["is_observed"]
            # A site that is drawn from its prior has the same seed in every run.
            is_drawn = not site["is_observed"] and not is_latent
            is_new = (is_data(site) or is_drawn) and not all(
                _same(site["value"], twin["value"]) for twin in twins
            )
            if name in self.axes or not (is_new or name in changed or name in disturbed):
                continue
            has_entries = bool(plate_axes(site)) or (is_new and bool(full_shape(site)))
            is_summary = name in disturbed and name not in reshaped
            if is_latent or is_summary or not has_entries:
                self.unexplained.append(name)
            if not is_latent:
                self.axes[name] = None if name in self.unexplained else _row_axis(site, twins)
        plates = self._row_plates()
        for name, site in self.run.sites.items():
            along = [axis for plate, axis in plate_axes(site).items() if plate in plates]
            if along and (is_derived(site) or not site["is_observed"]):
                self.axes.setdefault(name, along[0])

    def _row_plates(self) -> set[str]:
        return {
            plate
            for name, axis in self.axes.items()
            for plate, along in plate_axes(self.run.sites[name]).items()
            if along == axis
        }

    def _check_no_local_latents(self) -> None:
        plates = self._row_plates()
        for name, site in self.run.sites.items():
            is_latent = name in self.probe.values and not site["is_observed"]
            if is_latent and plates & plate_axes(site).keys():
                raise ModelError(
                    f"'{name}' is a local latent, one for each row of a batch, so all batches "
                    "would share it. Pass all the rows at once, or sample it in a plate of its "
                    "own and index it with row numbers from the loader."
                )

    def _check_not_within(self, drawn: Collection[str]) -> None:
        for name in self.axes:
            for frame in self.run.sites[name]["cond_indep_stack"]:
                if frame.name in drawn:
                    raise ModelError(
                        f"The plate '{frame.name}' subsamples within the loader's batches, so "
                        "their share of the data is unknown. Pass all the rows at once, or "
                        "remove its subsample_size."
                    )


def shapes_of(call: Call) -> Shapes:
    return tuple(tensor.shape for tensor in call.tensors())


def _subsampled(site: Message) -> list[Any]:
    return [f for f in site["cond_indep_stack"] if f.vectorized and (f.full_size or 0) > f.size]


def _row_axis(site: Message, twins: list[Message]) -> int | None:
    """The axis of a subsampled plate, else the one that varies, else the only one there is."""
    shape, plates = full_shape(site), plate_axes(site)
    others = [full_shape(twin) for twin in twins if len(full_shape(twin)) == len(shape)]
    for axes in (
        [plates[frame.name] for frame in _subsampled(site) if frame.name in plates],
        [axis for axis, size in enumerate(shape) if any(o[axis] != size for o in others)],
        list(plates.values()),
        range(len(shape)),
    ):
        if len(axes) == 1:
            return axes[0]
    return None


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first.shape != second.shape or first.layout != torch.strided:
            return False
        return bool(((first == second) | ((first != first) & (second != second))).all())
    if is_array(first):
        return np.array_equal(first, second)
    return isinstance(first, int | float | str | None) and first == second

"""Which arguments of a model hold its rows.

Equal lengths only suggest a cut. It is believed once the model, run on a few rows cut out of
those arguments, gives sites with that many rows.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .calls import Call
from .observations import full_shape
from .probing import Probe, Run, Term, affordable_rows, agree

#: A cut is tried on about this many rows: enough that a mask rarely hides them all.
TRIAL_ROWS = 7
#: The most sets of arguments that are tried as the rows. It covers every set of five arguments.
MOST_TRIALS = 32

#: The axis of the rows, by a tensor's position in `Call.tensors()`.
Axes = Mapping[int, int]


@dataclass(frozen=True)
class Cut:
    """The arguments that hold the rows, and what cutting them does to the model's sites.

    Attributes:
        sites: The axis of the rows in each site that has them, deterministic ones included.
        self_scaled: The sites that the model scales in inverse proportion to the rows it is given.
        oddly_scaled: Those whose scale depends on the rows in some other way.
        coupled: Those in which a row's score depends on the other rows.
        disturbed: The other sites whose score or shape depends on the rows.
        reshaped: All the sites whose shape does.
        is_noisy: Whether randomness kept some scores from being compared.
        most_rows: How many rows one call can afford.
    """

    axes: Axes
    sites: dict[str, int]
    self_scaled: set[str]
    oddly_scaled: set[str]
    coupled: set[str]
    disturbed: set[str]
    reshaped: set[str]
    is_noisy: bool
    most_rows: int

    @property
    def is_clean(self) -> bool:
        """Whether the rows can be regrouped in any way without changing their scores."""
        return not (self.oddly_scaled or self.coupled or self.disturbed)

    def length(self, call: Call) -> int:
        return _length(call, self.axes)

    def take(self, call: Call, rows: Tensor | slice) -> Call:
        return _take(call, self.axes, rows)

    def regroup(self, calls: Iterable[Call], size: int) -> Iterator[Call]:
        """The same rows in batches of `size`, as far as their other dimensions allow."""
        for _, alike in itertools.groupby(calls, self._row_shapes):
            waiting, count = [], 0
            for call in alike:
                waiting.append(call)
                count += self.length(call)
                # One row is never left alone, because BatchNorm refuses it.
                while count > size + 1:
                    joined = self._join(waiting)
                    yield self.take(joined, slice(size))
                    waiting, count = [self.take(joined, slice(size, None))], count - size
            if count:
                yield self._join(waiting)

    def _row_shapes(self, call: Call) -> list[tuple[torch.Size, torch.Size]]:
        tensors = call.tensors()
        return [(tensors[n].shape[:a], tensors[n].shape[a + 1 :]) for n, a in self.axes.items()]

    def _join(self, calls: Sequence[Call]) -> Call:
        if len(calls) == 1:
            return calls[0]
        columns = enumerate(zip(*(call.tensors() for call in calls), strict=True))
        return calls[0].with_tensors(
            torch.cat(parts, self.axes[n]) if n in self.axes else parts[0] for n, parts in columns
        )


def find_cut(probe: Probe, call: Call) -> Cut | None:
    """A clean cut of a call that holds all the data, if the model has one."""
    whole = probe.run(call)
    for axes in itertools.islice(_candidates(call, whole), MOST_TRIALS):
        cut = try_cut(probe, call, whole, axes)
        if cut is None or not cut.is_clean:
            continue
        # With no scores to compare, a lookup table could be cut unnoticed, so cut no more than
        # must be.
        for position in axes if cut.is_noisy else ():
            fewer = {n: axis for n, axis in cut.axes.items() if n != position}
            smaller = try_cut(probe, call, whole, fewer) if fewer else None
            if smaller is not None and smaller.is_clean and smaller.sites == cut.sites:
                cut = smaller
        return cut
    return None


def axis_of(shape: Sequence[object], length: object, preferred: int) -> int | None:
    """An axis of this length: the preferred one if it has it, or else the first."""
    found = [axis for axis, size in enumerate(shape) if size == length]
    return preferred if preferred in found else next(iter(found), None)


def try_cut(probe: Probe, call: Call, whole: Run, axes: Axes, lead: bool = False) -> Cut | None:
    """Run the model on a few scattered rows, or on the leading ones, and compare with `whole`.

    None if the model fails, or if no site notices.
    """
    length = _length(call, axes)
    count = _trial_size(length, call, whole)
    picked = np.random.default_rng(0).permutation(max(length, count))[:count] % length
    rows = torch.as_tensor(np.arange(count) % length if lead else picked, device="cpu")
    if probe.device.type != "cpu" and not survives_shuffling(probe, call, whole, axes):
        return None
    trial = _take(call, axes, rows)
    part = probe.attempt(trial)
    if part is None or part.sites.keys() != whole.sites.keys():
        return None
    reshaped = {name for name, term in whole.terms.items() if term.shape != part.terms[name].shape}
    if not reshaped and all(t.factor == part.terms[n].factor for n, t in whole.terms.items()):
        return None
    sites = {}
    for name, site in whole.sites.items():
        pairs = zip(full_shape(site), full_shape(part.sites[name]), strict=False)
        followed = [axis for axis, sizes in enumerate(pairs) if sizes == (length, count)]
        if len(followed) == 1:
            sites[name] = followed[0]
    noisy = probe.noisy_sites(trial)
    self_scaled, oddly_scaled, coupled, disturbed = set(), set(), set(), set()
    for name, before in whole.terms.items():
        after = part.terms[name]
        if name not in sites:
            if name in reshaped or not (name in noisy or agree(before.weighted, after.weighted)):
                disturbed.add(name)
            if math.isclose(after.factor, before.factor * length / count):
                self_scaled.add(name)
            continue
        scale, score = _ratios(before, after, sites[name], rows, length / count)
        if scale is None:
            oddly_scaled.add(name)
        if score is None and name not in noisy:
            coupled.add(name)
        if length / count in (scale, score):
            self_scaled.add(name)
    most_rows = affordable_rows(whole, part, length - count)
    found = self_scaled, oddly_scaled, coupled, disturbed, reshaped
    return Cut(axes, sites, *found, bool(noisy), most_rows)


def survives_shuffling(probe: Probe, call: Call, whole: Run, axes: Axes) -> bool:
    """Whether the scores only change places with the rows, so that nothing indexes the rows.

    An index beyond a cut, as in a graph's list of edges, is fatal to a process on an accelerator.
    """
    order = torch.from_numpy(np.random.default_rng(0).permutation(_length(call, axes)))
    shuffled = probe.attempt(_take(call, axes, order))
    if shuffled is None or shuffled.terms.keys() != whole.terms.keys():
        return False
    before, after = (
        {name: term.weighted.flatten().sort().values for name, term in run.terms.items()}
        for run in (whole, shuffled)
    )
    changed = {name for name in before if not agree(before[name], after[name])}
    return not changed or changed <= probe.noisy_sites(call)


def _ratios(
    before: Term, after: Term, axis: int, rows: Tensor, shrink: float
) -> list[float | None]:
    """Whether the cut multiplied the scale, and each row's score, by 1, by `shrink` or neither."""

    def ratio(old: Tensor | float, new: Tensor | float) -> float | None:
        old, new = torch.as_tensor(old), torch.as_tensor(new)
        if axis < old.dim():
            old = old.index_select(axis, rows.to(old.device))
            # Padding may have shrunk too.
            old = old[tuple(map(slice, new.shape))]
        return next((factor for factor in (1.0, shrink) if agree(old * factor, new)), None)

    return [ratio(before.scale, after.scale), ratio(before.log_prob, after.log_prob)]


def _candidates(call: Call, whole: Run) -> Iterator[Axes]:
    """Sets of tensors as long as an axis of an observed site: the largest site and set first."""
    observed = [term.shape for term in whole.terms.values() if term.site["is_observed"]]
    observed.sort(key=torch.Size.numel, reverse=True)
    lengths = [(axis, size) for shape in observed for axis, size in enumerate(shape) if size > 1]
    groups = []
    for preferred, length in dict.fromkeys(lengths):
        found = {n: axis_of(t.shape, length, preferred) for n, t in enumerate(call.tensors())}
        groups.append([(n, axis) for n, axis in found.items() if axis is not None])
    for group in groups:
        for size in range(len(group), 0, -1):
            yield from map(dict, itertools.combinations(group, size))


def _trial_size(length: int, call: Call, whole: Run) -> int:
    """A number of rows that no dimension has, so that nothing can fit it by chance."""
    shapes = [tensor.shape for tensor in call.tensors()] + [*map(full_shape, whole.sites.values())]
    taken = {size for shape in shapes for size in shape}
    fewer = itertools.chain(range(TRIAL_ROWS, length), range(min(TRIAL_ROWS, length), 1, -1))
    return next(n for n in itertools.chain(fewer, itertools.count(length + 1)) if n not in taken)


def _length(call: Call, axes: Axes) -> int:
    position, axis = next(iter(axes.items()))
    return call.tensors()[position].shape[axis]


def _take(call: Call, axes: Axes, rows: Tensor | slice) -> Call:
    def taken(tensor: Tensor, axis: int) -> Tensor:
        if isinstance(rows, slice):
            return tensor[(*[slice(None)] * axis, rows)]
        return tensor.index_select(axis, rows.to(tensor.device))

    return call.with_tensors(
        taken(tensor, axes[n]) if n in axes else tensor for n, tensor in enumerate(call.tensors())
    )

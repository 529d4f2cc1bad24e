"""Which sites of a model hold its rows, and whether it scores each row on its own.

Plates and shapes say where the rows are. That reading is then checked by what it implies: moving
rows from one batch to another, or joining two batches, must leave each site's total as it was.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to
from torch.nn import functional

from ..core.linalg import has_float64
from ..core.randomness import seeded
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated, validated
from .calls import Call, is_same
from .contexts import InFloat64, full_precision
from .log_joint import Bind, declared_scale, masked_log_prob, overall_scale, trace_with
from .observations import declared_plates, full_shape, plate_axes
from .sites import Message, Model, changed_structure, is_data, is_enumerated, sample_sites
from .vectorize import ByteCounter

#: Scores of the same rows in different batches differ by rounding alone: by this share of their
#: size in float32, even in a deep network, and by that one in float64.
ROUNDING, FLOAT64_ROUNDING = 1e-4, 1e-10
#: Runs up to this size are compared in float64, where a large residual cannot hide a small effect.
FLOAT64_BYTES = 32 << 20
#: An exact pass joins small batches until one call computes this many bytes. Python's overhead is
#: then negligible, and the tensors of several points still fit in a processor's cache.
MERGED_BYTES = 1 << 20
#: The rows in each of the two small batches that are joined.
FEW = 4


@dataclass(frozen=True)
class Run:
    """One run of a model.

    Attributes:
        scores: Each site's log probabilities, masked but not scaled.
        scales: Its scale, without its plates' N/B or any factor on the whole model.
        terms: The product of the two.
        nbytes: The size of all the tensors that the model computed.
        has_dropout, has_batchnorm: Whether they would have been at work.
    """

    trace: Any
    sites: dict[str, Message]
    scores: dict[str, Tensor]
    scales: dict[str, Tensor | float]
    terms: dict[str, Tensor]
    nbytes: int
    has_dropout: bool
    has_batchnorm: bool

    def changed_in(self, other: "Run", noisy: Collection[str] = ()) -> set[str]:
        """The sites that have other shapes, observations or scores in another run."""

        def is_changed(name: str, ours: Message, theirs: Message) -> bool:
            if full_shape(ours) != full_shape(theirs):
                return True
            if is_data(ours) and not is_same(ours["value"], theirs["value"]):
                return True
            return name not in noisy and not _agree(self.terms[name], other.terms[name])

        shared = self.sites.keys() & other.sites.keys()
        return {name for name in shared if is_changed(name, self.sites[name], other.sites[name])}


@dataclass(frozen=True)
class Probe:
    """Runs a model at fixed latents, leaving the random streams as they were.

    Dropout is off and BatchNorm sees one row at a time, so that scores can be compared.
    """

    model: Model
    values: Mapping[str, Tensor]
    device: torch.device
    in_float64: bool = False

    @torch.no_grad()
    def run(self, call: Call, seed: int = 0, *, check: bool = False) -> Run:
        """Run the model; with `check`, under Pyro's validation if that is switched on."""
        with (
            one_at_a_time(),
            validated() if check else unvalidated(),
            seeded(seed, self.device),
            full_precision(),
            _AtRest() as rest,
            InFloat64() if self.in_float64 else nullcontext(),
        ):
            trace = trace_with(_Fix(self.values, call, strict=False), self.model)
            sites = {site["name"]: site for site in sample_sites(trace)}
            overall = overall_scale(list(sites.values()))
            scales = {name: s["scale"] / declared_scale(s) / overall for name, s in sites.items()}
            scores = {name: masked_log_prob(site) for name, site in sites.items()}
            terms = {name: scores[name] * scales[name] for name in sites}
        seen = rest.total, rest.has_dropout, rest.has_batchnorm
        return Run(trace, sites, scores, scales, terms, *seen)

    def attempt(self, call: Call) -> Run | None:
        """None if the model does not accept this altered call."""
        try:
            return self.run(call)
        except Exception:  # Models reject a wrong shape with every kind of error.
            return None

    def noisy_sites(self, call: Call, run: Run) -> set[str]:
        """The sites whose score is random at fixed latents and data. `run` is that of `call`."""
        free = {n for n, s in run.sites.items() if not (s["is_observed"] or is_enumerated(s))}
        changes = (run.changed_in(self.run(call, seed)) for seed in (1, 2))
        return free.difference(self.values).union(*changes)

    def is_latent(self, site: Message) -> bool:
        return not site["is_observed"] and site["name"] in self.values

    def sharpened(self, call: Call, run: Run) -> tuple["Probe", Run]:
        """A probe that shows small effects, with its run: no weight is zero, or hides its rows."""
        values, generator = dict(self.values), torch.Generator("cpu").manual_seed(0)
        for name, site in run.sites.items():
            if self.is_latent(site) and not site["fn"].support.is_discrete:
                transform = biject_to(site["fn"].support)
                free = transform.inv(site["value"])
                shift = torch.rand(free.shape, generator=generator, device="cpu").to(free) / 10
                values[name] = transform(free.where(free != 0, shift))
        is_wide = run.nbytes <= FLOAT64_BYTES and has_float64(self.device)
        probe = replace(self, values=values, in_float64=is_wide)
        sharp = probe.attempt(call)
        return (self, run) if sharp is None else (probe, sharp)


@dataclass(frozen=True)
class Rows:
    """How a model treats its rows. The sites that are not in `axes` count once.

    Attributes:
        axes: For each site that belongs to the batch, the axis of its rows, if it has one.
        declared: The plates around them that put a factor N/B on them.
        self_scaled: Those that the model scales in inverse proportion to the batch by itself.
        coupled: Those in which a row's score depends on the other rows.
        most_rows: How many rows one call can afford, or 0 if rows cannot be regrouped.
        is_steady: Whether a row scores the same in every call: no dropout, BatchNorm or noise.
    """

    axes: dict[str, int | None]
    declared: tuple[str, ...]
    self_scaled: set[str]
    coupled: set[str]
    most_rows: int
    is_steady: bool

    def scaled(self, call: Call, length: int, total: int, kept: float) -> Call:
        """`call`, with its `length` rows standing for `total`, which are a share `kept` of all."""
        scales = {name: kept if name in self.self_scaled else total / length for name in self.axes}
        return replace(call, scales=scales, unscaled=self.declared)


def likely_axes(site: Message) -> dict[int, int]:
    """Axes that can hold rows, with their lengths: subsampled plates, any plates, or the first."""
    plates, shape = plate_axes(site), full_shape(site)
    declared = [plates[name] for name in declared_plates(site) if name in plates]
    return {axis: shape[axis] for axis in sorted(declared or plates.values()) or [0][: len(shape)]}


def largest_axes(sites: Iterable[Message]) -> dict[int, int]:
    """The `likely_axes` of the site that has the most entries."""
    largest = max(sites, key=lambda site: full_shape(site).numel(), default=None)
    return likely_axes(largest) if largest else {}


def read_rows(
    probe: Probe,
    call: Call,
    run: Run,
    take: Callable[[Tensor], Call],
    length: int,
    varying: Collection[str] = (),
    may_resize: bool = True,
) -> Rows:
    """Read a call of `length` rows, whose run is `run`.

    Args:
        take: Gives the call with other rows, chosen by their places in it.
        varying: Sites that are known to differ from batch to batch.
    """
    probe, run = probe.sharpened(call, run)
    noisy = probe.noisy_sites(call, run)
    unusable = noisy | {name for name, scores in run.scores.items() if scores.isnan().any()}
    rounding = FLOAT64_ROUNDING if probe.in_float64 else ROUNDING

    def runs(*batches: np.ndarray) -> list[Run]:
        found = [probe.attempt(take(torch.from_numpy(rows))) for rows in batches]
        usable = [each for each in found if each and each.sites.keys() == run.sites.keys()]
        return usable if len(usable) == len(batches) else []

    def adds_up(name: str, left: Sequence[Run], right: Sequence[Run], factor: int = 1) -> bool:
        ours = torch.cat([entries(each.terms[name]) for each in left]).sort().values
        theirs = factor * torch.cat([entries(each.terms[name]) for each in right]).sort().values
        # Where each row has scores of its own, none may change. Centring leaves a total alone.
        is_pointwise = len(right) == 1 and len(ours) == len(theirs)
        gap = (ours - theirs).abs().sum() if is_pointwise else (ours.sum() - theirs.sum()).abs()
        tolerance = max(rounding, 8 * torch.finfo(run.scores[name].dtype).eps)
        return name in unusable or bool(gap <= 2 * tolerance * ours.abs().sum())

    # Batches of the same length come first: an index out of range is fatal on an accelerator.
    own, scattered = np.arange(length), np.random.default_rng(0).permutation(length)
    other, is_first_half = np.resize(scattered[: FEW - 1], length), own < length // 2
    mixed = runs(other, np.where(is_first_half, own, other), np.where(is_first_half, other, own))
    reached = set().union(*(run.changed_in(each, unusable) for each in mixed))
    coupled = {name for name in reached if not adds_up(name, [run, mixed[0]], mixed[1:])}
    if not mixed:
        coupled = set(varying) or {name for name, site in run.sites.items() if is_data(site)}

    halves = np.resize(scattered, FEW), scattered[-1:].repeat(FEW)
    small = runs(*halves, np.concatenate(halves)) if may_resize and not coupled else []
    reached = reached.union(*(run.changed_in(each, unusable) for each in small))
    self_scaled = set()
    for name in reached if small else ():
        before, after = (torch.as_tensor(each.scales[name]).max() for each in small[::2])
        is_plain = adds_up(name, small[:2], small[2:])
        if not adds_up(name, small[:2], small[2:], 2):
            coupled |= set() if is_plain else {name}
        elif not is_plain or (after > 0 and math.isclose(before, 2 * after, rel_tol=ROUNDING)):
            self_scaled.add(name)

    axes = {name: _row_axis(name, run, small, length) for name in {*reached, *varying}}
    outside = [run.sites[name] for name in axes if not probe.is_latent(run.sites[name])]
    plates = {p for s in outside for p, axis in plate_axes(s).items() if axis == axes[s["name"]]}
    for name, site in run.sites.items():
        if inside := [axis for plate, axis in plate_axes(site).items() if plate in plates]:
            axes[name] = inside[0]
    axes = {name: axes[name] for name in run.sites if name in axes}
    declared = {p for each in (run, *small) for n in axes for p in declared_plates(each.sites[n])}
    most_rows = 0
    if small and axes and not coupled and axes.keys() <= reached:
        row_bytes = (small[2].nbytes - small[0].nbytes) / FEW / (1 + probe.in_float64)
        if all(a is not None and full_shape(run.sites[n])[a] == length for n, a in axes.items()):
            most_rows = math.ceil(MERGED_BYTES / max(row_bytes, 1))
    is_steady = not (noisy or run.has_dropout or run.has_batchnorm)
    return Rows(axes, (*sorted(declared),), self_scaled, coupled, most_rows, is_steady)


def entries(scores: Tensor) -> Tensor:
    """Scores as a float64 vector, with zero for an enumerated value that the data rule out."""
    return scores.reshape(-1).cpu().double().nan_to_num(math.nan, 0, 0)


def _row_axis(name: str, run: Run, small: Sequence[Run], length: int) -> int | None:
    """The axis that grows with the batch. Failing that, the likely one."""
    shape, likely = full_shape(run.sites[name]), likely_axes(run.sites[name])
    if small:
        shorter, longer = (full_shape(each.sites[name]) for each in small[::2])
        if len(shorter) == len(longer) == len(shape) and shorter != longer:
            grown = [axis for axis in range(len(shape)) if shorter[axis] != longer[axis]]
            return grown[0] if len(grown) == 1 else None
    is_only = len(likely) == 1 and (plate_axes(run.sites[name]) or len(shape) == 1)
    return next((axis for axis, size in likely.items() if size == length or is_only), None)


def _agree(first: Tensor, second: Tensor) -> bool:
    """For scores that only the order of an accelerator's sums could make differ."""
    if first.shape != second.shape:
        return False
    tolerance = 100 * min(torch.finfo(first.dtype).eps, ROUNDING)
    typical = float(first.nan_to_num(0, 0, 0).abs().mean().nan_to_num(0))
    return torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)


@dataclass(frozen=True)
class Cut:
    """The axis of the rows in each argument that holds them, by its place in `Call.arrays()`."""

    axes: Mapping[int, int]

    @classmethod
    def along(cls, call: Call, places: Iterable[int], axis: int, length: int) -> "Cut":
        """The arrays at `places` that have this length: on `axis`, or else on their first such."""
        shapes = [array.shape for array in call.arrays()]
        found = {n: [a for a, size in enumerate(shapes[n]) if size == length] for n in places}
        return cls({n: axis if axis in axes else axes[0] for n, axes in found.items() if axes})

    def length(self, call: Call) -> int:
        """A call in which no argument has rows counts as one."""
        arrays = call.arrays()
        return next((arrays[n].shape[axis] for n, axis in self.axes.items()), 1)

    def take(self, call: Call, rows: Tensor | slice) -> Call:
        def taken(array: Any, axis: int) -> Any:
            if isinstance(rows, slice):
                return array[(*[slice(None)] * axis, rows)]
            if isinstance(array, Tensor):
                return array.index_select(axis, rows.to(array.device))
            part = array.take(rows.numpy(), axis=axis)
            return part.reset_index(drop=True) if hasattr(part, "index") else part

        arrays = enumerate(call.arrays())
        return call.with_arrays(taken(a, self.axes[n]) if n in self.axes else a for n, a in arrays)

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
        arrays = call.arrays()
        return [(arrays[n].shape[:a], arrays[n].shape[a + 1 :]) for n, a in self.axes.items()]

    def _join(self, calls: Sequence[Call]) -> Call:
        if len(calls) == 1:
            return calls[0]
        columns = enumerate(zip(*(call.arrays() for call in calls), strict=True))
        arrays = (torch.cat(p, self.axes[n]) if n in self.axes else p[0] for n, p in columns)
        return calls[0].with_arrays(arrays)


class _Fix(Bind):
    """Also fixes the enumerated latents, and insists that the others keep their size."""

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if not site_is_subsample(msg) and not msg["is_observed"]:
            if name in self.values and self.values[name].numel() != fn.shape().numel():
                raise changed_structure(name)
            if is_enumerated(msg) and fn.has_enumerate_support:
                msg["value"] = fn.enumerate_support()[0]
        super()._pyro_sample(msg)


class _AtRest(ByteCounter):
    has_dropout = has_batchnorm = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if "dropout" in name and func is getattr(functional, name, None):
            self.has_dropout |= bool(kwargs["training"] and kwargs["p"])
            return args[0]
        if func is functional.batch_norm and kwargs["training"]:
            self.has_batchnorm = True
            func, args, kwargs = functional.layer_norm, (args[0], args[0].shape[1:]), None
        return super().__torch_function__(func, types, args, kwargs)

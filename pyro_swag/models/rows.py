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

from ..core.errors import SWAGError
from ..core.linalg import has_float64
from ..core.threads import one_at_a_time
from ..core.validation import unvalidated, validated
from .calls import Call
from .contexts import InFloat64, full_precision, seeded
from .log_joint import Bind, Unread, declared_scale, overall_scale, trace_with
from .observations import full_shape, plate_axes
from .sites import Message, Model, changed_structure, is_data, is_enumerated, sample_sites
from .vectorize import ByteCounter

#: Scores of the same rows in different batches differ by rounding alone: by this share of their
#: size in float32, even in a deep network, and by its square in float64.
ROUNDING = 1e-4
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
        scales: Each site's scale, without its plates' N/B or any factor on the whole model.
        terms: Its log probabilities, masked and multiplied by that scale.
        nbytes: The size of all the tensors that the model computed.
        has_dropout, has_batchnorm: Whether they would have been at work.
    """

    trace: Any
    sites: dict[str, Message]
    scales: dict[str, Tensor | float]
    terms: dict[str, Tensor]
    nbytes: int
    has_dropout: bool
    has_batchnorm: bool

    def check_finite(self) -> None:
        """An enumerated latent is tried at one value only, which the data may well rule out."""
        is_summed = any(map(is_enumerated, self.sites.values()))
        for name, term in self.terms.items():
            if term.isnan().any() or not (is_summed or term.isfinite().all()):
                raise SWAGError(
                    "The model's log density is NaN or infinite at the starting point, in "
                    f"'{name}'. Check the data for NaN and for values outside the likelihood's "
                    "support, or pass init_loc_fn."
                )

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
            terms = {name: _log_prob(site) * scales[name] for name, site in sites.items()}
        return Run(trace, sites, scales, terms, rest.total, rest.has_dropout, rest.has_batchnorm)

    def attempt(self, call: Call) -> Run | None:
        """None if the model does not accept this altered call."""
        try:
            return self.run(call)
        except Exception:  # Models reject a wrong shape with every kind of error.
            return None

    def noisy_sites(self, call: Call, run: Run) -> set[str]:
        """The sites whose score is random at fixed latents and data. `run` is that of `call`."""
        drawn = {name for name, site in run.sites.items() if self.is_drawn(site)}
        return drawn.union(*(run.changed_in(self.run(call, seed)) for seed in (1, 2)))

    def is_latent(self, site: Message) -> bool:
        return not site["is_observed"] and site["name"] in self.values

    def is_drawn(self, site: Message) -> bool:
        return not (site["is_observed"] or self.is_latent(site) or is_enumerated(site))

    def drawn_plates(self, call: Call, run: Run) -> tuple[dict[str, Message], Call]:
        """The plates whose subsample Pyro draws and the model reads; and `call` with no others.

        A model that is handed its batch may declare `subsample_size` for the scale alone.
        """
        drawn, indices = {}, dict(call.indices)
        for name, site in run.trace.nodes.items():
            is_plate = site["type"] == "sample" and site_is_subsample(site)
            if is_plate and (site["fn"].subsample_size or math.inf) < site["fn"].size:
                blind = self.attempt(replace(call, indices={**call.indices, name: None}))
                if blind is None:
                    drawn[name] = site
                elif isinstance(blind.trace.nodes[name]["value"], Unread):
                    indices[name] = None
        return drawn, replace(call, indices=indices) if indices else call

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
        reached: Those of them that follow the arguments in which the rows were looked for.
        declared: The plates around them that put a factor N/B on them.
        self_scaled: Those that the model scales in inverse proportion to the batch by itself.
        coupled: Those in which a row's score depends on the other rows.
        most_rows: How many rows one call can afford, or None if rows cannot be regrouped.
        is_steady: Whether a row scores the same in every call: no dropout, BatchNorm or noise.
    """

    axes: dict[str, int | None]
    reached: set[str]
    declared: tuple[str, ...]
    self_scaled: set[str]
    coupled: set[str]
    most_rows: int | None
    is_steady: bool

    @property
    def misstatement(self) -> str | None:
        """Why batches do not add up to all the rows at once, if they do not."""
        if not self.coupled:
            return None
        return (
            f"In '{min(self.coupled)}', the score of a row depends on the other rows in its batch, "
            "so the batches do not add up to all the data. Compute any means or other statistics "
            "over all the rows beforehand, or pass all the rows at once, without subsampling. If "
            "each batch is a series of its own, pass the list of them by keyword and loop over it."
        )

    def scaled(
        self, call: Call, length: int, total: int, kept: float, weights: Mapping[str, float]
    ) -> Call:
        """`call`, with its `length` rows standing for `total`, which are a share `kept` of all."""
        scales = {
            name: weights.get(name, 1.0) * (kept if name in self.self_scaled else total / length)
            for name in self.axes
        }
        return replace(call, scales=scales, unscaled=self.declared)

    def plate_weights(self, run: Run, shares: Mapping[str, float]) -> dict[str, float]:
        """What the declared plates make each site weigh, if the data hold `shares` of them."""
        return {
            name: 1 / shares[name]
            for name in self.axes
            if any(frame.name in self.declared for frame in run.sites[name]["cond_indep_stack"])
        }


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
    unusable = noisy | {name for name, term in run.terms.items() if term.isnan().any()}
    tolerance = ROUNDING**2 if probe.in_float64 else ROUNDING

    def runs(*batches: np.ndarray) -> list[Run]:
        found = [probe.attempt(take(torch.from_numpy(rows))) for rows in batches]
        usable = [each for each in found if each and each.sites.keys() == run.sites.keys()]
        return usable if len(usable) == len(batches) else []

    def adds_up(name: str, left: Sequence[Run], right: Sequence[Run], factor: int = 1) -> bool:
        return name in unusable or _sums_agree(name, left, right, factor, tolerance)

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
    plates = {
        plate
        for name, axis in axes.items()
        for plate, along in plate_axes(run.sites[name]).items()
        if along == axis and not probe.is_latent(run.sites[name])
    }
    for name, site in run.sites.items():
        if inside := [axis for plate, axis in plate_axes(site).items() if plate in plates]:
            axes[name] = inside[0]
    axes = {name: axes[name] for name in run.sites if name in axes}
    declared = {plate for each in (run, *small) for n in axes for plate in _declared(each.sites[n])}
    is_separable = bool(small and axes and not coupled) and all(
        name in reached and axis is not None and full_shape(run.sites[name])[axis] == length
        for name, axis in axes.items()
    )
    most_rows = None
    if is_separable:
        row_bytes = (small[2].nbytes - small[0].nbytes) / FEW / (1 + probe.in_float64)
        most_rows = max(int(MERGED_BYTES / max(row_bytes, 1)), 1)
    is_steady = not (noisy or run.has_dropout or run.has_batchnorm)
    return Rows(axes, reached, (*sorted(declared),), self_scaled, coupled, most_rows, is_steady)


def _row_axis(name: str, run: Run, small: Sequence[Run], length: int) -> int | None:
    """The axis that grows with the batch. Failing that, a plate's, or else the first."""
    site, shape = run.sites[name], full_shape(run.sites[name])
    if small:
        shorter, longer = (full_shape(each.sites[name]) for each in small[::2])
        if len(shorter) == len(longer) == len(shape) and shorter != longer:
            grown = [axis for axis in range(len(shape)) if shorter[axis] != longer[axis]]
            return grown[0] if len(grown) == 1 else None
    plates = plate_axes(site)
    declared = [plates[plate] for plate in _declared(site) if plate in plates]
    axes = declared or sorted(plates.values()) or [0][: len(shape)]
    only = axes[0] if len(axes) == 1 and (plates or len(shape) == 1) else None
    return next((axis for axis in axes if shape[axis] == length), only)


def _declared(site: Message) -> list[str]:
    return [
        frame.name for frame in site["cond_indep_stack"] if (frame.full_size or 0) > frame.size > 0
    ]


@dataclass(frozen=True)
class Cut:
    """The axis of the rows in each argument that holds them, by its place in `Call.arrays()`."""

    axes: Mapping[int, int]

    @classmethod
    def along(cls, shapes: Mapping[int, Sequence[Any]], length: Any, preferred: int) -> "Cut":
        """Those of `shapes` that have this length: on the preferred axis, or else on the first."""
        found = {
            n: [a for a, size in enumerate(shape) if size == length] for n, shape in shapes.items()
        }
        return cls({n: preferred if preferred in a else a[0] for n, a in found.items() if a})

    def length(self, call: Call) -> int:
        position, axis = next(iter(self.axes.items()))
        return call.arrays()[position].shape[axis]

    def can_join(self, call: Call) -> bool:
        arrays = call.arrays()
        return all(isinstance(arrays[position], Tensor) for position in self.axes)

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
        return calls[0].with_arrays(
            torch.cat(parts, self.axes[n]) if n in self.axes else parts[0] for n, parts in columns
        )


def is_same(first: Any, second: Any) -> bool:
    """Whether two arguments hold the same values. Unknown kinds of object must be identical."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first.shape != second.shape or first.layout != torch.strided:
            return False
        return bool(((first == second) | ((first != first) & (second != second))).all())
    if hasattr(first, "shape"):
        return np.array_equal(first, second)
    return isinstance(first, int | float | str | None) and first == second


def _agree(first: Tensor, second: Tensor) -> bool:
    """For scores that only the order of an accelerator's sums could make differ."""
    if first.shape != second.shape:
        return False
    tolerance = 100 * min(torch.finfo(first.dtype).eps, ROUNDING)
    typical = float(first.nan_to_num(0, 0, 0).abs().mean().nan_to_num(0))
    return torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)


def _sums_agree(
    name: str, left: Sequence[Run], right: Sequence[Run], factor: int, tolerance: float
) -> bool:
    """Whether a site's total over the runs on the left is `factor` times that on the right."""
    terms = [run.terms[name] for run in left] + [-factor * run.terms[name] for run in right]
    tolerance = max(tolerance, 8 * torch.finfo(terms[0].dtype).eps)
    entries = torch.cat([term.reshape(-1) for term in terms]).cpu().double()
    entries = entries.nan_to_num(math.nan, 0, 0)  # An enumerated value may be ruled out.
    return bool(entries.sum().abs() <= tolerance * entries.abs().sum())


def _log_prob(site: Message) -> Tensor:
    if site["mask"] is False:
        return torch.zeros((), device="cpu")
    log_prob = site["fn"].log_prob(site["value"])
    return log_prob.where(site["mask"], 0.0) if isinstance(site["mask"], Tensor) else log_prob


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

"""The trace of a guide or collector, and the directions along which it is read."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..core.errors import NotFittedError, SWAGError
from ..core.moments import RunningMoments
from .arviz_versions import from_groups

#: How many principal directions, standardised ones and random ones are tested. Each one more
#: costs all the tests some power, since their p-values are adjusted for the number.
MAX_PRINCIPAL, NUM_STANDARDISED, NUM_RANDOM = 64, 4, 16


def moments_of(source: Any) -> RunningMoments | None:
    """The accumulator of one guide or collector, or None if it has no snapshot yet."""
    moments = getattr(source, "moments", None)
    if moments is None and getattr(source, "members", None):
        raise SWAGError(
            "The members of a mixture are separate runs, whose weights do not correspond. "
            "Pass one of them, such as mixture.members[0]."
        )
    if not hasattr(source, "moments") or not isinstance(moments, RunningMoments | None):
        raise SWAGError(
            f"{type(source).__name__} keeps no SGD iterates. "
            "Pass an AutoSWAG guide or a SWAG collector."
        )
    return moments if moments is not None and moments.count else None


def uses_iterates(source: Any) -> bool:
    """Whether the width of a guide or collector is that of its iterates, up to a scale."""
    if (report := getattr(source, "report", None)) is None:
        return True
    is_replaced = report.source == "chains" or report.recipe == "svi"
    return not is_replaced and report.calibration in ("none", "held_out")


@dataclass(frozen=True)
class Record:
    """Traced values in float64, a row per snapshot: the coordinates, then any projections.

    Attributes:
        coordinates: The flat index of each leading column.
        trajectories: How many gave snapshots side by side. Their rows come one after the other.
    """

    moments: RunningMoments
    values: np.ndarray
    labels: list[str]
    coordinates: np.ndarray
    trajectories: int

    @classmethod
    def of(cls, source: Any) -> "Record":
        if (moments := moments_of(source)) is None:
            raise NotFittedError("No snapshot has been collected yet. Fit or collect first.")
        trace, layout = moments.trace, moments.layout
        labels = [layout.label(index) for index in trace.coordinates.tolist()]
        firsts = trace.projection_index[:, 0].tolist()
        labels += [f"projection {number} of {layout.name_at(i)}" for number, i in enumerate(firsts)]
        # Trajectories give their snapshots in turn, and a thinned trace holds only some of them.
        count = getattr(getattr(source, "report", None), "trajectories", 1)
        values = trace.values().double().numpy()
        count = min(count // math.gcd(count, trace.stride), len(values))
        rounds = values[: len(values) // count * count].reshape(-1, count, len(labels))
        values = rounds.swapaxes(0, 1).reshape(-1, len(labels))
        return cls(moments, values, labels, trace.coordinates.cpu().numpy(), count)

    @property
    def snapshot_numbers(self) -> np.ndarray:
        return np.arange(len(self.values)) * self.moments.trace.stride

    @property
    def rounding(self) -> np.ndarray:
        """The spread that rounding alone could give each column."""
        return 2 * torch.finfo(self.moments.mean.dtype).eps * np.abs(self.values).max(0)

    def moving(self, start: int = 0) -> "Record":
        """The record from row `start` on, without its frozen columns."""
        kept = _spread(self.values[start:]) > self.rounding
        labels = [label for label, keep in zip(self.labels, kept, strict=True) if keep]
        coordinates = self.coordinates[kept[: len(self.coordinates)]]
        values = self.values[start:, kept]
        return replace(self, values=values, labels=labels, coordinates=coordinates)

    def is_still(self, start: int = 0) -> bool:
        """Whether, from row `start` on, nothing moves by more than the weights' rounding."""
        floor = np.maximum(self.rounding, np.median(self.rounding))
        return bool((_spread(self.values[start:]) <= floor).all())

    def centred_coordinates(self) -> np.ndarray:
        values = self.values[:, : len(self.coordinates)]
        return values - values.mean(0)

    def decorrelated(self) -> np.ndarray | None:
        """The iterates in a basis where their steps are white; None if too few to find it.

        Steps hardly depend on slow movement, so this basis does not select for it by chance.
        """
        count, size = self.values.shape
        if not 1 < size <= count / 3:
            return None
        centred, steps = self.values - self.values.mean(0), np.diff(self.values, axis=0)
        scale = steps.std(0) + self.rounding
        axes = principal_axes(steps / scale, self.rounding / scale) / scale[:, None]
        return centred @ axes / np.sqrt(np.square(steps @ axes).mean(0)) if axes.size else None


def _spread(values: np.ndarray) -> np.ndarray:
    # The mean of many equal numbers is not exactly that number; the mean of zeros is.
    return (values - values[0]).std(0)


def iterates_to_arviz(source: Any) -> Any:
    """The recorded snapshots of a guide or collector, as ArviZ draws: a chain for each trajectory.

    Up to 512 values, the posterior group has a variable for each tensor or site, a guide's in
    unconstrained space. A larger model has two: ``coordinates`` and ``projections``, labelled by
    the weights they come from. Draws are numbered by snapshot, and are not independent.
    """
    record = Record.of(source)
    moments, values = record.moments, np.stack(np.split(record.values, record.trajectories))
    coords: dict[str, Any] = {"draw": record.snapshot_numbers[: values.shape[1]]}
    variables, dims, split = {}, {}, len(record.coordinates)
    if moments.trace.is_whole:
        named = moments.layout.unflatten(torch.from_numpy(values))
        variables = {name: part.numpy() for name, part in named.items() if part.numel()}
    else:
        for dim, columns in {"coordinate": slice(split), "projection": slice(split, None)}.items():
            variables[f"{dim}s"] = values[..., columns]
            dims[f"{dim}s"], coords[dim] = [dim], record.labels[columns]
    attrs = {"draws": "SGD iterates", "snapshots": moments.count, "stride": moments.trace.stride}
    return from_groups({"posterior": variables}, {"posterior": dims}, coords, attrs)


@dataclass(frozen=True)
class Directions:
    """Linear functions of a record's columns.

    Attributes:
        weights: One column per direction.
        series: The iterates along each, with zero mean and unit variance.
        kinds: ``"coordinate"``, ``"projection"``, ``"principal"`` or ``"random"``.
    """

    weights: np.ndarray
    series: np.ndarray
    labels: list[str]
    kinds: np.ndarray

    @classmethod
    def of(cls, record: Record) -> "Directions":
        """Each column, the principal directions and random ones. No column may be frozen."""
        centred = record.values - record.values.mean(0)
        size, scale = centred.shape[1], centred.std(0)
        principal = principal_axes(centred, record.rounding)[:, :MAX_PRINCIPAL]
        # Weights on different scales hide shared movement from the plain principal directions.
        standardised = principal_axes(centred / scale, record.rounding / scale)
        standardised = standardised[:, :NUM_STANDARDISED] / scale[:, None]
        random = np.random.default_rng(0).normal(size=(size, NUM_RANDOM)) / scale[:, None]
        labels = list(record.labels)
        kinds = ["coordinate" if i < len(record.coordinates) else "projection" for i in range(size)]
        for kind, name, block in [
            ("principal", "principal direction", principal),
            ("principal", "standardised principal direction", standardised),
            ("random", "random direction", random),
        ]:
            labels += [f"{name} {number + 1}" for number in range(block.shape[1])]
            kinds += [kind] * block.shape[1]
        weights = np.hstack([np.eye(size), principal, standardised, random])
        return cls(weights, standardise(centred @ weights), labels, np.array(kinds))


def standardise(series: np.ndarray) -> np.ndarray:
    centred = series - series.mean(0)
    return centred / np.maximum(centred.std(0), np.finfo(float).tiny)


def principal_axes(centred: np.ndarray, rounding: np.ndarray | float = 0.0) -> np.ndarray:
    """Unit columns by falling variance, without those that hold only rounding error."""
    _, singular, axes = np.linalg.svd(centred, full_matrices=False)
    floor = np.maximum(np.linalg.norm(axes * rounding, axis=1), 1e-12 * singular[0])
    return axes[singular / len(centred) ** 0.5 > floor].T


def lag_one(series: np.ndarray) -> np.ndarray:
    """The lag-one autocorrelation of each centred column."""
    energy = np.maximum(np.square(series).sum(0), np.finfo(float).tiny)
    return (series[1:] * series[:-1]).sum(0) / energy

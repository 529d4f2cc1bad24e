"""The trace of a guide or collector, and the directions along which it is read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..core.errors import NotFittedError, SWAGError
from ..core.estimators import PUBLISHED_SCALES
from ..core.moments import RunningMoments
from .arviz_versions import from_groups


def moments_of(source: Any) -> RunningMoments | None:
    """The accumulator of one guide or collector, or None if it has no snapshot yet."""
    if hasattr(source, "members"):
        raise SWAGError(
            "The members of a mixture are separate runs, whose weights do not correspond. "
            "Pass one of them, such as mixture.members[0]."
        )
    moments = getattr(source, "moments", NotImplemented)
    if not isinstance(moments, RunningMoments | None):
        raise SWAGError(
            f"{type(source).__name__} keeps no SGD iterates. "
            "Pass an AutoSWAG guide or a SWAG collector."
        )
    return moments if moments is not None and moments.count else None


def uses_iterates(source: Any) -> bool:
    """Whether the width of a guide or collector is that of its iterates, up to a scale."""
    report = getattr(source, "report", None)
    if report is None:
        return True
    if report.source == "chains" or report.recipe == "svi":
        return False
    return report.calibration not in ("dense", "subspace")


def collected_moments(source: Any) -> RunningMoments:
    moments = moments_of(source)
    if moments is None:
        raise NotFittedError("No snapshot has been collected yet. Fit or collect first.")
    return moments


@dataclass(frozen=True)
class Record:
    """Traced values in float64, a row per snapshot: the coordinates, then any projections.

    Attributes:
        coordinates: The flat index of each leading column.
        stride: How many snapshots lie between rows.
        eps: The relative rounding error of the type that the values were collected in.
    """

    values: np.ndarray
    labels: list[str]
    coordinates: np.ndarray
    stride: int
    eps: float

    @classmethod
    def of(cls, moments: RunningMoments) -> "Record":
        trace, layout = moments.trace, moments.layout
        values = trace.values()
        labels = [layout.label(index) for index in trace.coordinates.tolist()]
        labels += [
            f"projection {number} of {layout.name_at(index)}"
            for number, index in enumerate(trace.projection_index[:, 0].tolist())
        ]
        coordinates = trace.coordinates.cpu().numpy()
        eps = torch.finfo(values.dtype).eps
        return cls(values.double().numpy(), labels, coordinates, trace.stride, eps)

    @property
    def snapshot_numbers(self) -> np.ndarray:
        return np.arange(len(self.values)) * self.stride

    @property
    def rounding(self) -> np.ndarray:
        """The spread that rounding alone could give each column."""
        return 2 * self.eps * np.abs(self.values).max(0)

    def moving(self) -> "Record":
        """The record without its frozen columns."""
        kept = _spread(self.values) > self.rounding
        return Record(
            self.values[:, kept],
            [label for label, keep in zip(self.labels, kept, strict=True) if keep],
            self.coordinates[kept[: len(self.coordinates)]],
            self.stride,
            self.eps,
        )

    def is_still(self, start: int = 0) -> bool:
        """Whether, from row `start` on, nothing moves by more than the weights' rounding."""
        floor = np.maximum(self.rounding, np.median(self.rounding))
        return bool((_spread(self.values[start:]) <= floor).all())


def iterates_to_arviz(source: Any) -> Any:
    """The recorded snapshots of a guide or collector, as one chain of ArviZ draws.

    Up to 512 values, the posterior group has a variable for each tensor or site, a guide's in
    unconstrained space. A larger model has two: ``coordinates`` and ``projections``, labelled by
    the weights they come from. Draws are numbered by snapshot, and are not independent.
    """
    moments = collected_moments(source)
    record = Record.of(moments)
    coords: dict[str, Any] = {"draw": record.snapshot_numbers}
    dims = {}
    if moments.trace.is_whole:
        named = moments.layout.unflatten(torch.from_numpy(record.values)[None])
        variables = {name: values.numpy() for name, values in named.items() if values.numel()}
    else:
        variables, split = {}, len(record.coordinates)
        for dim, columns in {"coordinate": slice(split), "projection": slice(split, None)}.items():
            variables[f"{dim}s"] = record.values[None, :, columns]
            dims[f"{dim}s"], coords[dim] = [dim], record.labels[columns]
    attrs = {"draws": "SGD iterates", "snapshots": moments.count, "stride": record.stride}
    return from_groups({"posterior": variables}, coords=coords, dims=dims, attrs=attrs)


def _spread(values: np.ndarray) -> np.ndarray:
    # The mean of many equal numbers is not exactly that number; the mean of zeros is.
    return (values - values[0]).std(0)


#: How many principal directions, standardised ones and random ones are tested. Each one more
#: costs all the tests some power, since their p-values are adjusted for the number.
MAX_PRINCIPAL, NUM_STANDARDISED, NUM_RANDOM = 64, 4, 16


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

    @property
    def leading(self) -> np.ndarray:
        """Marks the first principal direction of each kind."""
        return np.array([label.endswith("principal direction 1") for label in self.labels])


def standardise(series: np.ndarray) -> np.ndarray:
    centred = series - series.mean(0)
    return centred / np.maximum(centred.std(0), np.finfo(float).tiny)


def principal_axes(centred: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Unit columns by falling variance, without those that hold only rounding error."""
    _, singular, axes = np.linalg.svd(centred, full_matrices=False)
    floor = np.maximum(np.linalg.norm(axes * rounding, axis=1), 1e-12 * singular[0])
    return axes[singular / len(centred) ** 0.5 > floor].T


def decorrelated(record: Record) -> np.ndarray | None:
    """The iterates in a basis where their steps are white; None if they are too few to find it.

    Steps hardly depend on slow movement, so this basis does not select for it by chance.
    """
    count, size = record.values.shape
    if not 1 < size <= count / 3:
        return None
    centred = record.values - record.values.mean(0)
    steps = np.diff(centred, axis=0)
    scale = steps.std(0) + record.rounding
    axes = principal_axes(steps / scale, record.rounding / scale) / scale[:, None]
    if not axes.size:
        return None
    return centred @ axes / np.sqrt(np.square(steps @ axes).mean(0))


def lag_one(series: np.ndarray) -> np.ndarray:
    """The lag-one autocorrelation of each centred column."""
    energy = np.maximum(np.square(series).sum(0), np.finfo(float).tiny)
    return (series[1:] * series[:-1]).sum(0) / energy


_NORMAL_95 = 1.959964


def later_coverage(record: Record, weights: np.ndarray, rank: int) -> np.ndarray:
    """Fit SWAG to the first half; along each direction, its 95% interval's share of the rest."""
    early, late = np.array_split(record.values, 2)
    means = early.cumsum(0) / np.arange(1, len(early) + 1)[:, None]
    deviations = (early - means)[-rank:]
    diagonal_scale, low_rank_scale = PUBLISHED_SCALES["swag"]
    diagonal = early.var(0) @ np.square(weights)
    low_rank = np.square(deviations @ weights).sum(0) / max(len(deviations) - 1, 1)
    width = _NORMAL_95 * np.sqrt(diagonal_scale * diagonal + low_rank_scale * low_rank)
    return (np.abs((late - means[-1]) @ weights) <= width).mean(0)


def spectrum(record: Record) -> np.ndarray:
    """The share of the traced coordinates' variance along each of their principal directions."""
    variances = np.linalg.svd(_centred_coordinates(record), compute_uv=False) ** 2
    return variances[: len(record.values) - 1] / variances.sum()


def variance_captured(record: Record, moments: RunningMoments) -> float:
    """The share of the traced coordinates' variance in the span of the stored deviations."""
    from scipy.linalg import orth

    centred = _centred_coordinates(record)
    rows = moments.rows[:, record.coordinates.tolist()].cpu().double().numpy()
    return float(np.square(centred @ orth(rows.T)).sum() / np.square(centred).sum())


def _centred_coordinates(record: Record) -> np.ndarray:
    values = record.values[:, : len(record.coordinates)]
    return values - values.mean(0)

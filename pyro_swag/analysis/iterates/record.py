"""The trace of a guide or collector, as labelled arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.errors import NotFittedError, SWAGError
from ...core.moments import RunningMoments
from ..arviz_versions import from_groups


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

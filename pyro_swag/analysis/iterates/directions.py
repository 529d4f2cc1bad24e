"""The directions along which iterates are tested."""

from dataclasses import dataclass

import numpy as np

from .record import Record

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

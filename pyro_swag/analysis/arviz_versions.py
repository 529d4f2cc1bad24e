"""Every call that differs between ArviZ 0.23 and ArviZ 1.x."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import SWAGError, import_arviz

Dims = Mapping[str, Sequence[str | None]]

_SAMPLE_DIMS = ("chain", "draw")


def uses_datatree() -> bool:
    """Whether the installed ArviZ keeps results in an `xarray.DataTree`, as 1.x does."""
    return not import_arviz().__version__.startswith("0.")


def from_groups(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Dims | None = None,
    attrs: Mapping[str, Any] | None = None,
    group_dims: Mapping[str, Dims] | None = None,
) -> Any:
    """The installed ArviZ's own container, without copying the arrays.

    Args:
        groups: Arrays by group and variable. They lead with (chain, draw), except in groups whose
            name ends in ``_data``. Empty groups are left out. netCDF forbids a slash in a name,
            so it becomes a dot.
        coords: Labels by dimension. A predictions group takes only those that fit its lengths.
        dims: Names, by variable, of the dimensions after (chain, draw). None, or a short list,
            leaves ArviZ's default name. A log-likelihood drops the names of event dimensions.
        attrs: Set on every group.
        group_dims: Overrides `dims`, by group and variable.
    """
    import xarray

    datasets = {
        group: _dataset(
            group, arrays, {**(dims or {}), **(group_dims or {}).get(group, {})}, coords or {}
        ).assign_attrs(_storable(attrs or {}))
        for group, arrays in groups.items()
        if arrays
    }
    if uses_datatree():
        return xarray.DataTree.from_dict(datasets)
    return import_arviz().InferenceData(**datasets)


def pointwise_loo(log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's PSIS-LOO density and Pareto k̂, given independent draws down the rows."""
    result = _loo(log_likelihood)
    return np.asarray(result["elpd_i" if uses_datatree() else "loo_i"]), np.asarray(result.pareto_k)


def stacking_weights(densities: np.ndarray) -> np.ndarray:
    """The weights of the best mixture of methods, given their LOO densities as (methods, rows)."""
    import xarray

    arviz = import_arviz()
    # ArviZ's result has no public constructor, so a small one is filled in with the densities.
    template, results = _loo(-np.square(np.linspace([0, 1], [1, 3], 100))), {}
    # A shift that the methods share changes no weight, and keeps the exponentials in range.
    for number, row in enumerate(densities - densities.max(0)):
        values = (row.sum(), xarray.DataArray(row))
        if uses_datatree():
            results[f"{number}"] = replace(template, elpd=values[0], elpd_i=values[1])
        else:
            fields = {**template.to_dict(), "elpd_loo": values[0], "loo_i": values[1]}
            results[f"{number}"] = type(template)(list(fields.values()), list(fields))
    with warnings.catch_warnings(action="ignore"):  # They are about columns that are not used.
        weights = arviz.compare(results, method="stacking")["weight"][list(results)]
    weights = weights.to_numpy(float).clip(0)
    return weights / weights.sum()


def _loo(log_likelihood: np.ndarray) -> Any:
    data = from_groups({"log_likelihood": {"rows": log_likelihood[None]}})
    scale = {} if uses_datatree() else {"scale": "log"}
    with warnings.catch_warnings(action="ignore"):  # A large k̂ is for the caller to report.
        return import_arviz().loo(data, pointwise=True, reff=1.0, **scale)


def split_rhat(series: np.ndarray) -> np.ndarray:
    """Rank-normalised split R-hat of each column of one run.

    ArviZ refuses a single chain, so the halves go in as two chains, which it halves again.
    """
    arviz = import_arviz()
    half = len(series) // 2
    with np.errstate(divide="ignore", invalid="ignore"):  # A column can be constant in a part.
        return np.asarray(arviz.rhat(_as_chains(np.stack([series[:half], series[-half:]])))["x"])


def bulk_ess(series: np.ndarray) -> np.ndarray:
    """The bulk effective sample size of each column of one run."""
    arviz = import_arviz()
    return np.asarray(arviz.ess(_as_chains(series[None]), method="bulk")["x"])


def autocorrelation(series: np.ndarray) -> np.ndarray:
    """The autocorrelation of each column of one run, with lags down the rows."""
    arviz = import_arviz()
    if uses_datatree():
        from arviz_stats.base import array_stats

        return array_stats.autocorr(series.T).T
    return arviz.autocorr(series.T).T


def _as_chains(values: np.ndarray) -> Any:
    import xarray

    return xarray.Dataset({"x": ((*_SAMPLE_DIMS, "column"), values)})


def _dataset(
    group: str, arrays: Mapping[str, np.ndarray], dims: Dims, coords: Mapping[str, Any]
) -> Any:
    import xarray

    variables: dict[str, tuple[list[str], np.ndarray]] = {}
    lengths: dict[str, tuple[int, str]] = {}
    for name, values in arrays.items():
        values = np.asarray(values)
        names = _dimension_names(group, name, values.ndim, dims.get(name, ()))
        for dim, length in zip(names, values.shape, strict=True):
            first_length, first_name = lengths.setdefault(dim, (length, name))
            if length != first_length:
                raise SWAGError(
                    f"In {group}, dimension '{dim}' has length {first_length} in '{first_name}' "
                    f"and {length} in '{name}'. Give them different names with dims=."
                )
        if _legal(name) in variables:
            raise SWAGError(f"Two variables would be exported as '{_legal(name)}'. Rename one.")
        variables[_legal(name)] = (names, values)

    given = {_legal(dim): labels for dim, labels in coords.items()}
    labels = {}
    for dim, (length, name) in lengths.items():
        fits = dim in given and len(given[dim]) == length
        if dim in given and not fits and not group.startswith("predictions"):
            raise SWAGError(
                f"coords has {len(given[dim])} labels for '{dim}', but '{name}' in {group} has "
                f"{length} entries along it."
            )
        labels[dim] = (dim, np.asarray(given[dim]) if fits else np.arange(length))
    return xarray.Dataset(variables, labels, {"inference_library": "pyro_swag"})


def _dimension_names(group: str, name: str, rank: int, given: Sequence[str | None]) -> list[str]:
    leading = () if group.endswith("_data") else _SAMPLE_DIMS
    count = rank - len(leading)
    named = [given] if isinstance(given, str) else list(given)
    if len(named) > count and group != "log_likelihood":
        raise SWAGError(f"dims names {len(named)} dimensions for '{name}', which has {count}.")
    padded = [*named, *[None] * count][:count]
    return [*leading, *(_legal(dim or f"{name}_dim_{axis}") for axis, dim in enumerate(padded))]


def _legal(name: str) -> str:
    return name.replace("/", ".")


def _storable(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """netCDF has neither booleans nor None."""
    return {k: int(v) if isinstance(v, bool) else v for k, v in attrs.items() if v is not None}

"""Every call that differs between ArviZ 0.23 and ArviZ 1.x."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import SWAGError

Dims = Mapping[str, Sequence[str | None]]

_SAMPLE_DIMS = ("chain", "draw")


def uses_datatree() -> bool:
    """Whether the installed ArviZ keeps results in an `xarray.DataTree`, as 1.x does."""
    import arviz

    return not arviz.__version__.startswith("0.")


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
    import arviz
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
    return arviz.InferenceData(**datasets)


def group_names(data: Any) -> list[str]:
    """The groups in either container."""
    return list(data.children if uses_datatree() else data.groups())


def loo(data: Any, var_name: str | None = None) -> tuple[float, float, np.ndarray]:
    """PSIS-LOO of independent draws: the elpd, its standard error and each point's Pareto k."""
    import arviz

    if uses_datatree():
        result = arviz.loo(data, var_name=var_name, pointwise=True, reff=1.0)
        elpd = result.elpd
    else:
        result = arviz.loo(data, var_name=var_name, pointwise=True, reff=1.0, scale="log")
        elpd = result.elpd_loo
    return float(elpd), float(result.se), np.asarray(result.pareto_k)


def split_rhat(series: np.ndarray) -> np.ndarray:
    """Rank-normalised split R-hat of each column of one run.

    ArviZ refuses a single chain, so the halves go in as two chains, which it halves again.
    """
    import arviz

    half = len(series) // 2
    with np.errstate(divide="ignore", invalid="ignore"):  # A column can be constant in a part.
        return np.asarray(arviz.rhat(_as_chains(np.stack([series[:half], series[-half:]])))["x"])


def bulk_ess(series: np.ndarray) -> np.ndarray:
    """The bulk effective sample size of each column of one run."""
    import arviz

    return np.asarray(arviz.ess(_as_chains(series[None]), method="bulk")["x"])


def autocorrelation(series: np.ndarray) -> np.ndarray:
    """The autocorrelation of each column of one run, with lags down the rows."""
    import arviz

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

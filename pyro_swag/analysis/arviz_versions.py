"""Every call that differs between ArviZ 0.23 and ArviZ 1.x."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import SWAGError, import_arviz

Dims = Mapping[str, Sequence[str | None]]


def uses_datatree() -> bool:
    """Whether the installed ArviZ keeps results in an `xarray.DataTree`, as 1.x does."""
    return not import_arviz().__version__.startswith("0.")


def from_groups(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Dims],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any],
) -> Any:
    """The installed ArviZ's own container, without copying the arrays.

    Args:
        groups: Arrays by group and variable. They lead with (chain, draw), except in
            observed_data. Empty groups are left out.
        dims: By group and variable, names for the other dimensions. None, or a short list, leaves
            ArviZ's default name. A log-likelihood drops the names of event dimensions.
        coords: Labels by dimension. The predictions group takes only those that fit its lengths.
        attrs: Set on every group.
    """
    import xarray

    present = filter(groups.get, groups)
    datasets = {g: _dataset(g, groups[g], dims[g], coords).assign_attrs(attrs) for g in present}
    if uses_datatree():
        return xarray.DataTree.from_dict(datasets)
    return import_arviz().InferenceData(**datasets)


def _dataset(
    group: str, arrays: Mapping[str, np.ndarray], dims: Dims, coords: Mapping[str, Any]
) -> Any:
    import xarray

    leading = [] if group == "observed_data" else ["chain", "draw"]
    variables: dict[str, tuple[list[str], np.ndarray]] = {}
    for name, values in arrays.items():
        given, count = dims.get(name, ()), values.ndim - len(leading)
        given = [given] if isinstance(given, str) else given
        if len(given) > count and group != "log_likelihood":
            raise SWAGError(f"dims names {len(given)} dimensions for '{name}', which has {count}.")
        if _legal(name) in variables:
            raise SWAGError(f"Two variables would be exported as '{_legal(name)}'. Rename one.")
        padded = enumerate([*given, *[None] * count][:count])
        own = [_legal(dim or f"{name}_dim_{number}") for number, dim in padded]
        variables[_legal(name)] = leading + own, values
    try:
        dataset = xarray.Dataset(variables, attrs={"inference_library": "pyro_swag"})
    except ValueError as error:
        raise SWAGError(f"In {group}: {error}. Give them different names with dims=.") from error
    labels, chosen = {}, {_legal(dim): np.asarray(each) for dim, each in coords.items()}
    for dim, length in dataset.sizes.items():
        found = chosen.get(str(dim), np.arange(length))
        if len(found) != length and group != "predictions":
            raise SWAGError(
                f"coords has {len(found)} labels for '{dim}', and {group} has {length}."
            )
        labels[dim] = found if len(found) == length else np.arange(length)
    return dataset.assign_coords(labels)


def _legal(name: str) -> str:
    """netCDF forbids a slash in a name."""
    return name.replace("/", ".")


def pointwise_loo(log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's PSIS-LOO density and Pareto k̂, given independent draws down the rows."""
    result = _loo(log_likelihood)
    return np.asarray(result["elpd_i" if uses_datatree() else "loo_i"]), np.asarray(result.pareto_k)


def stacking_weights(densities: np.ndarray) -> np.ndarray:
    """The weights of the best mixture of methods, given their LOO densities as (methods, rows)."""
    import xarray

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
        weights = import_arviz().compare(results, method="stacking")["weight"][list(results)]
    weights = weights.to_numpy(float).clip(0)
    return weights / weights.sum()


def _loo(log_likelihood: np.ndarray) -> Any:
    group = "log_likelihood"
    data = from_groups({group: {"rows": log_likelihood[None]}}, {group: {}}, {}, {})
    scale = {} if uses_datatree() else {"scale": "log"}
    with warnings.catch_warnings(action="ignore"):  # A large k̂ is for the caller to report.
        return import_arviz().loo(data, pointwise=True, reff=1.0, **scale)

"""A table of each latent's mean, sd and interval, through ArviZ."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..core.errors import SWAGError
from ..core.linalg import working_dtype
from ..models.contexts import seeded
from ..models.sites import Latents

if TYPE_CHECKING:
    from pandas import DataFrame

_DRAWS, _DRAWN_ELEMENTS = 4000, 1 << 24
_MOST_ROWS = 20_000


def summarise(
    posterior: Any, latents: Latents, sites: Sequence[str] | None, suspects: Collection[str]
) -> "DataFrame":
    """ArviZ's statistics of repeatable draws, with a column that marks the suspect sites."""
    names = list(latents.sites if sites is None else sites)
    for name in set(names) - set(latents.sites):
        raise SWAGError(f"The guide has no site '{name}'. Its sites are {list(latents.sites)}.")
    if (rows := sum(latents.sites[name].value.numel() for name in names)) > _MOST_ROWS:
        raise SWAGError(f"The table would have {rows:,} rows. Name fewer sites, with sites=[...].")
    step, parts = max(1, _DRAWN_ELEMENTS // latents.layout.size), []
    with seeded(0, posterior.mean.device):
        for start in range(0, _DRAWS, step):
            drawn = latents.constrain(posterior.sample((min(step, _DRAWS - start),)))
            parts.append([drawn[name].clone() for name in names])
    draws = dict(zip(names, map(torch.cat, zip(*parts, strict=True)), strict=True))

    import arviz
    import pandas
    import xarray

    tables = []
    for name, values in draws.items():
        dims = ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.dim() - 1))]
        array = values[None].to("cpu", working_dtype(values.dtype)).numpy()
        coords = {dim: range(size) for dim, size in zip(dims, array.shape, strict=True)}
        dataset = xarray.Dataset({name: (dims, array)}, coords)
        table = arviz.summary(dataset, kind="stats", round_to="none")
        tables.append(pandas.DataFrame(table).assign(suspect=name in suspects))
    return pandas.concat(tables)

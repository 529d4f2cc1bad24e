"""Which entries of a site count, however they were masked."""

from typing import Any

import torch
from pyro import distributions as dist
from torch import Tensor

from ..core.private import mask_of
from .sites import Message, is_data, is_derived, is_factor, sample_sites, scored_shape


def full_shape(site: Message) -> torch.Size:
    """The shape of a site's entries: its value's, broadcast against its distribution."""
    if is_derived(site):
        return torch.as_tensor(site["value"]).shape
    shape = scored_shape(site)
    if is_factor(site) or not site["fn"].event_shape:
        return shape
    return shape + site["value"].shape[-len(site["fn"].event_shape) :]


def counted_entries(site: Message) -> Tensor:
    """Which entries, in `full_shape`, are not masked. A weight of zero counts as a mask."""
    fn = site["fn"]
    event_dim = len(fn.event_shape)
    found = [(site["mask"], event_dim)]
    if isinstance(site["scale"], Tensor):
        found.append((site["scale"] != 0, event_dim))
    while fn is not None:
        if isinstance(fn, dist.MaskedDistribution):
            found.append((mask_of(fn), len(fn.event_shape)))
        elif isinstance(fn, dist.NanMaskedNormal | dist.NanMaskedMultivariateNormal):
            found.append((site["value"].isfinite(), 0))
        fn = getattr(fn, "base_dist", None)
    unit = is_factor(site)  # Its one event dimension is empty, and not part of its shape.
    counted = torch.ones(full_shape(site), dtype=torch.bool, device=site["value"].device)
    for mask, depth in found:
        if isinstance(mask, Tensor):
            mask = mask[(..., *[None] * (depth - unit))]
        counted = counted if mask is None else counted & mask
    return counted


def counted(site: Message) -> Tensor:
    """Which log probabilities, in `scored_shape`, come from an entry that is not masked."""
    return counted_entries(site).reshape(*scored_shape(site), -1).any(-1)


def log_likelihood(site: Message) -> Tensor:
    """Pointwise and unscaled; zero where masked."""
    return site["fn"].log_prob(site["value"]).where(counted(site), 0.0)


def held_out_terms(trace: Any) -> Tensor:
    """The unscaled log-likelihoods of all the observations that count, as a vector."""
    sites = filter(is_data, sample_sites(trace))
    return torch.cat([log_likelihood(site)[counted(site)].reshape(-1) for site in sites])


def declared_plates(site: Message) -> dict[str, float]:
    """The subsampled plates around a site, each with the share that it holds of its rows."""
    frames = site["cond_indep_stack"]
    return {f.name: f.size / f.full_size for f in frames if (f.full_size or 0) > f.size > 0}


def plate_axes(site: Message) -> dict[str, int]:
    """The axis of `full_shape` along which each of the site's vectorised plates runs."""
    shape = full_shape(site)
    frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
    batch_dim = len(shape) - len(site["fn"].event_shape) + is_factor(site)
    if is_derived(site) and batch_dim == 0:
        # By default pyro.deterministic counts its plates' dimensions as event dimensions.
        batch_dim = min(len(shape), -min((frame.dim for frame in frames), default=0))
    axes = {frame.name: batch_dim + frame.dim for frame in frames}
    return {
        frame.name: axes[frame.name]
        for frame in frames
        if axes[frame.name] >= 0 and frame.size in (-1, shape[axes[frame.name]])
    }

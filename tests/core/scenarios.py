"""Trajectories, and the estimator's definition written out densely in float64."""

import pytest
import torch
from hypothesis import settings

from pyro_swag.core.layout import FlatLayout
from pyro_swag.core.moments import RunningMoments

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def trajectory(count, size, seed=0, dtype=torch.float64):
    """Correlated snapshots, one a row."""
    generator = rng(seed)
    noise = torch.randn(count, size, generator=generator, dtype=torch.float64)
    shared = torch.randn(count, 1, generator=generator, dtype=torch.float64)
    return (noise + shared + torch.arange(size)).to(dtype)


def accumulate(snapshots, rank, **options):
    moments = RunningMoments(FlatLayout({"w": snapshots.shape[1:]}), rank, **options)
    for snapshot in snapshots:
        moments.update([snapshot])
    return moments


def dense_parts(snapshots, rank):
    """The mean, diag(v) and DDᵀ/(K−1)."""
    snapshots = snapshots.double()
    deviations = [snapshots[i] - snapshots[: i + 1].mean(0) for i in range(len(snapshots))]
    kept = torch.stack(deviations[-rank:])
    low_rank = kept.T @ kept / max(len(kept) - 1, 1)
    return snapshots.mean(0), snapshots.var(0, correction=0).diag(), low_rank


def assert_gaussian(draws, mean, covariance):
    """The draws' mean and covariance are within five standard errors of these."""
    draws, variance = draws.double(), covariance.diagonal()
    assert ((draws.mean(0) - mean).abs() < 5 * (variance / len(draws)).sqrt()).all()
    error = ((variance.outer(variance) + covariance.square()) / len(draws)).sqrt()
    assert ((draws.T.cov() - covariance).abs() < 5 * error).all()

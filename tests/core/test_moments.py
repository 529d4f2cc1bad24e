import copy
import pickle
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_swag.core.errors import DivergenceError, StateError, SWAGError, TooLargeError
from pyro_swag.core.layout import FlatLayout
from pyro_swag.core.moments import RunningMoments
from tests.core.scenarios import accumulate, dense_parts, rng, seeded, trajectory


def low_rank(moments):
    rows = moments.rows.double()
    return moments.row_weight * rows.T @ rows


def assert_identical(one, other):
    assert one.count == other.count
    for name in ("mean", "squares", "rows"):
        assert torch.equal(getattr(one, name), getattr(other, name))


@seeded
@given(st.integers(1, 12), st.integers(1, 6), st.integers(1, 8), st.integers(0, 99))
def test_matches_the_dense_definition(count, size, rank, seed):
    snapshots = trajectory(count, size, seed)
    moments = accumulate(snapshots, rank)
    mean, diagonal, expected = dense_parts(snapshots, rank)
    assert_close(moments.mean, mean)
    assert_close(moments.variance, diagonal.diagonal())
    assert_close(low_rank(moments), expected)
    assert_close(torch.stack([*moments.snapshots()]), snapshots[-rank:].flip(0))


@seeded
@given(st.integers(0, 9), st.integers(1, 9), st.integers(1, 4), st.booleans(), st.booleans())
def test_resuming_changes_no_bit(before, after, rank, sketch, half):
    snapshots = trajectory(before + after, 7, dtype=torch.float32)
    storage = {"deviation_dtype": torch.bfloat16 if half else None}
    first = accumulate(snapshots[:before], rank, sketch=sketch, **storage)
    whole = accumulate(snapshots, rank, sketch=sketch, **storage)
    restored = RunningMoments.from_state(first.state(), **storage)
    for resumed in (restored, pickle.loads(pickle.dumps(first)), copy.deepcopy(first), first):
        for snapshot in snapshots[before:]:
            resumed.update([snapshot])
        assert_identical(resumed, whole)


def test_small_spread_around_a_large_mean_survives_float32():
    snapshots = 1 + 1e-4 * torch.randn(200, 500, generator=rng())
    expected = snapshots.double().var(0, correction=0)
    assert_close(accumulate(snapshots, 5).variance.double(), expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_accumulate_in_float32(dtype):
    snapshots = trajectory(300, 4, dtype=dtype)
    moments = accumulate(snapshots, 3)
    assert_close(moments.mean, snapshots.float().mean(0))
    assert_close(moments.variance, snapshots.float().var(0, correction=0))


def test_the_widest_dtype_of_a_snapshot_is_kept():
    moments = RunningMoments(FlatLayout({"a": (1,), "b": (1,)}), 2)
    moments.update([torch.ones(1), torch.tensor([1 + 1e-12], dtype=torch.float64)])
    assert moments.mean.tolist() == [1, 1 + 1e-12]


def test_vectors_longer_than_a_cache_block():
    snapshots = torch.randn(3, 300_001, generator=rng())
    moments = accumulate(snapshots, 2)
    assert_close(moments.variance, snapshots.var(0, correction=0))
    assert_close(moments.rows[0], snapshots[2] - snapshots.mean(0))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1e30])
def test_a_diverged_snapshot_is_named_and_changes_nothing(bad):
    moments = RunningMoments(FlatLayout({"good": (2,), "broken": (1,)}), 2)
    for snapshot in trajectory(3, 3, dtype=torch.float32):
        moments.update(snapshot.split(2))
    before = copy.deepcopy(moments)
    with pytest.raises(DivergenceError, match="'broken'"):
        moments.update([torch.ones(2), torch.tensor([bad])])
    assert_identical(moments, before)


def test_ctrl_c_waits_for_the_update_to_finish(monkeypatch):
    snapshots = trajectory(4, 3)
    moments = accumulate(snapshots[:3], 2)
    monkeypatch.setattr(moments.trace, "record", lambda *_: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            moments.update([snapshots[3]])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_identical(moments, accumulate(snapshots, 2))


def test_collection_can_start_in_inference_mode():
    snapshots = trajectory(3, 2)
    with torch.inference_mode():
        moments = accumulate(snapshots[:2], 2)
    moments.update([snapshots[2]])
    assert_close(moments.mean, snapshots.mean(0))


def test_rows_are_copied_only_while_they_are_lent():
    moments = accumulate(trajectory(3, 4), 2)
    lent = moments.lend_rows()
    before = lent.clone()
    moments.update([torch.zeros(4)])
    assert torch.equal(lent, before)
    moments.lend_rows()
    address = moments.storage.data_ptr()
    moments.update([torch.ones(4)])
    assert moments.storage.data_ptr() == address


@pytest.mark.parametrize("rank", [0, -1, 2.5, True, None])
def test_rank_out_of_range(rank):
    with pytest.raises(SWAGError, match="rank must be"):
        RunningMoments(FlatLayout({"w": (2,)}), rank)


def test_integer_deviations_are_refused():
    with pytest.raises(SWAGError, match="deviation_dtype"):
        RunningMoments(FlatLayout({"w": (2,)}), 2, deviation_dtype=torch.int8)


def test_more_memory_than_the_machine_has_is_refused():
    with pytest.raises(TooLargeError, match=r"TiB.*Lower the rank"):
        accumulate(torch.zeros(1, 1000), 10**12)


@pytest.mark.parametrize(
    "change",
    [
        {"rank": 0},
        {"rank": 1},
        {"count": -1},
        {"count": 1},
        {"mean": torch.zeros(9)},
        {"mean": torch.full((3,), torch.nan)},
        {"squares": -torch.ones(3)},
    ],
)
def test_an_inconsistent_state_is_refused(change):
    with pytest.raises(StateError, match="damaged"):
        RunningMoments.from_state({**accumulate(trajectory(4, 3), 2).state(), **change})


@seeded
@given(st.integers(2, 40), st.integers(1, 10), st.integers(1, 4), st.integers(0, 99))
def test_the_sketch_keeps_the_frequent_directions_bound(count, size, rank, seed):
    snapshots = trajectory(count, size, seed)
    moments = accumulate(snapshots, rank, sketch=True)
    covariance = snapshots.T.cov(correction=0).reshape(size, size)
    shortfall = torch.linalg.eigvalsh(covariance - low_rank(moments))
    spectrum = torch.linalg.eigvalsh(covariance).flip(0)
    bound = min(spectrum[k:].sum() / (rank + 1 - k) for k in range(rank + 1))
    assert -1e-9 < shortfall.min() <= shortfall.max() < bound + 1e-9
    assert len(moments.storage) == 2 * rank


def test_the_sketch_remembers_an_early_direction_that_the_ring_forgets():
    snapshots = 0.01 * torch.randn(100, 30, generator=rng(), dtype=torch.float64)
    snapshots[:20, 0] += torch.tensor([3.0, -3.0]).repeat(10)
    variance = snapshots[:, 0].var(correction=0)
    assert low_rank(accumulate(snapshots, 4, sketch=True))[0, 0] > 0.99 * variance
    assert low_rank(accumulate(snapshots, 4))[0, 0] < 0.01 * variance

import pytest
import torch

from pyro_swag.core import moments as limits
from pyro_swag.core.layout import FlatLayout
from pyro_swag.core.moments import IterateTrace


def test_a_small_model_keeps_copies_of_whole_iterates():
    trace, run = IterateTrace(FlatLayout({"a": (2, 3), "b": ()})), torch.randn(9, 7)
    buffer = torch.empty(7)
    for position, row in enumerate(run):
        trace.record(buffer.copy_(row), position)
    assert trace.is_whole and torch.equal(trace.values(), run)


def test_a_long_run_stays_bounded_and_evenly_spaced_across_a_reload(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SNAPSHOTS", 16)
    layout = FlatLayout({"a": (1,)})
    trace = IterateTrace(layout)
    for position in range(150):
        trace.record(torch.tensor([float(position)]), position)
        assert trace.values()[:, 0].tolist() == list(range(0, position + 1, trace.stride))
        assert min(position, 8) < len(trace.rows) <= 16
        if position == 41:
            state, trace = trace.state(), IterateTrace(layout)
            trace.load(state)


@pytest.mark.parametrize("sizes", [[513], [590, 0, 10, 1], [10**9, 7, 10**6], [3] * 400, [2] * 900])
def test_a_large_model_spends_its_coordinates_on_as_many_tensors_as_it_can(sizes):
    layout = FlatLayout({str(number): (size,) for number, size in enumerate(sizes)})
    before = torch.get_rng_state()
    coordinates = IterateTrace(layout).coordinates.tolist()
    assert torch.equal(torch.get_rng_state(), before)
    assert len(set(coordinates)) == 512 and 0 <= min(coordinates) < max(coordinates) < layout.size
    assert len(set(map(layout.name_at, coordinates))) == min(512, sum(map(bool, sizes)))


def test_each_projection_is_a_fixed_linear_function_of_one_tensor():
    layout = FlatLayout({"a": (400,), "b": (120,)})
    trace = IterateTrace(layout)
    matrix = trace.probe(torch.eye(520))
    iterate = torch.randn(520)
    trace.record(iterate, 0)
    torch.testing.assert_close(trace.values()[0], iterate @ matrix)
    assert torch.equal(IterateTrace(layout).probe(iterate), trace.values()[0])
    uses_a, uses_b = matrix[:400, 512:].any(0), matrix[400:, 512:].any(0)
    assert (uses_a != uses_b).all() and uses_a.sum() == 32

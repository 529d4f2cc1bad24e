import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_swag.core.errors import StateError, SWAGError
from pyro_swag.core.layout import FlatLayout
from tests.core.scenarios import seeded

shapes = st.lists(st.lists(st.integers(0, 3), max_size=4), min_size=1, max_size=5)


def reversed_strides(shape):
    return torch.randn(shape[::-1]).permute(tuple(reversed(range(len(shape)))))


@seeded
@given(shapes, st.booleans())
def test_flattening_is_row_major_and_reversible(shapes, strided):
    tensors = [reversed_strides(shape) if strided else torch.randn(shape) for shape in shapes]
    layout = FlatLayout({f"w{i}": shape for i, shape in enumerate(shapes)})
    flat = layout.flatten(tensors)
    assert torch.equal(flat, torch.cat([tensor.reshape(-1) for tensor in tensors]))
    stacked = layout.unflatten(torch.stack([flat, -flat]))
    for part, tensor in zip(stacked.values(), tensors, strict=True):
        assert torch.equal(part, torch.stack([tensor, -tensor]))
    names = [f"w{i}" for i, tensor in enumerate(tensors) for _ in range(tensor.numel())]
    assert [layout.name_at(index) for index in range(layout.size)] == names
    assert FlatLayout.from_state(layout.state()).shapes == layout.shapes


def test_labels_index_as_the_user_would():
    layout = FlatLayout({"scale": (), "weight": (3, 2)})
    assert [layout.label(i) for i in (0, 1, 5)] == ["scale", "weight[0, 0]", "weight[2, 0]"]


def test_a_tensor_that_would_broadcast_is_refused():
    with pytest.raises(SWAGError, match=r"'w' has shape \(1,\)"):
        FlatLayout({"w": (3,)}).flatten([torch.ones(1)])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"a": (3, 2), "b": (1,)}, r"'a' is \(3, 2\) in the saved state and \(2, 3\) here"),
        ({"a": (2, 3)}, "'b' is absent"),
        ({"b": (1,), "a": (2, 3)}, "another order"),
    ],
)
def test_a_different_layout_is_explained(saved, message):
    with pytest.raises(StateError, match=message):
        FlatLayout({"a": (2, 3), "b": (1,)}).check_same(FlatLayout(saved))

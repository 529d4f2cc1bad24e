import pytest
import torch

from pyro_swag.fitting.held_out import chosen_temperature

NOISE = 0.3 * torch.tensor([1.0, -1.0]).repeat(20)


def scores(typical, first_row=None):
    rows = typical + NOISE
    rows[0] = rows[0] if first_row is None else first_row
    return rows


@pytest.mark.parametrize(
    ("tempered", "iterates", "expected"),
    [
        pytest.param(scores(0.01), scores(0.01), 1.0, id="a tie keeps the posterior"),
        pytest.param(scores(-2), scores(-1), 1.0, id="overfitted rivals"),
        pytest.param(scores(1), scores(0), 0.1, id="tempering helps"),
        pytest.param(scores(1), scores(1), None, id="tempering adds nothing"),
        pytest.param(scores(-1), scores(2, -50), None, id="one outlier hides no clear gain"),
        pytest.param(scores(2, -50), scores(1.5), None, id="tempering wins only when capped"),
        pytest.param(scores(-1), scores(2, -500), 1.0, id="a catastrophe is not capped away"),
    ],
)
def test_the_choice(tempered, iterates, expected):
    assert chosen_temperature(-NOISE, tempered, iterates) == expected

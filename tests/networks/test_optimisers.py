import pytest
import torch
from torch.testing import assert_close

from pyro_swag.core.layout import FlatLayout
from pyro_swag.networks.optimisers import BLOCK, STEP_SIZE, Adam, Decaying, Muon
from tests.networks.scenarios import rows


def test_scaled_adam_is_torchs_adam_after_its_ramp():
    point, gradients = torch.zeros(3), rows(10, 3)
    theirs = torch.zeros(3, requires_grad=True)
    adam, reference = Adam(torch.tensor([0.1, 0.1, 0.0])), torch.optim.Adam([theirs], 0.1)
    for step in range(200):
        starts = point.clone(), theirs.detach().clone()
        theirs.grad = 1 + gradients[step % 10]
        adam.step(point, theirs.grad, 1.0)
        reference.step()
    assert_close((point - starts[0])[:2], (theirs - starts[1])[:2], rtol=0.02, atol=0)
    assert point[2] == 0


def muon_step(matrix, bias):
    """The step under a constant gradient, once the rate has risen."""
    layout = FlatLayout({"bias": bias.shape, "matrix": matrix.shape})
    gradient = torch.cat([bias, matrix.flatten()])[None]
    muon = Muon(torch.ones_like(gradient), layout, ["matrix"])
    for _ in range(20):
        muon.step(point := torch.zeros_like(gradient), gradient, 1.0)
    return layout.unflatten(-point[0])


@pytest.mark.parametrize("scale", [1e-10, 1.0, 1e10])
@pytest.mark.parametrize("shape", [(5, 60), (60, 5), (8, 3, 5, 5), (BLOCK + 6, 100)])
def test_muon_steps_along_each_blocks_polar_factor(shape, scale):
    matrix, bias = rows(*shape), rows(7)
    matrix[0] *= 10  # A strong direction must not crowd out the others.
    found = muon_step(scale * matrix, scale * bias)
    assert_close(found["bias"], bias.sign(), atol=1e-3, rtol=0)
    gradient, step = (m.flatten(1) for m in (matrix, found["matrix"]))
    gradient, step = (gradient.T, step.T) if len(step) > step.shape[1] else (gradient, step)
    for block, moved in zip(gradient.split(BLOCK), step.split(BLOCK), strict=True):
        left, _, right = torch.linalg.svd(block, full_matrices=False)
        along = left.T @ moved @ right.T / (STEP_SIZE * block.shape[1] ** 0.5)
        assert_close(along, along.diag().diag(), atol=0.01, rtol=0)
        assert ((along.diag() > 0.6) & (along.diag() < 1.25)).all()


def test_muon_leaves_what_has_no_gradient_also_under_autocast():
    matrix = rows(6, 10) * (torch.arange(10) < 8)
    expected = muon_step(matrix, rows(2))["matrix"]
    assert not expected[:, 8:].any() and not muon_step(0 * matrix, rows(2))["matrix"].any()
    with torch.autocast("cpu"):
        assert torch.equal(muon_step(matrix, rows(2))["matrix"], expected)


def test_decay_is_adamws():
    point, theirs = torch.full((3,), 2.0), torch.full((3,), 2.0, requires_grad=True)
    ours = Decaying(Adam(0.1, ramp=1), torch.zeros(3), torch.full((3,), 0.1 * 0.5))
    reference, theirs.grad = torch.optim.AdamW([theirs], 0.05, weight_decay=0.5), rows(3)
    for _ in range(30):
        ours.step(point, theirs.grad, 0.5)
        reference.step()
    assert_close(point, theirs.detach())

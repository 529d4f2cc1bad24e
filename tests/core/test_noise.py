import torch
from scipy import stats

from pyro_swag.core.randomness import standard_normal_


def noise(threads, seed=0):
    torch.set_num_threads(threads)
    try:
        return standard_normal_(torch.empty(3, 2**20), torch.Generator().manual_seed(seed))
    finally:
        torch.set_num_threads(1)


def test_large_draws_are_independent_normals_whatever_the_threads():
    before = torch.get_rng_state()
    rows = noise(1)
    assert torch.equal(rows, noise(2)) and torch.equal(before, torch.get_rng_state())
    assert stats.kstest(rows[:, ::50].reshape(-1), "norm").pvalue > 0.01
    covariance = torch.cat([rows, noise(1, seed=1)]).cov()
    torch.testing.assert_close(covariance, torch.eye(6), atol=5e-3, rtol=0)
    with torch.inference_mode():
        assert torch.equal(rows, noise(2))

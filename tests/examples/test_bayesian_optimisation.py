from functools import partial

import pytest
import torch

pytest.importorskip("botorch")

from examples.bayesian_optimisation import SWAGSurrogate, optimise


def test_the_search_ends_nearer_a_peak_than_random_search_does():
    def closeness(x):
        return -(x - torch.tensor([0.3, 0.7, 0.4, 0.6])).norm(dim=-1)

    surrogate = partial(SWAGSurrogate, epochs=100)
    values = optimise(closeness, surrogate, dims=4, first=20, rounds=6, batch=3)
    at_random = closeness(torch.rand(500, 38, 4)).amax(1)
    assert len(values) == 38 and values.max() > at_random.quantile(0.8)

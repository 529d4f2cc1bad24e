import numpy as np
import pytest
from sklearn.linear_model import Ridge

from examples import amortised, penalised_regression


@pytest.mark.filterwarnings("ignore:The SVI loop has not yet")
def test_the_autoencoder_beats_independent_pixels():
    elbo, independent = amortised.run(epochs=40)
    assert elbo > independent + 1


def test_ridge_matches_scikit_learn_and_lasso_shrinks_harder(tmp_path):
    x, y, intervals = penalised_regression.run(tmp_path)
    centres = {name: limits.mean(0).numpy() for name, limits in intervals.items()}
    expected = Ridge(alpha=(0.7 / 0.15) ** 2).fit(x, y).coef_
    np.testing.assert_allclose(centres["ridge posterior"], expected, atol=0.01)
    np.testing.assert_allclose(centres["ridge confidence"], expected, atol=0.01)
    assert np.abs(centres["lasso posterior"]).sum() < np.abs(expected).sum()

import arviz as az
import numpy as np
from sklearn.linear_model import Ridge

from examples import demo, penalised_regression


def test_the_demo_beats_the_marginal_and_writes_its_files(tmp_path):
    table = demo.run(tmp_path, hidden=1, svi_steps=150)
    assert (table["rmse"] < 0.85).all()  # Predicting the mean gives 1.
    assert table["coverage"].between(0.88, 1).all()
    assert az.from_netcdf(tmp_path / "swag.nc")["log_likelihood"]["y"].shape == (1, 1000, 309)
    assert (tmp_path / "calibration.png").stat().st_size > 10_000


def test_ridge_matches_scikit_learn_and_lasso_shrinks_harder(tmp_path):
    x, y, intervals = penalised_regression.run(tmp_path)
    centres = {name: limits.mean(0).numpy() for name, limits in intervals.items()}
    expected = Ridge(alpha=(0.7 / 0.15) ** 2).fit(x, y).coef_
    np.testing.assert_allclose(centres["ridge posterior"], expected, atol=0.01)
    np.testing.assert_allclose(centres["ridge confidence"], expected, atol=0.01)
    assert np.abs(centres["lasso posterior"]).sum() < np.abs(expected).sum()

import arviz as az
import numpy as np
import pytest
from sklearn.linear_model import Ridge

from examples import amortised, demo, penalised_regression


def test_the_demo_finds_the_funnel_learns_the_digits_and_writes_its_files(tmp_path, capsys):
    schools, digits = demo.run(tmp_path, hidden=16, epochs=40)
    assert "Warning: Some of the guide's error bars are wrong" in capsys.readouterr().out
    assert schools.loc["SWAG", "sd_ratio_min"] < 0.75 and (digits["accuracy"] > 0.9).all()
    tau = az.from_netcdf(tmp_path / "schools.nc")["posterior"]["tau"]
    assert float(tau.median()) == pytest.approx(2.7, abs=0.4)  # From long runs of NUTS.
    assert (tmp_path / "schools.png").stat().st_size > 10_000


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

import arviz as az
import numpy as np
import pytest

from examples import demo, eight_schools


def test_quadrature_agrees_with_long_runs_of_nuts():
    assert eight_schools.true_tau_quantiles([0.5]).item() == pytest.approx(2.75, abs=0.05)


@pytest.mark.filterwarnings("error")
def test_the_demo_is_right_by_default_and_gives_no_warning(tmp_path):
    sds, quantiles = demo.run(tmp_path)
    np.testing.assert_allclose(sds["AutoSWAG"], sds["exact"], rtol=0.05)
    assert sds.loc["s1", "AutoNormal"] < 0.3 * sds.loc["s1", "exact"]
    ours, exact = quantiles.loc["pyro_swag"], quantiles.loc["exact, by quadrature"]
    np.testing.assert_allclose(ours, exact, rtol=0.12, atol=0.12)
    tau = az.from_netcdf(tmp_path / "schools.nc")["posterior"]["tau"]
    assert float(tau.median()) == pytest.approx(exact["median"], abs=0.3)
    assert (tmp_path / "schools.png").stat().st_size > 10_000

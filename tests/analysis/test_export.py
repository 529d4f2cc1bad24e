import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoNormal
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import SWAGError, SWAGWarning, TooLargeError, lift, to_arviz
from pyro_swag.analysis import arviz_versions
from tests.analysis.runs import jittered
from tests.scenarios import NOISE, PRIOR, Conjugate, conjugate, fitted, regression


def check_groups(result, data):
    w = result["posterior"]["w"].values[0]
    assert set(result["posterior"].data_vars) == {"w", "mean"}
    assert result["posterior"]["w"].dims == ("chain", "draw", "w_dim_0")
    for group, name in [
        ("posterior", "mean"),
        ("posterior_predictive", "y"),
        ("log_likelihood", "y"),
    ]:
        assert result[group][name].dims == ("chain", "draw", "rows")
    means = w @ data.x.numpy().T
    np.testing.assert_allclose(result["posterior"]["mean"].values[0], means, atol=1e-4)
    np.testing.assert_array_equal(result["observed_data"]["y"].values, data.y.numpy())
    expected = stats.norm(means, NOISE).logpdf(data.y.numpy())
    np.testing.assert_allclose(
        result["log_likelihood"]["y"].values[0], expected, rtol=1e-3, atol=1e-3
    )
    assert (result["posterior_predictive"]["y"].values[0] - means).std() == pytest.approx(
        NOISE, rel=0.05
    )


@pytest.mark.parametrize("make", [None, AutoNormal, AutoLowRankMultivariateNormal])
def test_any_guide_gives_the_four_groups(make):
    data = conjugate()
    result = to_arviz(make(regression) if make else fitted(), data.x, data.y, num_samples=50)
    check_groups(result, data)
    assert result["posterior"].attrs["independent_draws"] == 1
    assert "R-hat" in result["posterior"].attrs["sampling"]


def test_subsampling_plates_and_loaders_export_every_row_in_order():
    data = conjugate()
    check_groups(to_arviz(fitted(), data.x, data.y, batch_size=30, num_samples=50), data)
    loader = DataLoader(TensorDataset(data.x, data.y), batch_size=33)
    check_groups(to_arviz(fitted(), loader, num_samples=50), data)


def test_prior_predictions_and_labels():
    data, new = conjugate(), conjugate(7, seed=3).x
    labels = {"dims": {"w": ["feature"]}, "coords": {"feature": ["a", "b", "c"]}}
    result = to_arviz(fitted(), data.x, data.y, prior=True, predictions=(new,), **labels)
    assert float(result["posterior"]["w"].sel(feature="b").mean()) == pytest.approx(
        data.mean[1].item(), abs=0.01
    )
    assert float(result["prior"]["w"].std()) == pytest.approx(PRIOR, rel=0.05)
    assert result["prior_predictive"]["y"].shape == (1, 1000, 100)
    np.testing.assert_allclose(
        result["predictions"]["y"].mean(("chain", "draw")), data.predictive(new).mean, atol=0.07
    )


def test_arviz_works_on_the_result(tmp_path):
    data = conjugate()
    result = to_arviz(fitted(), data.x, data.y)
    summary = az.summary(result, var_names=["w"], kind="stats")
    np.testing.assert_allclose(summary["sd"].astype(float), data.sd, rtol=0.12)
    exact = sum(
        Conjugate.of(data.x[keep], data.y[keep]).predictive(data.x[~keep]).log_prob(data.y[~keep])
        for keep in ~torch.eye(100, dtype=torch.bool)
    )
    elpd = az.loo(result)["elpd" if arviz_versions.uses_datatree() else "elpd_loo"]
    assert elpd == pytest.approx(exact.item(), abs=0.5)
    assert [result["posterior"].attrs[name] for name in ("source", "check")] == [
        "gaussian",
        "passed",
    ]
    wide = to_arviz(fitted().variant("diagonal", scale=4.0), data.x, data.y)
    assert az.compare({"wide": wide, "exact": result}).index[0] == "exact"
    result.to_netcdf(tmp_path / "fit.nc")
    check_groups(az.from_netcdf(tmp_path / "fit.nc"), data)
    small = to_arviz(fitted(), data.x, data.y, num_samples=30, sites="w")
    predictive_plot = az.plot_ppc_dist if arviz_versions.uses_datatree() else az.plot_ppc
    for plot in (az.plot_trace, az.plot_forest, az.plot_pair, predictive_plot):
        plot(small, **({"num_samples": 5} if plot.__name__ == "plot_ppc_dist" else {}))
        assert any(axes.has_data() for axes in plt.gcf().axes)
        plt.close("all")


def test_a_large_network_exports_chosen_weights_within_a_limit():
    net = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 3))
    _, guide = lift(jittered(net), "categorical")
    x, y = torch.randn(5, 200), torch.randint(3, (5,))
    with pytest.raises(TooLargeError, match=r"15\.6 MiB.*sites="):
        to_arviz(guide, x, y, num_samples=100, max_bytes=1 << 20)
    result = to_arviz(guide, x, y, num_samples=100, max_bytes=1 << 20, sites="1.*")
    assert set(result["posterior"].data_vars) == {"1.weight", "1.bias"}
    with pytest.raises(SWAGError, match="matches none"):
        to_arviz(guide, x, y, sites="head")


def test_latents_that_the_guide_lacks_give_no_log_likelihood():
    def model(y):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2):
            pyro.sample("y", dist.Normal(shift * pyro.sample("k", dist.Bernoulli(0.5)), 1.0), obs=y)

    with pytest.warns(SWAGWarning, match="no posterior for 'k'"):
        result = to_arviz(AutoNormal(pyro.poutine.block(model, hide=["k"])), torch.zeros(2))
    assert "log_likelihood" not in result


def test_a_corrected_guide_exports_its_own_chains_and_their_statistics():
    data = conjugate()
    corrected = fitted().correct(data.x, data.y)
    result = to_arviz(corrected, data.x, data.y, batch_size=30, num_samples=5)
    w = corrected.get_samples(group_by_chain=True)["w"].numpy()
    np.testing.assert_array_equal(result["posterior"]["w"], w)
    expected = stats.norm(w @ data.x.numpy().T, NOISE).logpdf(data.y.numpy())
    np.testing.assert_allclose(result["log_likelihood"]["y"], expected, rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(result["sample_stats"]["lp"], corrected.sample_stats["lp"])
    assert result["sample_stats"]["diverging"].dims == ("chain", "draw")
    assert result["posterior"].attrs["independent_draws"] == 0
    assert len(w) > 1 and float(az.rhat(result, var_names=["w"])["w"].max()) < 1.1
    size = sum(result[group].nbytes for group in ("posterior", "log_likelihood"))
    thinned = to_arviz(corrected, data.x, data.y, num_samples=w[:, ::2, 0].size, max_bytes=size)
    np.testing.assert_array_equal(thinned["posterior"]["w"], w[:, ::2])
    np.testing.assert_array_equal(
        thinned["sample_stats"]["lp"], corrected.sample_stats["lp"][:, ::2]
    )


def test_predictions_come_from_the_exported_draws():
    data = conjugate()
    result = to_arviz(fitted(), data.x, data.y, num_samples=20, predictions=(torch.eye(3),))
    np.testing.assert_allclose(result["predictions"]["mean"], result["posterior"]["w"], atol=1e-6)


def test_what_cannot_be_drawn_from_the_prior_is_named():
    def model(y=None):
        level = pyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    with pytest.raises(SWAGError, match="'level' is improper"):
        to_arviz(model, torch.ones(()))
    with pytest.raises(SWAGError, match="pass model="):
        to_arviz(regression, conjugate().x)

import arviz as az
import numpy as np
import pytest
from scipy import stats

from pyro_swag import SWAGError
from pyro_swag.analysis import arviz_versions as versions


def normal_mean_groups(draws=4000):
    rng = np.random.default_rng(0)
    y = rng.normal(size=12)
    mean = rng.normal(y.mean(), len(y) ** -0.5, size=(1, draws))
    return {
        "posterior": {"scope/mean": mean},
        "log_likelihood": {"y": stats.norm.logpdf(y, mean[..., None])},
        "predictions": {"y": rng.normal(size=(1, draws, 3))},
        "observed_data": {"y": y},
        "prior": {},
    }


def test_names_labels_and_attributes_survive_netcdf(tmp_path):
    groups = normal_mean_groups(20)
    dims = dict.fromkeys(groups, {"y": ["row"]})
    data = versions.from_groups(groups, dims, {"row": list("abcdefghijkl")}, {"method": "SWAG"})
    data.to_netcdf(tmp_path / "run.nc")
    loaded = az.from_netcdf(tmp_path / "run.nc")
    assert {group for group in groups if group in loaded} == set(groups) - {"prior"}
    assert loaded["observed_data"]["y"].sel(row="c") == groups["observed_data"]["y"][2]
    assert loaded["log_likelihood"]["y"].dims == ("chain", "draw", "row")
    assert list(loaded["predictions"]["row"]) == [0, 1, 2]
    assert list(az.summary(loaded, kind="stats").index) == ["scope.mean"]
    for group in set(groups) - {"prior"}:
        assert loaded[group].attrs["method"] == "SWAG"


@pytest.mark.parametrize(
    "dims, coords, message",
    [
        ({"a": ["i"]}, {"i": [1, 2, 3]}, "3 labels for 'i'"),
        ({"a": ["i", "j"]}, {}, "2 dimensions for 'a'"),
        ({"a": ["i"], "b": ["i"]}, {}, "dimension 'i'.*different names"),
    ],
)
def test_names_that_do_not_fit_are_refused(dims, coords, message):
    groups = {"posterior": {"a": np.zeros((1, 5, 2)), "b": np.zeros((1, 5, 3))}}
    with pytest.raises(SWAGError, match=message):
        versions.from_groups(groups, {"posterior": dims}, coords, {})


def test_loo_matches_the_exact_leave_one_out_density():
    groups = normal_mean_groups()
    y = groups["observed_data"]["y"]
    exact = stats.norm.logpdf(y, (y.sum() - y) / 11, (1 + 1 / 11) ** 0.5)
    densities, pareto_k = versions.pointwise_loo(groups["log_likelihood"]["y"][0])
    assert densities == pytest.approx(exact, abs=0.03) and pareto_k.max() < 0.7


@pytest.mark.parametrize("rows", [100, 100_000])
def test_stacking_recovers_the_shares_of_a_mixture(rows):
    quantiles = [stats.norm.ppf((np.arange(n) + 0.5) / n) for n in (rows // 4, 3 * rows // 4)]
    y = np.r_[quantiles[0] - 1, quantiles[1] + 1]
    # Densities of rows with many entries would underflow.
    densities = stats.norm.logpdf(y, np.array([[-1], [9], [1]])) - 2000
    assert versions.stacking_weights(densities) == pytest.approx([0.25, 0, 0.75], abs=0.015)

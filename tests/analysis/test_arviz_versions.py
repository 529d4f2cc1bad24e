import arviz as az
import numpy as np
import pytest
from scipy import signal, stats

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
    data = versions.from_groups(
        groups,
        dims={"y": ["row"]},
        coords={"row": list("abcdefghijkl")},
        attrs={"independent": True, "method": "SWAG", "absent": None},
    )
    data.to_netcdf(tmp_path / "run.nc")
    loaded = az.from_netcdf(tmp_path / "run.nc")
    assert set(versions.group_names(loaded)) == set(groups) - {"prior"}
    assert loaded["observed_data"]["y"].sel(row="c") == groups["observed_data"]["y"][2]
    assert loaded["log_likelihood"]["y"].dims == ("chain", "draw", "row")
    assert list(loaded["predictions"]["row"]) == [0, 1, 2]
    assert list(az.summary(loaded, kind="stats").index) == ["scope.mean"]
    for group in versions.group_names(loaded):
        assert loaded[group].attrs["independent"] == 1
        assert loaded[group].attrs["method"] == "SWAG"


def test_a_group_can_name_its_own_dimensions():
    data = versions.from_groups(
        normal_mean_groups(20), dims={"y": ["row"]}, group_dims={"predictions": {"y": ["new"]}}
    )
    assert data["predictions"]["y"].dims == ("chain", "draw", "new")
    assert data["observed_data"]["y"].dims == ("row",)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dims": {"a": ["i"]}, "coords": {"i": [1, 2, 3]}}, "3 labels for 'i'"),
        ({"dims": {"a": ["i", "j"]}}, "2 dimensions for 'a'"),
        ({"dims": {"a": ["i"], "b": ["i"]}}, "length 2 in 'a' and 3 in 'b'"),
    ],
)
def test_names_that_do_not_fit_are_refused(options, message):
    groups = {"posterior": {"a": np.zeros((1, 5, 2)), "b": np.zeros((1, 5, 3))}}
    with pytest.raises(SWAGError, match=message):
        versions.from_groups(groups, **options)


def test_loo_matches_the_exact_leave_one_out_density():
    groups = normal_mean_groups()
    y = groups["observed_data"]["y"]
    exact = stats.norm.logpdf(y, (y.sum() - y) / 11, (1 + 1 / 11) ** 0.5)
    elpd, standard_error, pareto_k = versions.loo(versions.from_groups(groups), "y")
    assert elpd == pytest.approx(exact.sum(), abs=0.1)
    assert standard_error == pytest.approx(exact.std() * 12**0.5, rel=0.1)
    assert pareto_k.shape == (12,) and pareto_k.max() < 0.7


def test_chain_statistics_match_those_of_an_autoregression():
    noise = np.random.default_rng(0).normal(size=(4000, 12))
    series = signal.lfilter([1], [1, -0.6], noise, axis=0)
    assert versions.autocorrelation(series)[1] == pytest.approx([0.6] * 12, abs=0.04)
    assert versions.bulk_ess(series).mean() == pytest.approx(4000 * 0.4 / 1.6, rel=0.1)
    series[2000:, 1] += 3
    steady, shifted = versions.split_rhat(series[:, :2])
    assert steady < 1.01 and shifted > 1.3

import io
import math
from types import SimpleNamespace

import arviz as az
import numpy as np
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import stats

from benchmarks.diagnostics import SCENARIOS, Simulator, collect
from pyro_swag import SWAG, MultiSWAG, SWAGError, diagnose, iterates_to_arviz
from pyro_swag.core import moments as trace

TRUTH = {name: truth for truth, scenarios in SCENARIOS.items() for name in scenarios}
# One scenario for each part of the method; the benchmark runs them all, on many seeds.
CASES = [
    "lag-one 0.7, stretched, rotated",
    "lag-one 0.7, half frozen",
    "modes 4 apart, one direction",
    "modes 4 apart, 3 switches",
    "modes 6 apart, stretched, rotated",
    "modes 6 apart, all coordinates, gradual hops",
    "t(3) tails, lag-one 0.7",
    "t(3) tails, 3 coordinates",
    "trend of 0.5, all coordinates",
    "trend of 3, one direction, stretched, rotated",
    "random walk",
    "spread halves",
    "constant",
    "five snapshots",
]


@pytest.mark.parametrize("name", CASES)
def test_simulated_runs_get_their_verdict(name):
    truth = TRUTH[name]
    assert diagnose(collect(SCENARIOS[truth][name](Simulator(0)))).verdict == truth


@pytest.mark.parametrize("correlation", [0.0, 0.7])
def test_p_values_keep_their_level_under_autocorrelation(correlation):
    runs = (Simulator(seed, 100, 4).gaussian(correlation) for seed in range(20))
    found = [diagnose(collect(run)).p_values for run in runs]
    for test in ("drift", "modes", "normality"):
        assert sum(p_values[test] < 0.05 for p_values in found) <= 2


def test_the_table_matches_scipy_and_arviz():
    run = Simulator(1, 200, 3).tails(5, correlation=0.5)
    row = diagnose(collect(run, torch.float64)).directions.loc["w[1]"]
    column = run[:, 1]
    assert row["skew"] == pytest.approx(stats.skew(column))
    assert row["kurtosis"] == pytest.approx(stats.kurtosis(column))
    assert row["ess"] == pytest.approx(float(az.ess(column[None])))
    assert row["r_hat"] == pytest.approx(float(az.rhat(column.reshape(2, 100))), rel=1e-3)
    assert row["lag_one"] == pytest.approx(np.corrcoef(column[1:], column[:-1])[0, 1], abs=0.02)


def test_coverage_is_that_of_a_collector_stopped_halfway():
    run = Simulator(2, 120, 6).trend(3, "all")
    early = collect(run[:60], torch.float64, rank=7).posterior()
    inside = np.abs(run[60:] - early.mean.numpy()) <= 1.959964 * early.stddev.numpy()
    assert 0.3 < inside.mean() < 0.9
    assert diagnose(collect(run, torch.float64, rank=7)).coverage == pytest.approx(inside.mean())


@pytest.mark.parametrize("options", [{}, {"deviation_dtype": torch.bfloat16}])
def test_isotropic_noise_has_rank_over_size_of_its_variance_captured(options):
    diagnosis = diagnose(collect(Simulator(0, 400, 20).gaussian(), rank=5, **options))
    assert diagnosis.variance_captured == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("scale, offset", [(1e-12, 0.0), (1e8, 0.0), (1e-4, 1.0)])
def test_units_do_not_matter(scale, offset):
    simulator = Simulator(0, 100, 5)
    assert diagnose(collect(offset + scale * simulator.gaussian())).verdict == "gaussian"
    assert diagnose(collect(offset + scale * simulator.trend(4, "all"))).verdict == "drifting"


def one_spike(simulator):
    run = np.zeros((100, 3))
    run[90] = 1
    return run


@pytest.mark.parametrize(
    "verdict, simulate",
    [
        ("too_few", lambda s: s.gaussian()[:0]),
        ("too_few", lambda s: s.gaussian()[:1]),
        ("too_few", lambda s: s.gaussian(0.85)[:24]),
        ("collapsed", lambda s: np.zeros((30, 4))),
        ("collapsed", lambda s: np.full((50, 700), 0.1)),
        ("collapsed", lambda s: 1 + 5e-8 * s.gaussian()),
        ("collapsed", lambda s: 1 + np.exp(-30 * s.time) * s.vector("all")),
        ("gaussian", lambda s: s.gaussian()[:, :1]),
        ("gaussian", lambda s: s.gaussian()[:, :2] @ s.rng.normal(size=(2, 12))),
        ("drifting", lambda s: s.time * s.vector("all")),
        ("drifting", lambda s: s.time),
        ("drifting", lambda s: s.gaussian() + 50 * (s.time == 0)),
        ("non_gaussian", lambda s: np.tile([[1.0, 2.0], [-1.0, 0.0]], (50, 1))),
        ("non_gaussian", lambda s: (s.time > 0.9) * s.vector("all") + 0.01 * s.gaussian()),
        ("non_gaussian", lambda s: s.rng.exponential(size=(100, 5))),
        ("non_gaussian", one_spike),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning:pyro_swag")
def test_degenerate_runs_get_a_verdict_and_print(verdict, simulate):
    diagnosis = diagnose(collect(simulate(Simulator(0, 100, 5))))
    assert diagnosis.verdict == verdict
    text = repr(diagnosis)
    assert f"Verdict: {verdict}" in text and "do not prove a correct posterior width" in text
    assert diagnosis.table.empty == math.isnan(diagnosis.coverage)


def test_advice_names_a_start_that_cures_a_transient():
    run = Simulator(0, 200, 10).transient(20, "all")
    diagnosis = diagnose(collect(run))
    assert diagnosis.advice[0].startswith("Collect later: from snapshot 50 on")
    assert diagnose(collect(run[diagnosis.settled_from :])).verdict == "gaussian"


def test_one_weight_that_jumps_does_not_hide_a_drift_in_the_rest():
    simulator = Simulator(0, 100, 40)
    run = simulator.gaussian().cumsum(0)
    run[:, 0] = simulator.gaussian()[:, 0] + 20 * (simulator.time[:, 0] > 0.5)
    diagnosis = diagnose(collect(run))
    assert diagnosis.p_values["modes"] < 1e-3 and diagnosis.verdict == "drifting"


def test_a_drift_is_given_as_a_share_of_the_variance():
    simulator = Simulator(0, 400, 30)
    # A uniform ramp of height 6 has variance 3, against the noise's 1.
    diagnosis = diagnose(collect(simulator.gaussian() + 6 * simulator.time))
    assert diagnosis.drift_share == pytest.approx(0.75, abs=0.02)
    assert f"{diagnosis.drift_share:.0%} of the variance" in diagnosis.finding
    assert math.isnan(diagnose(collect(simulator.gaussian())).drift_share)


def test_a_run_that_never_settles_is_told_to_tune_and_not_simply_to_collect_later():
    diagnosis = diagnose(collect(Simulator(0, 60, 500).gaussian().cumsum(0)))
    assert diagnosis.verdict == "drifting" and diagnosis.settled_from is None
    assert diagnosis.advice[0].startswith("Call tune()")
    assert all("only if" in line for line in diagnosis.advice if "later" in line)
    assert diagnosis.trusted is None and "trusted" not in str(diagnosis)


@pytest.mark.parametrize("snapshots", [8, 60])
@pytest.mark.parametrize("rate", [lambda t: 1 - t, lambda t: 1 + np.cos(np.pi * t)])
def test_a_rate_that_decays_to_nothing_is_named(rate, snapshots):
    simulator = Simulator(0, snapshots, 30)
    diagnosis = diagnose(collect((simulator.gaussian() * rate(simulator.time * 0.95)).cumsum(0)))
    assert diagnosis.verdict == "collapsed" and "rate has decayed" in diagnosis.finding
    assert "explore" in diagnosis.advice[-1] and "%" not in "".join(diagnosis.advice)


def test_a_constant_rate_is_seldom_said_to_have_decayed():
    runs = (Simulator(seed, 10, 1).gaussian().cumsum(0) for seed in range(60))
    assert sum("decayed" in diagnose(collect(run)).finding for run in runs) <= 2


def test_advice_fits_the_fault():
    simulator = Simulator(0, 200, 10)
    assert "MultiSWAG" in diagnose(collect(simulator.modes(8, "all"))).advice[0]
    assert "more steps" in diagnose(collect(simulator.gaussian(0.85)[:24])).advice[0]
    assert diagnose(collect(simulator.gaussian())).advice == ()
    assert "not Gaussian along w[0]" in diagnose(collect(simulator.tails(1, 1))).finding


def test_a_large_model_is_diagnosed_from_its_saved_trace_without_side_effects():
    swag = collect(Simulator(0, 60, 2000).trend(2, "all"), sketch=True, rank=4)
    file = io.BytesIO()
    torch.save(swag.state_dict(), file)
    loaded = collect(np.zeros((0, 2000)), sketch=True, rank=4)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    diagnosis = diagnose(loaded.variant("diagonal"))
    assert diagnosis.verdict == "drifting" and diagnosis.p_values == diagnose(swag).p_values
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_movement_outside_the_trace_is_not_called_collapse():
    run = np.ones((30, 20000))
    probes = collect(run[:0]).moments.trace
    traced = {*probes.coordinates.tolist(), *probes.projection_index.ravel().tolist()}
    run[:, min(set(range(20000)) - traced)] = np.arange(30)
    assert diagnose(collect(run)).verdict == "too_few"


def test_members_are_judged_apart():
    runs = [Simulator(seed, 100, 4).gaussian() + 50 * seed for seed in range(2)]
    assert diagnose(MultiSWAG([collect(run) for run in runs])).verdict == "gaussian"
    mixture = MultiSWAG([collect(runs[0]), collect(runs[1].cumsum(0))])
    diagnosis = diagnose(mixture)
    assert [member.verdict for member in diagnosis.members] == ["gaussian", "drifting"]
    assert diagnosis.verdict == "drifting"
    assert "Member 1" in str(diagnosis)
    with pytest.raises(SWAGError, match="members"):
        iterates_to_arviz(mixture)


@pytest.mark.parametrize("source", [None, torch.nn.Linear(1, 1), AutoNormal(lambda: None)])
def test_a_source_without_iterates_is_refused(source):
    with pytest.raises(SWAGError, match="keeps no SGD iterates"):
        diagnose(source)


def test_whole_iterates_export_by_name_with_snapshots_as_draws(monkeypatch, tmp_path):
    monkeypatch.setattr(trace, "MAX_SNAPSHOTS", 16)
    net = torch.nn.Linear(3, 2)
    swag, weights = SWAG(net), []
    for _ in range(30):
        net.reset_parameters()
        weights.append(net.weight.detach().clone())
        swag.collect()
    iterates_to_arviz(swag).to_netcdf(tmp_path / "iterates.nc")
    data = az.from_netcdf(tmp_path / "iterates.nc")
    assert list(data.posterior["draw"]) == list(range(0, 30, 2))
    np.testing.assert_array_equal(data.posterior["weight"][0], torch.stack(weights[::2]))
    assert len(az.summary(data, kind="stats")) == 8


def test_a_large_model_exports_labelled_coordinates():
    run = Simulator(0, 8, 900).gaussian()
    posterior = iterates_to_arviz(collect(run, torch.float64)).posterior
    label = posterior["coordinate"].values[100]
    column = posterior["coordinates"].sel(coordinate=label)[0]
    np.testing.assert_array_equal(column, run[:, int(label[2:-1])])
    assert posterior["projections"].shape == (1, 8, 64)


@pytest.mark.parametrize("kept", [1024, 100])
def test_trajectories_that_gave_snapshots_in_turn_are_read_apart(kept, monkeypatch):
    monkeypatch.setattr(trace, "MAX_SNAPSHOTS", kept)
    runs = np.stack([Simulator(seed, 50, 3).gaussian(0.6) for seed in range(4)])
    moments = collect(runs.swapaxes(0, 1).reshape(-1, 3)[:-1], torch.float64).moments
    report = SimpleNamespace(trajectories=4, source="gaussian", verdict="unchecked")
    source = SimpleNamespace(moments=moments, report=report)
    expected = runs[:, :49] if kept > 200 else runs[::2]
    np.testing.assert_array_equal(iterates_to_arviz(source).posterior["w"], expected)
    diagnosis = diagnose(source)
    assert diagnosis.verdict == "gaussian"
    assert diagnosis.directions["lag_one"].iloc[:3].mean() == pytest.approx(0.55, abs=0.1)

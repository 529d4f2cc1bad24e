import copy

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer.autoguide import AutoDelta
from scipy import stats

from benchmarks.diagnostics import Simulator, collect
from pyro_swag import (
    AutoSWAG,
    SWAGError,
    diagnose,
    iterates_to_arviz,
    likelihoods,
    metrics,
    plots,
    predict,
)
from tests.analysis.runs import jittered


@pytest.fixture(autouse=True)
def leaves_settings_alone():
    plt.get_backend()
    before = dict(matplotlib.rcParams)
    yield
    plt.close("all")
    assert dict(matplotlib.rcParams) == before


def line(ax, label):
    return next(line for line in ax.lines if line.get_label() == label).get_xydata()


def test_reliability_draws_each_bin_on_the_given_axes():
    probabilities = torch.tensor([[0.9, 0.1]] * 4 + [[0.35, 0.65]] * 2)
    ax = plt.subplots()[1]
    assert plots.plot_reliability({"m": (probabilities, [0, 0, 0, 1, 1, 0])}, ax=ax) is ax
    np.testing.assert_allclose(line(ax, "m (ECE 0.150)"), [[0.65, 0.5], [0.9, 0.75]], atol=1e-6)


def test_predictions_are_plotted_without_their_ignored_rows():
    swag, x, y = jittered(torch.nn.Linear(2, 3)), torch.randn(40, 2), torch.randint(3, (40,))
    y[30:] = -100
    prediction = predict(swag, x, likelihood="categorical", targets=y)
    ece = metrics.ece(prediction.mean[:30], y[:30])
    assert len(line(plots.plot_reliability({"m": prediction}), f"m (ECE {ece:.3f})"))
    shares = line(plots.plot_entropy({"m": prediction}, bins=4), "m")[:-1, 1]
    np.testing.assert_allclose(shares, np.histogram(prediction.entropy[:30], 4)[0] / 30)
    with pytest.raises(SWAGError, match="no labels"):
        plots.plot_reliability({"m": predict(swag, x, likelihood="categorical")})


def test_entropy_histograms_share_their_bins():
    ax = plots.plot_entropy({"seen": [0, 0, 0, 1.5], "unseen": torch.tensor([2.0, 2.0])}, bins=2)
    np.testing.assert_allclose(line(ax, "seen")[:2], [[0, 0.75], [1, 0.25]])
    np.testing.assert_allclose(line(ax, "unseen")[:2], [[0, 0], [1, 1]])


def test_traces_and_quantiles_show_the_chosen_weight():
    run = Simulator(0, 50, 8).gaussian() + 3
    swag = collect(run, torch.float64)
    (ax,) = plots.plot_traces(swag, ["w[2]"])
    np.testing.assert_allclose(line(ax, "iterate")[:, 1], run[:, 2])
    assert line(ax, "running mean")[-1, 1] == pytest.approx(run[:, 2].mean())
    (ax,) = plots.plot_qq(swag, "w[2]")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.sort(stats.zscore(run[:, 2])))
    assert [ax.get_title() for ax in plots.plot_qq(swag)][1:3] == ["principal direction 2", "w[0]"]
    with pytest.raises(SWAGError, match="not in the trace"):
        plots.plot_traces(swag, ["v"])
    with pytest.raises(SWAGError, match="6 panels"):
        plots.plot_traces(swag, axes=ax)


def test_a_collapsed_run_has_traces_but_no_spectrum_or_plane():
    swag = collect(np.ones((5, 2)))
    assert (line(plots.plot_traces(swag)[1], "iterate")[:, 1] == 1).all()
    for plot in (plots.plot_spectrum, plots.plot_plane):
        with pytest.raises(SWAGError, match="never moved|identical"):
            plot(swag)


def test_the_spectrum_is_that_of_the_covariance():
    simulator = Simulator(0, 50, 5)
    run = simulator.rotated(simulator.stretched(simulator.gaussian()))
    variances = np.linalg.eigvalsh(np.cov(run.T))[::-1]
    shares = line(plots.plot_spectrum(collect(run, torch.float64, rank=2)), "each direction")
    np.testing.assert_allclose(shares[:, 1], variances / variances.sum())


@pytest.mark.parametrize("size, variant", [(6, "swag"), (600, "swag"), (600, "diagonal")])
def test_the_plane_matches_dense_algebra_and_leaves_the_network_alone(size, variant):
    simulator = Simulator(0, 30, size)
    run = simulator.stretched(simulator.gaussian())
    swag = collect(run, torch.float64, rank=8, variant=variant)
    before, seen = copy.deepcopy(swag.weights.network.state_dict()), []

    def loss(net):
        seen.append(net["w"].numpy().copy())
        return net["w"].square().sum()

    ax = plots.plot_plane(swag, loss, resolution=3)
    deviations = (run - run.cumsum(0) / np.arange(1, 31)[:, None])[-8:]
    basis = np.linalg.svd(run - run.mean(0) if size == 6 else deviations, full_matrices=False)[2][
        :2
    ]
    expected = ((run if size == 6 else run[-8:]) - run.mean(0)) @ basis.T
    points = line(ax, "iterates")
    signs = np.sign(points[0] / expected[0])
    np.testing.assert_allclose(points, expected * signs, atol=1e-8)
    basis *= signs[:, None]
    precision = np.linalg.inv(basis @ swag.posterior().covariance_matrix.numpy() @ basis.T)
    ring = line(ax, "95% ellipse")
    np.testing.assert_allclose((ring @ precision * ring).sum(1), stats.chi2.ppf(0.95, 2))
    offsets = np.array(seen) - run.mean(0)
    np.testing.assert_allclose(offsets @ basis.T @ basis, offsets, atol=1e-8)
    assert len(seen) == 9 and torch.equal(before["w"], swag.weights.network["w"])


def test_a_sketch_has_a_plane_but_no_points():
    ax = plots.plot_plane(collect(Simulator(0, 30, 600).gaussian(), rank=4, sketch=True))
    assert [line.get_label() for line in ax.lines][0] == "50% ellipse"


def band(ax, x):
    vertices = ax.collections[0].get_paths()[0].vertices
    heights = vertices[np.isclose(vertices[:, 0], x), 1]
    return heights.min(), heights.max()


def test_regression_bands_are_the_central_intervals():
    x = torch.tensor([[2.0], [0.0], [1.0]])
    draws = x[:, 0] + torch.linspace(-1, 1, 201)[:, None]
    ax = plots.plot_regression(x, draws[:, None], levels=[0.9], data=(x, x))
    np.testing.assert_allclose(line(ax, "mean"), [[0, 0], [1, 1], [2, 2]], atol=1e-6)
    assert band(ax, 2) == pytest.approx((1.1, 2.9))

    swag = jittered(torch.nn.Linear(1, 1))
    prediction = predict(swag, x, likelihood=likelihoods.Gaussian(noise=0.5))
    expected = stats.norm.interval(0.95, prediction.mean[0, 0], prediction.variance[0, 0].sqrt())
    assert band(plots.plot_regression(x, prediction), 2) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(SWAGError, match="draws first"):
        plots.plot_regression(x, draws.T)


def test_coverage_of_intervals_that_are_half_too_narrow():
    quantiles = torch.tensor(stats.norm.ppf((np.arange(500) + 0.5) / 500))
    draws = quantiles[:, None].expand(-1, 500)
    ax = plots.plot_coverage({"right": draws, "narrow": draws / 2}, quantiles)
    levels, right = line(ax, "right").T
    np.testing.assert_allclose(right, levels, atol=0.01)
    expected = 2 * stats.norm.cdf(stats.norm.ppf((1 + levels) / 2) / 2) - 1
    np.testing.assert_allclose(line(ax, "narrow")[:, 1], expected, atol=0.01)


def test_coverage_is_nominal_for_counts_and_ignores_missing_targets():
    draws = dist.Poisson(0.7).sample((41, 4000))
    targets = draws[0].index_fill(0, torch.arange(1000), torch.nan)
    levels, observed = line(plots.plot_coverage({"right": draws[1:]}, targets), "right").T
    np.testing.assert_allclose(observed, levels, atol=0.035)


def test_marginals_overlay_guides_draws_and_point_estimates():
    def model(shift):
        pyro.sample("w", dist.Normal(torch.tensor([0.0, shift]), 1.0).to_event(1))
        pyro.sample("s", dist.LogNormal(0.0, 0.2))

    draws = {"w": 2 * torch.randn(2000, 1, 2), "s": torch.rand(2000, 1), "other": torch.rand(2000)}
    methods = {"prior": model, "draws": draws, "mode": AutoDelta(model)}
    axes = plots.plot_marginals(methods, 5.0, num_samples=400)
    assert [ax.get_xlabel() for ax in axes] == ["w[0]", "w[1]", "s"]
    for name, truth in {"prior": stats.norm(5, 1), "draws": stats.norm(0, 2)}.items():
        grid, density = line(axes[1], name).T
        np.testing.assert_allclose(density, truth.pdf(grid), atol=0.08)
    assert np.ptp(line(axes[1], "mode")[:, 0]) == 0
    with pytest.raises(SWAGError, match="in every method"):
        plots.plot_marginals({"draws": draws}, sites=["z"])


def test_a_guide_is_diagnosed_exported_and_drawn_over_its_potential():
    def model():
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 100.0).to_event(1))
        pyro.sample("y", dist.Normal(w, torch.tensor([2.0, 0.5])).to_event(1), obs=torch.ones(2))

    guide = AutoSWAG(model, num_snapshots=32, every=2, warmup_steps=10, progress=False)
    assert diagnose(guide).verdict == "too_few"
    guide.fit()
    assert diagnose(guide).num_snapshots == 32
    draws = iterates_to_arviz(guide).posterior["w"].values
    np.testing.assert_allclose(draws.mean((0, 1)), guide.moments.mean, atol=1e-5)
    ax = plots.plot_plane(guide, guide.potential(), resolution=5)
    # Whatever the plane's rotation, an ellipse's axes are the posterior's standard deviations.
    radii = np.hypot(*line(ax, "95% ellipse").T) / stats.chi2.ppf(0.95, 2) ** 0.5
    assert (radii.max(), radii.min()) == pytest.approx((2, 0.5), rel=0.05)

"""Guides that serve two modes, of known masses, from Gaussians and from chains."""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import AutoMultiSWAG, compare, diagnose, plots, to_arviz
from pyro_swag.core.randomness import seeded
from pyro_swag.fitting.result import ChainDraws, Result
from tests.scenarios import conjugate, fitted

Y = 2 + 0.5 * torch.special.ndtri((torch.arange(30) + 0.5) / 30)
GRID = torch.linspace(-3, 3, 6001, dtype=torch.float64)
PRIOR = dist.Normal(1.0, 2.0)
TERMS = dist.Normal(GRID.abs()[:, None], 0.5).log_prob(Y)
JOINT = PRIOR.log_prob(GRID) + TERMS.sum(1)
MASSES = JOINT.softmax(0)
UPPER = MASSES[GRID > 0].sum().item()


def unsigned(y):
    root = pyro.sample("root", PRIOR)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(root.abs(), 0.5), obs=y)
    pyro.deterministic("is_upper", (root > 0).float())


@pytest.fixture(scope="module")
def guides():
    with seeded(0, Y.device):
        mixture = AutoMultiSWAG(unsigned, progress=False).fit(Y)
        return {"mixture": mixture, "chains": mixture.correct(Y)}


def test_the_table_names_the_source_and_scores_both_modes(guides):
    guides = guides | {"gaussian": guides["mixture"].variant("gaussian")}
    reference = {"root": GRID[MASSES.multinomial(8000, replacement=True)]}
    table = compare(guides, train=(Y,), reference=reference)
    assert table["source"].tolist() == list(guides)
    assert table["check"].tolist() == ["passed", "converged", "suspect"]
    assert table["sd_ratio_min"].tolist() == pytest.approx([1, 1, 0.05], abs=0.06)
    evidence = JOINT.logsumexp(0).item() + np.log(1e-3)
    expected = [evidence, np.nan, evidence + np.log(UPPER)]
    assert table["elbo"].tolist() == pytest.approx(expected, abs=0.05, nan_ok=True)
    left_out = -(MASSES @ (-TERMS).exp()).log().sum().item()
    assert table["elpd_loo"].tolist() == pytest.approx([left_out] * 3, abs=0.15)


@pytest.mark.parametrize("source", ["mixture", "chains"])
def test_exports_and_plots_give_each_mode_its_mass(guides, source):
    posterior = to_arviz(guides[source], Y)["posterior"]
    assert posterior.attrs["source"] == source
    assert float(posterior["is_upper"].mean()) == pytest.approx(UPPER, abs=0.03)
    (ax,) = plots.plot_marginals({source: guides[source]}, Y)
    # A bandwidth from the overall sd would make the peak five times too low.
    assert ax.lines[0].get_ydata().max() == pytest.approx(1e3 * MASSES.max().item(), rel=0.2)
    plt.close("all")
    diagnosis = diagnose(guides[source])
    assert diagnosis.trusted and source in diagnosis.trust and not diagnosis.iterates_used


def test_a_mixture_guide_has_its_members_and_its_own_iterates(guides):
    assert len(diagnose(guides["mixture"]).members) == 2
    (ax,) = plots.plot_traces(guides["mixture"])
    assert ax.lines[0].get_ydata().mean() == pytest.approx(2, abs=0.1)
    plt.close("all")


@pytest.mark.parametrize("upper", [0.5, 0.75])
def test_thinning_the_chains_of_several_modes_keeps_their_masses(upper):
    data, guide, draws = conjugate(5), fitted(), 0.01 * torch.randn(8, 300, 3)
    draws[4:] += 20
    guide._hold(Result(chains=ChainDraws(draws, {"lp": draws[..., 0]}, (1 - upper, upper))))
    whole = to_arviz(guide, data.x, data.y)
    w = whole["posterior"]["w"].values[..., 0]
    assert w.shape == (4, 300 / upper) and (w > 10).mean() == upper
    np.testing.assert_array_equal(whole["sample_stats"]["lp"], w)
    thinned = to_arviz(guide, data.x, data.y, num_samples=w.size // 4, max_bytes=60_000)
    assert (thinned["posterior"]["w"].values > 10).mean() == pytest.approx(upper, abs=0.08)
    # Only the upper mode can explain this row, so its density is that mode's mass.
    row = compare([guide], torch.eye(3)[:1], torch.tensor([20.0]), num_samples=w.size // 4)
    found = np.exp(row["log_density"].item()) * 0.5 * (2 * np.pi) ** 0.5
    assert found == pytest.approx(upper, abs=0.08)

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer import SVI, Trace_ELBO

from pyro_swag import (
    AutoSWAG,
    SWAGError,
    SWAGInference,
    compare,
    diagnose,
    plots,
)

QUICK = {"num_snapshots": 30, "every": 2, "warmup_steps": 50, "progress": False}


def conjugate():
    w = pyro.sample("w", dist.Normal(torch.zeros(2), 10.0).to_event(1))
    pyro.sample("y", dist.Normal(w, torch.tensor([2.0, 0.5])).to_event(1), obs=torch.ones(2))


def notes(guide):
    drawn = [plot(guide) for plot in (plots.plot_traces, plots.plot_qq, plots.plot_spectrum)]
    firsts = [np.ravel(axes)[0] for axes in (*drawn, plots.plot_plane(guide))]
    found = [any("not used" in text.get_text() for text in ax.texts) for ax in firsts]
    plt.close("all")
    return found


def test_a_calibrated_guide_and_its_plots_say_that_the_iterates_were_not_used():
    guide = AutoSWAG(conjugate, **QUICK)
    assert diagnose(guide).trusted is False and "not been fitted" in diagnose(guide).trust
    diagnosis = diagnose(guide.fit())
    assert diagnosis.trusted and not diagnosis.iterates_used and diagnosis.num_snapshots == 30
    text = repr(diagnosis)
    assert text.startswith("Can this guide be trusted?") and "does not come from SGD" in text
    assert diagnosis.verdict not in text and "learning rate" not in text
    assert all(notes(guide))

    published = guide.variant("swag")
    diagnosis = diagnose(published)
    assert diagnosis.trusted is False and "calibrate()" in diagnosis.advice[0]
    assert f"Iterates: {diagnosis.verdict}" in str(diagnosis) and not any(notes(published))


def test_guides_from_the_users_own_loops_are_not_called_unfitted():
    by_svi, by_sgd = AutoSWAG(conjugate), AutoSWAG(conjugate)
    svi = SVI(conjugate, by_svi, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    sgd = SWAGInference(conjugate, by_sgd, pyro.optim.SGD({"lr": 0.05}), start=0, every=1)
    for _ in range(3):
        svi.step()
        sgd.step()
    assert diagnose(by_svi).trusted is None and "SVI loop" in diagnose(by_svi).trust
    assert not diagnose(by_svi).iterates_used
    assert diagnose(by_sgd).trusted is False and "iterates" in diagnose(by_sgd).trust


def test_a_networks_guide_is_judged_by_its_predictions():
    def model(x, y):
        first = pyro.sample("first", dist.Normal(0.0, 1.0).expand([4, 16]).to_event(2))
        last = pyro.sample("last", dist.Normal(0.0, 1.0).expand([16]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal((x @ first).tanh() @ last, 0.3), obs=y)

    x = torch.randn(300, 4)
    guide = AutoSWAG(model, recipe="network", epochs=20, progress=False).fit(x, x[:, 0].sin())
    diagnosis = diagnose(guide)
    assert diagnosis.trusted is None and diagnosis.iterates_used
    assert "network's guide" in diagnosis.trust
    assert not any(word in " ".join(diagnosis.advice) for word in ("correct(", "tune(", " rate"))


def test_a_wrong_guide_is_named_then_corrected_and_plotted_against_the_truth():
    def model():
        plain = pyro.sample("plain", dist.Normal(3.0, 1.0))
        pyro.sample("y", dist.Normal(plain, 1.0), obs=torch.tensor(3.0))
        pyro.sample("skewed", dist.Gumbel(0.0, 1.0))
        scale = pyro.sample("neck", dist.Normal(0.0, 1.0)).exp()
        pyro.sample("funnel", dist.Normal(torch.zeros(4), scale).to_event(1))

    guide = AutoSWAG(model, progress=False).fit()
    gaussian = guide.variant("gaussian")
    diagnosis = diagnose(gaussian)
    assert diagnosis.trusted is False and "correct()" in diagnosis.advice[0]
    assert "'neck'" in diagnosis.trust and "'plain'" not in diagnosis.trust
    diagnosis = diagnose(guide)
    assert diagnosis.trusted and "come from Markov chains" in diagnosis.trust
    assert "Iterates:" not in str(diagnosis)
    table = compare({"chains": guide, "gaussian": gaussian}, reference=guide, num_samples=200)
    assert table["check"].tolist() == ["converged", "suspect"]
    assert table["source"].tolist() == ["chains", "gaussian"]
    assert table["elbo"].isna().tolist() == [True, False]
    legend = plots.plot_marginals({"a": guide, "b": gaussian}, max_panels=1)[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["a", "b (suspect)"]

    axes = {ax.get_xlabel(): ax for ax in plots.plot_correction(guide, max_panels=4)}
    assert list(axes)[2:] == ["skewed", "plain"]
    # The true sd of the neck is 1, so the ratio is the guide's own sd.
    ratio = float(axes["neck"].get_title().split("×")[1])
    assert ratio == pytest.approx(gaussian.sample(4000)["neck"].std().item(), rel=0.15)
    heights, edges, _ = axes["plain"].patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.99, abs=0.01)
    with pytest.raises(SWAGError, match="AutoSWAG guide first"):
        plots.plot_correction(gaussian)
    with pytest.raises(SWAGError, match="Cannot plot"):
        plots.plot_correction(guide, sites=["missing"])
    plt.close("all")

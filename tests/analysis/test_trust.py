from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer import SVI, Trace_ELBO

from pyro_swag import (
    AutoMultiSWAG,
    AutoSWAG,
    SWAGError,
    SWAGInference,
    SWAGWarning,
    diagnose,
    plots,
)
from pyro_swag.analysis.findings import Finding, for_statistical_guide
from pyro_swag.analysis.trust import trust_in_chains, trust_in_gaussian
from pyro_swag.fitting.options import FitOptions
from pyro_swag.fitting.report import FitReport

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


@pytest.mark.parametrize(
    ("fields", "trusted", "words"),
    [
        ({"checked": True}, True, "Yes"),
        ({"checked": True, "converged": False}, None, "did not converge"),
        ({"checked": True, "interrupted": True}, False, "interrupted"),
        ({"converged": False}, False, "did not converge"),
        ({"pareto_k": 0.1}, None, "not checked"),
        ({"calibration": "none"}, False, "depends on the learning rate"),
        ({"recipe": "network", "calibration": "held_out"}, None, "Only for predictions"),
        ({"recipe": "network", "calibration": "none"}, None, "not chosen on held-out rows"),
    ],
)
def test_only_a_converged_fit_that_passed_its_check_is_trusted(fields, trusted, words):
    report = FitReport(**{"converged": True, "calibration": "dense", **fields})
    trust = trust_in_gaussian(report, 30)
    assert trust.trusted is trusted and words in trust.reason


def test_a_calibrated_guide_and_its_plots_say_that_the_iterates_were_not_used():
    guide = AutoSWAG(conjugate, **QUICK)
    assert diagnose(guide).trusted is False and "not been fitted" in diagnose(guide).trust
    diagnosis = diagnose(guide.fit())
    assert diagnosis.trusted and not diagnosis.iterates_used and diagnosis.num_snapshots == 30
    for text in (str(diagnosis), diagnosis._repr_html_().removeprefix("<h4>")):
        assert text.startswith("Can this guide be trusted?") and "does not come from SGD" in text
        assert diagnosis.verdict not in text and "learning rate" not in text
    assert all(notes(guide))

    published = guide.variant("swag")
    diagnosis = diagnose(published)
    assert diagnosis.trusted is False and "calibrate()" in diagnosis.advice[0]
    assert f"Iterates: {diagnosis.verdict}" in str(diagnosis) and not any(notes(published))


@pytest.mark.parametrize("fault", ["few", "correlated", "collapsed", "modes", "tails", "shape"])
def test_only_a_rate_that_the_user_set_is_blamed(fault):
    def blames(**options):
        return (
            "rate"
            in " ".join(for_statistical_guide(Finding(fault, ""), FitOptions(**options))).split()
        )

    assert not blames()
    assert blames(lr=0.1) == (fault in ("modes", "tails", "shape"))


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


def test_a_mixture_is_trusted_no_more_than_its_worst_member():
    guide = AutoSWAG(conjugate, **QUICK).fit()
    diagnosis = diagnose(AutoMultiSWAG(conjugate, [guide, guide.variant("swag")]))
    assert diagnosis.trusted is False and "1 cannot" in str(diagnosis)
    assert str(diagnosis).startswith("Can this guide be trusted?")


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
    assert diagnosis.trust.startswith("Only for predictions")
    assert not any(word in " ".join(diagnosis.advice) for word in ("correct(", "tune(", " rate"))


@pytest.mark.filterwarnings("ignore:The model has no observed site")
def test_a_wrong_guide_is_named_then_corrected_and_plotted_against_the_truth():
    def model():
        pyro.sample("plain", dist.Normal(3.0, 1.0))
        pyro.sample("skewed", dist.Gumbel(0.0, 1.0))
        scale = pyro.sample("neck", dist.Normal(0.0, 1.0)).exp()
        pyro.sample("funnel", dist.Normal(torch.zeros(4), scale).to_event(1))

    with pytest.warns(SWAGWarning, match="error bars"):
        guide = AutoSWAG(model, progress=False).fit()
    diagnosis = diagnose(guide)
    assert diagnosis.trusted is False and "correct()" in diagnosis.advice[0]
    assert "'neck'" in diagnosis.trust and "'plain'" not in diagnosis.trust

    corrected = guide.correct()
    diagnosis = diagnose(corrected)
    assert diagnosis.trusted and f"{corrected.report.ess:.0f}" in diagnosis.trust
    assert "too_few" not in str(diagnosis) + diagnosis._repr_html_()
    stuck = trust_in_chains(replace(corrected.report, converged=False, r_hat=1.7))
    assert stuck.trusted is False and "1.700" in stuck.reason

    axes = {ax.get_xlabel(): ax for ax in plots.plot_correction(guide, corrected, max_panels=4)}
    assert list(axes)[2:] == ["skewed", "plain"]
    # The true sd of the neck is 1, so the ratio is the guide's own sd.
    ratio = float(axes["neck"].get_title().split("×")[1])
    assert ratio == pytest.approx(guide.sample(4000)["neck"].std().item(), rel=0.15)
    heights, edges, _ = axes["plain"].patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.99, abs=0.01)
    with pytest.raises(SWAGError, match="AutoSWAG guide first"):
        plots.plot_correction(corrected, guide)
    with pytest.raises(SWAGError, match="Cannot plot"):
        plots.plot_correction(guide, corrected, sites=["missing"])
    plt.close("all")

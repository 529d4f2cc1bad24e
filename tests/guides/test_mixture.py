import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, WeighedPredictive
from pyro.infer.autoguide import init_to_value

from pyro_swag import AutoMultiSWAG, AutoSWAG, SWAGError, TooLargeError
from tests.guides.test_saving import FIXTURES
from tests.scenarios import QUICK


def two_modes():
    z = pyro.sample("z", dist.Normal(0.0, 2.0))
    pyro.sample("y", dist.Normal(z**2, 0.2), obs=torch.tensor(4.0))


def check_both_modes(guide):
    grid = torch.linspace(-3, 3, 6001)
    joint = dist.Normal(0.0, 2.0).log_prob(grid) + dist.Normal(grid**2, 0.2).log_prob(
        torch.tensor(4.0)
    )
    exact = joint.softmax(0) / 1e-3
    density = guide.distribution().log_prob(grid[:, None]).exp()
    assert density.sum().item() * 1e-3 == pytest.approx(1, abs=1e-3)
    assert (density - exact).abs().sum() * 1e-3 < 0.05


def test_both_modes_are_kept_with_the_right_density(tmp_path):
    guide = AutoMultiSWAG(two_modes, 2, **QUICK).fit()
    check_both_modes(guide)
    assert guide.report.source == "mixture" and guide.report.verdict == "passed"
    draws = Predictive(two_modes, guide=guide, num_samples=2000, parallel=True)()["z"]
    assert (draws > 0).float().mean().item() == pytest.approx(0.5, abs=0.04)
    assert guide.quantiles([0.25, 0.75])["z"].tolist() == pytest.approx([-2, 2], abs=0.02)
    assert WeighedPredictive(two_modes, guide=guide, num_samples=30)().log_weights.std() < 0.1
    guide.save(tmp_path / "mixture")
    check_both_modes(AutoMultiSWAG(two_modes).load(tmp_path / "mixture"))
    check_both_modes(AutoMultiSWAG(two_modes, guide.members))


def test_the_version_1_fixture_opens():
    guide = AutoMultiSWAG(two_modes).load(FIXTURES / "guide-mixture-v1.safetensors")
    assert guide()["z"].abs().item() == pytest.approx(2, abs=0.3)
    check_both_modes(guide)


def test_given_members_are_weighted_by_mass_however_many_found_each_mode(tmp_path):
    def model():
        z = pyro.sample("z", dist.Normal(1.0, 2.0))
        pyro.sample("y", dist.Normal(z**2, 0.2), obs=torch.tensor(4.0))

    starts = [init_to_value(values={"z": torch.tensor(z)}) for z in (-2.0, -2.1, 2.0)]
    members = [AutoSWAG(model, init_loc_fn=start, restarts=0, **QUICK) for start in starts]
    guide = AutoMultiSWAG(model, members).fit()
    guide.save(tmp_path / "mixture")
    for each in (guide, AutoMultiSWAG(model).load(tmp_path / "mixture")):
        share = (each.sample(4000)["z"] > 0).float().mean()
        assert share.item() == pytest.approx(torch.tensor(1.0).sigmoid().item(), abs=0.01)
        assert len(each.members) == 3 and each.report.verdict == "passed"
    assert abs((guide.correct().sample(2000)["z"] > 0).float().mean() - share) < 0.02


def test_members_with_their_own_parameters_are_refused_and_so_are_too_many():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        shift = pyro.param("shift", torch.zeros(()))
        pyro.sample("y", dist.Normal(z + shift, 1), obs=torch.ones(()))

    with pytest.raises(SWAGError, match="'shift'"):
        AutoMultiSWAG(model, [AutoSWAG(model, **QUICK)]).fit()
    with pytest.raises(TooLargeError, match="members"):
        AutoMultiSWAG(model, 10**9)
    with pytest.raises(TooLargeError, match="restarts"):
        AutoSWAG(model, restarts=10**12, progress=False).fit()

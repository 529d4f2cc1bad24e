import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, WeighedPredictive

from pyro_swag import AutoMultiSWAG, SWAGError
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
    density = guide.get_posterior().log_prob(grid[:, None]).exp()
    assert density.sum().item() * 1e-3 == pytest.approx(1, abs=1e-3)
    assert (density - exact).abs().sum() * 1e-3 < 0.05


def test_both_modes_are_kept_with_the_right_density(tmp_path):
    guide = AutoMultiSWAG(two_modes, 2, **QUICK).fit()
    check_both_modes(guide)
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


def test_model_parameters_are_refused():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample(
            "y", dist.Normal(z + pyro.param("shift", torch.zeros(())), 1), obs=torch.ones(())
        )

    with pytest.raises(SWAGError, match="'shift'"):
        AutoMultiSWAG(model, 2, **QUICK).fit()

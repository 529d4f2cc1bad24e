import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import AutoSWAG, compare


def network(x, y=None):
    first = pyro.sample("first", dist.Normal(torch.zeros(5, 8), 3.0).to_event(2))
    second = pyro.sample("second", dist.Normal(torch.zeros(8), 3.0).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(torch.tanh(x @ first) @ second, noise), obs=y)


@pytest.mark.filterwarnings("ignore:The posterior is far from Gaussian")
def test_held_out_rows_decide_a_networks_calibration():
    x = torch.randn(400, 5)
    y = torch.sin(x[:, 0]) + 0.3 * torch.randn(400)
    guide = AutoSWAG(network, progress=False, num_snapshots=50).fit(x[:60], y[:60])
    assert set(guide.report.held_out) == {"temperature 1", "temperature 0.1", "iterates"}
    table = compare({"default": guide, "published": guide.variant("swag")}, x[60:], y[60:])
    assert table.loc["default", "log_density"] > table.loc["published", "log_density"]
    assert table.loc["default", "coverage"] > 0.85

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, config_enumerate
from pyro.infer.autoguide import AutoGuideList, AutoNormal, init_to_value

from pyro_swag import AutoSWAG, SWAGError, SWAGInference
from tests.guides.test_pyro_interface import two_blocks
from tests.scenarios import conjugate, regression


def run(svi, steps, *args, **kwargs):
    return [svi.step(*args, **kwargs) for _ in range(steps)]


def test_snapshots_are_the_iterates_of_plain_sgd_at_the_stated_steps():
    def model():
        pyro.sample(
            "y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=torch.zeros(())
        )

    guide = AutoSWAG(
        model, calibrate=False, init_loc_fn=init_to_value(values={"z": torch.ones(())})
    )
    scheduler = pyro.optim.StepLR(
        {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.25}, "step_size": 1, "gamma": 0.2}
    )
    svi = SWAGInference(model, guide, scheduler, Trace_ELBO(), start=3, every=2)
    first_loss = svi.evaluate_loss()
    assert svi.step() == pytest.approx(first_loss) == pytest.approx(1 + 1.8379, abs=1e-3)
    scheduler.step()
    run(svi, 7)
    iterates = 0.5 * 0.9 ** torch.tensor([2.0, 4, 6])  # The gradient is 2z.
    assert guide.num_snapshots == 3
    assert guide.loc.item() == pytest.approx(iterates.mean().item())


def test_one_call_calibrates_after_a_minibatch_loop():
    data, guide = conjugate(), AutoSWAG(regression, progress=False)
    svi = SWAGInference(regression, guide, pyro.optim.Adam({"lr": 0.05}), start=40, every=2)
    run(svi, 60, data.x, data.y, batch_size=20)
    with pytest.raises(SWAGError, match="calibrate"):
        guide.get_posterior()
    assert svi.calibrate(data.x, data.y, batch_size=20) is guide
    data.check(guide.get_posterior())


def test_the_mean_field_elbo_keeps_the_jacobian():
    def model():
        pyro.sample(
            "y", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=torch.tensor(4.0)
        )

    guide = AutoSWAG(model, variant="swa")
    run(
        SWAGInference(model, guide, pyro.optim.SGD({"lr": 0.1}), TraceMeanField_ELBO(), start=30),
        30,
    )
    assert guide.median()["rate"].item() == pytest.approx(6 / 2, abs=0.01)


def test_a_guide_list_trains_its_other_parts_by_svi():
    data, guide = conjugate(), AutoGuideList(two_blocks)
    guide.append(AutoSWAG(poutine.block(two_blocks, expose=["rest"]), progress=False))
    guide.append(AutoNormal(poutine.block(two_blocks, hide=["rest"])))
    svi = SWAGInference(two_blocks, guide, pyro.optim.Adam({"lr": 0.1}), start=150, every=2)
    run(svi, 180, data.x, data.y)
    svi.calibrate(data.x, data.y)
    assert guide.median()["a"].item() == pytest.approx(data.mean[0].item(), abs=0.2)
    assert torch.allclose(guide[0].get_posterior().stddev.double(), data.sd[1:], rtol=0.02)


def test_enumeration():
    @config_enumerate
    def model(y):
        shift = pyro.sample("shift", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            side = pyro.sample("side", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(shift * (2 * side - 1), 0.1), obs=y)

    guide = AutoSWAG(model, variant="swa")
    svi = SWAGInference(
        model, guide, pyro.optim.Adam({"lr": 0.05}), TraceEnum_ELBO(1, 1), start=100
    )
    run(svi, 120, torch.tensor([-2.0, 2.0, -2.0]))
    assert guide.median()["shift"].item() == pytest.approx(2, abs=0.05)


def test_a_saved_loop_continues_bit_for_bit(tmp_path):
    data = conjugate()

    def loop(guide, steps):
        svi = SWAGInference(regression, guide, pyro.optim.SGD({"lr": 1e-4}), start=2, every=2)
        run(svi, steps, data.x, data.y)
        return guide

    def new():
        start = init_to_value(values={"w": torch.ones(3)})
        return AutoSWAG(regression, rank=4, calibrate=False, init_loc_fn=start)

    loop(new(), 7).save(tmp_path / "half")
    resumed, whole = loop(new().load(tmp_path / "half"), 5), loop(new(), 12)
    assert resumed.num_snapshots == 6
    assert torch.equal(resumed.get_posterior().cov_factor, whole.get_posterior().cov_factor)
    assert torch.equal(resumed.loc, whole.loc)


def test_a_diverging_step_is_undone():
    data, guide = conjugate(), AutoSWAG(regression, calibrate=False)
    svi = SWAGInference(regression, guide, pyro.optim.SGD({"lr": 1e-4}), start=0, every=1)
    run(svi, 3, data.x, data.y)
    before = guide.loc
    with pytest.raises(SWAGError, match="'w' became NaN"):
        svi.step(data.x, data.y * 1e37)
    assert torch.equal(guide.loc, before)
    svi.step(data.x, data.y)
    assert guide.num_snapshots == 4


def test_too_few_or_identical_snapshots_are_refused():
    data, guide = conjugate(), AutoSWAG(regression, calibrate=False)
    svi = SWAGInference(regression, guide, pyro.optim.SGD({"lr": 0.0}), start=0, every=1)
    for message in ("at least 2 snapshots", "identical"):
        svi.step(data.x, data.y)
        with pytest.raises(SWAGError, match=message):
            guide.get_posterior()


def test_another_guide_is_refused():
    with pytest.raises(SWAGError, match="needs an AutoSWAG"):
        SWAGInference(regression, AutoNormal(regression), pyro.optim.Adam({}))

"""`SWAGInference`, and global latents beside an amortised guide for the local ones."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, config_enumerate
from pyro.infer.autoguide import AutoGuideList, AutoNormal, init_to_value

from pyro_swag import AutoSWAG, SWAGError, SWAGInference
from tests.guides.test_pyro_interface import two_blocks
from tests.scenarios import conjugate, fitted, regression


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
    for read in (guide.get_posterior, guide.sample, guide.summary, lambda: guide(data.x)):
        with pytest.raises(SWAGError, match="calibrate"):
            read()
    assert torch.equal(guide.median()["w"], guide.variant("swag").loc)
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


def test_a_finished_fit_stands_until_the_first_snapshot(tmp_path):
    data, guide = conjugate(), fitted()
    svi = SWAGInference(regression, guide, pyro.optim.Adam({"lr": 0.1}), start=5)
    before = guide.state_dict()
    svi.evaluate_loss(data.x, data.y)
    torch.testing.assert_close(guide.state_dict(), before, rtol=0, atol=0)
    run(svi, 4, data.x, data.y)
    guide.save(tmp_path / "guide")
    data.check(guide.load(tmp_path / "guide").get_posterior())
    svi.step(data.x, data.y)
    assert guide.num_snapshots == 1


def test_another_guide_is_refused():
    with pytest.raises(SWAGError, match="needs an AutoSWAG"):
        SWAGInference(regression, AutoNormal(regression), pyro.optim.Adam({}))


ROWS = 60
Y = 1.5 + 2**0.5 * torch.randn(ROWS, generator=torch.Generator().manual_seed(0))
#: With z summed out, each y is N(centre, 2).
PRECISION = ROWS / 2 + 1 / 25
MEAN, SD = Y.sum().item() / 2 / PRECISION, PRECISION**-0.5


def with_locals(y):
    centre = pyro.sample("centre", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", ROWS, subsample_size=20) as rows:
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(centre, 1.0)), 1.0), obs=y[rows])


def guide_with(part):
    def guide(y):
        centre = part(y)["centre"]
        with pyro.plate("rows", ROWS, subsample_size=20) as rows:
            # The exact conditional, so that the best global guide is the exact marginal.
            pyro.sample("z", dist.Normal((centre + y[rows]) / 2, 0.5**0.5))

    return guide


def global_part():
    return AutoSWAG(poutine.block(with_locals, expose=["centre"]), progress=False)


def test_swag_inference_calibrates_through_the_local_guide():
    part = global_part()
    svi = SWAGInference(
        with_locals, guide_with(part), pyro.optim.Adam({"lr": 0.1}), start=30, every=2
    )
    for _ in range(60):
        svi.step(Y)
    with pytest.raises(SWAGError, match="SWAGInference, whose calibrate"):
        part.calibrate(Y)
    svi.calibrate(Y)
    assert part.loc.item() == pytest.approx(MEAN, abs=0.02 * SD)
    assert part.get_posterior().stddev.item() == pytest.approx(SD, rel=0.02)


def test_stock_svi_needs_no_calibration():
    part = global_part()
    svi = SVI(with_locals, guide_with(part), pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(400):
        svi.step(Y)
    assert part.loc.item() == pytest.approx(MEAN, abs=0.3 * SD)
    assert part.get_posterior().stddev.item() == pytest.approx(SD, rel=0.15)


def test_a_function_that_calls_no_swag_guide_is_refused():
    with pytest.raises(SWAGError, match="needs an AutoSWAG"):
        SWAGInference(with_locals, lambda y: None, pyro.optim.Adam({})).step(Y)

import copy
import pickle
import shutil
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive

from pyro_swag import SWAG, AutoSWAG, SWAGError, SWAGInference, SWAGWarning
from tests.guides.test_pyro_interface import Linear
from tests.scenarios import QUICK, conjugate, fitted, regression

FIXTURES = Path(__file__).parent.parent / "fixtures"


def seeded_predictions(model, guide, x):
    pyro.set_rng_seed(5)
    return Predictive(model, guide=guide, num_samples=5)(x)["y"]


def test_a_fresh_guide_loads_and_predicts_the_same_without_y(tmp_path):
    x = conjugate().x[:7]
    fitted().save(str(tmp_path / "guide"))
    loaded = AutoSWAG(regression).load(tmp_path / "guide")
    assert torch.equal(loaded.median()["w"], fitted().median()["w"])
    assert loaded.report == fitted().report
    assert torch.equal(*(seeded_predictions(regression, g, x) for g in (loaded, fitted())))
    assert loaded(x.double())["w"].dtype == torch.float32  # It met the model in float32.
    assert AutoSWAG(regression).load(tmp_path / "guide")(x.double())["w"].dtype == torch.float64


def test_the_models_own_parameters_are_saved_too(tmp_path):
    data, model = conjugate(), Linear()
    guide = AutoSWAG(model, **QUICK).fit(data.x, data.y + 5)
    expected = seeded_predictions(model, guide, data.x)
    guide.save(tmp_path / "guide")
    pyro.clear_param_store()
    fresh = Linear()
    loaded = AutoSWAG(fresh).load(tmp_path / "guide")
    assert torch.equal(seeded_predictions(fresh, loaded, data.x), expected)


def test_the_version_1_fixture_opens():
    guide = AutoSWAG(regression).load(FIXTURES / "guide-v1.safetensors")
    data = conjugate()
    data.check(guide.get_posterior())
    assert guide.num_snapshots == 40 and guide.report.calibration == "dense"
    assert guide(data.x)["w"].shape == (3,)


def test_a_nested_state_dict_loads_with_weights_only(tmp_path):
    torch.save(torch.nn.ModuleDict({"guide": fitted()}).state_dict(), tmp_path / "parent.pt")
    state = torch.load(tmp_path / "parent.pt", weights_only=True)
    before = copy.deepcopy(state)
    parent = torch.nn.ModuleDict({"guide": AutoSWAG(regression)})
    parent.load_state_dict(state)
    conjugate().check(parent["guide"].get_posterior())
    assert state.keys() == before.keys() and all(torch.equal(state[k], before[k]) for k in state)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_copies_work_and_leave_the_original_working(duplicate):
    data = conjugate()
    guide = AutoSWAG(lambda x, y=None: regression(x, y), schedule=lambda n: 1, **QUICK)
    twin = duplicate(guide.fit(data.x, data.y))
    assert torch.equal(*(seeded_predictions(regression, g, data.x) for g in (twin, guide)))
    guide.fit(data.x, -data.y)
    data.check(twin.get_posterior())


def test_a_file_for_another_model_is_refused(tmp_path):
    data = conjugate()
    fitted().save(tmp_path / "guide")
    with pytest.raises(SWAGError, match=r"different architecture: 'w' is \(3,\)"):
        AutoSWAG(regression).load(tmp_path / "guide")(data.x[:, :2])

    def positive(x, y=None):
        pyro.sample("w", dist.LogNormal(torch.zeros(3), 1.0).to_event(1))

    with pytest.raises(SWAGError, match="support"):
        AutoSWAG(positive).load(tmp_path / "guide")(data.x)
    other = AutoSWAG(regression, **QUICK).fit(data.x[:, :2], data.y)
    before = other.loc
    with pytest.raises(SWAGError, match="different architecture"):
        other.load(tmp_path / "guide")
    assert torch.equal(other.loc, before)
    with pytest.raises(SWAGError, match="saved by AutoSWAG"):
        SWAG(torch.nn.Linear(1, 1)).load(tmp_path / "guide")


def stop_at(step, error):
    def schedule(now):
        if now == step:
            raise error
        return 1.0

    return schedule


def test_ctrl_c_keeps_the_snapshots_and_fit_continues():
    data, steps = conjugate(), []

    def schedule(step):
        steps.append(step)
        if len(steps) == 200:
            raise KeyboardInterrupt
        return 1.0

    with pytest.warns(SWAGWarning, match="interrupted after 15 snapshots"):
        guide = AutoSWAG(regression, schedule=schedule, **QUICK).fit(data.x, data.y)
    assert guide.report.interrupted and guide.variant("swag").distribution().stddev.min() > 0
    first = guide.moments.trace.values()
    data.check(guide.fit(data.x, data.y).get_posterior())
    assert torch.equal(guide.moments.trace.values()[:15], first) and guide.num_snapshots == 40


def test_a_crashed_fit_resumes_from_its_checkpoint(tmp_path):
    data, steps = conjugate(), []
    options = {"checkpoint": tmp_path / "fit", "checkpoint_every": 50, **QUICK}
    with pytest.raises(OSError, match="power"):
        AutoSWAG(regression, schedule=stop_at(270, OSError("power")), **options).fit(data.x, data.y)
    guide = AutoSWAG(regression, schedule=lambda n: steps.append(n) or 1, **options)
    data.check(guide.fit(data.x, data.y).get_posterior())
    assert steps == list(range(250, 320))
    data.check(AutoSWAG(regression).load(tmp_path / "fit").get_posterior())


def test_a_checkpoint_of_other_data_is_not_resumed(tmp_path):
    data = conjugate()
    options = {"checkpoint": tmp_path / "fit", "checkpoint_every": 50, "calibrate": False, **QUICK}
    with pytest.raises(OSError):
        AutoSWAG(regression, schedule=stop_at(270, OSError()), **options).fit(data.x, -data.y)
    with pytest.warns(SWAGWarning, match="other data"):
        guide = AutoSWAG(regression, **options).fit(data.x, data.y)
    assert ((guide.loc - data.mean).abs() < data.sd).all()


def test_a_loader_of_other_data_of_the_same_length_is_not_resumed(tmp_path):
    data = conjugate()
    options = {"checkpoint": tmp_path / "fit", "checkpoint_every": 50, **QUICK}
    other, ours = ([*zip(data.x.split(50), y.split(50), strict=True)] for y in (-data.y, data.y))
    with pytest.raises(OSError):
        AutoSWAG(regression, schedule=stop_at(150, OSError()), **options).fit(other)
    with pytest.warns(SWAGWarning, match="unfinished fit, with"):
        AutoSWAG(regression).load(tmp_path / "fit")
    with pytest.warns(SWAGWarning, match="other data"):
        data.check(AutoSWAG(regression, **options).fit(ours).get_posterior())


@pytest.mark.parametrize("name", ["missing/fit", "."])
def test_a_bad_checkpoint_path_is_refused_before_any_step(tmp_path, name):
    data = conjugate()
    guide = AutoSWAG(regression, checkpoint=tmp_path / name, schedule=stop_at(0, AssertionError()))
    with pytest.raises(OSError, match="Cannot save"):
        guide.fit(data.x, data.y)


def test_a_full_disk_does_not_lose_the_fit(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    data = conjugate()
    monkeypatch.setattr("pyro_swag.core.files.save_file", full)
    with pytest.warns(SWAGWarning, match="No space left.*not lost"):
        guide = AutoSWAG(regression, checkpoint=tmp_path / "fit", **QUICK).fit(data.x, data.y)
    data.check(guide.get_posterior())


def test_a_version_1_checkpoint_resumes(tmp_path):
    data, steps = conjugate(), []
    path = shutil.copy(FIXTURES / "guide-unfinished-v1.safetensors", tmp_path)
    guide = AutoSWAG(regression, checkpoint=path, schedule=lambda n: steps.append(n) or 1, **QUICK)
    data.check(guide.fit(data.x, data.y).get_posterior())
    assert steps == list(range(250, 320))


def test_a_version_1_loop_continues():
    data = conjugate()
    guide = AutoSWAG(regression).load(FIXTURES / "guide-loop-v1.safetensors")
    before = guide.iterate.point.detach().clone()
    svi = SWAGInference(regression, guide, pyro.optim.SGD({"lr": 1e-4}), start=2, every=2)
    svi.step(data.x, data.y)
    gradient = data.covariance.inverse() @ (before - data.mean)
    assert torch.allclose(guide.iterate.point.double(), before - 1e-4 * gradient, atol=1e-5)
    assert (guide.iterate.steps, guide.num_snapshots) == (8, 4)


@pytest.mark.parametrize("name", ["guide-v2", "guide-svi-v2"])
def test_the_version_2_fixtures_open(name):
    guide = AutoSWAG(regression).load(FIXTURES / f"{name}.safetensors")
    conjugate().check(guide.get_posterior())
    assert guide.report.recipe == ("svi" if "svi" in name else "statistical")


def test_a_finished_fit_outlasts_an_interrupted_one_which_can_still_be_finished(tmp_path):
    first, second, path, steps = conjugate(), conjugate(seed=1), tmp_path / "fit", []

    def schedule(step):
        steps.append(step)
        if len(steps) == 320 + 200:
            raise KeyboardInterrupt
        return 1.0

    options = {"schedule": schedule, "checkpoint": path, "checkpoint_every": 50, **QUICK}
    guide = AutoSWAG(regression, **options).fit(first.x, first.y)
    with pytest.warns(SWAGWarning, match="keeps its last result"):
        guide.fit(second.x, second.y)
    first.check(guide.distribution())
    first.check(AutoSWAG(regression).load(path).distribution())
    steps.clear()
    second.check(AutoSWAG(regression, **options).fit(second.x, second.y).distribution())
    assert steps[0] == 195 and list(tmp_path.iterdir()) == [path]
    second.check(AutoSWAG(regression).load(path).distribution())


def test_a_state_whose_gaussian_lacks_a_latent_is_refused():
    state = fitted().state_dict()
    cut = {key: value[..., :2] for key, value in state.items() if key.startswith("gaussian/")}
    with pytest.raises(SWAGError, match="damaged"):
        AutoSWAG(regression).load_state_dict(state | cut)

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyro_swag import SWAG, MultiSWAG, Predictor, predict
from pyro_swag.core.errors import StateError
from pyro_swag.core.files import write_state
from pyro_swag.networks.posterior import Tuning
from tests.core.scenarios import dense_parts, rng
from tests.networks.scenarios import collected, fingerprint, mlp, normalised, rows, wander

X = rows(5, 4)
FIXTURES = Path(__file__).parents[1] / "fixtures"
#: The weights and bias of an nn.Linear(2, 1) in each snapshot of the fixtures, at rank 3.
FIXTURE_SNAPSHOTS = torch.tensor([[0.0, 1, 2], [4, 1, 0], [2, 3, 1], [1, -1, 5], [3, 0, 2]])


def seeded(posterior):
    return predict(posterior, X, num_samples=4, bn_data=False, generator=rng()).mean


def tuned_subset():
    """Its predictions depend on buffers, on weights that are not collected, and on tuning."""
    net = normalised()
    net(X)
    swag = collected(net, params="3")
    swag.tuning = Tuning(2.0, 0.25, temperature=1.5, likelihood="categorical")
    return swag


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_a_file_predicts_the_same_with_a_fresh_network_which_it_leaves_alone(tmp_path):
    swag, net = tuned_subset(), normalised()
    swag.variant("diagonal").tuning = Tuning(noise=(0.1, 0.2, 0.3), likelihood="gaussian")
    before = fingerprint(net)
    swag.save(str(tmp_path / "swag"))
    loaded = SWAG(net, params="3").load(tmp_path / "swag")
    assert torch.equal(seeded(loaded), seeded(swag))
    assert torch.equal(loaded.swa_network(False)(X), swag.swa_network(False)(X))
    assert loaded.collection.tunings == swag.collection.tunings
    assert fingerprint(net) == before
    loaded.save(tmp_path / "swag")
    assert torch.equal(seeded(SWAG(normalised(), params="3").load(tmp_path / "swag")), seeded(swag))


def test_a_new_process_predicts_the_same(tmp_path):
    swag = collected(nn.Linear(4, 3))
    swag.save(tmp_path / "swag")
    script = f"""
import torch
from pyro_swag import SWAG, predict
swag = SWAG(torch.nn.Linear(4, 3)).load({str(tmp_path / "swag")!r})
generator = torch.Generator().manual_seed(0)
print(predict(swag, torch.tensor({X.tolist()}), num_samples=4, generator=generator).mean.tolist())
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert printed.decode().strip() == str(seeded(swag).tolist())


@pytest.mark.parametrize("options", [{}, {"sketch": True}, {"deviation_dtype": torch.bfloat16}])
def test_three_and_three_more_equal_six(tmp_path, options):
    net = mlp()
    whole = wander(SWAG(net, rank=2, **options), 3)
    whole.save(tmp_path / "swag")
    resumed = SWAG(copy.deepcopy(net)).load(tmp_path / "swag")
    for swag in (whole, resumed):
        wander(swag, 3, seed=1)
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_an_empty_collector_saves_too(tmp_path):
    SWAG(mlp(), rank=7).save(tmp_path / "swag")
    loaded = collected(mlp()).load(tmp_path / "swag")
    assert (loaded.rank, loaded.num_snapshots) == (7, 0)


def test_a_nested_state_dict_is_a_copy_that_loading_leaves_alone():
    def parent(swag):
        return nn.ModuleDict({"swag": swag, "net": swag.weights.network})

    swag, fresh = collected(mlp()), SWAG(mlp())
    expected, state = seeded(swag), parent(swag).state_dict()
    wander(swag)
    state = through_torch_save(state)
    before = copy.deepcopy(state)
    parent(fresh).load_state_dict(state)
    assert torch.equal(seeded(fresh), expected)
    wander(fresh)
    assert_close(state, before, atol=0, rtol=0)
    assert len(list(parent(swag).parameters())) == 4
    only_net = {key: value for key, value in state.items() if key.startswith("net.")}
    with pytest.raises(RuntimeError, match="Missing key.*swag"):
        parent(fresh).load_state_dict(only_net)


def test_a_network_can_hold_its_own_collector():
    net, fresh = nn.Linear(4, 3), nn.Linear(4, 3)
    net.swag, fresh.swag = collected(net), SWAG(fresh)
    fresh.load_state_dict(net.state_dict())
    assert torch.equal(seeded(fresh.swag), seeded(net.swag))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    swag = collected(mlp())
    for original in (swag, MultiSWAG([swag, collected(mlp())]), Predictor(swag, num_samples=2)):
        expected = seeded(original)
        assert torch.equal(seeded(duplicate(original)), expected)
        wander(duplicate(swag))
        assert torch.equal(seeded(original), expected)


def test_without_fixed_weights_the_live_ones_apply(tmp_path):
    net = mlp()
    swag = collected(net, params="2", save_fixed=False)
    swag.save(tmp_path / "swag")
    assert not any("fixed" in key for key in swag.state_dict())
    assert torch.equal(seeded(SWAG(net, params="2").load(tmp_path / "swag")), seeded(swag))


def test_a_failed_load_says_why_and_changes_nothing(tmp_path):
    swag = collected(mlp())
    expected, state = seeded(swag), collected(mlp())._state()
    torch.save(mlp().state_dict(), tmp_path / "not a SWAG file")
    collected(mlp(2)).save(tmp_path / "different architecture")
    MultiSWAG([swag]).save(tmp_path / "saved by MultiSWAG")
    write_state(tmp_path / "damaged", "SWAG", {**state, "tunings": {"swag": {"unknown": 1}}})
    for path in tmp_path.iterdir():
        with pytest.raises(StateError) as caught:
            swag.load(path)
        assert path.name in str(caught.value).replace(str(path), "")
    with pytest.raises(StateError, match="not a SWAG file"):
        swag.load_state_dict(mlp().state_dict())
    with pytest.raises(StateError, match="missing"):
        swag.load_state_dict({k: v for k, v in swag.state_dict().items() if "mean" not in k})
    assert torch.equal(seeded(swag), expected)


def test_a_mixture_loads_wholly_or_not_at_all(tmp_path):
    mixture = MultiSWAG([collected(mlp()), collected(mlp())])
    mixture.tuning = Tuning(2.0, 1.0, temperature=3.0)
    mixture.save(tmp_path / "mixture")
    loaded = MultiSWAG([SWAG(mlp()), SWAG(mlp())]).load(tmp_path / "mixture")
    assert torch.equal(seeded(loaded), seeded(mixture))
    assert torch.equal(loaded.sample(3, rng()), mixture.sample(3, rng()))
    first = SWAG(mlp())
    for members, message in [([first], "has 2 members"), ([first, SWAG(mlp(2))], "architecture")]:
        with pytest.raises(StateError, match=message):
            MultiSWAG(members).load(tmp_path / "mixture")
    assert first.num_snapshots == 0


def test_version_one_files_still_load():
    mean, diagonal, low_rank = (part.float() for part in dense_parts(FIXTURE_SNAPSHOTS, 3))
    swag = SWAG(nn.Linear(2, 1)).load(FIXTURES / "collector-v1.safetensors")
    assert (swag.num_snapshots, swag.tuning.noise) == (5, 0.1)
    assert_close(swag.posterior().mean, mean)
    assert_close(swag.posterior().covariance_matrix, 2 * diagonal + 0.25 * low_rank)
    members = [SWAG(nn.Linear(2, 1)) for _ in range(2)]
    MultiSWAG(members).load(FIXTURES / "multiswag-v1.safetensors")
    for member, sign in zip(members, (1, -1), strict=True):
        assert_close(member.posterior().mean, sign * mean)
        assert_close(member.posterior().covariance_matrix, (diagonal + low_rank) / 2)

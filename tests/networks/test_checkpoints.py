"""SWAG from saved checkpoints, against a collector that watched the same run."""

import copy
import random
import warnings
import weakref
from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.testing import assert_close

from pyro_swag import SWAG, SWAGError, SWAGWarning, predict
from pyro_swag.core.errors import DivergenceError, NotFittedError, StateError
from tests.core.scenarios import rng
from tests.networks.scenarios import Tokens, collected, fingerprint, mlp, normalised, rows

X = rows(64, 4)
Y = X[:, :3].argmax(1)
STEPS = range(7, 13)  # As text, 10 would come before 7.


def run(seed=0, start=None, count=6, decay=1.0, **options):
    """A live collector, and a state dict for each of its snapshots."""
    torch.manual_seed(seed)
    net = normalised()
    if start is not None:
        net.load_state_dict(start)
    swag, states = SWAG(net, **{"rank": 3, **options}), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for epoch in range(-10, count):
        for chosen in torch.randperm(len(X)).split(16):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(X[chosen]), Y[chosen]).backward()
            optimizer.step()
        if epoch >= 0:
            optimizer.param_groups[0]["lr"] *= decay
            swag.collect()
            states.append(copy.deepcopy(net.state_dict()))
    return swag, states


@pytest.fixture(scope="module")
def watched():
    return run()


def assert_same(swag, expected):
    assert swag.num_snapshots == expected.num_snapshots
    assert_close(swag.posterior().mean, expected.posterior().mean)
    assert_close(swag.posterior().covariance_matrix, expected.posterior().covariance_matrix)
    options = {"likelihood": "categorical", "num_samples": 2, "bn_data": False}
    assert_close(*(predict(each, X, generator=rng(), **options).mean for each in (swag, expected)))


def saved(folder, states, name="step{}.pt", write=torch.save, steps=STEPS):
    paths = [folder / name.format(step) for step in steps]
    for state, path in zip(states, paths, strict=True):
        path.parent.mkdir(exist_ok=True)
        write(state, path)
    return paths


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@dataclass
class Config:
    depth: int = 2


class Settings(dict):
    """As yacs, EasyDict and Lightning make them."""


def with_extras(state, path, **options):
    extras = {"args": Namespace(lr=0.1), "accuracy": np.float32(0.9)}
    if not options:
        history = defaultdict(list, loss=[np.ones(3)])
        extras |= {"history": history, "config": Config(), "output": Path("run")}
        extras |= {"settings": Settings(depth=2), "optimiser": partial(torch.optim.SGD, lr=0.1)}
        extras |= {"activation": nn.functional.relu, "loss": nn.CrossEntropyLoss()}
        extras |= {"random": [random.getstate(), np.random.get_state()], "torch": torch.__version__}
    torch.save({"model": state, **extras}, path, **options)


def halved(state):
    return {
        key: tensor / 2 if tensor.is_floating_point() else tensor for key, tensor in state.items()
    }


WRITERS = {
    "Extras_{}.PTH": with_extras,
    "v1.5_{}.SafeTensors": save_file,
    "with_average{}.pt": lambda state, path: torch.save({"ema": halved(state), "net": state}, path),
    "flat_average{}.pt": lambda state, path: torch.save(
        prefixed("ema.", halved(state)) | state, path
    ),
    "step{}.pt": torch.save,
    "resnet18_{}.safetensors": save_file,
    "old{}.pth": lambda state, path: with_extras(state, path, _use_new_zipfile_serialization=False),
    "ddp-{}.pt": lambda state, path: torch.save(prefixed("module._orig_mod.", state), path),
    "epoch_{}.pth.tar": lambda state, path: torch.save({"model": state, "ema": state}, path),
    "nested{}.pt": lambda state, path: torch.save({"net": state, "loss": torch.ones(())}, path),
    "checkpoint-{}/model.safetensors": save_file,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_folder_gives_the_posterior_of_a_live_collector(tmp_path, watched, name):
    saved(tmp_path, watched[1], name, WRITERS[name])
    net = normalised()
    before = fingerprint(net)
    assert_same(SWAG.from_checkpoints(net, tmp_path, rank=3), watched[0])
    assert fingerprint(net) == before


def test_patterns_and_unordered_listings_are_put_in_training_order(tmp_path, watched):
    paths = saved(tmp_path, watched[1])
    for listing in (paths, sorted(paths), set(paths), tmp_path.glob("*"), f"{tmp_path}/s*.pt"):
        assert_same(SWAG.from_checkpoints(normalised(), listing, rank=3), watched[0])


def test_a_list_keeps_its_order_unless_the_names_contradict_it(tmp_path, watched):
    paths = saved(tmp_path, watched[1], "{}.pt", steps="fedcba")
    assert_same(SWAG.from_checkpoints(normalised(), paths, rank=3), watched[0])
    with pytest.raises(SWAGError, match="a.pt.* is in doubt: they record no steps"):
        SWAG.from_checkpoints(normalised(), tmp_path)
    with pytest.raises(SWAGError, match=r"step\d+.pt is in doubt.* by the list"):
        SWAG.from_checkpoints(normalised(), saved(tmp_path, watched[1], steps=STEPS[::-1]))


SCORES = [61, 58, 75, 70, 83, 64]


@pytest.mark.parametrize(
    ("name", "is_told"),
    [
        ("loss=0.{score}-epoch={step}", True),
        ("acc{score}_Epoch{step}", True),
        ("{step}_val_{score}.25", True),
        ("iter{within}_epoch{epoch}", True),
        ("{epoch}-{step}", True),
        ("0.{score}", False),
        ("{score}_{step}", False),
        ("epoch{epoch}_seed{within}", False),
    ],
)
def test_a_score_in_the_name_is_not_taken_for_a_step(tmp_path, watched, name, is_told):
    names = [
        name.format(score=score, step=step, epoch=step // 2, within=step % 2)
        for step, score in zip(STEPS, SCORES, strict=True)
    ]
    paths = saved(tmp_path, watched[1], "{}.pt", steps=names)
    for listing in (tmp_path, sorted(paths)):
        if is_told:
            assert_same(SWAG.from_checkpoints(normalised(), listing, rank=3), watched[0])
        else:
            with pytest.raises(SWAGError, match="order of .* is in doubt"):
                SWAG.from_checkpoints(normalised(), listing)


def test_recorded_steps_decide_and_a_copy_counts_once(tmp_path, watched):
    contents = [{"state_dict": s, "global_step": step} for step, s in enumerate(watched[1])]
    saved(tmp_path, [*contents, contents[-1]], "{}.ckpt", steps=[*"fedcba", "last"])
    assert_same(SWAG.from_checkpoints(normalised(), tmp_path, rank=3), watched[0])


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ({"epoch": [3, 4, 5, 0, 1, 2]}, r"step10.pt, \S*step9.pt is in doubt.*their names"),
        ({"epoch": STEPS, "global_step": [3, 4, 5, 0, 1, 2]}, "by global_step"),
        ({"global_step": [0, 1, 2, 2, 3, 4]}, r"step10.pt, \S*step9.pt .* the same step"),
    ],
)
def test_evidence_that_disagrees_is_refused_with_the_names(tmp_path, watched, records, message):
    contents = [
        {"model": state, **{key: values[n] for key, values in records.items()}}
        for n, state in enumerate(watched[1])
    ]
    saved(tmp_path, contents)
    with pytest.raises(SWAGError, match=message):
        SWAG.from_checkpoints(normalised(), tmp_path)


def test_copies_and_files_without_the_network_do_not_count(tmp_path, watched):
    states = watched[1]
    saved(tmp_path, states)
    saved(tmp_path, states[1:3], "best_{}.pt", steps=[8, 9])
    saved(tmp_path, states[-1:], "{}/model.safetensors", save_file, ["export"])
    saved(tmp_path, [{"state": {0: {"momentum": X}}}] * 6, "optimizer{}.pt")
    saved(tmp_path, [X, Touch(tmp_path / "ran")], "{}.bin", steps=["rows", "arguments"])
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        torch.jit.trace(normalised().eval(), X).save(tmp_path / "scripted.pt")
    (tmp_path / "logs.tar").write_text("No checkpoint.")
    assert_same(SWAG.from_checkpoints(normalised(), tmp_path, rank=3), watched[0])
    torch.save(halved(states[0]), tmp_path / "swa.pt")
    with pytest.warns(SWAGWarning, match="swa.pt cannot be placed"):
        assert_same(SWAG.from_checkpoints(normalised(), tmp_path, rank=3), watched[0])
    saved(tmp_path, map(halved, states), "ema{}.pt")
    with pytest.raises(SWAGError, match=r"ema\d+.pt.* not one series"):
        SWAG.from_checkpoints(normalised(), tmp_path)


def test_what_torchvisions_script_writes(tmp_path, watched):
    net, average = normalised(), torch.optim.swa_utils.AveragedModel(normalised(), use_buffers=True)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    parts = {"model": net, "model_ema": average, "optimizer": optimizer}
    parts["lr_scheduler"] = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 60])
    for epoch, state in zip(STEPS, watched[1], strict=True):
        net.load_state_dict(state)
        average.update_parameters(net)
        content = {name: part.state_dict() for name, part in parts.items()}
        for name in (f"model_{epoch}.pth", "checkpoint.pth"):
            torch.save({**content, "epoch": epoch, "args": Namespace(lr=0.1)}, tmp_path / name)
    assert_same(SWAG.from_checkpoints(normalised(), tmp_path, rank=3), watched[0])


def test_two_runs_in_numbered_folders_are_not_interleaved(tmp_path, watched):
    names = [f"version_{step % 2}/epoch{step}" for step in STEPS]
    saved(tmp_path, watched[1], "{}.pt", steps=names)
    with pytest.raises(SWAGError, match="their folders"):
        SWAG.from_checkpoints(normalised(), f"{tmp_path}/*/*.pt")


def test_what_timm_writes(tmp_path, watched):
    utils = pytest.importorskip("timm.utils")
    net = normalised()
    average, optimizer = utils.ModelEmaV3(net), torch.optim.SGD(net.parameters(), 0.1)
    arguments = Namespace(model="mlp")
    saver = utils.CheckpointSaver(net, optimizer, arguments, average, checkpoint_dir=str(tmp_path))
    for epoch, state, score in zip(STEPS, watched[1], SCORES, strict=True):
        net.load_state_dict(state)
        average.update(net)
        saver.save_checkpoint(epoch, np.float64(score))
    assert_same(SWAG.from_checkpoints(normalised(), tmp_path, rank=3), watched[0])


def test_state_dicts_are_not_accumulated(watched):
    alive, most = weakref.WeakSet(), 0

    def states():
        nonlocal most
        for state in map(copy.deepcopy, watched[1]):
            most = max(most, len(alive))
            alive.add(state["0.weight"])
            yield state

    assert_same(SWAG.from_checkpoints(normalised(), states(), rank=3), watched[0])
    assert most == 1


def test_what_is_not_collected_comes_from_the_last_checkpoint(tmp_path):
    live, states = run(params="3")
    swag = SWAG.from_checkpoints(normalised(), states, rank=3, params="3")
    assert_same(swag, live)
    average = swag.swa_network(bn_data=False).state_dict()
    assert all(torch.equal(average[key], states[-1][key]) for key in average if key[0] != "3")
    swag.save(tmp_path / "swag")
    assert_same(SWAG(normalised(), params="3").load(tmp_path / "swag"), live)


@pytest.mark.parametrize("was_frozen", [False, True])
def test_only_batchnorm_statistics_that_training_moved_are_refreshed(watched, was_frozen):
    first = {key: tensor for key, tensor in watched[1][0].items() if was_frozen and key[0] != "3"}
    states = [{**state, **first} for state in watched[1]]
    swag = SWAG.from_checkpoints(normalised(), states, params="3")
    refreshed = swag.swa_network(bn_data=X + 5)[1].running_mean
    assert torch.equal(refreshed, states[-1]["1.running_mean"]) == was_frozen


def test_restarts_start_from_the_checkpoints_and_not_from_the_network_that_was_passed():
    live, states = run(params="3")
    read = SWAG.from_checkpoints(normalised().requires_grad_(False), states, rank=3, params="3")
    for swag in (live, read):
        torch.manual_seed(0)
        swag.explore([(X, Y)], nn.functional.cross_entropy, 300, restarts=2, progress=False)
    assert read.num_restarts == 2
    assert_close(*(predict(swag, X, generator=rng()).mean for swag in (live, read)))


def test_a_network_frozen_for_inference_is_collected_whole(watched):
    frozen = normalised().requires_grad_(False)
    assert_same(SWAG.from_checkpoints(frozen, watched[1], rank=3), watched[0])


def test_tied_weights_are_found_under_either_name(tmp_path):
    net, weights = Tokens(), []
    net.head, net.embedding = net._modules.pop("head"), net._modules.pop("embedding")
    for step in STEPS:
        net.head.weight.data += 0.1 * torch.randn(5, 4)
        weights.append(net.head.weight.detach().clone())
        save_model(net, str(tmp_path / f"{step}.safetensors"))
    average = SWAG.from_checkpoints(copy.deepcopy(net), tmp_path).swa_network()
    assert_close(average.embedding.weight, torch.stack(weights).mean(0))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickled_code_is_refused_and_not_run(tmp_path, watched):
    contents = [{"model": state, "extra": Touch(tmp_path / "ran")} for state in watched[1]]
    with pytest.raises(StateError, match="pickled code"):
        SWAG.from_checkpoints(normalised(), saved(tmp_path, contents))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("position", [0, 3, 6])
def test_a_checkpoint_of_another_initialisation_is_named(tmp_path, watched, position):
    states = list(watched[1])
    states.insert(position, run(seed=1)[1][0])
    paths = saved(tmp_path, states, steps=range(7))
    with pytest.raises(SWAGError, match=rf"weights of \S*step{position}.pt lie .* another run"):
        SWAG.from_checkpoints(normalised(), paths)


def test_two_unrelated_checkpoints_are_refused(watched):
    with pytest.raises(SWAGError, match="another run"):
        SWAG.from_checkpoints(normalised(), [watched[1][0], run(seed=1)[1][0]])


def test_interleaved_runs_from_one_start_are_told_apart():
    start = mlp().state_dict()

    def walk():
        end = {key: tensor + 0.05 * torch.randn_like(tensor) for key, tensor in start.items()}
        return [{k: t + 0.003 * torch.randn_like(t) for k, t in end.items()} for _ in range(3)]

    states = [state for pair in zip(walk(), walk(), strict=True) for state in pair]
    with pytest.raises(SWAGError, match="state dict 1, state dict 3, state dict 5 lie"):
        SWAG.from_checkpoints(mlp(), states)


def test_long_strides_within_one_run_are_not_taken_for_another(tmp_path):
    def drifted(times):
        return [{key: t + time * pace[key] for key, t in start.items()} for time in times]

    start = mlp().state_dict()
    pace = {key: 0.001 * torch.randn_like(tensor) for key, tensor in start.items()}
    times = [1, 2, 3, 30, 31]  # As when only the best are kept.
    assert (
        SWAG.from_checkpoints(mlp(), saved(tmp_path, drifted(times), steps=times)).num_snapshots
        == 5
    )
    with pytest.warns(SWAGWarning, match="state dict 1, state dict 2 lie far from the later"):
        SWAG.from_checkpoints(mlp(), drifted([0, 10, 20, 21, 22, 23]))  # As when the rate drops.


def test_a_decaying_rate_is_one_run():
    live, states = run(count=12, decay=0.6)
    assert_same(SWAG.from_checkpoints(normalised(), states, rank=3), live)


def test_mistakes_name_their_cause(tmp_path, watched):
    states = watched[1]
    paths = saved(tmp_path, states)
    paths[0].write_bytes(paths[0].read_bytes()[:300])
    (tmp_path / "empty").mkdir()
    saved(tmp_path / "pointer", states)[2].write_text("A pointer that was never downloaded.")
    collected(mlp()).save(tmp_path / "swag.safetensors")
    broken = {**states[0], "0.bias": torch.full((6,), torch.nan)}
    twice = {**prefixed("student.", states[0]), **prefixed("teacher.", states[1])}
    cases = [
        (paths, StateError, "step7.pt is damaged"),
        (tmp_path / "pointer", StateError, "step9.pt is damaged, or is not a checkpoint"),
        (tmp_path / "empty", SWAGError, "No checkpoints"),
        (tmp_path / "absent", FileNotFoundError, "absent"),
        ([paths[1], tmp_path / "absent.pt"], FileNotFoundError, "absent"),
        (paths[1], NotFittedError, "at least 2"),
        (states[0], SWAGError, "not one OrderedDict"),
        ([normalised()], SWAGError, "pass its state_dict"),
        ([mlp().state_dict()], StateError, "lacks 4 of the 6"),
        (tmp_path / "swag.safetensors", StateError, "lacks 6 of the 6"),
        ([{**states[0], "3.bias": torch.ones(4)}], StateError, r"'3.bias' has shape \(4,\)"),
        ([states[0], broken], DivergenceError, "state dict 2"),
        ([twice], StateError, "'student.' and 'teacher.'"),
    ]
    for source, error, message in cases:
        with pytest.raises(error, match=message):
            SWAG.from_checkpoints(normalised(), source)
    with pytest.raises(StateError, match="'3.weight', which the network lacks"):
        SWAG.from_checkpoints(normalised()[:3], states)

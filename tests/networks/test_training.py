import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from pyro_swag import SWAG, SWAGError, SWAGWarning, fit_swag, predict, swa_schedule
from pyro_swag.core.errors import DivergenceError
from tests.core.scenarios import rng
from tests.networks.scenarios import Masked, fingerprint, mlp, normalised, rows, wander

X, Y = rows(9, 4), torch.arange(9) % 3
LOADER = list(zip(X.split(4), Y.split(4), strict=True))


def fit(net, loader=LOADER, loss=cross_entropy, **options):
    return fit_swag(net, loader, loss, **{"epochs": 3, "restarts": 0, "progress": False, **options})


def test_the_schedule_holds_falls_and_holds():
    optimizer = torch.optim.SGD(mlp().parameters(), lr=0.1)
    schedule, rates = swa_schedule(optimizer, swa_start=10, swa_lr=0.02), []
    for _ in range(12):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0.1] * 6 + [0.08, 0.06, 0.04] + [0.02] * 3)


@pytest.mark.parametrize(("every", "chosen"), [(None, slice(2, None, 3)), (2, slice(1, None, 2))])
def test_equals_a_hand_written_loop_on_a_copy(every, chosen):
    net = mlp()
    before, twin = fingerprint(net), copy.deepcopy(net)
    optimizer, iterates = torch.optim.SGD(twin.parameters(), 0.05, momentum=0.9), []
    for x, y in 3 * LOADER:
        optimizer.zero_grad()
        cross_entropy(twin(x), y).backward()
        optimizer.step()
        iterates.append(parameters_to_vector(twin.parameters()).detach())
    swag = fit(net, [(x.numpy(), y.int()) for x, y in LOADER], lr=0.05, every=every)
    assert_close(swag.posterior().mean, torch.stack(iterates[chosen]).mean(0))
    assert fingerprint(net) == before


@pytest.mark.parametrize(("anneal_epochs", "rates"), [(0, [0.1] * 2), (2, [0.5, 0.3, 0.1, 0.1])])
def test_the_rate_of_a_given_optimiser_moves_to_lr(anneal_epochs, rates):
    seen = []

    def make(parameters):
        optimizer = torch.optim.Adam(parameters, lr=0.5)
        optimizer.register_step_pre_hook(lambda opt, *_: seen.append(opt.param_groups[0]["lr"]))
        return optimizer

    swag = fit(mlp(), LOADER[:1], epochs=2, lr=0.1, optimizer=make, anneal_epochs=anneal_epochs)
    assert seen == pytest.approx(rates) and swag.num_snapshots == 2


@pytest.mark.parametrize(("lr", "rates"), [(None, (1e-5, 1e-3)), (0.01, (1e-4, 0.01))])
def test_a_given_optimiser_keeps_its_rates_or_their_ratio(lr, rates):
    seen = []

    def make(parameters):
        groups = [{"params": parameters[:2], "lr": 1e-5}, {"params": parameters[2:]}]
        optimizer = torch.optim.AdamW(groups, lr=1e-3)
        optimizer.register_step_pre_hook(
            lambda o, *_: seen.append([g["lr"] for g in o.param_groups])
        )
        return optimizer

    fit(mlp(), lr=lr, optimizer=make)
    assert seen == [pytest.approx(rates)] * 9


def test_flat_targets_train_as_column_targets_do():
    net = mlp(1)
    flat, column = (fit(net, [(X, y)], mse_loss) for y in (X[:, 0].double(), X[:, :1]))
    assert torch.equal(flat.posterior().mean, column.posterior().mean)


def test_a_subset_with_two_inputs_batchnorm_and_a_last_row():
    net = Masked()
    swag = fit(net, [{"x": x, "mask": x > 0, "y": y} for x, y in LOADER], params="body.3")
    trained = swag.weights.network.body
    assert torch.equal(trained[0].weight, net.body[0].weight)
    assert not torch.equal(trained[3].weight, net.body[3].weight)
    assert trained[1].num_batches_tracked == 6


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_norm_hook_can_be_copied():
    assert (fit(nn.utils.weight_norm(nn.Linear(4, 3))).posterior().stddev > 1e-6).all()


def failing_in_the_third_epoch(fail):
    steps = iter(range(99))
    return lambda outputs, y: cross_entropy(outputs, y) * (fail() if next(steps) == 7 else 1)


def test_ctrl_c_and_divergence_keep_what_was_collected():
    def interrupt():
        raise KeyboardInterrupt

    net = mlp()
    expected = fit(net, epochs=2).posterior().mean
    with pytest.warns(SWAGWarning, match="keeps its 2 snapshots"):
        swag = fit(net, loss=failing_in_the_third_epoch(interrupt))
    assert torch.equal(swag.posterior().mean, expected)
    with pytest.raises(DivergenceError, match="lower the learning rate") as caught:
        fit(net, loss=failing_in_the_third_epoch(lambda: torch.nan))
    assert torch.equal(caught.value.collector.posterior().mean, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader": []}, "empty"),
        ({"loader": iter(LOADER)}, "one-shot"),
        ({"lr": 0}, "lr"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "must be a function"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(SWAGError, match=message):
        fit(mlp(), **options)


def with_frozen_backbone(whole):
    net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 6))
    net.extend([nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3)])
    net[:3].requires_grad_(False)
    (net if whole else net[:3]).eval()
    return net


@pytest.mark.parametrize("whole", [False, True])
def test_frozen_layers_keep_their_mode_and_their_statistics(whole):
    net, modes = with_frozen_backbone(whole), set()
    net.register_forward_pre_hook(lambda own, _: modes.add(tuple(m.training for m in own)))
    swag = fit(net, LOADER[:2])
    assert modes == {(False,) * 3 + (True,) * 4}
    loaded = SWAG(with_frozen_backbone(whole).train())
    loaded.load_state_dict(swag.state_dict())
    for drawn in (swag.swa_network(X + 5), next(loaded.networks(1, X + 5))):
        assert torch.equal(drawn[1].running_mean, net[1].running_mean)
        assert_close(drawn[4].running_mean, drawn[:4](X + 5).mean(0))


@pytest.mark.parametrize("trains", [False, True])
def test_eval_mode_at_a_snapshot_holds_only_statistics_that_never_moved(trains):
    net = normalised()
    swag = SWAG(net, params="0")
    for _ in range(3):
        net.train(trains)(X)
        net.eval()
        wander(swag, 1)
    drawn = swag.swa_network(X + 5)
    assert torch.equal(drawn[1].running_mean, net[1].running_mean) != trains


def test_recurrent_layers_are_differentiated_in_training_mode_without_dropout():
    net, seen = nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 3, 2, dropout=0.5)).eval(), set()
    net[1].register_forward_hook(lambda layer, *_: seen.add((layer.training, layer.dropout)))
    swag = fit(net, loss=lambda outputs, y: cross_entropy(outputs[0], y), params="0")
    found = predict(swag, X, num_samples=2, generator=rng(), differentiable=True).mean
    assert seen == {(True, 0.0)}
    assert_close(found, predict(swag, X, num_samples=2, generator=rng()).mean)
    assert (False, 0.5) in seen

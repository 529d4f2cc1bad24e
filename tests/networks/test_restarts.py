import copy
import math
from functools import partial
from itertools import count

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

from pyro_swag import SWAG, SWAGWarning, Tuning, fit_swag, lift, predict
from pyro_swag.core.errors import StateError, TooLargeError
from pyro_swag.networks import descent
from pyro_swag.networks.descent import Restart
from tests.core.scenarios import rng
from tests.networks.scenarios import collected, fingerprint, mlp, normalised, rows

GAP = torch.linspace(-0.4, 0.4, 20)[:, None]
LABELLED = [(x, x[:, :3].argmax(1)) for x in rows(96, 4).split(16)]


def clusters(number, seed):
    side, place, noise = rows(3, number, 1, seed=seed)
    x = side.sign() * (1 + 1.5 * place.sigmoid())
    return x, torch.sin(2 * x) + 0.3 * x + 0.1 * noise


def curve_network():
    return nn.Sequential(
        nn.Linear(1, 24), nn.ReLU(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)
    )


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    batches = list(zip(*(part.split(32) for part in clusters(128, 0)), strict=True))
    return fit_swag(
        curve_network(), batches, mse_loss, 100, 0.03, anneal_epochs=150, progress=False
    )


@pytest.fixture
def swag(fitted):
    return copy.deepcopy(fitted)


def with_restarts(*values):
    """One weight, whose Gaussian lies close about zero, and a restart at each of `values`."""
    swag = SWAG(net := nn.Linear(1, 1, bias=False), likelihood="gaussian")
    for value in (-0.01, 0.01):
        nn.init.constant_(net.weight, value)
        swag.collect()
    swag.collection.restarts = [Restart(torch.tensor([value]), {}) for value in values]
    return swag


def test_error_bars_grow_in_a_gap_and_survive_tuning(swag):
    assert swag.tune(clusters(100, 1)).restart_share >= 0.25
    familiar = predict(swag, clusters(500, 2))
    assert familiar.nll < -0.884 + 0.2  # The true curve and noise give −0.884.
    between, published = (
        predict(p, GAP).epistemic.sqrt().mean() for p in (swag, swag.variant("swag"))
    )
    assert between > 3 * published and between > 3 * familiar.epistemic.sqrt().mean()


def varying_noise(number, seed):
    x, noise = rows(number, 6, seed=seed), rows(number, 1, seed=seed + 100)
    truth = Normal(x[:, :1].tanh() + x[:, 1:2].sin() / 2, (x[:, 2:3].tanh() / 2 - 2).exp())
    return x, truth.loc + truth.scale * noise, truth


def fit_varying_noise():
    def likelihood(outputs):
        return Normal(outputs[:, :1], outputs[:, 1:].exp())

    def loss(outputs, targets):
        return -likelihood(outputs).log_prob(targets).mean()

    net = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2))
    batches = list(zip(*(part.split(32) for part in varying_noise(384, 0)[:2]), strict=True))
    options = {"optimizer": partial(torch.optim.Adam, lr=0.02), "likelihood": likelihood}
    return fit_swag(net, batches, loss, 40, 0.003, anneal_epochs=40, progress=False, **options)


def test_an_exponential_link_gets_kicks_that_it_can_recover_from():
    swag, (x, y, truth) = fit_varying_noise(), varying_noise(1000, 1)
    prediction = predict(swag, (x, y))
    assert swag.num_restarts >= 11 and prediction.nll < 0.4 - truth.log_prob(y).mean()
    assert prediction.variance.mean() < 4 * truth.variance.mean()


def test_a_restart_that_diverges_is_dropped_though_the_loss_checks_its_arguments(monkeypatch):
    monkeypatch.setattr(descent, "MOST_DAMAGE", math.inf)
    swag = fit_varying_noise()
    assert 0 < swag.num_restarts < 11 and swag.sample(30).isfinite().all()


def test_restarts_of_a_precise_regression_are_good_enough_to_cover_its_gap():
    def drawn(t, seed):
        x = (t * torch.tensor([1.0, 1.5, 2.0, 2.5])).sin() + 0.02 * rows(len(t), 4, seed=seed)
        return x, (3 * t).cos() + 0.03 * rows(len(t), 1, seed=seed + 9)

    side, place = rows(2, 500, 1)
    x, y = drawn(side.sign() * (0.4 + 0.6 * place.sigmoid()), 1)
    net = nn.Sequential(nn.Linear(4, 50), nn.ReLU(), nn.Linear(50, 1))
    batches = list(zip(x[:384].split(32), y[:384].split(32), strict=True))
    swag = fit_swag(net, batches, mse_loss, 80, 0.01, anneal_epochs=80, progress=False)
    assert swag.tune((x[384:], y[384:])).restart_share >= 0.1
    assert predict(swag, drawn(GAP, 2)).nll < 1.42  # A standard normal's, on its own draws.


def test_restarts_and_the_centre_are_saved(swag, tmp_path):
    swag.tuning = Tuning(centre="annealed", restart_share=0.7)
    swag.save(tmp_path / "swag")
    loaded = SWAG(curve_network()).load(tmp_path / "swag")
    assert loaded.num_restarts == swag.num_restarts > 5
    assert torch.equal(loaded.sample(20, rng()), swag.sample(20, rng()))
    swag.collection.restarts[0].point[0] = torch.nan
    with pytest.raises(StateError, match="damaged"):
        loaded.load_state_dict(swag.state_dict())


def test_a_new_snapshot_drops_the_restarts(swag):
    with pytest.warns(SWAGWarning, match="Explore and tune again"):
        swag.collect()
    assert swag.num_restarts == 0


@pytest.mark.parametrize("share", [None, 0.1, 0.9])
def test_every_way_of_drawing_gives_the_restarts_their_share(share):
    swag, one = with_restarts(1.0, 2.0, 6.0), torch.ones(1, 1)
    swag.tuning = Tuning(restart_share=share)
    mean = 3 * (share or 0.5)
    assert predict(swag, one).mean.item() == pytest.approx(mean, abs=0.01)
    assert swag.sample(600).mean().item() == pytest.approx(mean, abs=0.02)
    assert swag.distribution().mean.item() == pytest.approx(mean)
    drawn = torch.cat([net.weight for net in swag.networks(60)])
    assert len(drawn) == 60 and drawn.mean().item() == pytest.approx(mean, abs=0.1)
    alone = torch.cat([next(swag.draws(1)).flat for _ in range(800)])
    assert alone.mean().item() == pytest.approx(mean, abs=0.3)
    assert swag.posterior().mean.item() == swag.variant("swag").sample(9).mean().round() == 0


@pytest.mark.parametrize(("slope", "shares"), [(0.0, (0.003,)), (3.0, (0.9,))])
def test_held_out_rows_overrule_the_share_only_where_it_matters(slope, shares):
    x, noise = rows(2, 400, 1)
    assert with_restarts(3.0).tune((x, slope * x + 0.1 * noise)).restart_share in shares
    assert with_restarts(0.01).tune((x, noise)).restart_share >= 0.5


def test_restarts_that_familiar_rows_reject_still_save_the_rows_that_need_them():
    swag, (x, noise) = with_restarts(3.0), rows(2, 400, 1)
    swag.tune((x, 0.1 * noise))
    # The restart's density at its own mean, times its share. Without it, the loss would be 450.
    expected = math.log(0.1 * math.sqrt(2 * math.pi) / 0.003)
    far = torch.ones(1, 1), torch.full((1, 1), 3.0)
    assert predict(swag, far).nll == pytest.approx(expected, abs=0.1)
    assert predict(lift(swag)[1], far).nll == pytest.approx(expected, abs=0.1)


def test_explore_trains_statistics_of_its_own_and_leaves_the_network_alone():
    swag = fit_swag(normalised(), LABELLED, cross_entropy, 10, 0.1, restarts=0, progress=False)
    before = fingerprint(swag.weights.network)
    swag.explore(LABELLED, cross_entropy, 40, progress=False)
    assert fingerprint(swag.weights.network) == before and swag.num_restarts == 3
    swag.tuning, x = Tuning(restart_share=1.0), rows(96, 4)
    for net in swag.networks(3):
        assert_close(net[1].running_mean, net[0](x).mean(0), atol=0.08, rtol=0)
        assert cross_entropy(net(x), x[:, :3].argmax(1)) < 0.35


def test_restarts_take_about_as_many_steps_as_training_and_tuning_eight_predictions():
    net, calls = normalised(), []
    net.register_forward_hook(lambda own, *_: calls.append(torch.is_grad_enabled()))
    swag = fit_swag(net, LABELLED, cross_entropy, 20, 0.1, progress=False)
    assert 1.8 < sum(calls) / (20 * len(LABELLED)) <= 2
    calls.clear()
    predict(swag, LABELLED)
    once = len(calls)
    swag.tune(LABELLED)
    assert len(calls) - once <= 8 * once


def test_ctrl_c_keeps_the_restarts_that_have_ended():
    swag = fit_swag(normalised(), LABELLED, cross_entropy, 10, 0.1, restarts=0, progress=False)
    steps = count()

    def loss(outputs, labels):
        if torch.is_grad_enabled() and next(steps) == 75:
            raise KeyboardInterrupt
        return cross_entropy(outputs, labels)

    with pytest.warns(SWAGWarning, match="has 2 restarts"):
        assert swag.explore(LABELLED, loss, progress=False).num_restarts == 2


def test_restarts_that_do_not_recover_are_dropped_with_a_warning():
    swag = fit_swag(normalised(), LABELLED, cross_entropy, 10, 0.1, restarts=0, progress=False)

    def uphill(outputs, labels):
        return cross_entropy(outputs, labels) * (-1 if torch.is_grad_enabled() else 1)

    with pytest.warns(SWAGWarning, match="No restart"):
        assert not swag.explore(LABELLED, uphill, 200, restarts=1, progress=False).num_restarts


def test_a_run_that_was_still_improving_is_centred_at_its_end():
    x, noise = rows(2, 300, 1)
    swag = SWAG(net := nn.Linear(1, 1, bias=False))
    for value in torch.linspace(0, 1, 10):
        nn.init.constant_(net.weight, value)
        swag.collect()
    assert swag.tune((x, x + noise / 2), "gaussian").centre == "last"
    assert swag.posterior().mean.item() == pytest.approx(1)
    swag.explore([(x, 1.4 * x)], mse_loss, 2000, restarts=0, progress=False)
    assert swag.tune((x, 1.4 * x + noise / 2)).centre == "annealed"
    assert swag.posterior().mean.item() == pytest.approx(1.4, abs=0.05)
    assert swag.tune((x, x / 2 + noise / 2)).centre == "mean"
    assert swag.variant("swag").posterior().mean.item() == pytest.approx(0.5)


def at_its_weights(net):
    swag = SWAG(net, rank=2)
    for _ in range(2):
        nn.init.normal_(net[-1].bias, std=1e-3)
        swag.collect()
    return swag


def test_a_classifier_with_large_and_mostly_negative_weights_restarts():
    """Adam leaves such weights. Kicked in proportion, all the hidden units would be off."""
    x, labels = (
        rows(20, 256)[torch.arange(320) % 20] + rows(320, 256, seed=1),
        torch.arange(320) % 20,
    )
    net = nn.Sequential(nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 20))
    nn.init.normal_(net[1].weight, -0.05, 0.12)
    nn.init.normal_(net[1].bias, 0.0, 0.1)
    batches = list(zip(x.split(64), labels.split(64), strict=True))
    swag = at_its_weights(net).explore(batches, cross_entropy, 150, progress=False)
    swag.tuning = Tuning(restart_share=1.0)
    assert swag.num_restarts == 3
    assert all(cross_entropy(each(x), labels) < 0.2 for each in swag.networks(3))


def test_a_short_fine_tuning_kicks_a_shallow_network_harder_than_a_deep_one():
    def distance(depth):
        net = nn.Sequential(*(nn.Linear(128, 128) for _ in range(depth)))
        for layer in net:
            nn.init.orthogonal_(layer.weight)
        x = rows(64, 128)
        swag = at_its_weights(net).explore([(x, net(x).detach())], mse_loss, 10, progress=False)
        ends, mean = torch.stack([r.point for r in swag.collection.restarts]), swag.moments.mean
        return (ends - mean).norm(dim=1).mean() / mean.norm()

    assert distance(1) > 0.4 and distance(16) < 0.2


def test_too_many_restarts_are_refused_before_any_training():
    with pytest.raises(TooLargeError, match="restarts=1,000,000"):
        fit_swag(mlp(), LABELLED, lambda *_: pytest.fail("trained"), restarts=10**6)
    with pytest.raises(TooLargeError, match="restarts"):
        collected(mlp()).explore(LABELLED, cross_entropy, restarts=10**6)

import pytest
import torch
from torch import nn

from pyro_swag import Predictor, SWAGError, predict
from pyro_swag.baselines import DeepEnsemble, MCDropout, PointEstimate


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_point_estimate_is_the_network_as_it_was_given():
    net, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(9, 3)
    net(x)
    point = PointEstimate(net)
    assert net.training
    expected = net.eval()(x).softmax(-1).detach()
    flat = nn.utils.parameters_to_vector(net.parameters()).detach()
    nn.init.zeros_(net[0].weight)
    torch.testing.assert_close(predict(point, x, "categorical").mean, expected)
    torch.testing.assert_close(point.posterior().mean, flat)


def test_temperature_scaling_recovers_the_true_temperature():
    net, x = nn.Linear(5, 4).requires_grad_(False), 8 * torch.randn(8000, 5)
    labels = torch.distributions.Categorical(logits=net(x) / 2.5).sample()
    assert PointEstimate(net).tune((x, labels)).temperature == pytest.approx(2.5, rel=0.05)


def test_ensemble_averages_the_probabilities_of_every_member():
    nets, x = [nn.Linear(3, 4) for _ in range(3)], 5 * torch.randn(9, 3)
    expected = torch.stack([net(x).softmax(-1) for net in nets]).mean(0)
    torch.testing.assert_close(predict(DeepEnsemble(nets), x, "categorical", 2).mean, expected)
    with pytest.raises(SWAGError, match="list of networks"):
        DeepEnsemble(nn.Sequential(*nets))


def test_ensemble_members_are_gathered_on_the_first_ones_device():
    nets = [nn.Linear(2, 3, device="meta"), nn.Linear(2, 3)]
    ensemble = DeepEnsemble(nets)
    assert [draw.flat.device.type for draw in ensemble.draws(2)] == ["meta", "meta"]
    assert nets[1].weight.device.type == "cpu"


def test_dropout_has_the_variance_of_its_masks_and_keeps_batchnorm_statistics():
    net = nn.Sequential(nn.BatchNorm1d(6, eps=1e-12), nn.Dropout(0.2), nn.Linear(6, 1))
    x = torch.randn(1, 6).expand(200, 6)
    prediction = predict(MCDropout(net), x, "gaussian", num_samples=100, batch_size=100)
    variance = (net[2].weight * x[0]).square().sum().item() * 0.2 / 0.8
    assert prediction.epistemic.mean().item() == pytest.approx(variance, rel=0.05)
    assert prediction.mean.mean().item() == pytest.approx(net.eval()(x[:1]).item(), abs=0.02)
    assert not torch.equal(*prediction.mean.split(100)), "batches must not share masks"


def test_dropout_masks_follow_the_generator_and_leave_the_global_one():
    net, x = nn.Sequential(nn.Dropout(), nn.Linear(6, 3)), torch.randn(5, 6)
    dropout, state = MCDropout(net), torch.get_rng_state()
    first, again, other = (
        predict(dropout, x, "categorical", generator=seeded(s)).mean for s in (0, 0, 1)
    )
    predictor = Predictor(dropout, "categorical", generator=seeded())
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(predictor(x).mean, first) and torch.equal(predictor(x).mean, first)
    with pytest.raises(RuntimeError, match="shapes"):
        predict(dropout, torch.ones(5, 7), "categorical", generator=seeded())
    assert torch.equal(torch.get_rng_state(), state)
    assert not list(net.buffers()) and not net._forward_hooks


class Functional(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5, self.training))


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), ()),
        (lambda: nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True), ()),
        (lambda: Functional(4, 4), [Functional]),
    ],
)
def test_dropout_inside_other_layers_is_turned_on(make, layers):
    assert (
        predict(MCDropout(make(), layers), torch.randn(2, 3, 4), "categorical").epistemic.min() > 0
    )


def test_dropout_is_refused_where_it_would_do_nothing():
    with pytest.raises(SWAGError, match="no dropout"):
        MCDropout(nn.Sequential(nn.Dropout(0.0), nn.Linear(2, 2)))

"""Plain networks on a second device, against the same collector on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close
from torch.utils.data import DataLoader

from pyro_swag import (
    SWAG,
    MultiSWAG,
    Predictor,
    SWAGWarning,
    baselines,
    compare,
    diagnose,
    fit_swag,
    metrics,
    predict,
)
from tests.core.scenarios import rng
from tests.devices.plugin import DEVICE
from tests.integrations.test_lightning import SWAGCallback, pl, trainer
from tests.networks.scenarios import collected, mlp, normalised, rows

X = rows(48, 4)
Y = X[:, :3].argmax(1)
DATA = X.to(DEVICE), Y.to(DEVICE)


def twins(make=normalised, **options):
    """Collectors of one trajectory, on the CPU and on the device."""
    with torch.device("cpu"):
        net = make()
        nets = [net, copy.deepcopy(net).to(DEVICE)]
        return [collected(each, **options) for each in nets]


def seeded(posterior, data, **options):
    return predict(posterior, data, num_samples=4, bn_data=data[0], generator=rng(), **options)


def assert_same(on_device, on_cpu):
    assert on_device.mean.device == DEVICE
    assert_close(on_device.mean.cpu(), on_cpu.mean)
    assert on_device.nll == pytest.approx(on_cpu.nll, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"deviation_device": "cpu"}, {"variant": "empirical"}])
def test_collect_and_predict(options):
    on_cpu, on_device = twins(**options)
    assert on_device.sample(2).device == on_device.posterior().mean.device == DEVICE
    expected = seeded(on_cpu, (X, Y))
    assert_same(seeded(on_device, DATA), expected)
    assert_same(seeded(on_device, (X, Y)), expected)


def test_a_sketch_and_a_density():
    on_cpu, on_device = twins(rank=2, sketch=True)
    point = on_cpu.sample(1, rng())
    density = on_device.posterior().log_prob(point.to(DEVICE))
    assert_close(density.cpu(), on_cpu.posterior().log_prob(point), rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore::pyro_swag.SWAGWarning")
@pytest.mark.parametrize(("likelihood", "targets"), [("categorical", Y), ("gaussian", X[:, :3])])
def test_tune(likelihood, targets):
    tunings = [
        swag.tune((X.to(device), targets.to(device)), likelihood, 4, generator=rng())
        for swag, device in zip(twins(mlp), ("cpu", DEVICE), strict=True)
    ]
    assert tunings[1].validation_nll == pytest.approx(tunings[0].validation_nll, rel=1e-3)


@pytest.mark.parametrize("make", [mlp, normalised])
def test_predictor_and_drawn_networks(make):
    on_cpu, on_device = twins(make)
    served = [Predictor(swag, None, 4, X, rng()) for swag in (on_device, on_cpu)]
    assert_same(served[0](DATA), served[1]((X, Y)))
    assert_close(served[0](DATA[0][:1]).mean.cpu(), served[1](X[:1]).mean)
    drawn = [next(swag.networks(1, X, rng())) for swag in (on_device, on_cpu)]
    assert_close(drawn[0](DATA[0]).cpu(), drawn[1](X))


def test_serving(tmp_path):
    on_cpu, on_device = (Predictor(swag, None, 4, X, rng()) for swag in twins())
    expected, prediction = on_cpu((X, Y)), on_device(DATA)
    assert_close(on_device.to_module()(DATA[0])[0].cpu(), expected.mean)
    assert on_device(DATA, scores_only=True).nll == pytest.approx(expected.nll, rel=1e-4)
    assert prediction.conformal(0.8).sets(prediction).cpu()[range(len(Y)), Y].sum() >= 0.8 * len(Y)
    on_device.save(tmp_path / "predictor")
    assert_same(Predictor.load(tmp_path / "predictor", normalised().to(DEVICE))(DATA), expected)


def test_a_collector_moves_and_stays_where_it_is_put():
    on_cpu, on_device = twins()
    state = on_device.cpu().state_dict()
    assert all(tensor.is_cpu for key, tensor in state.items() if not key.startswith("fixed"))
    assert_same(seeded(on_device, DATA), seeded(on_cpu, (X, Y)))
    on_device.collect()
    assert on_device.sample(1).is_cpu and on_device.moments.rows.is_cpu
    assert on_device.double().sample(1).dtype == torch.float64
    assert on_device.float().to(DEVICE).sample(1).device == DEVICE
    on_device.weights.network.cpu()
    assert on_device.sample(1).is_cpu  # Back beside its network, it follows that again.


def test_files_and_checkpoints_cross_devices(tmp_path):
    on_cpu, on_device = twins()
    on_device.save(tmp_path / "swag")
    loaded = SWAG(normalised().to(DEVICE)).load(tmp_path / "swag")
    assert_same(seeded(loaded, DATA), seeded(on_cpu, (X, Y)))
    states = [drawn.state_dict() for drawn in on_cpu.networks(3, X, rng())]
    built = [SWAG.from_checkpoints(normalised().to(device), states) for device in (DEVICE, "cpu")]
    assert_same(seeded(built[0], DATA), seeded(built[1], (X, Y)))


def test_ensembles_with_members_on_two_devices():
    (first_cpu, first), (second_cpu, _) = twins(), twins()
    expected = seeded(MultiSWAG([first_cpu, second_cpu]), (X, Y))
    mixture = MultiSWAG([first, second_cpu])
    assert_same(seeded(mixture, DATA), expected)
    assert_same(Predictor(mixture, None, 4, X, rng())(DATA), expected)
    assert mixture.cpu().members[0].sample(1).is_cpu
    networks = [swag.weights.network for swag in (first, second_cpu, first_cpu)]
    together = seeded(baselines.DeepEnsemble(networks[1:]), (X, Y))
    assert_same(seeded(baselines.DeepEnsemble(networks[:2]), DATA), together)


@pytest.mark.filterwarnings("ignore::pyro_swag.SWAGWarning")
def test_train_compare_and_diagnose():
    x, y = DATA
    batches = list(zip(x.split(16), y.split(16), strict=True))
    swag = fit_swag(mlp().to(DEVICE), batches, cross_entropy, epochs=25, lr=0.3, progress=False)
    table = compare({"SWAG": swag, "SWA": swag.variant("swa")}, DATA, num_samples=4)
    assert (table["accuracy"] > 0.8).all()
    probabilities = predict(swag, x, num_samples=4).mean
    on_device, on_cpu = (
        metrics.accuracy_by_entropy(probabilities.to(device), y.to(device), [0.3, 0.6, 1.1])
        for device in (DEVICE, "cpu")
    )
    assert_close(on_device, on_cpu, check_device=False)
    assert diagnose(swag).verdict == diagnose(swag.cpu()).verdict


def test_the_lengths_of_packed_sequences_stay_on_the_cpu():
    class Packed(nn.Linear):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
            return super().forward(packed.data[: len(x)])

    batch = {"x": X.view(4, 12, 4), "lengths": torch.tensor([12, 9, 9, 2], device="cpu")}
    on_cpu, on_device = (
        predict(swag, batch, num_samples=4, generator=rng()).mean
        for swag in twins(lambda: Packed(4, 3))
    )
    assert_close(on_device.cpu(), on_cpu)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning_says_when_it_has_moved_the_module_to_the_cpu():
    class Regression(pl.LightningModule):
        def training_step(self, batch, index):
            return mse_loss(self.net(batch), batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Accelerator(pl.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    module, callback = Regression(), SWAGCallback(1, submodule="net")
    module.net = nn.Linear(4, 4)
    strategy = pl.strategies.SingleDeviceStrategy(DEVICE, Accelerator())
    trainer(callback, accelerator="auto", strategy=strategy).fit(module, DataLoader(X, 16))
    with pytest.warns(SWAGWarning, match=f"from {DEVICE} to the CPU"):
        assert callback.swag.moments.mean.is_cpu
    module.to(DEVICE)
    assert predict(callback.swag, X, "gaussian").mean.device == DEVICE

import logging

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from pyro_swag import SWAG, SWAGError, SWAGWarning, predict
from pyro_swag.core.errors import NotFittedError, StateError

pl = pytest.importorskip("lightning.pytorch")

from pyro_swag.integrations.lightning import SWAGCallback  # noqa: E402

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

_data = torch.Generator().manual_seed(0)
X, Y = torch.randn(32, 3, generator=_data), torch.randint(2, (32,), generator=_data)
LOADER = DataLoader(TensorDataset(X, Y), batch_size=8)


class Classifier(pl.LightningModule):
    """Records the rate, momentum and weights of each step as the optimiser itself sees them."""

    def __init__(self, scheduler="exponential"):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.scheduler, self.settings, self.iterates = scheduler, [], []

    def training_step(self, batch, index):
        if self.scheduler == "by hand":
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.5
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.5)
        optimizer.register_step_post_hook(self.record)
        schedulers = torch.optim.lr_scheduler
        if self.scheduler == "one cycle":
            cycle = schedulers.OneCycleLR(optimizer, 0.2, total_steps=24)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
        return [optimizer], [schedulers.ExponentialLR(optimizer, 0.5)]

    def record(self, optimizer, args, kwargs):
        group = optimizer.param_groups[0]
        self.settings.append((group["lr"], group["momentum"]))
        self.iterates.append(nn.utils.parameters_to_vector(self.parameters()).detach())


def trainer(*callbacks, **options):
    return pl.Trainer(
        callbacks=list(callbacks),
        **{
            "max_epochs": 6,
            "accelerator": "cpu",
            "logger": False,
            "enable_checkpointing": len(callbacks) > 1,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            **options,
        },
    )


def assert_summarises(swag, iterates):
    iterates = torch.stack(iterates)
    assert swag.num_snapshots == len(iterates)
    diagonal = swag.variant("diagonal").posterior()
    torch.testing.assert_close(diagonal.mean, iterates.mean(0))
    torch.testing.assert_close(diagonal.variance, iterates.var(0, correction=0))


@pytest.mark.parametrize("scheduler", ["exponential", "one cycle", "by hand"])
def test_holds_the_rate_against_any_scheduler_and_collects_each_epoch(scheduler):
    module, callback = Classifier(scheduler), SWAGCallback(start=2, lr=0.03)
    trainer(callback).fit(module, LOADER)
    assert all(rate != 0.03 for rate, _ in module.settings[:8])
    assert set(module.settings[8:]) == {(0.03, module.settings[8][1])}
    assert_summarises(callback.swag, module.iterates[11::4])


def test_by_default_holds_the_rate_in_force_at_the_start():
    module = Classifier()
    trainer(SWAGCallback(start=2)).fit(module, LOADER)
    assert [rate for rate, _ in module.settings] == [0.2] * 4 + [0.1] * 4 + [0.05] * 16


def test_every_counts_optimiser_steps_from_a_fractional_start():
    module, callback = Classifier(), SWAGCallback(start=1.5, lr=0.03, every=2)
    trainer(callback, accumulate_grad_batches=2).fit(module, LOADER)
    assert_summarises(callback.swag, module.iterates[4::2])


def test_a_shortened_epoch_still_ends_in_a_snapshot():
    module, callback = Classifier(), SWAGCallback(start=3)
    trainer(callback, limit_train_batches=2).fit(module, LOADER)
    assert_summarises(callback.swag, module.iterates[7::2])


@pytest.mark.parametrize("every", [None, 3])
@pytest.mark.parametrize(
    "when",
    [
        {"save_on_train_epoch_end": True},
        {"save_on_train_epoch_end": False},
        {"every_n_train_steps": 4},
    ],
    ids=["epoch end", "validation end", "last batch"],
)
def test_resuming_equals_an_uninterrupted_run(tmp_path, when, every):
    def run(folder, checkpoint=None):
        callback = SWAGCallback(start=2, every=every, rank=3)
        saver = pl.callbacks.ModelCheckpoint(tmp_path / folder, "{step}", save_top_k=-1, **when)
        trainer(callback, saver).fit(Classifier(), LOADER, LOADER, ckpt_path=checkpoint)
        return callback.swag.state_dict()

    whole = run("whole")
    for step in (8, 16):
        resumed = run(f"from {step}", tmp_path / "whole" / f"step={step}.ckpt")
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("lightning"), Classifier()
    callback = SWAGCallback(start=2, lr=0.03, submodule="net")
    runner = trainer(callback, pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1))
    runner.fit(module, LOADER)
    return runner, module, callback, folder


def test_evaluating_an_earlier_checkpoint_keeps_the_later_snapshots(finished):
    runner, module, callback, folder = finished
    runner.validate(module, LOADER, ckpt_path=folder / "step=16.ckpt", verbose=False)
    assert_summarises(callback.swag, module.iterates[11::4])


def test_a_checkpoint_predicts_as_the_run_did(finished):
    _, _, callback, folder = finished
    saved = torch.load(folder / "step=24.ckpt", weights_only=True)
    by_hand = SWAG(Classifier().net)
    by_hand.load_state_dict(saved["callbacks"][callback.state_key]["swag"])
    restored = SWAGCallback(start=2, submodule="net")
    trainer(restored).validate(Classifier(), LOADER, folder / "step=24.ckpt", verbose=False)
    means = [
        predict(swag, X, "categorical", 2, generator=torch.Generator().manual_seed(0)).mean
        for swag in (callback.swag, by_hand, restored.swag)
    ]
    assert torch.equal(means[0], means[1]) and torch.equal(means[0], means[2])


def test_the_collector_explores_after_training():
    module, callback = Classifier(), SWAGCallback(start=2, lr=0.03, submodule="net")
    trainer(callback).fit(module, LOADER)
    swag = callback.swag.explore(LOADER, nn.functional.cross_entropy, restarts=2, progress=False)
    alone, explored = (
        predict(each, 10 * X).epistemic.mean() for each in (swag.variant("swag"), swag)
    )
    assert swag.num_restarts == 2 and explored > 3 * alone


def test_resuming_at_another_rate_is_refused(finished):
    callback = SWAGCallback(start=2, lr=0.5, submodule="net")
    with pytest.raises(StateError, match="must not be mixed"):
        trainer(callback).fit(Classifier(), LOADER, ckpt_path=finished[3] / "step=16.ckpt")


class Unfreezing(Classifier):
    """Its first layer is frozen until the second epoch."""

    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch >= 1)


def test_two_callbacks_each_resume_after_layers_were_unfrozen(tmp_path):
    def run(checkpoint=None):
        module = Unfreezing()
        callbacks = [SWAGCallback(2, submodule=name) for name in ("net", "net.0")]
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        trainer(*callbacks, saver).fit(module, LOADER, ckpt_path=checkpoint)
        return module.iterates[11::4], [callback.swag for callback in callbacks]

    iterates, whole = run()
    for both, first_layer in (whole, run(tmp_path / "step=16.ckpt")[1]):
        assert_summarises(both, iterates)
        assert_summarises(first_layer, [iterate[:16] for iterate in iterates])


def test_weights_that_are_unfrozen_late_start_the_collection_again():
    class Finetuning(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 2:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    module, callback = Classifier(), SWAGCallback(start=0, lr=0.03)
    optimizer = torch.optim.SGD(module.net[2].parameters(), 0.2)
    optimizer.register_step_post_hook(module.record)
    module.configure_optimizers = lambda: optimizer
    with pytest.warns(SWAGWarning, match="'net.0.weight', were unfrozen .* the 2 snapshots"):
        trainer(callback, Finetuning(), enable_checkpointing=False).fit(module, LOADER)
    assert [group["lr"] for group in optimizer.param_groups] == [0.03, 0.03]
    assert_summarises(callback.swag, module.iterates[11::4])


def test_a_checkpoint_of_release_0_2_resumes(finished, tmp_path):
    _, module, callback, folder = finished
    saved = torch.load(folder / "step=16.ckpt", weights_only=True)
    state = saved["callbacks"]["SWAGCallback"] = saved["callbacks"].pop(callback.state_key)
    del state["progress"]["weights"]
    torch.save(saved, tmp_path / "old.ckpt")
    resumed = SWAGCallback(start=2, lr=0.03, submodule="net")
    trainer(resumed).fit(Classifier(), LOADER, ckpt_path=tmp_path / "old.ckpt")
    assert_summarises(resumed.swag, module.iterates[11::4])


def test_a_reused_callback_forgets_the_earlier_run():
    module, callback = Classifier(), SWAGCallback(start=4)
    for _ in range(2):
        trainer(callback).fit(module, LOADER)
    assert_summarises(callback.swag, module.iterates[-5::4])


def test_a_run_too_short_for_a_posterior_warns():
    with pytest.warns(SWAGWarning, match="collects nothing"):
        trainer(SWAGCallback(start=1), max_epochs=1).fit(Classifier(), LOADER)
    with pytest.warns(SWAGWarning, match="ended with 1 of"):
        trainer(SWAGCallback(start=0), max_epochs=1).fit(Classifier(), LOADER)


def test_stopping_before_the_start_warns():
    with pytest.warns(SWAGWarning, match="stopped before collection"):
        trainer(SWAGCallback(start=3), max_steps=5).fit(Classifier(), LOADER)
    module = Classifier()
    module.on_train_epoch_end = lambda: setattr(module.trainer, "should_stop", True)
    with pytest.warns(SWAGWarning, match="stopped before collection"):
        trainer(SWAGCallback(start=3)).fit(module, LOADER)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def test_a_fractional_start_is_exact_for_a_loader_with_no_length(tmp_path):
    def check(checkpoint, steps_done):
        module, callback = Classifier(), SWAGCallback(start=2.25, lr=0.03, every=1)
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        runner = trainer(callback, saver, max_epochs=3)
        runner.fit(module, DataLoader(Stream(), batch_size=8), ckpt_path=checkpoint)
        assert_summarises(callback.swag, module.iterates[9 - steps_done :])

    check(None, 0)
    check(tmp_path / "step=8.ckpt", 8)


def test_a_start_within_the_first_epoch_of_unknown_length_warns():
    with pytest.warns(SWAGWarning, match="limit_train_batches"):
        trainer(SWAGCallback(0.5), max_epochs=3).fit(Classifier(), DataLoader(Stream(), 8))


def test_mistakes_surface_early():
    with pytest.raises(SWAGError, match="start"):
        SWAGCallback(start=-1)
    with pytest.raises(TypeError, match="rnak"):
        SWAGCallback(start=1, rnak=3)
    with pytest.raises(NotFittedError, match="until training starts"):
        _ = SWAGCallback(start=1).swag
    module = Classifier()
    with pytest.raises(SWAGError, match="matches no weight"):
        trainer(SWAGCallback(start=4, params="head")).fit(module, LOADER)
    assert not module.iterates
    with pytest.raises(SWAGError, match="the same lr"):
        trainer(SWAGCallback(0, lr=0.1), SWAGCallback(1, lr=0.2)).fit(module, LOADER)
    with pytest.raises(SWAGError, match="2 rates"):
        trainer(SWAGCallback(start=0, lr=[0.1, 0.2])).fit(module, LOADER)

import gc
import shutil
import warnings

import pytest
import torch
from torch import nn

from pyro_swag import SWAG, SWAGError, SWAGWarning, predict
from pyro_swag.core.errors import StateError

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from pyro_swag.integrations.huggingface import SWAGCallback  # noqa: E402

_data = torch.Generator().manual_seed(0)
TOKENS = torch.randint(1, 20, (24, 5), generator=_data)
ROWS = [{"input_ids": tokens, "labels": int(tokens[0] > 9)} for tokens in TOKENS]


@pytest.fixture(scope="module", autouse=True)
def cheap_garbage_collection():
    """Each train() collects garbage, which would otherwise take most of these tests' time."""
    gc.freeze()
    yield
    gc.unfreeze()


def tiny_model(lora=False):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, hidden_dim=8, n_layers=1, n_heads=2, max_position_embeddings=8
    )
    model = transformers.DistilBertForSequenceClassification(config)
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
    return peft.get_peft_model(model, adapters) if lora else model


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.rates, self.iterates = [], []

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        self.rates.append({group["lr"] for group in optimizer.param_groups})
        trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
        self.iterates.append(nn.utils.parameters_to_vector(trained).detach())


def train(folder, callback, resume=None, lora=False, rows=ROWS, others=(), **options):
    """Four epochs of three steps, with shuffling, dropout and a linear decay."""
    arguments = {
        "num_train_epochs": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.012,
        "save_strategy": "no",
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        **options,
    }
    recorder = Recorder()
    trainer = transformers.Trainer(
        tiny_model(lora),
        transformers.TrainingArguments(str(folder), **arguments),
        train_dataset=rows,
        eval_dataset=ROWS,
        callbacks=[each for each in (callback, recorder, *others) if each is not None],
    )
    for other in others:
        other.trainer = trainer
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer, recorder


def assert_summarises(swag, iterates):
    assert swag.moments.count == len(iterates)
    torch.testing.assert_close(swag.posterior().mean, torch.stack(iterates).mean(0))


def test_holds_and_logs_the_rate_and_collects_each_epoch(tmp_path):
    callback = SWAGCallback(start=1, lr=0.02)
    trainer, recorder = train(tmp_path, callback)
    expected = [0.012, 0.011, 0.010] + [0.02] * 9
    assert [rate for (rate,) in recorder.rates] == pytest.approx(expected)
    assert [log["learning_rate"] for log in trainer.state.log_history[:-1]] == pytest.approx(
        expected
    )
    assert_summarises(callback.swag, recorder.iterates[5::3])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(("start", "steps_before"), [(1, 3), (1.5, 5)])
def test_start_counts_passes_over_a_stream(tmp_path, start, steps_before):
    callback = SWAGCallback(start, lr=0.5, every=1)
    _, recorder = train(tmp_path, callback, rows=Stream(), max_steps=10)
    assert recorder.rates.index({0.5}) == steps_before
    assert_summarises(callback.swag, recorder.iterates[steps_before:])


def test_a_stream_without_a_length_is_collected_when_it_runs_out(tmp_path):
    callback = SWAGCallback(start=1)
    _, recorder = train(tmp_path, callback, rows=Stream(), max_steps=10)
    assert_summarises(callback.swag, recorder.iterates[5::3])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, callback = tmp_path_factory.mktemp("huggingface"), SWAGCallback(1, every=2, rank=3)
    _, recorder = train(folder, callback, lora=True, save_strategy="steps", save_steps=2)
    return folder, callback.swag, recorder


def test_with_lora_only_the_adapters_and_head_are_collected_and_saved(finished):
    folder, swag, recorder = finished
    assert_summarises(swag, recorder.iterates[4::2])
    assert all("lora_" in name or "classifier" in name for name in swag.weights.layout.shapes)
    path = folder / "checkpoint-12" / "swag.safetensors"
    assert b"word_embeddings" not in path.read_bytes()
    first, second = (
        predict(
            each,
            {"input_ids": TOKENS},
            "categorical",
            3,
            generator=torch.Generator().manual_seed(0),
        )
        for each in (swag, SWAG(tiny_model(lora=True)).load(path))
    )
    assert torch.equal(first.mean, second.mean) and first.epistemic.min() > 0


@pytest.mark.parametrize("step", [2, 4, 6, 8])
def test_resuming_equals_an_uninterrupted_run(finished, tmp_path, step):
    folder, swag, _ = finished
    callback = SWAGCallback(1, every=2, rank=3)
    options = {"restore_callback_states_from_checkpoint": step == 8}
    train(tmp_path, callback, folder / f"checkpoint-{step}", lora=True, **options)
    torch.testing.assert_close(callback.swag.state_dict(), swag.state_dict(), rtol=0, atol=0)


def test_a_moved_checkpoint_is_found_and_another_runs_file_is_not_taken(finished, tmp_path):
    first, moved = SWAGCallback(1), tmp_path / "moved"
    train(tmp_path / "run", first, lora=True, save_strategy="epoch")
    shutil.copytree(tmp_path / "run" / "checkpoint-9", moved)
    shutil.copy(finished[0] / "checkpoint-8" / "swag.safetensors", tmp_path / "run/checkpoint-9")
    with pytest.raises(StateError, match="resume_from_checkpoint"):
        train(tmp_path / "run", SWAGCallback(1), moved, lora=True)
    second = SWAGCallback(1)
    train(tmp_path / "run", second, moved, lora=True, resume_from_checkpoint=str(moved))
    torch.testing.assert_close(second.swag.state_dict(), first.swag.state_dict(), rtol=0, atol=0)


def test_collection_can_follow_a_run_that_had_no_callback(tmp_path):
    train(tmp_path, None, num_train_epochs=2, save_strategy="epoch")
    callback = SWAGCallback(start=2, lr=0.01)
    _, recorder = train(tmp_path, callback, tmp_path / "checkpoint-6")
    assert_summarises(callback.swag, recorder.iterates[2::3])


def test_holding_a_rate_of_zero_is_refused(tmp_path):
    with pytest.raises(SWAGError, match="rate is zero"):
        train(tmp_path, SWAGCallback(start=0), warmup_steps=2)


@pytest.mark.parametrize("event", ["on_optimizer_step", "on_step_begin", "on_log"])
def test_a_just_in_time_checkpoint_resumes(finished, tmp_path, event):
    """Each event is followed by another of the points at which the trainer saves."""

    def preempt(self, args, state, control, **_):
        if state.global_step == 6:
            callbacks = self.trainer.callback_handler.callbacks
            (manager,) = (each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))
            manager.is_checkpoint_requested = True

    others = [type("Preemption", (transformers.TrainerCallback,), {event: preempt})()]
    with warnings.catch_warnings(action="ignore", category=SWAGWarning):  # Of too few snapshots.
        first = SWAGCallback(1, every=2, rank=3)
        train(tmp_path, first, lora=True, others=others, enable_jit_checkpoint=True)
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    step = int(checkpoint.name.rpartition("-")[2])
    saved = SWAG(tiny_model(lora=True)).load(checkpoint / "swag.safetensors")
    assert_summarises(saved.variant("swa"), finished[2].iterates[4:step:2])
    second = SWAGCallback(1, every=2, rank=3)
    _, recorder = train(tmp_path, second, checkpoint, lora=True)
    assert_summarises(second.swag, (finished[2].iterates[:step] + recorder.iterates)[4::2])


def test_a_checkpoint_is_whole_before_the_previous_one_is_deleted(tmp_path, monkeypatch):
    rmtree, resumable = shutil.rmtree, []

    def watched(folder, **options):
        rmtree(folder, **options)
        resumable.append([path.parent.name for path in tmp_path.glob("*/swag.safetensors")])

    monkeypatch.setattr(shutil, "rmtree", watched)
    train(tmp_path, SWAGCallback(0), save_strategy="epoch", save_total_limit=1)
    assert resumable == [["checkpoint-6"], ["checkpoint-9"], ["checkpoint-12"]]


def test_the_final_state_outlasts_checkpoints_that_are_not_the_best(tmp_path):
    callback = SWAGCallback(0)
    epochs = {"save_strategy": "epoch", "eval_strategy": "epoch", "save_total_limit": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    _, recorder = train(tmp_path, callback, **epochs, **best, greater_is_better=True)
    assert not (tmp_path / "checkpoint-12").exists()
    saved = SWAG(tiny_model()).load(tmp_path / "swag.safetensors")
    assert_summarises(saved, recorder.iterates[2::3])


def test_a_final_state_that_cannot_be_written_stays_in_memory(tmp_path):
    (tmp_path / "swag.safetensors").mkdir()
    callback = SWAGCallback(2)
    with pytest.warns(SWAGWarning, match="still in memory"):
        _, recorder = train(tmp_path, callback, save_strategy="epoch")
    assert_summarises(callback.swag, recorder.iterates[8::3])


def test_a_resume_without_the_callback_does_not_block_later_ones(finished, tmp_path):
    train(tmp_path, None, finished[0] / "checkpoint-6", True, max_steps=9, save_strategy="epoch")
    callback = SWAGCallback(1, lr=0.01, every=1)
    with pytest.warns(SWAGWarning, match="without the SWAG callback from step 6 to step 9"):
        _, recorder = train(tmp_path, callback, tmp_path / "checkpoint-9", lora=True)
    assert_summarises(callback.swag, recorder.iterates)


def test_stopping_before_the_start_warns(tmp_path):
    with pytest.warns(SWAGWarning, match="stopped before collection"):
        train(tmp_path, SWAGCallback(start=1.5), num_train_epochs=1.2)

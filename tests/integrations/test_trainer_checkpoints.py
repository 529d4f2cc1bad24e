"""SWAG.from_checkpoints on what the trainers really write."""

import pytest
import torch
from torch import nn

from pyro_swag import SWAG
from pyro_swag.core.errors import StateError
from tests.integrations import test_huggingface as huggingface
from tests.integrations import test_lightning as lightning
from tests.integrations.test_huggingface import cheap_garbage_collection  # noqa: F401

pytestmark = lightning.pytestmark


def assert_summarises(swag, iterates):
    recovered = torch.stack([*swag.moments.snapshots()]).flip(0)
    torch.testing.assert_close(recovered, torch.stack(iterates))


@pytest.mark.parametrize("inner", [False, True])
def test_a_lightning_folder(tmp_path, inner):
    module = lightning.Classifier("by hand")
    saver = lightning.pl.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, save_last=True)
    lightning.trainer(saver, enable_checkpointing=True).fit(module, lightning.LOADER)
    fresh = lightning.Classifier()
    swag = SWAG.from_checkpoints(fresh.net if inner else fresh, tmp_path)
    assert_summarises(swag, module.iterates[3::4])


@pytest.mark.parametrize("lora", [False, True])
def test_a_trainer_folder(tmp_path, lora):
    options = {"save_strategy": "epoch", "lr_scheduler_type": "constant"}
    trainer, recorder = huggingface.train(tmp_path, None, lora=lora, **options)
    trainer.save_model()
    swag = SWAG.from_checkpoints(huggingface.tiny_model(lora), tmp_path)
    assert_summarises(swag, recorder.iterates[2::3])
    if lora:
        last = tmp_path / "checkpoint-12"
        frozen = huggingface.peft.PeftModel.from_pretrained(huggingface.tiny_model(), last)
        assert_summarises(SWAG.from_checkpoints(frozen, tmp_path), recorder.iterates[2::3])
        with pytest.raises(StateError, match="with its adapters"):
            SWAG.from_checkpoints(huggingface.tiny_model(), tmp_path)


def test_lightnings_moving_average_is_not_taken_for_the_iterates(tmp_path):
    if not hasattr(lightning.pl.callbacks, "WeightAveraging"):
        pytest.skip("This Lightning has no WeightAveraging.")
    module, callbacks = lightning.Classifier("by hand"), lightning.pl.callbacks
    saver = callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, save_last=True)
    lightning.trainer(callbacks.WeightAveraging(), saver).fit(module, lightning.LOADER)
    assert_summarises(
        SWAG.from_checkpoints(lightning.Classifier(), tmp_path), module.iterates[3::4]
    )


def saved_along_a_walk(model, folder, **options):
    iterates, trained = [], [weight for weight in model.parameters() if weight.requires_grad]
    for step in (9, 10, 11):
        for weight in trained:
            weight.data += 0.001 * torch.randn_like(weight)
        iterates.append(nn.utils.parameters_to_vector(trained).detach())
        model.save_pretrained(folder / f"checkpoint-{step}", **options)
    return iterates


def adapted(config, name="default"):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 16}
    base = huggingface.transformers.GPT2LMHeadModel(huggingface.transformers.GPT2Config(**sizes))
    return huggingface.peft.get_peft_model(base, config, adapter_name=name)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_named_prompt_adapters(tmp_path, kind):
    config = getattr(huggingface.peft, kind)(num_virtual_tokens=2, task_type="CAUSAL_LM")
    iterates = saved_along_a_walk(adapted(config, "polite"), tmp_path)
    assert_summarises(SWAG.from_checkpoints(adapted(config, "polite"), tmp_path), iterates)


def test_other_lora_settings_are_refused_by_name(tmp_path):
    def lora(**settings):
        return adapted(huggingface.peft.LoraConfig(r=2, fan_in_fan_out=True, **settings), "task")

    iterates = saved_along_a_walk(lora(use_rslora=True, lora_dropout=0.1), tmp_path)
    assert_summarises(SWAG.from_checkpoints(lora(use_rslora=True), tmp_path), iterates)
    with pytest.raises(StateError, match="use_rslora=True, and the network has use_rslora=False"):
        SWAG.from_checkpoints(lora(), tmp_path)


def test_sharded_files_of_a_model_that_transformers_saves_under_other_names(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = huggingface.transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = huggingface.transformers.ViTForImageClassification(config)
    iterates = saved_along_a_walk(model, tmp_path, max_shard_size="2KB")
    assert len([*tmp_path.glob("checkpoint-9/*.safetensors")]) > 1
    assert_summarises(SWAG.from_checkpoints(type(model)(config), tmp_path), iterates)
    config.num_attention_heads = 4  # Every tensor keeps its shape.
    with pytest.raises(StateError, match="num_attention_heads=2"):
        SWAG.from_checkpoints(type(model)(config), tmp_path)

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


def test_sharded_files_of_a_model_that_transformers_saves_under_other_names(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = huggingface.transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, iterates = huggingface.transformers.ViTForImageClassification(config), []
    for step in (9, 10, 11):
        for weight in model.parameters():
            weight.data += 0.001 * torch.randn_like(weight)
        iterates.append(nn.utils.parameters_to_vector(model.parameters()).detach())
        model.save_pretrained(tmp_path / f"checkpoint-{step}", max_shard_size="2KB")
    assert len([*tmp_path.glob("checkpoint-9/*.safetensors")]) > 1
    assert_summarises(SWAG.from_checkpoints(type(model)(config), tmp_path), iterates)

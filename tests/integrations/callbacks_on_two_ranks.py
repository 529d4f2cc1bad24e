"""The runs of test_callbacks_under_ddp.py. Each rank saves what it saw."""

import gc
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.integrations import test_huggingface as huggingface
from tests.integrations import test_lightning as lightning


def seen(callback, iterates, trained):
    return {
        "is_ddp": isinstance(trained, DistributedDataParallel),
        "iterates": torch.stack(iterates),
        "moments": [callback.swag.moments.mean, callback.swag.moments.variance],
        "count": callback.swag.num_snapshots,
    }


def with_lightning(folder, resume):
    module, callback = lightning.Classifier(), lightning.SWAGCallback(start=1, lr=0.03)
    saver = lightning.pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = lightning.trainer(callback, saver, strategy="ddp", devices=2, max_epochs=4)
    wrapped = []
    module.on_train_start = lambda: wrapped.append(trainer.strategy.model)
    trainer.fit(module, lightning.LOADER, ckpt_path=resume and resume / "step=4.ckpt")
    return seen(callback, module.iterates, wrapped[0])


def with_huggingface(folder, resume):
    callback = huggingface.SWAGCallback(start=1, lr=0.03)
    options = {"ddp_backend": "gloo", "per_device_train_batch_size": 3, "save_strategy": "epoch"}
    checkpoint = resume and resume / "checkpoint-4"
    trainer, recorder = huggingface.train(folder, callback, checkpoint, lora=True, **options)
    return seen(callback, recorder.iterates, trainer.model_wrapped)


if __name__ == "__main__":
    gc.freeze()  # Each trainer collects garbage, which would take most of the time.
    output, results = Path(sys.argv[1]), {}
    for name, run in (("lightning", with_lightning), ("huggingface", with_huggingface)):
        whole = run(output / name, None)
        dist.barrier()
        results[name] = {"whole": whole, "resumed": run(output / f"{name} again", output / name)}
    torch.save(results, output / f"rank{dist.get_rank()}.pt")
    dist.barrier()

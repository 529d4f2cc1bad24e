"""Each trainer runs four epochs of two steps on two processes, and resumes after the second."""

import pytest
import torch
from torch.testing import assert_close

from pyro_swag import SWAG
from tests.integrations import callbacks_on_two_ranks
from tests.integrations.launch import run_on_two_ranks
from tests.integrations.test_huggingface import tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callbacks")
    run_on_two_ranks(callbacks_on_two_ranks.__name__, folder)
    return folder


@pytest.mark.parametrize("trainer", ["lightning", "huggingface"])
@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_holds_the_moments_of_the_shared_iterates(folder, trainer, rank):
    reference = torch.load(folder / "rank0.pt")[trainer]
    before = reference["whole"]["iterates"][:4]
    iterates = {
        "whole": reference["whole"]["iterates"],
        "resumed": torch.cat([before, reference["resumed"]["iterates"]]),
    }
    for name, run in torch.load(folder / f"rank{rank}.pt")[trainer].items():
        snapshots = iterates[name][3::2]
        assert run["is_ddp"] and run["count"] == len(snapshots) == 3
        assert_close(run["moments"], [snapshots.mean(0), snapshots.var(0, correction=0)])


def test_the_final_file_loads_onto_the_unwrapped_model(folder):
    saved = SWAG(tiny_model(lora=True)).load(folder / "huggingface" / "swag.safetensors")
    iterates = torch.load(folder / "rank1.pt")["huggingface"]["whole"]["iterates"]
    assert_close(saved.posterior().mean, iterates[3::2].mean(0))

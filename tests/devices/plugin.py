"""The pytest plugin that sets up the second device, in the mode that SECOND_DEVICE names."""

import os

import pytest
import torch

MODE = os.environ.get("SECOND_DEVICE", "moved by hand")
if MODE == "cuda":
    DEVICE = torch.device("cuda", 0)
    torch.backends.cudnn.allow_tf32 = False  # Results are compared with the CPU's.
else:
    from tests.devices import simulated_device

    DEVICE = simulated_device.SIM
    if MODE == "no float64":
        simulated_device.refuse_float64()


@pytest.fixture(autouse=True)
def default_device():
    torch.set_default_device(DEVICE if MODE == "default device" else None)
    yield
    torch.set_default_device(None)

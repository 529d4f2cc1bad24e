"""The pytest plugin that sets up the simulated device, in the mode that SIMULATED_DEVICE names."""

import os

import pytest
import torch

from tests.devices import simulated_device

MODE = os.environ.get("SIMULATED_DEVICE", "moved by hand")
if MODE == "no float64":
    simulated_device.refuse_float64()


@pytest.fixture(autouse=True)
def default_device():
    torch.set_default_device(simulated_device.SIM if MODE == "default device" else None)
    yield
    torch.set_default_device(None)

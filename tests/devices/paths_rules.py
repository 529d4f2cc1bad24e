"""The simulated device refuses what a real one would. Otherwise the other tests prove nothing."""

import pytest
import torch

from tests.devices.plugin import DEVICE, MODE


def test_mixing_devices_fails():
    tensor = torch.ones(3, device=DEVICE)
    assert (tensor + torch.tensor(2.0, device="cpu")).tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match=f"{DEVICE} and cpu"):
        tensor + torch.ones(3, device="cpu")
    with pytest.raises(TypeError, match="numpy"):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        tensor.normal_(generator=torch.Generator("cpu"))


def test_the_mode_is_in_force():
    assert (torch.ones(1).device == DEVICE) == (MODE == "default device")
    if MODE == "no float64":
        with pytest.raises(TypeError, match="float64"):
            torch.ones(3, device=DEVICE).double()

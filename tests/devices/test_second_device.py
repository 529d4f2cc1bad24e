"""Runs the tests of the paths_*.py files on a second device, each mode in its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.scenarios import needs_cuda

SIMULATED = ["moved by hand", "default device", "no float64"]


@pytest.mark.parametrize("mode", [*SIMULATED, pytest.param("cuda", marks=needs_cuda)])
def test_the_main_paths(mode):
    paths = sorted(Path(__file__).parent.glob("paths_*.py"))
    plugin = ["-p", "tests.devices.plugin", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugin, *paths]
    environment = {**os.environ, "SECOND_DEVICE": mode}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

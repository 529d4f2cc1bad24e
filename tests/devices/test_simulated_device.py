"""Runs the tests of the paths_*.py files on a simulated device, each mode in its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("mode", ["moved by hand", "default device", "no float64"])
def test_the_main_paths(mode):
    paths = sorted(Path(__file__).parent.glob("paths_*.py"))
    plugin = ["-p", "tests.devices.plugin", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugin, *paths]
    environment = {**os.environ, "SIMULATED_DEVICE": mode}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
